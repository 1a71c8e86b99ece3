"""Cuts mesh axes into parts, which Shardy calls sub-axes, and names them as it does.

`x:(2)4` is the part of `x` that has 4 devices, after parts that have 2. A cut is given as a
*stride*: the difference between the numbers of two neighbours along the part before the cut.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import TypeVar

from jax.sharding import AbstractMesh, AxisType, Mesh

from shardwise.shardings.specs import Axes, AxisSizes, OpenSpec, Spec

# The first axis of a mesh of parts, of size 1. XLA merges a program's meshes into the finest one,
# and JAX could then not name the outputs' shardings. It never prefers one that starts with "_".
MARK = "_parts"

Parts = Mapping[str, Axes]
SomeSpec = TypeVar("SomeSpec", Spec, OpenSpec)


def strides_of(axis_sizes: AxisSizes) -> dict[str, int]:
    sizes = list(axis_sizes.values())
    return {axis: math.prod(sizes[index + 1 :]) for index, axis in enumerate(axis_sizes)}


def cut_for(blocks: int, axes: Axes, axis_sizes: AxisSizes) -> Iterator[int]:
    """The cut that lets the leading `axes` divide `blocks` as far as they can, if one is needed."""
    for axis in axes:
        size = axis_sizes[axis]
        if blocks % size:
            yield strides_of(axis_sizes)[axis] * size // math.gcd(blocks, size)
            return
        blocks //= size


def cut(axis_sizes: AxisSizes, cuts: Iterable[int]) -> tuple[dict[str, int], Parts]:
    """The parts' sizes, in the mesh's order, and the parts of each axis.

    A cut that contradicts an earlier one, as halves and thirds of 6 do, is left out.
    """
    cuts, sizes, parts = list(cuts), dict[str, int](), {}
    for axis, low in strides_of(axis_sizes).items():
        bounds = {high := low * axis_sizes[axis], low}
        for stride in cuts:
            if low < stride < high and all(stride % b == 0 or b % stride == 0 for b in bounds):
                bounds.add(stride)
        whole, before = _parse(axis)
        steps = pairwise(sorted(bounds, reverse=True))
        named = {f"{whole}:({before * high // a}){a // b}": a // b for a, b in steps}
        named = named if len(named) > 1 else {axis: axis_sizes[axis]}
        sizes, parts[axis] = sizes | named, tuple(named)
    return sizes, parts


def cut_mesh(mesh: Mesh | AbstractMesh, cuts: Iterable[int]) -> tuple[Mesh | AbstractMesh, Parts]:
    """Nothing is cut inside a `shard_map`, since one that is nested in it must have its mesh."""
    sizes, parts = cut(mesh.shape, () if mesh.manual_axes else cuts)
    if len(sizes) == len(parts):
        return mesh, parts
    sizes = {MARK: 1} | sizes
    shape, types = tuple(sizes.values()), (AxisType.Auto,) * len(sizes)
    finer = mesh.abstract_mesh.update(axis_sizes=shape, axis_names=(*sizes,), axis_types=types)
    return finer, parts


def in_parts(spec: SomeSpec, parts: Parts) -> SomeSpec:
    return tuple(axes and sum(map(parts.__getitem__, axes), ()) for axes in spec)


def on_whole_axes(spec: Spec, parts: Parts) -> Spec:
    """For each dimension, the whole axes that its parts begin with. A type can hold no more."""

    def leading(axes: Axes) -> Axes:
        whole = next((axis for axis, own in parts.items() if axes[: len(own)] == own), None)
        return () if whole is None else (whole, *leading(axes[len(parts[whole]) :]))

    return tuple(map(leading, spec))


def joined(axes: Axes, mesh_axes: Axes) -> Axes:
    """For messages: `axes`, with an axis in place of a run of all its parts."""
    runs = ((whole, tuple(run)) for whole, run in groupby(axes, lambda axis: _parse(axis)[0]))
    return tuple(
        axis
        for whole, run in runs
        for axis in ([whole] if [*run] == [a for a in mesh_axes if _parse(a)[0] == whole] else run)
    )


def _parse(axis: str) -> tuple[str, int]:
    """The whole axis, and the number of devices in the parts before this one."""
    part = re.fullmatch(r"(.*):\((\d+)\)\d+", str(axis))
    return (part[1], int(part[2])) if part else (axis, 1)
