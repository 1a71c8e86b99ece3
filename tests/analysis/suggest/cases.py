"""What the test kernels are written with, and how their rules are compared."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import shardwise as sw
from shardwise.analysis.check.function_under_test import bind as bind_arguments
from shardwise.partitioning.rule.binding import bind
from tests.helpers import random


class Case(NamedTuple):
    rule: sw.Rule
    kernel: object
    args: tuple

    def is_exact(self, suggested):
        """Whether it differs from the written rule only in its letters."""
        return self._meaning(suggested) == self._meaning(self.rule)

    def _meaning(self, rule):
        function = bind_arguments(self.kernel, self.args)
        sides = function.types, jax.tree.leaves(jax.eval_shape(function.call, function.operands))
        signature = bind(rule, *({str(i): x.shape for i, x in enumerate(side)} for side in sides))
        arrays = signature.operands + signature.results
        names = list(dict.fromkeys(name for array in arrays for name, _ in array.factors))
        patterns = [[list(map(names.index, dim)) for dim in array.dim_names] for array in arrays]
        splits = {
            names.index(name): (
                most_blocks,
                [y.reduction for y in signature.results if name not in dict(y.factors)],
            )
            for name, most_blocks in signature.splittable
        }
        return patterns, splits, {names.index(name): size for name, size in rule._sizes}


def rules_in(cases):
    def rule(spec, *args, whole="", reduced=(), **options):
        """A tuple in `args` is the shape of a random float32 array."""
        args = [random(*x, seed=i) if type(x) is tuple else x for i, x in enumerate(args)]
        options |= {"need_replication_factors": whole.split(), "reduction_factors": reduced}

        def register(kernel):
            cases[kernel.__name__] = Case(sw.Rule(spec, **options), kernel, tuple(args))
            return kernel

        return register

    return rule


def integers(high, *shape, low=0, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def bf16(*shape):
    return random(*shape, dtype=jnp.bfloat16)


def like(x, shape=None):
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)


def on_host(function, result, *operands):
    """As opaque as an FFI call: tracing checks no shape."""
    return jax.pure_callback(lambda *x: function(*map(np.asarray, x)), result, *operands)


def by_rows(function, x, tile, grid=None):
    def body(x, out):
        out[...] = function(x[...])

    spec = pl.BlockSpec((tile, x.shape[1]), lambda i: (i, 0))
    grid = len(x) // tile if grid is None else grid
    return pl.pallas_call(
        body, like(x), grid=grid, in_specs=[spec], out_specs=spec, interpret=True
    )(x)
