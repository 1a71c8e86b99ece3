"""The local kernels of paged attention: a custom call on CPU, and plain JAX elsewhere."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.attention.kernels import cpu
from shardwise.ops.attention.kernels.block import Forward
from shardwise.ops.attention.kernels.dispatch import by_platform
from shardwise.ops.attention.kernels.portable import KEY_TILE, or_zero
from shardwise.ops.promotion import standard_promotion


class Step(NamedTuple):
    """One device's part of a decode step. A page that is not in this cache is skipped."""

    q: jax.Array  # (batch, heads, dim)
    k_pages: jax.Array  # (kv_heads, pages, page_size, dim)
    v_pages: jax.Array
    lengths: jax.Array  # (batch,)
    page_indices: jax.Array  # (batch, pages_per_sequence)
    head_indices: jax.Array  # the cache's head for each of so many equal runs of query heads


def attend(step: Step, scale: float) -> Forward:
    if not all(x.size for x in step):
        return Forward.blind(step.q)
    plain = functools.partial(portable, scale=scale)
    special = {"cpu": functools.partial(custom_call, scale=scale)} if cpu.usable(step.q) else {}
    return by_platform((step,), plain, plain, **special)


def custom_call(step: Step, scale: float) -> Forward:
    shape = step.q.shape
    return Forward(*cpu.call("paged_attention", step, [shape, shape[:2], shape[:2]], scale))


@functools.partial(jax.jit, static_argnames="scale")
@standard_promotion()
def portable(step: Step, scale: float) -> Forward:
    """Reads a few pages of every sequence at a time."""
    batch, heads, dim = step.q.shape
    _, pages, page_size, _ = step.k_pages.shape
    width = step.page_indices.shape[1]
    tile = min(width, max(1, KEY_TILE // page_size))
    table = jnp.pad(step.page_indices, [(0, 0), (0, -width % tile)], constant_values=-1)
    q = step.q.reshape(batch, len(step.head_indices), -1, dim)
    dtype = jnp.promote_types(q.dtype, jnp.float32)

    def absorb(first: jax.Array, state: Any) -> Any:
        indices = lax.dynamic_slice_in_dim(table, first, tile, axis=1)
        here = jnp.repeat((indices >= 0) & (indices < pages), page_size, axis=1)
        tokens = first * page_size + jnp.arange(tile * page_size)
        seen = (here & (tokens < step.lengths[:, None]))[:, None]

        def read(cache: jax.Array) -> jax.Array:
            held = cache.at[step.head_indices[:, None], indices[:, None]].get(mode="clip")
            # An unused slot may hold NaN, which a weight of 0 would let through.
            return jnp.where(seen[..., None], lax.collapse(held, 2, 4), 0)

        out, peak, total = state
        scores = jnp.einsum("bkgd,bksd->bkgs", q, read(step.k_pages), preferred_element_type=dtype)
        scores = jnp.where(seen[:, :, None], scale * scores, -jnp.inf)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(3, keepdims=True)))
        weights, decay = jnp.exp(scores - or_zero(new_peak)), jnp.exp(peak - or_zero(new_peak))
        values = read(step.v_pages)
        part = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=dtype)
        return decay * out + part, new_peak, decay * total + weights.sum(3, keepdims=True)

    def visit(index: jax.Array, state: Any) -> Any:
        needed = jnp.any(index * tile * page_size < step.lengths)
        return lax.cond(needed, absorb, lambda _, state: state, index * tile, state)

    zeros = jnp.zeros_like(q, dtype)
    state = (zeros, zeros[..., :1] - jnp.inf, zeros[..., :1])
    out, peak, total = lax.fori_loop(0, table.shape[1] // tile, visit, state)
    total = jnp.where(total == 0, 1, total)
    peak, rows = peak.reshape(batch, heads), total.reshape(batch, heads)
    return Forward((out / total).reshape(batch, heads, dim), peak, rows)
