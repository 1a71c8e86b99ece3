"""Ops with `halo` and `result_halo`: their values, their derivatives and what they send."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import (
    assert_close,
    has_sharding,
    kinds,
    make_mesh,
    pulled_back,
    put,
    random,
    traffic,
)
from tests.partitioning.halo_reference import BOUNDARIES, fold, pad, spread, stencil

pytestmark = pytest.mark.matrix

PERMUTE = "collective-permute"
SHAPE, PENCILS = (16, 24, 5), P("x", "y")
UNEVEN, WIDE = [(2, 1), (1, 3), (1, 1)], [(9, 17), (13, 0), (0, 7)]


def smoothing(widths, boundary="periodic"):
    halo = dict(zip("ijk", widths, strict=True))

    @sw.partitioned("i j k -> i j k", halo=halo, boundary=boundary)
    def smooth(u):
        return stencil(u, widths)

    return smooth


def spreading(widths, boundary="periodic"):
    halo = dict(zip("ijk", widths, strict=True))

    @sw.partitioned("i j k -> i j k", result_halo=halo, boundary=boundary)
    def scatter(u):
        return spread(u, widths, jnp)

    return scatter


def smoothed(u, widths, boundaries=("periodic",) * 3):
    return stencil(pad(u, widths, boundaries), widths)


def scattered(u, widths, boundaries=("periodic",) * 3):
    return fold(spread(u, widths, np), widths, boundaries)


def halo_bytes(block, widths):
    """A float32 block's halo with its corners, along the dimensions that have `widths`."""
    padded = [size + sum(width) for size, width in zip(block, widths, strict=True)]
    return 4 * (math.prod(padded) - math.prod(block))


def test_the_kernel_gets_the_neighbours_cells_and_the_corners(mesh):
    @sw.partitioned("i j -> i j a b", halo={"i": (1, 0), "j": 1})
    def windows(u):
        rows, columns = u.shape[0] - 1, u.shape[1] - 2
        shifted = [[u[a : a + rows, b : b + columns] for b in range(3)] for a in range(2)]
        return jnp.array(shifted).transpose(2, 3, 0, 1)

    found = np.asarray(windows(put(np.arange(32).reshape(4, 8), mesh, PENCILS)))
    assert found[2, 2].tolist() == [[9, 10, 11], [17, 18, 19]]  # the 9 is on a diagonal neighbour
    assert found[0, 7].tolist() == [[30, 31, 24], [6, 7, 0]]


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("widths", [UNEVEN, WIDE], ids=["uneven", "wide"])
def test_one_device_pads_and_folds_as_numpy_does(widths, boundary, maybe_jit):
    u, boundaries = random(*SHAPE), [boundary] * 3
    assert_close(maybe_jit(smoothing(widths, boundary))(u), smoothed(u, widths, boundaries))
    assert_close(maybe_jit(spreading(widths, boundary))(u), scattered(u, widths, boundaries))


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("widths", "spec"),
    [(UNEVEN, PENCILS), (WIDE, PENCILS), (WIDE, P(("y", "x"))), (UNEVEN, P(None, ("x", "y")))],
    ids=["uneven pencils", "wide pencils", "wide over y and x", "uneven over x and y"],
)
def test_values_and_bytes_on_a_mesh(mesh, widths, spec, boundary):
    u, boundaries = random(*SHAPE), [boundary] * 3
    placed = put(u, mesh, spec)
    for make, reference in [(smoothing, smoothed), (spreading, scattered)]:
        op = make(widths, boundary)
        jitted = jax.jit(op)
        assert_close(result := jitted(placed), reference(u, widths, boundaries))
        assert has_sharding(result, mesh, spec)
        report = traffic(jitted, placed)
        assert {collective.kind for collective in report.collectives} == {PERMUTE}
        assert report.bytes == op.plan(placed).bytes


