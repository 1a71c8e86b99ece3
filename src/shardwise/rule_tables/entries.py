"""What a table's entry makes of the equation that it matches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from shardwise import _compat
from shardwise._messages import short_repr
from shardwise.partitioning.partitioned import PartitionedOp, definition_of
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Assignment
from shardwise.partitioning.tracing.building import build, types_of
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.definition import Call, Definition
from shardwise.partitioning.tracing.jaxprs import equations
from shardwise.partitioning.tracing.op import Kernel, Op
from shardwise.partitioning.transforms import custom_vjp
from shardwise.rule_tables.custom_derivatives import rebind
from shardwise.shardings.known import known_sharding
from shardwise.shardings.specs import block_shape

Entry = Rule | PartitionedOp | Callable[..., Rule | str]
Arrays = Sequence[jax.Array]

NAMED_CALLS = {"ffi_call": "target_name", "composite": "name"}  # and the parameter with the name
ENTRY_ERROR = "In the table's entry for"
_WRAP = "For one that replaces the call, write sw.partitioned(rule)(function)."


def name_of(equation: JaxprEqn) -> str | None:
    """The name under which a table would list the equation."""
    name = equation.primitive.name
    if name in NAMED_CALLS:
        return equation.params[NAMED_CALLS[name]]
    # A jaxpr has its sizes written into it, so its primitive cannot be bound on blocks.
    return None if any(True for _ in jaxprs_in_params(equation.params)) else name


class Table:
    def __init__(self, entries: Mapping[str, object]) -> None:
        self._entries = {name: _checked(name, entry) for name, entry in entries.items()}
        self.names = frozenset(entries)

    def apply(self, equation: JaxprEqn, operands: Arrays) -> list[jax.Array]:
        name = name_of(equation)
        assert name is not None
        entry, attributes = self._entries[name], equation.params
        if equation.primitive.name in NAMED_CALLS:
            attributes = _compat.attributes_of(equation)
        try:
            if isinstance(entry, PartitionedOp):
                call = _replacement(definition_of(entry), equation, operands, attributes)
            else:
                call = _same_call_on_blocks(entry, equation, operands, attributes)
            _check_results(call.op, equation)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{ENTRY_ERROR} {name!r}: {error}") from error
        return custom_vjp.run(call, (None,) * len(call.op.result_types))


def _checked(name: object, entry: object) -> Entry:
    if not isinstance(name, str):
        raise TypeError(
            "A table's keys are the names of targets, composites or primitives, as strings, not "
            f"{name!r}."
        )
    if isinstance(entry, str):
        try:
            return Rule(entry)
        except ValueError as error:
            raise ValueError(f"{ENTRY_ERROR} {name!r}: {error}") from None
    if not isinstance(entry, Rule) and not callable(entry):
        raise TypeError(
            f"The table's entry for {name!r} is {short_repr(entry)}. Give a rule, a function that "
            "returns one, or a partitioned op."
        )
    return entry


def _same_call_on_blocks(
    entry: Entry, equation: JaxprEqn, operands: Arrays, attributes: dict[str, Any]
) -> Call:
    if equation.primitive.name == "composite":
        raise TypeError(
            "a composite needs a partitioned op, not a rule alone, since its decomposition must be "
            "traced again at the local shapes. Write sw.partitioned(rule)(decomposition)."
        )
    types = types_of(operands)
    rule = entry if isinstance(entry, Rule) else _call_rule(entry, operands, types, attributes)
    if rule.permutation_factors:
        raise ValueError(
            "a bare custom call cannot communicate, so its rule can have no permutation factor. "
            "Give a partitioned op whose kernel takes mesh_axes."
        )
    if any(rule._operand_halos + rule._result_halos):
        raise ValueError(
            "the program calls it on arrays with no halo, so its rule can have none. Give a "
            "partitioned op with the halo, whose kernel returns what the call would."
        )

    def kernel(assignment: Assignment, blocks: Arrays) -> list[jax.Array]:
        if equation.primitive.name != "ffi_call":  # it works out its results' shapes itself
            return rebind(equation, blocks)
        avals = [jax.core.ShapedArray(y.shape, y.dtype) for y in equation.params["result_avals"]]
        if sizes := {axis: jax.lax.axis_size(axis) for a in assignment.values() for axis in a}:
            avals = [
                aval.update(shape=block_shape(y.shape, y.spec(assignment), sizes))
                for aval, y in zip(avals, op.signature.results, strict=True)
            ]
        return equation.primitive.bind(*blocks, **equation.params | {"result_avals": tuple(avals)})

    name = str(name_of(equation)).strip("_")
    named = {f"operand {index}": type_ for index, type_ in enumerate(types)}
    op, tree = build(name, rule, kernel, named, (), Cache(), is_builtin=False)
    return Call(op, tree, list(operands))


def _call_rule(
    function: Callable[..., object],
    operands: Arrays,
    types: Sequence[jax.ShapeDtypeStruct],
    attributes: dict[str, Any],
) -> Rule:
    described = (t.update(sharding=known_sharding(x)) for x, t in zip(operands, types, strict=True))
    try:
        rule = function(*described, **attributes)
    except TypeError as error:
        raise TypeError(
            f"a function must make a rule from the operands' shapes and the attributes "
            f"{list(attributes)}. {_WRAP} This one failed with: {error}"
        ) from error
    if not isinstance(rule, Rule | str):
        raise TypeError(
            f"a function must return a rule, but it returned {short_repr(rule)}. {_WRAP}"
        )
    return rule if isinstance(rule, Rule) else Rule(rule)


def _replacement(
    definition: Definition, equation: JaxprEqn, operands: Arrays, attributes: dict[str, Any]
) -> Call:
    is_composite = equation.primitive.name == "composite"
    if is_composite:
        operands = operands[_compat.composite_constant_count(equation) :]
    try:
        definition.parameters.signature.bind(*operands, **attributes)
    except TypeError as error:
        raise TypeError(
            f"the op must take the call's {len(operands)} operand(s) and its attributes "
            f"{list(attributes)} as keywords, but: {error}."
        ) from None
    call = definition.with_keywords(attributes).call(operands, {})
    op = call.op
    is_wrapped = name_of(equation) in map(name_of, equations(op.whole.closed.jaxpr))
    # A kernel that communicates is left unwrapped: its collectives would be inside the composite.
    if is_composite and not is_wrapped and not definition.parameters.takes_mesh_axes:
        op = op.derive(functools.partial(_as_composite, equation, attributes))
    return call._replace(op=op)


def _as_composite(equation: JaxprEqn, attributes: dict[str, Any], op: Op) -> Op:
    def composite(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        name, version = equation.params["name"], equation.params["version"]
        call = jax.lax.composite(lambda *blocks, **_: kernel(assignment, blocks), name, version)
        return call(*blocks, **attributes)

    return op.transformed("", composite)


def _check_results(op: Op, equation: JaxprEqn) -> None:
    avals: list[Any] = [result.aval for result in equation.outvars]
    expected = [(aval.shape, str(aval.dtype)) for aval in avals]
    found = [(type_.shape, str(type_.dtype)) for type_ in op.result_types]
    if found != expected:
        raise ValueError(f"the op must return what the call does, {expected}, but returns {found}.")
