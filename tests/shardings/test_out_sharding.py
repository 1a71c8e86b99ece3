import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random

X, W = random(16, 24), random(24, 40)
COLUMN_MAJOR = Layout((1, 0))
FORMS = {
    "spec": lambda mesh, spec: spec,
    "sharding": NamedSharding,
    "format": lambda mesh, spec: Format(Layout(tuple(range(len(spec)))), NamedSharding(mesh, spec)),
}


@pytest.fixture(
    params=[AxisType.Auto, AxisType.Explicit, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)
def axis_type(request):
    return request.param


@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_sharding_with_one_reduce_scatter(mesh, form, in_context):
    function = functools.partial(sw.matmul, out_sharding=FORMS[form](mesh, P("x", "y")))
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
        for result in (function(*operands), jax.jit(function)(*operands)):
            assert_close(result, X @ W)
            assert has_sharding(result, mesh, P("x", "y"))
        assert kinds(function, *operands) == ["reduce-scatter"]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_operands_on_no_mesh(mesh, wrap):
    requested = NamedSharding(mesh, P("x", "y"))
    result = wrap(functools.partial(sw.matmul, out_sharding=requested))(X, jnp.asarray(W))
    assert_close(result, X @ W)
    assert has_sharding(result, mesh, requested.spec)
    with jax.set_mesh(mesh):
        result = wrap(functools.partial(sw.matmul, out_sharding=requested.spec))(X, W)
    assert has_sharding(result, mesh, requested.spec)


def test_an_eager_call_has_the_layout(mesh):
    requested = Format(COLUMN_MAJOR, NamedSharding(mesh, P("x")))
    result = sw.matmul(put(X, mesh, P("x")), W, out_sharding=requested)
    assert result.format.layout.major_to_minor == (1, 0)
    assert_close(result, X @ W)


def test_an_eager_call_has_the_memory_kind(mesh):
    requested = NamedSharding(mesh, P("x"), memory_kind="pinned_host")
    assert sw.matmul(X, W, out_sharding=requested).sharding.memory_kind == "pinned_host"


def test_a_format_under_grad_and_vmap(mesh):
    requested = Format(COLUMN_MAJOR, NamedSharding(mesh, P("x", "y")))

    def gradients(matmul):
        return jax.jit(jax.vmap(jax.grad(lambda x: (matmul(x, W) ** 2).sum())))

    xs = random(3, 16, 24)
    actual = gradients(functools.partial(sw.matmul, out_sharding=requested))(
        put(xs, mesh, P(None, "x"))
    )
    assert_close(actual, gradients(jnp.matmul)(xs))


def test_one_for_each_result(mesh):
    op = sw.partitioned("i j -> i j, j", reduction_factors="i")(lambda x: (x, x.sum(0)))
    x = put(X, mesh, P("x"))
    same, sums = jax.jit(lambda x: op(x, out_sharding=(None, P("x"))))(x)
    assert has_sharding(same, mesh, P("x")) and has_sharding(sums, mesh, P("x"))
    with pytest.raises(ValueError, match="2 results, but out_sharding has 3"):
        op(x, out_sharding=(P(), P(), P()))


def test_bad_wishes(mesh):
    reversed_mesh = Mesh(np.flip(mesh.devices), mesh.axis_names, mesh.axis_types)
    for requested, error, message in [
        ("x", TypeError, "PartitionSpec, a NamedSharding"),
        (("x", None), TypeError, "PartitionSpec, a NamedSharding"),
        (
            Format(COLUMN_MAJOR, jnp.zeros(()).sharding),
            TypeError,
            "holds",
        ),
        (Format(Layout((0, 1, 2)), NamedSharding(mesh, P())), ValueError, "each of its 2"),
        (P("x", None, None), ValueError, "3 entries"),
        (P("model"), ValueError, "unknown mesh axis 'model'.*apply_rules"),
        (P("x", "x"), ValueError, "twice"),
        (P(None, "y"), ValueError, "size of 10 into 4 blocks"),
        (NamedSharding(make_mesh(AxisType.Auto, z=8), P()), ValueError, "operands' mesh"),
        (NamedSharding(reversed_mesh, P()), ValueError, "other devices"),
    ]:
        with pytest.raises(error, match=message):
            sw.matmul(put(X, mesh, P("x")), W[:, :10], out_sharding=requested)


def test_a_spec_with_no_mesh():
    assert_close(sw.matmul(X, W, out_sharding=P(None, None)), X @ W)
    with pytest.raises(ValueError, match="no operand is on a mesh"):
        sw.matmul(X, W, out_sharding=P("x"))


def test_both_kinds_of_axis_on_one_dimension():
    mesh = make_mesh((AxisType.Explicit, AxisType.Auto), x=2, y=4)
    a, b = put(random(8, 6), mesh, P()), put(random(6, 10), mesh, P())
    explicit_first, auto_first = P(("x", "y")), P(("y", "x"))

    def product(spec):
        return lambda a, b: sw.matmul(a, b, out_sharding=spec)

    assert has_sharding(jax.jit(product(explicit_first))(a, b), mesh, explicit_first)
    assert has_sharding(product(auto_first)(a, b), mesh, auto_first)
    assert has_sharding(product(explicit_first)(a, b[:, 0]), mesh, explicit_first)
    with pytest.raises(ValueError, match="Put a dimension's Explicit axes first"):
        jax.jit(product(auto_first))(a, b)


def test_a_later_op_does_not_add_auto_axes_to_the_result(mesh):
    double = sw.partitioned("m n -> m n")(lambda x: 2 * x)

    def program(x):
        y = double(x, out_sharding=P("x", None))
        return y, y * x

    y, _ = jax.jit(program)(put(random(8, 12), mesh, P("x", "y")))
    assert has_sharding(y, mesh, P("x", None))
