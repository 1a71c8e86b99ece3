"""Attention's arrays and static options, and which keys they let each query see.

Shapes are written with B batch entries, T queries, S keys, N heads, K key heads, H features of a
query or a key, and V features of a value.
"""

from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Implementation = Literal["xla", "cpu", "cudnn"]

_FAR = 2**30  # further than any two tokens lie apart, and safe to add to a position in int32


class Options(NamedTuple):
    """Attention's static arguments."""

    scale: float
    soft_cap: float | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    implementation: Implementation | None = None
    balance: bool = True
    return_lse: bool = False
    head_groups: int = 1  # see `heads.py`
    dbias_shape: tuple[int, ...] | None = None  # the whole bias's, if its gradient is wanted


class Operands(NamedTuple):
    """Attention's arrays, or a block of them. Query head n reads key head `n // (N // K)`."""

    query: jax.Array  # (B, T, N, H)
    key: jax.Array  # (B, S, K, H)
    value: jax.Array  # (B, S, K, V)
    bias: jax.Array | None = None  # (B, N, T, S), where any may be 1; never broadcast in memory
    mask: jax.Array | None = None  # boolean, and otherwise like `bias`
    query_lengths: jax.Array | None = None  # int32 (B,), from the start of the whole sequence
    key_lengths: jax.Array | None = None
    query_segments: jax.Array | None = None  # (B, T), both int32 or both int64
    key_segments: jax.Array | None = None  # (B, S)
    query_offset: jax.Array | None = None  # where a block starts in the whole sequence; None for 0
    key_offset: jax.Array | None = None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.value.shape[-1]

    def band(self, options: Options) -> jax.Array:
        """The lengths, the offsets, causality and the window, as int32 of shape (B, 4).

        With `(queries, keys, lowest, highest) = band[b]`, query i of this block may see key j of
        this block if `i < queries`, `j < keys` and `lowest <= j - i <= highest`.
        """
        columns = [jnp.broadcast_to(c, self.query.shape[:1]) for c in self._band(options, jnp)]
        return jnp.stack(columns, axis=1, dtype=jnp.int32)

    def static_band(self, options: Options) -> list[int] | None:
        """Each row of `band`, if that is known while tracing."""
        traced = self.query_lengths, self.key_lengths, self.query_offset, self.key_offset
        return None if jax.tree.leaves(traced) else list(map(int, self._band(options, np)))

    def _band(self, options: Options, xp: ModuleType) -> tuple[jax.Array | int, ...]:
        """`xp` is `jax.numpy`, or NumPy to get numbers while tracing."""
        queries, keys = self.query.shape[1], self.key.shape[1]
        offsets = [0 if x is None else x for x in (self.query_offset, self.key_offset)]

        def inside(lengths: jax.Array | None, offset: jax.Array | int, size: int) -> int:
            return size if lengths is None else xp.clip(xp.maximum(lengths, 0) - offset, 0, size)

        left, right = (max(-_FAR, min(side, _FAR)) for side in options.window or (_FAR, _FAR))
        shift = offsets[0] - offsets[1]
        return (
            inside(self.query_lengths, offsets[0], queries),
            inside(self.key_lengths, offsets[1], keys),
            xp.clip(shift - left, -queries, keys),
            xp.clip(shift + (min(right, 0) if options.causal else right), -queries, keys),
        )
