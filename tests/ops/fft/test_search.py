"""Schedules and placements are plain data, so these tests can try every sharding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardwise.ops.fft.result_sharding import destination_dims, result_spec
from shardwise.ops.fft.search import FourStep, LocalFft, Move, cheapest_steps
from shardwise.ops.fft.transform import describe
from shardwise.shardings.specs import block_count

AXIS_SIZES = {"x": 2, "y": 4}
SHAPES = [(8, 16, 24), (100, 100, 50), (8, 3, 6), (8, 12), (4, 6, 8, 2)]


def transform_of(reference, shape):
    return describe(reference, jax.ShapeDtypeStruct(shape, np.float32), None, None, None)


def every_spec(shape):
    specs = set()
    for axes in itertools.permutations(AXIS_SIZES):
        for dims in itertools.product(range(-1, len(shape)), repeat=len(axes)):
            placed = list(zip(axes, dims, strict=True))
            specs.add(tuple(tuple(a for a, h in placed if h == d) for d in range(len(shape))))
    return [spec for spec in sorted(specs) if divides(spec, shape)]


def divides(spec, shape):
    return all(n % block_count(axes, AXIS_SIZES) == 0 for n, axes in zip(shape, spec, strict=True))


def replay(transform, source, target):
    """Checks that the schedule does its job, and returns the kinds of its collectives."""
    spec, done, kinds = source, [], []
    for step in cheapest_steps(transform, source, target, tuple(AXIS_SIZES.items())):
        if isinstance(step, LocalFft):
            assert not any(spec[dim] for dim in step.dims)
            done.append(step.dims)
        elif isinstance(step, FourStep):
            assert spec[step.dim] == step.axes
            done.append((step.dim,))
            kinds += ["all-to-all"] * 3
        else:
            assert isinstance(step, Move)
            assert spec == step.source
            changes = zip(step.source, step.removed_axes, step.target, step.added_axes, strict=True)
            assert all(old + added == new + removed for old, removed, new, added in changes)
            spec = step.target
            if any(step.removed_axes):
                kinds.append("all-to-all" if any(step.added_axes) else "all-gather")
    assert spec == target
    assert tuple(sorted(sum(done, ()))) == transform.dims
    assert not transform.inverse or transform.half in (None, *done[-1])
    return kinds


@pytest.mark.parametrize("shape", SHAPES)
def test_a_complex_round_trip_restores_any_sharding_and_never_gathers(shape):
    forward, inverse = (transform_of(fft, shape) for fft in (jnp.fft.fftn, jnp.fft.ifftn))
    for source in every_spec(shape):
        middle = result_spec(forward, source, AXIS_SIZES)
        assert divides(middle, shape)
        assert result_spec(inverse, middle, AXIS_SIZES) == source
        assert "all-gather" not in replay(forward, source, middle) + replay(inverse, middle, source)


@pytest.mark.parametrize("reference", [jnp.fft.fftn, jnp.fft.ifftn, jnp.fft.rfftn])
def test_every_slab_takes_one_all_to_all_and_pencils_at_most_two(reference):
    transform = transform_of(reference, (8, 16, 24))
    for source in every_spec(transform.shape):
        kinds = replay(transform, source, result_spec(transform, source, AXIS_SIZES))
        assert "all-gather" not in kinds
        assert len(kinds) <= sum(map(bool, source))


@pytest.mark.parametrize("reference", [jnp.fft.fftn, jnp.fft.rfftn, jnp.fft.irfftn])
def test_any_result_sharding_is_reached_gathering_only_the_axes_that_it_lacks(reference):
    transform = transform_of(reference, (8, 12, 6))
    for source in every_spec(transform.shape):
        for target in every_spec(transform.result_shape):
            dropped = set(sum(source, ())) - set(sum(target, ()))
            assert ("all-gather" in replay(transform, source, target)) == bool(dropped)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shift_of_auto_axes_has_room_for_each_axis_and_is_undone_by_the_inverse(shape):
    there, back = (
        destination_dims(transform_of(fft, shape), AXIS_SIZES)
        for fft in (jnp.fft.fftn, jnp.fft.ifftn)
    )
    for dim, size in enumerate(shape):
        assert back[there[dim]] == dim
        assert all(shape[there[dim]] % n == 0 for n in AXIS_SIZES.values() if size % n == 0)
