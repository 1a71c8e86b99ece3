"""Attention on one device, between one block of queries and one block of keys.

`forward` and `backward` are the whole interface. Neither communicates, checks its operands or
holds more than a tile of the scores. Both skip the tiles that are wholly masked, and both work
under `jax.vmap`. With B batch entries, T queries, S keys, N heads, K key heads and H features:

- `query` is (B, T, N, H); `key` and `value` are (B, S, K, H), of the same floating dtype. Query
  head n reads key head `n // (N // K)`.
- `bias` (any real dtype) and `mask` (bool) are this block's part, (B, N, T, S) with any dimension
  1 instead. They are never broadcast in memory.
- `query_lengths` and `key_lengths` are int32 of shape (B,), and count from the start of the whole
  sequences. A query past its length is wholly masked.
- `query_offset` and `key_offset` are the positions in the whole sequences of the block's first
  query and first key. They may be traced.
- `scale`, `causal` and `window` (left, right) are static, and mean what they do in
  `jax.nn.dot_product_attention`.
- `implementation` is None (by the platform being compiled for), "xla" (plain JAX), "cpu" (the C++
  custom call) or "cudnn" (which has not been run on a GPU: see `cudnn.py`).

Every result is float32, or float64 for float64 operands, so that blocks merge accurately.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.block import Backward, Block, Forward, Gradients, make_band

IMPLEMENTATIONS = dispatch.IMPLEMENTATIONS


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    query_offset: ArrayLike = 0,
    key_offset: ArrayLike = 0,
    *,
    scale: float,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    implementation: str | None = None,
) -> Forward:
    """The output (B, T, N, H), and the softmax's peak and total (B, T, N), over these keys."""
    band = make_band(
        query, key, query_lengths, key_lengths, query_offset, key_offset, causal, window
    )
    block = Block(query, key, value, bias, mask, band)
    if not (query.size and key.size):
        return Forward.blind(query)
    return dispatch.run("forward", implementation, block, scale=float(scale))


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    query_offset: ArrayLike = 0,
    key_offset: ArrayLike = 0,
    *,
    lse: jax.Array,
    delta: jax.Array,
    dout: jax.Array,
    scale: float,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    implementation: str | None = None,
    with_dbias: bool = False,
) -> Gradients:
    """This block's terms of the gradients `(dquery, dkey, dvalue, dbias)`, in the operands' shapes.

    Args:
        lse: (B, T, N), the log-sum-exp over all the keys, not only these. It may be -inf.
        delta: (B, T, N), `(dout * out).sum(-1) - dlse`, where `out` is over all the keys too.
        dout: (B, T, N, H), the cotangent of `out`.
        with_dbias: whether to compute `dbias`. Otherwise, or with no bias, it is None.
    """
    band = make_band(
        query, key, query_lengths, key_lengths, query_offset, key_offset, causal, window
    )
    block = Block(query, key, value, bias, mask, band)
    with_dbias = with_dbias and bias is not None
    if not (query.size and key.size):
        operands = (query, key, value, bias if with_dbias else None)
        return jax.tree.map(lambda x: jnp.zeros_like(x, block.sum_dtype), operands)
    known = Backward(lse.astype(block.sum_dtype), delta.astype(block.sum_dtype), dout)
    return dispatch.run(
        "backward", implementation, block, known, scale=float(scale), with_dbias=with_dbias
    )
