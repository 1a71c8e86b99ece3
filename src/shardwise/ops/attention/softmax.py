"""Merges the results of attention over disjoint sets of keys, on one device or across several."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.attention.kernels.arrays import or_zero
from shardwise.ops.attention.kernels.base import Attended
from shardwise.shardings.specs import Axes


class PartialSoftmax(NamedTuple):
    """Attention over some keys is `weighted / total`. Both sums are divided by `exp(peak)`."""

    weighted: jax.Array
    peak: jax.Array
    total: jax.Array

    @classmethod
    def of(cls, result: Attended) -> "PartialSoftmax":
        return cls(result.out * result.total[..., None], result.peak, result.total)

    def normalized(self) -> Attended:
        total = jnp.where(self.total == 0, 1, self.total)
        return Attended(self.weighted / total[..., None], self.peak, total)

    def merge(self, other: "PartialSoftmax") -> "PartialSoftmax":
        peak = jnp.maximum(self.peak, other.peak)
        weighted, total = map(jnp.add, self._rescaled(peak), other._rescaled(peak))
        return PartialSoftmax(weighted, peak, total)

    def merge_over(self, axes: Axes, *, packed: bool = False) -> "PartialSoftmax":
        """Merges across devices. `packed` copies both sums into one array, for one all-reduce."""
        if not axes:
            return self
        peak = lax.pmax(lax.stop_gradient(self.peak), axes)
        weighted, total = self._rescaled(peak)
        if packed:
            sums = lax.psum(jnp.concatenate([weighted, total[..., None]], axis=-1), axes)
            return PartialSoftmax(sums[..., :-1], peak, sums[..., -1])
        weighted, total = lax.psum((weighted, total), axes)
        return PartialSoftmax(weighted, peak, total)

    def _rescaled(self, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        factor = jnp.exp(self.peak - or_zero(peak))
        return self.weighted * factor[..., None], self.total * factor
