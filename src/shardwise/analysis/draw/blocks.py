"""Which devices hold which block of an array: the facts that a picture shows."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from shardwise.analysis.text import printable
from shardwise.shardings.specs import block_count, to_spec

Drawable = jax.Array | jax.ShapeDtypeStruct | Sharding | Format
Position = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Dimension:
    size: int | None  # None for a bare sharding
    ways: int
    axes: tuple[str, ...] = ()

    @property
    def block_size(self) -> int | None:
        return None if self.size is None else -(-self.size // self.ways)

    def filled(self, index: int) -> float:
        """The part of a block that is data. The last blocks of an uneven split end in padding."""
        if not self.size or not self.block_size:
            return 1.0
        return min(1.0, max(0.0, self.size / self.block_size - index))

    def __str__(self) -> str:
        if self.ways == 1:
            how = "whole"
        else:
            how = f"over {_axes_text(self.axes)}" if self.axes else f"split {self.ways} ways"
        return how if self.size is None else f"{self.size} {how}"


@dataclasses.dataclass(frozen=True)
class Blocks:
    dimensions: tuple[Dimension, ...]
    device_ids: dict[Position, tuple[int, ...]]  # by the position of a block in the grid
    spec: PartitionSpec | None
    has_shape: bool

    def heading(self) -> str:
        """The shape and the spec, as far as they are known."""
        shape = _shape_text([d.size for d in self.dimensions]) if self.has_shape else ""
        spec = "" if self.spec is None else f"P({', '.join(map(repr, self.spec.partitions))})"
        return " ".join(filter(None, [shape, spec]))

    def summary(self) -> str:
        count, copies = len(self.device_ids), len(next(iter(self.device_ids.values())))
        text = "1 block" if count == 1 else f"{count} blocks"
        if self.has_shape and count > 1:
            text += f" of {_shape_text([d.block_size for d in self.dimensions])}"
        if any(d.size and d.size % d.ways for d in self.dimensions):
            text += ", padded"
        if self.spec is not None and self.spec.unreduced:
            return f"{text}, unreduced over {_axes_text(sorted(self.spec.unreduced))}"
        return text if copies == 1 else f"{text}, {copies} copies"


def find_blocks(value: Drawable) -> Blocks:
    """Reads the blocks of an array, a `ShapeDtypeStruct`, a sharding or a `Format`."""
    shape, sharding = _shape_and_sharding(value)
    if isinstance(sharding, NamedSharding):
        return _from_mesh(shape, sharding)
    if shape is None and len(sharding.device_set) > 1:
        raise TypeError(
            f"a {type(sharding).__name__} does not say how many dimensions it has. "
            "Draw jax.ShapeDtypeStruct(shape, dtype, sharding=...) instead."
        )
    return _from_indices(shape, sharding)


def _shape_and_sharding(value: Drawable) -> tuple[tuple[int, ...] | None, Sharding]:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "it is being traced, so no device holds it yet. "
            "Return it from the transformed function, and draw the result."
        )
    if isinstance(value, PartitionSpec):
        raise TypeError("a PartitionSpec names no devices. Draw NamedSharding(mesh, spec).")
    if isinstance(value, Sharding):
        return None, value
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct | Format):
        several = isinstance(value, list | tuple)
        cure = "Unpack it: draw(*arrays)." if several else "jax.device_put places data on devices."
        raise TypeError(f"expected a JAX array or a sharding, not {type(value).__name__}. {cure}")
    if not isinstance(value.sharding, Sharding):
        raise ValueError(f"this {type(value).__name__} has no sharding. Make it with sharding=...")
    return getattr(value, "shape", None), value.sharding


def _from_mesh(shape: tuple[int, ...] | None, sharding: NamedSharding) -> Blocks:
    """Works from the spec, since JAX lists no indices for an uneven split or an abstract mesh."""
    mesh, spec = sharding.mesh, sharding.spec
    entries = list(spec.partitions)
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries):
        raise ValueError("an UNCONSTRAINED dimension has no blocks until it is compiled.")
    sizes = (None,) * len(entries) if shape is None else shape
    if any(entries[len(sizes) :]):
        raise ValueError(f"{spec} splits more dimensions than the shape {shape} has.")
    groups = to_spec(PartitionSpec(*entries[: len(sizes)]), len(sizes))
    ways = [block_count(group, mesh.shape) for group in groups]

    ids = mesh.device_ids if isinstance(mesh, Mesh) else np.arange(math.prod(mesh.axis_sizes))
    splitting = [mesh.axis_names.index(axis) for group in groups for axis in group]
    grid = np.moveaxis(ids.reshape(mesh.axis_sizes), splitting, range(len(splitting)))
    grid = grid.reshape(*ways, -1)
    return Blocks(
        tuple(map(Dimension, sizes, ways, groups)),
        {position: tuple(sorted(grid[position].tolist())) for position in np.ndindex(*ways)},
        spec,
        has_shape=shape is not None,
    )


def _from_indices(shape: tuple[int, ...] | None, sharding: Sharding) -> Blocks:
    sizes = shape or ()
    steps = [max(1, step) for step in sharding.shard_shape(sizes)]
    device_ids: dict[Position, tuple[int, ...]] = {}
    indices: Mapping[Any, tuple[slice, ...]] = sharding.devices_indices_map(sizes)
    for device in sorted(indices, key=lambda device: device.id):
        position = tuple((s.start or 0) // n for s, n in zip(indices[device], steps, strict=True))
        device_ids[position] = (*device_ids.get(position, ()), device.id)
    dimensions = [Dimension(n, max(1, n // step)) for n, step in zip(sizes, steps, strict=True)]
    return Blocks(
        tuple(dimensions), dict(sorted(device_ids.items())), None, has_shape=shape is not None
    )


def list_devices(ids: tuple[int, ...]) -> str:
    """Device ids as text. A long, evenly spaced run is shortened."""
    if len(ids) > 4 and len(set(np.diff(ids))) == 1:
        return f"{ids[0]}-{ids[-1]}" if ids[1] == ids[0] + 1 else f"{ids[0]},{ids[1]},..,{ids[-1]}"
    return ",".join(map(str, ids))


def _axes_text(axes: Iterable[str]) -> str:
    return printable(", ".join(map(str, axes)))


def _shape_text(sizes: list[int | None]) -> str:
    return "×".join(map(str, sizes)) or "scalar"
