"""Lowers a Python function in place of a primitive, on a mesh whose axes are all Auto."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax.core import ShapedArray
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardwise import _compat
from shardwise.partitioning.tracing.context import NO_MESH
from shardwise.shardings.specs import OpenSpec, to_partition_spec

ArrayFunction = Callable[..., Sequence[jax.Array]]


def lower_function(
    ctx: LoweringRuleContext,
    operands: Sequence[ir.Value],
    function: ArrayFunction,
    mesh: AbstractMesh,
    requested: Sequence[OpenSpec | None] = (),
) -> list[ir.Value]:
    """`function` sees no shardings in its types. Its results get theirs, and those `requested`."""
    inner, requested = ctx, requested or [None] * len(ctx.avals_out)
    if not is_inside_shard_map(ctx):
        mesh = mesh if device_count(ctx, mesh) > 1 else NO_MESH
        inner = _compat.with_device_assignment(ctx, auto_mesh(ctx, mesh))
    mesh = mesh if mesh.empty else auto_mesh(ctx, mesh)
    with _compat.lowering_parts_of_axes(), jax.sharding.use_abstract_mesh(mesh):
        inner = inner.replace(avals_in=[ShapedArray(x.shape, x.dtype) for x in avals_in(ctx)])
        rule = mlir.lower_fun(lambda *xs: constrained(function(*xs), mesh, requested))
        results = rule(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    # The constraint from a type leaves Auto axes open, so propagation could add one to a result
    # whose every dimension was requested.
    return [
        result if spec and None not in spec else lower_with_sharding_in_types(ctx, result, aval)
        for result, aval, spec in zip(results, ctx.avals_out, requested, strict=True)
    ]


def constrained(
    arrays: Sequence[jax.Array], mesh: AbstractMesh, specs: Sequence[OpenSpec | None]
) -> list[jax.Array]:
    return [
        array
        if spec is None
        else jax.lax.with_sharding_constraint(array, NamedSharding(mesh, to_partition_spec(spec)))
        for array, spec in zip(arrays, specs, strict=True)
    ]


def avals_in(ctx: LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_in)


def is_inside_shard_map(ctx: LoweringRuleContext) -> bool:
    return isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext)


def device_count(ctx: LoweringRuleContext, mesh: AbstractMesh) -> int:
    """The number of devices that are left to split over, inside any `shard_map`."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    return context.num_devices


def auto_mesh(ctx: LoweringRuleContext, mesh: AbstractMesh) -> AbstractMesh:
    """`mesh` with its Explicit axes made Auto. If no type names a mesh, one axis stands in."""
    if mesh.empty and (count := device_count(ctx, mesh)) > 1:
        return AbstractMesh((count,), ("devices",), (AxisType.Auto,))
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
