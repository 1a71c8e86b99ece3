"""The cheapest way from an operand's sharding to its result's that transforms every dimension.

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

# Gathering an axis only to split by it again would defeat the purpose, however little it sent.
_LAST_RESORT = 1e9


class Local(NamedTuple):
    """Transforms whole dimensions."""

    dims: tuple[int, ...]


class FourStep(NamedTuple):
    """Transforms a dimension that stays split."""

    dim: int
    axes: Axes


class Move(NamedTuple):
    """Each dimension gives up trailing mesh axes, or takes some on, or stays as it is."""

    given: Spec
    taken: Spec
    shape: tuple[int, ...]  # of the whole array at this point, without padding
    kept: Spec


Step = Local | FourStep | Move


class _State(NamedTuple):
    spec: Spec
    pending: tuple[int, ...]


@lru_cache(maxsize=1024)
def schedule(
    transform: Transform, source: Spec, target: Spec, axis_sizes: tuple[tuple[str, int], ...]
) -> tuple[Step, ...]:
    search = _Search(transform, source, target, dict(axis_sizes))
    arrival = itertools.count()  # settles ties, so that every process finds the same path
    queue: list[tuple[float, int, int, _State, tuple[Step, ...]]]
    queue = [(0, 0, next(arrival), _State(source, transform.dims), ())]
    seen = set()
    while True:
        cost, _, _, state, steps = heapq.heappop(queue)
        if state == (target, ()):
            return steps
        if state in seen:
            continue
        seen.add(state)
        for step, after, price in search.options(state):
            if after not in seen:
                entry = (cost + price, len(steps), next(arrival), after, (*steps, step))
                heapq.heappush(queue, entry)


class _Search:
    def __init__(
        self, transform: Transform, source: Spec, target: Spec, axis_sizes: dict[str, int]
    ) -> None:
        self.transform, self.target, self.axis_sizes = transform, target, axis_sizes
        self.wanted = [axis for axes in target for axis in axes]
        # A batch dimension's axes have no reason to move, if they are where they are wanted.
        self.settled = [
            0 if dim in transform.dims else len(_shared_prefix(source[dim], target[dim]))
            for dim in range(len(source))
        ]

    def options(self, state: _State) -> Iterator[tuple[Step, _State, float]]:
        """Each step that can come next, with the state that it leads to and its cost."""
        spec, pending = state
        if ready := self._ready(state):
            yield Local(ready), _State(spec, _without(pending, ready)), 0
        for dim in pending:
            if self._suits_four_step(state, dim):
                after = _State(spec, _without(pending, (dim,)))
                price = 3 * self._price(after, spec, spec[dim], spread=dim)
                yield FourStep(dim, spec[dim]), after, price
        for moved in dict.fromkeys(self._placements(state)):
            kept = tuple(map(_shared_prefix, spec, moved))
            given = tuple(old[len(k) :] for old, k in zip(spec, kept, strict=True))
            taken = tuple(new[len(k) :] for new, k in zip(moved, kept, strict=True))
            if moved == spec or any(g and t for g, t in zip(given, taken, strict=True)):
                continue
            leaving, arriving = sum(given, ()), sum(taken, ())
            if leaving and arriving and set(leaving) != set(arriving):
                continue
            price = self._price(state, moved, leaving) if leaving else 0
            if not arriving and set(leaving).intersection(self.wanted):
                price *= _LAST_RESORT
            yield Move(given, taken, self._shape(pending), kept), _State(moved, pending), price

    def _ready(self, state: _State) -> tuple[int, ...]:
        """The whole dimensions, except that an inverse leaves the half dimension for last."""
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

    def _placements(self, state: _State) -> Iterator[Spec]:
        """Where one collective, or one slice, might put the axes."""
        spec = state.spec
        yield self.target
        placed = set(sum(spec, ()))
        for dim, (axes, wanted) in enumerate(zip(spec, self.target, strict=True)):
            more = wanted[: len(axes) + 1]
            if dim not in state.pending and more[:-1] == axes and placed.isdisjoint(more[-1:]):
                yield _replaced(spec, dim, more)
        prefixes = (
            [axes[:n] for n in range(settled, len(axes) + 1)]
            for axes, settled in zip(spec, self.settled, strict=True)
        )
        for kept in itertools.product(*prefixes):
            yield kept
            freed = placed.difference(*kept)
            for dim, axes in enumerate(spec):
                # Axes leave from the end, so those that are to stay go first.
                order = dict.fromkeys((*self.target[dim], *self.wanted, *self.axis_sizes))
                if kept[dim] == axes:
                    yield _replaced(kept, dim, (*axes, *(a for a in order if a in freed)))

    def _price(self, state: _State, spec: Spec, group: Axes, spread: int | None = None) -> float:
        """What a collective copies and sends: so fewer collectives first, then fewer bytes."""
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
        transform = self.transform
        return transform.half is not None and pending == (
            () if transform.inverse else transform.dims
        )


def _shared_prefix(first: Axes, second: Axes) -> Axes:
    while first != second[: len(first)]:
        first = first[:-1]
    return first


def _replaced(spec: Spec, dim: int, axes: Axes) -> Spec:
    return (*spec[:dim], axes, *spec[dim + 1 :])


def _without(dims: tuple[int, ...], done: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(dim for dim in dims if dim not in done)
