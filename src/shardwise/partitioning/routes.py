"""How an op reaches XLA: through `shard_map`, through `custom_partitioning`, or whole."""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from shardwise import _compat
from shardwise.partitioning.callbacks import with_callbacks
from shardwise.partitioning.fingerprint import add_fingerprint
from shardwise.partitioning.op import NO_MESH, Op, calls_host
from shardwise.partitioning.per_device import per_device_function, plan_op
from shardwise.partitioning.placement import Placement, Wishes, concrete_placement, typed_placement
from shardwise.shardings.known import undecided_axes
from shardwise.shardings.specs import (
    Spec,
    block_shape,
    prime_factors,
    to_open_spec,
    to_partition_spec,
)

Function = Callable[..., Sequence[jax.Array]]

_exporting = ContextVar("exporting", default=False)


def run_eagerly(*operands: Any, op: Op, wishes: Wishes) -> Sequence[jax.Array]:
    """A call on concrete arrays, whose shardings are known on every kind of axis."""
    placement = concrete_placement(op, operands, wishes)
    mesh = placement.mesh
    if isinstance(mesh, Mesh):
        operands = tuple(map(_onto(mesh), operands, placement.arriving))
    with jax.disable_jit(False):
        return op.derive(_jitted, placement)(*operands)


def is_exporting() -> bool:
    """For a kernel: whether `jax.export` is lowering it, and so will refuse most custom calls."""
    return _exporting.get()


def lower(ctx: Any, *operands: Any, op: Op, wishes: Wishes) -> Any:
    """The lowering rule, which alone knows the platform and the number of devices."""
    before = _exporting.set(ctx.module_context.lowering_parameters.for_export)
    try:
        return _lower(ctx, operands, op, wishes)
    finally:
        _exporting.reset(before)


def _lower(ctx: Any, operands: Sequence[Any], op: Op, wishes: Wishes) -> Any:
    placement = typed_placement(op, ctx.avals_in, wishes)
    mesh = placement.mesh.abstract_mesh
    axis_context = ctx.module_context.axis_context
    inside_shard_map = isinstance(axis_context, mlir.SPMDAxisContext)
    if inside_shard_map:
        alone = all(size == 1 for size in placement.axis_sizes.values())
    else:
        alone = axis_context.num_devices == 1

    if alone:
        return _lower_untyped(ctx, operands, _whole(op), mesh if inside_shard_map else NO_MESH)
    if not mesh.empty and not undecided_axes(mesh):
        return _lower_mapped(ctx, operands, op, placement)

    if mesh.empty:
        mesh = _finest_mesh(axis_context.num_devices)
    auto_mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    if obstacle := _obstacle_to_callbacks(ctx, op, inside_shard_map):
        warn_unpartitioned(op, obstacle)
        if calls_host(op.whole):  # XLA would run it on one device, and some runtimes refuse
            return _lower_mapped(ctx, operands, op, placement._replace(mesh=mesh))
        function = _whole(op)
    else:
        function = with_callbacks(op, auto_mesh, wishes)
        add_fingerprint(ctx.module_context.module, op, auto_mesh)
        ctx = _compat.with_device_assignment(ctx)
    return _lower_untyped(ctx, operands, _constrained(function, auto_mesh, wishes), auto_mesh)


def warn_unpartitioned(op: Op, obstacle: str) -> None:
    # With no stack level, Python's default filter shows each text once.
    warnings.warn(  # noqa: B028
        f"{op.name.split('(')[-1].rstrip(')')} cannot be partitioned over Auto axes {obstacle}. "
        "Its values are right, but XLA may gather its operands. To have it partitioned, use a mesh "
        "of Explicit axes, or wrap the call in jax.sharding.explicit_axes."
    )


