"""Converts any sharding, such as one that XLA chose, to a spec of named mesh axes."""

from collections.abc import Iterator

import numpy as np
from jax.sharding import Sharding

from shardwise._compat import to_hlo_sharding
from shardwise.shardings.parts import cut_for
from shardwise.shardings.specs import Axes, AxisSizes, Spec, dividing_prefix


def decode(sharding: Sharding | None, shape: tuple[int, ...], axis_sizes: AxisSizes) -> Spec:
    """The nearest spec that divides `shape` evenly.

    A dimension that is split over part of an axis, or in an order that the mesh cannot express,
    keeps those leading axes that do describe it.
    """
    if (blocks := _block_indices(sharding, len(shape))) is None:
        return ((),) * len(shape)
    mesh_shape = tuple(axis_sizes.values())
    coordinates = dict(
        zip(axis_sizes, np.indices(mesh_shape).reshape(len(mesh_shape), -1), strict=True)
    )

    def leading_axes(block: np.ndarray, count: int) -> Axes:
        for axis, size in axis_sizes.items():
            rest = count // size
            if size > 1 and count % size == 0 and (block // rest == coordinates[axis]).all():
                return (axis, *leading_axes(block % rest, rest))
        return ()

    return tuple(
        dividing_prefix(leading_axes(blocks[dim], blocks[dim].max() + 1), size, axis_sizes)
        for dim, size in enumerate(shape)
    )


def decode_uneven(sharding: Sharding | None, rank: int, axis_sizes: AxisSizes) -> Spec:
    """`decode`, but it keeps axes that do not divide their dimension."""
    return decode(sharding, (0,) * rank, axis_sizes)  # any axes divide 0


def cuts_in(sharding: Sharding | None, shape: tuple[int, ...], sizes: AxisSizes) -> Iterator[int]:
    """The cuts that let `decode` keep the most of the sharding: see `parts.py`."""
    for size, axes in zip(shape, decode_uneven(sharding, len(shape), sizes), strict=True):
        yield from cut_for(size, axes, sizes)
    blocks, stride = _block_indices(sharding, len(shape)), 1
    while blocks is not None and stride < blocks.shape[1]:
        # Along one part, the index of a device's block grows by equal steps.
        along = blocks[:, ::stride]
        is_even = (along == np.outer(along[:, 1], np.arange(along.shape[1]))).all(0)
        yield (stride := stride * max(2, int(np.cumprod(is_even).sum())))


def _block_indices(sharding: Sharding | None, rank: int) -> np.ndarray | None:
    """For each dimension and each device, the index of its block. None if nothing is split."""
    tiling = None if sharding is None else to_hlo_sharding(sharding, rank)
    if tiling is None or not tiling.is_tiled():
        return None
    places = np.argsort(tiling.tile_assignment_devices())
    return np.array(np.unravel_index(places, tiling.tile_assignment_dimensions()))[:rank]
