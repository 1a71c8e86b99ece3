"""Takes an array from one sharding to another, with collectives whose cost is known beforehand.

Left to XLA, a reshard may gather the whole array, and nothing tells which op asked for it. So an
op reshards inside its manual region. `steps` chooses the collectives and `apply` runs them.

A mesh axis is treated as the digits of a number, one for each prime factor of its size. That lets
half of an axis of 4 trade places with an axis of 2.
"""

import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwise.shardings.specs import Axes, AxisSizes, Spec, block_count, prime_factors


class Digit(NamedTuple):
    axis: str
    stride: int
    size: int


Digits = tuple[Digit, ...]
Layout = tuple[Digits, ...]  # a spec, in digits
Kind = Literal["slice", "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "permute"]


class Step(NamedTuple):
    kind: Kind
    digits: Digits
    leaves: int | None  # the dimension that the digits stop splitting
    joins: int | None  # the dimension that they start splitting
    before: Layout
    after: Layout
    elements_sent: float  # by one device, in the ring model


def steps(
    shape: tuple[int, ...], source: Spec, target: Spec, axis_sizes: AxisSizes, summed: Axes = ()
) -> tuple[Step, ...]:
    """The steps from `source` to `target`, adding up the blocks along `summed` on the way.

    Both specs must divide `shape` evenly.
    """
    return _cheapest_steps(shape, source, target, tuple(axis_sizes.items()), summed)


def fewest_sent(
    shape: tuple[int, ...], source: Spec, target: Spec, axis_sizes: AxisSizes, summed: Axes = ()
) -> int:
    """A lower bound on the elements that `steps` sends: what the unluckiest device lacks."""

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


def apply(block: jax.Array, steps: Iterable[Step], axis_sizes: AxisSizes) -> jax.Array:
    """Runs the steps on one device's block, in a region that is manual over `axis_sizes`."""
    for step in steps:
        block = _run(block, step, axis_sizes)
    return block


@lru_cache(maxsize=4096)
def _cheapest_steps(
    shape: tuple[int, ...],
    source: Spec,
    target: Spec,
    axis_sizes: tuple[tuple[str, int], ...],
    summed: Axes,
) -> tuple[Step, ...]:
    digits = {axis: _digits(axis, size) for axis, size in axis_sizes}

    def layout(spec: Spec) -> Layout:
        return tuple(tuple(d for axis in axes for d in digits[axis]) for axes in spec)

    journey = _Journey(shape, layout(source), layout(target))
    journey.add_up([digits[axis] for axis in summed if digits[axis]])
    journey.advance()
    candidates = [journey]
    if not journey.only_gathers_remain():
        permuting = _Journey(shape, journey.layout, journey.target, journey.steps)
        permuting.permute_into_place([d for ds in digits.values() for d in ds])
        candidates.append(permuting)
        journey.gather_what_blocks()
    for candidate in candidates:
        candidate.gather_the_rest()
    return min(
        (tuple(candidate.steps) for candidate in candidates),
        key=lambda steps: (sum(step.elements_sent for step in steps), len(steps)),
    )


@cache
def _digits(axis: str, size: int) -> Digits:
    primes = prime_factors(size)
    return tuple(Digit(axis, math.prod(primes[i + 1 :]), p) for i, p in enumerate(primes))


def _count(digits: Iterable[Digit]) -> int:
    return math.prod([digit.size for digit in digits])


class _Journey:
    """A layout on its way to the target, and the steps taken so far."""

    def __init__(
        self, shape: tuple[int, ...], layout: Layout, target: Layout, steps: Iterable[Step] = ()
    ) -> None:
        self.shape, self.layout, self.target, self.steps = shape, layout, target, list(steps)

    def add_up(self, owed: list[Digits]) -> None:
        """Sums over whole axes, scattering the sum along those that the target uses."""
        while owed:
            self._slice(reserved={digit for axis in owed for digit in axis})
            run, dim = self._next_scatter(owed)
            if dim is None:
                self._take("all-reduce", run)
            else:
                self._take("reduce-scatter", run, joins=dim)
            owed = [axis for axis in owed if axis[0] not in run]

    def advance(self) -> None:
        """Takes every slice and all-to-all that puts digits exactly where they are wanted."""
        while self._slice(reserved=set()) or self._exchange():
            pass

    def only_gathers_remain(self) -> bool:
        return all(now[: len(end)] == end for now, end in self._pairs())

    def gather_what_blocks(self) -> None:
        """Gathers one misplaced axis at a time, until the others can go where they are wanted."""
        wanted = {digit for digits in self.target for digit in digits}
        while not self.only_gathers_remain():
            blocked = [d for d, (now, end) in enumerate(self._pairs()) if end[: len(now)] != now]
            dim = min(blocked, key=lambda d: self.layout[d][-1] in wanted)
            minor_axis = self.layout[dim][-1].axis
            run = tuple(digit for digit in self.layout[dim] if digit.axis == minor_axis)
            self._take("all-gather", run, leaves=dim)
            self.advance()

    def permute_into_place(self, all_digits: list[Digit]) -> None:
        """Gets blocks of the right shape with any digits, then sends each to its device."""
        for dim in range(len(self.shape)):
            used = {digit for digits in self.layout for digit in digits}
            free = sorted(
                (digit for digit in all_digits if digit not in used),
                key=lambda digit: digit not in self.target[dim],
            )
            if run := _digits_making(self._deficit(dim), free):
                self._take("slice", run, joins=dim)
            for donor, digits in enumerate(self.layout):
                spare = math.gcd(self._deficit(dim), self._surplus(donor))
                if run := _digits_making(spare, digits[::-1])[::-1]:
                    # Only the minor digits of a dimension can leave it.
                    reordered = (*(digit for digit in digits if digit not in run), *run)
                    self._permute((*self.layout[:donor], reordered, *self.layout[donor + 1 :]))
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
        return zip(self.layout, self.target, strict=True)

    def _wanted_next(self, dim: int) -> Digits:
        now, end = self.layout[dim], self.target[dim]
        return end[len(now) :] if end[: len(now)] == now else ()

    def _deficit(self, dim: int) -> int:
        wanted = _count(self.target[dim])
        return wanted // math.gcd(wanted, _count(self.layout[dim]))

    def _surplus(self, dim: int) -> int:
        have = _count(self.layout[dim])
        return have // math.gcd(have, _count(self.target[dim]))

    def _fits(self, dim: int, run: Digits) -> bool:
        return self.shape[dim] % _count(self.layout[dim] + run) == 0

    def _slice(self, reserved: set[Digit]) -> bool:
        taken = reserved.union(*self.layout)
        progress = False
        for dim in range(len(self.shape)):
            wanted = self._wanted_next(dim)
            if run := wanted[: next((i for i, d in enumerate(wanted) if d in taken), None)]:
                self._take("slice", run, joins=dim)
                progress = True
        return progress

    def _permute(self, layout: Layout) -> None:
        if layout != self.layout:
            self._take("permute", (), after=layout)

    def _exchange(self) -> bool:
        for dim in range(len(self.shape)):
            if wanted := self._wanted_next(dim):
                donor = next(d for d, digits in enumerate(self.layout) if wanted[0] in digits)
                run = self.layout[donor][self.layout[donor].index(wanted[0]) :]
                if run[: len(wanted)] == wanted[: len(run)] and self._fits(dim, run):
                    self._take("all-to-all", run, leaves=donor, joins=dim)
                    return True
        return False

    def _next_scatter(self, owed: list[Digits]) -> tuple[Digits, int | None]:
        digits = tuple(digit for axis in owed for digit in axis)
        for dim in range(len(self.shape)):
            wanted = self._wanted_next(dim)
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
        after: Layout | None = None,
    ) -> None:
        moved = list(self.layout)
        if leaves is not None:
            moved[leaves] = moved[leaves][: -len(run)]
        if joins is not None:
            moved[joins] += run
        after = after or tuple(moved)
        group = _count(run)
        share = {
            "slice": 0,
            "all-gather": group - 1,
            "all-reduce": 2 * (group - 1) / group,
            "reduce-scatter": (group - 1) / group,
            "all-to-all": (group - 1) / group,
            "permute": 1,
        }[kind]
        block = math.prod(self.shape) // math.prod(map(_count, self.layout))
        self.steps.append(Step(kind, run, leaves, joins, self.layout, after, block * share))
        self.layout = after


