"""The one JAX primitive behind every op."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from shardwise.partitioning import routes
from shardwise.partitioning.op import Op
from shardwise.partitioning.placement import Wishes, typed_placement
from shardwise.shardings.specs import only, to_partition_spec

partitioned_p = Primitive("partitioned")
partitioned_p.multiple_results = True


def call(op: Op, operands: Sequence[Any], wishes: Wishes) -> list[jax.Array]:
    """Binds the primitive. Inside a `shard_map`, all its arrays vary over the same axes."""
    varying = {effect.name for effect in op.effects if hasattr(effect, "name")}
    varying &= set(jax.sharding.get_abstract_mesh().manual_axes)
    varying = varying.union(*(jax.typeof(operand).mat.varying for operand in operands))
    operands = [_plainly_typed(operand, varying) for operand in operands]
    return partitioned_p.bind(*operands, op=op, wishes=wishes)


def _plainly_typed(operand: Any, varying: set[str]) -> Any:
    aval = jax.typeof(operand)
    spec = aval.sharding.spec
    if spec.unreduced or spec.reduced:
        plain = jax.sharding.PartitionSpec(*spec.partitions)
        operand = jax.sharding.reshard(operand, NamedSharding(aval.sharding.mesh, plain))
    missing = tuple(sorted(varying - aval.mat.varying, key=str))
    return jax.lax.pcast(operand, missing, to="varying") if missing else operand


def _abstract_eval(*avals: Any, op: Op, wishes: Wishes) -> tuple[list[Any], Any]:
    mesh, _, wanted = typed_placement(op, avals, wishes)
    varying = {"manual_axis_type": avals[0].mat} if avals else {}
    results = [
        jax.core.ShapedArray(
            result.shape,
            dtype,
            sharding=NamedSharding(mesh, to_partition_spec(only(spec, mesh.explicit_axes))),
            **varying,
        )
        for result, dtype, spec in zip(op.signature.results, op.result_dtypes, wanted, strict=True)
    ]
    return results, op.effects


partitioned_p.def_impl(routes.run_eagerly)
partitioned_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(partitioned_p, routes.lower)
