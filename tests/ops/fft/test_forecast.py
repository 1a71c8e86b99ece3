"""On Auto axes under jit, the real transform of pencils takes the route that Explicit axes do."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, make_mesh, put, random

pytestmark = pytest.mark.matrix

BOX, PENCILS, XY = (8, 16, 24), P("x", "y"), ("x", "y")
FIELD = random(*BOX)
REAL_BLOCK, HALF_BLOCK = 8 * 16 * 24 * 4 // 8, 8 * 16 * 13 * 8 // 8
PENCILS_TO_SLAB, SLAB_TO_SLAB = REAL_BLOCK * 3 / 4, HALF_BLOCK * 7 / 8


def sent(fn, *args):
    """The number of all-to-alls and their bytes."""
    report = sw.explain(fn, *args)
    assert set(report.kinds) == {"all-to-all"}
    return sum(collective.count for collective in report.collectives), report.bytes


def ten_steps(fft, a):
    def step(spectrum, _):
        return spectrum + 0.1 * fft.rfftn(jnp.tanh(fft.irfftn(spectrum))), None

    return lax.scan(step, fft.rfftn(a), length=10)[0]


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
def test_a_time_loop_stays_in_slabs(mesh, jit):
    loop, a = jit(partial(ten_steps, sw)), put(FIELD, mesh, PENCILS)
    assert_close(loop(a), ten_steps(jnp.fft, FIELD))
    assert sent(loop, a) == (22, PENCILS_TO_SLAB + 21 * SLAB_TO_SLAB)


def test_the_gradient_of_a_time_loop_sends_what_the_loop_does(mesh):
    def loss(fft, a):
        return jnp.abs(ten_steps(fft, a)[:, :, 0]).sum()

    gradient, a = jax.jit(jax.grad(partial(loss, sw))), put(FIELD, mesh, PENCILS)
    assert_close(gradient(a), jax.grad(partial(loss, jnp.fft))(FIELD), 1e-4)
    assert has_sharding(gradient(a), mesh, PENCILS)
    assert sent(gradient, a) == (44, 2 * (PENCILS_TO_SLAB + 21 * SLAB_TO_SLAB))


@pytest.mark.parametrize(
    ("axis_type", "out_sharding"),
    [(AxisType.Auto, None), (AxisType.Auto, PENCILS), (AxisType.Explicit, PENCILS)],
)
def test_a_round_trip_is_added_to_pencils(axis_type, out_sharding):
    @jax.jit
    def doubled(a):
        return a + sw.irfftn(sw.rfftn(a), out_sharding=out_sharding)

    a = put(FIELD, make_mesh(axis_type, x=2, y=4), PENCILS)
    assert_close(doubled(a), 2 * FIELD)
    assert sent(doubled, a) == (4, 2 * (PENCILS_TO_SLAB + SLAB_TO_SLAB))


@pytest.mark.parametrize(
    ("sizes", "shape", "spec", "axes"),
    [
        ({"x": 4, "y": 2}, BOX, PENCILS, (0, 1, 2)),
        ({"x": 2, "y": 4}, BOX, P("y", "x"), (1, 0, 2)),
        ({"x": 2, "y": 4}, (6, 16, 8), P(None, "x", "y"), (1, 2, 0)),
        ({"x": 2, "y": 4}, BOX, P(None, "y"), (0, 1, 2)),
        ({"x": 2, "y": 4}, (4, *BOX), P("y", "x"), (1, 2, 3)),
        ({"x": 2, "y": 2, "z": 2}, (4, *BOX), P("z", "x", "y"), (1, 2, 3)),
        ({"x": 2, "y": 2, "z": 2}, BOX, P("x", ("y", "z")), (0, 1, 2)),
    ],
)
def test_auto_axes_send_what_explicit_ones_do(sizes, shape, spec, axes):
    values, transform = random(*shape), jax.jit(partial(sw.rfftn, axes=axes))
    auto, explicit = (
        put(values, make_mesh(kind, **sizes), spec) for kind in (AxisType.Auto, AxisType.Explicit)
    )
    assert_close(transform(auto), jnp.fft.rfftn(values, axes=axes))
    assert sent(transform, auto) == sent(transform, explicit)


def test_a_dimension_that_the_whole_mesh_does_not_divide_keeps_the_pencils():
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    a = put(random(12, 16, 24), mesh, PENCILS)
    assert_close(spectrum := jax.jit(sw.rfftn)(a), jnp.fft.rfftn(random(12, 16, 24)))
    assert has_sharding(spectrum, mesh, P("y", "x"))


def test_the_forecasts_take_no_memory():
    def temporaries(**options):
        a = put(FIELD, make_mesh(AxisType.Auto, x=2, y=4), PENCILS)
        compiled = jax.jit(partial(sw.rfftn, **options)).lower(a).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries() == temporaries(out_sharding=P(None, XY))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, a: jax.jvp(f, (a,), (a * a,)),
        lambda f, a: jax.linear_transpose(f, a)(f(a)),
        lambda f, a: jax.jvp(jax.grad(lambda a: (jnp.abs(f(a)) ** 4).sum()), (a,), (a,)),
        lambda f, a: jax.vmap(f, 1)(jnp.stack([a, -a, 2 * a], 1)),
    ],
    ids=["jvp", "transposition", "second derivative", "vmap"],
)
def test_transformations(transform):
    a = put(FIELD, make_mesh(AxisType.Auto, x=2, y=4), PENCILS)
    assert_close(jax.jit(partial(transform, sw.rfftn))(a), transform(jnp.fft.rfftn, FIELD))
