"""The local kernels of paged attention: a custom call on CPU, and plain JAX elsewhere."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.attention.kernels import cpu
from shardwise.ops.attention.kernels.base import Arrays
from shardwise.ops.attention.kernels.dispatch import by_platform
from shardwise.ops.attention.kernels.operands import Options
from shardwise.ops.attention.kernels.portable import KEY_TILE
from shardwise.ops.attention.kernels.softmax import Attended, capped, or_zero, sum_dtype
from shardwise.ops.promotion import standard_promotion


class PagedBlock(NamedTuple):
    """One device's part of a decode step. A page that is not in this cache is skipped."""

    q: jax.Array  # (batch, heads, dim)
    k_pages: jax.Array  # (kv_heads, pages, page_size, dim)
    v_pages: jax.Array
    lengths: jax.Array  # (batch,)
    page_indices: jax.Array  # (batch, pages_per_sequence)
    head_indices: jax.Array  # (runs,): the key head for each equal run of consecutive query heads


def attend(block: PagedBlock, options: Options) -> Attended:
    if not all(x.size for x in block):
        return Attended.fully_masked(block.q, block.v_pages)

    def on_cpu(block: PagedBlock) -> Attended:
        shapes = [block.q.shape, block.q.shape[:2], block.q.shape[:2]]
        return Attended(*cpu.call("paged_attention", block, shapes, options))

    plain = functools.partial(portable, options=options)
    special = {"cpu": on_cpu} if cpu.CpuKernel.usable(block.q) else {}
    return by_platform((block,), plain, plain, special)


@functools.partial(jax.jit, static_argnames="options")
@standard_promotion()
def portable(block: PagedBlock, options: Options) -> Attended:
    """The kernel in plain JAX: an online softmax over a few pages of every sequence at a time."""
    batch, heads, dim = block.q.shape
    _, pages, page_size, _ = block.k_pages.shape
    width = block.page_indices.shape[1]
    tile = min(width, max(1, KEY_TILE // page_size))
    table = jnp.pad(block.page_indices, [(0, 0), (0, -width % tile)], constant_values=-1)
    q = block.q.reshape(batch, len(block.head_indices), -1, dim)
    dtype = sum_dtype(q)

    def absorb(first: jax.Array, state: Arrays) -> Arrays:
        indices = lax.dynamic_slice_in_dim(table, first, tile, axis=1)
        here = jnp.repeat((indices >= 0) & (indices < pages), page_size, axis=1)
        tokens = first * page_size + jnp.arange(tile * page_size)
        seen = (here & (tokens < block.lengths[:, None]))[:, None]

        def read(cache: jax.Array) -> jax.Array:
            held = cache.at[block.head_indices[:, None], indices[:, None]].get(mode="clip")
            # An unused slot may hold NaN, which a weight of 0 would let through.
            return jnp.where(seen[..., None], lax.collapse(held, 2, 4), 0)

        out, peak, total = state
        scores = jnp.einsum("bkgd,bksd->bkgs", q, read(block.k_pages), preferred_element_type=dtype)
        scores = capped(options.scale * scores, options.soft_cap)
        scores = jnp.where(seen[:, :, None], scores, -jnp.inf)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(3, keepdims=True)))
        weights, decay = jnp.exp(scores - or_zero(new_peak)), jnp.exp(peak - or_zero(new_peak))
        values = read(block.v_pages)
        part = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=dtype)
        return decay * out + part, new_peak, decay * total + weights.sum(3, keepdims=True)

    def visit(index: jax.Array, state: Arrays) -> Arrays:
        needed = jnp.any(index * tile * page_size < block.lengths)
        return lax.cond(needed, absorb, lambda _, state: state, index * tile, state)

    zeros = jnp.zeros_like(q, dtype)
    state = (zeros, zeros[..., :1] - jnp.inf, zeros[..., :1])
    sums = lax.fori_loop(0, table.shape[1] // tile, visit, state)
    out, peak, total = (x.reshape(batch, heads, -1) for x in sums)
    return Attended.of_sums(out, peak[..., 0], total[..., 0])
