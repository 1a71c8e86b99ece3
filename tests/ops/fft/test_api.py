import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, make_mesh, put, random, traffic

pytestmark = pytest.mark.matrix

BOX = (8, 16, 24)
XY = ("x", "y")
PENCILS = P("x", "y", None)


def operand(name, shape):
    return random(*shape, dtype=np.float32 if name == "rfftn" else np.complex64)


def run(name, mesh, shape, spec, out_sharding=None, **options):
    """The jitted transform's result, checked against NumPy's, and its report."""
    values = operand(name, shape)
    transform = jax.jit(partial(getattr(sw, name), out_sharding=out_sharding, **options))
    a = put(values, mesh, spec)
    result = transform(a)
    last = range(-len(options.get("s", shape)), 0)
    assert_close(result, getattr(np.fft, name)(values, **{"axes": last, **options}))
    assert result.dtype == (np.float32 if name == "irfftn" else np.complex64)
    return result, traffic(transform, a)


def all_to_alls(report):
    assert set(report.kinds) <= {"all-to-all"}
    return len(report.kinds)


@pytest.fixture
def explicit_mesh():
    return make_mesh(AxisType.Explicit, x=2, y=4)


@pytest.fixture
def auto_mesh():
    return make_mesh(AxisType.Auto, x=2, y=4)


@pytest.mark.parametrize(
    ("name", "shape", "spec", "axes", "result_spec", "count"),
    [
        ("fftn", BOX, P(("y", "x")), (0, 1, 2), P(None, None, ("y", "x")), 1),
        ("fftn", BOX, P(None, None, "y"), (0, 1, 2), P(None, "y"), 1),
        ("fftn", (32, 8, 48), PENCILS, (0, 1, 2), P("y", None, "x"), 2),
        ("ifftn", BOX, PENCILS, (2, -3, 1), P(None, "x", "y"), 2),
        ("fftn", BOX, PENCILS, (-1,), PENCILS, 0),
        ("fftn", BOX, PENCILS, (1, 2), P("x", None, "y"), 1),
        ("fftn", (8, 12), P("x", "y"), (0, 1), P("y", "x"), 3),
        ("fftn", (8, 12), P(None, "y"), (1,), P(None, "y"), 2),
        ("rfftn", BOX, P(XY), (0, 1, 2), P(None, XY), 1),
        ("irfftn", (8, 16, 7), P(None, XY), (0, 1, 2), P(XY), 1),
        ("rfftn", (8, 12), P("y"), (0, 1), P("y"), 2),
    ],
)
def test_values_sharding_and_cost(mesh, name, shape, spec, axes, result_spec, count):
    result, report = run(name, mesh, shape, spec, axes=axes)
    assert has_sharding(result, mesh, result_spec)
    assert all_to_alls(report) == count


