"""Kernels that communicate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, pulled_back, put, random

A, B = random(8, 3), random(24, 3)
pairwise = sw.partitioned("i d, j d -> i", permutation_factors="j")


def to_next(x, axes):
    count = lax.axis_size(axes)
    return lax.ppermute(x, axes, [(i, (i + 1) % count) for i in range(count)])


SUMS = {
    "all_gather": lambda x, axes: lax.all_gather(x, axes).sum(0),
    "all_to_all": lambda x, axes: lax.all_to_all(
        jnp.stack([x] * lax.axis_size(axes)), axes, 0, 0
    ).sum(0),
    "psum_scatter": lambda x, axes: lax.psum_scatter(jnp.stack([x] * lax.axis_size(axes)), axes),
    "in a loop": lambda x, axes: lax.map(jax.jit(lambda x: lax.psum(x, axes)), x),
    "beside a permute": lambda x, axes: lax.psum(to_next(x, axes), axes),
}


@pytest.mark.parametrize("how", SUMS)
def test_a_kernel_that_sums_over_an_axis_does_not_share_it(mesh, how):
    @pairwise
    def attraction(a, b, mesh_axes):
        part = jnp.tanh(a @ b.T).sum(1)
        return SUMS[how](part, mesh_axes["j"]) if mesh_axes["j"] else part

    operands = put(A, mesh, P("y")), put(B, mesh, P("y"))
    factor_axes = attraction.plan(*operands).factor_axes
    assert not set(factor_axes["i"]) & set(factor_axes["j"])
    for function in (attraction, jax.jit(attraction)):
        assert_close(function(*operands), np.tanh(A @ B.T).sum(1))


def ring_of_blocks(a, b, axes):
    def step(state, _):
        total, b = state
        return (total + jnp.tanh(a @ b.T).sum(1), to_next(b, axes)), None

    return lax.scan(step, (jnp.zeros(len(a)), b), length=lax.axis_size(axes))[0][0]


def ring_of_sums(a, b, axes):
    """The sum depends on `a` and `b` only from the second step on."""
    part = jnp.tanh(a @ b.T).sum(1)
    zeros = jnp.zeros(len(a))
    return lax.fori_loop(0, lax.axis_size(axes), lambda _, x: to_next(x, axes) + part, zeros)


def ring_of_both_operands(a, b, axes):
    total = 0
    for _ in range(lax.axis_size(axes)):
        total += jnp.tanh(a @ b.T).sum(1)
        a, b = to_next((a, b), axes)
    return total


@pytest.mark.matrix
@pytest.mark.parametrize("ring", [ring_of_blocks, ring_of_sums, ring_of_both_operands])
def test_only_a_ring_of_the_factors_own_blocks_shares_an_axis(mesh, maybe_jit, ring):
    op = pairwise(lambda a, b, mesh_axes: ring(a, b, mesh_axes["j"]))
    operands = put(A, mesh, P("y")), put(B, mesh, P("y"))
    expected = pulled_back(lambda a, b: jnp.tanh(a @ b.T).sum(1))(A, B)
    assert_close(maybe_jit(pulled_back(op))(*operands), expected)
    is_shared = set(kinds(pulled_back(op), *operands)) == {"collective-permute"}
    assert is_shared == (ring is ring_of_blocks)


def test_a_backward_rule_that_gathers_does_not_share_the_rings_axis(mesh):
    def ring(a, b, axes):
        total = a @ b.sum(0)
        for _ in range(lax.axis_size(axes) - 1):
            b = to_next(b, axes)
            total += a @ b.sum(0)
        return total

    def backward(axes, operands, g):
        a, b = operands
        g = lax.psum(g, axes)  # each copy of the result has its part of the cotangent
        da = jnp.outer(g, b.sum(0))
        return da, jnp.broadcast_to(g @ a, b.shape)

    kernel = jax.custom_vjp(ring, nondiff_argnums=(2,))
    kernel.defvjp(lambda a, b, axes: (ring(a, b, axes), (a, b)), backward)
    op = pairwise(lambda a, b, mesh_axes: kernel(a, b, mesh_axes["j"]))

    def gradients(f):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(f(a, b)).sum(), (0, 1)))

    actual = gradients(op)(put(A, mesh, P("y")), put(B, mesh, P("y")))
    assert_close(actual, gradients(lambda a, b: a @ b.sum(0))(A, B))


@pytest.mark.parametrize("axes", [("x", "y", "z"), ("z", "x"), ("y", "z", "x"), ("z", "y", "x")])
def test_a_permute_follows_the_order_of_mesh_axes(axis_type, axes):
    @sw.partitioned("i d -> i d", permutation_factors="i", need_replication_factors="d")
    def roll_twice(u, mesh_axes):
        def roll(u, _):
            last = to_next(u[-1:], mesh_axes["i"]) if mesh_axes["i"] else u[-1:]
            return jnp.concatenate([last, u[:-1]]), None

        return lax.scan(jax.jit(roll), u, length=2)[0]

    def both(u):
        rolled, pull_back = jax.vjp(roll_twice, u)
        return rolled, pull_back(u)[0]

    u = put(B, make_mesh(axis_type, x=2, y=2, z=2), P(axes))
    for function in (both, jax.jit(both)):
        assert_close(function(u), (np.roll(B, 2, 0), np.roll(B, -2, 0)))
    assert kinds(roll_twice, u) == ["collective-permute"]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_forgotten_collective_is_warned_of_only_when_the_factor_is_split(mesh, wrap):
    @sw.partitioned("i j -> i", permutation_factors="j")
    def mean(x, mesh_axes):
        return x.mean(1) / lax.axis_size(mesh_axes["j"])

    x = random(8, 12)
    assert_close(wrap(mean)(put(x, mesh, P("y"))), x.mean(1))
    with pytest.warns(UserWarning, match=r"'j' of mean is split over \('y',\).*forgotten"):
        wrap(mean)(put(x, mesh, P(None, "y")))


def test_a_factor_that_only_changes_size_needs_no_collective(mesh):
    pool = sw.partitioned("i d -> i d", permutation_factors="i")(lambda x: x[::2] + x[1::2])
    assert_close(jax.jit(pool)(put(B, mesh, P("y"))), B[::2] + B[1::2])


def test_an_exception_on_blocks_gains_the_shapes_and_the_axes(mesh, axis_type):
    op, x = sw.partitioned("i d -> i d")(lambda x: x * {24: 1}[len(x)]), put(B, mesh, P("y"))
    note = r"blocks of shapes \[\(6, 3\)\], with i over \('y',\)"
    with pytest.raises(KeyError, match=note):
        op(x)
    on_auto_axes = pytest.warns(UserWarning, match=f"KeyError.*{note}")
    with on_auto_axes if axis_type == AxisType.Auto else pytest.raises(KeyError, match=note):
        jax.jit(op)(x)


@pytest.mark.parametrize("spec", [P(), P(None, "y"), P("x", "y")])
def test_an_empty_operand_is_resharded(mesh, maybe_jit, spec):
    op = sw.partitioned("i j k -> i j", need_replication_factors="k")(lambda a: a.sum(2) + 1)
    a = put(random(8, 12, 0), mesh, P("y", None, "x"))
    assert_close(maybe_jit(lambda a: op(a, out_sharding=spec))(a), np.ones((8, 12)))
