"""The local kernel in plain JAX, for any platform. It holds one tile of the scores at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.attention.kernels.base import Arrays, BackwardInputs, Gradients, Kernel, Tree
from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.kernels.softmax import Attended, capped, or_zero, sum_dtype
from shardwise.ops.promotion import standard_promotion

QUERY_TILE = 256
KEY_TILE = 512


class _Span(NamedTuple):
    """A tile's positions along one sequence.

    The last tile overlaps the one before it, so that nothing is padded. `fresh` is false for the
    positions in the overlap.
    """

    positions: jax.Array
    fresh: jax.Array

    def take(self, x: jax.Array, dimension: int = 1) -> jax.Array:
        if x.shape[dimension] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.positions[0], len(self.positions), dimension)

    def add(self, total: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(total, self.take(total) + part, self.positions[0], 1)


def _fold(step: Callable[[_Span, Tree], Tree], state: Tree, length: int, tile: int) -> Tree:
    """Passes `state` through `step` for each tile of a sequence."""
    count = -(-length // tile)
    size = -(-length // count)

    def visit(index: jax.Array, state: Tree) -> Tree:
        positions = jnp.minimum(index * size, length - size) + jnp.arange(size, dtype=jnp.int32)
        return step(_Span(positions, positions >= index * size), state)

    return lax.fori_loop(0, count, visit, state)


def _fold_keys(
    step: Callable[..., Tree], state: Tree, block: Operands, band: jax.Array, rows: _Span
) -> Tree:
    """Calls `step(columns, visible, state)` for each tile of keys that some of `rows` can see."""
    queries, keys, lowest, highest = band.T[:, :, None, None, None]
    i = rows.positions[:, None]

    def visit(columns: _Span, state: Tree) -> Tree:
        j = columns.positions
        first = jnp.maximum(i + lowest, 0)
        last = jnp.where(
            (i < queries) & rows.fresh[:, None], jnp.minimum(i + highest, keys - 1), -1
        )
        mask = True if block.mask is None else columns.take(rows.take(block.mask, 2), 3)
        if block.query_segments is not None and block.key_segments is not None:
            ids = rows.take(block.query_segments), columns.take(block.key_segments)
            mask &= ids[0][:, None, :, None] == ids[1][:, None, None]
        needed = jnp.any(jnp.maximum(first, j[0]) <= jnp.minimum(last, j[-1])) & jnp.any(mask)

        def work(state: Tree) -> Tree:
            return step(columns, (first <= j) & (j <= last) & columns.fresh & mask, state)

        return lax.cond(needed, work, lambda state: state, state)

    return _fold(visit, state, block.key.shape[1], KEY_TILE)


def _grouped(x: jax.Array, block: Operands, dimension: int) -> jax.Array:
    """Splits the dimension of N heads into K key heads and G query heads for each."""
    before, heads, after = x.shape[:dimension], x.shape[dimension], x.shape[dimension + 1 :]
    key_heads = block.key.shape[2]
    return x.reshape(*before, key_heads, heads // key_heads, *after)


def _add_to_dbias(dbias: jax.Array, dscores: jax.Array, rows: _Span, columns: _Span) -> jax.Array:
    part = dscores.sum([d for d in range(4) if dbias.shape[d] == 1], keepdims=True)
    # An index into a dimension of size 1 is clamped to 0.
    start = jnp.array([0, 0, rows.positions[0], columns.positions[0]])
    part += lax.dynamic_slice(dbias, start, part.shape)
    return lax.dynamic_update_slice(dbias, part, start)


def zero_gradients(block: Operands, options: Options) -> Gradients:
    primals = block.query, block.key, block.value, block.bias if options.dbias_shape else None
    return jax.tree.map(lambda x: jnp.zeros_like(x, sum_dtype(block.query)), primals)


class PortableKernel(Kernel):
    """`implementation="xla"`: it takes every dtype and shape, and JAX can differentiate it."""

    @functools.partial(jax.jit, static_argnums=0)
    @standard_promotion()
    def forward(self, block: Operands) -> Attended:
        def attend(rows: _Span, results: Attended) -> Attended:
            def step(columns: _Span, visible: jax.Array, state: Arrays) -> Arrays:
                out, peak, total = state
                _, scores = self._scores(block, rows, columns, visible)
                new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(3).mT))
                weights = jnp.exp(scores - or_zero(new_peak).mT[..., None])
                decay = jnp.exp(peak - or_zero(new_peak))
                part = self._over_keys(weights, columns.take(block.value), block)
                return decay[..., None] * out + part, new_peak, decay * total + weights.sum(3).mT

            out, peak, total = (jnp.zeros_like(rows.take(x)) for x in results)
            empty: Arrays = out, peak - jnp.inf, total
            out, *softmax = Attended.of_sums(*_fold_keys(step, empty, block, band, rows))
            softmax = [jnp.where(rows.fresh[:, None], x, 0) for x in softmax]
            return Attended(*map(rows.add, results, [out, *softmax]))

        band = block.band(self.options)
        zeros = jnp.zeros_like(block.query, sum_dtype(block.query), block.out_shape)
        empty = Attended(zeros, zeros[..., 0], zeros[..., 0])
        return _fold(attend, empty, block.query.shape[1], QUERY_TILE)

    @functools.partial(jax.jit, static_argnums=0)
    @standard_promotion()
    def backward(self, block: Operands, inputs: BackwardInputs) -> Gradients:
        def attend(rows: _Span, gradients: Gradients) -> Gradients:
            query, dout = rows.take(block.query), rows.take(inputs.dout)
            lse, delta = (rows.take(x).mT[..., None] for x in (inputs.lse, inputs.delta))

            def step(columns: _Span, visible: jax.Array, gradients: Gradients) -> Gradients:
                dq, dk, dv, dbias = gradients
                key, value = columns.take(block.key), columns.take(block.value)
                products, scores = self._scores(block, rows, columns, visible)
                weights = self._only(visible, jnp.exp(scores - or_zero(lse)))
                dweights = self._over_features(dout, value, block)
                dscores = weights * self._only(visible, dweights - delta)
                dbias = None if dbias is None else _add_to_dbias(dbias, dscores, rows, columns)
                if cap is not None:
                    dscores *= self._only(visible, 1 - (products / cap) ** 2)
                return (
                    rows.add(dq, scale * self._over_keys(dscores, key, block)),
                    columns.add(dk, scale * self._over_queries(dscores, query, block)),
                    columns.add(dv, self._over_queries(weights, dout, block)),
                    dbias,
                )

            return _fold_keys(step, gradients, block, band, rows)

        band, scale, cap = block.band(self.options), self.options.scale, self.options.soft_cap
        return _fold(attend, zero_gradients(block, self.options), block.query.shape[1], QUERY_TILE)

    def _scores(self, block: Operands, rows: _Span, columns: _Span, visible: jax.Array) -> Arrays:
        """A tile's scaled and capped products, and those with the bias added and masked."""
        products = self._over_features(rows.take(block.query), columns.take(block.key), block)
        scores = products = capped(products * self.options.scale, self.options.soft_cap)
        if block.bias is not None:
            scores += columns.take(rows.take(block.bias, 2), 3).astype(scores.dtype)
        return products, jnp.where(visible, scores, -jnp.inf)

    def _over_features(self, queries: jax.Array, keys: jax.Array, block: Operands) -> jax.Array:
        """Contracts (B, T, N, H) with (B, S, K, H) to give (B, N, T, S)."""
        product = self._dot("btkgh,bskh->bkgts", _grouped(queries, block, 2), keys, block)
        return lax.collapse(product, 1, 3)

    def _over_keys(self, tile: jax.Array, of_keys: jax.Array, block: Operands) -> jax.Array:
        """Contracts (B, N, T, S) with (B, S, K, H) to give (B, T, N, H)."""
        product = self._dot("bkgts,bskh->btkgh", _grouped(tile, block, 1), of_keys, block)
        return lax.collapse(product, 2, 4)

    def _over_queries(self, tile: jax.Array, of_queries: jax.Array, block: Operands) -> jax.Array:
        """Contracts (B, N, T, S) with (B, T, N, H) to give (B, S, K, H)."""
        operands = _grouped(tile, block, 1), _grouped(of_queries, block, 2)
        return self._dot("bkgts,btkgh->bskh", *operands, block)

    def _dot(self, spec: str, a: jax.Array, b: jax.Array, block: Operands) -> jax.Array:
        """A product in the operands' dtype, summed in the wider one."""
        a, b = a.astype(block.query.dtype), b.astype(block.query.dtype)
        return jnp.einsum(spec, a, b, preferred_element_type=sum_dtype(block.query))

    def _only(self, visible: jax.Array, tile: jax.Array) -> jax.Array:
        """With finite operands, a weight of 0 hides the rest of a tile."""
        return tile


class IsolatingKernel(PortableKernel):
    """A slower kernel, in which a NaN or an infinity reaches only the tokens that see it.

    In the others it reaches the whole tile, since a hidden key's weight of 0 times NaN is NaN.
    """

    def _dot(self, spec: str, a: jax.Array, b: jax.Array, block: Operands) -> jax.Array:
        dot = functools.partial(super()._dot, spec, block=block)
        bad_a, bad_b = ~jnp.isfinite(a), ~jnp.isfinite(b)

        def isolated() -> jax.Array:
            reached = dot(bad_a, jnp.ones_like(b)) + dot(a != 0, bad_b) > 0
            return jnp.where(reached, jnp.nan, dot(jnp.where(bad_a, 0, a), jnp.where(bad_b, 0, b)))

        return lax.cond(bad_a.any() | bad_b.any(), isolated, lambda: dot(a, b))

    def _only(self, visible: jax.Array, tile: jax.Array) -> jax.Array:
        return jnp.where(visible, tile, 0)
