"""What is known about an array's sharding at the moment of a call."""

from collections.abc import Iterable

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike

Operand = ArrayLike | jax.ShapeDtypeStruct


def is_staged(array: Operand) -> bool:
    """Whether `array` is a tracer with no value, as under `jit` but not under an eager `grad`."""
    return isinstance(array, jax.core.Tracer) and array.to_concrete_value() is None


def known_sharding(array: Operand) -> NamedSharding | None:
    """The array's sharding if it is concrete or typed; None if XLA has yet to choose it."""
    if not isinstance(array, jax.core.Tracer):
        sharding = getattr(array, "sharding", None)
        return sharding if isinstance(sharding, NamedSharding) else None
    typed = jax.typeof(array).sharding
    if not typed.mesh.empty and not undecided_axes(typed.mesh):
        return typed
    value = array.to_concrete_value()  # under an eager `grad` there is one
    return None if value is None else known_sharding(value)


def cotangent_sharding(array: jax.Array) -> NamedSharding | None:
    """`known_sharding`, with `reduced` and `unreduced` axes swapped."""
    typed = jax.typeof(array).to_ct_aval().sharding
    return typed if typed.spec.reduced or typed.spec.unreduced else known_sharding(array)


def undecided_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """The axes over which XLA chooses the shardings, after tracing."""
    return tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)


def mesh_in_effect(meshes: Iterable[AbstractMesh]) -> AbstractMesh:
    """An enclosing `shard_map`'s mesh, else the first non-empty one given, else `set_mesh`'s."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    return next((mesh for mesh in meshes if not mesh.empty), context)


def mesh_of(operands: Iterable[Operand]) -> AbstractMesh:
    """`mesh_in_effect` for the meshes in the operands' types."""
    return mesh_in_effect(jax.typeof(operand).sharding.mesh for operand in operands)
