"""Chooses the shardings to try. Nothing here traces or runs."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, islice, permutations, product, zip_longest

from jax.sharding import Mesh

from shardwise.shardings.specs import Axes, Spec, block_count

BUDGET = 64
_FEW = 6

Dimension = tuple[int, int]  # which array, and which of its dimensions
Splits = Mapping[Dimension, Axes]


@dataclass(frozen=True)
class Setup:
    """The arrays and the mesh. The operands come first in `shapes`, and then any results."""

    shapes: tuple[tuple[int, ...], ...]
    n_operands: int
    mesh: Mesh

    @cached_property
    def axes(self) -> list[str]:
        """The axes that can split something, largest first, since more blocks show more faults."""
        sizes = self.mesh.shape
        return sorted((axis for axis in sizes if sizes[axis] > 1), key=lambda axis: -sizes[axis])

    @cached_property
    def sizes(self) -> dict[Dimension, int]:
        return {(a, d): n for a, shape in enumerate(self.shapes) for d, n in enumerate(shape)}

    @cached_property
    def dims(self) -> list[Dimension]:
        return [dim for dim, size in self.sizes.items() if size > 1]

    @cached_property
    def groups(self) -> list[tuple[Dimension, ...]]:
        """Dimensions of the operands that may be one factor: those of one size, or in one place."""
        dims, sizes = [dim for dim in self.dims if dim[0] < self.n_operands], self.sizes
        pairs = ((a, b) for a, b in combinations(dims, 2) if a[0] != b[0] and sizes[a] == sizes[b])
        by_size = [self.group_of(*seed) for seed in (*islice(pairs, BUDGET), *zip(dims))]
        by_place = [tuple(d for d in dims if d[1] == at) for at in sorted({d for _, d in dims})]
        return list(dict.fromkeys([*by_size, *by_place]))

    def group_of(self, *seed: Dimension) -> tuple[Dimension, ...]:
        """`seed`, and a dimension of its size from each other operand, if possible in its place."""
        size = self.sizes[seed[0]]
        alike = [dim for dim in self.dims if dim[0] < self.n_operands and self.sizes[dim] == size]
        alike.sort(key=lambda dim: dim[1] == seed[-1][1])
        return tuple(sorted({dim[0]: dim for dim in (*alike, *seed)}.values()))

    def case(self, splits: Splits) -> "Case":
        return Case(self, frozenset((dim, axes) for dim, axes in splits.items() if axes))

    def even(self, candidates: Iterable[Splits]) -> Iterator["Case"]:
        return (case for case in map(self.case, candidates) if case.is_valid and not case.padding)


@dataclass(frozen=True)
class Case:
    """A sharding for every operand. A result that is not split is left for XLA to place."""

    setup: Setup
    splits: frozenset[tuple[Dimension, Axes]]

    @cached_property
    def specs(self) -> list[Spec]:
        splits, shapes = dict(self.splits), enumerate(self.setup.shapes)
        return [tuple(splits.get((a, d), ()) for d in range(len(shape))) for a, shape in shapes]

    @cached_property
    def padding(self) -> dict[Dimension, int]:
        """How far each unevenly split dimension falls short of filling its blocks."""
        sizes, mesh = self.setup.sizes, self.setup.mesh.shape
        gaps = {dim: -sizes[dim] % block_count(axes, mesh) for dim, axes in self.splits}
        return {dim: gap for dim, gap in gaps.items() if gap}

    @property
    def is_valid(self) -> bool:
        """Only an operand on Auto axes can be split unevenly."""
        setup = self.setup
        return (
            all(len(used := sum(spec, ())) == len(set(used)) for spec in self.specs)
            and all(setup.sizes[dim] for dim, _ in self.splits)
            and all(a < setup.n_operands and not setup.mesh.explicit_axes for a, _ in self.padding)
        )

    @property
    def complexity(self) -> tuple[int, ...]:
        return (
            bool(self.padding),
            sum(len(axes) for _, axes in self.splits),
            sum(array >= self.setup.n_operands for (array, _), _ in self.splits),
            sum(block_count(axes, self.setup.mesh.shape) for _, axes in self.splits),
        )

    def simpler(self) -> list["Case"]:
        """The cases one step simpler: without an axis, or with a smaller axis in its place."""
        splits, names = dict(sorted(self.splits)), self.setup.mesh.axis_names

        def replaced(dims: Iterable[Dimension], old: str, *new: str) -> Case:
            edited = {d: sum((new if a == old else (a,) for a in splits[d]), ()) for d in dims}
            return self.setup.case(splits | edited)

        cases = [replaced([dim], old) for dim in splits for old in names]
        cases += [replaced(splits, old, *new) for old in names for new in [(), *zip(names)]]
        simpler = (case for case in cases if case.is_valid and case.complexity < self.complexity)
        return sorted(simpler, key=lambda case: case.complexity)


def choose(main: Setup, *for_uneven: Setup, shared: Iterable[Sequence[int]] = ()) -> list[Case]:
    """At most BUDGET cases, simplest first. The other setups give only uneven cases.

    `shared` has the sizes of each pair of factors that an op lets one mesh axis split.
    """
    agreeing, alone, *others = _families(main)
    families = [[main.case({})], _uneven([main, *for_uneven]), alone, agreeing, *others]
    families.append(_of_sizes_on_one_axis(main, shared))
    return sorted(_in_turn(families, BUDGET), key=lambda case: case.complexity)


def a_few(setup: Setup) -> list[Case]:
    """Even cases for a further mesh, along its largest axis where the sizes allow that."""
    agreeing, alone, _, sharing, *_ = _families(setup)
    return _in_turn([agreeing, sharing, alone], _FEW)


def _in_turn(families: Iterable[Iterable[Case]], count: int) -> list[Case]:
    """Takes a case from each family in turn, until it has `count` distinct ones."""
    chosen: dict[Case, None] = {}
    for case in filter(None, chain.from_iterable(zip_longest(*families))):
        chosen[case] = None
        if len(chosen) == count:
            break
    return list(chosen)


def _families(setup: Setup) -> list[Iterator[Case]]:
    """Lists of even cases, each aimed at one kind of fault."""
    axes, groups = setup.axes, setup.groups
    pairs = list(permutations(axes, 2))
    agreeing = (
        dict.fromkeys(group, over) for over in [*zip(axes), *pairs[-1:]] for group in groups
    )
    alone = ({dim: (axis,)} for axis in axes for dim in setup.dims)
    disagreeing = (
        dict.fromkeys(group, second) | {group[0]: first}
        for a, b in pairs
        for first, second in (((a, b), (b, a)), ((a,), (b,)))
        for group in groups
        if len(group) > 1
    )
    two_at_once = [
        dict.fromkeys(first, (a,)) | dict.fromkeys(second, (b,))
        for a, b in pairs[:2]
        for first, second in combinations(groups[:BUDGET], 2)
    ]
    random.Random(0).shuffle(two_at_once)
    families: list[Iterable[Splits]] = [agreeing, alone, disagreeing]
    families += [_sharing_an_axis(setup), two_at_once, _at_random(setup)]
    return list(map(setup.even, families))


def _sharing_an_axis(setup: Setup) -> Iterator[Splits]:
    """Two dimensions of different operands, split over one mesh axis.

    Only factors that meet in no array can share an axis, so each dimension has a size that is rarer
    in the other operand. Two dimensions of one size are among the groups already.
    """

    def lacking_in(other: int, array: int) -> list[Dimension]:
        shape, theirs = setup.shapes[array], setup.shapes[other]
        return [(array, d) for d, n in enumerate(shape) if shape.count(n) > theirs.count(n)]

    for a, b in combinations(range(setup.n_operands), 2):
        for first, second in product(lacking_in(b, a), lacking_in(a, b)):
            members = (*setup.group_of(first), *setup.group_of(second), first, second)
            dims = {dim[0]: dim for dim in members}.values()
            cases = setup.even(dict.fromkeys(dims, (axis,)) for axis in setup.axes)
            yield from (dict(case.splits) for case in islice(cases, 1))


def _of_sizes_on_one_axis(setup: Setup, pairs: Iterable[Sequence[int]]) -> Iterator[Case]:
    dims = [dim for dim in setup.dims if dim[0] < setup.n_operands]
    for sizes, two in product(pairs, permutations(dims, 2)):
        if [*sizes] == [setup.sizes[dim] for dim in two]:
            yield from islice(setup.even(dict.fromkeys(two, (axis,)) for axis in setup.axes), 1)


def _uneven(setups: Sequence[Setup]) -> Iterator[Case]:
    """Each group of dimensions, and then each dimension, split in a way that does not divide it."""
    for group in [*setups[0].groups, *zip(setups[0].dims)]:
        cases = (
            setup.case(dict.fromkeys(group, axes))
            for setup in setups
            for axes in [*zip(setup.axes), tuple(reversed(setup.axes))]
        )
        yield from islice((case for case in cases if case.is_valid and case.padding), 1)


def _at_random(setup: Setup) -> Iterator[Splits]:
    rng = random.Random(0)
    for _ in range(16 * BUDGET):
        splits: dict[Dimension, Axes] = {}
        for array, shape in enumerate(setup.shapes):
            for axis in rng.sample(setup.axes, len(setup.axes)):
                if (dim := rng.randrange(len(shape) + 1)) < len(shape):
                    splits[array, dim] = (*splits.get((array, dim), ()), axis)
        yield splits
