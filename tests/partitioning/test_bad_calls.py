"""Bad input is refused at the call, while tracing, with the rule, the shapes and the cure."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import make_mesh, put, random

X, W = random(8, 12), random(12, 4)
MATMUL = "m k, k n -> m n"


@pytest.mark.parametrize(
    ("rule", "kernel", "operands", "message"),
    [
        (MATMUL, lambda *xs: xs[0], (X,), "2 operand.*there are 1.*static_argnums"),
        (MATMUL, jnp.matmul, (X[None], W), "a has rank 3.*'m k'.*rank 2"),
        ("mk,kn->mn", jnp.matmul, (X, W), "separate the factors.*'m k'"),
        (MATMUL, jnp.matmul, (X, W[:5]), "'k', has size 5, but 'k' has size 12 in dimension 1"),
        ("... k, ... k -> ... k", jnp.add, (X, X[0]), r"args\[1\] has rank 1"),
        (MATMUL, lambda x, w: (x @ w).T, (X, W), "dimension 0 of result, 'm', has size 4"),
        (MATMUL, lambda x, w: (x @ w)[0], (X, W), "result has rank 1"),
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
    assert all(f"  {operand.shape}  " in str(caught.value) for operand in operands)


def test_a_result_that_does_not_shrink_with_the_blocks(mesh):
    op = sw.partitioned("i j -> i j")(lambda x: jnp.zeros((8, 12)) + x.sum())
    with pytest.raises(ValueError, match=r"i j -> i j.*must return.*need_replication_factors"):
        jax.eval_shape(op, put(X, mesh, P("x")))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, "fast"), {}, "scale = 'fast', which is not an array.*static_argnames"),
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
        (lambda f: sw.partitioned(f)(X, W, scale=2), TypeError, "rule included"),
        (lambda f: sw.partitioned("m 1 -> m"), ValueError, "size 1 needs a name"),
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
    def scale(x, factor):
        holder = types.ModuleType("settings")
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


def test_an_error_quotes_only_a_part_of_a_long_rule_or_argument():
    pattern = " ".join(f"f{index}" for index in range(3000))
    with pytest.raises(ValueError, match="rank 3000") as of_rule:
        sw.partitioned(f"{pattern} -> {pattern}")(jnp.sin)(X)
    with pytest.raises(TypeError, match="not an array") as of_argument:
        sw.partitioned("i -> i")(jnp.sin)("a" * 10**6)
    assert max(len(str(caught.value)) for caught in (of_rule, of_argument)) < 1000


def test_an_error_names_each_operand_and_shows_its_pattern():
    @sw.partitioned("m k, k n, n -> m n")
    def affine(x, params):
        return x @ params["w"] + params["b"]

    with pytest.raises(ValueError, match="does not fit its rule") as caught:
        affine(X, params={"w": W, "b": W[0]})
    first, _, *table = str(caught.value).splitlines()
    assert """params["b"] has rank 1, but its pattern 'k n'""" in first
    assert table == [
        """  x            (8, 12)  'm k'""",
        """  params["b"]  (4,)     'k n'""",
        """  params["w"]  (12, 4)  'n'""",
        "  The arrays in a dict are matched in the sorted order of its keys.",
    ]


def test_an_error_about_many_operands_stays_short():
    with pytest.raises(ValueError, match="and 976 more") as caught:
        sw.partitioned("i -> i")(lambda *arrays: arrays[0])(*[W[0]] * 1000)
    assert "arrays[1] " in str(caught.value) and len(str(caught.value)) < 2000


def test_a_size_that_divides_another_leads_to_a_compound_factor():
    def scaled_matmul(x, w, scales):
        return x @ (w * jnp.repeat(scales, len(w) // len(scales), axis=0))

    operands = random(6, 32), random(32, 5), random(4, 5)
    with pytest.raises(ValueError, match=r"run of 8.* write '\(k i\)' for every .* of size 32"):
        sw.partitioned("m k, k n, k n -> m n")(scaled_matmul)(*operands)
    advised = sw.partitioned("m (k i), (k i) n, k n -> m n", reduction_factors=("k",))
    sw.check(advised(scaled_matmul), *operands, mesh=make_mesh(jax.sharding.AxisType.Auto, x=4))


@pytest.mark.parametrize("size", [1, 5])
def test_other_sizes_do_not(size):
    with pytest.raises(ValueError, match=r"dimension 0 of x\. Make the sizes agree"):
        sw.partitioned("k, k -> k")(lambda x, y: x)(random(32), random(size))
