"""One Fourier transform of a whole array, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Transform:
    shape: Ints
    result_shape: Ints
    dims: Ints  # those transformed, in ascending order
    half: int | None  # in a real transform, the dimension that keeps half of its frequencies
    lengths: Ints  # of the signal along each dimension, as `s` crops or pads it
    inverse: bool
    norm: str | None


@lru_cache(maxsize=1024)
def describe(
    reference: Callable[..., jax.Array],
    operand: jax.ShapeDtypeStruct,
    s: Ints | None,
    axes: Ints | None,
    norm: str | None,
) -> Transform:
    """The transform that `reference`, a function of `jnp.fft`, would make. It raises the errors."""
    result = jax.eval_shape(lambda a: reference(a, s, axes, norm), operand)
    if axes is None:
        axes = tuple(range(-(operand.ndim if s is None else len(s)), 0))
    dims = [axis % operand.ndim for axis in axes]
    half = dims[-1] if dims and reference in (jnp.fft.rfftn, jnp.fft.irfftn) else None
    lengths = list(result.shape)
    if half is not None and reference is jnp.fft.rfftn:
        lengths[half] = operand.shape[half] if s is None else s[-1]
    inverse = reference in (jnp.fft.ifftn, jnp.fft.irfftn)
    return Transform(
        operand.shape, result.shape, tuple(sorted(dims)), half, tuple(lengths), inverse, norm
    )
