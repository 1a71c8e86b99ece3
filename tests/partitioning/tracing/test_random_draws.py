"""A kernel must not draw the same random numbers for different blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap
from jax.random import bernoulli, fold_in, gamma, normal, split
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random

pytestmark = pytest.mark.matrix

X = random(8, 12)
CURES = "(?s)same numbers. Pass a key for each row.*fold_in.*need_replication_factors"
by_rows = sw.partitioned("b d, -> b d", need_replication_factors=("d",))


def noisy(x, key):
    return x + normal(key, x.shape)


def scanned(x, key):
    def step(key, row):
        key, own = split(key)
        return key, noisy(row, own)

    return lax.scan(step, key, x)[1]


def by_position(x, key, mesh_axes):
    rows = mesh_axes.offset("b") + jnp.arange(len(x))
    return vmap(noisy)(x, vmap(fold_in, (None, 0))(key, rows))


def cut_from_the_whole(x, key, mesh_axes):
    whole = normal(key, (mesh_axes.size("b"), x.shape[1]))
    return x + lax.dynamic_slice_in_dim(whole, mesh_axes.offset("b"), len(x))


REPEATING = {
    "dropout": lambda x, key: x * bernoulli(key, 0.5, x.shape),
    "a draw for each row": lambda x, key: x * normal(key, (len(x), 1)),
    "gamma": lambda x, key: x * gamma(key, 2.0, x.shape),
    "its own key": lambda x, _: noisy(x, jax.random.key(0, impl="rbg")),
    "behind jit": jax.jit(noisy),
    "behind split": lambda x, key: noisy(x, split(key)[1]),
    "split by the block's rows": lambda x, key: vmap(noisy)(x, split(key, len(x))),
    "a Python loop": lambda x, key: jnp.stack(list(map(noisy, x, split(key, len(x))))),
    "positions in the block": lambda x, key: vmap(
        lambda row, i: noisy(row, fold_in(key, i)),
    )(x, jnp.arange(len(x))),
    "a scan over the rows": scanned,
    "a branch": lambda x, key: lax.cond(x[0, 0] > 9, lambda x, _: x, noisy, x, key),
    "behind checkpoint": jax.checkpoint(noisy),
    "in another op": lambda x, key: by_rows(noisy)(x, key),
}
RIGHT = {
    "one draw for all rows": lambda x, key: x + normal(key, x.shape[1:]),
    "the same in a loop": lambda x, key: lax.map(lambda row: noisy(row, key), x),
    "the same in a Python loop": lambda x, key: jnp.stack([noisy(row, key) for row in x]),
    "a scan over the columns": lambda x, key: x + scanned(jnp.zeros(x.shape[1]), key),
    "a key from the data": lambda x, key: vmap(
        lambda row: noisy(row, fold_in(key, (99 * row[0]).astype(int)))
    )(x),
    "positions in the whole array": by_position,
    "positions, and one draw for all": lambda x, key, mesh_axes: (
        by_position(x, key, mesh_axes) + normal(key, (2,)).sum() + normal(key, (8,)).sum()
    ),
    "cut from a whole draw": cut_from_the_whole,
}


@pytest.mark.parametrize("name", REPEATING)
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_a_draw_that_shrinks_with_the_block_is_refused(mesh, maybe_jit, name, make_key):
    key = make_key(0)
    rule = sw.Rule(f"b d, {'k' * key.ndim} -> b d", need_replication_factors=("d",))
    kernel = REPEATING["dropout" if key.ndim and name == "in another op" else name]
    with pytest.raises(ValueError, match=CURES):
        maybe_jit(sw.partitioned(rule)(kernel))(put(X, mesh, P("y")), key)


@pytest.mark.parametrize("name", RIGHT)
def test_any_other_draw_gives_the_numbers_of_one_device(mesh, maybe_jit, name):
    op, key = by_rows(RIGHT[name]), jax.random.key(0)
    assert_close(maybe_jit(op)(put(X, mesh, P("y")), key), op(X, key))
    assert kinds(op, put(X, mesh, P("y")), key) == []


def test_a_key_for_each_device_is_the_kernels_own_choice(mesh):
    op = by_rows(lambda x, key, mesh_axes: noisy(x, fold_in(key, lax.axis_index(mesh_axes["b"]))))
    noise = jax.jit(op)(put(np.zeros_like(X), mesh, P("y")), jax.random.key(0))
    assert len(np.unique(noise)) == X.size


def test_keys_for_rows_do_not_serve_split_columns(mesh):
    op, keys = sw.partitioned("b d, b -> b d")(vmap(noisy)), split(jax.random.key(0), 8)
    assert_close(jax.jit(op)(put(X, mesh, P("y")), keys), vmap(noisy)(X, keys))
    with pytest.raises(ValueError, match=CURES):
        op(put(X, mesh, P("y", "x")), keys)


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
def test_where_xla_chooses_such_a_split_the_kernel_runs_whole(jit):
    op, keys = sw.partitioned("b d, b -> b d")(vmap(noisy)), split(jax.random.key(0), 8)
    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("y", "x"))
    with pytest.warns(UserWarning, match=CURES):
        assert_close(jit(op)(x, keys), vmap(noisy)(X, keys))


def test_a_backward_kernel_that_draws_its_mask_again(mesh):
    op = by_rows(lambda x, key: 2 * x)
    op.defvjp(lambda x, key: (2 * x, key), lambda key, d: (noisy(d, key), None), residuals="")
    with pytest.raises(ValueError, match=CURES):
        jax.grad(lambda x: op(x, jax.random.key(0)).sum())(put(X, mesh, P("y")))


def test_under_vmap_and_grad(mesh):
    op, keys = by_rows(by_position), split(jax.random.key(0), 2)
    gradient = jax.jit(jax.grad(lambda x, keys: jnp.sin(vmap(op)(x, keys)).sum()))
    x = random(2, 8, 12)
    assert_close(gradient(put(x, mesh, P("x", "y")), put(keys, mesh, P("x"))), gradient(x, keys))
