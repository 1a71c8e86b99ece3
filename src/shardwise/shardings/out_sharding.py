"""Checks and applies an `out_sharding`: a `PartitionSpec`, a `NamedSharding` or a `Format`."""

from collections.abc import Sequence

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardwise._compat import with_layout_constraint
from shardwise.shardings.constraint import constrain, identity
from shardwise.shardings.known import Operand, is_staged, known_sharding, mesh_of
from shardwise.shardings.specs import block_count, to_spec

OutSharding = PartitionSpec | NamedSharding | Format | None


def resolve(
    out_sharding: OutSharding, shape: tuple[int, ...], operands: Sequence[Operand]
) -> NamedSharding | None:
    """`out_sharding` as a `NamedSharding`, checked against the result's shape and the mesh."""
    if out_sharding is None:
        return None
    sharding: object = out_sharding
    if isinstance(out_sharding, Format):
        _check_layout(out_sharding.layout, shape)
        sharding = out_sharding.sharding
    if not isinstance(sharding, PartitionSpec | NamedSharding):
        raise TypeError(
            "out_sharding must be a PartitionSpec, a NamedSharding, or a Format that holds a "
            f"NamedSharding, but got {out_sharding!r}. For example: out_sharding=P('x', None)."
        )

    mesh = mesh_of(operands)
    if isinstance(sharding, NamedSharding):
        _check_same_mesh(sharding, mesh, operands)
        _check_spec(sharding.spec, shape, sharding.mesh if mesh.empty else mesh, operands)
        return sharding
    if mesh.empty:
        if not any([*to_spec(sharding, 0), sharding.unreduced, sharding.reduced]):
            return None
        raise ValueError(
            f"out_sharding={sharding} names mesh axes, but no operand is on a mesh and none is "
            "set. Shard an operand, call jax.set_mesh(mesh), or pass NamedSharding(mesh, spec)."
        )
    _check_spec(sharding, shape, mesh, operands)
    return NamedSharding(mesh, sharding)


def finish(result: jax.Array, out_sharding: OutSharding, operands: Sequence[Operand]) -> jax.Array:
    """Gives `result` what `out_sharding` has beyond its split: devices, a layout, and so on."""
    sharding = out_sharding.sharding if isinstance(out_sharding, Format) else out_sharding
    spec = getattr(sharding, "spec", sharding)
    if is_typed := isinstance(spec, PartitionSpec) and (spec.reduced or spec.unreduced):
        result = jax.sharding.reshard(result, NamedSharding(jax.typeof(result).sharding.mesh, spec))
    if not isinstance(sharding, NamedSharding):
        return result
    layout = out_sharding.layout if isinstance(out_sharding, Format) else None
    if isinstance(result, jax.core.Tracer):
        if mesh_of(operands).empty and not is_typed:
            result = constrain(result, sharding)
        return result if layout is None else with_layout_constraint(result, layout)
    if sharding.memory_kind not in (None, result.sharding.memory_kind):
        result = jax.device_put(result, result.sharding.with_memory_kind(sharding.memory_kind))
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


def _check_same_mesh(
    sharding: NamedSharding, mesh: Mesh | AbstractMesh, operands: Sequence[Operand]
) -> None:
    meshes = [s.mesh for s in map(known_sharding, operands) if s is not None]
    concrete = next((m for m in meshes if isinstance(m, Mesh)), None)
    if not mesh.empty and sharding.mesh.shape_tuple != mesh.shape_tuple:
        difference = f"{dict(sharding.mesh.shape)}, but the operands' mesh is {dict(mesh.shape)}"
    elif concrete is not None and isinstance(sharding.mesh, Mesh) and sharding.mesh != concrete:
        difference = "other devices or axis types than the operands' mesh"
    else:
        return
    raise ValueError(
        f"out_sharding is on a mesh of {difference}. Use the operands' mesh or a bare "
        "PartitionSpec, and move the result with jax.device_put afterwards."
    )


def _check_spec(
    partition_spec: PartitionSpec,
    shape: tuple[int, ...],
    mesh: Mesh | AbstractMesh,
    operands: Sequence[Operand],
) -> None:
    def refuse(problem: str) -> ValueError:
        return ValueError(f"out_sharding={partition_spec} for a result of shape {shape} {problem}")

    if (partition_spec.unreduced | partition_spec.reduced) - set(mesh.explicit_axes):
        raise refuse(
            f"has reduced or unreduced axes, which must be among the mesh's Explicit axes, "
            f"{mesh.explicit_axes}. Leave the others out."
        )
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
        if is_auto != sorted(is_auto) and any(map(is_staged, operands)):
            raise refuse(
                f"puts an Auto axis before an Explicit one in {axes}, which JAX cannot do under "
                "jit. Put a dimension's Explicit axes first."
            )
