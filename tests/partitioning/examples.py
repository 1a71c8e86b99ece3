"""Ops that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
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


def layer_by_hand(**options):
    """`layer` as a raw `custom_partitioning` op, in which `x` decides how k is split."""

    def partition(mesh, operands, _):
        (m, k), (_, n) = (operand.sharding.spec for operand in operands)
        n = None if n in (m, k) else n
        x, w, y = (NamedSharding(mesh, spec) for spec in (P(m, k), P(k, n), P(m, n)))
        return mesh, lambda x, w: jax.lax.psum(layer(x, w), k or ()), y, (x, w)

    op = custom_partitioning(layer)
    op.def_partition(**{"partition": partition, "sharding_rule": "m k, k n -> m n"} | options)
    return op