@pytest.mark.parametrize("run", [lambda f: f, jax.jit, sw.jit], ids=["eager", "jit", "sw.jit"])
def test_each_factor_has_its_own_boundary_on_every_route(any_mesh, run):
    u, boundary = random(*SHAPE), {"i": "edge", "j": "zero"}
    smooth, scatter = smoothing(UNEVEN, boundary), spreading(UNEVEN, boundary)
    boundaries = ["edge", "zero", "periodic"]
    expected = scattered(smoothed(u, UNEVEN, boundaries), UNEVEN, boundaries)
    assert_close(run(lambda u: scatter(smooth(u)))(put(u, any_mesh, P("y", "x"))), expected)


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
@pytest.mark.parametrize("make", [smoothing, spreading])
def test_two_permutes_for_each_split_dimension_carry_only_the_halo(mesh, make, jit):
    report = sw.explain(jit(make(UNEVEN)), put(random(*SHAPE), mesh, PENCILS))
    assert sorted((c.kind, c.axes) for c in report.collectives) == [
        *[(PERMUTE, ("x",))] * 2,
        *[(PERMUTE, ("y",))] * 2,
    ]
    assert report.bytes == halo_bytes((8, 6, 5), [*UNEVEN[:2], (0, 0)])
    what = "operand 0 gets its" if make is smoothing else "result 0 adds to its neighbours its"
    for collective in report.collectives:
        along = "(2, 1) along i" if collective.axes == ("x",) else "(1, 3) along j"
        assert collective.reason.endswith(f": {what} halo of {along}")


def test_a_whole_dimension_before_a_split_one_adds_no_bytes(mesh):
    u = put(random(*SHAPE), mesh, P(None, "y"))
    assert traffic(smoothing(UNEVEN), u).bytes == 4 * 16 * (1 + 3) * 5


@pytest.mark.parametrize(
    ("width", "boundary", "permutes", "cells"),
    [
        ((0, 2), "periodic", 1, 2),
        ((7, 0), "periodic", 2, 7),
        ((0, 26), "periodic", 3, 18),  # no block comes twice
        ((0, 26), "zero", 3, 18),
    ],
)
def test_a_permute_for_each_block_that_the_halo_reaches(mesh, width, boundary, permutes, cells):
    op, u = smoothing([(0, 0), width, (0, 0)], boundary), put(random(*SHAPE), mesh, PENCILS)
    assert kinds(op, u) == [PERMUTE] * permutes
    assert traffic(op, u).bytes == op.plan(u).bytes == 4 * 8 * cells * 5


def test_operands_with_different_halos_or_none(mesh, maybe_jit):
    halo = [{"i": (1, 0)}, {"j": (0, 2)}, None, {"j": (1, 0)}]

    @sw.partitioned("i j, j i, i j, j -> i j", halo=halo)
    def combine(a, b, c, d):
        return a[:-1] * b[2:].T + c * d[:-1]

    values = random(8, 12), random(12, 8), random(8, 12, seed=1), random(12)
    a, b, c, d = values
    specs = PENCILS, P("y", "x"), PENCILS, P("y")
    placed = [put(value, mesh, spec) for value, spec in zip(values, specs, strict=True)]
    expected = np.roll(a, 1, 0) * np.roll(b, -2, 0).T + c * np.roll(d, 1)
    assert_close(maybe_jit(combine)(*placed), expected)
    assert traffic(combine, *placed).bytes == 4 * (3 + 2 * 4 + 1)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_the_gradient_of_a_halo_is_a_result_halo_and_the_reverse(mesh, maybe_jit, boundary):
    u, boundaries = random(*SHAPE), [boundary] * 3
    placed = put(u, mesh, PENCILS)
    for make, transpose in [(smoothing, scattered), (spreading, smoothed)]:

        def gradient(u, op=make(UNEVEN, boundary)):  # noqa: B008
            return jax.vjp(op, u)[1](u)[0]

        assert_close(maybe_jit(gradient)(placed), transpose(u, UNEVEN, boundaries))
        report = sw.explain(gradient, placed)
        assert report.bytes == halo_bytes((8, 6, 5), [*UNEVEN[:2], (0, 0)])
        assert all(c.reason.startswith("vjp(") and "halo" in c.reason for c in report.collectives)


@sw.partitioned("i j -> i j", halo={"i": (0, 1), "j": (1, 0)})
def product(u):
    return jnp.sin(u[1:, :-1]) * u[:-1, 1:]


