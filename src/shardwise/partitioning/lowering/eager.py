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
    if (finer := shardings.parts_for(op)[0]).mesh != shardings.mesh:
        return _run_on_parts(op, operands, shardings, finer, version)
    placed = list(operands)
    for index, operand in enumerate(operands if isinstance(shardings.mesh, Mesh) else ()):
        is_committed = isinstance(operand, jax.Array) and operand.committed
        is_elsewhere = is_committed and getattr(operand.sharding, "mesh", None) != shardings.mesh
        if is_elsewhere or jax.typeof(operand).sharding.spec.reduced:
            placed[index] = jax.device_put(operand, shardings.named(shardings.in_specs)[index])
    with jax.disable_jit(False):
        return op.cache.get(shardings, lambda: _jitted(op, shardings), version)(*placed)


def _run_on_parts(
    op: Op, operands: Sequence[jax.Array], shardings: Shardings, finer: Shardings, version: object
) -> Sequence[jax.Array]:
    """The two meshes have the same devices in the same order, so no block moves between them."""
    mesh = shardings.mesh if isinstance(shardings.mesh, Mesh) else jax.sharding.get_mesh()
    parts = finer.mesh
    parts = Mesh(mesh.devices.reshape(parts.axis_sizes), parts.axis_names, parts.axis_types)
    finer = finer._replace(mesh=parts)
    with jax.set_mesh(parts), jax.disable_jit(False):
        placed = jax.device_put(tuple(operands), finer.named(finer.in_specs))
        results = op.cache.get(finer, lambda: _jitted(op, finer), version)(*placed)
    return jax.device_put(results, [*shardings._replace(mesh=mesh).named(shardings.out_specs)])


def _jitted(op: Op, shardings: Shardings) -> ArrayFunction:
    mesh = shardings.mesh
    function = (lambda *operands: op(*operands)) if mesh.empty else through_shard_map(op, shardings)
    function.__name__ = op.name
    if isinstance(mesh, Mesh) and mesh.explicit_axes and mesh.auto_axes:
        # Left alone, jit would drop or reorder Auto axes that share a dimension with Explicit ones.
        return jax.jit(function, out_shardings=list(shardings.named(shardings.out_specs)))
    return jax.jit(function)
