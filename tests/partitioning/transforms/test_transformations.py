import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random
from tests.partitioning.examples import layer, sharded_layer

pytestmark = pytest.mark.matrix

X, W = random(6, 16), random(16, 10)


def loss(f):
    return lambda x, w: (f(x, w) ** 2).sum()


def grad(f):
    return jax.grad(loss(f), (0, 1))


def jvp(f):
    return lambda x, w: jax.jvp(f, (x, w), (x * x, w + 1))


def scanned(f):
    def run(x, w):
        return lax.scan(lambda x, _: (x * 0.5, f(x, w)), x, length=3)[1]

    return run


def branched(f):
    return lambda x, w: lax.cond(x.sum() > 1e9, lambda: f(x, w), lambda: f(2 * x, w))


def mapped(f, in_axes):
    def stack(array, axis):
        return array if axis is None else jnp.stack([array, 2 * array, -array], axis)

    return lambda x, w: jax.vmap(f, in_axes)(*map(stack, (x, w), in_axes))


TRANSFORMATIONS = {
    "grad": grad,
    "grad of one operand": lambda f: jax.grad(loss(f), 1),
    "jvp": jvp,
    "grad of grad": lambda f: grad(jax.grad(loss(f))),
    "jvp of grad": lambda f: jvp(grad(f)),
    "grad of jvp": lambda f: grad(lambda x, w: jvp(f)(x, w)[1]),
    "vmap over x": lambda f: mapped(f, (0, None)),
    "vmap over w": lambda f: mapped(f, (None, 2)),
    "nested vmap": lambda f: mapped(mapped(f, (1, 0)), (None, 1)),
    "grad of vmap": lambda f: grad(mapped(f, (1, None))),
    "vmap of grad": lambda f: mapped(grad(f), (0, None)),
    "grad of remat": lambda f: grad(jax.checkpoint(f)),
    "grad of scan of remat": lambda f: grad(scanned(jax.checkpoint(f))),
    "grad of cond of jit": lambda f: grad(branched(jax.jit(f))),
    "vmap of cond": lambda f: mapped(branched(f), (None, 0)),
}


@functools.cache
def on_one_device(name):
    return jax.device_get(jax.jit(TRANSFORMATIONS[name](layer))(X, W))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_values_match_one_device_with_only_sums_sent(mesh, name):
    function = jax.jit(TRANSFORMATIONS[name](sharded_layer))
    x, w = put(X, mesh, P("x", "y")), put(W, mesh, P("y", None))
    with jax.set_mesh(mesh):
        actual = function(x, w)
        assert set(kinds(function, x, w)) == {"all-reduce"}
    assert_close(actual, on_one_device(name))


@pytest.mark.parametrize("name", ["grad of grad", "nested vmap", "grad of scan of remat"])
def test_on_a_mixed_mesh(name):
    mesh = make_mesh((AxisType.Explicit, AxisType.Auto), x=2, y=4)
    function = jax.jit(TRANSFORMATIONS[name](sharded_layer))
    x, w = put(X, mesh, P("x", "y")), put(W, mesh, P("y", None))
    assert_close(function(x, w), on_one_device(name))
    assert set(kinds(function, x, w)) == {"all-reduce"}


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap of grad"])
def test_eagerly(mesh, name):
    with jax.set_mesh(mesh):
        x, w = put(X, mesh, P("x", "y")), put(W, mesh, P("y", None))
        actual = TRANSFORMATIONS[name](sharded_layer)(x, w)
    assert_close(actual, on_one_device(name))


def test_gradients_are_sharded_like_their_operands(mesh):
    specs = P("x", None), P(None, "y")
    operands = put(random(6, 16), mesh, specs[0]), put(random(16, 12), mesh, specs[1])
    for gradient, spec in zip(jax.jit(grad(sharded_layer))(*operands), specs, strict=True):
        assert has_sharding(gradient, mesh, spec)


@pytest.mark.parametrize("out_sharding", [None, P(None, "y")])
def test_vmap_over_a_split_dimension_sends_nothing(mesh, out_sharding):
    xs, w = random(6, 4, 16), random(16, 12)
    function = jax.vmap(functools.partial(sharded_layer, out_sharding=out_sharding), (1, None))
    operands = put(xs, mesh, P(None, "x")), put(w, mesh, P(None, "y"))
    for result in (function(*operands), jax.jit(function)(*operands)):
        assert_close(result, jax.vmap(layer, (1, None))(xs, w))
        assert has_sharding(result, mesh, P("x", None, "y"))
    assert kinds(function, *operands) == []


def test_vmap_of_grad_over_a_split_dimension(mesh):
    xs = random(4, 6, 16)
    actual = jax.jit(jax.vmap(grad(sharded_layer), (0, None)))(
        put(xs, mesh, P("x", None, "y")), put(W, mesh, P("y"))
    )
    assert_close(actual, jax.vmap(grad(layer), (0, None))(xs, W))


def test_spmd_axis_name_splits_the_new_dimension_of_a_constrained_result():
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    xs, w = random(4, 6, 16), random(16, 12)
    op = functools.partial(sharded_layer, out_sharding=P(None, "y"))
    function = jax.jit(jax.vmap(op, (0, None), spmd_axis_name="x"))
    operands = put(xs, mesh, P()), put(w, mesh, P())
    assert_close(function(*operands), layer(xs, w))
    assert has_sharding(function(*operands), mesh, P("x", None, "y"))
    assert kinds(function, *operands) == []


