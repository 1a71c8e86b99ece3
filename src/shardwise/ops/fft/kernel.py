"""The FFT's per-device function: local transforms, with collectives between them."""

import jax
import jax.numpy as jnp
from jax import lax

from shardwise._reasons import because
from shardwise.ops.fft.four_step import four_step
from shardwise.ops.fft.local import local_fft
from shardwise.ops.fft.moves import apply_move
from shardwise.ops.fft.search import FourStep, LocalFft, cheapest_steps
from shardwise.ops.fft.transform import Transform
from shardwise.shardings.specs import Spec, to_partition_spec


def transform_block(
    block: jax.Array, transform: Transform, source: Spec, target: Spec
) -> jax.Array:
    """From a block of the operand, sharded as `source`, to the result's, sharded as `target`."""
    axis_sizes = {axis: lax.axis_size(axis) for axes in source + target for axis in axes}
    steps = cheapest_steps(transform, source, target, tuple(axis_sizes.items()))
    innermost = block.ndim - 1
    for index, step in enumerate(steps):
        if isinstance(step, LocalFft):
            block = _transform_whole(block, transform, step.dims)
            innermost = _half_last(transform, step.dims)[-1]
        elif isinstance(step, FourStep):
            with because(f"the FFT transforms dimension {step.dim} while it stays split"):
                block = four_step(block, transform, *step)
            innermost = step.dim
        else:
            following = (s.dims for s in steps[index + 1 :] if isinstance(s, LocalFft))
            upcoming = _half_last(transform, next(following, (block.ndim - 1,)))
            before, after = to_partition_spec(step.source), to_partition_spec(step.target)
            with because(f"the FFT goes from {before} to {after}"):
                block = apply_move(block, step, innermost, upcoming)
            innermost = upcoming[-1]
    return block


def _transform_whole(block: jax.Array, transform: Transform, dims: tuple[int, ...]) -> jax.Array:
    if transform.inverse:
        fft = jnp.fft.irfftn if transform.half in dims else jnp.fft.ifftn
    else:
        fft = jnp.fft.rfftn if transform.half in dims and jnp.isrealobj(block) else jnp.fft.fftn
    axes = _half_last(transform, dims)
    block = local_fft(fft, block, axes, [transform.lengths[dim] for dim in axes], transform.norm)
    # If other dimensions went first, the half dimension has had a full, complex transform.
    return lax.slice_in_dim(block, 0, transform.result_shape[axes[-1]], axis=axes[-1])


def _half_last(transform: Transform, dims: tuple[int, ...]) -> list[int]:
    return sorted(dims, key=lambda dim: dim == transform.half)
