"""Does for a hand-written `custom_partitioning` op what XLA's partitioner would do."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

from shardwise.partitioning.lowering.functions import ArrayFunction, constrained
from shardwise.partitioning.lowering.shard_map import map_blocks
from shardwise.partitioning.rule.signature import Shape
from shardwise.partitioning.tracing.building import as_operand
from shardwise.partitioning.tracing.op import Arrays, Types
from shardwise.partitioning.tracing.per_device import Shardings
from shardwise.shardings.decoding import decode_uneven
from shardwise.shardings.specs import Spec, block_count, block_shape


def partition_by_hand(
    params: Mapping[str, Any], shardings: Shardings, operands: Types, results: Types
) -> ArrayFunction:
    """Calls the op's `partition`, and puts the `lower_fn` that it returns into a `shard_map`.

    `params` are those of the op's equation.
    """
    in_tree, out_tree = params["in_tree"], params["out_tree"]
    name = params["call"].jaxpr.debug_info.func_name
    mesh = shardings.mesh

    def received(types: Types, specs: Sequence[Spec]) -> list[jax.ShapeDtypeStruct]:
        return [t.update(sharding=s) for t, s in zip(types, shardings.named(specs), strict=True)]

    own_mesh, lower_fn, result_shardings, operand_shardings = params["partition"](
        *params["static_args"],
        mesh,
        in_tree.unflatten(received(operands, shardings.in_specs)),
        out_tree.unflatten(received(results, shardings.out_specs)),
    )
    region = _mesh_of_region(own_mesh, mesh.abstract_mesh)
    spec_of = functools.partial(_spec, name, region)
    in_specs = tuple(map(spec_of, in_tree.flatten_up_to(operand_shardings), operands))
    out_specs = tuple(map(spec_of, out_tree.flatten_up_to(result_shardings), results))
    expected = [
        (block_shape(_padded(type_.shape, spec, region), spec, region.shape), str(type_.dtype))
        for type_, spec in zip(results, out_specs, strict=True)
    ]

    def per_device(*blocks: jax.Array) -> list[jax.Array]:
        returned = jax.tree.leaves(lower_fn(*in_tree.unflatten(blocks)))
        found = [(jax.typeof(y).shape, str(jax.typeof(y).dtype)) for y in returned]
        if found != expected:
            raise ValueError(
                f"Mismatch in result shapes: the lower_fn of {name} returns {found}, but the "
                f"result shardings from its partition callback give the blocks {expected}."
            )
        return returned

    def mapped(*arrays: jax.Array) -> Arrays:
        # The constraints keep the rest of the program sharded as propagation left it.
        data = constrained(list(map(as_operand, arrays)), mesh.abstract_mesh, shardings.in_specs)
        pairs = zip(data, in_specs, strict=True)
        padded = [_resized(x, _padded(x.shape, spec, region)) for x, spec in pairs]
        returned = map_blocks(per_device, Shardings(region, in_specs, out_specs), padded)
        returned = [_resized(y, type_.shape) for y, type_ in zip(returned, results, strict=True)]
        return constrained(returned, mesh.abstract_mesh, shardings.out_specs)

    return mapped


def _padded(shape: Shape, spec: Spec, mesh: AbstractMesh) -> Shape:
    """XLA pads a dimension that its axes do not divide, and a `lower_fn` may count on that."""
    counts = (block_count(axes, mesh.shape) for axes in spec)
    return tuple(size + -size % count for size, count in zip(shape, counts, strict=True))


def _resized(x: jax.Array, shape: Shape) -> jax.Array:
    """Pads with zeros or crops, at the end of each dimension."""
    edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return x if x.shape == shape else jax.lax.pad(x, jax.lax.full((), 0, x.dtype), edges)


def _mesh_of_region(returned: Mesh | AbstractMesh, given: AbstractMesh) -> AbstractMesh:
    """`partition` may return a mesh of its own, to name the axes that `lower_fn` uses."""
    if returned.empty or returned.shape_tuple == given.shape_tuple:
        return given
    types = (AxisType.Auto,) * len(returned.axis_names)
    return AbstractMesh(returned.axis_sizes, returned.axis_names, types)


def _spec(name: str, mesh: AbstractMesh, sharding: Sharding, type_: jax.ShapeDtypeStruct) -> Spec:
    if not isinstance(sharding, Sharding):
        raise ValueError(
            f"The partition callback of {name} must return a Sharding for each array, such as "
            f"NamedSharding(mesh, spec), but it returns {sharding!r}."
        )
    spec, divisible = decode_uneven(sharding, type_.ndim, mesh.shape), (mesh.size,) * type_.ndim
    # Checked first, since JAX 0.10's `shard_shape` fails on a mesh with Manual axes.
    if isinstance(sharding, NamedSharding) and sharding.mesh.shape_tuple == mesh.shape_tuple:
        return spec
    if sharding.shard_shape(divisible) != block_shape(divisible, spec, mesh.shape):
        raise ValueError(
            f"The partition callback of {name} returns {sharding}, which no PartitionSpec on "
            f"the returned mesh {dict(mesh.shape)} describes. Return shardings on that mesh."
        )
    return spec
