"""`multiple_of`: a block holds whole tiles, and the split is as fine as that allows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import (
    assert_close,
    has_sharding,
    kinds,
    make_mesh,
    put,
    random,
    traffic,
    with_gradients,
)

pytestmark = pytest.mark.matrix


def within_tiles(x):
    """Fails to trace unless the rows are a multiple of 8."""
    return jnp.cumsum(jnp.sin(x).reshape(-1, 8, x.shape[1]), axis=1).reshape(x.shape)


tiled = sw.partitioned("m n -> m n", need_replication_factors="n", multiple_of={"m": 8})(
    within_tiles
)


@pytest.mark.parametrize(
    ("rows", "axes"),
    [(64, ("x", "y")), (32, ("x", "y:(1)2")), (96, ("x", "y:(1)2")), (48, ("x",)), (24, ())],
)
def test_the_plan_keeps_the_axes_that_leave_the_most_blocks(any_mesh, maybe_jit, rows, axes):
    value = random(rows, 5)
    x = put(value, any_mesh, P(("x", "y")))
    assert tiled.plan(x).factor_axes["m"] == axes
    result, pull_back = maybe_jit(lambda x: jax.vjp(tiled, x))(x)
    assert_close((result, pull_back(result)), with_gradients(within_tiles)(value))
    assert has_sharding(tiled(x), any_mesh, P(("x", "y")))
    assert traffic(tiled, x).bytes == tiled.plan(x).bytes


def test_the_plan_and_the_report_name_the_tile(any_mesh):
    x = put(random(48, 5), any_mesh, P(("x", "y")))
    cause = "to P('x', None), since a block of m must be a multiple of 8"
    (gather,) = sw.explain(tiled, x).collectives
    assert (gather.kind, gather.axes) == ("all-gather", ("y",))
    assert cause in gather.reason and cause in " ".join(repr(tiled.plan(x)).split())
    assert "multiple" not in repr(tiled.plan(put(random(64, 5), any_mesh, P(("x", "y")))))


def test_four_tiles_take_half_of_an_axis_of_eight(axis_type):
    x = put(random(32, 5), make_mesh(axis_type, x=8), P("x"))
    assert tiled.plan(x).operands[0].local_shape == (8, 5)
    (gather,) = sw.explain(tiled, x).collectives
    assert (gather.kind, gather.axes, gather.bytes) == ("all-gather", ("part of x",), 4 * 4 * 5)
    assert_close(jax.jit(tiled)(x), within_tiles(np.asarray(x)))


def test_an_axis_that_the_tiles_refuse_moves_to_another_factor(mesh):
    op = sw.partitioned("m n -> m n", multiple_of={"m": 8})(within_tiles)
    x = put(random(8, 12), mesh, P("y"))
    assert op.plan(x).factor_axes == {"m": (), "n": ("y",)}
    assert kinds(op, x) == ["all-to-all"] * 2
    assert_close(jax.jit(op)(x), within_tiles(np.asarray(x)))


def test_tiles_of_a_reduction_factor_under_vmap(mesh):
    def kernel(x):
        return within_tiles(x).sum(0)

    op = sw.partitioned("m n -> n", reduction_factors="m", multiple_of={"m": 8})(kernel)
    value = random(3, 16, 5)
    result = jax.jit(jax.vmap(op))(put(value, mesh, P(None, ("x", "y"))))
    assert_close(result, jax.vmap(kernel)(value))


def test_tiles_of_a_factor_that_shrinks(mesh):
    def pool(x):
        return within_tiles(x)[7::8]

    op = sw.partitioned("m n -> m n", permutation_factors="m", multiple_of={"m": 8})(pool)
    x = put(random(32, 5), mesh, P(("x", "y")))
    assert op.plan(x).factor_axes["m"] == ("x", "y:(1)2")
    assert_close(jax.jit(op)(x), pool(np.asarray(x)))


def test_a_size_that_is_no_multiple_is_refused_before_the_kernel_is_traced():
    with pytest.raises(ValueError, match=r"'m' has size 20.*multiple of 8.*Pad it to 24"):
        tiled(random(20, 5))


def test_so_is_one_that_only_a_result_has():
    op = sw.partitioned("m -> m n", multiple_of={"n": 4})(lambda x: jnp.outer(x, jnp.ones(6)))
    with pytest.raises(ValueError, match="'n' has size 6"):
        op(random(3))


def test_check_warns_if_the_tiles_keep_it_from_testing_a_factor(axis_type):
    false = sw.partitioned("m n -> m n", multiple_of={"m": 8})(lambda x: x - x.mean(0))
    mesh = make_mesh(axis_type, x=2)
    with pytest.warns(UserWarning, match=r"never split the factor 'm'.*3 tile.*multiple of 16"):
        sw.check(jax.jit(false), random(24, 5), mesh=mesh)
    with pytest.raises(AssertionError, match="is wrong"):
        sw.check(false, random(16, 5), mesh=mesh)
