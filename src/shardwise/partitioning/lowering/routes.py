"""The lowering rule. It takes one of three routes: the bare kernel, `shard_map`, or callbacks."""

import warnings
from collections.abc import Callable

from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh

from shardwise.partitioning.lowering import functions
from shardwise.partitioning.lowering.callbacks import add_cache_tag, through_callbacks
from shardwise.partitioning.lowering.functions import ArrayFunction, lower_function
from shardwise.partitioning.lowering.shard_map import through_shard_map
from shardwise.partitioning.lowering.shardings import OutShardings, of_results, of_types, open_specs
from shardwise.partitioning.tracing.context import exporting, on_one_tpu, request_sw_jit, set_to
from shardwise.partitioning.tracing.jaxprs import calls_host, calls_pallas
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.known import undecided_axes
from shardwise.shardings.specs import Axes


def lower(
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    op: Op,
    out_shardings: OutShardings,
    under_sw_jit: Callable[[AbstractMesh], ArrayFunction] | None = None,
) -> list[ir.Value]:
    """Only here are the platform and the number of devices known."""
    typed = of_types(op, functions.avals_in(ctx), out_shardings)
    mesh, requested = typed.mesh.abstract_mesh, open_specs(op, out_shardings)
    typed = typed._replace(mesh=functions.auto_mesh(ctx, mesh))
    with (
        op.context.with_settings(),
        set_to(exporting, ctx.module_context.lowering_parameters.for_export),
        set_to(on_one_tpu, set(ctx.module_context.platforms) == {"tpu"}),
    ):
        # Pallas's TPU lowering wants every axis of a shard_map's mesh manual, even one of size 1.
        needs_shard_map = on_one_tpu.get() and 0 < len(mesh.manual_axes) < len(mesh.axis_names)
        if functions.device_count(ctx, mesh) == 1 and not needs_shard_map:
            return lower_function(ctx, operands, op, mesh)
        if not mesh.empty and not undecided_axes(mesh):
            return lower_function(ctx, operands, through_shard_map(op, typed), mesh)
        if under_sw_jit:
            function = under_sw_jit(mesh)
        elif obstacle := _obstacle_to_callbacks(ctx, op):
            function = _without_callbacks(op, typed, mesh.auto_axes, obstacle)
        else:
            function = through_callbacks(op, typed.mesh.abstract_mesh, requested)
            add_cache_tag(ctx.module_context.module)
        return lower_function(ctx, operands, function, mesh, requested)


def _obstacle_to_callbacks(ctx: LoweringRuleContext, op: Op) -> str | None:
    if "tpu" in ctx.module_context.platforms:
        return "on TPU"
    if exporting.get():
        return "under jax.export"
    if functions.is_inside_shard_map(ctx):
        return "inside a partly manual shard_map"
    if not op.is_builtin and (calls_host(op.whole.closed.jaxpr) or op.effects):
        return "since its kernel has a host callback or another side effect"
    return None


def _without_callbacks(op: Op, typed: Shardings, auto_axes: Axes, obstacle: str) -> ArrayFunction:
    """All that is known of Auto axes is what the op's `out_sharding` says."""
    is_discarded = request_sw_jit()
    if shardings := of_results(op, typed, auto_axes):
        return through_shard_map(op, shardings)
    if not is_discarded:
        # With no stack level, Python's default filter shows each text once.
        warnings.warn(  # noqa: B028
            f"{op.declared.name} cannot be partitioned over Auto axes {obstacle}. Its values are "
            "right, but XLA may gather its operands. To have it partitioned, make the outermost "
            "jit sw.jit, use a mesh of Explicit axes, or wrap the call in "
            "jax.sharding.explicit_axes."
        )
    # Outside a shard_map, XLA runs a callback on one device, which some runtimes refuse, and
    # Pallas does not lower for several.
    if calls_host(op.whole.closed.jaxpr) or calls_pallas(op.whole.closed.jaxpr):
        return through_shard_map(op, typed)
    return set_to(on_one_tpu, False)(op)
