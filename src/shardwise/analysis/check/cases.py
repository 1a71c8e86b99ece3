"""Chooses the shardings to try. Pure data: nothing here touches JAX."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, permutations, product, zip_longest

from shardwise.shardings.specs import Axes, Spec, block_count

BUDGET = 64
_FEW = 6

Shape = tuple[int, ...]
Dimension = tuple[int, int]  # which array, and which of its dimensions
Splits = Mapping[Dimension, Axes]


@dataclass(frozen=True)
class ShapesOnMesh:
    """The arrays and the mesh. The operands come first in `shapes`, and then any results."""

    shapes: tuple[Shape, ...]
    n_operands: int
    mesh: tuple[tuple[str, int], ...]
    allows_uneven: bool

    def size(self, dim: Dimension) -> int:
        return self.shapes[dim[0]][dim[1]]


@dataclass(frozen=True)
class Case:
    """A sharding for every operand. A result that is not split is left for XLA to place."""

    setup: ShapesOnMesh
    specs: tuple[Spec, ...]

    def block_counts(self, array: int) -> list[int]:
        return [block_count(axes, dict(self.setup.mesh)) for axes in self.specs[array]]

    def padding(self, array: int) -> list[int]:
        """How far each dimension falls short of filling its blocks."""
        sizes = self.setup.shapes[array]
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
            sum(array >= self.setup.n_operands for array, _ in splits),
            sum(block_count(axes, dict(self.setup.mesh)) for axes in splits.values()),
        )

    def simpler(self) -> list["Case"]:
        """The cases one step simpler: without an axis, or with a smaller axis in its place."""
        names = [name for name, _ in self.setup.mesh]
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
        cases = _valid(self.setup, ({**splits, **change} for change in changes))
        simpler = (case for case in cases if case.complexity < self.complexity)
        return sorted(simpler, key=lambda case: case.complexity)


def unsplit(setup: ShapesOnMesh) -> Case:
    return Case(setup, tuple(((),) * len(shape) for shape in setup.shapes))


def choose(setups: Sequence[ShapesOnMesh]) -> list[Case]:
    """At most BUDGET cases, simplest first. Setups after the first give only uneven cases."""
    main = setups[0]
    agreeing, alone, *others = _families(main)
    families = [_uneven(setups), alone, agreeing, *others]
    in_turn = (case for row in zip_longest(*families) for case in row if case)
    chosen = islice(_distinct(chain([unsplit(main)], in_turn)), BUDGET)
    return sorted(chosen, key=lambda case: case.complexity)


def a_few(setup: ShapesOnMesh) -> list[Case]:
    """Even cases for a further mesh, along its largest axis where the sizes allow that."""
    agreeing, alone, _, sharing, *_ = _families(setup)
    in_turn = (case for row in zip_longest(agreeing, sharing, alone) for case in row if case)
    return list(islice(_distinct(in_turn), _FEW))


def _families(setup: ShapesOnMesh) -> list[Iterator[Case]]:
    """Lists of even cases, each aimed at one kind of fault. `choose` takes from them in turn."""
    axes, dims, groups = _axes(setup), _dimensions(setup), _groups(setup)
    pairs = list(permutations(axes, 2))
    agreeing: Iterable[Splits] = chain(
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
    families: list[Iterable[Splits]] = [
        agreeing,
        alone,
        disagreeing,
        _sharing_an_axis(setup),
        two_at_once,
        _at_random(setup),
    ]
    return [(case for case in _valid(setup, f) if not case.is_uneven) for f in families]


def _sharing_an_axis(setup: ShapesOnMesh) -> Iterator[Splits]:
    """Two dimensions of different operands, split over one mesh axis.

    Only factors that meet in no array can share an axis, so each dimension has a size that is rarer
    in the other operand. Two dimensions of one size are among `_groups` already.
    """
    shapes = setup.shapes[: setup.n_operands]

    def lacking_in(other: int, array: int) -> list[Dimension]:
        shape = shapes[array]
        return [(array, d) for d, n in enumerate(shape) if shape.count(n) > shapes[other].count(n)]

    for a, b in combinations(range(len(shapes)), 2):
        for first, second in product(lacking_in(b, a), lacking_in(a, b)):
            dims = {dim[0]: dim for dim in (*_group_of(setup, first), *_group_of(setup, second))}
            dims |= {a: first, b: second}
            splits = (dict.fromkeys(dims.values(), (axis,)) for axis in _axes(setup))
            even = (case.splits for case in _valid(setup, splits) if not case.is_uneven)
            yield from islice(even, 1)


def _uneven(setups: Sequence[ShapesOnMesh]) -> Iterator[Case]:
    """Each group of dimensions, and then each dimension, split in a way that does not divide it."""
    groups = _groups(setups[0]) + [(dim,) for dim in _dimensions(setups[0])]
    for group in groups:
        cases = (
            case
            for setup in setups
            for axes in [*zip(_axes(setup)), tuple(reversed(_axes(setup)))]
            for case in _valid(setup, [dict.fromkeys(group, axes)])
        )
        yield from islice((case for case in cases if case.is_uneven), 1)


def _at_random(setup: ShapesOnMesh) -> Iterator[Splits]:
    rng, axes = random.Random(0), _axes(setup)
    for _ in range(16 * BUDGET):
        splits: dict[Dimension, Axes] = {}
        for array, shape in enumerate(setup.shapes):
            for axis in rng.sample(axes, len(axes)):
                if (dim := rng.randrange(len(shape) + 1)) < len(shape):
                    splits[array, dim] = (*splits.get((array, dim), ()), axis)
        yield splits


def _axes(setup: ShapesOnMesh) -> list[str]:
    """The axes that can split something, largest first, since more blocks show more faults."""
    return [name for name, size in sorted(setup.mesh, key=lambda axis: -axis[1]) if size > 1]


def _dimensions(setup: ShapesOnMesh) -> list[Dimension]:
    return [(a, d) for a, shape in enumerate(setup.shapes) for d, n in enumerate(shape) if n > 1]


def _groups(setup: ShapesOnMesh) -> list[tuple[Dimension, ...]]:
    """Dimensions of the operands that may be one factor: those of one size, or in one place."""
    dims = [dim for dim in _dimensions(setup) if dim[0] < setup.n_operands]
    size = setup.size
    pairs = ((a, b) for a, b in combinations(dims, 2) if a[0] != b[0] and size(a) == size(b))
    by_size = [_group_of(setup, *seed) for seed in (*islice(pairs, BUDGET), *zip(dims))]
    by_place = [tuple(d for d in dims if d[1] == place) for place in sorted({d for _, d in dims})]
    return list(dict.fromkeys([*by_size, *by_place]))


def _group_of(setup: ShapesOnMesh, *seed: Dimension) -> tuple[Dimension, ...]:
    """`seed`, and a dimension of its size from each other operand, if possible in its place."""
    dims = (dim for dim in _dimensions(setup) if dim[0] < setup.n_operands)
    alike = [dim for dim in dims if setup.size(dim) == setup.size(seed[0])]
    alike.sort(key=lambda dim: dim[1] == seed[-1][1])
    return tuple(sorted({dim[0]: dim for dim in (*alike, *seed)}.values()))


def _valid(setup: ShapesOnMesh, candidates: Iterable[Splits]) -> Iterator[Case]:
    for splits in candidates:
        specs = tuple(
            tuple(splits.get((array, dim), ()) for dim in range(len(shape)))
            for array, shape in enumerate(setup.shapes)
        )
        case = Case(setup, specs)
        uses_axes_once = all(len(used := sum(spec, ())) == len(set(used)) for spec in specs)
        even_from = setup.n_operands if setup.allows_uneven else 0
        is_even_enough = not any(any(case.padding(a)) for a in range(even_from, len(specs)))
        if uses_axes_once and is_even_enough and all(map(setup.size, case.splits)):
            yield case


def _distinct(cases: Iterable[Case]) -> Iterator[Case]:
    seen = set()
    for case in cases:
        if case not in seen:
            seen.add(case)
            yield case
