"""Combines the devices' partial results by a maximum, a minimum or a log-sum-exp."""

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.shardings.specs import Axes


def all_reduce(partial: jax.Array, axes: Axes, reduction: str) -> jax.Array:
    if reduction == "logsumexp":
        return logsumexp_with_error(partial, axes)[0]
    extreme = lax.pmax if reduction == "max" else lax.pmin
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        return extreme(partial, axes)
    # XLA's all-reduce of floats drops a NaN. So reduce integers in the same order, with NaN to win.
    floats = partial.astype(jnp.float32) if partial.dtype.itemsize < 2 else partial
    integers = jnp.iinfo(f"int{8 * floats.dtype.itemsize}")

    def reverse_negatives(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ integers.max, bits)

    ordered = reverse_negatives(lax.bitcast_convert_type(floats, integers.dtype))
    nan = integers.max if reduction == "max" else integers.min
    winner = extreme(jnp.where(jnp.isnan(floats), nan, ordered), axes)
    return lax.bitcast_convert_type(reverse_negatives(winner), floats.dtype).astype(partial.dtype)


def logsumexp_with_error(partial: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The log-sum-exp, and what rounding took from it.

    In a row filled with -1e9 that is all of `log(device count)`, which the gradient needs.
    """
    partial = rounded(partial)
    largest = lax.pmax(lax.stop_gradient(partial), axes)
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    logarithm = jnp.log(lax.psum(jnp.exp(partial - shift), axes))
    result = rounded(shift + logarithm)
    error = jnp.where(jnp.isfinite(result), shift - result + logarithm, 0)
    return result, lax.stop_gradient(error)


def rounded(x: jax.Array) -> jax.Array:
    """`x` in the precision of its dtype. XLA may otherwise keep more bits for some of its uses."""
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)