def test_round_trip_restores_pencils_with_no_extra_step(mesh):
    a = put(operand("fftn", BOX), mesh, PENCILS)
    round_trip = jax.jit(lambda a: sw.ifftn(sw.fftn(a)))
    assert_close(round_trip(a), a)
    assert has_sharding(round_trip(a), mesh, PENCILS)
    report = sw.explain(round_trip, a)
    assert all_to_alls(report) == 4
    assert report.bytes == 2 * (a.nbytes // 8) * (1 / 2 + 3 / 4)
    assert "the FFT goes from" in report.collectives[0].reason


def test_real_pencils_take_two_all_to_alls(mesh):
    result, report = run("rfftn", mesh, BOX, PENCILS)
    assert all_to_alls(report) == 2
    assert has_sharding(result, mesh, P(None, XY))


@pytest.mark.parametrize(
    ("name", "shape", "spec", "wanted", "kinds"),
    [
        ("rfftn", BOX, PENCILS, P(None, XY), ["all-to-all"] * 2),
        ("irfftn", (8, 16, 13), P(None, XY), PENCILS, ["all-to-all"] * 2),
        ("rfftn", BOX, P(None, None, XY), P(XY), ["all-to-all"]),
        ("fftn", BOX, PENCILS, P(None, None, XY), ["all-to-all"]),
        ("fftn", BOX, PENCILS, PENCILS, ["all-to-all"] * 2),
        ("fftn", BOX, PENCILS, P(), ["all-gather"]),
        ("fftn", BOX, P(), PENCILS, []),
    ],
)
def test_out_sharding(mesh, name, shape, spec, wanted, kinds):
    result, report = run(name, mesh, shape, spec, out_sharding=wanted)
    assert has_sharding(result, mesh, wanted)
    assert report.kinds == kinds


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn"])
def test_sizes_that_the_axes_do_not_all_divide(mesh, axis_type, name):
    _, report = run(name, mesh, (20, 20, 10), PENCILS)
    assert all_to_alls(report) in ((2, 3) if axis_type == AxisType.Auto else (2,))


def test_real_transform_with_its_last_dimension_split(mesh, axis_type):
    _, report = run("rfftn", mesh, BOX, P(None, "x", "y"))
    assert ("all-gather" in report.kinds) == (axis_type == AxisType.Auto)


@pytest.mark.parametrize(
    ("name", "size", "spec", "options"),
    [
        ("fftn", 4096, P(XY), {}),
        ("ifftn", 88, P(("y", "x")), {"norm": "ortho"}),
        ("fftn", 20, P("y"), {"s": (44,)}),
    ],
)
def test_one_long_dimension_stays_split(mesh, name, size, spec, options):
    result, report = run(name, mesh, (size,), spec, **options)
    assert has_sharding(result, mesh, spec)
    assert all_to_alls(report) == 3


def test_every_dimension_split(axis_type):
    mesh = make_mesh(axis_type, x=2, y=2, z=2)
    result, report = run("fftn", mesh, (4, 6, 10), P("x", "y", "z"))
    assert has_sharding(result, mesh, P("y", "z", "x"))
    assert all_to_alls(report) <= 3


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fftn", BOX, {"s": (12, 8, 30), "norm": "ortho"}),
        ("ifftn", BOX, {"s": (5, 7), "norm": "forward"}),
        ("rfftn", BOX, {"s": (9, 32), "axes": (2, 0), "norm": "forward"}),
        ("irfftn", BOX, {"s": (8, 11, 4), "axes": (0, 2, 1), "norm": "ortho"}),
        ("fftn", (2, 4, 3, 5, 4), {}),
        ("irfftn", (4, 8, 2, 3), {}),
    ],
)
def test_options_and_ranks(mesh, name, shape, options):
    run(name, mesh, shape, P("x", "y"), **options)


def test_mesh_axes_of_size_one_cost_nothing(axis_type):
    _, report = run("rfftn", make_mesh(axis_type, x=1, y=8), BOX, PENCILS)
    assert all_to_alls(report) == 1


def test_eager_calls_know_the_sharding_on_any_mesh(mesh):
    values = operand("rfftn", BOX)
    with jax.set_mesh(mesh):
        spectrum = sw.rfftn(put(values, mesh, PENCILS))
    assert has_sharding(spectrum, mesh, P(None, XY))
    assert_close(spectrum, np.fft.rfftn(values))


def test_double_precision(mesh):
    values = random(8, 40, dtype=np.float64)
    with jax.enable_x64():
        spectrum = jax.jit(sw.rfftn)(put(values, mesh, P("y")))
        line = jax.jit(sw.fftn)(put(values.ravel(), mesh, P(XY)))
    assert spectrum.dtype == line.dtype == np.complex128
    assert_close((spectrum, line), (np.fft.rfftn(values), np.fft.fft(values.ravel())), 1e-13)


@pytest.mark.parametrize(
    ("name", "shape", "spec", "options"),
    [
        ("fftn", BOX, PENCILS, {}),
        ("rfftn", BOX, PENCILS, {}),
        ("irfftn", (8, 16, 5), P(None, XY), {"s": (8, 16, 9), "out_sharding": PENCILS}),
        ("ifftn", (24,), P("y"), {}),
    ],
)
def test_gradient_agrees_and_sends_no_more(mesh, name, shape, spec, options):
    values = operand(name, shape)
    transform = partial(getattr(sw, name), **options)
    reference = partial(getattr(jnp.fft, name), s=options.get("s"))

    def pull_back(transform, a, cotangent):
        return jax.vjp(transform, a)[1](cotangent)[0]

    a = put(values, mesh, spec)
    forward, backward = jax.jit(transform), jax.jit(partial(pull_back, transform))
    result = forward(a)
    cotangent = random(*result.shape, dtype=result.dtype, seed=1)
    arguments = a, jax.device_put(cotangent, result.sharding)
    expected = jax.jit(partial(pull_back, reference))(values, cotangent)
    assert_close(backward(*arguments), expected)
    assert has_sharding(backward(*arguments), mesh, spec)
    assert traffic(backward, *arguments).bytes <= traffic(forward, a).bytes


def test_jvp_and_transposition(mesh):
    values, tangent = random(8, 12), random(8, 12, seed=1)

    def derivatives(fft, a, da):
        spectrum, change = jax.jvp(fft.rfftn, (a,), (da,))
        return change, jax.linear_transpose(fft.rfftn, a)(spectrum)

    arguments = put(values, mesh, P("y")), put(tangent, mesh, P("y"))
    expected = jax.jit(partial(derivatives, jnp.fft))(values, tangent)
    assert_close(jax.jit(partial(derivatives, sw))(*arguments), expected)


