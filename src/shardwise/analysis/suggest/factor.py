"""A factor under test: how it cuts the operands, and how the blocks' results join.

Arrays go by their index in the operands followed by the results, and a result's index is negative.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from shardwise.analysis.check.comparison import Arrays
from shardwise.analysis.check.dtypes import as_double, eps
from shardwise.partitioning.rule.signature import Shape

T = TypeVar("T")
Shapes = Mapping[int, Shape]  # by array
Axes = Mapping[int, int]  # one dimension of each of some arrays
Dimension = tuple[int, int]  # an array, and an axis
Bounds = Sequence[int]  # where each block starts, and then the factor's size

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "logsumexp": np.logaddexp}


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """Dimensions that are cut together. One that is longer than `size` is compound.

    Attributes:
        reductions: For each result that lacks the factor, those that are not yet refuted.
        majors: The factors before this one in brackets, which must be split all the way first.
    """

    axes: Axes
    size: int
    reductions: Mapping[int, Sequence[str]]
    majors: tuple["Factor", ...]
    tile: int = 1

    def blocks(self, operands: Arrays, bounds: Bounds) -> Iterator[Arrays]:
        for start, stop in itertools.pairwise(bounds):
            yield self.take(by_index(operands), slice(start, stop), bounds[-1])

    def resized(self, operands: Arrays, size: int, rng: np.random.Generator) -> Arrays:
        """Made of random slices of `operands`, so it stays in the kernel's domain."""
        positions = rng.choice(self.size, size, replace=size > self.size)
        return self.take(by_index(operands), positions, self.size)

    def join(self, index: int, blocks: Arrays, reduction: str = "") -> np.ndarray:
        """One result, from that result of each block."""
        if index in self.axes:
            return np.concatenate(blocks, self.axes[index])
        stack, ufunc = np.stack(blocks), _REDUCTIONS[reduction or self.reductions[index][0]]
        joined = ufunc.reduce(as_double(stack) if eps(stack.dtype) else stack)
        return np.asarray(joined).astype(stack.dtype)

    def conflicts_with(self, other: "Factor") -> bool:
        """Only brackets share a dimension, and a result has only one reduction."""
        shared = self.axes.items() & other.axes.items()
        return (bool(shared) and other not in self.majors) or any(
            names[0] != other.reductions.get(i, names)[0] for i, names in self.reductions.items()
        )

    def take(
        self, arrays: Mapping[int, np.ndarray], positions: slice | np.ndarray, size: int
    ) -> Arrays:
        """Those positions along the factor, in arrays where it has this `size`."""

        def of_array(x: np.ndarray, axis: int) -> np.ndarray:
            before, unit, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
            taken = x.reshape(*before, size, unit, *after)[(slice(None),) * axis + (positions,)]
            return taken.reshape(*before, taken.shape[axis] * unit, *after)

        return [of_array(x, self.axes[i]) if i in self.axes else x for i, x in arrays.items()]


def by_index(operands: Sequence[T] = (), results: Sequence[T] = ()) -> dict[int, T]:
    return dict(enumerate(operands)) | dict(enumerate(results, -len(results)))


def dimensions(shapes: Shapes) -> dict[Dimension, int]:
    return {(i, axis): size for i, shape in shapes.items() for axis, size in enumerate(shape)}


def scaled(shapes: Shapes, chosen: Collection[Dimension], new: int, old: int = 1) -> Shapes:
    return {
        index: tuple(n * new // old if (index, a) in chosen else n for a, n in enumerate(shape))
        for index, shape in shapes.items()
    }


def reductions_for(dtype: np.dtype) -> list[str]:
    names = list(_REDUCTIONS)
    return {"b": ["max", "min"], "c": ["sum"]}.get(dtype.kind, names if eps(dtype) else names[:-1])
