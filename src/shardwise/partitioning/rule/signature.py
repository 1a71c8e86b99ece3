"""A rule applied to shapes: every dimension's factors and sizes, and what may be split."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import jax

from shardwise.partitioning.rule.halo import Halos, padded
from shardwise.shardings.specs import (
    Axes,
    AxisSizes,
    Spec,
    block_count,
    block_shape,
    dividing_prefix,
)

Shape = tuple[int, ...]
Assignment = Mapping[str, Axes]  # the mesh axes of each factor; one that is absent is whole

UNNAMED = ""  # the factor of a dimension that the rule leaves out, which is always whole


class Factor(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class Array:
    """An operand or a result. A result's `reduction` runs over the axes of `reduced` factors.

    The kernel sees a block with its `halos`. The op fills them in an operand, and adds them to the
    neighbours in a result. Those are each other's transpose, so a cotangent keeps its `halos`.
    """

    dims: tuple[tuple[Factor, ...], ...]
    dtype: Any = None  # known once the kernel has been traced
    weak_type: bool = False
    reduced: frozenset[str] = frozenset()
    reduction: str = "sum"
    name: str = ""  # for a plan and for errors, where "operand 0" or "result 0" would mislead
    halos: Halos = ()

    @cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(factor.size for factor in dim) for dim in self.dims)

    @cached_property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for dim in self.dims for factor in dim)

    @property
    def dim_names(self) -> list[list[str]]:
        return [[name for name, _ in dim] for dim in self.dims]

    def kernel_shape(self, assignment: Assignment, axis_sizes: AxisSizes) -> Shape:
        """The shape of a block, with its halos."""
        block = block_shape(self.shape, self.spec(assignment), axis_sizes)
        return padded(block, self.dim_names, self.halos) if self.halos else block

    def spec(self, assignment: Assignment) -> Spec:
        spec = []  # in plain loops, since the planner spends much of its time here
        for dim in self.dims:
            axes: Axes = ()
            for name, _ in dim:
                axes += assignment.get(name, ())
            spec.append(axes)
        return tuple(spec)

    def reduced_axes(self, assignment: Assignment) -> Axes:
        own = {axis for name, _ in self.factors for axis in assignment.get(name, ())}
        reduced = (axis for factor in sorted(self.reduced) for axis in assignment.get(factor, ()))
        return tuple(dict.fromkeys(axis for axis in reduced if axis not in own))

    def assignment(self, spec: Spec, axis_sizes: AxisSizes) -> dict[str, Axes]:
        """The axes that `spec` gives each factor, as far as they divide it."""
        found = {}
        for dim, axes in zip(self.dims, spec, strict=True):
            for name, size in dim:
                taken = dividing_prefix(axes, size, axis_sizes)
                if taken and name != UNNAMED:
                    found[name] = taken
                if block_count(taken, axis_sizes) != size:
                    break
                axes = axes[len(taken) :]
        return found

    def has_contiguous_blocks(self, assignment: Assignment, axis_sizes: AxisSizes) -> bool:
        """In brackets, a factor can be split only if those before it are split all the way."""
        return all(
            block_count(assignment.get(major.name, ()), axis_sizes) == major.size
            for dim in self.dims
            for major, minor in combinations(dim, 2)
            if assignment.get(minor.name)
        )


@dataclass(frozen=True)
class Signature:
    """What the planner needs to know of an op. Transformations of the op rewrite it."""

    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    splittable: tuple[Factor, ...]  # with the size that a factor's block count must divide
    permuted: frozenset[str]
    may_share_axes: frozenset[frozenset[str]]  # pairs of factors, if the kernel's trace allows it
    share_axes: frozenset[frozenset[str]]  # those of the pairs that the rule vouches for
    tiles: tuple[Factor, ...] = ()  # from `multiple_of`. `splittable` already allows for them

    @cached_property
    def resized(self) -> frozenset[str]:
        """The permutation factors that have another size in a result than in the operands."""
        factors = {factor for array in self.operands + self.results for factor in array.factors}
        counts = Counter(factor.name for factor in factors)
        return frozenset(name for name in self.permuted if counts[name] > 1)

    def sharing_only_as_declared(self) -> "Signature":
        return replace(self, may_share_axes=self.may_share_axes & self.share_axes)

    def cotangent_of(self, operand: Array) -> Array:
        """An operand's cotangent is summed over every split factor that the operand lacks."""
        return replace(operand, reduced=frozenset(dict(self.splittable)), reduction="sum")


def declared_name(factor: str) -> str:
    """The name in the rule's text: each dimension of `...` is a factor of its own here."""
    return factor.partition("#")[0]
