"""The route for known shardings: `shard_map`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, AxisType

from shardwise.partitioning.lowering.functions import ArrayFunction
from shardwise.partitioning.planning.plan import Plan, is_allowed
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.op import Op, Split
from shardwise.partitioning.tracing.per_device import (
    Shardings,
    choose_plan,
    partitioned_or_whole,
    per_device_jaxpr,
)
from shardwise.shardings.specs import Axes, Spec, to_partition_spec


def plan_for_shard_map(op: Op, shardings: Shardings) -> tuple[Plan, Split]:
    return choose_plan(op, shardings, _all_manual(shardings.mesh.abstract_mesh), op.kept_trace)


@functools.lru_cache
def _all_manual(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))


def in_specs_for_results(op: Op, shardings: Shardings, auto_axes: Axes) -> tuple[Spec, ...] | None:
    """Operand specs that suit the `out_specs`. None if those split the kernel over no Auto axis."""
    signature, assignment = op.signature, plan_for_shard_map(op, shardings)[1].assignment
    used = [axis for axis in auto_axes if any(axis in axes for axes in assignment.values())]
    if not used:
        return None
    # A kernel that moves the axes itself, as an FFT does, takes its operands split in any way.
    in_results = {factor.name for result in signature.results for factor in result.factors}
    movable = [name for name, _ in signature.splittable if name in signature.permuted - in_results]
    in_operands = {axis for x in signature.operands for axes in x.spec(assignment) for axis in axes}
    for axis in (axis for axis in used if axis not in in_operands):
        for name in sorted(movable, key=lambda name: len(assignment.get(name, ()))):
            extended = assignment | {name: (*assignment.get(name, ()), axis)}
            if is_allowed(signature, extended, shardings.axis_sizes):
                assignment = extended
                break
    return tuple(operand.spec(assignment) for operand in signature.operands)


def through_shard_map(op: Op, shardings: Shardings) -> ArrayFunction:
    plan, split = plan_for_shard_map(op, shardings)
    return _mapped(op, shardings, per_device_jaxpr(op, shardings, plan, split, op.trace(split)))


def after_propagation(op: Op, shardings: Shardings) -> ArrayFunction:
    """`through_shard_map`, for shardings that the caller did not choose."""
    op.guard()  # here, since a failure to trace the blocks is only a warning
    mesh = _all_manual(shardings.mesh.abstract_mesh)
    return _mapped(op, shardings, partitioned_or_whole(op, shardings, mesh, op.trace))


def _mapped(op: Op, shardings: Shardings, closed: ClosedJaxpr) -> ArrayFunction:
    def per_device(*blocks: jax.Array | None) -> Sequence[jax.Array]:
        with op.context.with_settings():
            operands = [
                jnp.zeros(aval.shape, aval.dtype) if block is None else block
                for block, aval in zip(blocks, closed.in_avals, strict=True)
            ]
            return evaluate(closed, operands)

    def mapped(*operands: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(shardings.mesh.abstract_mesh):
            return jax.shard_map(
                per_device,
                mesh=shardings.mesh,
                in_specs=tuple(map(to_partition_spec, shardings.in_specs)),
                out_specs=list(map(to_partition_spec, shardings.out_specs)),
                axis_names=set(shardings.axis_sizes),
                check_vma=False,
            )(*(x if x.size else None for x in operands))  # XLA fails if all operands are empty

    return mapped
