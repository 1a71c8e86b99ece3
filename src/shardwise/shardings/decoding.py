"""Converts any sharding, such as one that XLA chose, to a spec of named mesh axes."""

import numpy as np
from jax.sharding import Sharding

from shardwise._compat import to_hlo_sharding
from shardwise.shardings.specs import Axes, AxisSizes, Spec, dividing_prefix


def decode(sharding: Sharding | None, shape: tuple[int, ...], axis_sizes: AxisSizes) -> Spec:
    """The nearest spec that divides `shape` evenly.

    A dimension that is split over part of an axis, or in an order that the mesh cannot express,
    keeps those leading axes that do describe it.
    """
    tiling = None if sharding is None else to_hlo_sharding(sharding, len(shape))
    if tiling is None or not tiling.is_tiled():
        return ((),) * len(shape)
    mesh_shape = tuple(axis_sizes.values())
    coordinates = dict(
        zip(axis_sizes, np.indices(mesh_shape).reshape(len(mesh_shape), -1), strict=True)
    )
    counts = tiling.tile_assignment_dimensions()
    blocks = np.unravel_index(np.argsort(tiling.tile_assignment_devices()), counts)

    def leading_axes(block: np.ndarray, count: int) -> Axes:
        for axis, size in axis_sizes.items():
            rest = count // size
            if size > 1 and count % size == 0 and (block // rest == coordinates[axis]).all():
                return (axis, *leading_axes(block % rest, rest))
        return ()

    return tuple(
        dividing_prefix(leading_axes(blocks[dim], counts[dim]), size, axis_sizes)
        for dim, size in enumerate(shape)
    )


def decode_uneven(sharding: Sharding | None, rank: int, axis_sizes: AxisSizes) -> Spec:
    """`decode`, but it keeps axes that do not divide their dimension."""
    return decode(sharding, (0,) * rank, axis_sizes)  # any axes divide 0