def plain_product(u):
    return jnp.sin(jnp.roll(u, (-1, 1), (0, 1))) * u


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda u: jax.jvp(f, (u,), (u * u,)),
        lambda f: jax.grad(lambda u: jax.grad(lambda v: (f(v) ** 2).sum())(u).sum()),
        lambda f: pulled_back(jax.checkpoint(f)),
        lambda f: pulled_back(lambda u: lax.scan(lambda v, _: (f(v), None), u, length=3)[0]),
        lambda f: lambda u: pulled_back(jax.vmap(f, 1, 2))(jnp.stack([u, 2 * u, -u], 1)),
    ],
    ids=["jvp", "second derivative", "checkpoint", "scan", "vmap"],
)
@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
def test_transformations_of_a_nonlinear_stencil(mesh, transform, jit):
    u = random(8, 12)
    with jax.set_mesh(mesh):
        found = jit(transform(product))(put(u, mesh, PENCILS))
    assert_close(found, transform(plain_product)(u))


def test_vmap_splits_its_own_dimension_beside_the_halo(mesh):
    u = random(4, 8, 12)
    placed = put(u, mesh, P("x", None, "y"))
    assert_close(jax.jit(jax.vmap(product))(placed), jax.vmap(plain_product)(u))
    assert traffic(jax.vmap(product), placed).bytes == 4 * 2 * 8


def test_inside_a_shard_map_each_block_is_a_whole_array(mesh, maybe_jit):
    u = random(4, 8, 12)
    mapped = jax.shard_map(jax.vmap(product), mesh=mesh, in_specs=P("y"), out_specs=P("y"))
    found = maybe_jit(pulled_back(mapped))(put(u, mesh, P("y")))
    assert_close(found, pulled_back(jax.vmap(plain_product))(u))


def test_a_reduction_over_a_factor_with_a_halo(mesh):
    @sw.partitioned(
        "i j -> , ", halo={"j": (0, 1)}, reduction_factors=dict.fromkeys("ij", ("sum", "max"))
    )
    def slopes(u):
        return (jnp.diff(u) ** 2).sum(), jnp.diff(u).max()

    def plain(u):
        steps = jnp.roll(u, -1, 1) - u
        return (steps**2).sum(), steps.max()

    u = random(8, 12)
    assert_close(jax.jit(pulled_back(slopes))(put(u, mesh, PENCILS)), pulled_back(plain)(u))


def test_a_strided_convolution_changes_the_size_of_its_factor(mesh):
    @sw.partitioned("b i, w -> b i", halo={"i": 1}, boundary="zero", permutation_factors=("i",))
    def convolve(x, w):
        return lax.conv(x[:, None], w[None, None], (2,), "VALID")[:, 0]

    x, w = random(6, 24), random(3)
    expected = lax.conv(x[:, None], w[None, None], (2,), [(1, 1)])[:, 0]
    assert_close(jax.jit(convolve)(put(x, mesh, PENCILS), w), expected)


def test_a_pallas_kernel_with_tiles_and_offsets(mesh):
    @sw.partitioned("i -> i", halo={"i": (2, 0)}, multiple_of={"i": 8})
    def shift(u, mesh_axes):
        def body(source, target):
            target[...] = source[:-2]

        size = u.shape[0] - 2
        assert size % 8 == 0
        shifted = pl.pallas_call(body, jax.ShapeDtypeStruct((size,), u.dtype), interpret=True)(u)
        return shifted + mesh_axes.offset("i") + jnp.arange(size)

    u = random(32)
    assert_close(jax.jit(shift)(put(u, mesh, P(("x", "y")))), np.roll(u, 2) + np.arange(32))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_every_dtype_survives_both_directions(dtype, boundary):
    op = sw.partitioned("i -> i", halo={"i": 3}, result_halo={"i": 3}, boundary=boundary)
    u = np.array([1, 0, 0, 2, 0, 1, 3, 0]).astype(dtype)
    found = op(lambda u: u)(put(u, make_mesh(AxisType.Explicit, x=4), P("x")))
    # Each device returns its padded block, so a cell counts once for each block that holds it.
    padded, expected = pad(u, [(3, 3)], [boundary]), np.zeros(14, dtype)
    for start in range(0, 8, 2):
        expected[start : start + 8] += padded[start : start + 8]
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, fold(expected, [(3, 3)], [boundary]))


