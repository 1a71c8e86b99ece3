"""`check(..., grad=True)` says whether the value or a gradient is wrong, and which."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardwise as sw
from tests.helpers import make_mesh, random

pytestmark = pytest.mark.matrix

X, W = random(8, 12), random(12)


@pytest.fixture
def line(axis_type):
    return make_mesh(axis_type, x=2)


def scale_op(backward, forward=lambda x, w: x * w):
    @sw.partitioned("m n, n -> m n")
    def scale(x, params):
        return x * params["w"]

    scale.defvjp(
        lambda x, params: (forward(x, params["w"]), (x, params["w"])),
        lambda residuals, dy: backward(*residuals, dy),
        residuals="m n, n",
    )
    return scale


def right(x, w, dy):
    return dy * w, (dy * x).sum(0)


def test_a_right_gradient_passes(line):
    sw.check(scale_op(right), X, {"w": W}, mesh=line, grad=True)


def test_a_gradient_that_alone_is_wrong_is_named(line):
    op = scale_op(lambda x, w, dy: (dy * w, 8 * (dy * x).mean(0)))
    sw.check(op, X, {"w": W}, mesh=line)
    with pytest.raises(AssertionError) as caught:
        sw.check(op, X, {"w": W}, mesh=line, grad=True)
    first, *_, difference, _ = str(caught.value).splitlines()
    assert first.startswith("The gradient of scale with respect to params['w'] is wrong on a mesh")
    assert difference.startswith("grad(params['w'])[0] is")


def test_a_wrong_value_is_named_as_one(line):
    with pytest.raises(AssertionError, match=r"^The value of the function is wrong"):
        sw.check(sw.partitioned("m n -> m n")(lambda x: x[::-1]), X, mesh=line, grad=True)


def test_a_wrong_forward_kernel_is_named_as_one(line):
    op = scale_op(right, forward=lambda x, w: x * w * len(x) / 8)
    with pytest.raises(AssertionError, match=r"^Under grad, the value of scale is wrong"):
        sw.check(op, X, {"w": W}, mesh=line, grad=True)


def test_a_reference_finds_a_backward_kernel_that_is_wrong_on_one_device_too(line):
    op = scale_op(lambda x, w, dy: (2 * dy * w, (dy * x).sum(0)))
    with pytest.raises(AssertionError, match=r"^The gradient of scale with respect to x is wrong"):
        sw.check(op, X, {"w": W}, mesh=line, grad=True, reference=lambda x, p: x * p["w"])


def test_a_custom_vjp_that_forgets_to_sum_its_share_of_the_cotangent(line):
    @sw.partitioned("t v -> t", permutation_factors="v")
    def total(x, mesh_axes):
        summed = jax.custom_vjp(lambda x: lax.psum(x, mesh_axes["v"]))
        summed.defvjp(lambda x: (summed(x), None), lambda _, dy: (dy,))
        return summed(x.sum(1))

    with pytest.raises(AssertionError, match=r"^The gradient of total with respect to x is wrong"):
        sw.check(total, X, mesh=line, grad=True)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.complex64])
def test_other_dtypes_keys_and_integer_results(line, dtype):
    def function(x, key, ids):
        return {"y": x * x * jax.random.uniform(key).astype(dtype), "ids": ids + 1, "one": 1.0}

    x = random(8, dtype=dtype)
    sw.check(function, x, jax.random.key(0), np.arange(4), mesh=line, grad=True)


def test_a_gradient_that_fails_only_when_split():
    op = scale_op(lambda x, w, dy: ((dy * w).reshape(8, 12), (dy * x).sum(0)))
    mesh = make_mesh(jax.sharding.AxisType.Explicit, x=4)
    with pytest.raises(AssertionError, match=r"^The gradient of scale fails on a mesh"):
        sw.check(op, X, {"w": W}, mesh=mesh, grad=True)


@pytest.mark.parametrize(
    ("function", "x", "noun"), [(jnp.negative, np.arange(8), "argument"), (jnp.isnan, W, "result")]
)
def test_with_nothing_to_differentiate_it_does_not_pass(line, function, x, noun):
    with pytest.raises(ValueError, match=f"no {noun} is an array of floats"):
        sw.check(function, x, mesh=line, grad=True)
