"""What a table's entry makes of the equation that it matches."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from shardwise import _compat
from shardwise.partitioning import primitive
from shardwise.partitioning.op import Op, equations
from shardwise.partitioning.partitioned import PartitionedOp
from shardwise.partitioning.rule import Rule
from shardwise.partitioning.signature import Assignment
from shardwise.shardings.specs import block_shape

_WRAP = "For one that replaces the call, write sw.partitioned(rule)(function)."


def name_of(equation: Any) -> str | None:
    """The name under which a table would list the equation."""
    parameter = {"ffi_call": "target_name", "composite": "name"}.get(equation.primitive.name)
    return None if parameter is None else equation.params[parameter]


class Table:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self.names = frozenset(entries)

    def apply(self, equation: Any, operands: Sequence[Any]) -> list[jax.Array]:
        name = name_of(equation)
        assert name is not None
        entry, attributes = self._entries[name], _compat.attributes_of(equation)
        try:
            if isinstance(entry, PartitionedOp):
                op, operands = _replacement(entry, equation, operands, attributes)
            else:
                op = _ruled_call(entry, equation, operands, attributes)
            _check_results(op, equation)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In the table's entry for {name!r}: {error}") from error
        return primitive.call(op, operands, (None,) * len(op.result_dtypes))


def _ruled_call(
    rule: Rule | Callable[..., Any], equation: Any, operands: Sequence[Any], attributes: Any
) -> Op:
    """The same custom call, with results of the local shapes."""
    if equation.primitive.name == "composite":
        raise TypeError(
            "a composite needs a partitioned op, not a rule alone, since its decomposition must be "
            "traced again at the local shapes. Write sw.partitioned(rule)(decomposition)."
        )

    def rule_for(*types: Any) -> Rule:
        try:
            chosen = rule(*types, **attributes) if callable(rule) else rule
        except TypeError as error:
            raise TypeError(
                f"a function must make a rule from the operands' shapes and the attributes "
                f"{list(attributes)}. {_WRAP} This one failed with: {error}"
            ) from error
        if not isinstance(chosen, Rule | str):
            raise TypeError(f"a function must return a rule, but it returned {chosen!r}. {_WRAP}")
        return chosen if isinstance(chosen, Rule) else Rule(chosen)

    def call(blocks: Sequence[jax.Array], shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
        avals = tuple(
            jax.core.ShapedArray(shape, result.aval.dtype)
            for shape, result in zip(shapes, equation.outvars, strict=True)
        )
        return equation.primitive.bind(*blocks, **equation.params | {"result_avals": avals})

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        return call(arrays, [result.aval.shape for result in equation.outvars])

    def kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        sizes = {axis: jax.lax.axis_size(axis) for axes in assignment.values() for axis in axes}
        results = op.signature.results
        return call(blocks, [block_shape(y.shape, y.spec(assignment), sizes) for y in results])

    whole.__name__ = equation.params["target_name"]
    op, _, _ = PartitionedOp(whole, rule_for, (), ())._build(operands, {})
    if op.signature.permuted:
        raise ValueError(
            "a bare custom call cannot communicate, so its rule can have no permutation factor. "
            "Give a partitioned op whose kernel takes mesh_axes."
        )
    return replace(op, kernel=kernel)


def _replacement(
    entry: PartitionedOp, equation: Any, operands: Sequence[Any], attributes: Any
) -> tuple[Op, list[Any]]:
    is_composite = equation.primitive.name == "composite"
    if is_composite:
        operands = operands[_compat.composite_constant_count(equation) :]
    try:
        inspect.signature(entry).bind(*operands, **attributes)
    except TypeError as error:
        raise TypeError(
            f"the op must take the call's {len(operands)} operand(s) and its attributes "
            f"{list(attributes)} as keywords, but: {error}."
        ) from None
    rule = entry._rule
    with_attributes = PartitionedOp(
        functools.partial(entry._kernel, **attributes),
        rule if isinstance(rule, Rule) else functools.partial(rule, **attributes),
        (),
        (),
    )
    op, _, operands = with_attributes._build(operands, {})
    name = name_of(equation)
    is_wrapped = any(name_of(inner) == name for inner in equations(op.whole.jaxpr))
    # A kernel that communicates is left unwrapped: its collectives would be inside the composite.
    if is_composite and not is_wrapped and not entry._parameters.takes_mesh_axes:
        op = _as_composite(op, equation, attributes)
    return op, operands


def _as_composite(op: Op, equation: Any, attributes: Any) -> Op:
    def kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
        composite = jax.lax.composite(
            lambda *blocks, **_: op.kernel(assignment, blocks),
            equation.params["name"],
            equation.params["version"],
        )
        return composite(*blocks, **attributes)

    return replace(op, kernel=kernel)


def _check_results(op: Op, equation: Any) -> None:
    expected = [(result.aval.shape, str(result.aval.dtype)) for result in equation.outvars]
    found = [
        (result.shape, str(dtype))
        for result, dtype in zip(op.signature.results, op.result_dtypes, strict=True)
    ]
    if found != expected:
        raise ValueError(f"the op must return what the call does, {expected}, but returns {found}.")
