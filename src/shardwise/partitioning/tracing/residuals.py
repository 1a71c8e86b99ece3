"""Matches the residuals of `defvjp` with their patterns, and refuses those that would be wrong.

An index into "the arrays" counts through the op's operands, and then its results.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.binding import MisfitError, bind_residuals, matching_table
from shardwise.partitioning.rule.notation import parse
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Array, Assignment, declared_name
from shardwise.partitioning.tracing.arguments import is_array, leaf_names
from shardwise.partitioning.tracing.jaxprs import primitives_by_axis
from shardwise.partitioning.tracing.op import Op

_ONLY_COPIES_HAVE_HALOS = (
    " A residual has a halo only if it is an operand or a result itself, so save that, or only the "
    "interior."
)


def check_arrays(op: Op, residuals: object) -> None:
    leaves, tree = jax.tree.flatten(residuals)
    for index, leaf in enumerate(leaves):
        if not is_array(leaf):
            raise TypeError(
                f"The forward kernel of {op.name} returns {leaf_names('residuals', tree)[index]} = "
                f"{short_repr(leaf)}, which is not an array. To get a static argument, give the "
                "backward kernel a parameter of the same name."
            )


def bind(op: Op, rule: Rule, text: str, tree: PyTreeDef, whole: ClosedJaxpr) -> list[Array]:
    """A residual that is an array with a halo has that halo. No other residual has one."""
    shapes, halos, arrays = {}, [], _arrays(op)
    avals, identical = whole.out_avals[len(op.result_types) :], _identical_arrays(op, whole)
    for name, aval, sources in zip(leaf_names("residuals", tree), avals, identical, strict=True):
        source = next((arrays[index] for index in sources if arrays[index].halos), None)
        shapes[name] = source.shape if source else aval.shape
        halos.append(source.halos if source else ())
    patterns = parse(f"{text} ->")[0] if text.strip() or shapes else ()
    try:
        residuals = bind_residuals(rule, op.signature, patterns, shapes)
    except MisfitError as error:
        hint = _ONLY_COPIES_HAVE_HALOS * any(rule._operand_halos + rule._result_halos)
        raise ValueError(
            f"The residuals of {op.name} do not fit residuals={short_repr(text)}: {error}{hint}\n"
            f"  rule: {op.rule}{matching_table(patterns, shapes)}"
        ) from None
    return [replace(array, halos=own) for array, own in zip(residuals, halos, strict=True)]


def find_copies(
    op: Op, whole: ClosedJaxpr, residuals: Sequence[Array], may_communicate: bool
) -> dict[int, int]:
    """The residuals that are an operand or a result, and which of the arrays.

    The backward pass gets those from outside the op. So an operand is not stored twice, and a
    result comes after its reduction.
    """
    arrays, splittable = _arrays(op), dict(op.signature.splittable)

    def split_factors(array: Array) -> list[tuple[int, str]]:
        named = splittable.keys() | {halo.factor for halo in array.halos}
        return [(i, f) for i, dim in enumerate(array.dims) for f, _ in dim if f in named]

    copies = {}
    for index, candidates in enumerate(_identical_arrays(op, whole)):
        residual = residuals[index]
        must_be_copy = bool(residual.halos)  # as a result of the forward op it would be folded
        if must_be_copy:
            candidates = [next(source for source in candidates if arrays[source].halos)]
        for source in candidates:
            # In the whole trace `ppermute(x, ())` is `x`, so a permuted array only looks like a
            # copy. A reduced result is useful only as a copy, so `check_blocks` tests that one.
            permuted = op.signature.permuted & dict(arrays[source].factors).keys()
            if may_communicate and permuted and not arrays[source].reduced and not must_be_copy:
                continue
            if split_factors(residual) == split_factors(arrays[source]):
                copies[index] = source
            elif must_be_copy or (not may_communicate and index not in copies):
                dims = (" ".join(declared_name(f) for f, _ in dim) for dim in arrays[source].dims)
                raise ValueError(
                    f"In the forward kernel of {op.name}, {residual.name} is "
                    f"{_name(op, source)} itself, whose dimensions are "
                    f"{shorten(list(dims))} in {op.rule}. Give it the same pattern in residuals=."
                )
    return copies


def check_blocks(
    op: Op,
    closed: ClosedJaxpr,
    residuals: Sequence[Array],
    copies: Mapping[int, int],
    assignment: Assignment,
) -> None:
    """Raises if the forward kernel's trace for blocks has a residual that would be wrong."""
    identical = _identical_arrays(op, closed)
    reduced = {
        factor for y in op.signature.results for factor in y.reduced if assignment.get(factor)
    }
    for index, residual in enumerate(residuals):
        if index in copies:
            if copies[index] not in identical[index]:
                raise ValueError(
                    f"In the forward kernel of {op.name}, {residual.name} is "
                    f"{_name(op, copies[index])} itself on one device, but not on blocks. "
                    "If the kernel communicates over a factor, put that in permutation_factors."
                )
        elif lacked := sorted(reduced - dict(residual.factors).keys()):
            position = len(op.result_types) + index
            live, reads = dce_jaxpr(
                closed.jaxpr, [i == position for i in range(len(closed.out_avals))]
            )
            used = primitives_by_axis(live)
            for factor in lacked:
                pairs = zip(op.signature.operands, reads[: len(op.operand_names)], strict=False)
                differs = any(is_read and factor in dict(x.factors) for x, is_read in pairs)
                if differs and not all(
                    used.get(a, set()) - {"axis_index"} for a in assignment[factor]
                ):
                    raise ValueError(
                        f"In the forward kernel of {op.name}, {residual.name} is computed from one "
                        f"block of {declared_name(factor)!r} but lacks that factor, so it differs "
                        "between devices. Save a result itself, which the backward kernel gets "
                        "after the reduction. If no result has the value that you need, return "
                        "it as one more result, with a reduction of its own."
                    )


def _arrays(op: Op) -> tuple[Array, ...]:
    return op.signature.operands[: len(op.operand_names)] + op.signature.results


def _name(op: Op, index: int) -> str:
    return [*op.operand_names, *map("result {}".format, range(len(op.result_types)))][index]


def _identical_arrays(op: Op, closed: ClosedJaxpr) -> list[list[int]]:
    """For each residual, the arrays that are the same variable of the forward kernel's jaxpr."""
    jaxpr, count, end = closed.jaxpr, len(op.operand_names), len(_arrays(op))
    origins = [_origin(jaxpr, atom) for atom in [*jaxpr.invars[:count], *jaxpr.outvars]]
    return [[i for i in range(end) if origins[i] == origin] for origin in origins[end:]]


def _origin(jaxpr: Jaxpr, atom: Var | Literal) -> Hashable:
    """Identifies a value, also where a `jit` returns it twice or passes it through."""
    for equation in (e for e in jaxpr.eqns if e.primitive.name == "jit"):
        inner = equation.params["jaxpr"].jaxpr
        for result, inner_result in zip(equation.outvars, inner.outvars, strict=True):
            if result is atom:
                origin = _origin(inner, inner_result)
                operands = dict(zip(map(id, inner.invars), equation.invars, strict=True))
                if isinstance(origin, int) and origin in operands:
                    return _origin(jaxpr, operands[origin])
                return id(equation), origin
    return id(atom)
