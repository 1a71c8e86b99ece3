"""Lowers a program twice: with placeholders, for propagation, and then with `shard_map`s."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardwise import _compat
from shardwise.partitioning.jit.call_sites import CallSite, call_site_p
from shardwise.partitioning.jit.hand_written import partition_by_hand
from shardwise.partitioning.jit.propagation import SITE_ATTRIBUTE, Propagated, propagate
from shardwise.partitioning.lowering import routes
from shardwise.partitioning.lowering.callbacks import with_rule
from shardwise.partitioning.lowering.functions import (
    ArrayFunction,
    Values,
    as_auto,
    avals_in,
    device_count,
    finest_mesh,
    lower_on_one_device,
    lower_untyped,
    lower_with_devices,
    with_result_shardings,
)
from shardwise.partitioning.lowering.shard_map import after_propagation
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.decoding import decode_uneven
from shardwise.shardings.known import mesh_in_effect
from shardwise.shardings.specs import Spec, dividing_prefix, only


class _FirstPass(NamedTuple):
    shardings: Mapping[int, Propagated]  # by the site's number
    devices: tuple[jax.Device, ...] | None  # None on an AbstractMesh
    mapped: Callable[[Op, Shardings], ArrayFunction]  # cached, since most calls are alike


_first_pass: ContextVar[Callable[[], _FirstPass]] = ContextVar("first_pass")


@contextmanager
def in_two_passes(
    traced: jax.stages.Traced, platforms: tuple[str, ...] | None = None
) -> Iterator[None]:
    """Lets JAX lower the call sites of `traced`.

    The first pass runs when a site asks for its shardings. None does if JAX has cached the program,
    or if its types give every sharding.
    """
    before = _first_pass.set(functools.cache(lambda: _run_first_pass(traced, platforms)))
    try:
        yield
    finally:
        _first_pass.reset(before)


def _run_first_pass(traced: jax.stages.Traced, platforms: tuple[str, ...] | None) -> _FirstPass:
    if _compat.HAS_GSPMD and not jax.config.jax_use_shardy_partitioner:
        raise ValueError(
            "sw.jit runs Shardy's propagation, but jax_use_shardy_partitioner is off. Turn it on, "
            "or use jax.jit."
        )
    lowered = _compat.lower_with_rule(traced, platforms, call_site_p, _lower_first_pass)
    shardings = propagate(cast(ir.Module, lowered.compiler_ir("stablehlo")))
    return _FirstPass(shardings, _compat.devices_of(lowered), functools.cache(_mapped))


def _lower_first_pass(ctx: LoweringRuleContext, *operands: ir.Value, site: CallSite) -> Values:
    def as_placeholder(mesh: AbstractMesh) -> Values:
        op = site.equation.params.get("op")
        mesh = finest_mesh(device_count(ctx, mesh)) if mesh.empty else as_auto(mesh)
        results = lower_with_devices(ctx, operands, with_rule(op) if op else site, mesh)
        number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), site.number)
        ir.OpResult(results[0]).owner.attributes[SITE_ATTRIBUTE] = number
        return results

    return _lower_site(ctx, operands, site, as_placeholder)


def _lower_second_pass(ctx: LoweringRuleContext, *operands: ir.Value, site: CallSite) -> Values:
    def as_shard_map(mesh: AbstractMesh) -> Values:
        first_pass = _first_pass.get()()
        dead = Propagated((None,) * len(operands), (None,) * len(ctx.avals_out))
        shardings = _on_one_mesh(ctx, first_pass.shardings.get(site.number, dead), mesh)
        mesh = shardings.mesh.abstract_mesh
        if op := site.equation.params.get("op"):
            with op.context.with_settings():
                return lower_untyped(ctx, operands, first_pass.mapped(op, shardings), mesh)
        if first_pass.devices and not mesh.manual_axes:  # as JAX's own callback gets them
            devices = np.reshape(first_pass.devices, mesh.axis_sizes)
            shardings = shardings._replace(mesh=Mesh(devices, mesh.axis_names, mesh.axis_types))
        types = [list(map(_stored_type, avals)) for avals in (avals_in(ctx), ctx.avals_out)]
        function = partition_by_hand(site.equation.params, shardings, *types)
        return lower_untyped(ctx.replace(avals_in=types[0]), operands, function, mesh)

    return _lower_site(ctx, operands, site, as_shard_map)


def _lower_site(
    ctx: LoweringRuleContext,
    operands: Values,
    site: CallSite,
    on_auto_axes: Callable[[AbstractMesh], Values],
) -> Values:
    params = site.equation.params
    if "op" in params:
        return routes.lower(ctx, *operands, **params, on_auto_axes=on_auto_axes)
    mesh = mesh_in_effect(aval.sharding.mesh for aval in avals_in(ctx))
    if device_count(ctx, mesh) == 1:
        return lower_on_one_device(ctx, operands, lambda *xs: evaluate(params["call"], xs), mesh)
    results = on_auto_axes(mesh)
    return with_result_shardings(ctx, results, mesh, [None] * len(results))


def _stored_type(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    """XLA knows a random key only as its data, and so does a `partition` callback."""
    type_ = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jax.eval_shape(jax.random.key_data, type_) if is_key else type_


def _on_one_mesh(ctx: LoweringRuleContext, propagated: Propagated, mesh: AbstractMesh) -> Shardings:
    """`mesh` is the one in the operands' types, which name none if only `jit`'s options do."""
    if mesh.empty:
        meshes = (s.mesh for s in propagated.operands + propagated.results if s is not None)
        mesh = next(meshes, finest_mesh(device_count(ctx, mesh))).abstract_mesh
    mesh = as_auto(mesh)

    def spec(sharding: NamedSharding | None, aval: ShapedArray) -> Spec:
        return only(decode_uneven(sharding, _stored_type(aval).ndim, mesh.shape), mesh.auto_axes)

    in_specs = tuple(map(spec, propagated.operands, avals_in(ctx)))
    return Shardings(mesh, in_specs, tuple(map(spec, propagated.results, ctx.avals_out)))


def _mapped(op: Op, shardings: Shardings) -> ArrayFunction:
    def evenly(spec: Spec, type_: jax.ShapeDtypeStruct) -> Spec:
        pairs = zip(spec, type_.shape, strict=True)
        return tuple(dividing_prefix(axes, size, shardings.axis_sizes) for axes, size in pairs)

    in_specs = tuple(map(evenly, shardings.in_specs, op.operand_types))
    out_specs = tuple(map(evenly, shardings.out_specs, op.result_types))
    mapped = after_propagation(op, Shardings(shardings.mesh, in_specs, out_specs))
    return jax.jit(mapped, inline=_compat.INLINE)


mlir.register_lowering(call_site_p, _lower_second_pass, cacheable=False)
