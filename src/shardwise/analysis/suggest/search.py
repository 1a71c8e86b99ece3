"""Finds the factors: takes each proposal, and keeps those that no experiment refutes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwise.analysis.check.comparison import differs
from shardwise.analysis.suggest.experiment import Experiment, Trial
from shardwise.analysis.suggest.factor import Dimension, Factor, dimensions, reductions_for, scaled
from shardwise.analysis.suggest.proposals import Proposals

_MOST_ATTEMPTS = 4  # for one dimension
_MOST_TILES = 32  # that are run one by one


class Search:
    """The search for the factors that come after `majors` in brackets.

    Attributes:
        ties: Sets of dimensions that seem to go together, even if they cannot be split.
        large_tiles: Factors that would split, if the example were as long as their tile.
    """

    def __init__(self, experiment: Experiment, jitter: Sequence[float], *majors: Factor):
        self._experiment, self._jitter, self._majors = experiment, jitter, majors
        self._sizes = dimensions(experiment.shapes)
        self.ties: list[set[Dimension]] = []
        self.large_tiles: list[Factor] = []
        self._confirmed = functools.cache(self._confirm)

    def factors(self, free: Sequence[Dimension]) -> list[Factor]:
        """Those among these dimensions of the operands, each followed by its minor factors."""
        found = []
        for count in sorted({prime for d in free for prime in _primes(self._sizes[d])}):
            proposals = Proposals(self._experiment, count, self._jitter)
            seeds = [d for d in free if self._sizes[d] % count == 0]
            for seed in sorted(seeds, key=lambda seed: -len(proposals.effects(seed))):
                if seed not in free:
                    continue
                groups = self._symmetric_groups(proposals, seed, [d for d in seeds if d in free])
                tried = (
                    self._confirmed(g, count) for g in itertools.islice(groups, _MOST_ATTEMPTS)
                )
                if factor := next(filter(None, tried), None):
                    found.append(factor)
                    free = [d for d in free if d not in factor.axes.items()]
        return [factor for major in found for factor in [major, *self._minors(major, free)]]

    def _symmetric_groups(
        self, proposals: Proposals, seed: Dimension, free: Sequence[Dimension]
    ) -> Iterator[frozenset[Dimension]]:
        """Each has the dimensions of the results that follow it, too."""
        self.ties.append({seed, *proposals.followers(seed)})
        for group in proposals.groups(seed, free):
            members = frozenset([*group, *proposals.followers(*group)])
            is_in_brackets = all(major.axes.items() & members for major in self._majors)
            if is_in_brackets and proposals.is_symmetric(*group):
                self.ties.append({d for d in group if not proposals.is_symmetric(d)})
                yield members

    def _minors(self, major: Factor, free: Sequence[Dimension]) -> list[Factor]:
        """The g of (h g). It is a factor of the kernel that gets a single h."""
        if major.tile > 1 or all(self._sizes[d] == major.size for d in major.axes.items()):
            return []
        if not (single := self._experiment.resized(major, 1)):
            return []
        search = Search(single, self._jitter, *self._majors, major)
        return search.factors([*(d for d in major.axes.items() if d[0] >= 0), *free])

    def _traced(self, group: frozenset[Dimension], count: int) -> Factor | None:
        """The factor, with the results' dimensions that grow or shrink as the group does."""
        experiment = self._experiment
        for ratio in (2, 1), (1, count):
            shapes = experiment.kernel.traced(scaled(experiment.shapes, group, *ratio))
            axes = dict(d for d, size in self._sizes.items() if dimensions(shapes).get(d) != size)
            if shapes == scaled(experiment.shapes, {*group, *axes.items()}, *ratio):
                lacking = (index for index in shapes if index < 0 and index not in axes)
                reductions = {i: reductions_for(experiment.base.results[i].dtype) for i in lacking}
                size = math.gcd(*(self._sizes[d] for d in axes.items()))
                return Factor(axes, size, reductions, self._majors)
        return None

    def _confirm(self, group: frozenset[Dimension], count: int) -> Factor | None:
        """Blocks of the example's size are whole tiles, so longer samples need no tile yet.

        Twice as long comes first: it refutes most, and spares a quadratic kernel the longest.
        """
        experiment, factor = self._experiment, self._traced(group, count)
        if not factor:
            return None
        size, twice = factor.size, experiment.longer(factor, 2)
        if not (factor := experiment.refined(factor, [0, size, 2 * size], twice)):
            return None
        length = size * experiment.most_times(factor)
        if not experiment.takes(factor, length):
            return None
        long = experiment.longer(factor, length // size)
        if not (factor := experiment.refined(factor, range(0, length + 1, size), long)):
            return None

        # One tile against the rest, which is then an odd number of tiles, shows a mean too.
        largest = max(size - 1, length // 4 if long and not self._majors else 0)
        for tile in (t for t in range(1, largest + 1) if (size if t <= size else length) % t == 0):
            tiled: Factor | None = replace(factor, tile=tile)
            if tiled and tile < size:
                if not Proposals(experiment, size // tile, self._jitter).is_local(factor):
                    continue
                tiled = experiment.refined(tiled, [0, tile, size], experiment.trials)
            if tiled and long:
                tiled = experiment.refined(tiled, [0, tile, length], long)
            if tiled:
                return self._settled(tiled)
        return None

    def _settled(self, factor: Factor) -> Factor | None:
        """The last tests, once the tile is known."""
        experiment, tile, size = self._experiment, factor.tile, max(factor.size, 2 * factor.tile)
        if tile > factor.size:
            self.large_tiles.append(factor)
            return None
        # An example of one tile has not been cut yet.
        if not (samples := experiment if tile < factor.size else experiment.resized(factor, size)):
            return None
        uncut = [] if samples is experiment else samples.trials
        trials = [*samples.with_repeats(factor, size), *uncut]
        refined = experiment.refined(factor, [*range(0, size, tile)[:_MOST_TILES], size], trials)
        if refined and samples.survives_shuffling(factor, size):
            return refined if _has_one_reduction_each(refined, samples.trials) else None
        return None


def _has_one_reduction_each(factor: Factor, trials: Sequence[Trial]) -> bool:
    """A result that fits several reductions shows nothing, like a flag that is never raised.

    The exception is a scalar such as a step count, which varies but is alike in all blocks.
    """

    def is_shared_scalar(index: int) -> bool:
        first, *others = (trial.results[index] for trial in trials)
        varies = first.ndim == 0 and any(differs(y, first) for y in others)
        return varies and factor.reductions[index] == ["max", "min"]

    unsettled = [index for index, names in factor.reductions.items() if len(names) > 1]
    return len(unsettled) < len(trials[0].results) and all(map(is_shared_scalar, unsettled))


def jointly_true(found: Sequence[Factor], experiment: Experiment) -> list[Factor]:
    """Drops factors until the rest hold together. Reductions go first, having weaker evidence."""
    factors: list[Factor] = []
    for factor in found:
        if set(factor.majors) <= set(factors) and not any(map(factor.conflicts_with, factors)):
            factors.append(factor)
    if not factors or experiment.hold_together(factors):
        return factors
    plain = [f for f in factors if not f.reductions and not f.majors]
    return jointly_true(plain if len(plain) < len(factors) else factors[:-1], experiment)


def _primes(n: int) -> list[int]:
    divisors = [d for d in range(2, n + 1) if n % d == 0]
    return [d for d in divisors if not any(d % smaller == 0 for smaller in divisors if smaller < d)]