def _digits_making(count: int, pool: Iterable[Digit]) -> Digits:
    """The first digits of the pool whose sizes multiply to as much of `count` as they can."""
    chosen = []
    for digit in pool:
        if count % digit.size == 0:
            chosen.append(digit)
            count //= digit.size
    return tuple(chosen)


def _devices_in_order(digits: Digits, axis_sizes: AxisSizes) -> np.ndarray:
    """A row for each group of devices that differ only in `digits`, counting through them."""
    every = [digit for axis, size in axis_sizes.items() for digit in _digits(axis, size)]
    order = [digit for digit in every if digit not in digits] + list(digits)
    devices = np.arange(_count(every)).reshape([digit.size for digit in every])
    return devices.transpose([every.index(digit) for digit in order]).reshape(-1, _count(digits))


def _run(block: jax.Array, step: Step, axis_sizes: AxisSizes) -> jax.Array:
    if block.dtype == bool and step.kind in ("all-reduce", "reduce-scatter"):
        return _run(block.astype(jnp.int32), step, axis_sizes) > 0
    names = tuple(axis_sizes)
    if step.kind == "all-reduce":
        return lax.psum(block, tuple(dict.fromkeys(digit.axis for digit in step.digits)))
    if step.kind == "permute":
        senders, receivers = (
            _devices_in_order(sum(layout, ()), axis_sizes).ravel().tolist()
            for layout in (step.before, step.after)
        )
        return lax.ppermute(block, names, list(zip(senders, receivers, strict=True)))

    groups = _devices_in_order(step.digits, axis_sizes).tolist()
    if step.leaves is not None and step.joins is not None:
        return lax.all_to_all(
            block, names, step.joins, step.leaves, axis_index_groups=groups, tiled=True
        )
    if step.leaves is not None:
        return lax.all_gather(block, names, axis=step.leaves, axis_index_groups=groups, tiled=True)
    assert step.joins is not None
    if step.kind == "reduce-scatter":
        return lax.psum_scatter(
            block, names, scatter_dimension=step.joins, axis_index_groups=groups, tiled=True
        )
    index: jax.Array | int = 0
    for digit in step.digits:
        index = index * digit.size + lax.axis_index(digit.axis) // digit.stride % digit.size
    size = block.shape[step.joins] // _count(step.digits)
    return lax.dynamic_slice_in_dim(block, index * size, size, step.joins)
