"""Maximum, minimum and log-sum-exp across devices, and their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, put, random, with_gradients

pytestmark = pytest.mark.matrix

FUNCTIONS = {"max": jnp.max, "min": jnp.min, "logsumexp": jax.nn.logsumexp, "sum": jnp.sum}
each_reduction = pytest.mark.parametrize("name", ["max", "min", "logsumexp"])
X, W = random(6, 10), random(10, 16)


def of_rows(name):
    """The plain function and the op."""

    def reduce(x):
        return FUNCTIONS[name](x, axis=1)

    return reduce, sw.partitioned("t v -> t", reduction_factors={"v": name})(reduce)


def of_product(name):
    def reduce(x, w, bias):
        return FUNCTIONS[name](x @ w + bias, axis=1)

    return reduce, sw.partitioned("t d, d v, t v -> t", reduction_factors={"v": name})(reduce)


def placed(mesh, bias):
    return put(X, mesh, P("x")), put(W, mesh, P(None, "y")), put(bias, mesh, P("x", "y"))


def gradient(function):
    return jax.grad(lambda *xs: function(*xs).astype(np.float32).sum())


@each_reduction
def test_values_and_derivatives(any_mesh, maybe_jit, name):
    def everything(function, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return function(*operands), pull_back(result), jax.jvp(function, operands, operands)

    plain, op = of_product(name)
    found = maybe_jit(functools.partial(everything, op))(*placed(any_mesh, random(6, 16)))
    assert_close(found, everything(plain, X, W, random(6, 16)))


@pytest.mark.full
@each_reduction
def test_nested_transformations(mesh, name):
    def nested(function):
        def loss(x):
            return jnp.sin(function(x * x)).sum()

        second = jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())
        mapped = gradient(jax.vmap(function))
        return jax.jit(
            lambda x: (
                second(x[0]),
                jax.jvp(jax.grad(loss), (x[0],), (x[1],)),
                mapped(x),
                jax.vmap(jax.grad(jax.checkpoint(loss)))(x),
                jax.lax.map(jax.grad(loss), x),
            )
        )

    plain, op = of_rows(name)
    x = random(3, 6, 16)
    with jax.set_mesh(mesh):
        found = nested(op)(put(x, mesh, P(None, "x", "y")))
    assert_close(found, nested(plain)(x), 1e-4)


@pytest.mark.parametrize(("name", "rounds"), [("max", 1), ("min", 1), ("logsumexp", 2)])
@pytest.mark.parametrize("out", [P(), P("y")], ids=str)
def test_the_plan_and_the_report_agree(any_mesh, name, rounds, out):
    plain, op = of_rows(name)
    x, call = put(random(12, 16), any_mesh, P(None, "y")), functools.partial(op, out_sharding=out)
    plan, report = op.plan(x, out_sharding=out), sw.explain(call, x)
    assert report.kinds == plan.results[0].collectives == ["all-reduce"] * rounds
    assert report.bytes == plan.bytes == rounds * 2 * 12 * 4 * 3 // 4
    words = f"result 0 is reduced by {name} over y"
    assert words in repr(plan) and all(words in c.reason for c in report.collectives)
    assert_close(call(x), plain(np.asarray(x)))
    assert has_sharding(call(x), any_mesh, out)


def test_the_gradient_of_a_logsumexp_sends_nothing_more(any_mesh):
    _, op = of_rows("logsumexp")
    x = put(random(6, 16), any_mesh, P("x", "y"))
    report = sw.explain(with_gradients(op), x)
    assert report.bytes == sw.explain(op, x).bytes
    assert all("reduced by logsumexp over y" in c.reason for c in report.collectives)


def test_one_reduction_for_each_result(any_mesh, maybe_jit):
    names = ("min", "logsumexp", "sum", "max", "logsumexp", "max", "max")

    def statistics(x):
        reduced = [FUNCTIONS[name](x * (i + 1), axis=1) for i, name in enumerate(names[:5])]
        return *reduced, (10 * x).astype(np.int32).max(1), jnp.sin(x)

    def total(function, x):
        results = function(x)
        return sum(jnp.sin(y).sum() for y in results), results

    rule = "t v -> t, t, t, t, t, t, t v"
    op = sw.partitioned(rule, reduction_factors={"v": names})(statistics)
    x, differentiated = random(6, 16), jax.grad(total, argnums=1, has_aux=True)
    with jax.set_mesh(any_mesh):
        found = maybe_jit(functools.partial(differentiated, op))(put(x, any_mesh, P("x", "y")))
    assert_close(found, differentiated(statistics, x))


def test_results_that_lack_different_factors(mesh):
    def margins(x):
        return x.max(1), x.sum(0)

    op = sw.partitioned("i j -> i, j", reduction_factors={"j": "max", "i": "sum"})(margins)
    x = random(6, 16)
    assert_close(with_gradients(op)(put(x, mesh, P("x", "y"))), with_gradients(margins)(x))


@pytest.mark.parametrize("name", ["max", "min"])
def test_at_a_tie_the_gradients_add_up_to_the_total_on_one_device(mesh, maybe_jit, name):
    x = np.zeros((2, 16), np.float32)
    x[0, [0, 1, 2, 9]] = 1 if name == "max" else -1
    with jax.set_mesh(mesh):
        found = np.asarray(maybe_jit(gradient(of_rows(name)[1]))(put(x, mesh, P("x", "y"))))
    assert_close(found.sum(1), np.ones(2))
    assert ((found[0] != 0) == (x[0] != 0)).all()


@pytest.mark.parametrize("name", ["max", "logsumexp"])
def test_a_block_of_only_minus_infinity_gives_no_nan(any_mesh, maybe_jit, name):
    bias = np.where(np.tri(6, 16, dtype=bool), random(6, 16), -np.inf)
    directions = X, W, random(6, 16)

    def derivatives(function, operands, directions):
        result, pull_back = jax.vjp(function, *operands)
        mapped = jax.vmap(lambda scale: gradient(function)(operands[0] * scale, *operands[1:]))
        tangent = jax.jvp(function, operands, directions)[1]
        return result, pull_back(result), tangent, mapped(jnp.arange(2.0))

    plain, op = of_product(name)
    operands = placed(any_mesh, bias), placed(any_mesh, directions[2])
    with jax.set_mesh(any_mesh):
        found = maybe_jit(functools.partial(derivatives, op))(*operands)
    assert_close(found, derivatives(plain, (X, W, bias), directions))


@each_reduction
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_nan_and_infinities_come_through_as_on_one_device(mesh, name, dtype):
    x = np.tile(np.arange(-8.0, 0), (7, 1))
    x[0, 0], x[1, 7], x[2, 3], x[3, 5] = np.nan, -np.nan, np.inf, -np.inf
    x[4], x[5] = -np.inf, np.inf
    plain, op = of_rows(name)
    found, expected = jax.jit(op)(put(x.astype(dtype), mesh, P(None, "y"))), plain(x)
    assert found.dtype == dtype
    rounding = 4 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(found, np.float32), expected, atol=rounding)


@pytest.mark.parametrize(("dtype", "fill"), [(np.float32, -1e9), (jnp.bfloat16, -1e4)])
def test_a_row_of_a_large_fill_value_has_a_gradient_that_sums_to_one(mesh, dtype, fill):
    x = put(np.full((2, 16), fill, dtype), mesh, P("x", "y"))
    found = jax.jit(gradient(of_rows("logsumexp")[1]))(x)
    assert_close(np.asarray(found, np.float32), np.full((2, 16), 1 / 16), jnp.finfo(dtype).eps / 4)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, jnp.float8_e4m3fn])
def test_other_dtypes(mesh, name, dtype):
    x = np.clip(3 * random(6, 8), 0 if dtype in (bool, np.uint32) else -9, 9).astype(dtype)
    plain, op = of_rows(name)
    result = jax.jit(op)(put(x, mesh, P("x", "y")))
    assert result.dtype == dtype and (np.asarray(result) == np.asarray(plain(x))).all()
    assert kinds(op, put(x, mesh, P("x", "y"))) == ["all-reduce"]


def test_a_kernel_with_a_custom_rule_that_closes_over_one_of_its_arrays(mesh):
    def kernel(x, scale):
        doubled = 2 * scale
        scaled = jax.custom_vjp(lambda x: x * doubled)
        scaled.defvjp(lambda x: (x * doubled, None), lambda _, g: (g * doubled,))
        return jax.nn.logsumexp(scaled(x), axis=1)

    op = sw.partitioned("t v, v -> t", reduction_factors={"v": "logsumexp"})(kernel)
    x, scale = random(6, 16), np.arange(16, dtype=np.int32) % 3
    found = jax.jit(gradient(op))(put(x, mesh, P("x", "y")), scale)
    assert_close(found, gradient(kernel)(x, scale))


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [("logsumexp", np.int32, "needs real floats"), ("max", np.complex64, "needs real numbers")],
)
def test_a_dtype_that_the_reduction_cannot_take(name, dtype, message):
    op = sw.partitioned("v ->", reduction_factors={"v": name})(lambda x: x.sum())
    with pytest.raises(TypeError, match=message):
        op(np.ones(4, dtype))
