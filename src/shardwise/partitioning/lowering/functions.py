"""Lowers a Python function in place of a primitive, with or without shardings in its types."""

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
from shardwise.shardings.specs import OpenSpec, prime_factors, to_partition_spec

ArrayFunction = Callable[..., Sequence[jax.Array]]
Values = Sequence[ir.Value]


def lower_typed(ctx: LoweringRuleContext, operands: Values, function: ArrayFunction) -> Values:
    avals = [ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding) for aval in avals_in(ctx)]
    return _lower(ctx, operands, function, avals)


def lower_untyped(
    ctx: LoweringRuleContext, operands: Values, function: ArrayFunction, mesh: AbstractMesh
) -> Values:
    """Lowers `function` under `mesh`, with no shardings in its types."""
    with jax.sharding.use_abstract_mesh(mesh):
        avals = [ShapedArray(aval.shape, aval.dtype) for aval in avals_in(ctx)]
        return _lower(ctx, operands, lambda *xs: function(*xs), avals)


def lower_with_devices(
    ctx: LoweringRuleContext, operands: Values, function: ArrayFunction, mesh: AbstractMesh
) -> Values:
    """`lower_untyped`, for a function that may call a `custom_partitioning` op."""
    with_devices = _compat.with_device_assignment(ctx, mesh)
    results = lower_untyped(with_devices, operands, function, mesh)
    ctx.tokens_out = with_devices.tokens_out
    return results


def lower_on_one_device(
    ctx: LoweringRuleContext, operands: Values, function: ArrayFunction, mesh: AbstractMesh
) -> Values:
    if is_inside_shard_map(ctx):
        results = lower_untyped(ctx, operands, function, mesh)
    else:
        results = lower_with_devices(ctx, operands, function, NO_MESH)
    return with_result_shardings(ctx, results, mesh, [None] * len(results))


def _lower(
    ctx: LoweringRuleContext, operands: Values, function: ArrayFunction, avals: list[ShapedArray]
) -> Values:
    retyped = ctx.replace(avals_in=avals)
    results = mlir.lower_fun(function)(retyped, *operands)
    ctx.set_tokens_out(retyped.tokens_out)
    return results


def with_result_shardings(
    ctx: LoweringRuleContext,
    results: Values,
    mesh: AbstractMesh,
    requested: Sequence[OpenSpec | None],
) -> Values:
    """Constrains the results of `lower_untyped` to their `requested` specs and to their types."""
    if any(spec is not None for spec in requested):
        of_results = ctx.replace(avals_in=ctx.avals_out, tokens_out=None)
        results = lower_untyped(
            of_results, results, lambda *ys: constrained(ys, mesh, requested), mesh
        )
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


def as_auto(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def finest_mesh(count: int) -> AbstractMesh:
    """Stands in when a program has several devices, but no type names their mesh."""
    sizes = prime_factors(count)
    names = tuple(f"axis_{index}" for index in range(len(sizes)))
    return AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))
