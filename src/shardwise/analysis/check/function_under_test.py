"""The function under test with its arguments, and how to run it in one case."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import DictKey, KeyPath, SequenceKey
from jax.typing import ArrayLike

from shardwise._compat import partition_holders, xla_warnings_silenced
from shardwise.analysis.check.cases import Case
from shardwise.analysis.check.comparison import is_key, key_data, on_host
from shardwise.analysis.check.precision import eps, is_narrow
from shardwise.analysis.text import positional_names
from shardwise.partitioning.jit.api import jit
from shardwise.partitioning.tracing.context import set_to, sw_jit_requests
from shardwise.partitioning.tracing.jaxprs import calls_host, evaluate
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.specs import to_partition_spec

Padding = tuple[float, int]  # a value for floats, and one for other dtypes
Run = Callable[[Sequence[np.ndarray], Padding], list[np.ndarray]]

# NaN alone is not enough, since a comparison ignores it, and a maximum or a minimum ignores numbers
# of one sign.
PADDING_VALUES = ((np.nan, 1), (100.0, 100), (-100.0, 0))
_HOST_CALLBACK = "the per-device function has a host callback"


class FunctionUnderTest:
    """A function and its arguments, of which only the arrays are split.

    Attributes:
        operands: The arrays, on the host. A typed random key is held as its integers.
        types: Their shapes and dtypes as the function sees them.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[object]):
        self.fn = fn
        self.is_widened = False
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
        self._operand_indices = [i for i, leaf in enumerate(self._leaves) if _is_operand(leaf)]
        arrays = [self._leaves[i] for i in self._operand_indices]
        self.operands = [
            np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in map(on_host, arrays)
        ]
        self.types = [
            jax.ShapeDtypeStruct(x.shape, (x if is_key(x) else operand).dtype)
            for x, operand in zip(arrays, self.operands, strict=True)
        ]
        names = positional_names(named)
        names += [f"argument {index}" for index in range(len(names), len(args))]
        self.operand_names = [
            names[path[0].idx] + jax.tree_util.keystr(path[1:])
            for path, _ in (leaves[i] for i in self._operand_indices)
        ]

    def result_name(self, path: KeyPath) -> str:
        return f"result{jax.tree_util.keystr(path)}"

    def subject(self, outcome: object) -> str:
        """What a verdict says is wrong, given the difference found or the error raised."""
        return self.name

    @property
    def has_narrow_operand(self) -> bool:
        return any(is_narrow(x.dtype) for x in self.operands)

    def widened(self) -> Self:
        """A copy with float32 operands in place of narrower ones. `types` stays as given."""
        wide = copy.copy(self)
        wide.operands = [x.astype(np.float32) if is_narrow(x.dtype) else x for x in self.operands]
        wide.is_widened = True
        return wide

    def call(self, fn: Callable[..., Any], operands: Sequence[jax.Array]) -> Any:
        """Calls `fn` with `operands` in place of the arrays among the arguments."""
        leaves = list(self._leaves)
        for index, operand in zip(self._operand_indices, operands, strict=True):
            if is_key(leaves[index]):
                operand = jax.random.wrap_key_data(operand, impl=jax.random.key_impl(leaves[index]))
            leaves[index] = operand
        return fn(*jax.tree.unflatten(self._tree, leaves))

    def compile(self, case: Case, mesh: Mesh) -> tuple[Run, str]:
        """The function under the case's shardings, and its compiled HLO."""
        shardings = [NamedSharding(mesh, to_partition_spec(spec)) for spec in case.specs]
        n = len(self.operands)

        def unpadded(padded: jax.Array, index: int) -> jax.Array:
            # JAX takes no uneven argument. Slicing makes one, and leaves the padding in place.
            if not any(case.padding(index)):
                return padded
            operand = padded[tuple(map(slice, self.operands[index].shape))]
            return jax.lax.with_sharding_constraint(operand, shardings[index])

        def sharded(*padded: jax.Array) -> list[ArrayLike]:
            results = jax.tree.leaves(self.call(self.fn, list(map(unpadded, padded, range(n)))))
            results = list(map(key_data, results))
            for index, spec in enumerate(case.specs[n:]):
                if any(spec):
                    sharding = shardings[n + index]
                    results[index] = jax.lax.with_sharding_constraint(results[index], sharding)
            return results

        def placed(operands: Sequence[np.ndarray], values: Padding) -> list[jax.Array]:
            padded = [_padded(x, case.padding(i), values) for i, x in enumerate(operands)]
            return jax.device_put(padded, shardings[:n])

        def run(operands: Sequence[np.ndarray], values: Padding) -> list[np.ndarray]:
            with jax.set_mesh(mesh):
                return list(map(np.asarray, compiled(*placed(operands, values))))

        # XLA would warn that some of these shardings are slow, which is not the user's doing.
        with jax.set_mesh(mesh), xla_warnings_silenced():
            compiled = _compile(sharded, placed(self.operands, PADDING_VALUES[0]))
        return run, compiled.as_text() or ""


