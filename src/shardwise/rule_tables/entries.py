"""What a table's entry makes of the equation that it matches."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from shardwise import _compat
from shardwise._messages import short_repr
from shardwise.partitioning.partitioned import PartitionedOp, definition_of, partitioned
from shardwise.partitioning.rule.binding import bind
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Assignment, Signature
from shardwise.partitioning.tracing.jaxprs import equations
from shardwise.partitioning.tracing.op import Kernel, Op
from shardwise.partitioning.transforms import custom_vjp
from shardwise.rule_tables.custom_derivatives import Arrays, types_of
from shardwise.shardings.known import known_sharding
from shardwise.shardings.specs import Axes

Entry = Rule | PartitionedOp | Callable[..., Rule | str]
Table = Mapping[str, Entry]
Attributes = dict[str, Any]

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


def checked_entry(name: object, entry: object) -> Entry:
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


def apply(table: Table, name: str, equation: JaxprEqn, operands: Arrays) -> Arrays:
    entry, attributes = table[name], equation.params
    if equation.primitive.name in NAMED_CALLS:
        attributes = _compat.attributes_of(equation)
    try:
        if isinstance(entry, PartitionedOp):
            return _replace_call(entry, equation, operands, attributes)
        rule = _rule_of(entry, equation, operands, attributes)
        return _call_on_blocks(name, rule, equation, operands)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{ENTRY_ERROR} {name!r}: {error}") from error


def _rule_of(entry: Entry, equation: JaxprEqn, operands: Arrays, attributes: Attributes) -> Rule:
    if equation.primitive.name == "composite":
        raise TypeError(
            "a composite needs a partitioned op, not a rule alone, since its decomposition must be "
            "traced again at the local shapes. Write sw.partitioned(rule)(decomposition)."
        )
    rule = entry if isinstance(entry, Rule) else _call_rule(entry, operands, attributes)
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
    return rule


def _call_rule(function: Callable[..., object], operands: Arrays, attributes: Attributes) -> Rule:
    described = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=known_sharding(x), weak_type=t.weak_type)
        for x, t in zip(operands, map(jax.typeof, operands), strict=True)
    ]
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


def _call_on_blocks(name: str, rule: Rule, equation: JaxprEqn, operands: Arrays) -> Arrays:
    primitive, params = equation.primitive, equation.params
    shapes = {f"operands[{i}]": jax.typeof(x).shape for i, x in enumerate(operands)}

    def kernel(*operands: jax.Array, mesh_axes: Mapping[str, Axes]) -> Arrays:
        if primitive.name != "ffi_call":  # it works out its results' shapes itself
            return jax.tree.leaves(primitive.bind(*operands, **params))
        avals = [jax.core.ShapedArray(y.shape, y.dtype) for y in params["result_avals"]]
        if any(mesh_axes.values()):
            signature = bind(rule, shapes, {f"result[{i}]": y.shape for i, y in enumerate(avals)})
            local = _result_blocks(signature, operands, mesh_axes)
            avals = [aval.update(shape=shape) for aval, shape in zip(avals, local, strict=True)]
        return primitive.bind(*operands, **params | {"result_avals": tuple(avals)})

    kernel.__name__ = name
    return partitioned(rule)(kernel)(*operands)


def _result_blocks(
    signature: Signature, blocks: Arrays, mesh_axes: Mapping[str, Axes]
) -> list[tuple[int, ...]]:
    counts = {factor: jax.lax.axis_size(axes) for factor, axes in mesh_axes.items()}
    # `mesh_axes` has one entry for all the dimensions of `...`, so those are read from the blocks.
    for operand, block in zip(signature.operands, blocks, strict=True):
        dims = zip(operand.dims, block.shape, strict=True)
        counts |= {dim[0].name: dim[0].size // size for dim, size in dims if len(dim) == 1 and size}
    return [
        tuple(math.prod(size // counts.get(name, 1) for name, size in dim) for dim in result.dims)
        for result in signature.results
    ]


def _replace_call(
    op: PartitionedOp, equation: JaxprEqn, operands: Arrays, attributes: Attributes
) -> Arrays:
    definition, is_composite = definition_of(op), equation.primitive.name == "composite"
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
    expected = [(y.shape, str(y.dtype)) for y in types_of(equation.outvars)]
    if (found := [(y.shape, str(y.dtype)) for y in call.op.result_types]) != expected:
        raise ValueError(f"the op must return what the call does, {expected}, but returns {found}.")

    def as_composite(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        name, version = equation.params["name"], equation.params["version"]
        composite = jax.lax.composite(lambda *xs, **_: kernel(assignment, xs), name, version)
        return composite(*blocks, **attributes)

    is_wrapped = name_of(equation) in map(name_of, equations(call.op.whole.closed.jaxpr))
    # A kernel that communicates is left unwrapped: its collectives would be inside the composite.
    if is_composite and not is_wrapped and not definition.parameters.takes_mesh_axes:
        call = call._replace(op=call.op.derive(Op.transformed, "", as_composite))
    return custom_vjp.run(call, (None,) * len(expected))