def test_gradient_of_a_filter(mesh):
    values, gain = random(*BOX), random(8, 16, 13)

    def loss(fft, a):
        return jnp.sum(fft.irfftn(fft.rfftn(a) * gain) ** 2)

    gradient = jax.jit(jax.grad(partial(loss, sw)))
    a = put(values, mesh, P(XY))
    assert_close(gradient(a), jax.jit(jax.grad(partial(loss, jnp.fft)))(values))
    assert all_to_alls(traffic(gradient, a)) == 4


def test_vmap_over_a_split_dimension(mesh):
    values = operand("fftn", (8, 6, 12))
    a = put(values, mesh, P("y", "x"))
    batched = jax.jit(jax.vmap(sw.fftn, in_axes=1, out_axes=1))
    assert_close(batched(a), np.fft.fftn(values, axes=(0, 2)))
    assert [collective.axes for collective in sw.explain(batched, a).collectives] == [("y",)]


def test_a_gather_after_the_transform_leaves_its_layout_alone(auto_mesh):
    values = operand("fftn", (4, 8, 6))

    def gathered(block):
        return jax.lax.all_gather(sw.fftn(block, axes=(2,)), "y", axis=1, tiled=True)

    mapped = jax.shard_map(
        gathered, mesh=auto_mesh, in_specs=P(None, "y"), out_specs=P(), check_vma=False
    )
    assert_close(jax.jit(mapped)(values), np.fft.fft(values))


@pytest.mark.parametrize(
    ("name", "a", "options"),
    [
        ("fftn", np.arange(6).reshape(2, 3), {}),
        ("rfftn", np.array([True, False, True]), {}),
        ("irfftn", np.ones((2, 3), np.float32), {}),
        ("ifftn", np.ones((2, 3), np.float32), {"axes": ()}),
        ("rfftn", np.ones((0, 3), np.float32), {"axes": [1]}),
        ("fftn", np.ones((0, 3), np.float32), {}),
        ("fftn", 2.0, {}),
    ],
)
def test_unusual_operands_on_one_device(name, a, options):
    result, expected = (getattr(fft, name)(a, **options) for fft in (sw, jnp.fft))
    assert result.dtype == expected.dtype
    assert_close(result, expected)


@pytest.mark.parametrize(
    ("name", "a", "options"),
    [
        ("fftn", np.ones((2, 3)), {"axes": (0, 0)}),
        ("fftn", np.ones((2, 3)), {"axes": (0, -2)}),
        ("fftn", np.ones((2, 3)), {"axes": (2,)}),
        ("fftn", np.ones((2, 3)), {"axes": 0}),
        ("ifftn", np.ones((2, 3)), {"s": (2,), "axes": (0, 1)}),
        ("ifftn", np.ones((2, 3)), {"s": (0, 3)}),
        ("irfftn", np.ones((2, 3)), {"s": (2.5, 3)}),
        ("fftn", np.ones((2, 3)), {"norm": "unit"}),
        ("rfftn", np.ones((2, 3), np.complex64), {}),
        ("rfftn", np.ones((2, 3), jnp.bfloat16), {}),
        ("fftn", [1.0, 2.0], {}),
    ],
)
def test_bad_arguments_raise_what_jax_raises(name, a, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        getattr(jnp.fft, name)(a, **options)
    with pytest.raises(expected.type):
        getattr(sw, name)(a, **options)


def test_out_sharding_must_divide_the_half_dimension(explicit_mesh):
    with pytest.raises(ValueError, match="size of 13 into 2 blocks"):
        sw.rfftn(put(random(*BOX), explicit_mesh, PENCILS), out_sharding=P(None, "y", "x"))


@pytest.mark.parametrize("name", ["fftn", "rfftn"])
def test_on_512_devices_no_array_is_much_larger_than_a_block(name):
    mesh = AbstractMesh((16, 32), XY, (AxisType.Explicit,) * 2)
    a = jax.ShapeDtypeStruct((2048,) * 3, np.float32, sharding=NamedSharding(mesh, PENCILS))
    text = jax.jit(getattr(sw, name)).trace(a).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("stablehlo.all_to_all") == 2
    shapes = {tuple(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    local = shapes - {a.shape, (2048, 2048, 1025)}
    assert 2048**3 / 512 <= max(map(math.prod, local)) <= 2048**3 / 512 * 1.01
