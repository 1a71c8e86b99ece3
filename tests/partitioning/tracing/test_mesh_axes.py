import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random


@sw.partitioned("i j -> i j")
def flat_index(x, mesh_axes):
    rows = mesh_axes.offset("i") + jnp.arange(x.shape[0])
    columns = mesh_axes.offset("j") + jnp.arange(x.shape[1])
    return rows[:, None] * mesh_axes.size("j") + columns


@pytest.mark.parametrize("spec", [P(), P("x", "y"), P(("y", "x")), P(None, ("x", "y"))], ids=str)
def test_offsets_and_sizes_give_global_indices_with_no_collective(mesh, maybe_jit, spec):
    x = put(random(16, 24), mesh, spec)
    assert (maybe_jit(flat_index)(x) == np.arange(16 * 24).reshape(16, 24)).all()
    assert kinds(flat_index, x) == []


def test_on_a_mixed_mesh_under_vmap(any_mesh):
    x = put(random(6, 16, 3), any_mesh, P("x", "y"))
    assert (jax.jit(jax.vmap(flat_index))(x) == np.arange(48).reshape(16, 3)).all()


def test_axis_names_that_need_escaping(axis_type):
    mesh = make_mesh(axis_type, **{"a b": 2, "c-d": 4})
    x = put(random(16, 24), mesh, P("c-d", "a b"))
    assert (jax.jit(flat_index)(x) == np.arange(16 * 24).reshape(16, 24)).all()


def test_the_offset_has_one_dtype_whether_the_factor_is_split_or_whole(mesh):
    op = sw.partitioned("i -> i")(lambda x, mesh_axes: x + mesh_axes.offset("i"))
    x = np.zeros(8, np.uint8)
    assert op(x).dtype == op(put(x, mesh, P("x"))).dtype == np.int32
    assert op(put(x, mesh, P("x"))).tolist() == [0] * 4 + [4] * 4


def test_a_factor_in_brackets_and_a_mean(mesh):
    @sw.partitioned("(h g) k, h -> h", reduction_factors="k")
    def mean(x, w, mesh_axes):
        total = x.reshape(len(w), mesh_axes.size("g"), -1).sum((1, 2))
        return total / (mesh_axes.size("g") * mesh_axes.size("k")) * w

    x, w = random(6, 8), random(2)
    result = jax.jit(mean)(put(x, mesh, P("x", "y")), w)
    assert_close(result, x.reshape(2, -1).mean(1) * w)


def test_it_is_still_a_dict_and_a_pytree(mesh):
    seen = []

    @sw.partitioned("i j -> i j")
    def op(x, mesh_axes):
        seen.append((mesh_axes, jax.tree.leaves(mesh_axes)))
        return x

    op(put(random(4, 3), mesh, P("x")))
    assert seen[-1] == ({"i": ("x",), "j": ()}, ["x"])


@pytest.mark.parametrize(
    ("factor", "message"),
    [("k", r"no size or offset for 'k'.*\['i', 'n'\]"), ("...", "named"), ("n", "sizes=")],
)
def test_a_factor_with_no_known_size(factor, message):
    op = sw.partitioned("... i -> ... i n")(lambda x, mesh_axes: mesh_axes.offset(factor))
    with pytest.raises(ValueError, match=message):
        op(random(2, 3))
