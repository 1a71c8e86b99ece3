"""Where an op's operands are and where its results go, as far as that is known at the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardwise.partitioning.op import Op
from shardwise.partitioning.plan import result_specs
from shardwise.shardings.decoding import decode
from shardwise.shardings.known import known_sharding, mesh_in_effect
from shardwise.shardings.specs import OpenSpec, Spec, only, to_open_spec, to_spec

Wishes = tuple[NamedSharding | None, ...]  # one for each result


class Placement(NamedTuple):
    mesh: Mesh | AbstractMesh
    arriving: tuple[Spec, ...]
    wanted: tuple[Spec, ...]

    @property
    def axis_sizes(self) -> dict[str, int]:
        return _free_axes(self.mesh)


def typed_placement(op: Op, avals: Sequence[Any], wishes: Wishes) -> Placement:
    """What the types tell, which is nothing about Auto axes."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    mesh = mesh_in_effect(meshes + [wish.mesh.abstract_mesh for wish in wishes if wish])
    for other in meshes:
        if other != mesh and not mesh.manual_axes and (other.explicit_axes or mesh.explicit_axes):
            raise ValueError(
                f"The operands of {op.name} are on two meshes, {mesh} and {other}, and Explicit "
                "axes cannot mix under jit. Move them to one mesh with jax.device_put first."
            )
    arriving = tuple(to_spec(aval.sharding.spec, aval.ndim) for aval in avals)
    return _placement(op, mesh, arriving, wishes)


def concrete_placement(op: Op, operands: Sequence[Any], wishes: Wishes) -> Placement:
    """What the arrays themselves tell. Those on another mesh are read in terms of the first."""
    shardings = [known_sharding(operand) for operand in operands]
    meshes = [sharding.mesh for sharding in [*shardings, *wishes] if sharding is not None]
    context = jax.sharding.get_abstract_mesh()
    largest_first = sorted(meshes, key=lambda mesh: (-mesh.size, not isinstance(mesh, Mesh)))
    mesh = context if context.manual_axes else next(iter(largest_first), context)

    def spec_of(sharding: NamedSharding | None, shape: tuple[int, ...]) -> Spec:
        if sharding is None or sharding.mesh.size != mesh.size:
            return ((),) * len(shape)
        if sharding.mesh.shape_tuple == mesh.shape_tuple:
            return only(to_spec(sharding.spec, len(shape)), _free_axes(mesh))
        return decode(sharding, shape, mesh.shape)

    shapes = [operand.shape for operand in op.signature.operands]
    return _placement(op, mesh, tuple(map(spec_of, shardings, shapes)), wishes)


def open_specs(op: Op, wishes: Wishes) -> list[OpenSpec | None]:
    return [
        None if wish is None else to_open_spec(wish.spec, len(result.dims))
        for wish, result in zip(wishes, op.signature.results, strict=True)
    ]


def _placement(op: Op, mesh: Any, arriving: tuple[Spec, ...], wishes: Wishes) -> Placement:
    wanted = result_specs(op.signature, _free_axes(mesh), arriving, open_specs(op, wishes))
    return Placement(mesh, arriving, wanted)


def _free_axes(mesh: Mesh | AbstractMesh) -> dict[str, int]:
    return {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}
