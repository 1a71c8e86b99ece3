"""Bad input is refused at the call, while tracing, with the rule, the shapes and the cure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import put, random

X, W = random(8, 12), random(12, 4)
MATMUL = "m k, k n -> m n"


@pytest.mark.parametrize(
    ("rule", "kernel", "operands", "message"),
    [
        (MATMUL, lambda *xs: xs[0], (X,), "2 operand.*there are 1.*static_argnums"),
        (MATMUL, jnp.matmul, (X[None], W), "operand 0 has rank 3.*'m k'.*rank 2"),
        ("mk,kn->mn", jnp.matmul, (X, W), "separate the factors.*'m k'"),
        (MATMUL, jnp.matmul, (X, W[:5]), "'k', has size 5, but 'k' has size 12 in dimension 1"),
        ("... k, ... k -> ... k", jnp.add, (X, X[0]), "operand 1 has rank 1"),
        (MATMUL, lambda x, w: (x @ w).T, (X, W), "dimension 0 of result 0, 'm', has size 4"),
        (MATMUL, lambda x, w: (x @ w)[0], (X, W), "result 0 has rank 1"),
        (MATMUL, lambda x, w: (x @ w, x), (X, W), "1 result.*there are 2"),
        ("(a b) j -> (a b) j", jnp.negative, (X,), "do not settle.*sizes="),
        ("(a b) j, j a -> j", lambda x, w: x[0], (X, W[:, :3]), "has size 8, but 'a' has size 3"),
    ],
)
def test_shapes_that_do_not_fit(rule, kernel, operands, message):
    op = sw.partitioned(rule)(kernel)
    with pytest.raises(ValueError, match=message) as caught:
        jax.eval_shape(op, *operands)
    assert repr(sw.Rule(rule)) in str(caught.value)
    assert str([operand.shape for operand in operands]) in str(caught.value)


def test_a_result_that_does_not_shrink_with_the_blocks(mesh):
    op = sw.partitioned("i j -> i j")(lambda x: jnp.zeros((8, 12)) + x.sum())
    with pytest.raises(ValueError, match=r"i j -> i j.*must return.*need_replication_factors"):
        jax.eval_shape(op, put(X, mesh, P("x")))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, "fast"), {}, "'fast', which is not an array.*static_argnames"),
        ((X, 2.0), {"shift": [1]}, "'shift'.*not hashable"),
        ((X,), {}, "missing.*scale"),
        ((X, 2.0), {"mesh_axes": {}}, "unexpected keyword"),
    ],
)
def test_bad_arguments(args, kwargs, message):
    @sw.partitioned("i j, -> i j", static_argnames="shift")
    def affine(x, scale, mesh_axes, *, shift=0):
        return x * scale + shift

    with pytest.raises(TypeError, match=message):
        affine(*args, **kwargs)


@pytest.mark.parametrize(
    ("decorate", "error", "message"),
    [
        (lambda f: sw.partitioned(f)(X), TypeError, "rule included"),
        (lambda f: sw.partitioned(3), TypeError, "string, a Rule"),
        (lambda f: sw.partitioned(lambda x: 3)(f)(X), TypeError, "string, a Rule"),
        (lambda f: sw.partitioned(sw.Rule("i -> i"), sizes={}), TypeError, "finished Rule"),
        (lambda f: sw.partitioned("i -> i", reduce="i"), TypeError, "reduce"),
        (lambda f: sw.partitioned("i -> i", static_argnums=1)(f), ValueError, "Count them from 0"),
        (lambda f: sw.partitioned("i -> i", static_argnames="y")(f), ValueError, "Choose from"),
    ],
)
def test_bad_decoration(decorate, error, message):
    with pytest.raises(error, match=message):
        decorate(lambda x: x)


def test_a_tracer_hidden_in_an_object():
    class Holder:
        __slots__ = ("factor",)

    def scale(x, factor):
        holder = Holder()
        holder.factor = factor
        return sw.partitioned("i j -> i j")(lambda x: x * holder.factor)(x)

    with pytest.raises(TypeError, match="Pass that array as an operand"):
        jax.eval_shape(scale, X, np.float32(2))


def test_a_key_as_a_result():
    with pytest.raises(TypeError, match="key_data"):
        sw.partitioned("->")(jax.random.key)(0)


def test_out_sharding_with_other_keys_than_the_results(mesh):
    op = sw.partitioned("i j -> i j, i j")(lambda x: {"low": x - 1, "top": x + 1})
    with pytest.raises(ValueError, match=r"\['low'\], \['top'\], but out_sharding has \['high'\]"):
        op(put(random(8, 12), mesh, P("x")), out_sharding={"low": P("x"), "high": P("y")})