def test_random_keys_have_halos(mesh):
    @sw.partitioned("i -> i", halo={"i": (1, 0)})
    def from_the_left(keys):
        return jax.vmap(jax.random.uniform)(keys[:-1])

    keys = jax.random.split(jax.random.key(0), 8)
    expected = np.roll(jax.vmap(jax.random.uniform)(keys), 1)
    assert_close(jax.jit(from_the_left)(put(keys, mesh, P("y"))), expected)


@pytest.mark.parametrize("shape", [(0, 8, 3), (4, 8, 0), (2, 4, 1)])
def test_empty_arrays_and_blocks_of_one_cell(mesh, shape):
    u = random(*shape)
    for make, reference in [(smoothing, smoothed), (spreading, scattered)]:
        expected = reference(u, UNEVEN) if u.size else u
        assert_close(make(UNEVEN)(put(u, mesh, PENCILS)), expected)


def test_a_size_that_the_mesh_does_not_divide():
    mesh, u = make_mesh(AxisType.Auto, x=2, y=4), random(8, 10)
    placed = jax.jit(
        lambda u: product(lax.with_sharding_constraint(u, jax.NamedSharding(mesh, PENCILS)))
    )
    assert_close(placed(put(u, mesh, P())), plain_product(u))


def test_export_with_a_symbolic_size():
    shape = jax.export.symbolic_shape("rows, 12")
    exported = jax.export.export(jax.jit(product))(jax.ShapeDtypeStruct(shape, np.float32))
    assert_close(exported.call(random(5, 12)), plain_product(random(5, 12)))


class TestPlan:
    def test_it_shows_the_halo(self, mesh):
        text = repr(smoothing(UNEVEN).plan(put(random(*SHAPE), mesh, PENCILS)))
        assert "halo of (2, 1) along i, (1, 3) along j, 1 along k" in text
        assert "local shape (11, 10, 7), 4 permutes, 1,240 bytes" in text

    @pytest.mark.parametrize(("along", "split"), [(0, "j"), (1, "i")])
    def test_it_reshards_on_the_side_that_saves_the_halo(self, mesh, along, split):
        widths = [(2, 2) if dim == along else (0, 0) for dim in range(3)]
        op = functools.partial(smoothing(widths).plan, out_sharding=P(None, "y"))
        plan = op(put(random(*SHAPE), mesh, P("y")))
        assert plan.factor_axes[split] == ("y",)
        assert plan.bytes == 4 * math.prod(SHAPE) // 4 * 3 // 4


class TestBackwardKernels:
    @staticmethod
    def op(save, residuals="i j"):
        def kernel(u):
            return u[2:] * u[:-2]

        def backward(u, cotangent):
            return jax.vjp(kernel, u)[1](cotangent)

        op = sw.partitioned("i j -> i j", halo={"i": 1}, boundary="edge")(kernel)
        op.defvjp(lambda u: (kernel(u), save(u)), backward, residuals=residuals)
        return op

    def test_an_operand_comes_with_its_halo_and_its_cotangent_has_a_margin(self, mesh, maybe_jit):
        def plain(u):
            padded = jnp.pad(u, [(1, 1), (0, 0)], "edge")
            return padded[2:] * padded[:-2]

        u, op = random(8, 12), self.op(lambda u: u)
        placed = put(u, mesh, P("y", "x"))
        assert_close(maybe_jit(pulled_back(op))(placed), pulled_back(plain)(u))
        assert op.plan(placed).backward.bytes == 2 * op.plan(placed).bytes == 4 * 4 * 6

    def test_a_result_comes_with_its_margins_added_and_then_with_a_halo(self, mesh):
        def kernel(u):
            return jnp.pad(u, [(2, 0), (0, 0)])

        def forward(u):
            return (result := kernel(u)), result

        op = sw.partitioned("i j -> i j", result_halo={"i": 1})(kernel)
        op.defvjp(forward, lambda result, cotangent: result[:-2] * cotangent[2:], residuals="i j")
        u = random(8, 12)  # the result is u rolled by 1, so these are u rolled by 2 and by 0
        _, (found,) = jax.jit(pulled_back(op))(put(u, mesh, P("y", "x")))
        assert_close(found, np.roll(u, 2, 0) * u)

    @pytest.mark.parametrize(
        ("save", "residuals", "message"),
        [
            (jnp.sin, "i j", "has a halo only if it is an operand or a result itself"),
            (lambda u: u, "n j", "Give it the same pattern"),
        ],
    )
    def test_no_other_residual_has_a_halo(self, save, residuals, message):
        with pytest.raises(ValueError, match=message):
            jax.vjp(self.op(save, residuals), random(8, 12))

    def test_a_cotangent_without_its_margin_is_refused(self):
        op = sw.partitioned("i -> i", halo={"i": 1})(lambda u: u[2:])
        op.defvjp(lambda u: (u[2:], None), lambda _, cotangent: cotangent)
        with pytest.raises(ValueError, match=r"block with its halo is float32\[10\]"):
            jax.vjp(op, random(8))


