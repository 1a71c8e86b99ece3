"""Runs Shardy's propagation on a lowered program, and reads the shardings of its placeholders."""

import functools
from typing import NamedTuple

import jax
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardwise.shardings.parts import cut_mesh, strides_of
from shardwise.shardings.specs import to_partition_spec

SITE = "shardwise_site"  # the key in `set_xla_metadata` for the number of a call site


class Propagated(NamedTuple):
    """What `partition` would receive. An array that propagation did not reach has None."""

    operands: tuple[NamedSharding | None, ...]
    results: tuple[NamedSharding | None, ...]


def propagate(lowered: ir.Module) -> dict[int, Propagated]:
    """The shardings around each operation that has a `SITE`, by that number.

    An operation whose results are unused may be missing.
    """
    with lowered.context, ir.Location.unknown():
        module = lowered.operation.clone(ip=False).operation  # JAX has cached the original
        passes = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        passes.run(module)
        symbols = ir.SymbolTable(module)

        @functools.cache
        def named(attribute: ir.Attribute | None) -> NamedSharding | None:
            return None if attribute is None else _named_sharding(attribute, symbols)

        def read(operation: ir.Operation) -> ir.WalkResult:
            attributes, name = operation.attributes, "mhlo.frontend_attributes"
            if name in attributes and SITE in (metadata := ir.DictAttr(attributes[name])):
                found[int(ir.StringAttr(metadata[SITE]).value)] = Propagated(
                    tuple(named(_sharding_of(value)) for value in operation.operands),
                    tuple(named(_sharding_of(value)) for value in operation.results),
                )
            return ir.WalkResult.ADVANCE

        found: dict[int, Propagated] = {}
        module.walk(read)
        return found


def _sharding_of(value: ir.Value) -> ir.Attribute | None:
    """Shardy keeps a value's sharding on the operation that makes it or takes it as an argument."""
    attributes: ir.OpAttributeMap | ir.DictAttr
    if isinstance(value.owner, ir.Block):
        attributes, index = value.owner.owner.attributes, ir.BlockArgument(value).arg_number
        if "arg_attrs" in attributes:  # of a function
            attributes = ir.DictAttr(ir.ArrayAttr(attributes["arg_attrs"])[index])
        names = ["in_shardings", "sdy.sharding"]
    else:
        attributes, index = value.owner.attributes, ir.OpResult(value).result_number
        names = ["out_shardings", "out_sharding", "sharding", "sdy.sharding"]
    found = next((attributes[name] for name in names if name in attributes), None)
    if found is not None and sdy.TensorShardingPerValueAttr.isinstance(found):
        return sdy.TensorShardingPerValueAttr(found).shardings[index]
    return found


def _named_sharding(attribute: ir.Attribute, symbols: ir.SymbolTable) -> NamedSharding | None:
    """On a finer mesh, if a dimension is split over a part of an axis."""
    sharding = sdy.TensorShardingAttr(attribute)
    declaration = symbols[ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value]
    axes = [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(declaration.attributes["mesh"]).axes]
    if not axes:  # one device, as around a host callback
        return None
    sizes, names = zip(*((axis.size, axis.name) for axis in axes), strict=True)
    mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))

    def bounds(attribute: ir.Attribute) -> tuple[int, int]:
        """The strides at the two ends of an axis or a sub-axis."""
        axis = sdy.AxisRefAttr(attribute)
        low = strides_of(mesh.shape)[axis.name]
        high = low * mesh.shape[axis.name]
        if axis.sub_axis_info is None:
            return low, high
        part = sdy.SubAxisInfoAttr(axis.sub_axis_info)
        return high // part.pre_size // part.size, high // part.pre_size

    dims = [
        list(map(bounds, sdy.DimensionShardingAttr(d).axes)) for d in sharding.dimension_shardings
    ]
    finer, _ = cut_mesh(mesh, jax.tree.leaves(dims))
    strides = {a: stride for a, stride in strides_of(finer.shape).items() if finer.shape[a] > 1}
    spec = (
        tuple(a for low, high in dim for a in strides if low <= strides[a] < high) for dim in dims
    )
    return NamedSharding(finer, to_partition_spec(tuple(spec)))
