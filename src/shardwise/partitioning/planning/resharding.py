"""Takes an array from one sharding to another, with collectives whose cost is known beforehand.

Left to XLA, a reshard may gather the whole array, and nothing tells which op asked for it. So an
op reshards inside its manual region. `steps` chooses the collectives, and
`tracing/collectives.py` runs them.

A mesh axis is treated as the digits of a number, one for each prime factor of its size. That lets
half of an axis of 4 trade places with an axis of 2.
"""

import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from shardwise.shardings.specs import Axes, AxisSizes, Spec, block_count, prime_factors


class Digit(NamedTuple):
    axis: str
    stride: int
    size: int


Digits = tuple[Digit, ...]
DigitSpec = tuple[Digits, ...]
Kind = Literal["slice", "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "permute"]


class ReshardStep(NamedTuple):
    kind: Kind
    digits: Digits
    leaves: int | None  # the dimension that the digits stop splitting
    joins: int | None  # the dimension that they start splitting
    before: DigitSpec
    after: DigitSpec
    elements_sent: float  # by one device, in the ring model


def steps(
    shape: tuple[int, ...], source: Spec, target: Spec, axis_sizes: AxisSizes, summed: Axes = ()
) -> tuple[ReshardStep, ...]:
    """The steps from `source` to `target`, adding up the blocks along `summed` on the way.

    Both specs must divide `shape` evenly.
    """
    return _cheapest_steps(shape, source, target, tuple(axis_sizes.items()), summed)


def fewest_sent(
    shape: tuple[int, ...], source: Spec, target: Spec, axis_sizes: AxisSizes, summed: Axes = ()
) -> int:
    """A lower bound for `steps`: the most elements that any one device must receive."""

    def block(axes: Iterable[str]) -> int:
        return math.prod(shape) // block_count(axes, axis_sizes)

    before, after = sum(source, ()), sum(target, ())
    if summed:
        group = block_count(summed, axis_sizes)
        return max(block(after), block({*before, *after} - {*summed}) * (group - 1) // group)
    finest: Axes = ()
    for old, new in zip(source, target, strict=True):
        if old[: len(new)] != new[: len(old)]:
            return block(after)
        finest += old + new[len(old) :]
    return block(after) - block(finest)


@lru_cache(maxsize=4096)
def _cheapest_steps(
    shape: tuple[int, ...],
    source: Spec,
    target: Spec,
    axis_sizes: tuple[tuple[str, int], ...],
    summed: Axes,
) -> tuple[ReshardStep, ...]:
    digits = {axis: digits_of(axis, size) for axis, size in axis_sizes}

    def in_digits(spec: Spec) -> DigitSpec:
        return tuple(tuple(d for axis in axes for d in digits[axis]) for axes in spec)

    path = _Path(shape, in_digits(source), in_digits(target))
    path.sum_over([digits[axis] for axis in summed if digits[axis]])
    # A permute may finish the path, or take the place of its all-to-alls, on smaller blocks.
    candidates = [path, path.copy()]
    path.advance()
    if not path.only_gathers_remain():
        candidates.append(path.copy())
        path.gather_misplaced_axes()
    for permuting in candidates[1:]:
        permuting.permute_into_place([d for ds in digits.values() for d in ds])
    for candidate in candidates:
        candidate.gather_the_rest()
    return min(
        (tuple(candidate.steps) for candidate in candidates),
        key=lambda steps: (sum(step.elements_sent for step in steps), len(steps)),
    )


@cache
def digits_of(axis: str, size: int) -> Digits:
    primes = prime_factors(size)
    return tuple(Digit(axis, math.prod(primes[i + 1 :]), p) for i, p in enumerate(primes))


def device_count(digits: Iterable[Digit]) -> int:
    return math.prod([digit.size for digit in digits])


class _Path:
    """The steps taken so far toward `target`, and the spec that they lead to."""

    def __init__(
        self,
        shape: tuple[int, ...],
        spec: DigitSpec,
        target: DigitSpec,
        steps: Iterable[ReshardStep] = (),
    ) -> None:
        self.shape, self.spec, self.target, self.steps = shape, spec, target, list(steps)

    def copy(self) -> "_Path":
        return _Path(self.shape, self.spec, self.target, self.steps)

    def sum_over(self, unsummed: list[Digits]) -> None:
        """Sums over whole axes, scattering the sum along those that the target uses."""
        while unsummed:
            self._slice(reserved={digit for axis in unsummed for digit in axis})
            run, dim = self._next_scatter(unsummed)
            if dim is None:
                self._take("all-reduce", run)
            else:
                self._take("reduce-scatter", run, joins=dim)
            unsummed = [axis for axis in unsummed if axis[0] not in run]

    def advance(self) -> None:
        """Takes every slice and all-to-all that puts digits in their place in `target`."""
        while self._slice(reserved=set()) or self._exchange():
            pass

    def only_gathers_remain(self) -> bool:
        return all(now[: len(end)] == end for now, end in self._pairs())

    def gather_misplaced_axes(self) -> None:
        """Gathers one misplaced axis at a time, until the others can reach their places."""
        wanted = {digit for digits in self.target for digit in digits}
        while not self.only_gathers_remain():
            blocked = [d for d, (now, end) in enumerate(self._pairs()) if end[: len(now)] != now]
            dim = min(blocked, key=lambda d: self.spec[d][-1] in wanted)
            minor_axis = self.spec[dim][-1].axis
            run = tuple(digit for digit in self.spec[dim] if digit.axis == minor_axis)
            self._take("all-gather", run, leaves=dim)
            self.advance()

    def permute_into_place(self, all_digits: list[Digit]) -> None:
        """Gets blocks of the right shape with any digits, then sends each to its device."""
        for dim in range(len(self.shape)):
            used = {digit for digits in self.spec for digit in digits}
            free = sorted(
                (digit for digit in all_digits if digit not in used),
                key=lambda digit: digit not in self.target[dim],
            )
            if run := _digits_making(self._deficit(dim), free):
                self._take("slice", run, joins=dim)
        for dim in range(len(self.shape)):
            for donor, digits in enumerate(self.spec):
                spare = math.gcd(self._deficit(dim), self._surplus(donor))
                if run := _digits_making(spare, digits[::-1])[::-1]:
                    # Only the minor digits of a dimension can leave it.
                    reordered = (*(digit for digit in digits if digit not in run), *run)
                    self._permute((*self.spec[:donor], reordered, *self.spec[donor + 1 :]))
                    self._take("all-to-all", run, leaves=donor, joins=dim)

        unwanted = [d for d in all_digits if not any(d in digits for digits in self.target)]
        goal = []
        for dim, (now, end) in enumerate(self._pairs()):
            extra = _digits_making(self._surplus(dim), sorted(unwanted, key=lambda d: d not in now))
            unwanted = [digit for digit in unwanted if digit not in extra]
            goal.append(end + extra)
        self._permute(tuple(goal))

    def gather_the_rest(self) -> None:
        for dim, (now, end) in enumerate(self._pairs()):
            if now != end:
                self._take("all-gather", now[len(end) :], leaves=dim)

    def _pairs(self) -> Iterable[tuple[Digits, Digits]]:
        return zip(self.spec, self.target, strict=True)

    def _next_digits(self, dim: int) -> Digits:
        now, end = self.spec[dim], self.target[dim]
        return end[len(now) :] if end[: len(now)] == now else ()

    def _deficit(self, dim: int) -> int:
        wanted = device_count(self.target[dim])
        return wanted // math.gcd(wanted, device_count(self.spec[dim]))

    def _surplus(self, dim: int) -> int:
        have = device_count(self.spec[dim])
        return have // math.gcd(have, device_count(self.target[dim]))

    def _fits(self, dim: int, run: Digits) -> bool:
        return self.shape[dim] % device_count(self.spec[dim] + run) == 0

    def _slice(self, reserved: set[Digit]) -> bool:
        taken = reserved.union(*self.spec)
        progress = False
        for dim in range(len(self.shape)):
            wanted = self._next_digits(dim)
            if run := wanted[: next((i for i, d in enumerate(wanted) if d in taken), None)]:
                self._take("slice", run, joins=dim)
                progress = True
        return progress

    def _permute(self, spec: DigitSpec) -> None:
        if spec != self.spec:
            self._take("permute", (), after=spec)

    def _exchange(self) -> bool:
        for dim in range(len(self.shape)):
            if wanted := self._next_digits(dim):
                donor = next(d for d, digits in enumerate(self.spec) if wanted[0] in digits)
                run = self.spec[donor][self.spec[donor].index(wanted[0]) :]
                if run[: len(wanted)] == wanted[: len(run)] and self._fits(dim, run):
                    self._take("all-to-all", run, leaves=donor, joins=dim)
                    return True
        return False

    def _next_scatter(self, unsummed: list[Digits]) -> tuple[Digits, int | None]:
        digits = tuple(digit for axis in unsummed for digit in axis)
        for dim in range(len(self.shape)):
            wanted = self._next_digits(dim)
            if run := wanted[: next((i for i, d in enumerate(wanted) if d not in digits), None)]:
                return run, dim
        for dim, end in enumerate(self.target):
            run = tuple(digit for digit in end if digit in digits)
            if run and self._fits(dim, run):
                return run, dim
        return digits, None

    def _take(
        self,
        kind: Kind,
        run: Digits,
        leaves: int | None = None,
        joins: int | None = None,
        after: DigitSpec | None = None,
    ) -> None:
        moved = list(self.spec)
        if leaves is not None:
            moved[leaves] = moved[leaves][: -len(run)]
        if joins is not None:
            moved[joins] += run
        after = after or tuple(moved)
        group = device_count(run)
        share = {
            "slice": 0,
            "all-gather": group - 1,
            "all-reduce": 2 * (group - 1) / group,
            "reduce-scatter": (group - 1) / group,
            "all-to-all": (group - 1) / group,
            "permute": 1,
        }[kind]
        block = math.prod(self.shape) // math.prod(map(device_count, self.spec))
        self.steps.append(ReshardStep(kind, run, leaves, joins, self.spec, after, block * share))
        self.spec = after


def _digits_making(count: int, pool: Iterable[Digit]) -> Digits:
    """The first digits of the pool whose sizes multiply to as much of `count` as they can."""
    chosen = []
    for digit in pool:
        if count % digit.size == 0:
            chosen.append(digit)
            count //= digit.size
    return tuple(chosen)
