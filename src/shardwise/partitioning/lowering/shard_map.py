"""The route for shardings that are known before XLA runs: `shard_map`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from shardwise.partitioning.lowering.functions import ArrayFunction
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.op import Op
from shardwise.partitioning.tracing.per_device import Shardings, per_device
from shardwise.shardings.specs import to_partition_spec


def through_shard_map(op: Op, shardings: Shardings, is_propagated: bool = False) -> ArrayFunction:
    shardings, _ = shardings.parts_for(op)
    closed = per_device(op, shardings, shardings.manual_mesh, is_propagated)

    def on_blocks(*blocks: jax.Array | None) -> Sequence[jax.Array]:
        with op.context.with_settings():
            pairs = zip(blocks, closed.in_avals, strict=True)
            operands = [jnp.zeros(aval.shape, aval.dtype) if x is None else x for x, aval in pairs]
            return evaluate(closed, operands)

    # An empty operand stays outside, since XLA fails if all are empty.
    return lambda *xs: map_blocks(on_blocks, shardings, [x if x.size else None for x in xs])


def map_blocks(
    function: ArrayFunction, shardings: Shardings, operands: Sequence[jax.Array | None]
) -> Sequence[jax.Array]:
    with jax.sharding.use_abstract_mesh(shardings.mesh.abstract_mesh):
        return jax.shard_map(
            function,
            mesh=shardings.mesh,
            in_specs=tuple(map(to_partition_spec, shardings.in_specs)),
            out_specs=list(map(to_partition_spec, shardings.out_specs)),
            axis_names=set(shardings.axis_sizes),
            check_vma=False,
        )(*operands)
