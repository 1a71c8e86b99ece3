"""An eager call. Its operands are concrete, so their shardings are known on every kind of axis."""

from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from shardwise.partitioning.lowering.functions import ArrayFunction
from shardwise.partitioning.lowering.shard_map import through_shard_map
from shardwise.partitioning.lowering.shardings import OutShardings, of_arrays
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings, kept_split


def run_eagerly(*operands: jax.Array, op: Op, out_shardings: OutShardings) -> Sequence[jax.Array]:
    shardings = of_arrays(op, operands, out_shardings)
    split = None if op.is_builtin else kept_split(op, shardings)
    version = split and (split, op.traces[split].fingerprint)
    placed = list(operands)
    for index, operand in enumerate(operands if isinstance(shardings.mesh, Mesh) else ()):
        is_committed = isinstance(operand, jax.Array) and operand.committed
        if is_committed and getattr(operand.sharding, "mesh", None) != shardings.mesh:
            placed[index] = jax.device_put(operand, shardings.named(shardings.in_specs)[index])
    with jax.disable_jit(False):
        return op.cache.get(shardings, lambda: _jitted(op, shardings), version)(*placed)


def _jitted(op: Op, shardings: Shardings) -> ArrayFunction:
    mesh = shardings.mesh
    function = (lambda *operands: op(*operands)) if mesh.empty else through_shard_map(op, shardings)
    function.__name__ = op.name
    if isinstance(mesh, Mesh) and mesh.explicit_axes and mesh.auto_axes:
        # Left alone, jit would drop or reorder Auto axes that share a dimension with Explicit ones.
        return jax.jit(function, out_shardings=list(shardings.named(shardings.out_specs)))
    return jax.jit(function)