def _obstacle_to_callbacks(ctx: Any, op: Op, inside_shard_map: bool) -> str | None:
    if "tpu" in ctx.module_context.platforms:
        return "on TPU"
    if is_exporting():
        return "under jax.export"
    if inside_shard_map:
        return "inside a partly manual shard_map"
    if calls_host(op.whole) or op.effects:
        return "since its kernel has a host callback or another side effect"
    return None


def _jitted(op: Op, placement: Placement) -> Function:
    function = _whole(op) if placement.mesh.empty else _through_shard_map(op, placement)
    function.__name__ = op.name
    mesh = placement.mesh
    if isinstance(mesh, Mesh) and mesh.explicit_axes and mesh.auto_axes:
        # Left alone, jit would drop or reorder Auto axes that share a dimension with Explicit ones.
        wanted = [NamedSharding(mesh, to_partition_spec(spec)) for spec in placement.wanted]
        return jax.jit(function, out_shardings=wanted)
    return jax.jit(function)


def _whole(op: Op) -> Function:
    def whole(*operands: jax.Array) -> Sequence[jax.Array]:
        with op.tracing():
            return op.run({}, {}, operands)

    return whole


def _through_shard_map(op: Op, placement: Placement) -> Function:
    mesh, arriving, wanted = placement
    sizes = placement.axis_sizes
    function = per_device_function(op, plan_op(op, sizes, arriving, wanted), sizes)
    types = op.operand_types

    def per_device(*blocks: jax.Array | None) -> Sequence[jax.Array]:
        return function(
            *(
                jnp.zeros(block_shape(t.shape, spec, sizes), t.dtype) if block is None else block
                for block, spec, t in zip(blocks, arriving, types, strict=True)
            )
        )

    def mapped(*operands: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.shard_map(
                per_device,
                mesh=mesh,
                in_specs=tuple(map(to_partition_spec, arriving)),
                out_specs=list(map(to_partition_spec, wanted)),
                axis_names=set(sizes),
                check_vma=False,
            )(*(x if x.size else None for x in operands))  # XLA fails if all operands are empty

    return mapped


def _constrained(function: Function, mesh: AbstractMesh, wishes: Wishes) -> Function:
    def constrain(result: jax.Array, wish: NamedSharding | None) -> jax.Array:
        if wish is None:
            return result
        spec = to_partition_spec(to_open_spec(wish.spec, result.ndim))
        return jax.lax.with_sharding_constraint(result, NamedSharding(mesh, spec))

    return lambda *operands: list(map(constrain, function(*operands), wishes))


def _lower_mapped(ctx: Any, operands: Sequence[Any], op: Op, placement: Placement) -> Any:
    avals = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in ctx.avals_in]
    with op.tracing():
        return _lower_with_types(ctx, operands, _through_shard_map(op, placement), avals)


def _lower_untyped(
    ctx: Any, operands: Sequence[Any], function: Function, mesh: AbstractMesh
) -> Any:
    """Lowers `function` with no shardings in its types, then gives the results theirs."""
    with jax.sharding.use_abstract_mesh(mesh):
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        results = _lower_with_types(ctx, operands, function, avals)
    return [
        _compat.lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]


def _lower_with_types(ctx: Any, operands: Sequence[Any], function: Function, avals: Any) -> Any:
    retyped = ctx.replace(avals_in=avals)
    results = mlir.lower_fun(function)(retyped, *operands)
    ctx.set_tokens_out(retyped.tokens_out)
    return results


def _finest_mesh(device_count: int) -> AbstractMesh:
    """Stands in when a program has several devices, but no type names their mesh."""
    sizes = prime_factors(device_count)
    names = tuple(f"axis_{index}" for index in range(len(sizes)))
    return AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))


def _onto(mesh: Mesh) -> Callable[[Any, Spec], Any]:
    def move(operand: Any, spec: Spec) -> Any:
        sharding = getattr(operand, "sharding", None)
        if sharding is None or getattr(sharding, "mesh", None) == mesh or not operand.committed:
            return operand
        return jax.device_put(operand, NamedSharding(mesh, to_partition_spec(spec)))

    return move
