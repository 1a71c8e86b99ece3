"""Writes the factors as a `Rule`, and gives whole dimensions that belong together one name."""

import collections
import functools
import itertools
import math
import string
from collections.abc import Iterator, Sequence

from shardwise.analysis.suggest.experiment import Experiment
from shardwise.analysis.suggest.factor import Dimension, Factor, T, by_index, dimensions, scaled
from shardwise.partitioning.rule.binding import bind
from shardwise.partitioning.rule.notation import unparse
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.tracing.op import attempt

_MOST_TRACES = 64  # for the whole dimensions of one size


class Naming:
    """Names the factors, and the dimensions or the ends of brackets that stay whole.

    Attributes:
        unit_dimensions: Those of size 1 that a result grows with, which might split if longer.
    """

    def __init__(self, experiment: Experiment, factors: list[Factor], ties: list[set[Dimension]]):
        self._experiment, self._factors = experiment, factors
        # A random key's last dimension, that of its data, has no name.
        typed = by_index([x.shape for x in experiment.kernel.function.types])
        self._shapes = {**experiment.shapes, **typed}
        self._whole: dict[Dimension, int] = {}
        for d, size in dimensions(self._shapes).items():
            split = math.prod(f.size for f in factors if d in f.axes.items())
            self._whole |= {} if size == split > 1 else {d: size // split}

        self._peers = {d: frozenset([d]) for d in self._whole}
        self._growing: set[Dimension] = set()
        for size in set(self._whole.values()):
            equal = {d for d in self._whole if self._whole[d] == size}
            for tie in [*self._traced_ties(equal), *(tie & equal for tie in ties)]:
                merged = frozenset().union(*(self._peers[d] for d in tie))
                self._peers |= dict.fromkeys(merged, merged)
        units = (self._peers[d] for d in self._growing if d[0] < 0 and self._whole[d] == 1)
        self.unit_dimensions = sorted({min(d for d in peers if d[0] >= 0) for peers in units})

    def rule(self) -> Rule:
        letters = (f"{c}{n or ''}" for n in itertools.count() for c in string.ascii_lowercase)
        names: dict[object, str] = collections.defaultdict(lambda: next(letters))
        patterns: dict[int, list[tuple[str, ...]]] = {index: [] for index in self._shapes}
        whole: list[str] = []
        minor_sizes: dict[str, int] = {}
        for index, axis in dimensions(self._shapes):
            sizes = {names[f]: f.size for f in self._factors if f.axes.get(index) == axis}
            if peers := self._peers.get((index, axis)):
                # A name cannot stand twice in one array, as it would in a square matrix.
                name = names[peers, sum(i == index and a < axis for i, a in peers)]
                sizes[name] = self._whole[index, axis]
                whole += [name] if index >= 0 else []
            patterns[index].append(tuple(sizes))
            minor_sizes |= dict(list(sizes.items())[1:])

        sides = [i for i in patterns if i >= 0], [i for i in patterns if i < 0]
        spec = " -> ".join(", ".join(unparse(tuple(patterns[i])) for i in side) for side in sides)
        reducing = (f for f in self._factors if f.reductions)
        joins = {names[f]: [f.reductions.get(i, ["sum"])[0] for i in sides[1]] for f in reducing}
        tiles = {names[f]: f.tile for f in self._factors if f.tile > 1}
        make = functools.partial(Rule, spec, reduction_factors=joins, multiple_of=tiles)

        # Fix no more sizes than the shapes leave open, so that the rule fits other shapes too.
        shapes = [{str(i): self._shapes[i] for i in side} for side in sides]
        fixed = _subsets(list(minor_sizes.items()))
        rules = (make(need_replication_factors=whole, sizes=dict(pairs)) for pairs in fixed)
        return next(r for r in rules if not isinstance(attempt(bind, r, *shapes), Exception))

    def _traced_ties(self, equal: set[Dimension]) -> Iterator[set[Dimension]]:
        """The smallest sets of equal dimensions that tracing lets grow together, and the rest."""
        shapes, rest = self._experiment.shapes, set(equal)

        def grown(subset: set[Dimension]) -> set[Dimension]:
            new = dimensions(self._experiment.kernel.traced(scaled(shapes, subset, 2)))
            tie = {(i, axis) for i, axis in equal if new.get((i, axis)) == 2 * shapes[i][axis]}
            rest.difference_update(tie)
            self._growing |= tie
            return tie

        subsets = _subsets(sorted(d for d in equal if d[0] >= 0))
        yield from map(grown, (s for s in itertools.islice(subsets, _MOST_TRACES) if s <= rest))
        yield grown({d for d in rest if d[0] >= 0})
        yield rest


def _subsets(items: Sequence[T]) -> Iterator[set[T]]:
    """The smallest first."""
    return (set(s) for n in range(len(items) + 1) for s in itertools.combinations(items, n))
