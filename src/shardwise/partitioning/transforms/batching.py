"""`vmap` as a rewrite of the signature: it adds a leading factor."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.partitioning.lowering.shardings import OutShardings
from shardwise.partitioning.rule.signature import Array, Assignment, Factor
from shardwise.partitioning.tracing.jaxprs import primitives_by_axis
from shardwise.partitioning.tracing.op import Arrays, Kernel, Op
from shardwise.partitioning.transforms.primitive import call, partitioned_p


def register() -> None:
    batching.fancy_primitive_batchers[partitioned_p] = vmap


def vmap(
    axis_data: Any,
    operands: Arrays,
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

    batched = op.derive(batched_op, mapped, axis_data.size, axis_data.name if is_named else None)
    out_shardings = tuple(sharding and with_new_dimension(sharding) for sharding in out_shardings)
    return call(batched, operands, out_shardings), [0] * len(out_shardings)


def batched_op(op: Op, mapped: tuple[bool, ...], size: int, axis_name: Hashable | None) -> Op:
    """If the kernel uses vmap's `axis_name`, each device needs the whole batch."""
    signature = op.signature
    batch = Factor(f"vmap#{op.name.count('vmap(')}", size)
    in_axes = [0 if is_mapped else None for is_mapped in mapped]
    named: dict[str, Any] = {} if axis_name is None else {"axis_name": axis_name, "axis_size": size}

    def batched(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        own = {name: axes for name, axes in assignment.items() if name != batch.name}
        return jax.vmap(lambda *one: kernel(own, one), in_axes, **named)(*blocks)

    def extended(array: Array, is_mapped: bool = True) -> Array:
        return replace(array, dims=((batch,), *array.dims)) if is_mapped else array

    return op.transformed(
        "vmap",
        batched,
        operands=tuple(map(extended, signature.operands, mapped)),
        results=tuple(map(extended, signature.results)),
        splittable=signature.splittable if named else (batch, *signature.splittable),
    )
