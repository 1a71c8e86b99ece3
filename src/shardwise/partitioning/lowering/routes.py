"""The lowering rule. It chooses between `shard_map`, `custom_partitioning` and the whole kernel."""

import warnings
from collections.abc import Callable

from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh

from shardwise.partitioning.lowering.cache_tag import add_cache_tag
from shardwise.partitioning.lowering.callbacks import with_callbacks
from shardwise.partitioning.lowering.functions import (
    Values,
    as_auto,
    avals_in,
    device_count,
    finest_mesh,
    is_inside_shard_map,
    lower_on_one_device,
    lower_typed,
    lower_untyped,
    lower_with_devices,
    with_result_shardings,
)
from shardwise.partitioning.lowering.known_shardings import OutShardings, of_types, open_specs
from shardwise.partitioning.lowering.shard_map import in_specs_for_results, through_shard_map
from shardwise.partitioning.lowering.sw_jit_requests import request_sw_jit
from shardwise.partitioning.tracing.context import exporting, on_one_tpu, with_flag
from shardwise.partitioning.tracing.jaxprs import calls_host, calls_pallas
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.known import undecided_axes


def lower(
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    op: Op,
    out_shardings: OutShardings,
    on_auto_axes: Callable[[AbstractMesh], Values] | None = None,
) -> Values:
    """Only here are the platform and the number of devices known.

    `on_auto_axes` is `sw.jit`'s lowering, for the case that XLA would choose the shardings.
    """
    with (
        with_flag(exporting, ctx.module_context.lowering_parameters.for_export),
        with_flag(on_one_tpu, set(ctx.module_context.platforms) == {"tpu"}),
    ):
        shardings = of_types(op, avals_in(ctx), out_shardings)
        mesh = shardings.mesh.abstract_mesh
        # Pallas's TPU lowering wants every axis of a shard_map's mesh manual, even one of size 1.
        is_partly_manual = 0 < len(mesh.manual_axes) < len(mesh.axis_names)
        if device_count(ctx, mesh) == 1 and not (is_partly_manual and on_one_tpu.get()):
            return lower_on_one_device(ctx, operands, op, mesh)
        if not mesh.empty and not undecided_axes(mesh):
            with op.context.with_settings():
                return lower_typed(ctx, operands, through_shard_map(op, shardings))

        auto_mesh = finest_mesh(device_count(ctx, mesh)) if mesh.empty else as_auto(mesh)
        if on_auto_axes:
            results = on_auto_axes(mesh)
        elif obstacle := _obstacle_to_callbacks(ctx, op):
            typed = shardings._replace(mesh=auto_mesh)
            results = _lower_without_callbacks(ctx, operands, op, typed, mesh.auto_axes, obstacle)
        else:
            function = with_callbacks(op, auto_mesh, out_shardings)
            add_cache_tag(ctx.module_context.module, op, auto_mesh)
            results = lower_with_devices(ctx, operands, function, auto_mesh)
        return with_result_shardings(ctx, results, auto_mesh, open_specs(op, out_shardings))


def _obstacle_to_callbacks(ctx: LoweringRuleContext, op: Op) -> str | None:
    if "tpu" in ctx.module_context.platforms:
        return "on TPU"
    if exporting.get():
        return "under jax.export"
    if is_inside_shard_map(ctx):
        return "inside a partly manual shard_map"
    if not op.is_builtin and (calls_host(op.whole.closed.jaxpr) or op.effects):
        return "since its kernel has a host callback or another side effect"
    return None


def _lower_without_callbacks(
    ctx: LoweringRuleContext,
    operands: Values,
    op: Op,
    typed: Shardings,
    auto_axes: tuple[str, ...],
    obstacle: str,
) -> Values:
    """All that is known of Auto axes is what the op's `out_sharding` says."""
    mesh = typed.mesh.abstract_mesh
    is_discarded = request_sw_jit()
    if in_specs := in_specs_for_results(op, typed, auto_axes):
        function = through_shard_map(op, typed._replace(in_specs=in_specs))
        with op.context.with_settings():
            return lower_untyped(ctx, operands, function, mesh)

    if not is_discarded:
        # With no stack level, Python's default filter shows each text once.
        warnings.warn(  # noqa: B028
            f"{op.declared_name} cannot be partitioned over Auto axes {obstacle}. Its values are "
            "right, but XLA may gather its operands. To have it partitioned, make the outermost "
            "jit sw.jit, use a mesh of Explicit axes, or wrap the call in "
            "jax.sharding.explicit_axes."
        )
    # Outside a shard_map, XLA runs a callback on one device, which some runtimes refuse, and
    # Pallas does not lower for several.
    whole = op.whole.closed.jaxpr
    if calls_host(whole) or calls_pallas(whole):
        with op.context.with_settings():
            return lower_untyped(ctx, operands, through_shard_map(op, typed), mesh)
    with with_flag(on_one_tpu, False):
        return lower_untyped(ctx, operands, op, mesh)