class GradientUnderTest(FunctionUnderTest):
    """Its results are the function's, as `jax.vjp` computes them, and then the gradients."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[object]):
        super().__init__(fn, args)
        self.function_name = self.name.replace("The function", "the function")
        self._argnums = [i for i, operand in enumerate(self.operands) if eps(operand.dtype)]
        if not self._argnums:
            raise ValueError(
                "check has no gradient to compare, since no argument is an array of floats. Pass "
                "one, or leave out grad=True."
            )

    def result_name(self, path: KeyPath) -> str:
        if path[0] == SequenceKey(0):
            return super().result_name(path[1:])
        return f"grad({self.operand_names[cast(DictKey, path[1]).key]})"

    def subject(self, outcome: object) -> str:
        if not isinstance(outcome, str):
            return f"The gradient of {self.function_name}"
        for name in self.operand_names:
            if outcome.startswith(f"grad({name})"):
                return f"The gradient of {self.function_name} with respect to {name}"
        return f"Under grad, the value of {self.function_name}"

    def call(self, fn: Callable[..., Any], operands: Sequence[jax.Array]) -> Any:
        def split_results(chosen: dict[int, jax.Array]) -> tuple[list[jax.Array], object]:
            arrays = [chosen.get(index, operand) for index, operand in enumerate(operands)]
            results = FunctionUnderTest.call(self, fn, arrays)
            leaves = map(jnp.asarray, jax.tree.leaves(results))
            return [leaf for leaf in leaves if eps(leaf.dtype)], results

        chosen = {index: operands[index] for index in self._argnums}
        floats, pull_back, results = jax.vjp(split_results, chosen, has_aux=True)
        if not floats:
            raise ValueError(
                "check has no gradient to compare, since no result is an array of floats. Leave "
                "out grad=True."
            )
        return results, *pull_back(list(itertools.starmap(_random_like, enumerate(floats))))


def _compile(fn: Callable[..., Any], operands: Sequence[jax.Array]) -> jax.stages.Compiled:
    """With `jax.jit`, unless `fn` calls a `sw.jit` or has an op that only `sw.jit` partitions.

    `jax.jit` would run a Shardwise op whole, and then any rule would pass. A hand-written op with a
    host callback would crash the process.
    """
    with set_to(sw_jit_requests, []) as requests:
        lowered = jax.jit(fn).lower(*operands)
        for holder in partition_holders(lowered):
            holder.partition = functools.partial(_watching_for_host_callbacks, holder.partition)
        try:
            compiled = None if requests else lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if _HOST_CALLBACK not in str(error):
                raise
            compiled = None
    return compiled or jit(fn).lower(*operands).compile()


def _watching_for_host_callbacks(partition: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    mesh, lower_fn, *shardings = partition(*args)

    def watched(*blocks: Any) -> Any:
        closed, returned = jax.make_jaxpr(lower_fn, return_shape=True)(*blocks)
        if calls_host(closed.jaxpr):
            raise RuntimeError(_HOST_CALLBACK)
        results = evaluate(closed, jax.tree.leaves(blocks))
        return jax.tree.unflatten(jax.tree.structure(returned), results)

    return mesh, watched, *shardings


def _random_like(seed: int, result: jax.Array) -> jax.Array:
    """A cotangent of ones would hide a fault: a softmax's gradient is then zero."""
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *result.shape))
    values = real + 1j * imaginary if jnp.iscomplexobj(result) else real
    return typed_as(jnp.asarray(values, result.dtype), jax.typeof(result))


def _is_operand(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and (
        jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool or is_key(leaf)
    )


def _padded(operand: np.ndarray, padding: Sequence[int], values: Padding) -> np.ndarray:
    if not any(padding):
        return operand
    value = values[0] if jnp.issubdtype(operand.dtype, jnp.inexact) else values[1]
    shape = np.add(operand.shape[: len(padding)], padding)  # a key's own dimensions follow
    padded = np.full((*shape, *operand.shape[len(padding) :]), value).astype(operand.dtype)
    padded[tuple(map(slice, operand.shape))] = operand
    return padded
