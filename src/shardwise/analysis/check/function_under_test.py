"""The function under test, as a function from a list of arrays to named results."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.dtypes import eps, is_key, is_narrow, on_host
from shardwise.analysis.text import leaf_names, positional_names
from shardwise.shardings.constraint import typed_as

Call = Callable[[Sequence[jax.Array]], dict[str, object]]  # from operands to named pytrees


@dataclasses.dataclass(frozen=True)
class FunctionUnderTest:
    """A function and its arguments, of which only the arrays are split.

    Attributes:
        call: Calls the function with other arrays in place of `operands`.
        reference: Does the same for the function that gives the right results, if that is another.
        operands: The arrays, on the host. A typed random key is held as its integers.
        types: Their shapes and dtypes as the caller gave them.
        primal: The function itself, if `call` gives its gradients too.
    """

    name: str
    call: Call
    reference: Call | None
    operand_names: list[str]
    operands: list[np.ndarray]
    types: list[jax.ShapeDtypeStruct]
    primal: Call | None = None
    is_widened: bool = False

    def widened(self) -> Self:
        """A copy with float32 operands in place of narrower ones."""
        operands = [x.astype(np.float32) if is_narrow(x.dtype) else x for x in self.operands]
        return dataclasses.replace(self, operands=operands, is_widened=True)

    def with_gradients(self) -> Self:
        """Its results are the function's, as `jax.vjp` computes them, and then the gradients."""
        floats = (index for index, x in enumerate(self.operands) if eps(x.dtype))
        names = {index: f"grad({self.operand_names[index]})" for index in floats}
        if not names:
            raise ValueError(
                "check has no gradient to compare, since no argument is an array of floats. Pass "
                "one, or leave out grad=True."
            )
        return dataclasses.replace(
            self,
            name=self.name.replace("The function", "the function"),
            call=_differentiated(self.call, names),
            reference=self.reference and _differentiated(self.reference, names),
            primal=self.call,
        )


def bind(
    fn: Callable[..., object],
    args: Sequence[object],
    reference: Callable[..., object] | None = None,
    caller: str = "check",
) -> FunctionUnderTest:
    leaves, tree = jax.tree.flatten(tuple(args))
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            f"{caller} runs the function, so it needs arrays that hold values, best random ones. "
            "It cannot take a ShapeDtypeStruct, or be called under jit."
        )
    arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_operand(leaf)}

    def on_operands(fn: Callable[..., object]) -> Call:
        def call(operands: Sequence[jax.Array]) -> dict[str, object]:
            filled = list(leaves)
            for (index, given), x in zip(arrays.items(), operands, strict=True):
                if is_key(given):
                    x = jax.random.wrap_key_data(x, impl=jax.random.key_impl(given))
                filled[index] = x
            return {"result": fn(*jax.tree.unflatten(tree, filled))}

        return call

    named = getattr(fn, "fun", fn)  # a `custom_partitioning` keeps its function there
    name = getattr(getattr(named, "func", named), "__name__", "<")
    names = positional_names(named)
    names += [f"argument {index}" for index in range(len(names), len(args))]
    names = leaf_names(dict(zip(names, args, strict=False)))
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return FunctionUnderTest(
        "The function" if name.startswith("<") else name,
        on_operands(fn),
        None if reference is None else on_operands(reference),
        [names[index] for index in arrays],
        [np.asarray(x, canonical(x.dtype)) for x in on_host(arrays)],
        [jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in arrays.values()],
    )


def _is_operand(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and (
        jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool or is_key(leaf)
    )


def _differentiated(call: Call, names: dict[int, str]) -> Call:
    """Adds to the results a gradient, under its name, for each operand in `names`."""

    def with_gradients(operands: Sequence[jax.Array]) -> dict[str, object]:
        def floats_of(chosen: dict[int, jax.Array]) -> tuple[list[jax.Array], dict[str, object]]:
            results = call([chosen.get(index, x) for index, x in enumerate(operands)])
            return [y for y in map(jnp.asarray, jax.tree.leaves(results)) if eps(y.dtype)], results

        chosen = {index: operands[index] for index in names}
        floats, pull_back, results = jax.vjp(floats_of, chosen, has_aux=True)
        if not floats:
            raise ValueError(
                "check has no gradient to compare, since no result is an array of floats. Leave "
                "out grad=True."
            )
        (gradients,) = pull_back([_random_like(y, seed) for seed, y in enumerate(floats)])
        return OrderedDict(results | {name: gradients[index] for index, name in names.items()})

    return with_gradients


def _random_like(result: jax.Array, seed: int) -> jax.Array:
    """A cotangent of ones would hide a fault: a softmax's gradient is then zero."""
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *result.shape))
    values = real + 1j * imaginary if jnp.iscomplexobj(result) else real
    return typed_as(jnp.asarray(values, result.dtype), jax.typeof(result).to_ct_aval())
