"""Ops that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import lapack

import shardwise as sw
from tests.helpers import random


def layer(x, w):
    """Nonlinear in both operands, yet a true sum over k."""
    return jnp.tanh(x) @ jnp.sin(w)


sharded_layer = sw.partitioned("... m k, k n -> ... m n", reduction_factors=("k",))(layer)


def lapack_cholesky(a):
    """A custom call that we did not write. Only the lower triangle of its result is meaningful."""
    batch = tuple(range(a.ndim - 2))
    column_major = (*batch, a.ndim - 1, a.ndim - 2)
    factor, _ = jax.ffi.ffi_call(
        lapack.prepare_lapack_call("potrf_ffi", np.dtype(np.float32)),
        (jax.ShapeDtypeStruct(a.shape, a.dtype), jax.ShapeDtypeStruct(a.shape[:-2], np.int32)),
        input_layouts=[column_major],
        output_layouts=[column_major, batch],
        input_output_aliases={0: 0},
        vmap_method="sequential",
    )(a, uplo=np.uint8(ord("L")))
    return factor


def positive_definite(*batch, size):
    a = random(*batch, size, size)
    return a @ np.swapaxes(a, -1, -2) + size * np.eye(size, dtype=np.float32)
