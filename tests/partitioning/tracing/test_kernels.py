"""What a kernel may be, take and return."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random
from tests.partitioning.examples import lapack_cholesky, positive_definite

X = random(8, 12)


def gradient(f):
    return jax.jit(jax.grad(lambda x, *rest: jnp.sin(f(x, *rest)).sum()))


def log_det(a):
    return 2 * jnp.log(jnp.diagonal(lapack_cholesky(a), 0, -2, -1)).sum(-1)


log_det_jvp = jax.custom_jvp(log_det)
log_det_jvp.defjvps(lambda da, _, a: (jnp.linalg.inv(a) * da).sum((-2, -1)))
log_det_vjp = jax.custom_vjp(log_det)
log_det_vjp.defvjp(
    lambda a: (log_det(a), a), lambda a, ct: (ct[..., None, None] * jnp.linalg.inv(a),)
)


@pytest.mark.parametrize("kernel", [log_det_jvp, log_det_vjp], ids=["custom_jvp", "custom_vjp"])
def test_custom_derivative_around_an_ffi_call(mesh, kernel):
    op, values = sw.partitioned("... i j -> ...")(kernel), positive_definite(2, 8, size=3)
    a = put(values, mesh, P("x", "y"))
    expected = gradient(lambda a: jnp.linalg.slogdet(a)[1])(values)
    assert_close(gradient(op)(a), expected)
    assert_close(jax.jit(jax.vmap(gradient(op)))(a), expected)
    assert kinds(gradient(op), a) == []


def double_with_pallas(x):
    def body(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def test_pallas(mesh):
    op, x = sw.partitioned("i j -> i j")(double_with_pallas), put(X, mesh, P("x", "y"))
    assert_close(jax.jit(op)(x), 2 * X)
    assert kinds(op, x) == []


def test_own_psum_has_the_right_gradient(mesh):
    @sw.partitioned("b v -> b", permutation_factors=("v",))
    def log_sum_exp(x, mesh_axes):
        return jnp.log(lax.psum(jnp.exp(x).sum(1), mesh_axes["v"]))

    x = put(X, mesh, P("x", "y"))
    assert_close(gradient(log_sum_exp)(x), gradient(lambda x: jax.nn.logsumexp(x, 1))(X))
    assert kinds(log_sum_exp, x) == ["all-reduce"]


def test_a_ring_shares_its_axis_with_a_factor_that_it_never_meets(mesh):
    @sw.partitioned("i d, j d -> i", permutation_factors=("j",))
    def attraction(a, b, mesh_axes):
        count, total = lax.axis_size(mesh_axes["j"]), jnp.tanh(a @ b.T).sum(1)
        for _ in range(count - 1):
            b = lax.ppermute(b, mesh_axes["j"], [(i, (i + 1) % count) for i in range(count)])
            total += jnp.tanh(a @ b.T).sum(1)
        return total

    def both(f):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(f(a, b)).sum(), (0, 1)))

    a, b = random(8, 3), random(12, 3)
    operands = put(a, mesh, P("y")), put(b, mesh, P("y"))
    assert_close(both(attraction)(*operands), both(lambda a, b: jnp.tanh(a @ b.T).sum(1))(a, b))
    assert set(kinds(both(attraction), *operands)) == {"collective-permute"}


def test_own_psum_never_shares_its_axis(mesh):
    @sw.partitioned("i d, j d -> i", permutation_factors=("j",))
    def attraction(a, b, mesh_axes):
        return lax.psum(jnp.tanh(a @ b.T).sum(1), mesh_axes["j"])

    a, b = random(8, 3), random(12, 3)
    actual = jax.jit(attraction)(put(a, mesh, P("y")), put(b, mesh, P("y")))
    assert_close(actual, np.tanh(a @ b.T).sum(1))


@pytest.mark.parametrize("kind", ["reduction_factors", "permutation_factors"])
def test_a_result_is_never_summed_over_an_axis_that_splits_it(mesh, kind):
    options = {"permutation_factors": ("i",)}
    options[kind] = (*options.get(kind, ()), "j")

    @sw.partitioned("d i, d j -> d i", **options)
    def scaled(a, b, mesh_axes):
        total = b.sum(1, keepdims=True) + 0 * lax.axis_index(mesh_axes["i"])
        return a * (total if kind == "reduction_factors" else lax.psum(total, mesh_axes["j"]))

    a, b = random(3, 8), random(3, 12)
    actual = jax.jit(scaled)(put(a, mesh, P(None, "y")), put(b, mesh, P(None, "y")))
    assert_close(actual, a * b.sum(1, keepdims=True))


def test_mesh_axes_has_every_factor(mesh):
    seen = []

    @sw.partitioned("... i j -> ... i j", need_replication_factors=("j",))
    def record(mesh_axes, x):
        seen.append(dict(mesh_axes))
        return x

    jax.jit(record)(put(random(2, 4, 3), mesh, P("x", "y")))
    assert seen[0] == {"...": (), "i": (), "j": ()}
    assert seen[-1] == {"...": ("x",), "i": ("y",), "j": ()}


def test_several_results_scalars_pytrees_and_keywords(mesh):
    @sw.partitioned("i j, j, -> i j, ", reduction_factors=("i", "j"), static_argnames="power")
    def moments(x, weights, unused=None, *, power):
        scaled = x * weights["column"] * weights["overall"]
        return {"scaled": scaled, "total": (scaled**power).sum()}

    column, x = random(12), put(X, mesh, P("x", "y"))

    def call(x, power):
        return moments(weights={"column": column, "overall": 0.5}, x=x, unused=None, power=power)

    for power in (2, 3):
        expected = {"scaled": X * column / 2, "total": ((X * column / 2) ** power).sum()}
        assert_close(call(x, power), expected)
        assert_close(jax.jit(call, static_argnums=1)(x, power), expected)
    assert kinds(lambda x: call(x, 2), x) == ["all-reduce"]


def test_equal_static_arguments_of_different_types_are_told_apart():
    scale = sw.partitioned("i -> i", static_argnums=1)(lambda x, factor: x * factor)
    x = np.arange(3, dtype=np.int32)
    assert (scale(x, 2).dtype, scale(x, 2.0).dtype) == (np.int32, np.float32)


def test_a_python_scalar_stays_weakly_typed(mesh):
    scale = sw.partitioned("i j, -> i j")(lambda x, factor: x * factor)
    result = jax.jit(scale)(put(X.astype(jnp.bfloat16), mesh, P("x", "y")), 2.0)
    assert result.dtype == jnp.bfloat16
    np.testing.assert_array_equal(result, X.astype(jnp.bfloat16) * 2)


@pytest.mark.parametrize("dtype", [np.complex64, np.int32, np.bool_])
@pytest.mark.parametrize("out_sharding", [P(), P("y")])
def test_sums_of_any_dtype(mesh, dtype, out_sharding):
    x, w = (random(*shape, dtype=dtype) for shape in [(8, 12), (12, 5)])
    if dtype is np.bool_:
        x, w = random(8, 12) > 1, random(12, 5) > 0
    function = jax.jit(functools.partial(sw.matmul, out_sharding=out_sharding))
    result = function(put(x, mesh, P(None, "y")), put(w, mesh, P("y")))
    assert result.dtype == dtype
    np.testing.assert_allclose(result, x @ w, atol=1e-5)


def test_settings_are_read_at_the_call(mesh):
    def precise(x):
        with jax.default_matmul_precision("highest"):
            return sw.matmul(x, x.T)

    compiled = jax.jit(precise).lower(put(X, mesh, P("x"))).compile()
    assert "operand_precision={highest,highest}" in compiled.as_text()


def test_a_random_key_as_an_operand(mesh):
    @sw.partitioned("i j, i -> i j", need_replication_factors=("j",))
    def add_noise(x, keys):
        return x + jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)

    keys, x = jax.random.split(jax.random.key(0), 8), put(X, mesh, P("y"))
    expected = X + jax.vmap(lambda key: jax.random.normal(key, (12,)))(keys)
    assert_close(jax.jit(add_noise)(x, keys), expected)
    assert kinds(add_noise, x, keys) == []


def test_compound_sizes_follow_from_the_shapes(mesh):
    op = sw.partitioned("(h g) d, h d -> (h g) d")(
        lambda q, k: q * jnp.repeat(k, q.shape[0] // k.shape[0], 0)
    )
    for heads in (12, 4):  # with 4, g has size 1, which Shardy refuses in brackets
        q, k = random(heads, 6), random(4, 6, seed=1)
        operands = put(q, mesh, P("y", "x")), put(k, mesh, P("y", "x"))
        assert_close(jax.jit(op)(*operands), q * np.repeat(k, heads // 4, 0))
        assert kinds(op, *operands) == []


@pytest.mark.parametrize("sizes", [(0, 8, 3), (6, 0, 3), (6, 8, 0), (6, 8, 1), (6, 1, 3)], ids=str)
def test_dimensions_of_size_0_and_1(mesh, sizes):
    m, k, n = sizes
    x, w = random(m, k), random(k, n)
    k_axis = None if k == 1 else "y"
    operands = put(x, mesh, P("x", k_axis)), put(w, mesh, P(k_axis))
    assert_close(sw.matmul(*operands), x @ w)
    assert_close(jax.jit(sw.matmul)(*operands), x @ w)


def test_an_empty_operand_does_not_stop_the_others_being_split(mesh):
    op = sw.partitioned("i j, e -> i j")(lambda x, unused: x + unused.sum())
    operands = put(X, mesh, P("x", "y")), np.zeros(0, np.float32)
    assert has_sharding(jax.jit(op)(*operands), mesh, P("x", "y"))
    assert kinds(op, *operands) == []


def test_an_op_inside_a_kernel(mesh):
    op = sw.partitioned("m k, k n -> m n")(lambda x, w: jax.nn.relu(sw.matmul(x, w)))
    w = random(12, 4)
    operands = put(X, mesh, P("x")), put(w, mesh, P(None, "y"))
    assert_close(gradient(op)(*operands), gradient(lambda x, w: jax.nn.relu(x @ w))(X, w))
    assert kinds(op, *operands) == []


def through_host(x):
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_host_callbacks_run_on_each_block_on_explicit_axes():
    shapes = []

    @sw.partitioned("i j -> i j")
    def negate(x):
        jax.debug.callback(lambda block: shapes.append(block.shape), x)
        return through_host(x)

    x = put(X, make_mesh(AxisType.Explicit, x=2, y=4), P("x", "y"))
    assert_close(jax.jit(negate)(x), -X)
    jax.effects_barrier()
    assert shapes == [(4, 3)] * 8
    assert_close(jax.jit(negate)(X), -X)


@pytest.mark.parametrize("kernel", [through_host, lambda x: jax.debug.print("{}", x[0, 0]) or -x])
def test_host_callbacks_run_whole_with_a_warning_on_auto_axes(kernel):
    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("x", "y"))
    with pytest.warns(UserWarning, match="host callback.*Explicit axes"):
        assert_close(jax.jit(sw.partitioned("i j -> i j")(kernel))(x), -X)


@pytest.mark.parametrize("fault", ["host callback", "ZeroDivisionError"])
def test_a_kernel_that_fails_only_on_blocks_runs_whole_on_auto_axes(fault):
    @sw.partitioned("i j -> i j")
    def negate(x):
        if x.shape == X.shape:
            return -x
        return through_host(x) if fault == "host callback" else x * (1 / 0)

    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("x", "y"))
    with pytest.warns(UserWarning, match=f"runs it whole.*{fault}"):
        assert_close(jax.jit(negate)(x), -X)


def test_an_exception_on_blocks_keeps_its_type_on_explicit_axes():
    op = sw.partitioned("i j -> i j")(lambda x: x / (x.shape[0] // 8) * (1 / (x.shape[0] // 8)))
    with pytest.raises(ZeroDivisionError):
        jax.jit(op)(put(X, make_mesh(AxisType.Explicit, x=2, y=4), P("x")))


def test_a_constant_that_is_computed_while_tracing_gets_no_mesh(any_mesh, maybe_jit):
    @sw.partitioned("i j -> i j", need_replication_factors=("j",))
    def scaled(x):
        with jax.ensure_compile_time_eval():
            scales = jnp.arange(12.0) + 1
        assert jax.typeof(scales).sharding.mesh.empty
        return x * scales

    with jax.set_mesh(any_mesh):
        x = put(X, any_mesh, P("x"))
        assert_close(maybe_jit(scaled)(x), X * np.arange(1, 13))
        gradient = maybe_jit(jax.grad(lambda x: scaled(x).sum()))(x)
    assert_close(gradient, np.ones_like(X) * np.arange(1, 13))
