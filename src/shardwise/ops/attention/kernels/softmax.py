"""The result of attention over some keys, and how results over disjoint sets of keys merge."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.shardings.specs import Axes


class Attended(NamedTuple):
    """Attention over some keys. Each query's log-sum-exp over them is `peak + log(total)`.

    The two are kept apart because a bias of -1e9 makes `peak` so large that adding to it does
    nothing. `peak` is the highest score, or near it. A fully masked query has 0, -inf and 1.
    """

    out: jax.Array
    peak: jax.Array
    total: jax.Array

    @classmethod
    def of_sums(cls, weighted: jax.Array, peak: jax.Array, total: jax.Array) -> "Attended":
        """From the sums of the weighted values and of the weights, both divided by `exp(peak)`."""
        total = jnp.where(total == 0, 1, total)
        return cls(weighted / total[..., None], peak, total)

    @classmethod
    def fully_masked(cls, query: jax.Array, value: jax.Array) -> "Attended":
        total = jnp.ones(query.shape[:-1], sum_dtype(query))
        return cls(jnp.zeros((*total.shape, value.shape[-1]), total.dtype), -jnp.inf * total, total)

    def merge(self, other: "Attended") -> "Attended":
        peak = jnp.maximum(self.peak, other.peak)
        weighted, total = map(jnp.add, self._sums(peak), other._sums(peak))
        return self.of_sums(weighted, peak, total)

    def merge_over(self, axes: Axes) -> "Attended":
        """Merges across devices. Both sums go in one array, for one all-reduce."""
        if not axes:
            return self
        peak = lax.pmax(lax.stop_gradient(self.peak), axes)
        weighted, total = self._sums(peak)
        sums = lax.psum(jnp.concatenate([weighted, total[..., None]], axis=-1), axes)
        return self.of_sums(sums[..., :-1], peak, sums[..., -1])

    def term_of_merge(self, axes: Axes) -> "Attended":
        """`merge_over`, but `out` has yet to be summed, which a reduce-scatter may then do."""
        if not axes:
            return self
        peak = lax.pmax(lax.stop_gradient(self.peak), axes)
        weighted, total = self._sums(peak)
        return self.of_sums(weighted, peak, lax.psum(total, axes))

    def _sums(self, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = self.total * jnp.exp(self.peak - or_zero(peak))
        return self.out * total[..., None], total


def sum_dtype(query: jax.Array) -> jnp.dtype:
    """The dtype of the kernels' sums and results: at least float32."""
    return jnp.dtype(jnp.float64 if query.dtype == jnp.float64 else jnp.float32)


def or_zero(peak: jax.Array) -> jax.Array:
    """Replaces the -inf of a fully masked query with 0, so that `score - peak` is not NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)
