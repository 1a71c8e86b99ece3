"""`out_sharding` in its three forms: checking it, and making a result obey it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise._compat import with_layout_constraint
from shardwise.shardings.constraint import constrain, identity
from shardwise.shardings.known import known_sharding, mesh_in_effect
from shardwise.shardings.specs import block_count, to_spec

OutSharding = PartitionSpec | NamedSharding | Format | None


def resolve(
    out_sharding: OutSharding, shape: tuple[int, ...], operands: Sequence[Any]
) -> NamedSharding | None:
    """The checked sharding that `out_sharding` asks of a result of this shape."""
    if out_sharding is None:
        return None
    wish: object = out_sharding
    if isinstance(out_sharding, Format):
        _check_layout(out_sharding.layout, shape)
        wish = out_sharding.sharding
    if not isinstance(wish, PartitionSpec | NamedSharding):
        raise TypeError(
            "out_sharding must be a PartitionSpec, a NamedSharding, or a Format that holds a "
            f"NamedSharding, but got {out_sharding!r}. For example: out_sharding=P('x', None)."
        )

    mesh = mesh_in_effect(jax.typeof(operand).sharding.mesh for operand in operands)
    if isinstance(wish, NamedSharding):
        _check_same_mesh(wish, mesh, operands)
        _check_spec(wish.spec, shape, wish.mesh if mesh.empty else mesh, operands)
        return wish
    if mesh.empty:
        if not any(to_spec(wish, 0)):
            return None
        raise ValueError(
            f"out_sharding={wish} names mesh axes, but no operand is on a mesh and none is set. "
            "Shard an operand, call jax.set_mesh(mesh), or pass NamedSharding(mesh, spec)."
        )
    _check_spec(wish, shape, mesh, operands)
    return NamedSharding(mesh, wish)


def finish(result: jax.Array, out_sharding: OutSharding, operands: Sequence[Any]) -> jax.Array:
    """Applies what a spec does not say: the devices, the memory kind and the layout."""
    wish = out_sharding.sharding if isinstance(out_sharding, Format) else out_sharding
    if not isinstance(wish, NamedSharding):
        return result
    layout = out_sharding.layout if isinstance(out_sharding, Format) else None
    if isinstance(result, jax.core.Tracer):
        if mesh_in_effect(jax.typeof(operand).sharding.mesh for operand in operands).empty:
            result = constrain(result, wish)
        return result if layout is None else with_layout_constraint(result, layout)
    if wish.memory_kind not in (None, result.sharding.memory_kind):
        result = jax.device_put(result, result.sharding.with_memory_kind(wish.memory_kind))
    if layout is None:
        return result
    return jax.jit(identity, out_shardings=Format(layout, result.sharding))(result)


def _check_layout(layout: object, shape: tuple[int, ...]) -> None:
    if layout is None:
        return
    if not isinstance(layout, Layout):
        raise TypeError(
            f"out_sharding's layout must be a definite Layout or None, but got {layout}. "
            "To let XLA choose, pass the sharding alone."
        )
    if sorted(layout.major_to_minor) != list(range(len(shape))):
        raise ValueError(
            f"out_sharding's layout orders the dimensions {layout.major_to_minor}, but the result "
            f"has shape {shape}. List each of its {len(shape)} dimensions once."
        )


def _check_same_mesh(wish: NamedSharding, mesh: Any, operands: Sequence[Any]) -> None:
    meshes = [sharding.mesh for x in operands if (sharding := known_sharding(x)) is not None]
    concrete = next((m for m in meshes if isinstance(m, Mesh)), None)
    if not mesh.empty and wish.mesh.shape_tuple != mesh.shape_tuple:
        difference = f"{dict(wish.mesh.shape)}, but the operands' mesh is {dict(mesh.shape)}"
    elif concrete is not None and isinstance(wish.mesh, Mesh) and wish.mesh != concrete:
        difference = "other devices or axis types than the operands' mesh"
    else:
        return
    raise ValueError(
        f"out_sharding is on a mesh of {difference}. Use the operands' mesh or a bare "
        "PartitionSpec, and move the result with jax.device_put afterwards."
    )


def _check_spec(
    partition_spec: PartitionSpec, shape: tuple[int, ...], mesh: Any, operands: Sequence[Any]
) -> None:
    def refuse(problem: str) -> ValueError:
        return ValueError(f"out_sharding={partition_spec} for a result of shape {shape} {problem}")

    if partition_spec.unreduced or partition_spec.reduced:
        raise refuse("has reduced or unreduced axes, which ops do not support. Leave them out.")
    if len(partition_spec) > len(shape):
        raise refuse(f"has {len(partition_spec)} entries. Give at most one for each dimension.")
    spec = to_spec(partition_spec, len(shape))
    named = [axis for axes in spec for axis in axes]
    for axis in named:
        if axis not in mesh.axis_names:
            raise refuse(
                f"names the unknown mesh axis {axis!r}. Use one of {mesh.axis_names}, or rename "
                "logical axes with shardwise.apply_rules."
            )
        if axis in mesh.manual_axes:
            raise refuse(f"names {axis!r}, which the enclosing shard_map owns. Leave it out.")
        if named.count(axis) > 1:
            raise refuse(f"uses the mesh axis {axis!r} twice. Let it split one dimension.")
    for size, axes in zip(shape, spec, strict=True):
        if size % (count := block_count(axes, mesh.shape)):
            raise refuse(
                f"splits a size of {size} into {count} blocks. Choose axes that divide it."
            )
        is_auto = [axis in mesh.auto_axes for axis in axes if mesh.shape[axis] > 1]
        if is_auto != sorted(is_auto) and any(map(_is_staged, operands)):
            raise refuse(
                f"puts an Auto axis before an Explicit one in {axes}, which JAX cannot do under "
                "jit. Put a dimension's Explicit axes first."
            )


def _is_staged(operand: Any) -> bool:
    return isinstance(operand, jax.core.Tracer) and operand.to_concrete_value() is None
