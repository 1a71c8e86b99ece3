"""Compiles the function under test for one case."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from shardwise._compat import partition_holders, xla_warnings_silenced
from shardwise.analysis.check.cases import Case
from shardwise.analysis.check.comparison import Arrays
from shardwise.analysis.check.dtypes import key_data, on_host
from shardwise.analysis.check.function_under_test import FunctionUnderTest
from shardwise.partitioning.jit.api import jit
from shardwise.partitioning.tracing.context import set_to, sw_jit_requests
from shardwise.partitioning.tracing.jaxprs import calls_host
from shardwise.shardings.specs import to_partition_spec

# A value for floats, and one for other dtypes. NaN alone is not enough, since a comparison ignores
# it, and a maximum or a minimum ignores numbers of one sign.
_PADDING_VALUES = ((np.nan, 1), (100.0, 100), (-100.0, 0))
_HOST_CALLBACK = "the per-device function has a host callback"


class CompiledCase:
    def __init__(self, function: FunctionUnderTest, case: Case):
        self._case, mesh = case, case.setup.mesh
        self._shardings = [NamedSharding(mesh, to_partition_spec(spec)) for spec in case.specs]

        def sharded(padded: list[jax.Array]) -> list[ArrayLike]:
            # JAX takes no uneven argument. Slicing makes one, and leaves the padding in place.
            operands = list(padded)
            for index in sorted({array for array, _ in case.padding}):
                x = padded[index][tuple(map(slice, case.setup.shapes[index]))]
                operands[index] = jax.lax.with_sharding_constraint(x, self._shardings[index])
            results = list(map(key_data, jax.tree.leaves(function.call(operands))))
            for index, sharding in enumerate(self._shardings[len(operands) :]):
                if any(sharding.spec):
                    results[index] = jax.lax.with_sharding_constraint(results[index], sharding)
            return results

        # XLA would warn that some of these shardings are slow, which is not the user's doing.
        with jax.set_mesh(mesh), xla_warnings_silenced():
            self._compiled = _compile(sharded, self._placed(function.operands, *_PADDING_VALUES[0]))
        self.hlo = self._compiled.as_text() or ""

    def run(self, operands: Arrays) -> list[Arrays]:
        """The results, once for each value in the padding."""
        paddings = _PADDING_VALUES if self._case.padding else _PADDING_VALUES[:1]
        with jax.set_mesh(self._case.setup.mesh):
            return [on_host(self._compiled(self._placed(operands, *fills))) for fills in paddings]

    def _placed(self, operands: Arrays, for_floats: float, for_others: int) -> list[jax.Array]:
        padded = list(operands)
        for (index, dim), gap in self._case.padding.items():
            x = padded[index]
            value = for_floats if jnp.issubdtype(x.dtype, jnp.inexact) else for_others
            padding = np.full((*x.shape[:dim], gap, *x.shape[dim + 1 :]), value).astype(x.dtype)
            padded[index] = np.concatenate([x, padding], dim)
        return jax.device_put(padded, self._shardings[: len(padded)])


def _compile(fn: Callable[..., object], operands: Sequence[jax.Array]) -> jax.stages.Compiled:
    """With `jax.jit`, unless `fn` calls a `sw.jit` or has an op that only `sw.jit` partitions.

    `jax.jit` would run a Shardwise op whole, and then any rule would pass. A hand-written op with a
    host callback would crash the process.
    """
    with set_to(sw_jit_requests, []) as requests:
        lowered = jax.jit(fn).lower(operands)
        for holder in partition_holders(lowered):
            holder.partition = functools.partial(_refusing_host_callbacks, holder.partition)
        try:
            compiled = None if requests else lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if _HOST_CALLBACK not in str(error):
                raise
            compiled = None
    return compiled or jit(fn).lower(operands).compile()


def _refusing_host_callbacks(partition: Callable[..., Any], *args: object) -> tuple[object, ...]:
    mesh, lower_fn, *shardings = partition(*args)

    def checked(*blocks: object) -> object:
        if calls_host(jax.make_jaxpr(lower_fn)(*blocks).jaxpr):
            raise RuntimeError(_HOST_CALLBACK)
        return lower_fn(*blocks)

    return mesh, checked, *shardings
