"""The function under test with its arguments, and how to run it in one case."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from shardwise._compat import xla_warnings_silenced
from shardwise.analysis.checking.cases import Case
from shardwise.analysis.checking.comparison import on_host
from shardwise.shardings.specs import to_partition_spec

# What padding is filled with, for floats and for the rest. A comparison can swallow a NaN, and a
# maximum or a minimum can swallow a number of one sign.
_POISONS = ((np.nan, 1), (100.0, 100), (-100.0, 0))


class Subject:
    """The operands are the arrays of numbers among the arguments. The rest pass as they are."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]):
        self.fn = fn
        named = getattr(fn, "fun", fn)  # a `custom_partitioning` keeps its function there
        name = getattr(getattr(named, "func", named), "__name__", "<")
        self.name = "The function" if name.startswith("<") else name
        leaves, self._tree = jax.tree.flatten_with_path(tuple(args))
        self._leaves = [leaf for _, leaf in leaves]
        if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in self._leaves):
            raise TypeError(
                "check runs the function, so it needs arrays that hold values, best random ones. "
                "It cannot take a ShapeDtypeStruct, or be called under jit."
            )
        self._places = [i for i, leaf in enumerate(self._leaves) if _is_operand(leaf)]
        self.operands = [
            np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in (self._leaves[i] for i in self._places)
        ]
        names = _parameter_names(named, len(args))
        self.operand_names = [
            names[path[0].idx] + jax.tree_util.keystr(path[1:])
            for path, _ in (leaves[i] for i in self._places)
        ]

    def call(self, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
        given = dict(zip(self._places, operands, strict=True))
        leaves = [given.get(index, leaf) for index, leaf in enumerate(self._leaves)]
        return fn(*jax.tree.unflatten(self._tree, leaves))

    def run(self, case: Case, mesh: Mesh) -> Iterator[list[np.ndarray]]:
        """The results under the case's shardings: once, or once for each kind of padding."""
        shardings = [NamedSharding(mesh, to_partition_spec(spec)) for spec in case.specs]
        n = len(self.operands)

        def unpadded(padded: jax.Array, index: int) -> jax.Array:
            # JAX takes no uneven argument. Slicing makes one, and leaves the padding in place.
            if not any(case.padding(index)):
                return padded
            operand = padded[tuple(map(slice, self.operands[index].shape))]
            return jax.lax.with_sharding_constraint(operand, shardings[index])

        @jax.jit
        def sharded(*padded: jax.Array) -> list[Any]:
            results = jax.tree.leaves(self.call(self.fn, list(map(unpadded, padded, range(n)))))
            for index, spec in enumerate(case.specs[n:]):
                if any(spec):
                    wanted = shardings[n + index]
                    results[index] = jax.lax.with_sharding_constraint(results[index], wanted)
            return results

        for poison in _POISONS if case.is_uneven else _POISONS[:1]:
            padded = [_padded(x, case.padding(i), poison) for i, x in enumerate(self.operands)]
            # XLA would warn that some of these shardings are slow, which is not the user's doing.
            with jax.set_mesh(mesh), xla_warnings_silenced():
                results = list(map(on_host, sharded(*jax.device_put(padded, shardings[:n]))))
            yield results


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and (
        jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    )


def _padded(operand: np.ndarray, padding: Sequence[int], poison: tuple[float, int]) -> np.ndarray:
    if not any(padding):
        return operand
    value = poison[0] if jnp.issubdtype(operand.dtype, jnp.inexact) else poison[1]
    padded = np.full(np.add(operand.shape, padding), value).astype(operand.dtype)
    padded[tuple(map(slice, operand.shape))] = operand
    return padded


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"argument {index}" for index in range(len(names), count)]
