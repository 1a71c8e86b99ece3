"""Which tokens a device holds at each step of the ring, and the permutes that bring them there.

A device works in *chunks* of consecutive tokens, stacked along a new first dimension. In natural
order its block is one chunk. In zigzag order a sequence over n devices is cut into 2n chunks, and
device i has chunks i and 2n - 1 - i, so that under a causal mask all have the same work.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from shardwise import _compat
from shardwise._reasons import because

Axes = tuple[str, ...]
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How the keys travel to the queries. For use inside a per-device function.

    Attributes:
        query_axes: The mesh axes that split the queries' sequence, major first.
        key_axes: Those that split the keys' sequence.
        zigzag: Whether the chunks are in zigzag order.
        shifts: For each step, how many places round the ring the keys are from home.
    """

    query_axes: Axes
    key_axes: Axes
    zigzag: bool
    shifts: range

    @property
    def ring_axes(self) -> Axes:
        """Along any other axis, the queries or the keys are the same on every device."""
        return tuple(axis for axis in self.key_axes if axis in self.query_axes)

    @property
    def query_only_axes(self) -> Axes:
        return tuple(axis for axis in self.query_axes if axis not in self.key_axes)

    @property
    def key_only_axes(self) -> Axes:
        return tuple(axis for axis in self.key_axes if axis not in self.query_axes)

    def query_offsets(self, chunk: int) -> jax.Array:
        """Where this device's chunks of queries begin in the whole sequence."""
        place = {axis: jax.lax.axis_index(axis) for axis in self.query_axes}
        return self._chunk_numbers(place) * chunk

    def key_offsets(self, chunk: int, shift: jax.Array | int) -> jax.Array:
        """Where the chunks of keys begin that have come `shift` places to this device."""
        place = {axis: jax.lax.axis_index(axis) for axis in self.key_axes}
        home = _index({axis: place[axis] for axis in self.ring_axes}) - shift
        for axis in reversed(self.ring_axes):
            home, place[axis] = jnp.divmod(home, jax.lax.axis_size(axis))
        return self._chunk_numbers(place) * chunk

    def rotate(self, arrays: Tree, places: int, reason: str) -> Tree:
        """Sends `arrays` so many places round the ring."""
        n = _size(self.ring_axes)
        with because(reason):
            return _permute(arrays, self.ring_axes, [(i, (i + places) % n) for i in range(n)])

    def to_chunks(self, block: jax.Array, axes: Axes) -> jax.Array:
        """This device's chunks, from its block of a sequence that `axes` split in natural order."""
        if not self.zigzag:
            return block[None]
        halves = zip(jnp.split(block, 2, axis=1), _zigzag_moves(_size(axes)), strict=True)
        with because("to zigzag order, which balances causal attention"):
            return jnp.stack([_permute(half, axes, moves) for half, moves in halves])

    def from_chunks(self, chunks: jax.Array, axes: Axes) -> jax.Array:
        """The inverse of `to_chunks`."""
        if not self.zigzag:
            return chunks[0]
        with because("from zigzag order back to the caller's"):
            halves = [
                _permute(chunks[half], axes, [(target, source) for source, target in moves])
                for half, moves in enumerate(_zigzag_moves(_size(axes)))
            ]
        return jnp.concatenate(halves, axis=1)

    def _chunk_numbers(self, place: dict[str, jax.Array]) -> jax.Array:
        index = _index(place)
        if not self.zigzag:
            return index[None]
        last = 2 * _size(tuple(place)) - 1
        even = jnp.where(index % 2 == 0, index, last - index)
        return jnp.stack([even, last - even])


def make_schedule(
    query_axes: Axes,
    key_axes: Axes,
    queries: int,
    keys: int,
    *,
    causal: bool,
    window: tuple[int, int] | None,
    may_reorder: bool,
) -> Schedule:
    """The schedule for blocks of so many queries and keys."""
    n = _size(tuple(axis for axis in key_axes if axis in query_axes))
    left, right = window or (math.inf, math.inf)
    # A short window balances the work by itself, and in natural order it needs few steps.
    unbalanced = causal and 2 * left >= n * keys
    is_ring = n > 1 and set(query_axes) == set(key_axes)
    if unbalanced and is_ring and may_reorder and queries % 2 == keys % 2 == 0:
        return Schedule(query_axes, key_axes, zigzag=True, shifts=range(n))

    shifts = range(n)
    if query_axes == key_axes:
        here, home = np.indices((n, n))
        distance = home * keys - here * queries  # from a block's first query to its first key
        right = min(right, 0) if causal else right
        needed = (here - home)[(distance + keys > -left) & (distance - queries < right)]
        if needed.size and np.ptp(needed) + 1 < n:
            shifts = range(int(needed.min()), int(needed.max()) + 1)
    return Schedule(query_axes, key_axes, zigzag=False, shifts=shifts)


def _zigzag_moves(n: int) -> list[list[tuple[int, int]]]:
    """Device i starts with chunks 2i and 2i + 1, and ends with one even and one odd chunk too."""
    return [[(c // 2, min(c, 2 * n - 1 - c)) for c in range(half, 2 * n, 2)] for half in (0, 1)]


def _size(axes: Axes) -> int:
    return math.prod(jax.lax.axis_size(axis) for axis in axes)


def _index(place: dict[str, jax.Array]) -> jax.Array:
    index = jnp.int32(0)
    for axis, coordinate in place.items():
        index = index * jax.lax.axis_size(axis) + coordinate
    return index


def _permute(arrays: Tree, axes: Axes, moves: Sequence[tuple[int, int]]) -> Tree:
    """`ppermute`, with the devices numbered in the order of `axes` and not in the mesh's."""
    if all(source == target for source, target in moves):
        return arrays
    in_mesh_order = _compat.in_mesh_order(axes)
    numbers = np.arange(_size(axes)).reshape([jax.lax.axis_size(a) for a in in_mesh_order])
    number = numbers.transpose([in_mesh_order.index(a) for a in axes]).ravel().tolist()
    return jax.lax.ppermute(arrays, in_mesh_order, [(number[i], number[j]) for i, j in moves])
