"""`vmap` as a rewrite of the signature: it adds a leading factor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.partitioning.op import Op
from shardwise.partitioning.placement import Wishes
from shardwise.partitioning.primitive import call, partitioned_p
from shardwise.partitioning.signature import Array, Assignment, Factor


def register() -> None:
    batching.fancy_primitive_batchers[partitioned_p] = _batch


def _batch(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], *, op: Op, wishes: Wishes
) -> tuple[list[jax.Array], list[int | None]]:
    mapped = tuple(dim is not None for dim in dims)
    if not any(mapped):
        return call(op, operands, wishes), [None] * len(wishes)
    operands = [
        operand if dim is None else jnp.moveaxis(operand, dim, 0)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    batched_wishes = tuple(
        wish and NamedSharding(wish.mesh, PartitionSpec(_leading(axis_data, wish), *wish.spec))
        for wish in wishes
    )
    batched = op.derive(_batched_op, mapped, axis_data.size)
    return call(batched, operands, batched_wishes), [0] * len(wishes)


def _leading(axis_data: Any, wish: NamedSharding) -> Any:
    """What a wish for one example says of the new dimension."""
    if axes := axis_data.spmd_name or axis_data.explicit_mesh_axis:
        return axes
    return PartitionSpec.UNCONSTRAINED if wish.mesh.auto_axes else None


def _batched_op(op: Op, mapped: tuple[bool, ...], size: int) -> Op:
    signature = op.signature
    batch = Factor(f"vmap#{len(signature.splittable)}", size)

    def extended(array: Array) -> Array:
        return replace(array, dims=((batch,), *array.dims))

    def kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
        in_axes = [0 if is_mapped else None for is_mapped in mapped]
        own = {name: axes for name, axes in assignment.items() if name != batch.name}
        return jax.vmap(lambda *one: op.kernel(own, one), in_axes)(*blocks)

    operands = list(zip(signature.operands, op.operand_types, mapped, strict=True))
    return replace(
        op,
        name=f"vmap({op.name})",
        signature=replace(
            signature,
            operands=tuple(extended(x) if is_mapped else x for x, _, is_mapped in operands),
            results=tuple(map(extended, signature.results)),
            splittable=(batch, *signature.splittable),
        ),
        kernel=kernel,
        operand_types=tuple(
            type_.update(shape=(size, *type_.shape)) if is_mapped else type_
            for _, type_, is_mapped in operands
        ),
        tangent_of=None,
    )
