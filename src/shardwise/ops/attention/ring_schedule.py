"""Which tokens a device holds at each step of the ring, and the permutes that bring them there.

A device works in *chunks* of consecutive tokens, stacked along a new first dimension. In natural
order its block is one chunk. In zigzag order a sequence over n devices is cut into 2n chunks, and
device i has chunks i and 2n - 1 - i, so that under a causal mask all have the same work.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardwise._reasons import because
from shardwise.ops.attention.kernels.base import Tree
from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.shardings.specs import Axes


class RingSchedule(NamedTuple):
    """How the keys travel to the queries. For use inside a per-device function."""

    query_axes: Axes  # the mesh axes that split the queries' sequence, major first
    key_axes: Axes
    zigzag: bool  # whether the chunks are in zigzag order
    shifts: range  # for each step, how many places round the ring the keys have moved in all

    @property
    def ring_axes(self) -> Axes:
        """The mesh axes that split both sequences. The keys move only along these."""
        return tuple(axis for axis in self.key_axes if axis in self.query_axes)

    @property
    def key_only_axes(self) -> Axes:
        return tuple(axis for axis in self.key_axes if axis not in self.query_axes)

    def query_offsets(self, chunk: int) -> jax.Array:
        """Where this device's query chunks, of `chunk` tokens each, begin in the sequence."""
        return self._chunk_numbers(jax.lax.axis_index(self.query_axes), self.query_axes) * chunk

    def key_offsets(self, chunk: int, shift: jax.Array | int) -> jax.Array:
        """Where this device's key chunks begin in the sequence, after `shift` ring steps."""
        sender = jax.lax.axis_index(self.ring_axes) - shift
        index, stride = jnp.int32(0), 1
        for axis in reversed(self.key_axes):
            size = jax.lax.axis_size(axis)
            if axis in self.ring_axes:
                sender, coordinate = jnp.divmod(sender, size)
            else:
                coordinate = jax.lax.axis_index(axis)
            index, stride = index + coordinate * stride, stride * size
        return self._chunk_numbers(index, self.key_axes) * chunk

    def rotate(self, arrays: Tree, places: int, reason: str) -> Tree:
        """Sends `arrays` from device i of the ring to device `i + places`."""
        n = jax.lax.axis_size(self.ring_axes)
        with because(reason):
            return _permute(arrays, self.ring_axes, [(i, (i + places) % n) for i in range(n)])

    def to_chunks(self, blocks: Tree, axes: Axes) -> Tree:
        """This device's chunks, from its blocks of sequences that `axes` split in natural order."""

        def zigzag(block: jax.Array) -> jax.Array:
            halves = zip(jnp.split(block, 2, axis=1), _zigzag_moves(axes), strict=True)
            return jnp.stack([_permute(half, axes, moves) for half, moves in halves])

        with because("to zigzag order, which balances causal attention"):
            return jax.tree.map(zigzag if self.zigzag else lambda block: block[None], blocks)

    def from_chunks(self, chunks: Tree, axes: Axes) -> Tree:
        """The inverse of `to_chunks`."""

        def natural(chunks: jax.Array) -> jax.Array:
            back = [[(b, a) for a, b in moves] for moves in _zigzag_moves(axes)]
            return jnp.concatenate([_permute(chunks[i], axes, back[i]) for i in (0, 1)], axis=1)

        with because("from zigzag order back to the caller's"):
            return jax.tree.map(natural if self.zigzag else lambda chunks: chunks[0], chunks)

    def _chunk_numbers(self, index: jax.Array, axes: Axes) -> jax.Array:
        """The numbers of the chunks that belong to device `index` along `axes`."""
        if not self.zigzag:
            return index[None]
        last = 2 * jax.lax.axis_size(axes) - 1
        even = jnp.where(index % 2 == 0, index, last - index)
        return jnp.stack([even, last - even])


def make_schedule(x: Operands, options: Options, query_axes: Axes, key_axes: Axes) -> RingSchedule:
    """The schedule for a device that holds the blocks `x`."""
    queries, keys, causal = x.query.shape[1], x.key.shape[1], options.causal
    n = jax.lax.axis_size(tuple(axis for axis in key_axes if axis in query_axes))
    left, right = options.window or (math.inf, math.inf)
    # A short window balances the work by itself, and in natural order it needs few steps.
    unbalanced = causal and 2 * left >= n * keys
    is_ring = n > 1 and set(query_axes) == set(key_axes)
    may_reorder = options.balance and x.bias is None and x.mask is None
    if unbalanced and is_ring and may_reorder and queries % 2 == keys % 2 == 0:
        return RingSchedule(query_axes, key_axes, zigzag=True, shifts=range(n))

    shifts = range(n)
    if query_axes == key_axes:
        query_device, key_device = np.indices((n, n))
        # From a block's first query to its first key.
        distance = key_device * keys - query_device * queries
        right = min(right, 0) if causal else right
        in_window = (distance + keys > -left) & (distance - queries < right)
        needed = (query_device - key_device)[in_window]
        if needed.size and np.ptp(needed) + 1 < n:
            shifts = range(int(needed.min()), int(needed.max()) + 1)
    return RingSchedule(query_axes, key_axes, zigzag=False, shifts=shifts)


def _zigzag_moves(axes: Axes) -> list[list[tuple[int, int]]]:
    """Two `ppermute` permutations to zigzag order: for chunks 2i, and for chunks 2i + 1."""
    n = jax.lax.axis_size(axes)
    return [[(c // 2, min(c, 2 * n - 1 - c)) for c in range(half, 2 * n, 2)] for half in (0, 1)]


def _permute(arrays: Tree, axes: Axes, moves: Sequence[tuple[int, int]]) -> Tree:
    """`ppermute`, unless nothing moves."""
    if all(source == target for source, target in moves):
        return arrays
    return jax.lax.ppermute(arrays, axes, moves)
