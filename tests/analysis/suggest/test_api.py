"""The arguments that `suggest_rule` takes, what it gives a kernel, and its errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.analysis.suggest import kernels
from tests.analysis.suggest.cases import by_rows, like, on_host
from tests.helpers import assert_close, kinds, make_mesh, put, random

X, W = random(8, 12), random(12, 6)
MATMUL = sw.Rule("a b, b c -> a c", reduction_factors="b")


def test_the_rule_splits_other_sizes_with_one_all_reduce(mesh):
    rule = sw.suggest_rule(kernels.fused_mlp, *kernels.CASES["fused_mlp"].args)
    op = sw.partitioned(rule)(kernels.fused_mlp)
    arrays = random(14, 5), random(5, 20), random(20, 3)
    specs = P("x"), P(None, "y"), P("y")
    operands = [put(array, mesh, spec) for array, spec in zip(arrays, specs, strict=True)]
    assert_close(jax.jit(op)(*operands), kernels.fused_mlp(*arrays))
    assert kinds(op, *operands) == ["all-reduce"]


def test_sharded_arguments_and_a_mesh_change_nothing(mesh):
    with jax.set_mesh(mesh):
        assert sw.suggest_rule(jnp.matmul, put(X, mesh, P("x", "y")), W) == MATMUL
        assert jax.sharding.get_mesh() == mesh


def test_other_arguments_are_passed_as_they_are():
    def kernel(x, name, axis, nothing):
        return getattr(jnp, name)(x, axis)

    assert sw.suggest_rule(kernel, X, "max", 0, None) == sw.Rule(
        "a b -> b", reduction_factors={"a": "max"}
    )


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn", "int4", "uint64"])
def test_other_dtypes(dtype):
    def kernel(x, w):
        return x.astype(float) @ w.astype(float)

    with jax.enable_x64(True):
        assert sw.suggest_rule(kernel, *(np.ones_like(x, dtype) for x in (X, W))) == MATMUL


def test_sixteen_operands():
    rule = sw.suggest_rule(lambda *xs: jnp.tanh(jnp.stack(xs)).prod(0).sum(1), *[X] * 16)
    assert rule == sw.Rule(f"{', '.join(['a b'] * 16)} -> a", reduction_factors="b")


def test_a_kernel_that_takes_no_long_dimension():
    def kernel(x):
        assert len(x) <= 8
        return jnp.tanh(x)

    assert sw.suggest_rule(kernel, X) == sw.Rule("a b -> a b")


def test_native_code_gets_only_shapes_that_match_and_that_tracing_accepts():
    seen = set()

    def native(x, w):
        seen.add((x.shape, w.shape))
        return x @ w

    def kernel(x, w):
        assert len(x) % 4 == 0
        return on_host(native, like(x, (len(x), w.shape[1])), x, w)

    rule = sw.suggest_rule(kernel, X, W)
    assert rule == sw.Rule(MATMUL.spec, reduction_factors="b", multiple_of={"a": 4})
    assert len(seen) > 10 and all(m % 4 == 0 and k == rows for (m, k), (rows, _) in seen)


def test_native_code_with_a_fixed_result_shape_gets_no_other_shape():
    seen = set()

    def native(x):
        seen.add(x.shape)
        return 2 * x

    rule = sw.suggest_rule(lambda x: on_host(native, like(X), x), X)
    assert rule.need_replication_factors == ("a", "b") and seen == {X.shape}


def test_values_that_a_callback_refuses_leave_no_trace(caplog, capfd):
    _, kernel, args = kernels.CASES["lookup_that_refuses_negative_ids"]
    sw.suggest_rule(kernel, *args)
    assert not caplog.records and not capfd.readouterr().err
    with pytest.raises(Exception, match="IndexError"):
        jax.block_until_ready(kernel(args[0], -1 - args[1]))
    assert caplog.records


def test_the_arguments_are_not_changed():
    x, ids = X.copy(), np.arange(8)
    sw.suggest_rule(lambda x, ids: x * ids[:, None], x, ids)
    assert (x == X).all() and (ids == np.arange(8)).all()


def noisy(size):
    rng = np.random.default_rng(0)

    def kernel(x):
        return on_host(lambda x: np.float32(x * (1 + size * rng.normal(size=x.shape))), like(x), x)

    return kernel


def test_rounding_that_differs_between_runs_is_allowed():
    assert sw.suggest_rule(noisy(1e-7), X) == sw.Rule("a b -> a b")


@pytest.mark.parametrize(
    "kernel", [noisy(0.1), lambda x: x + np.random.default_rng().random()], ids=["run", "trace"]
)
def test_a_kernel_that_is_not_deterministic(kernel):
    with pytest.raises(ValueError, match=r"is not deterministic.* Pass any random key"):
        sw.suggest_rule(kernel, X)


@pytest.mark.parametrize("args", [(), ([1.0, 2.0],), (random(1, 1),), (random(0, 4),)])
def test_an_example_with_nothing_to_cut(args):
    with pytest.raises(ValueError, match=r"too small to cut.* Pass NumPy or JAX arrays"):
        sw.suggest_rule(lambda *args: args, *args)


def test_a_batch_of_one():
    cure = r"Dimension 0 of x has size 1\. Make it 4 or more\.$"
    with pytest.raises(ValueError, match=cure):
        sw.suggest_rule(kernels.softmax, X[:1])
    with pytest.warns(UserWarning, match=cure):
        assert sw.suggest_rule(kernels.matmul, X[:1], W).need_replication_factors == ("a",)


def test_a_dimension_of_size_one_that_broadcasts_gives_no_warning():
    assert sw.suggest_rule(jnp.multiply, X, X[:, :1]).spec == "a b, a c -> a b"


def test_a_tile_that_is_larger_than_the_example():
    def kernel(x):
        return by_rows(jax.nn.softmax, x, min(64, len(x)))

    with pytest.raises(ValueError, match=r"has size 8\. .* tiles of 64\. Make it 128\."):
        sw.suggest_rule(kernel, X)
    expected = sw.Rule("a b -> a b", need_replication_factors="b", multiple_of={"a": 64})
    assert sw.suggest_rule(kernel, random(128, 12)) == expected


def test_a_large_tile_is_found_although_the_rows_are_wide():
    with pytest.raises(ValueError, match="tiles of 256"):
        sw.suggest_rule(lambda x: by_rows(jax.nn.softmax, x, min(256, len(x))), random(16, 2048))


def test_a_large_value_inside_the_kernel_limits_the_longer_sample():
    lengths = []

    def kernel(x):
        jax.debug.callback(lambda x: lengths.append(len(x)), x)
        return jnp.diagonal(jnp.outer(x, x))

    assert sw.suggest_rule(kernel, random(8)) == sw.Rule("a -> a")
    assert 8 < max(lengths) <= 2**12


def test_an_example_that_is_too_large_is_never_run():
    def kernel(x):
        return on_host(pytest.fail, like(x, (len(x), 2**20)), x)

    with pytest.raises(ValueError, match=r"too large.* 8,388,704 elements"):
        sw.suggest_rule(kernel, X)


def test_an_example_with_no_values():
    with pytest.raises(TypeError, match="suggest_rule runs the function, so it needs arrays"):
        sw.suggest_rule(jnp.tanh, like(X))


def test_the_kernels_own_error_is_raised_with_a_note():
    with pytest.raises(jax.errors.TracerArrayConversionError) as caught:
        sw.suggest_rule(lambda x: np.tanh(x), X)
    assert "jax.pure_callback" in caught.value.__notes__[-1]


def test_check_points_here_only_where_a_rule_can_be_suggested():
    def verdict(fn, **options):
        with pytest.raises(AssertionError) as caught:
            sw.check(fn, X, mesh=make_mesh(AxisType.Auto, x=2), **options)
        return str(caught.value)

    def partition(mesh, operands, result):
        return mesh, kernels.softmax, operands[0].sharding, (operands[0].sharding,)

    by_hand = custom_partitioning(kernels.softmax)
    by_hand.def_partition(partition, sharding_rule="m n -> m n")
    partitioned = functools.partial(sw.partitioned, "m n -> m n")
    for op in by_hand, partitioned()(kernels.softmax):
        assert verdict(op).endswith("sw.suggest_rule(kernel, *args) proposes one.")

    stencil = partitioned(halo={"n": 1})(lambda x: jnp.roll(x, 2, 1)[:, 1:-1])
    backward = partitioned()(lambda x: x)
    backward.defvjp(lambda x: (x, ()), lambda _, dy: dy * len(dy) / 8)
    for text in verdict(stencil), verdict(backward, grad=True), verdict(jnp.sin, reference=jnp.cos):
        assert "suggest_rule" not in text
