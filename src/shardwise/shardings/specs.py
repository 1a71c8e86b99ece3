"""A sharding as plain data: for each dimension, the mesh axes that split it."""

import math
from collections.abc import Iterable, Mapping

from jax.sharding import PartitionSpec

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]
OpenSpec = tuple[Axes | None, ...]  # None leaves a dimension's axes to be decided
AxisSizes = Mapping[str, int]


def to_open_spec(partition_spec: PartitionSpec, rank: int) -> OpenSpec:
    def axes_of(entry: str | Axes | None) -> Axes | None:
        if entry is PartitionSpec.UNCONSTRAINED:
            return None
        if entry is None:
            return ()
        return entry if isinstance(entry, tuple) else (entry,)

    entries = tuple(axes_of(entry) for entry in partition_spec.partitions)
    return entries + ((),) * (rank - len(entries))


def to_spec(partition_spec: PartitionSpec, rank: int) -> Spec:
    return tuple(axes or () for axes in to_open_spec(partition_spec, rank))


def to_partition_spec(spec: OpenSpec) -> PartitionSpec:
    return PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if axes is None else axes or None for axes in spec)
    )


def only(spec: Spec, kept: Iterable[str]) -> Spec:
    """`spec` without the mesh axes that are not in `kept`."""
    kept = set(kept)
    return tuple(tuple(axis for axis in axes if axis in kept) for axes in spec)


def block_count(axes: Iterable[str], axis_sizes: AxisSizes) -> int:
    return math.prod(map(axis_sizes.__getitem__, axes))


def block_shape(shape: tuple[int, ...], spec: Spec, axis_sizes: AxisSizes) -> tuple[int, ...]:
    return tuple(
        size // block_count(axes, axis_sizes) for size, axes in zip(shape, spec, strict=True)
    )


def dividing_prefix(axes: Axes, size: int, axis_sizes: AxisSizes) -> Axes:
    """The longest run of leading axes that splits `size` evenly."""
    while size % block_count(axes, axis_sizes):
        axes = axes[:-1]
    return axes


def prime_factors(number: int) -> tuple[int, ...]:
    if number <= 1:
        return ()
    least = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return least, *prime_factors(number // least)
