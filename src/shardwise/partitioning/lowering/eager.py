"""An eager call. Its operands are concrete, so their shardings are known on every kind of axis."""

from collections.abc import Callable, Sequence

import jax
from jax.sharding import Mesh, NamedSharding

from shardwise.partitioning.lowering.known_shardings import OutShardings, of_arrays
from shardwise.partitioning.lowering.shard_map import plan_for_shard_map, through_shard_map
from shardwise.partitioning.tracing.op import WHOLE, Op
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.specs import Spec, to_partition_spec


def run_eagerly(*operands: jax.Array, op: Op, out_shardings: OutShardings) -> Sequence[jax.Array]:
    shardings = of_arrays(op, operands, out_shardings)
    mesh, version = shardings.mesh, None
    if not op.is_builtin:
        split = WHOLE if mesh.empty else plan_for_shard_map(op, shardings)[1]
        version = split, op.kept_trace(split).fingerprint
    if isinstance(mesh, Mesh):
        pairs = zip(operands, shardings.in_specs, strict=True)
        operands = tuple(_on_mesh(operand, mesh, spec) for operand, spec in pairs)
    with jax.disable_jit(False):
        return op.cache.get(shardings, lambda: _jitted(op, shardings), version)(*operands)


def _jitted(op: Op, shardings: Shardings) -> Callable[..., Sequence[jax.Array]]:
    mesh = shardings.mesh
    function = (lambda *operands: op(*operands)) if mesh.empty else through_shard_map(op, shardings)
    function.__name__ = op.name
    if isinstance(mesh, Mesh) and mesh.explicit_axes and mesh.auto_axes:
        # Left alone, jit would drop or reorder Auto axes that share a dimension with Explicit ones.
        named = [NamedSharding(mesh, to_partition_spec(spec)) for spec in shardings.out_specs]
        return jax.jit(function, out_shardings=named)
    return jax.jit(function)


def _on_mesh(operand: jax.Array, mesh: Mesh, spec: Spec) -> jax.Array:
    sharding = getattr(operand, "sharding", None)
    if sharding is None or getattr(sharding, "mesh", None) == mesh or not operand.committed:
        return operand
    return jax.device_put(operand, NamedSharding(mesh, to_partition_spec(spec)))
