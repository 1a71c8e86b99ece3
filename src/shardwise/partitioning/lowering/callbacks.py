"""The route for Auto axes: `custom_partitioning`, with a rule and all three callbacks."""

import functools
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from shardwise.partitioning.lowering.functions import ArrayFunction
from shardwise.partitioning.lowering.known_shardings import OutShardings, open_specs
from shardwise.partitioning.lowering.shardy_rule import shardy_rule
from shardwise.partitioning.lowering.stack_frames import drop_stack_frames
from shardwise.partitioning.planning.plan import result_specs
from shardwise.partitioning.tracing.context import NO_MESH
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.partitioning.tracing.jaxprs import calls_host, edited, evaluate
from shardwise.partitioning.tracing.op import Op, Split, Types
from shardwise.partitioning.tracing.per_device import Shardings, partitioned_or_whole
from shardwise.shardings.decoding import decode
from shardwise.shardings.specs import Spec, to_partition_spec


def with_callbacks(op: Op, mesh: AbstractMesh, out_shardings: OutShardings) -> ArrayFunction:
    """The op as a function that XLA will call back to partition."""
    if not op.signature.operands:
        return op
    op.guard()  # here, since XLA would turn the error into an internal one
    # XLA aborts on a per-device function whose collectives name an axis that needs escaping.
    aliases = {axis: f"axis_{index}" for index, axis in enumerate(mesh.axis_names)}
    if all(str(axis).isascii() and str(axis).isidentifier() for axis in aliases):
        aliases = {axis: axis for axis in aliases}
    alias_mesh = AbstractMesh(mesh.axis_sizes, tuple(aliases.values()), mesh.axis_types)

    # XLA calls `partition` for each call of the op, and most calls have the same shardings.
    decoded = functools.cache(functools.partial(decode, axis_sizes=mesh.shape))

    def specs(arrays: Types) -> tuple[Spec, ...]:
        return tuple(decoded(array.sharding, array.shape) for array in arrays)

    @functools.cache
    def named(specs: tuple[Spec, ...]) -> tuple[NamedSharding, ...]:
        renamed = (tuple(tuple(aliases[a] for a in axes) for axes in spec) for spec in specs)
        return tuple(NamedSharding(alias_mesh, to_partition_spec(spec)) for spec in renamed)

    @functools.cache
    def per_device(shardings: Shardings) -> ArrayFunction:
        trace = functools.partial(_trace_without_host_callbacks, op)
        closed = partitioned_or_whole(op, shardings, mesh, trace)
        closed = edited(closed, functools.partial(_renamed, aliases))

        def function(*blocks: jax.Array) -> tuple[jax.Array, ...]:
            with op.context.with_settings(), jax.sharding.use_abstract_mesh(NO_MESH):
                drop_stack_frames()
                return tuple(evaluate(closed, blocks))

        return function

    def infer(_: object, operands: Types, __: object) -> tuple[NamedSharding, ...]:
        requested = open_specs(op, out_shardings)
        return named(result_specs(op.signature, mesh.shape, specs(operands), requested))

    def propagate(_: object, results: Types) -> tuple[Sharding, ...]:
        return tuple(result.sharding for result in results)

    def partition(_: object, operands: Types, results: Types) -> tuple[object, ...]:
        shardings = Shardings(mesh, specs(operands), specs(results))
        function = per_device(shardings)
        return alias_mesh, function, named(shardings.out_specs), named(shardings.in_specs)

    return with_rule(
        op,
        partition,
        infer_sharding_from_operands=infer,
        propagate_user_sharding=propagate,
        decode_shardings=False,
    )


def with_rule(op: Op, partition: object = None, **options: object) -> ArrayFunction:
    """The op as a `custom_partitioning` call. Without `partition`, it serves only to propagate."""

    def result_types(*operands: jax.Array) -> tuple[jax.Array, ...]:
        # With several devices JAX only asks this for its types, and refuses one with constants.
        return tuple(jax.lax.full(type_.shape, 0, type_.dtype) for type_ in op.result_types)

    rule, sizes = shardy_rule(op.signature)
    call = custom_partitioning(result_types)
    call.def_partition(partition, sharding_rule=rule, **options, **sizes)
    return call


def _trace_without_host_callbacks(op: Op, split: Split) -> Trace:
    trace = op.trace(split)
    if calls_host(trace.closed.jaxpr):
        raise RuntimeError("a host callback crashes inside custom_partitioning")
    return trace


def _renamed(aliases: dict[str, str], equation: JaxprEqn) -> dict[str, Any]:
    params = dict(equation.params)
    for key in params.keys() & {"axes", "axis_name"}:
        axes = params[key]
        if isinstance(axes, tuple) and any(aliases.get(axis, axis) != axis for axis in axes):
            params[key] = tuple(aliases.get(axis, axis) for axis in axes)
        elif not isinstance(axes, tuple):
            params[key] = aliases.get(axes, axes)
    return params
