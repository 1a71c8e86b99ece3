"""Derivatives as rewrites of the signature: the derivative of an op is another op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.sharding import NamedSharding

from shardwise.partitioning.op import Op, with_replaced
from shardwise.partitioning.placement import Wishes
from shardwise.partitioning.primitive import call, partitioned_p
from shardwise.partitioning.signature import Array, Assignment
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.known import undecided_axes

Indices = tuple[int, ...]


def register() -> None:
    ad.primitive_jvps[partitioned_p] = _jvp
    ad.primitive_transposes[partitioned_p] = _transpose


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, wishes: Wishes) -> Any:
    results = call(op, primals, wishes)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = tuple(
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and _is_inexact(op.operand_types[index].dtype)
    )
    inexact = _inexact_results(op)
    if not moving or not inexact:
        return results, zeros
    changes = call(
        op.derive(_tangent_op, moving),
        [*primals, *(tangents[index] for index in moving)],
        tuple(wishes[index] for index in inexact),
    )
    changes = [typed_as(dy, jax.typeof(results[i])) for i, dy in zip(inexact, changes, strict=True)]
    return results, with_replaced(zeros, dict(zip(inexact, changes, strict=True)))


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op, wishes: Wishes) -> list[Any]:
    linear = tuple(index for index, x in enumerate(operands) if ad.is_undefined_primal(x))
    flowing = tuple(index for index, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero))
    nothing = [None] * len(operands)
    if not flowing:
        return nothing

    if op.tangent_of is None:
        base, moving, sources = op, linear, flowing
    else:
        # Differentiate the original kernel: a `custom_vjp` in it has no forward mode to transpose.
        base, with_tangents = op.tangent_of
        moving = tuple(with_tangents[index - len(base.operand_types)] for index in linear)
        sources = tuple(_inexact_results(base)[index] for index in flowing)
    point = [
        ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x
        for x in operands[: len(base.operand_types)]
    ]
    avals = [operands[index].aval for index in linear]
    pulled_back = call(
        base.derive(_transposed_op, moving, sources),
        [*point, *(cotangents[index] for index in flowing)],
        tuple(map(_wish_for_type, avals)),
    )
    return with_replaced(nothing, dict(zip(linear, map(typed_as, pulled_back, avals), strict=True)))


def _tangent_op(op: Op, moving: Indices) -> Op:
    """From the operands and the tangents of `moving` to the tangents of the inexact results."""
    inexact, count = _inexact_results(op), len(op.operand_types)

    def kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
        function = _restricted(op, assignment, blocks[:count], moving, inexact)
        return jax.jvp(function, _pick(blocks, moving), tuple(blocks[count:]))[1]

    operands = op.signature.operands
    return replace(
        op,
        name=f"jvp({op.name})",
        signature=replace(
            op.signature,
            operands=operands + _pick(operands, moving),
            results=_pick(op.signature.results, inexact),
        ),
        kernel=kernel,
        operand_types=op.operand_types + _pick(op.operand_types, moving),
        result_dtypes=_pick(op.result_dtypes, inexact),
        tangent_of=(op, moving),
    )


def _transposed_op(op: Op, moving: Indices, sources: Indices) -> Op:
    """From the operands and the cotangents of results `sources` to the cotangents of `moving`."""
    count, results = len(op.operand_types), _pick(op.signature.results, sources)

    def kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
        function = _restricted(op, assignment, blocks[:count], moving, sources)
        _, pull_back = jax.vjp(function, *_pick(blocks, moving))
        shares = (
            _share(cotangent, result, assignment)
            for cotangent, result in zip(blocks[count:], results, strict=True)
        )
        return pull_back(tuple(shares))

    # Every device adds its part to the cotangent of an operand that it shares with others.
    everything = frozenset(factor.name for factor in op.signature.splittable)
    cotangent_types = tuple(
        jax.ShapeDtypeStruct(result.shape, dtype)
        for result, dtype in zip(results, _pick(op.result_dtypes, sources), strict=True)
    )
    return replace(
        op,
        name=f"vjp({op.name})",
        signature=replace(
            op.signature,
            operands=op.signature.operands + results,
            results=tuple(
                replace(operand, summed=everything)
                for operand in _pick(op.signature.operands, moving)
            ),
        ),
        kernel=kernel,
        operand_types=op.operand_types + cotangent_types,
        result_dtypes=tuple(type_.dtype for type_ in _pick(op.operand_types, moving)),
        tangent_of=None,
    )


def _share(cotangent: jax.Array, result: Array, assignment: Assignment) -> jax.Array:
    """Where the kernel returns copies of a result, each copy takes its share of the cotangent."""
    accounted = {*sum(result.spec(assignment), ()), *result.summed_axes(assignment)}
    copied_over = {axis for axes in assignment.values() for axis in axes} - accounted
    return cotangent / jax.lax.axis_size(tuple(copied_over)) if copied_over else cotangent


def _restricted(
    op: Op, assignment: Assignment, blocks: Sequence[jax.Array], moving: Indices, kept: Indices
) -> Any:
    """The kernel as a function from the operands in `moving` to the results in `kept`."""

    def function(*moved: jax.Array) -> tuple[jax.Array, ...]:
        operands = with_replaced(blocks, dict(zip(moving, moved, strict=True)))
        return _pick(op.kernel(assignment, operands), kept)

    return function


def _wish_for_type(aval: Any) -> NamedSharding | None:
    """A cotangent has its operand's type. Only over Auto axes is there anything left to choose."""
    mesh = aval.sharding.mesh
    return None if mesh.empty or undecided_axes(mesh) else aval.sharding


def _inexact_results(op: Op) -> Indices:
    return tuple(index for index, dtype in enumerate(op.result_dtypes) if _is_inexact(dtype))


def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _pick(values: Sequence[Any], indices: Indices) -> tuple[Any, ...]:
    return tuple(values[index] for index in indices)
