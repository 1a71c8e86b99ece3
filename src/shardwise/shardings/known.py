"""What is known about an array's sharding at the moment of a call."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding


def known_sharding(array: Any) -> NamedSharding | None:
    """The array's sharding if it is concrete or typed; None if XLA has yet to choose it."""
    if not isinstance(array, jax.core.Tracer):
        sharding = getattr(array, "sharding", None)
        return sharding if isinstance(sharding, NamedSharding) else None
    typed = jax.typeof(array).sharding
    if not typed.mesh.empty and not undecided_axes(typed.mesh):
        return typed
    value = array.to_concrete_value()  # under an eager `grad` there is one
    return None if value is None else known_sharding(value)


def undecided_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """The axes over which XLA chooses the shardings, after tracing."""
    return tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)


def mesh_in_effect(meshes: Iterable[AbstractMesh]) -> AbstractMesh:
    """The mesh of an op whose arrays have these meshes. It is empty if nothing names one."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    return next((mesh for mesh in meshes if not mesh.empty), context)
