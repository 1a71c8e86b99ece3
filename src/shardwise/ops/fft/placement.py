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
    homes = sorted(range(len(spec)), key=lambda dim: dim not in transform.dims)
    for axis in (axis for dim in transform.dims for axis in source[dim]):
        home = next((dim for dim in homes if divides((*spec[dim], axis), dim)), None)
        if home is not None:
            spec[home] += (axis,)
    return tuple(spec)


def _candidates(
    transform: Transform, source: Spec, axis_sizes: AxisSizes
) -> Iterator[dict[int, Axes]]:
    """Ways to place the axes of the transformed dimensions, the best first."""
    dims = transform.dims
    if transform.half is not None:
        first = next((dim for dim in dims if block_count(source[dim], axis_sizes) > 1), -1)
        stack = tuple(axis for dim in dims for axis in source[dim])
        homes = sorted(dims, key=lambda dim: dim <= first)
        yield from ({dim: stack} for dim in homes if dim != transform.half)
    # Shifting on until it fits is undone by shifting back until it fits, so round trips return.
    for places in range(1, len(dims) + 1):
        yield {to: source[dim] for dim, to in _shift(dims, places, transform.inverse).items()}


def destinations(transform: Transform, axis_sizes: AxisSizes) -> dict[int, int]:
    """For each dimension, the result's that takes its axes, whichever they turn out to be.

    Axes shift only among dimensions that the same mesh axes divide, so they find room.
    """
    rings: dict[frozenset[str], tuple[int, ...]] = {}
    for dim in transform.dims:
        sizes = transform.shape[dim], transform.result_shape[dim]
        dividing = frozenset(a for a, n in axis_sizes.items() if sizes[0] % n == sizes[1] % n == 0)
        if dim != transform.half:
            rings[dividing] = (*rings.get(dividing, ()), dim)
    found = {dim: dim for dim in range(len(transform.shape)) if dim not in transform.dims}
    for ring in rings.values():
        found |= _shift(ring, 1, transform.inverse)
    return found


def _shift(dims: tuple[int, ...], places: int, inverse: bool) -> dict[int, int]:
    step = places if inverse else -places
    return {dim: dims[(index + step) % len(dims)] for index, dim in enumerate(dims)}
