"""Plans the permutes that fill a block's halo from its neighbours. Their reverse costs the same."""

import math
from typing import NamedTuple

from shardwise.partitioning.rule.halo import Halo
from shardwise.partitioning.rule.signature import Array, Assignment
from shardwise.shardings.specs import Axes, AxisSizes, block_count, block_shape


class Hop(NamedTuple):
    """`width` cells from the block that lies `distance` blocks away, negative for one before."""

    distance: int
    width: int
    is_sent: bool  # or else the device holds that block already, or the array ends before it


class Exchange(NamedTuple):
    """One dimension's halo. It spans the halos of earlier exchanges, which fills the corners."""

    halo: Halo
    dim: int
    axes: Axes
    block_count: int  # along `dim`
    block_size: int
    hops: tuple[Hop, ...]
    elements_sent: int


def exchanges(array: Array, assignment: Assignment, axis_sizes: AxisSizes) -> tuple[Exchange, ...]:
    """Split dimensions come first, so that the padding of whole ones is never sent."""
    if not array.halos:
        return ()
    spec = array.spec(assignment)
    shape = list(block_shape(array.shape, spec, axis_sizes))
    dims = {factors[0].name: dim for dim, factors in enumerate(array.dims)}
    found = []
    for halo in sorted(array.halos, key=lambda halo: not spec[dims[halo.factor]]):
        dim = dims[halo.factor]
        count, block = block_count(spec[dim], axis_sizes), shape[dim]
        hops = _hops(halo, count, block)
        face = math.prod(shape[:dim] + shape[dim + 1 :])
        sent = face * sum(hop.width for hop in hops if hop.is_sent)
        found.append(Exchange(halo, dim, spec[dim], count, block, hops, sent))
        shape[dim] += halo.before + halo.after
    return tuple(found)


def _hops(halo: Halo, count: int, block: int) -> tuple[Hop, ...]:
    """The widest first. Each comes straight from its owner, so none waits for another."""
    widths = {}
    for step, missing in ((-1, halo.before), (1, halo.after)):
        distance = step
        while missing and block != 0:
            widths[distance] = min(missing, block)
            missing, distance = missing - widths[distance], distance + step
    hops = []
    held = {0}  # a periodic halo that is wide enough meets a block again
    for distance, width in sorted(widths.items(), key=lambda pair: -pair[1]):
        is_periodic = halo.boundary == "periodic"
        is_sent = distance % count not in held if is_periodic else abs(distance) < count
        hops.append(Hop(distance, width, is_sent))
        if width == block:
            held.add(distance % count)
    return tuple(hops)
