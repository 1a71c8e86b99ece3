"""The collectives of a per-device function: a plan's reshard steps, and the kernel's permutes."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from shardwise.partitioning.planning.resharding import Digits, ReshardStep, device_count, digits_of
from shardwise.shardings.specs import AxisSizes


def reshard(block: jax.Array, steps: Iterable[ReshardStep], axis_sizes: AxisSizes) -> jax.Array:
    """Runs the steps on one device's block, in a region that is manual over `axis_sizes`."""
    for step in steps:
        block = _run(block, step, axis_sizes)
    return block


def permute_in_mesh_order(equation: JaxprEqn, axis_sizes: AxisSizes) -> JaxprEqn | None:
    """A `ppermute` with its axes sorted and its pairs renumbered. None for any other equation.

    `axis_index` numbers devices in the order of the axes given. `ppermute` takes only the mesh's
    order: JAX 0.10 ignores any other, and later versions raise.
    """
    axes = equation.params.get("axis_name", ()) if "perm" in equation.params else ()
    ordered = tuple(axis for axis in axis_sizes if axis in axes)
    if ordered == axes or len(ordered) < len(axes):
        return None
    shape = [axis_sizes[axis] for axis in ordered]
    numbers = np.arange(np.prod(shape)).reshape(shape).transpose([*map(ordered.index, axes)])
    pairs = numbers.take(equation.params["perm"], mode="wrap").tolist()
    changes = {"axis_name": ordered, "perm": tuple(map(tuple, pairs))}
    return equation.replace(params=equation.params | changes)


def _devices_in_order(digits: Digits, axis_sizes: AxisSizes) -> np.ndarray:
    """A row for each group of devices that differ only in `digits`, counting through them."""
    every = [digit for axis, size in axis_sizes.items() for digit in digits_of(axis, size)]
    order = [digit for digit in every if digit not in digits] + list(digits)
    devices = np.arange(device_count(every)).reshape([digit.size for digit in every])
    return devices.transpose([every.index(digit) for digit in order]).reshape(
        -1, device_count(digits)
    )


def _run(block: jax.Array, step: ReshardStep, axis_sizes: AxisSizes) -> jax.Array:
    if block.size == 0:  # XLA refuses some collectives of nothing
        count = device_count(step.digits)
        shape = [
            size * (count if dim == step.leaves else 1) // (count if dim == step.joins else 1)
            for dim, size in enumerate(block.shape)
        ]
        return lax.full_like(block, 0, shape=shape)
    if block.dtype == bool and step.kind in ("all-reduce", "reduce-scatter"):
        return _run(block.astype(jnp.int32), step, axis_sizes) > 0
    names = tuple(axis_sizes)
    if step.kind == "all-reduce":
        return lax.psum(block, tuple(dict.fromkeys(digit.axis for digit in step.digits)))
    if step.kind == "permute":
        senders, receivers = (
            _devices_in_order(sum(spec, ()), axis_sizes).ravel().tolist()
            for spec in (step.before, step.after)
        )
        return lax.ppermute(block, names, list(zip(senders, receivers, strict=True)))

    groups = _devices_in_order(step.digits, axis_sizes).tolist()
    if step.leaves is not None and step.joins is not None:
        return lax.all_to_all(
            block, names, step.joins, step.leaves, axis_index_groups=groups, tiled=True
        )
    if step.leaves is not None:
        return lax.all_gather(block, names, axis=step.leaves, axis_index_groups=groups, tiled=True)
    assert step.joins is not None
    if step.kind == "reduce-scatter":
        return lax.psum_scatter(
            block, names, scatter_dimension=step.joins, axis_index_groups=groups, tiled=True
        )
    index: jax.Array | int = 0
    for digit in step.digits:
        index = index * digit.size + lax.axis_index(digit.axis) // digit.stride % digit.size
    size = block.shape[step.joins] // device_count(step.digits)
    return lax.dynamic_slice_in_dim(block, index * size, size, step.joins)
