"""Cases in which a hand-written `partition` silently gives wrong numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random

X = random(8, 12)


@pytest.mark.parametrize(
    ("k_axis", "expected"), [("y", ["all-reduce"]), (None, [])], ids=["split", "whole"]
)
def test_a_sum_is_taken_once_and_only_where_owed(mesh, k_axis, expected):
    x = put(X, mesh, P("x", k_axis))
    row_sum = sw.partitioned("i j -> i", reduction_factors=("j",))(lambda x: x.sum(1))
    assert_close(jax.jit(row_sum)(x), X.sum(1))
    assert kinds(row_sum, x) == expected


def test_an_undeclared_mean_is_not_a_sum_of_local_means(mesh):
    mean = sw.partitioned("i j -> i")(lambda x: x.mean(1))
    assert_close(jax.jit(mean)(put(X, mesh, P("x", "y"))), X.mean(1))


@pytest.mark.parametrize(
    "kernel",
    [
        jax.nn.softmax,
        jnp.sort,
        jnp.fliplr,
        lambda x: x + jnp.arange(x.shape[1]),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape[1:]),
    ],
    ids=["softmax", "sort", "flip", "arange", "random"],
)
def test_a_factor_that_needs_replication_is_whole_and_the_work_stays_split(mesh, kernel):
    op = sw.partitioned("i j -> i j", need_replication_factors=("j",))(kernel)
    x = put(X, mesh, P("x", "y"))
    assert_close(jax.jit(op)(x), kernel(X))
    assert kinds(op, x) == ["all-to-all", "all-to-all"]


def test_global_positions_from_mesh_axes(mesh):
    @sw.partitioned("i j -> i j")
    def add_column(x, mesh_axes):
        return x + jnp.arange(x.shape[1]) + lax.axis_index(mesh_axes["j"]) * x.shape[1]

    x = put(random(3, 16), mesh, P(None, ("y", "x")))
    assert_close(jax.jit(add_column)(x), random(3, 16) + np.arange(16))


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (("a", "b"), ("b", "a"))])
def test_operands_that_disagree_but_have_equal_blocks(axis_type, first, second):
    mesh, w = make_mesh(axis_type, a=2, b=2), random(12, 5)
    assert_close(jax.jit(sw.matmul)(put(X, mesh, P(None, first)), put(w, mesh, P(second))), X @ w)


def test_grouped_heads_with_fewer_kv_heads_than_devices(mesh):
    def pair(q, k):
        return q * jnp.repeat(k, q.shape[0] // k.shape[0], 0)

    op, k = sw.partitioned("(h g) d, h d -> (h g) d")(pair), random(2, 12)
    assert_close(jax.jit(op)(put(X, mesh, P("y")), put(k, mesh, P())), pair(X, k))


@pytest.mark.parametrize("dims", [(8, 10), (7, 12), (5, 9)], ids=str)
def test_uneven_blocks_are_never_summed_with_their_padding(dims):
    mesh, (m, k) = make_mesh(AxisType.Auto, x=2, y=4), dims
    x, w = np.full((8, 12), np.inf, np.float32), np.full((12, 5), np.inf, np.float32)
    x[:m, :k], w[:k] = X[:m, :k], random(k, 5)

    def product(x, w):
        x = lax.with_sharding_constraint(x[:m, :k], NamedSharding(mesh, P("x", "y")))
        return sw.matmul(x, w[:k])

    operands = put(x, mesh, P("x", "y")), put(w, mesh, P("y"))
    assert_close(jax.jit(product)(*operands), x[:m, :k] @ w[:k])
    gradient = jax.jit(jax.grad(lambda x, w: product(x, w).sum(), 1))(*operands)
    assert_close(gradient[:k], x[:m, :k].T @ np.ones((m, 5)))


def test_an_eager_call_is_partitioned_too(mesh):
    false_rule = sw.partitioned("i j -> i j")(jnp.fliplr)
    x = put(X, mesh, P(None, "y"))
    np.testing.assert_array_equal(false_rule(x), jax.jit(false_rule)(x))
    assert not np.array_equal(false_rule(x), X[:, ::-1])


def test_a_permute_over_axes_out_of_mesh_order(mesh):
    x = put(X, mesh, P(("y", "x")))
    identity = sw.partitioned("i j -> i j")(lambda x: x)
    function = jax.jit(lambda x: identity(x, out_sharding=P(("x", "y"))))
    np.testing.assert_array_equal(function(x), X)
    assert kinds(function, x) == ["collective-permute"]
