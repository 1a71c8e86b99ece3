"""The one JAX primitive behind every op."""

from collections.abc import Hashable, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import Effects, Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.partitioning.lowering import eager, routes
from shardwise.partitioning.lowering.shardings import OutShardings, at_the_call, of_types
from shardwise.partitioning.tracing.building import check_local_shapes
from shardwise.partitioning.tracing.jaxprs import axis_of
from shardwise.partitioning.tracing.op import Arrays, Op, Split
from shardwise.partitioning.tracing.per_device import kept_split
from shardwise.partitioning.transforms.unreduced import stacked_sharding, stacked_terms_op
from shardwise.partitioning.transforms.unsupported import refuse_unsupported
from shardwise.shardings.specs import block_count, only, to_partition_spec

partitioned_p = Primitive("partitioned")
partitioned_p.multiple_results = True


def call(op: Op, operands: Sequence[jax.Array], out_shardings: OutShardings) -> list[jax.Array]:
    """Binds the primitive. If the shardings are known, a user's kernel is traced for them first."""
    operands = typed_alike(op, operands)
    refuse_unsupported(op, operands)
    for index, sharding in enumerate(out_shardings):
        if sharding and (sharding.spec.unreduced or sharding.spec.reduced):
            return _call_for_typed_result(op, operands, out_shardings, index, sharding)
    is_late = not op.is_builtin and known_split(op, operands, out_shardings) is None
    if is_late and not op.source and any(jax.typeof(x).sharding.mesh.size > 1 for x in operands):
        op.cache.get("trial", lambda: check_local_shapes(op), op.whole.fingerprint.structure)
    return partitioned_p.bind(*operands, op=op, out_shardings=out_shardings)


def _call_for_typed_result(
    op: Op, operands: Arrays, out_shardings: OutShardings, index: int, sharding: NamedSharding
) -> list[jax.Array]:
    """Result `index` is to be `reduced` or `unreduced`, which the primitive knows nothing of."""
    spec = sharding.spec
    plain = sharding.update(spec=PartitionSpec(*spec.partitions))
    is_stacked = spec.unreduced and op.signature.results[index].reduction == "sum"
    if is_stacked:
        op = op.derive(stacked_terms_op, index, block_count(spec.unreduced, sharding.mesh.shape))
        plain = stacked_sharding(sharding)
    results = call(op, operands, (*out_shardings[:index], plain, *out_shardings[index + 1 :]))
    if is_stacked:
        owed = sharding.update(spec=spec.update(reduced=frozenset()))
        results[index] = jax.lax.reduce_sum(results[index], (0,), out_sharding=owed)
    results[index] = jax.sharding.reshard(results[index], sharding)
    return results


def known_split(op: Op, operands: Sequence[jax.Array], out_shardings: OutShardings) -> Split | None:
    """The split that the op will run with, for which a user's kernel is traced now.

    None without a mesh, or if XLA has yet to choose.
    """
    shardings = at_the_call(op, operands, out_shardings)
    return kept_split(op, shardings) if shardings and shardings.axis_sizes else None


def typed_alike(op: Op, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Sums unreduced operands. Inside a `shard_map`, makes them all vary over the same axes."""
    varying = set(map(axis_of, op.effects)) & set(jax.sharding.get_abstract_mesh().manual_axes)
    varying = varying.union(*(jax.typeof(operand).mat.varying for operand in operands))
    return [_plainly_typed(operand, varying) for operand in operands]


def _plainly_typed(operand: jax.Array, varying: set[Hashable]) -> jax.Array:
    aval = jax.typeof(operand)
    spec = aval.sharding.spec
    if spec.unreduced:
        plain = PartitionSpec(*spec.partitions, reduced=spec.reduced)
        operand = jax.sharding.reshard(operand, NamedSharding(aval.sharding.mesh, plain))
    missing = tuple(sorted(varying - aval.mat.varying, key=str))
    return jax.lax.pcast(operand, missing, to="varying") if missing else operand


def abstract_eval(
    *avals: ShapedArray, op: Op, out_shardings: OutShardings
) -> tuple[list[ShapedArray], Effects]:
    mesh, _, out_specs = of_types(op, avals, out_shardings)
    varying = {"manual_axis_type": avals[0].mat} if avals else {}
    results = [
        ShapedArray(
            type_.shape,
            type_.dtype,
            type_.weak_type,
            sharding=NamedSharding(mesh, to_partition_spec(only(spec, mesh.explicit_axes))),
            **varying,
        )
        for type_, spec in zip(op.result_types, out_specs, strict=True)
    ]
    return results, op.effects


partitioned_p.def_impl(eager.run_eagerly)
partitioned_p.def_effectful_abstract_eval(abstract_eval)
mlir.register_lowering(partitioned_p, routes.lower)
