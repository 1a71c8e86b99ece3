"""Transforms a dimension that stays split, by Cooley and Tukey's factorisation.

With g devices and a length of g × m, device p takes the samples p, p + g, p + 2g and so on, and
transforms those m. Transforms of length g across the devices then finish the job.
"""

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.fft.local import local_fft
from shardwise.ops.fft.moves import merge, split
from shardwise.ops.fft.transform import Transform
from shardwise.shardings.specs import Axes


def four_step(block: jax.Array, transform: Transform, dim: int, axes: Axes) -> jax.Array:
    fft = jnp.fft.ifftn if transform.inverse else jnp.fft.fftn
    count = lax.axis_size(axes)
    length = transform.lengths[dim] // count

    block = _deal(jnp.moveaxis(block, dim, -1), axes)
    block = local_fft(fft, block, [-1], [length], transform.norm)
    real = jnp.finfo(block.dtype).dtype
    turns = lax.axis_index(axes).astype(real) / count * (jnp.arange(length, dtype=real) / length)
    twiddle = jnp.exp((2j if transform.inverse else -2j) * jnp.pi * turns)
    block = split(block * jnp.broadcast_to(twiddle, block.shape), block.ndim - 1, count)

    across = block.ndim - 2
    block = lax.all_to_all(block, axes, across, across)
    block = local_fft(fft, block, [across], [count], transform.norm)
    block = lax.all_to_all(block, axes, across, across)
    return jnp.moveaxis(merge(block, across, length), -1, dim)


def _deal(block: jax.Array, axes: Axes) -> jax.Array:
    """Deals the last dimension's samples out to the devices in turn, like cards."""
    count, device, size = lax.axis_size(axes), lax.axis_index(axes), block.shape[-1]
    last, rounds = block.ndim - 1, -(-size // count)
    block = jnp.pad(block, [(0, 0)] * last + [(0, -size % count)])
    hands = split(block, last, rounds).swapaxes(-1, -2)
    if size % count == 0:
        return merge(lax.all_to_all(hands, axes, last, last), last, size)
    # Each block starts the deal where the one before it stopped, so some hands are a card short.
    hands = jnp.take(hands, (jnp.arange(count) - device * size) % count, axis=last, mode="clip")
    hands = merge(lax.all_to_all(hands, axes, last, last), last, count * rounds)
    dealer, place = jnp.divmod(jnp.arange(size) * count + device, size)
    return jnp.take(hands, dealer * rounds + place // count, axis=last, mode="clip")
