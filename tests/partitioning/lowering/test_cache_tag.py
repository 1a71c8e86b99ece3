import jax
import jax.numpy as jnp
import numpy as np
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


def run(kernel, *static, rule="i j -> i j", **options):
    op = sw.partitioned(rule, static_argnums=range(1, 1 + len(static)), **options)(kernel)
    x = put(X, make_mesh(AxisType.Auto, x=2), P(None, "x"))
    return jax.jit(lambda x: op(x, *static))(x)


def test_a_changed_kernel_or_static_argument_is_compiled_anew(pointer_removed):
    assert_close(run(lambda x: x * 2), X * 2)
    assert_close(run(lambda x: x * 3), X * 3)
    for factor in (4, 5):
        assert_close(run(lambda x, factor: x * factor, factor), X * factor)


def test_a_change_deep_in_a_constant_is_noticed(pointer_removed):
    for value in (1, 2):
        weights = np.ones(2000, np.float32)
        weights[1000] = value
        actual = run(lambda x: x * weights, need_replication_factors="j")  # noqa: B023
        assert_close(actual, X * weights)


def test_a_change_that_shows_only_when_split_is_noticed(pointer_removed):
    options = {"rule": "i j -> i", "permutation_factors": "j"}
    run(lambda x, mesh_axes: lax.pmax(x.sum(1), mesh_axes["j"]), **options)
    mended = run(lambda x, mesh_axes: lax.psum(x.sum(1), mesh_axes["j"]), **options)
    assert_close(mended, X.sum(1))


def test_a_changed_reduction_is_noticed(pointer_removed):
    halves = X.reshape(6, 2, -1).max(2)
    for name in ("sum", "max", "min"):
        actual = run(lambda x: x.max(1), rule="i j -> i", reduction_factors={"j": name})
        assert_close(actual, getattr(halves, name)(1))


def test_a_changed_halo_or_boundary_is_noticed(pointer_removed):
    for widths, boundary, mode in [
        ((1, 0), "zero", "constant"),
        ((1, 0), "periodic", "wrap"),
        ((0, 1), "periodic", "wrap"),
    ]:
        actual = run(lambda x: jnp.diff(x), halo={"j": widths}, boundary=boundary)
        assert_close(actual, np.diff(np.pad(X, [(0, 0), widths], mode)))


@pytest.mark.parametrize("pointer_removed", [True], indirect=True)
def test_an_unchanged_kernel_is_found_again(pointer_removed, tmp_path):
    run(lambda x: x * 2)
    entries = set(tmp_path.iterdir())
    run(lambda x: x * 2)
    assert entries and set(tmp_path.iterdir()) == entries
