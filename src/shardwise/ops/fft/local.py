"""Transforms dimensions that are whole on this device."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from shardwise.partitioning.tracing.context import exporting


def local_fft(
    fft: Callable[..., jax.Array],
    block: jax.Array,
    dims: Sequence[int],
    lengths: Sequence[int],
    norm: str | None,
) -> jax.Array:
    """`fft(block, lengths, dims, norm)`, for a function of `jnp.fft`."""
    trailing = range(block.ndim - len(dims), block.ndim)
    block = _row_major(jnp.moveaxis(block, dims, trailing))
    block = fft(block, lengths if all(lengths) else None, trailing, norm)
    return jnp.moveaxis(_row_major(block), trailing, dims)


def _row_major(block: jax.Array) -> jax.Array:
    """Pins the layout: XLA's CPU FFT needs row-major, but inherits a later all-gather's layout."""
    if exporting.get():  # jax.export refuses layout constraints
        return block
    layout = Layout(major_to_minor=tuple(range(block.ndim)))
    return lax.platform_dependent(
        block, cpu=lambda block: with_layout_constraint(block, layout), default=lambda block: block
    )