class TestWrongSizes:
    @pytest.mark.parametrize(
        ("options", "kernel", "message"),
        [
            ({"halo": {"j": (2, 1)}}, lambda u: u, r"has size 15, .* have 12\. .*\[2:-1\]"),
            ({"halo": {"j": (1, 0)}}, lambda u: u[:, 2:], r"size 11, .* have 12\. .*\[1:\].*widen"),
            ({"result_halo": {"j": 4}}, lambda u: u, r"size 12, .* have 20\. .*4 before and 4"),
            ({"result_halo": {"j": 9}}, lambda u: u, r"size 12, .* have 30\. "),
        ],
    )
    def test_on_whole_arrays(self, options, kernel, message):
        with pytest.raises(ValueError, match=f"dimension 1 of result .*{message}"):
            sw.partitioned("i j -> i j", **options)(kernel)(random(8, 12))

    @pytest.mark.parametrize("halo", [None, {"i": 1}])
    def test_a_stencil_along_a_factor_with_no_halo(self, halo):
        op = sw.partitioned("i j -> i j", halo=halo)(lambda u: u[-8:, 1:-1])
        with pytest.raises(ValueError, match=r"size 10, .* stencil .* give 'j' a halo"):
            op(random(8, 12))

    def test_a_kernel_that_fails_on_a_padded_operand_shows_the_shapes(self):
        op = sw.partitioned("i, i -> i", halo={"i": 1})(lambda u, speed: u[2:] * speed)
        with pytest.raises(TypeError, match=r"shapes u \(10,\), speed \(10,\)\. .*A list"):
            op(random(8), random(8))

    def test_a_factor_of_the_result_alone(self):
        op = sw.partitioned("p -> i", result_halo={"i": 4})(lambda p: p[:5])
        with pytest.raises(ValueError, match=r"has size 5, but .* at least 8"):
            op(random(8))

    def test_on_blocks_only(self, mesh, maybe_jit):
        op = sw.partitioned("i -> i", result_halo={"i": 1})(lambda u: jnp.resize(u, 10))
        with pytest.raises(
            ValueError, match=r"\[[46]\], but it returns .*\[10\]\. .*result_halo of 1"
        ):
            maybe_jit(op)(put(random(8), mesh, P("y")))


class TestCheck:
    @staticmethod
    def wide_stencil(width):
        @sw.partitioned("i j -> i j", halo={"i": width})
        def wide(u):
            return (jnp.roll(u, 2, 0) + u)[width:-width]

        return wide

    @staticmethod
    def painting(width):
        @sw.partitioned("i -> i", result_halo={"i": width})
        def paint(steps):
            cells = jnp.arange(len(steps)) + width + steps
            return jnp.zeros(len(steps) + 2 * width).at[cells].add(1, mode="drop")

        return paint

    def test_a_halo_that_is_too_narrow(self, axis_type):
        check = functools.partial(sw.check, mesh=make_mesh(axis_type, x=4))
        with pytest.raises(
            AssertionError, match=r"wide has a halo of 1 along i\.\nWiden it if .* reads"
        ):
            check(self.wide_stencil(1), random(12, 3))
        check(self.wide_stencil(2), random(12, 3), grad=True)

    def test_a_result_halo_that_is_too_narrow(self, axis_type):
        check = functools.partial(sw.check, mesh=make_mesh(axis_type, x=4))
        steps = np.array([0, 1, 2, -1, 0, 0, -2, 1, 0, 1, 0, -1])
        with pytest.raises(
            AssertionError, match=r"result_halo of 1 along i\.\nWiden it if .* writes"
        ):
            check(self.painting(1), steps)
        check(self.painting(2), steps)
