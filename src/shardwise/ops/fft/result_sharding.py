"""Where the mesh axes of a transform's operand go in its result."""

from collections.abc import Iterator

from shardwise.ops.fft.transform import Transform
from shardwise.shardings.specs import Axes, AxisSizes, Spec, block_count


def result_spec(transform: Transform, source: Spec, axis_sizes: AxisSizes) -> Spec:
    """The result's sharding, given the operand's: the first candidate that divides it evenly."""

    def divides(axes: Axes, dim: int) -> bool:
        return transform.result_shape[dim] % block_count(axes, axis_sizes) == 0

    batch = tuple(() if dim in transform.dims else axes for dim, axes in enumerate(source))
    for placed in _candidates(transform, source, axis_sizes):
        if all(divides(axes, dim) for dim, axes in placed.items()):
            return tuple(placed.get(dim, axes) for dim, axes in enumerate(batch))

    spec = list(batch)
    preferred_dims = sorted(range(len(spec)), key=lambda dim: dim not in transform.dims)
    for axis in (axis for dim in transform.dims for axis in source[dim]):
        to = next((dim for dim in preferred_dims if divides((*spec[dim], axis), dim)), None)
        if to is not None:
            spec[to] += (axis,)
    return tuple(spec)


def _candidates(
    transform: Transform, source: Spec, axis_sizes: AxisSizes
) -> Iterator[dict[int, Axes]]:
    """Ways to place the axes of the transformed dimensions, the best first."""
    dims = transform.dims
    if transform.half is not None:
        first = next((dim for dim in dims if block_count(source[dim], axis_sizes) > 1), -1)
        all_axes = tuple(axis for dim in dims for axis in source[dim])
        preferred_dims = sorted(dims, key=lambda dim: dim <= first)
        yield from ({dim: all_axes} for dim in preferred_dims if dim != transform.half)
    # The inverse tries the same shifts the other way, so a round trip restores the sharding.
    for places in range(1, len(dims) + 1):
        yield {to: source[dim] for dim, to in _shift(dims, places, transform.inverse).items()}


def destination_dims(transform: Transform, axis_sizes: AxisSizes) -> dict[int, int]:
    """Maps each operand dimension to the result dimension that gets its mesh axes.

    This serves when the operand's sharding is not known yet. So axes shift only among dimensions
    whose sizes the same mesh axes divide.
    """
    cycles: dict[frozenset[str], tuple[int, ...]] = {}
    for dim in transform.dims:
        sizes = transform.shape[dim], transform.result_shape[dim]
        dividing = frozenset(a for a, n in axis_sizes.items() if sizes[0] % n == sizes[1] % n == 0)
        if dim != transform.half:
            cycles[dividing] = (*cycles.get(dividing, ()), dim)
    found = {dim: dim for dim in range(len(transform.shape)) if dim not in transform.dims}
    for cycle in cycles.values():
        found |= _shift(cycle, 1, transform.inverse)
    return found


def _shift(dims: tuple[int, ...], places: int, inverse: bool) -> dict[int, int]:
    step = places if inverse else -places
    return {dim: dims[(index + step) % len(dims)] for index, dim in enumerate(dims)}
