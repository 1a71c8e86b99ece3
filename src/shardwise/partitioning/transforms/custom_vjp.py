"""Runs a call. An op with `defvjp` becomes a `jax.custom_vjp` whose passes are two more ops."""

from dataclasses import replace
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from shardwise.partitioning.lowering.shardings import OutShardings, at_the_call
from shardwise.partitioning.planning.plan import Plan, is_allowed
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.definition import Call
from shardwise.partitioning.tracing.op import WHOLE, Arrays, Op, inexact
from shardwise.partitioning.tracing.passes import Passes
from shardwise.partitioning.tracing.per_device import Shardings, choose_plan
from shardwise.partitioning.transforms import primitive
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.parts import cut_mesh, on_whole_axes, strides_of
from shardwise.shardings.specs import Spec


def run(call: Call, out_shardings: OutShardings) -> list[jax.Array]:
    op, passes, end = call.op, call.passes, len(call.operands)
    if passes is None:
        return primitive.call(op, call.operands, out_shardings)
    count, result_count = len(op.operand_names), len(op.result_types)
    middle = end + len(passes.closed_by_forward)
    argnums = inexact(op.operand_types[:count])

    @jax.custom_vjp
    def differentiable(*arrays: jax.Array) -> list[jax.Array]:
        return primitive.call(op, arrays[:end], out_shardings)

    def forward(*primals: Any) -> tuple[list[jax.Array], jax.tree_util.Partial]:
        if any(primals[i].perturbed and i not in op.unread for i in range(count, end)):
            raise TypeError(
                f"The kernel of {op.name} closes over an array that is being differentiated, and "
                "its backward kernel returns no cotangent for that. Pass the array as an operand."
            )
        arrays = [primal.value for primal in primals]
        operands, avals = arrays[:count], [jax.typeof(x).to_ct_aval() for x in arrays[:count]]
        shardings = at_the_call(op, arrays[:end], out_shardings)
        shardings = shardings if shardings and shardings.axis_sizes else None
        forward_op, backward_op, sources = _ops(passes, shardings)

        kept: OutShardings = (None,) * (len(forward_op.result_types) - result_count)
        like_operands: OutShardings = (None,) * len(argnums)
        if shardings:
            kept = shardings.named(_residual_specs(forward_op, result_count, shardings))
            like_operands = tuple(
                avals[i].sharding if avals[i].sharding.spec.unreduced else sharding
                for i, sharding in enumerate(shardings.named(shardings.in_specs))
                if i in argnums
            )
        results = primitive.call(forward_op, operands + arrays[end:middle], out_shardings + kept)
        if backward_op.forward_split:  # before the backward kernel's closure can change
            backward_op.kept_trace(backward_op.forward_split)
        residuals = [(operands + results)[source] for source in sources]

        def pull_back(residuals: Arrays, closed_over: Arrays, cotangents: Any) -> tuple[Any, ...]:
            given = [_instantiated(cotangents[index]) for index in inexact(op.result_types)]
            found = primitive.call(backward_op, [*residuals, *given, *closed_over], like_operands)
            typed = {i: typed_as(x, avals[i]) for i, x in zip(argnums, found, strict=True)}
            return tuple(map(typed.get, range(len(primals))))

        return results[:result_count], jax.tree_util.Partial(pull_back, residuals, arrays[middle:])

    differentiable.defvjp(forward, lambda pull_back, cts: pull_back(cts), symbolic_zeros=True)
    return differentiable(*primitive.typed_alike(op, [*call.operands, *call.closed_over_by_passes]))


def backward_plan(passes: Passes, shardings: Shardings) -> Plan:
    """The backward op's plan, for cotangents that are sharded as the results are."""
    op, count = passes.op, len(passes.op.operand_names)
    forward_op, backward_op, sources = _ops(passes, shardings)
    specs = [*shardings.in_specs[:count], *shardings.out_specs]
    specs += _residual_specs(forward_op, len(op.result_types), shardings)
    in_specs = [specs[source] for source in sources]
    in_specs += [shardings.out_specs[index] for index in inexact(op.result_types)]
    in_specs += [array.spec({}) for array in backward_op.signature.operands[len(in_specs) :]]
    out_specs = tuple(specs[index] for index in inexact(op.operand_types[:count]))
    return choose_plan(backward_op, Shardings(shardings.mesh, tuple(in_specs), out_specs))[0]


def _ops(passes: Passes, shardings: Shardings | None) -> tuple[Op, Op, list[int]]:
    """`passes.build`. If the shardings are known, each pass takes the op's split where it can."""
    split = shardings and choose_plan(passes.op, shardings)[1]
    *ops, sources = passes.build(passes.op.cache.get(("passes", split), Cache))
    forward_op, backward_op = (
        replace(op, forward_split=split)
        if split and is_allowed(op.signature, split.assignment, split.mesh.shape)
        else op
        for op in ops
    )
    return forward_op, backward_op, sources


def _residual_specs(forward_op: Op, result_count: int, shardings: Shardings) -> list[Spec]:
    """As the kernel returns them and the backward kernel takes them, as far as a type can say."""
    split = forward_op.forward_split or WHOLE
    _, parts = cut_mesh(shardings.mesh, strides_of(split.mesh.shape).values())
    specs = (array.spec(split.assignment) for array in forward_op.signature.results[result_count:])
    return [on_whole_axes(spec, parts) for spec in specs]


def _instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
