"""Attention on one device: `forward` and `backward` run a `Kernel` on a block of the sequences.

Shapes are written with B batch entries, T queries, S keys, N heads, K key heads, H features of a
query or a key, and V features of a value.
"""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.arrays import sum_dtype
from shardwise.ops.attention.kernels.base import Attended, BackwardInputs, Block, Gradients, Kernel

Offsets = tuple[ArrayLike, ArrayLike]  # of a block's first query and key, in the whole sequences

_FAR = 2**30  # further than any two tokens lie apart, and safe to add to a position in int32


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


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of `dot_product_attention`."""

    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    implementation: dispatch.Implementation | None = None
    soft_cap: float | None = None
    balance: bool = True
    return_lse: bool = False

    def __post_init__(self) -> None:
        if self.implementation not in (names := (None, *dispatch.KERNELS)):
            raise ValueError(
                f"implementation must be one of {names}, but got {self.implementation!r}."
            )


def forward(x: Operands, offsets: Offsets, options: Options) -> Attended:
    """The output (B, T, N, V), and the softmax's peak and total (B, T, N), over these keys."""
    if not (x.query.size and x.key.size):
        return Attended.fully_masked(x.query, x.value)
    kernels = _choose(x, offsets, options)
    return dispatch.forward(kernels, _block(x, offsets, options))


def backward(
    x: Operands, offsets: Offsets, options: Options, inputs: BackwardInputs, with_dbias: bool
) -> Gradients:
    """This block's terms of the gradients. `dbias` is None without `with_dbias` or a bias."""
    dtype, with_dbias = sum_dtype(x.query), with_dbias and x.bias is not None
    if not (x.query.size and x.key.size):
        primals = (x.query, x.key, x.value, x.bias if with_dbias else None)
        return jax.tree.map(lambda primal: jnp.zeros_like(primal, dtype), primals)
    kernels = _choose(x, offsets, options, with_dbias)
    inputs = inputs._replace(lse=inputs.lse.astype(dtype), delta=inputs.delta.astype(dtype))
    return dispatch.backward(kernels, _block(x, offsets, options), inputs)


def make_band(x: Operands, offsets: Offsets, options: Options) -> jax.Array:
    """`Block.band`, from positions in the whole sequences."""
    batch, columns = x.query.shape[0], _band_columns(x, offsets, options, jnp)
    return jnp.stack([jnp.broadcast_to(c, (batch,)).astype(jnp.int32) for c in columns], axis=1)


def _block(x: Operands, offsets: Offsets, options: Options) -> Block:
    segments = x.query_segments, x.key_segments
    if x.key_segments is not None and x.key_segments.dtype == jnp.int64:
        segments = jax.vmap(_ranks)(segments)
    return Block(*x[:5], make_band(x, offsets, options), *segments)


def _ranks(segments: Any) -> tuple[jax.Array, jax.Array]:
    """Ids in int32 that are equal where these are. A cast could make two different ones equal."""
    ids = jnp.concatenate(segments)
    ranks = jnp.searchsorted(jnp.sort(ids), ids).astype(jnp.int32)
    return ranks[: len(segments[0])], ranks[len(segments[0]) :]


def _choose(
    x: Operands, offsets: Offsets, options: Options, with_dbias: bool = False
) -> tuple[Kernel, ...]:
    has_lengths = x.query_lengths is not None or x.key_lengths is not None
    is_static = not has_lengths and all(isinstance(offset, int) for offset in offsets)
    band = tuple(np.array(_band_columns(x, offsets, options, np)).tolist()) if is_static else None
    return dispatch.choose(
        options.implementation,
        x.query,
        scale=options.scale,
        soft_cap=options.soft_cap,
        with_dbias=with_dbias,
        with_dlse=options.return_lse,
        isolates=has_lengths or x.mask is not None or x.key_segments is not None,
        static_band=band,
    )


def _band_columns(
    x: Operands, offsets: Offsets, options: Options, xp: ModuleType
) -> tuple[ArrayLike, ...]:
    """`xp` is `jax.numpy`, or NumPy to get numbers while tracing."""
    queries, keys = x.query.shape[1], x.key.shape[1]

    def inside(lengths: jax.Array | None, offset: ArrayLike, size: int) -> ArrayLike:
        return size if lengths is None else xp.clip(xp.maximum(lengths, 0) - offset, 0, size)

    left, right = (max(-_FAR, min(int(side), _FAR)) for side in options.window or (_FAR, _FAR))
    shift = xp.subtract(*offsets).astype(xp.int32)
    return (
        inside(x.query_lengths, offsets[0], queries),
        inside(x.key_lengths, offsets[1], keys),
        xp.clip(shift - left, -queries, keys),
        xp.clip(shift + (min(right, 0) if options.causal else right), -queries, keys),
    )
