"""Guesses which dimensions go together, with every shape left as it is.

So nothing is compiled again, and a native kernel does not get one of two matching dimensions cut.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shardwise.analysis.check.comparison import Arrays
from shardwise.analysis.check.dtypes import as_double, magnitudes
from shardwise.analysis.suggest.experiment import Experiment
from shardwise.analysis.suggest.factor import Dimension, Factor, by_index, dimensions
from shardwise.analysis.suggest.samples import RANDOM_SAMPLES
from shardwise.partitioning.tracing.op import attempt

Group = tuple[Dimension, ...]  # at most one of each operand

_EVERYWHERE = -1  # in place of an axis
_MOST_GROUPS = 256


class Proposals:
    """For cutting dimensions of the operands into `count` equal blocks.

    Args:
        jitter: How far each result may differ from one run to the next.
    """

    def __init__(self, experiment: Experiment, count: int, jitter: Sequence[float]):
        self._experiment, self._count, self._jitter = experiment, count, jitter
        self.effects = functools.cache(self._effects)
        self.is_symmetric = functools.cache(self._is_symmetric)

    def groups(self, seed: Dimension, free: Sequence[Dimension]) -> Iterator[Group]:
        """The groups that have `seed` and whose effects agree, the likeliest first."""
        sizes = dimensions(self._experiment.shapes)

        def options(index: int) -> list[Dimension | None]:
            own = [d for d in free if d[0] == index and self._agree(seed, d)]
            linked = [d for d in own if self.followers(d) & self.followers(seed)]
            equal = [d for d in own if sizes[d] == sizes[seed]]
            compound = [d for d in own if not (sizes[d] % sizes[seed] and sizes[seed] % sizes[d])]
            return list(dict.fromkeys([*linked, *equal, None, *compound]))

        indices = range(len(self._experiment.base.operands))
        choices = itertools.product(*([seed] if i == seed[0] else options(i) for i in indices))
        groups = (tuple(filter(None, c)) for c in itertools.islice(choices, _MOST_GROUPS))
        return (group for group in groups if self._agree(*group))

    def followers(self, *group: Dimension) -> set[Dimension]:
        """The results' dimensions that move block by block with the group's."""
        return {d for member in group for d in self.effects(member) if d[1] != _EVERYWHERE}

    def is_local(self, factor: Factor) -> bool:
        """Whether each result with the factor stays exactly as it is when other blocks change."""
        effects = (e for d in factor.axes.items() if d[0] >= 0 for e in self.effects(d))
        return all(axis != _EVERYWHERE for result, axis in effects if result in factor.axes)

    def _agree(self, *group: Dimension) -> bool:
        effects = {effect for member in group for effect in self.effects(member)}
        return len(effects) == len(dict(effects))

    def _effects(self, dimension: Dimension) -> list[Dimension]:
        """The axis along which each result moves, if it does, when only some blocks change."""
        base, (index, axis) = self._experiment.base, dimension

        def is_first(x: np.ndarray, axis: int) -> np.ndarray:
            return np.indices(x.shape, sparse=True)[axis] < x.shape[axis] // self._count

        def redrawn(where: np.ndarray) -> Iterator[Arrays]:
            for sample in self._experiment.samples[1:RANDOM_SAMPLES]:
                operands = list(base.operands)
                operands[index] = np.where(where, sample[index], operands[index])
                results = attempt(base.results_for, operands)
                yield base.results if isinstance(results, Exception) else results

        first = is_first(base.operands[index], axis)
        runs, effects = [list(redrawn(first)), list(redrawn(~first))], []
        for result, y in by_index(results=base.results).items():
            new = np.array([[run[result] for run in side] for side in runs])
            moved = (magnitudes(as_double(new) - as_double(y)) > self._jitter[result]).any(1)
            axes = (a for a, size in enumerate(y.shape) if size % self._count == 0)
            local = (a for a in axes if not np.where(is_first(y, a), moved[1], moved[0]).any())
            effects += [(result, next(local, _EVERYWHERE))] if moved.any() else []
        return effects

    def _is_symmetric(self, *group: Dimension) -> bool:
        """Every device runs the same kernel, so rotating the blocks only rotates the results."""
        base, axes = self._experiment.base, dict({*group, *self.followers(*group)})

        def rotated(arrays: dict[int, np.ndarray], step: int) -> Arrays:
            return [
                np.roll(x, step * x.shape[axes[i]] // self._count, axes[i]) if i in axes else x
                for i, x in arrays.items()
            ]

        results = attempt(base.results_for, rotated(by_index(base.operands), 1))
        if isinstance(results, Exception):
            return False
        return self._experiment.agrees(base, rotated(by_index(results=results), -1))
