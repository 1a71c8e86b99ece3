"""The route for Auto axes under `jax.jit`: `custom_partitioning`, with a rule and the callbacks."""

import functools
import re
import uuid
from collections.abc import Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from shardwise import _compat
from shardwise.partitioning.lowering.functions import ArrayFunction
from shardwise.partitioning.lowering.shardings import of_propagation
from shardwise.partitioning.lowering.shardy_rule import shardy_rule
from shardwise.partitioning.planning.result_specs import result_specs
from shardwise.partitioning.tracing.context import NO_MESH
from shardwise.partitioning.tracing.jaxprs import edited, evaluate
from shardwise.partitioning.tracing.op import Op, Types
from shardwise.partitioning.tracing.per_device import Shardings, per_device
from shardwise.shardings.decoding import decode
from shardwise.shardings.specs import OpenSpec


def through_callbacks(
    op: Op, mesh: AbstractMesh, requested: Sequence[OpenSpec | None]
) -> ArrayFunction:
    """The op as a function that XLA will call back to partition."""
    if not op.signature.operands:
        return op
    op.guard()  # here, since XLA would turn the error into an internal one

    @functools.cache  # XLA calls it for each call of the op, and most have the same shardings
    def partition(chosen: tuple[Sharding | None, ...]) -> tuple[object, ...]:
        shardings = of_propagation(op, mesh, chosen)
        closed = per_device(op, shardings, shardings.mesh.abstract_mesh, is_propagated=True)
        shardings, closed = _with_plain_axis_names(shardings, closed)

        def lower_fn(*blocks: jax.Array) -> tuple[jax.Array, ...]:
            with op.context.with_settings(), jax.sharding.use_abstract_mesh(NO_MESH):
                _drop_stack_frames_p.bind()
                return tuple(evaluate(closed, blocks))

        named = shardings.named
        return shardings.mesh, lower_fn, named(shardings.out_specs), named(shardings.in_specs)

    def infer(_: object, operands: Types, __: object) -> tuple[NamedSharding, ...]:
        in_specs = tuple(decode(x.sharding, x.shape, mesh.shape) for x in operands)
        out_specs = result_specs(op.signature, mesh.shape, in_specs, requested)
        return Shardings(mesh, in_specs, out_specs).named(out_specs)

    def propagate(_: object, results: Types) -> tuple[Sharding, ...]:
        return tuple(result.sharding for result in results)

    return with_rule(
        op,
        lambda _, operands, results: partition(tuple(x.sharding for x in (*operands, *results))),
        infer_sharding_from_operands=infer,
        propagate_user_sharding=propagate,
        decode_shardings=False,
    )


def _with_plain_axis_names(
    shardings: Shardings, closed: ClosedJaxpr
) -> tuple[Shardings, ClosedJaxpr]:
    """XLA aborts on a per-device function whose collectives name an axis that needs escaping."""
    mesh = shardings.mesh
    if all(re.fullmatch(r"[A-Za-z_][\w:()]*", str(axis), re.ASCII) for axis in mesh.axis_names):
        return shardings, closed
    aliases = {axis: f"axis_{index}" for index, axis in enumerate(mesh.axis_names)}

    def with_aliases(equation: JaxprEqn) -> JaxprEqn | None:
        names = {k: v for k, v in equation.params.items() if k in ("axes", "axis_name")}
        renamed = jax.tree.map(lambda axis: aliases.get(axis, axis), names)
        return None if renamed == names else equation.replace(params=equation.params | renamed)

    mesh = AbstractMesh(mesh.axis_sizes, tuple(aliases.values()), mesh.axis_types)
    return Shardings(mesh, *jax.tree.map(aliases.get, shardings[1:])), edited(closed, with_aliases)


def with_rule(op: Op, partition: object = None, **options: object) -> ArrayFunction:
    """The op as a `custom_partitioning` call. Without `partition`, it serves only to propagate."""

    def result_types(*operands: jax.Array) -> tuple[jax.Array, ...]:
        # With several devices JAX only asks this for its types, and refuses one with constants.
        return tuple(jax.lax.full(type_.shape, 0, type_.dtype) for type_ in op.result_types)

    rule, sizes = shardy_rule(op.signature)
    call = custom_partitioning(result_types)
    call.def_partition(partition, sharding_rule=rule, **options, **sizes)
    return call


def add_cache_tag(module: ir.Module) -> None:
    """Keeps the persistent compilation cache from giving a changed kernel an old executable.

    The cache's key is taken before `partition` runs, so it holds only the callback's address, which
    Python reuses and a JAX flag removes. The module's attributes are in the key too. They are not
    in the compiled program, which must be the same in every process.
    """
    module.operation.attributes["shardwise.tag"] = ir.StringAttr.get(uuid.uuid4().hex)


# XLA copies a `lower_fn` into the program with its stack frames' ids, but without their table. When
# it inlines a loop of one step, such as a ring of two devices, it can join those ids into a cycle,
# and compilation never ends. This primitive emits nothing, and drops the frames that follow it.
_drop_stack_frames_p = Primitive("shardwise_drop_stack_frames")
_drop_stack_frames_p.multiple_results = True
_drop_stack_frames_p.def_impl(list)
_drop_stack_frames_p.def_abstract_eval(list)
mlir.register_lowering(_drop_stack_frames_p, _compat.stop_recording_stack_frames)
