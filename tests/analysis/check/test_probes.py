"""The values that `check` tries beside the caller's: scaled up, zeros, and one NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardwise as sw
from tests.helpers import make_mesh, random
from tests.partitioning.examples import positive_definite

pytestmark = pytest.mark.matrix

X = random(8, 12)
elementwise = sw.partitioned("m n -> m n")
summed = sw.partitioned("m k -> m", reduction_factors=("k",))
communicating = sw.partitioned("m k -> m k", permutation_factors=("k",))


@pytest.fixture
def line(axis_type):
    return make_mesh(axis_type, x=4)


def clipped(limit):
    return elementwise(lambda x: x * jnp.minimum(1, limit / jnp.linalg.norm(x)))


FALSE = {
    "clipping by norm": (clipped(100), "multiplied by 256"),
    "clipping at a large norm": (clipped(1e6), "multiplied by 1,048,576"),
    "a constant on each device": (summed(lambda x: (x * x).sum(1) + 1e-8), "set to zero"),
    "a constant in a norm": (summed(lambda x: abs(x).sum(1) + 1e-6), "set to zero"),
    "a guard": (elementwise(lambda x: jnp.where(jnp.isfinite(x).all(), x, 0)), "given one NaN"),
    "a flag": (elementwise(lambda x: jnp.full(x.shape, jnp.isnan(x).any())), "given one NaN"),
}


@pytest.mark.parametrize("name", FALSE)
def test_a_false_rule_that_ordinary_values_pass(line, name):
    op, probe = FALSE[name]
    with pytest.raises(AssertionError, match=f"(?s)is wrong on a mesh of x=4.*{probe} to show"):
        sw.check(op, X, mesh=line)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
@pytest.mark.parametrize("name", ["clipping by norm", "a guard"])
def test_in_other_dtypes(line, name, dtype):
    with pytest.raises(AssertionError, match="to show this"):
        sw.check(FALSE[name][0], X.astype(dtype), mesh=line)


def test_the_nan_goes_into_each_operand_in_turn(line):
    def update(weights, gradient):
        return jnp.where(jnp.isfinite(gradient).all(), weights - gradient, weights)

    with pytest.raises(AssertionError, match="gradient was given one NaN"):
        sw.check(sw.partitioned("m n, m n -> m n")(update), X, random(8, 12, seed=1), mesh=line)


def test_a_shard_map_that_may_refuse_whole_operands(line):
    mapped = jax.shard_map(jnp.sin, in_specs=jax.P("x"), out_specs=jax.P("x"))
    sw.check(mapped, X, mesh=line, reference=np.sin)


def test_against_a_reference(line):
    with pytest.raises(AssertionError, match="multiplied by"):
        sw.check(clipped(100), X, mesh=line, reference=clipped(100).__wrapped__)


def row_max(x, mesh_axes):
    return lax.pmax(x.max(1, keepdims=True), mesh_axes["k"])  # which drops a NaN


def row_sum(x, mesh_axes):
    return lax.psum(x.sum(1, keepdims=True), mesh_axes["k"])


@sw.partitioned("m k -> m", permutation_factors=("k",))
def argmax_that_takes_the_last_block(x, mesh_axes):
    is_highest = x.max(1) == row_max(x, mesh_axes)[:, 0]
    return lax.pmax(jnp.where(is_highest, mesh_axes.offset("k") + x.argmax(1), -1), mesh_axes["k"])


def one_hot_of_the_first_in_each_block(x, mesh_axes):
    return jax.nn.one_hot(x.argmax(1), x.shape[1]) * (x == row_max(x, mesh_axes))


def logsumexp(x):
    op = sw.partitioned("m k -> m", reduction_factors={"k": "logsumexp"})
    return op(lambda x: jax.nn.logsumexp(x, 1))(x)


TRUE = {
    "Cholesky": (
        sw.partitioned("b i j -> b k l")(jnp.linalg.cholesky),
        positive_definite(8, size=3),
    ),
    "logarithms": (summed(lambda x: jnp.log(x).sum(1)), abs(X)),
    "exponentials": (summed(lambda x: (jnp.exp(x) - jnp.exp(-x)).sum(1)), X),
    "a maximum": (sw.partitioned("m k -> m", reduction_factors={"k": "max"})(jax.vmap(jnp.max)), X),
    "an index at a tie": (argmax_that_takes_the_last_block, X),
    "a one-hot at a tie": (communicating(one_hot_of_the_first_in_each_block), X),
    "a comparison with the maximum": (
        lambda x: (x > x.max() / 2, x <= x.min() / 2, x < x.max()),
        X,
    ),
    "a sine of a sum": (communicating(lambda x, mesh_axes: x * jnp.sin(row_sum(x, mesh_axes))), X),
    "a floor of a sum": (lambda x: jnp.floor(x.sum(1)), X),
    "terms that cancel at zero": (lambda x: logsumexp(x) - np.log(12), X),
    "a variance that is zero at zero": (lambda x: jnp.var(jnp.cos(x + 0.3), 1), X),
    "a softmax of a product": (lambda x: jax.nn.softmax(sw.matmul(x, x.T @ X)), X),
}


@pytest.mark.parametrize("name", TRUE)
def test_a_true_rule_passes(name):
    sw.check(*TRUE[name], mesh=make_mesh(jax.sharding.AxisType.Auto, x=4))


def test_a_reference_that_refuses_a_probe_or_differs_on_it(line):
    op, matrices = TRUE["Cholesky"]
    sw.check(op, matrices, mesh=line, reference=np.linalg.cholesky)
    sw.check(elementwise(jnp.sin), X, mesh=line, reference=lambda x: np.sin(np.clip(x, -9, 9)))


def test_a_solver_that_would_not_end_on_other_values(line):
    @elementwise
    def square_root(a):
        def is_far(x):
            return jnp.any(~(abs(x * x - a) < 1e-5))

        return lax.while_loop(is_far, lambda x: (x + a / x) / 2, jnp.ones_like(a))

    sw.check(square_root, 1 + abs(X), mesh=line)
