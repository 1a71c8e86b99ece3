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

    block = _block_to_cyclic(jnp.moveaxis(block, dim, -1), axes)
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


def _block_to_cyclic(block: jax.Array, axes: Axes) -> jax.Array:
    """Sends sample `n` of the last dimension to device `n % count`."""
    count, device, size = lax.axis_size(axes), lax.axis_index(axes), block.shape[-1]
    last, piece_size = block.ndim - 1, -(-size // count)
    block = jnp.pad(block, [(0, 0)] * last + [(0, -size % count)])
    pieces = split(block, last, piece_size).swapaxes(-1, -2)
    if size % count == 0:
        return merge(lax.all_to_all(pieces, axes, last, last), last, size)
    # A block's first sample goes to device `device * size % count`, and some pieces end in padding.
    pieces = jnp.take(pieces, (jnp.arange(count) - device * size) % count, axis=last, mode="clip")
    pieces = merge(lax.all_to_all(pieces, axes, last, last), last, count * piece_size)
    sender, offset = jnp.divmod(jnp.arange(size) * count + device, size)
    return jnp.take(pieces, sender * piece_size + offset // count, axis=last, mode="clip")
