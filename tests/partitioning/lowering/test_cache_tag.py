import re

import jax
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, make_mesh, put, random

X = random(6, 2000)


@pytest.fixture(params=[False, True], ids=["pointer kept", "pointer removed"])
def pointer_removed(request, tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        "jax_remove_custom_partitioning_ptr_from_cache_key": request.param,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield request.param


def run(kernel, *static, rule="i j -> i j", jit=jax.jit, **options):
    op = sw.partitioned(rule, static_argnums=range(1, 1 + len(static)), **options)(kernel)
    x = put(X, make_mesh(AxisType.Auto, x=2), P(None, "x"))
    return jit(lambda x: op(x, *static))(x)


def test_a_changed_kernel_or_static_argument_is_compiled_anew(pointer_removed):
    assert_close(run(lambda x: x * 2), X * 2)
    assert_close(run(lambda x: x * 3), X * 3)
    for factor in (4, 5):
        assert_close(run(lambda x, factor: x * factor, factor), X * factor)


def test_a_change_that_shows_only_when_split_is_noticed(pointer_removed):
    options = {"rule": "i j -> i", "permutation_factors": "j"}
    run(lambda x, mesh_axes: lax.pmax(x.sum(1), mesh_axes["j"]), **options)
    mended = run(lambda x, mesh_axes: lax.psum(x.sum(1), mesh_axes["j"]), **options)
    assert_close(mended, X.sum(1))


def test_under_sw_jit_an_unchanged_kernel_is_found_again(pointer_removed, tmp_path):
    run(lambda x: x * 2, jit=sw.jit)
    entries = set(tmp_path.iterdir())
    assert_close(run(lambda x: x * 2, jit=sw.jit), X * 2)
    assert entries and set(tmp_path.iterdir()) == entries
    assert_close(run(lambda x: x * 3, jit=sw.jit), X * 3)


def test_the_tag_traces_nothing_and_stays_out_of_the_compiled_program(pointer_removed):
    """Processes whose programs differ can hang."""
    shapes = []
    op = sw.partitioned("i j -> i j")(lambda x: shapes.append(x.shape) or x * 2)
    lowered = jax.jit(op).lower(put(X, make_mesh(AxisType.Auto, x=2, y=2, z=2), P(None, "x")))
    assert len(shapes) == 3  # the call, the trial split, and the guard
    tag = re.search(r'shardwise.tag = "(\w+)"', lowered.as_text())[1]
    assert tag not in lowered.compile().as_text()