def test_linear_transpose_of_a_kernel_with_its_own_collective_repeats_nothing(mesh):
    @sw.partitioned("i j -> i j", permutation_factors=("i",))
    def flip(x, mesh_axes):
        count = lax.axis_size(mesh_axes["i"])
        mirror = [(device, count - 1 - device) for device in range(count)]
        return lax.ppermute(x[::-1], mesh_axes["i"], mirror) * 1j if count > 1 else x[::-1] * 1j

    values = random(8, 6, dtype=np.complex64)
    x = put(values, mesh, P("y", "x"))
    transposed = jax.jit(lambda x: jax.linear_transpose(flip, x)(x)[0])
    assert_close(transposed(x), values[::-1] * 1j)
    assert kinds(transposed, x) == ["collective-permute"]


def test_integer_operands_and_results_take_no_part_in_derivatives(mesh):
    def pick(x, index):
        return jnp.take_along_axis(x, index[:, None], 1)[:, 0] ** 2, x.argmax(1)

    def gradient(f):
        return jax.jit(jax.grad(lambda x, i: (f(x, i)[0].sum(), f(x, i)[1]), has_aux=True))

    index = np.arange(6, dtype=np.int32)
    actual = gradient(sw.partitioned("b v, b -> b, b")(pick))(put(X, mesh, P("x", "y")), index)
    assert_close(actual, gradient(pick)(X, index))


def doubled_by_custom_vjp():
    kernel = jax.custom_vjp(lambda x: x)
    kernel.defvjp(lambda x: (2 * x, None), lambda _, g: (3 * g,))
    return kernel


def doubled_by_custom_jvp():
    kernel = jax.custom_jvp(lambda x: x)
    kernel.defjvp(lambda primals, tangents: (2 * primals[0], 3 * tangents[0]))
    return kernel


@pytest.mark.parametrize("make", [doubled_by_custom_vjp, doubled_by_custom_jvp])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_under_grad_the_value_comes_from_the_custom_rule(mesh, make, wrap):
    op = wrap(sw.partitioned("... -> ...")(make()))
    both = jax.value_and_grad(lambda x: (op(x) ** 2).sum())
    with jax.set_mesh(mesh):
        x = put(X, mesh, P("x", "y"))
        assert_close(op(x), X)
        for function in (both, jax.jit(both)):
            assert_close(function(x), (4 * (X**2).sum(), 12 * X))


NAMED = {
    "pmean": lambda x: x - lax.pmean(x, "batch"),
    "axis_index": lambda x: x * lax.axis_index("batch"),
    "axis_size": lambda x: x * lax.axis_size("batch"),
    "ppermute": lambda x: lax.ppermute(x**2, "batch", [(i, (i + 1) % 6) for i in range(6)]),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_kernel_may_use_the_axis_name_of_an_outer_vmap(mesh, name):
    def transformed(f):
        def run(x):
            mapped = jax.vmap(f, axis_name="batch")
            inside = jax.vmap(jax.grad(lambda x: jnp.sin(f(x)).sum()), axis_name="batch")
            return mapped(x), jax.grad(lambda x: jnp.sin(mapped(x)).sum())(x), inside(x)

        return run

    ours, expected = transformed(sw.partitioned("i -> i")(NAMED[name])), transformed(NAMED[name])(X)
    with jax.set_mesh(mesh):
        for function in (ours, jax.jit(ours)):
            assert_close(function(put(X, mesh, P("x", "y"))), expected)


def test_a_vmap_axis_that_no_operand_is_mapped_over(mesh):
    op = sw.partitioned("i j -> i j")(NAMED["axis_index"])
    mapped = jax.jit(jax.vmap(op, None, axis_name="batch", axis_size=3))
    assert_close(mapped(put(X, mesh, P("x", "y"))), [0 * X, X, 2 * X] * np.ones(1))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("op", [sw.matmul, sharded_layer])
def test_an_empty_batch(mesh, op, wrap):
    with jax.set_mesh(mesh):
        x, w = put(X[:0], mesh, P("x", "y")), put(W, mesh, P("y"))
        assert_close(wrap(grad(op))(x, w), (X[:0], 0 * W))
        none = put(X[None][:0], mesh, P(None, "x", "y"))
        assert_close(wrap(grad(jax.vmap(op, (0, None))))(none, w), (X[None][:0], 0 * W))


@pytest.mark.parametrize("specs", [(P("y"), P(None, "y")), (P(None, "x"), P("y", "x"))], ids=str)
def test_the_backward_pass_uses_the_forward_split(mesh, axis_type, specs):
    splits = {"forward": set(), "backward": set()}

    def backward(axes, operands, g):
        splits["backward"].add(axes)
        return g @ operands[1].T, operands[0].T @ g

    product = jax.custom_vjp(lambda axes, x, w: x @ w, nondiff_argnums=(0,))
    product.defvjp(lambda axes, x, w: (x @ w, (x, w)), backward)

    @sw.partitioned("m k, k n -> m n", reduction_factors="k")
    def op(x, w, mesh_axes):
        splits["forward"].add(axes := tuple(mesh_axes.values()))
        return product(axes, x, w)

    x, w = random(8, 64), random(64, 24)
    operands = put(x, mesh, specs[0]), put(w, mesh, specs[1])
    function = grad(functools.partial(op, out_sharding=P()))
    with jax.set_mesh(mesh):
        actual = (jax.jit(function) if axis_type == AxisType.Explicit else function)(*operands)
    assert_close(actual, grad(jnp.matmul)(x, w))
    planned = tuple(op.plan(*operands, out_sharding=P()).factor_axes.values())
    assert splits["forward"] == splits["backward"] == {((), (), ()), planned}
