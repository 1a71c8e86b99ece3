"""Lowers a program twice: with placeholders, for propagation, and then with `shard_map`s."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardwise import _compat
from shardwise.partitioning.jit.call_sites import CallSite, call_site_p
from shardwise.partitioning.jit.hand_written import partition_by_hand
from shardwise.partitioning.jit.propagation import SITE, Propagated, propagate
from shardwise.partitioning.lowering import functions, routes
from shardwise.partitioning.lowering.callbacks import with_rule
from shardwise.partitioning.lowering.functions import (
    ArrayFunction,
    auto_mesh,
    avals_in,
    constrained,
)
from shardwise.partitioning.lowering.shard_map import through_shard_map
from shardwise.partitioning.lowering.shardings import of_propagation
from shardwise.partitioning.tracing.building import plain_type, type_of_operand
from shardwise.partitioning.tracing.context import set_to
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.decoding import decode_uneven
from shardwise.shardings.known import mesh_in_effect
from shardwise.shardings.specs import Spec, only

_Pass = Callable[[LoweringRuleContext, CallSite, AbstractMesh], ArrayFunction]


class _FirstPass(NamedTuple):
    shardings: Mapping[int, Propagated]  # by the site's number
    devices: tuple[jax.Device, ...] | None  # None on an AbstractMesh
    mapped: Callable[..., ArrayFunction]  # cached, since most calls are alike


_first_pass: ContextVar[Callable[[], _FirstPass]] = ContextVar("first_pass")


def in_two_passes(
    traced: jax.stages.Traced, platforms: tuple[str, ...] | None = None
) -> AbstractContextManager[Callable[[], _FirstPass]]:
    """Lets JAX lower the call sites of `traced`.

    The first pass runs when a site asks for its shardings. None does if JAX has cached the program,
    or if its types give every sharding.
    """
    return set_to(_first_pass, functools.cache(lambda: _run_first_pass(traced, platforms)))


def _run_first_pass(traced: jax.stages.Traced, platforms: tuple[str, ...] | None) -> _FirstPass:
    if _compat.HAS_GSPMD and not jax.config.jax_use_shardy_partitioner:
        raise ValueError(
            "sw.jit runs Shardy's propagation, but jax_use_shardy_partitioner is off. Turn it on, "
            "or use jax.jit."
        )
    lowered = _compat.lower_with_rule(traced, platforms, call_site_p, _lower_first_pass)
    shardings = propagate(cast(ir.Module, lowered.compiler_ir("stablehlo")))
    return _FirstPass(shardings, _compat.devices_of(lowered), functools.cache(_mapped))


def _lower_site(
    on_auto_axes: _Pass, ctx: LoweringRuleContext, *operands: ir.Value, site: CallSite
) -> list[ir.Value]:
    params, function_for = site.equation.params, functools.partial(on_auto_axes, ctx, site)
    if "op" in params:
        return routes.lower(ctx, *operands, **params, under_sw_jit=function_for)
    mesh = mesh_in_effect(aval.sharding.mesh for aval in avals_in(ctx))
    is_split = functions.device_count(ctx, mesh) > 1
    function = function_for(mesh) if is_split else jaxpr_as_fun(params["call"])
    return functions.lower_function(ctx, operands, function, mesh)


def _placeholder(ctx: LoweringRuleContext, site: CallSite, mesh: AbstractMesh) -> ArrayFunction:
    op = site.equation.params.get("op")

    def numbered(*operands: jax.Array) -> list[jax.Array]:
        with set_xla_metadata(**{SITE: site.number}):
            return list((with_rule(op) if op else site)(*operands))

    return numbered


def _propagated(ctx: LoweringRuleContext, site: CallSite, mesh: AbstractMesh) -> ArrayFunction:
    """`mesh` is the one in the operands' types, which name none if only `jit`'s options do."""
    first_pass, op = _first_pass.get()(), site.equation.params.get("op")
    dead = Propagated((None,) * len(ctx.avals_in), (None,) * len(ctx.avals_out))
    operands, results = first_pass.shardings.get(site.number, dead)
    named = (sharding.mesh.abstract_mesh for sharding in operands + results if sharding)
    coarsest = min(named, key=lambda mesh: len(mesh.axis_names), default=mesh)
    mesh = auto_mesh(ctx, coarsest if mesh.empty else mesh)
    if op:
        return first_pass.mapped(op, mesh, operands + results)

    def stored(aval: ShapedArray) -> jax.ShapeDtypeStruct:
        """XLA knows a random key only as its data, and so does a `partition` callback."""
        return type_of_operand(plain_type(aval.update(weak_type=False)))

    def spec(sharding: NamedSharding | None, type_: jax.ShapeDtypeStruct) -> Spec:
        return only(decode_uneven(sharding, type_.ndim, mesh.shape), mesh.auto_axes)

    in_types, out_types = tuple(map(stored, avals_in(ctx))), tuple(map(stored, ctx.avals_out))
    specs = tuple(map(spec, operands, in_types)), tuple(map(spec, results, out_types))
    shardings = Shardings(mesh, *specs)
    if first_pass.devices and not mesh.manual_axes:  # as JAX's own callback gets them
        devices = np.reshape(first_pass.devices, mesh.axis_sizes)
        shardings = Shardings(Mesh(devices, mesh.axis_names, mesh.axis_types), *specs)
    return partition_by_hand(site.equation.params, shardings, in_types, out_types)


def _mapped(op: Op, mesh: AbstractMesh, chosen: tuple[NamedSharding | None, ...]) -> ArrayFunction:
    shardings = of_propagation(op, mesh, chosen)
    op.guard()  # here, since a failure to trace the blocks is only a warning
    mapped = through_shard_map(op, shardings, is_propagated=True)
    # XLA rounds an output's sharding to whole axes, unless it comes straight from a `shard_map`.
    is_cut = shardings.mesh != mesh
    specs = [(None,) * type_.ndim if is_cut else None for type_ in op.result_types]
    return jax.jit(lambda *xs: constrained(mapped(*xs), mesh, specs), inline=_compat.INLINE)


_lower_first_pass = functools.partial(_lower_site, _placeholder)
mlir.register_lowering(call_site_p, functools.partial(_lower_site, _propagated), cacheable=False)
