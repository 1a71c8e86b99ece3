"""`vmap` as a rewrite of the signature: it adds a leading factor."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.partitioning.lowering.known_shardings import OutShardings
from shardwise.partitioning.rule.signature import Array, Assignment, Factor
from shardwise.partitioning.tracing.jaxprs import primitives_by_axis
from shardwise.partitioning.tracing.op import Kernel, Op
from shardwise.partitioning.transforms.primitive import call, partitioned_p


def register() -> None:
    batching.fancy_primitive_batchers[partitioned_p] = _batch


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    op: Op,
    out_shardings: OutShardings,
) -> tuple[list[jax.Array], list[int | None]]:
    mapped = tuple(dim is not None for dim in dims)
    is_named = not op.is_builtin and axis_data.name in primitives_by_axis(op.whole.closed.jaxpr)
    if not any(mapped) and not is_named:
        return call(op, operands, out_shardings), [None] * len(out_shardings)
    operands = [
        operand if dim is None else jnp.moveaxis(operand, dim, 0)
        for operand, dim in zip(operands, dims, strict=True)
    ]

    def with_new_dimension(sharding: NamedSharding) -> NamedSharding:
        axes = axis_data.spmd_name or axis_data.explicit_mesh_axis
        if not axes:
            axes = PartitionSpec.UNCONSTRAINED if sharding.mesh.auto_axes else None
        return NamedSharding(sharding.mesh, PartitionSpec(axes, *sharding.spec))

    batched = op.derive(_batched_op, mapped, axis_data.size, axis_data.name if is_named else None)
    out_shardings = tuple(sharding and with_new_dimension(sharding) for sharding in out_shardings)
    return call(batched, operands, out_shardings), [0] * len(out_shardings)


def _batched_op(op: Op, mapped: tuple[bool, ...], size: int, axis_name: Hashable | None) -> Op:
    """If the kernel uses vmap's `axis_name`, each device needs the whole batch."""
    signature = op.signature
    batch = Factor(f"vmap#{op.name.count('vmap(')}", size)
    in_axes = [0 if is_mapped else None for is_mapped in mapped]
    named: dict[str, Any] = {} if axis_name is None else {"axis_name": axis_name, "axis_size": size}

    def transform(kernel: Kernel) -> Kernel:
        def batched(assignment: Assignment, blocks: Sequence[jax.Array]) -> Sequence[jax.Array]:
            own = {name: axes for name, axes in assignment.items() if name != batch.name}
            return jax.vmap(lambda *one: kernel(own, one), in_axes, **named)(*blocks)

        return batched

    def extended(array: Array) -> Array:
        return replace(array, dims=((batch,), *array.dims))

    def stacked(type_: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return type_.update(shape=(size, *type_.shape))

    operands = list(zip(signature.operands, op.operand_types, mapped, strict=True))
    return replace(
        op.transformed("vmap", transform),
        signature=replace(
            signature,
            operands=tuple(extended(x) if is_mapped else x for x, _, is_mapped in operands),
            results=tuple(map(extended, signature.results)),
            splittable=signature.splittable if named else (batch, *signature.splittable),
        ),
        operand_types=tuple(stacked(t) if is_mapped else t for _, t, is_mapped in operands),
        result_types=tuple(map(stacked, op.result_types)),
    )
