"""Finds the cheapest local transforms and collectives that make up a distributed FFT.

A dimension is transformed while it is whole, so its mesh axes must move elsewhere at some point.
This is a shortest path, over states that say where the axes are and what is left to transform.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from shardwise.ops.fft.transform import Transform
from shardwise.shardings.specs import Axes, Spec, block_count

# Multiplies the cost of gathering an axis that the result is split by: it undoes the memory saving.
_LAST_RESORT = 1e9


class LocalFft(NamedTuple):
    """Transforms whole dimensions."""

    dims: tuple[int, ...]


class FourStep(NamedTuple):
    """Transforms a dimension that stays split."""

    dim: int
    axes: Axes


class Move(NamedTuple):
    """A reshard in which each dimension loses trailing mesh axes, gains some, or is unchanged."""

    source: Spec
    target: Spec
    removed_axes: Spec
    added_axes: Spec
    shape: tuple[int, ...]  # of the whole array at this point, without padding


FftStep = LocalFft | FourStep | Move


class _State(NamedTuple):
    spec: Spec
    pending: tuple[int, ...]  # the dimensions that are still to be transformed


@lru_cache(maxsize=1024)
def cheapest_steps(
    transform: Transform, source: Spec, target: Spec, axis_sizes: tuple[tuple[str, int], ...]
) -> tuple[FftStep, ...]:
    search = _Search(transform, source, target, dict(axis_sizes))
    tie_breaker = itertools.count()  # settles ties, so that every process finds the same path
    queue: list[tuple[float, int, int, _State, tuple[FftStep, ...]]]
    queue = [(0, 0, next(tie_breaker), _State(source, transform.dims), ())]
    seen = set()
    while True:
        cost, _, _, state, steps = heapq.heappop(queue)
        if state == (target, ()):
            return steps
        if state in seen:
            continue
        seen.add(state)
        for step, after, step_cost in search.options(state):
            if after not in seen:
                entry = (cost + step_cost, len(steps), next(tie_breaker), after, (*steps, step))
                heapq.heappush(queue, entry)


class _Search(NamedTuple):
    transform: Transform
    source: Spec
    target: Spec
    axis_sizes: dict[str, int]

    def options(self, state: _State) -> Iterator[tuple[FftStep, _State, float]]:
        """Each step that can come next, with the state that it leads to and its cost."""
        spec, pending = state
        if ready := self._ready(state):
            yield LocalFft(ready), _State(spec, _without(pending, ready)), 0
        for dim in pending:
            if self._suits_four_step(state, dim):
                after = _State(spec, _without(pending, (dim,)))
                step_cost = 3 * self._cost(after, spec, spec[dim], spread=dim)
                yield FourStep(dim, spec[dim]), after, step_cost
        for moved in dict.fromkeys(self._next_specs(state)):
            kept = tuple(map(_shared_prefix, spec, moved))
            removed_axes = tuple(old[len(k) :] for old, k in zip(spec, kept, strict=True))
            added_axes = tuple(new[len(k) :] for new, k in zip(moved, kept, strict=True))
            if moved == spec or any(g and t for g, t in zip(removed_axes, added_axes, strict=True)):
                continue
            removed, added = sum(removed_axes, ()), sum(added_axes, ())
            if removed and added and set(removed) != set(added):
                continue
            step_cost = self._cost(state, moved, removed) if removed else 0
            if not added and set(removed).intersection(sum(self.target, ())):
                step_cost *= _LAST_RESORT
            move = Move(spec, moved, removed_axes, added_axes, self._shape(pending))
            yield move, _State(moved, pending), step_cost

    def _ready(self, state: _State) -> tuple[int, ...]:
        """The pending dimensions that are not split. An inverse does `transform.half` last."""
        whole = tuple(dim for dim in state.pending if not state.spec[dim])
        if self.transform.inverse and whole != state.pending:
            return _without(whole, (self.transform.half,))
        return whole

    def _suits_four_step(self, state: _State, dim: int) -> bool:
        transform, count = self.transform, block_count(state.spec[dim], self.axis_sizes)
        if count == 1 or dim == transform.half:
            return False
        size, length = transform.shape[dim], transform.lengths[dim]
        indices_fit = size < 2**31 or size % count**2 == 0
        return size % count == length % count == 0 and indices_fit

    def _next_specs(self, state: _State) -> Iterator[Spec]:
        """The specs that one collective, or one slice, might reach from `state`."""
        spec = state.spec
        yield self.target
        placed = set(sum(spec, ()))
        for dim, (axes, target) in enumerate(zip(spec, self.target, strict=True)):
            more = target[: len(axes) + 1]
            if dim not in state.pending and more[:-1] == axes and placed.isdisjoint(more[-1:]):
                yield _replaced(spec, dim, more)
        prefixes = []
        for dim, axes in enumerate(spec):
            # A batch dimension keeps the leading axes that match the target's.
            matching = _shared_prefix(self.source[dim], self.target[dim])
            fewest = 0 if dim in self.transform.dims else len(matching)
            prefixes.append([axes[:n] for n in range(fewest, len(axes) + 1)])
        for kept in itertools.product(*prefixes):
            yield kept
            freed = placed.difference(*kept)
            for dim, axes in enumerate(spec):
                # Only trailing axes can be removed later, so the target's axes go first.
                order = dict.fromkeys((*self.target[dim], *sum(self.target, ()), *self.axis_sizes))
                if kept[dim] == axes:
                    yield _replaced(kept, dim, (*axes, *(a for a in order if a in freed)))

    def _cost(self, state: _State, spec: Spec, group: Axes, spread: int | None = None) -> float:
        """The real numbers that a collective copies plus those that it sends, per device."""
        count = block_count(group, self.axis_sizes)
        block = [
            -(-size // block_count(axes, self.axis_sizes))
            for size, axes in zip(self._shape(state.pending), spec, strict=True)
        ]
        if spread is not None:
            block[spread] += -block[spread] % count
        return math.prod(block) * (1 if self._is_real(state.pending) else 2) * (2 - 1 / count)

    def _shape(self, pending: tuple[int, ...]) -> tuple[int, ...]:
        sizes = zip(self.transform.shape, self.transform.result_shape, strict=True)
        return tuple(old if dim in pending else new for dim, (old, new) in enumerate(sizes))

    def _is_real(self, pending: tuple[int, ...]) -> bool:
        pending_while_real = () if self.transform.inverse else self.transform.dims
        return self.transform.half is not None and pending == pending_while_real


def _shared_prefix(first: Axes, second: Axes) -> Axes:
    while first != second[: len(first)]:
        first = first[:-1]
    return first


def _replaced(spec: Spec, dim: int, axes: Axes) -> Spec:
    return (*spec[:dim], axes, *spec[dim + 1 :])


def _without(dims: tuple[int, ...], done: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(dim for dim in dims if dim not in done)
