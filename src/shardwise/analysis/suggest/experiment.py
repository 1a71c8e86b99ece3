"""Tries to refute a factor: cuts the operands, runs the kernel on the blocks, and joins them."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwise.analysis.check.comparison import Arrays, Dtypes, Expected, differs
from shardwise.analysis.check.dtypes import as_double, eps, is_narrow, magnitudes
from shardwise.analysis.check.native import finite_for_native_code
from shardwise.analysis.check.probes import Probe, probes
from shardwise.analysis.suggest.factor import Bounds, Factor, Shapes, by_index, scaled
from shardwise.analysis.suggest.kernel import Kernel
from shardwise.analysis.suggest.samples import RANDOM_SAMPLES, settings, variations
from shardwise.partitioning.tracing.op import attempt

# A longer sample is _LONG if that takes _FEW elements, and else _LONG_ENOUGH, short of _MANY.
_LONG, _FEW, _LONG_ENOUGH, _MANY = 2**15, 2**21, 2**11, 2**24


class Longer:
    """A sample with one factor many times as long. An `Expected` of that size would take seconds.

    Args:
        growth: How many times as large each summed result is as in `short`.
    """

    def __init__(self, short: Expected, operands: Arrays, growth: Mapping[int, int]):
        self.operands = [x.astype(y.dtype) for x, y in zip(operands, short.operands, strict=True)]
        self.results, self._short, self._growth = short.results_for(self.operands), short, growth

    def wrong(self, index: int, found: np.ndarray, rounded: Dtypes = ()) -> np.ndarray:
        right, short = self.results[index], self._short.results[index]
        wrong = differs(found, right)
        if eps(right.dtype) and wrong.any():
            tolerances, sizes = self._short.tolerance(index, rounded), magnitudes(short)
            relative = (tolerances / sizes)[sizes > 0].min(initial=0.5)
            absolute = np.median(tolerances) * self._growth.get(index, 1)
            error = abs(as_double(found) - as_double(right))
            wrong &= ~(error <= relative * magnitudes(right) + absolute)
        return wrong


Trial = Expected | Probe | Longer  # operands, and the results of running them whole
Cut = tuple[Factor, Bounds]


class Experiment:
    """A kernel, and samples of one shape, with the random ones first. The first is `base`."""

    def __init__(self, kernel: Kernel, samples: Sequence[Arrays], rng: np.random.Generator):
        self.kernel, self.samples, self._rng = kernel, samples, rng
        self.base = kernel.expected(samples[0])
        self.shapes = _shapes(self.base)

    @functools.cached_property
    def bases(self) -> list[Expected]:
        """`base`, and a copy in float32 if it is narrower, since rounding can hide a fault."""
        if not any(is_narrow(x.dtype) for x in self.base.operands):
            return [self.base]
        wide = [x.astype(np.float32) if is_narrow(x.dtype) else x for x in self.base.operands]
        return [self.base, *self._accepted([wide])]

    @functools.cached_property
    def trials(self) -> list[Expected | Probe]:
        kernel, rng = self.kernel, self._rng
        switched = self._accepted(settings(self.bases[-1].operands, self.samples[-1], kernel))
        trials: list[Expected | Probe] = [*self.bases, *self._accepted(self.samples[1:]), *switched]
        for base in self.bases + switched:
            made_safe = finite_for_native_code(base, kernel.program)
            trials += self._accepted(map(made_safe, variations(base.operands, kernel, rng)))
            trials += probes(base, kernel.function.operand_names, kernel.program, infinity=True)
        return trials

    def resized(self, factor: Factor, size: int) -> "Experiment | None":
        samples = [factor.resized(sample, size, self._rng) for sample in self.samples]
        resized = attempt(Experiment, self.kernel, samples, self._rng)
        return None if isinstance(resized, Exception) else resized

    def with_repeats(self, factor: Factor, size: int) -> list[Expected]:
        """Slices may interact only when they are alike, as boxes do that suppress each other.

        In each trial one operand repeats a few of its slices, and the others still differ.
        """
        positions = self._rng.integers(max(1, min(3, size // 2)), size=size)
        repeated = [factor.take(by_index(sample), positions, size) for sample in self.samples]
        return self._accepted(
            [*sample[:index], repeats[index], *sample[index + 1 :]]
            for sample, repeats in zip(self.samples, repeated, strict=True)
            for index in range(len(sample))
            if index in factor.axes
        )

    def takes(self, factor: Factor, size: int) -> bool:
        """Whether tracing accepts the factor at that size, and gives the results their shapes."""
        shapes = scaled(self.shapes, factor.axes.items(), size, factor.size)
        return self.kernel.traced(shapes) == shapes

    def most_times(self, factor: Factor) -> int:
        """How many times as long to make the factor, to pass a large tile or a position cutoff."""
        elements = sum(math.prod(self.shapes[i]) for i in (*factor.axes, *factor.reductions))
        wanted = max(min(_LONG // factor.size, _FEW // elements), _LONG_ENOUGH // factor.size)
        most = max(4, min(wanted, _MANY // elements))
        limit = max(_MANY, 4 * self.kernel.largest_value(self.shapes))
        for times in (2**n for n in range(most.bit_length() - 1, 0, -1)):
            if self.kernel.largest_value(scaled(self.shapes, factor.axes.items(), times)) <= limit:
                return times
        return 1

    def longer(self, factor: Factor, times: int) -> list[Longer]:
        """The random samples, end to end. It is empty if the kernel refuses them."""

        def end_to_end(order: Iterable[int]) -> Arrays:
            columns = enumerate(zip(*(self.samples[n] for n in order), strict=True))
            return [
                factor.join(i, xs) if i in factor.axes else self.samples[0][i] for i, xs in columns
            ]

        orders = [[n % RANDOM_SAMPLES for n in range(times)]]
        growth = {index: times for index, names in factor.reductions.items() if "sum" in names}
        if len(growth) < len(factor.reductions):  # samples in turn hide a maximum over a window
            halves = [2 * n // times for n in range(times)]
            orders += [halves, halves[::-1]]
        bases = self.bases if self.takes(factor, times * factor.size) else []
        runs = (attempt(Longer, base, x, growth) for x in map(end_to_end, orders) for base in bases)
        return [run for run in runs if isinstance(run, Longer)]

    def refined(self, factor: Factor, bounds: Bounds, trials: Iterable[Trial]) -> Factor | None:
        """The factor with the reductions that every trial bears out, or None if it is refuted."""
        if not all(self.takes(factor, size) for size in set(_block_sizes(bounds))):
            return None
        joins = {index: factor.reductions.get(index, [""]) for index in self.shapes if index < 0}
        for trial in trials:
            runs = attempt(self._run_blocks, factor, trial.operands, bounds)
            if isinstance(runs, Exception):
                return None
            for index, blocks in by_index(results=list(zip(*runs, strict=True))).items():
                joins[index] = [
                    j for j in joins[index] if self._fits(trial, factor, index, blocks, j)
                ]
                if not joins[index]:
                    return None
        return replace(factor, reductions={index: joins[index] for index in factor.reductions})

    def _run_blocks(self, factor: Factor, operands: Arrays, bounds: Bounds) -> list[Arrays]:
        """Runs each distinct block once, since a longer sample has thousands that repeat."""
        blocks = list(factor.blocks(operands, bounds))
        keys = [tuple(block[i].tobytes() for i in factor.axes if i >= 0) for block in blocks]
        runs = {
            key: self.kernel(block) for key, block in dict(zip(keys, blocks, strict=True)).items()
        }
        return [runs[key] for key in keys]

    def survives_shuffling(self, factor: Factor, size: int) -> bool:
        """A cut parts one pair of neighbours. A new order of the tiles parts them all."""
        for trial in self.trials:
            order = self._rng.permutation(np.arange(size).reshape(-1, factor.tile)).ravel()
            results = attempt(self.kernel, factor.take(by_index(trial.operands), order, size))
            if isinstance(results, list):
                restored = factor.take(by_index(results=results), order.argsort(), size)
                if not self.agrees(trial, restored):
                    return False
        return True

    def hold_together(self, factors: Sequence[Factor]) -> bool:
        """Splits all at once: the example into equal blocks, and small samples into single tiles.

        Small samples also show what a result such as `(x.sum(1) > 0).any()` hides in large ones.
        """
        equal: list[Cut] = []
        single: list[Cut] = []
        samples = [trial.operands for trial in self.trials if isinstance(trial, Expected)]
        for f in factors:
            if f.majors:
                has_minor = any(f in other.majors for other in factors)
                single.append((f, range(f.size + 1) if has_minor else [0, f.tile, f.size]))
                continue
            count = next((n for n in (2, 3, 5) if f.size // f.tile % n == 0), 1)
            equal.append((f, range(0, f.size + 1, f.size // count)))
            size = 2 * f.tile if self.takes(f, 2 * f.tile) else f.size
            single.append((f, range(0, size + 1, f.tile)))
            samples = [f.resized(sample, size, self._rng) for sample in samples]

        small = self._accepted(samples)
        for trial, cuts in [(self.base, equal), *((trial, single) for trial in small)]:
            results = attempt(self._in_blocks, trial.operands, _shapes(trial), cuts)
            if isinstance(results, Exception) or not self.agrees(trial, results):
                return False
        return bool(small)

    def _in_blocks(self, operands: Arrays, shapes: Shapes, cuts: Sequence[Cut]) -> Arrays:
        if not cuts:
            if self.kernel.traced(shapes) != shapes:
                raise ValueError("The kernel does not take blocks of these shapes.")
            return self.kernel(operands)
        (factor, bounds), *others = cuts
        runs = [
            self._in_blocks(block, scaled(shapes, factor.axes.items(), size, bounds[-1]), others)
            for block, size in zip(
                factor.blocks(operands, bounds), _block_sizes(bounds), strict=True
            )
        ]
        results = by_index(results=list(zip(*runs, strict=True)))
        return [factor.join(index, blocks) for index, blocks in results.items()]

    def _accepted(self, samples: Iterable[Arrays]) -> list[Expected]:
        """Outside its domain a kernel may raise, or return whatever lay in memory."""

        def repeatable(operands: Arrays) -> Expected | None:
            expected = self.kernel.expected(operands)
            again = self.kernel([x.copy() for x in operands])
            return expected if self.agrees(expected, again) else None

        runs = (attempt(repeatable, sample) for sample in samples)
        return [run for run in runs if isinstance(run, Expected)]

    def agrees(self, trial: Trial, results: Arrays) -> bool:
        rounded = self.kernel.half_floats
        return not any(trial.wrong(i, y, {y.dtype, *rounded}).any() for i, y in enumerate(results))

    def _fits(self, trial: Trial, factor: Factor, index: int, blocks: Arrays, join: str) -> bool:
        """Only a result that passes through may round more, since it also has an exact test."""
        rounded = {blocks[0].dtype} if join in ("sum", "logsumexp") else set()
        rounded = rounded if join else self.kernel.half_floats
        return not trial.wrong(index, factor.join(index, blocks, join), rounded).any()


def _shapes(trial: Trial) -> Shapes:
    return {index: x.shape for index, x in by_index(trial.operands, trial.results).items()}


def _block_sizes(bounds: Bounds) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(bounds)]
