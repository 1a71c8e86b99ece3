"""The local kernel in plain JAX, for any platform. It holds one tile of the scores at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.attention.kernels.block import Backward, Block, Forward, Gradients
from shardwise.ops.promotion import standard_promotion

QUERY_TILE = 256
KEY_TILE = 512


class _Span(NamedTuple):
    """A tile's positions along one sequence.

    The last tile steps back to fit, so that nothing is padded. `fresh` is false for the positions
    that it then shares with the tile before.
    """

    positions: jax.Array
    fresh: jax.Array

    def take(self, x: jax.Array, dimension: int = 1) -> jax.Array:
        if x.shape[dimension] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.positions[0], len(self.positions), dimension)

    def add(self, total: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(total, self.take(total) + part, self.positions[0], 1)


def _fold(step: Callable[[_Span, Any], Any], state: Any, length: int, tile: int) -> Any:
    """Passes `state` through `step` for each tile of a sequence."""
    count = -(-length // tile)
    size = -(-length // count)

    def visit(index: jax.Array, state: Any) -> Any:
        positions = jnp.minimum(index * size, length - size) + jnp.arange(size, dtype=jnp.int32)
        return step(_Span(positions, positions >= index * size), state)

    return lax.fori_loop(0, count, visit, state)


def _fold_keys(step: Callable[..., Any], state: Any, block: Block, rows: _Span) -> Any:
    """Calls `step(columns, visible, state)` for each tile of keys that some of `rows` can see."""
    queries, keys, lowest, highest = block.band.T[:, :, None, None, None]
    i = rows.positions[:, None]

    def visit(columns: _Span, state: Any) -> Any:
        j = columns.positions
        first = jnp.maximum(i + lowest, 0)
        last = jnp.where(
            (i < queries) & rows.fresh[:, None], jnp.minimum(i + highest, keys - 1), -1
        )
        mask = True if block.mask is None else columns.take(rows.take(block.mask, 2), 3)
        needed = jnp.any(jnp.maximum(first, j[0]) <= jnp.minimum(last, j[-1])) & jnp.any(mask)

        def work(state: Any) -> Any:
            return step(columns, (first <= j) & (j <= last) & columns.fresh & mask, state)

        return lax.cond(needed, work, lambda state: state, state)

    return _fold(visit, state, block.key.shape[1], KEY_TILE)


def _dot(spec: str, a: jax.Array, b: jax.Array, block: Block) -> jax.Array:
    """A product in the operands' dtype, summed in the wider one."""
    dtype = block.query.dtype
    return jnp.einsum(
        spec, a.astype(dtype), b.astype(dtype), preferred_element_type=block.sum_dtype
    )


def _grouped(x: jax.Array, block: Block, dimension: int) -> jax.Array:
    """Splits the dimension of N heads into K key heads and G query heads for each."""
    before, heads, after = x.shape[:dimension], x.shape[dimension], x.shape[dimension + 1 :]
    key_heads = block.key.shape[2]
    return x.reshape(*before, key_heads, heads // key_heads, *after)


def _over_features(of_queries: jax.Array, of_keys: jax.Array, block: Block) -> jax.Array:
    """BTNH with BSKH gives BNTS."""
    product = _dot("btkgh,bskh->bkgts", _grouped(of_queries, block, 2), of_keys, block)
    return lax.collapse(product, 1, 3)


def _over_keys(tile: jax.Array, of_keys: jax.Array, block: Block) -> jax.Array:
    """BNTS with BSKH gives BTNH."""
    return lax.collapse(_dot("bkgts,bskh->btkgh", _grouped(tile, block, 1), of_keys, block), 2, 4)


def _over_queries(tile: jax.Array, of_queries: jax.Array, block: Block) -> jax.Array:
    """BNTS with BTNH gives BSKH."""
    return _dot(
        "bkgts,btkgh->bskh", _grouped(tile, block, 1), _grouped(of_queries, block, 2), block
    )


def _scores(
    block: Block, rows: _Span, columns: _Span, visible: jax.Array, scale: float
) -> jax.Array:
    scores = _over_features(rows.take(block.query), columns.take(block.key), block) * scale
    if block.bias is not None:
        scores += columns.take(rows.take(block.bias, 2), 3).astype(scores.dtype)
    return jnp.where(visible, scores, -jnp.inf)


def or_zero(x: jax.Array) -> jax.Array:
    """Keeps a row that sees nothing from computing infinity minus infinity."""
    return jnp.where(x == -jnp.inf, 0, x)


@functools.partial(jax.jit, static_argnames="scale")
@standard_promotion()
def forward(block: Block, scale: float) -> Forward:
    def attend(rows: _Span, results: Forward) -> Forward:
        def step(columns: _Span, visible: jax.Array, state: Any) -> Any:
            out, peak, total = state
            scores = _scores(block, rows, columns, visible, scale)
            new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(3).mT))
            weights = jnp.exp(scores - or_zero(new_peak).mT[..., None])
            decay = jnp.exp(peak - or_zero(new_peak))
            out = decay[..., None] * out + _over_keys(weights, columns.take(block.value), block)
            return out, new_peak, decay * total + weights.sum(3).mT

        out, peak, total = (jnp.zeros_like(rows.take(x)) for x in results)
        out, peak, total = _fold_keys(step, (out, peak - jnp.inf, total), block, rows)
        total = jnp.where(total == 0, 1, total)
        softmax = [jnp.where(rows.fresh[:, None], x, 0) for x in (peak, total)]
        return Forward(*map(rows.add, results, [out / total[..., None], *softmax]))

    zeros = jnp.zeros_like(block.query, block.sum_dtype)
    return _fold(
        attend, Forward(zeros, zeros[..., 0], zeros[..., 0]), block.query.shape[1], QUERY_TILE
    )


def _add_to_dbias(dbias: jax.Array, dscores: jax.Array, rows: _Span, columns: _Span) -> jax.Array:
    part = dscores.sum([d for d in range(4) if dbias.shape[d] == 1], keepdims=True)
    # An index into a dimension of size 1 is clamped to 0.
    start = jnp.array([0, 0, rows.positions[0], columns.positions[0]])
    return lax.dynamic_update_slice(
        dbias, lax.dynamic_slice(dbias, start, part.shape) + part, start
    )


@functools.partial(jax.jit, static_argnames=("scale", "with_dbias"))
@standard_promotion()
def backward(block: Block, known: Backward, scale: float, with_dbias: bool) -> Gradients:
    def attend(rows: _Span, gradients: Gradients) -> Gradients:
        query, dout = rows.take(block.query), rows.take(known.dout)
        lse, delta = (rows.take(x).mT[..., None] for x in (known.lse, known.delta))

        def step(columns: _Span, visible: jax.Array, gradients: Gradients) -> Gradients:
            dq, dk, dv, dbias = gradients
            weights = jnp.exp(_scores(block, rows, columns, visible, scale) - or_zero(lse))
            dscores = weights * (_over_features(dout, columns.take(block.value), block) - delta)
            return (
                rows.add(dq, scale * _over_keys(dscores, columns.take(block.key), block)),
                columns.add(dk, scale * _over_queries(dscores, query, block)),
                columns.add(dv, _over_queries(weights, dout, block)),
                None if dbias is None else _add_to_dbias(dbias, dscores, rows, columns),
            )

        return _fold_keys(step, gradients, block, rows)

    operands = (block.query, block.key, block.value, block.bias if with_dbias else None)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, block.sum_dtype), operands)
    return _fold(attend, zeros, block.query.shape[1], QUERY_TILE)
