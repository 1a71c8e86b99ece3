"""Chooses the shardings to try. Pure data: nothing here touches JAX."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, permutations, zip_longest
from typing import Any

from shardwise.shardings.specs import Axes, Spec, block_count

BUDGET = 64

Shape = tuple[int, ...]
Dimension = tuple[int, int]  # which array, and which of its dimensions
Splits = dict[Dimension, Axes]


@dataclass(frozen=True)
class Space:
    """The arrays and the mesh. The operands come first in `shapes`, and then any results."""

    shapes: tuple[Shape, ...]
    n_operands: int
    mesh: tuple[tuple[str, int], ...]
    allows_uneven: bool


@dataclass(frozen=True)
class Case:
    """A sharding for every operand. A result that is not split is left for XLA to place."""

    space: Space
    specs: tuple[Spec, ...]

    def block_counts(self, array: int) -> list[int]:
        return [block_count(axes, dict(self.space.mesh)) for axes in self.specs[array]]

    def padding(self, array: int) -> list[int]:
        """How far each dimension falls short of filling its blocks."""
        sizes = self.space.shapes[array]
        return [-n % count for n, count in zip(sizes, self.block_counts(array), strict=True)]

    @property
    def is_uneven(self) -> bool:
        return any(any(self.padding(array)) for array in range(len(self.specs)))

    @property
    def splits(self) -> Splits:
        return {(a, d): axes for a, s in enumerate(self.specs) for d, axes in enumerate(s) if axes}

    @property
    def complexity(self) -> tuple[int, ...]:
        splits = self.splits
        return (
            self.is_uneven,
            sum(map(len, splits.values())),
            sum(array >= self.space.n_operands for array, _ in splits),
            sum(block_count(axes, dict(self.space.mesh)) for axes in splits.values()),
        )

    def simpler(self) -> list["Case"]:
        """The cases one step simpler: without an axis, or with a smaller axis in its place."""
        names = [name for name, _ in self.space.mesh]
        splits = self.splits
        changes = [
            {dim: tuple(a for a in splits[dim] if a != name)} for dim in splits for name in names
        ]
        changes += [
            {dim: tuple(a for a in axes if a != name) for dim, axes in splits.items()}
            for name in names
        ]
        changes += [
            {dim: tuple(new if a == old else a for a in axes) for dim, axes in splits.items()}
            for old, new in permutations(names, 2)
        ]
        cases = _valid(self.space, (splits | change for change in changes))
        simpler = (case for case in cases if case.complexity < self.complexity)
        return sorted(simpler, key=lambda case: case.complexity)


def unsplit(space: Space) -> Case:
    return Case(space, tuple(((),) * len(shape) for shape in space.shapes))


def choose(spaces: Sequence[Space]) -> list[Case]:
    """At most BUDGET cases, simplest first. Any space after the first is there to be uneven."""
    main = spaces[0]
    agreeing, alone, *others = _families(main)
    families = [_uneven(spaces), alone, agreeing, *others]
    in_turn = (case for row in zip_longest(*families) for case in row if case)
    chosen = islice(_distinct(chain([unsplit(main)], in_turn)), BUDGET)
    return sorted(chosen, key=lambda case: case.complexity)


def _families(space: Space) -> list[Iterator[Case]]:
    """Each family is a way for an op to go wrong. They share the budget."""
    axes, dims, groups = _axes(space), _dimensions(space), _groups(space)
    pairs = list(permutations(axes, 2))
    agreeing = chain(
        (dict.fromkeys(group, (axis,)) for axis in axes for group in groups),
        (dict.fromkeys(group, pair) for pair in pairs[-1:] for group in groups),
    )
    alone = ({dim: (axis,)} for axis in axes for dim in dims)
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
    families: list[Iterable[Any]] = [agreeing, alone, disagreeing, two_at_once, _at_random(space)]
    return [(case for case in _valid(space, f) if not case.is_uneven) for f in families]


def _uneven(spaces: Sequence[Space]) -> Iterator[Case]:
    """Each group of dimensions, and then each dimension, split in a way that does not divide it."""
    groups = _groups(spaces[0]) + [(dim,) for dim in _dimensions(spaces[0])]
    for group in groups:
        cases = (
            case
            for space in spaces
            for axes in [*zip(_axes(space)), tuple(reversed(_axes(space)))]
            for case in _valid(space, [dict.fromkeys(group, axes)])
        )
        yield from islice((case for case in cases if case.is_uneven), 1)


def _at_random(space: Space) -> Iterator[Splits]:
    rng, axes = random.Random(0), _axes(space)
    for _ in range(16 * BUDGET):
        splits: Splits = {}
        for array, shape in enumerate(space.shapes):
            for axis in rng.sample(axes, len(axes)):
                if (dim := rng.randrange(len(shape) + 1)) < len(shape):
                    splits[array, dim] = (*splits.get((array, dim), ()), axis)
        yield splits


def _axes(space: Space) -> list[str]:
    """The axes that can split something, largest first, since more blocks show more faults."""
    return [name for name, size in sorted(space.mesh, key=lambda axis: -axis[1]) if size > 1]


def _dimensions(space: Space) -> list[Dimension]:
    return [(a, d) for a, shape in enumerate(space.shapes) for d, n in enumerate(shape) if n > 1]


def _groups(space: Space) -> list[tuple[Dimension, ...]]:
    """Dimensions of the operands that may be one factor: those of one size, or in one place."""
    dims = [dim for dim in _dimensions(space) if dim[0] < space.n_operands]

    def size(dim: Dimension) -> int:
        return space.shapes[dim[0]][dim[1]]

    def completed(*seed: Dimension) -> tuple[Dimension, ...]:
        alike = sorted(
            (dim for dim in dims if size(dim) == size(seed[0])), key=lambda d: d[1] == seed[-1][1]
        )
        return tuple(sorted({dim[0]: dim for dim in (*alike, *seed)}.values()))

    pairs = ((a, b) for a, b in combinations(dims, 2) if a[0] != b[0] and size(a) == size(b))
    by_size = [completed(*pair) for pair in islice(pairs, BUDGET)]
    by_place = [tuple(d for d in dims if d[1] == place) for place in sorted({d for _, d in dims})]
    return list(dict.fromkeys([*by_size, *map(completed, dims), *by_place]))


def _valid(space: Space, candidates: Iterable[Splits]) -> Iterator[Case]:
    for splits in candidates:
        specs = tuple(
            tuple(splits.get((array, dim), ()) for dim in range(len(shape)))
            for array, shape in enumerate(space.shapes)
        )
        case = Case(space, specs)
        uses_axes_once = all(len(used := sum(spec, ())) == len(set(used)) for spec in specs)
        even_from = space.n_operands if space.allows_uneven else 0
        is_even_enough = not any(any(case.padding(a)) for a in range(even_from, len(specs)))
        if uses_axes_once and is_even_enough and all(space.shapes[a][d] for a, d in case.splits):
            yield case


def _distinct(cases: Iterable[Case]) -> Iterator[Case]:
    seen = set()
    for case in cases:
        if case not in seen:
            seen.add(case)
            yield case
