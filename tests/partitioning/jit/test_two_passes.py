"""What `sw.jit` partitions, and where."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise._compat import HAS_GSPMD
from tests.helpers import (
    assert_close,
    has_sharding,
    in_order,
    kinds,
    make_mesh,
    pulled_back,
    put,
    random,
)
from tests.partitioning.examples import (
    lapack_cholesky,
    layer,
    layer_by_hand,
    positive_definite,
    sharded_layer,
)
from tests.partitioning.jit.comparison import W, X, assert_like_the_callback_route
from tests.partitioning.own_kernels import cross_entropy, plain_rms_norm, rms_norm

pytestmark = pytest.mark.matrix


@pytest.fixture(params=[lambda: sharded_layer, layer_by_hand], ids=["partitioned", "by hand"])
def op(request):
    return request.param()


def there_and_back(op, w):
    return lambda x: op(op(x, w), w.T) / 8


def solve(op, x, w):
    """A fixed-point iteration, in the one primitive that keeps its jaxprs in a named tuple."""
    return lax.custom_linear_solve(lambda v: v, x, lambda _, b: there_and_back(op, w)(b))


CONSTRUCTS = {
    "alone": lambda op, x, w: op(x, w),
    "scan": lambda op, x, w: lax.scan(lambda c, _: (there_and_back(op, w)(c), c), x, length=3),
    "unrolled": lambda op, x, w: lax.scan(lambda c, _: (c * 2, op(c, w)), x, length=3, unroll=2),
    "while": lambda op, x, w: lax.while_loop(
        lambda c: (c[0] < 2) & jnp.isfinite(op(c[1], w)).all(),
        lambda c: (c[0] + 1, there_and_back(op, w)(c[1])),
        (0, x),
    ),
    "cond": lambda op, x, w: lax.cond(x[0, 0] > 0, op, lambda x, w: op(-x, w), x, w),
    "remat": lambda op, x, w: jax.checkpoint(op)(x, w),
    "jit": lambda op, x, w: jax.jit(jax.jit(op))(x, w),
    "sw.jit": lambda op, x, w: sw.jit(op)(x, w),
    "custom_vjp": lambda op, x, w: with_a_rule(op)(x, w),
    "linear solve": solve,
    "a reshaped operand": lambda op, x, w: op(x.reshape(24, 12).reshape(12, 24), w),
    "an uneven operand": lambda op, x, w: op(x[:10], w),
    "a constant operand": lambda op, x, w: op(x, jnp.asarray(W)) + op(jnp.ones((12, 24)), w),
    "an unused result": lambda op, x, w: (op(x, w), op(-x, w))[1],
}


def with_a_rule(op):
    wrapped = jax.custom_vjp(lambda x, w: op(x, w))
    wrapped.defvjp(lambda x, w: (op(x, w), (x, w)), lambda saved, _: saved)
    return wrapped


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_ops_are_found_in_any_construct(op, operands, construct):
    function = functools.partial(CONSTRUCTS[construct], op)
    assert_like_the_callback_route(function, *operands)
    assert_close(sw.jit(function)(*operands), CONSTRUCTS[construct](layer, X, W), 1e-4)


def test_an_inner_jit_is_partitioned_for_each_of_its_calls(op, auto):
    inner = jax.jit(op)
    by_rows, by_columns = (put(X, auto, P("y")), W), (X, put(W, auto, P(None, "y")))
    both = sw.jit(lambda a, b: (inner(*a), inner(*b)))
    first, second = both(by_rows, by_columns)
    assert_close([first, second], [layer(X, W)] * 2)
    assert has_sharding(first, auto, P("y")) and has_sharding(second, auto, P(None, "y"))
    assert kinds(both, by_rows, by_columns) == []


@pytest.mark.parametrize(
    "transform",
    [
        pulled_back,
        lambda f: pulled_back(jax.checkpoint(f)),
        lambda f: pulled_back(functools.partial(CONSTRUCTS["unrolled"], f)),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
        lambda f: lambda x, w: jax.vmap(pulled_back(f), (0, None))(jnp.stack([x, -x, x]), w),
    ],
    ids=["grad", "remat", "scan", "jvp", "vmap"],
)
def test_transformations_inside(any_mesh, transform):
    operands = put(X, any_mesh, P("x", "y")), put(W, any_mesh, P("y"))
    with jax.set_mesh(any_mesh):
        assert_like_the_callback_route(transform(sharded_layer), *operands)
        actual = sw.jit(transform(sharded_layer))(*operands)
    assert_close(actual, transform(layer)(X, W), 1e-4)


def attention(q):
    return sw.dot_product_attention(q, q, q, is_causal=True)


@pytest.mark.parametrize(
    "function, shape, spec",
    [
        (lambda a: sw.matmul(a, a.T, out_sharding=P("y")), (16, 24), P("x", "y")),
        (lambda a: sw.ifftn(sw.fftn(a) ** 2).real, (16, 24, 32), P("x", "y")),
        (lambda a: sw.irfftn(sw.rfftn(a) ** 2), (16, 24, 32), P("x", "y")),
        (attention, (2, 64, 3, 16), P("x", "y")),
        (lambda x: rms_norm(x, x[0]), (32, 24), P("y")),
        (lambda x: cross_entropy(x, jnp.arange(6)), (6, 24), P("x", "y")),
    ],
    ids=["matmul", "fft", "real fft", "attention", "backward kernel", "logsumexp"],
)
def test_each_kind_of_op_with_its_gradient(auto, function, shape, spec):
    with jax.set_mesh(auto):
        assert_like_the_callback_route(pulled_back(function), put(random(*shape), auto, spec))


def test_an_op_from_a_rule_table(auto):
    rule = sw.Rule("b i j -> b i j, b", need_replication_factors=("i", "j"))
    ruled = sw.with_rules(lapack_cholesky, {"lapack_spotrf_ffi": rule})
    matrices = put(positive_definite(8, size=3), auto, P("y"))
    assert assert_like_the_callback_route(lambda a: jnp.tril(ruled(a)), matrices).bytes == 0


def test_new_shardings_are_propagated_anew(op, auto):
    function = sw.jit(op)
    for spec, expected in [(P("y"), []), (P(None, "y"), ["all-reduce"]), (P("y"), [])]:
        assert_close(function(put(X, auto, spec), W), layer(X, W))
        assert kinds(function, put(X, auto, spec), W) == expected


def test_when_only_the_options_name_the_mesh(op, auto):
    rows, whole = NamedSharding(auto, P(("y", "x"))), NamedSharding(auto, P())
    x = random(16, 24)
    for options in [{"in_shardings": (rows, whole)}, {"out_shardings": rows}]:
        assert assert_like_the_callback_route(op, x, W, **options).bytes == 0
        assert has_sharding(sw.jit(op, **options)(x, W), auto, rows.spec)


def test_operands_on_two_meshes(op, operands):
    w = put(W, make_mesh(AxisType.Auto, a=4, b=2), P("b", "a"))
    assert_close(sw.jit(op)(operands[0], w), layer(X, W))


def test_a_sharding_on_part_of_an_axis(op, auto):
    function = sw.jit(lambda flat: op(flat.reshape(2, 24), W))
    assert_close(function(put(random(48), auto, P("y"))), layer(random(48).reshape(2, 24), W))


def test_on_one_device(op):
    assert_close(sw.jit(op)(X, W), layer(X, W))


@pytest.mark.parametrize("jit", [jax.jit, sw.jit], ids=["jax.jit", "sw.jit"])
def test_a_kernel_that_calls_a_hand_written_op(jit, operands):
    inner = layer_by_hand()
    op = sw.partitioned("m k, k n -> m n", reduction_factors="k")(lambda x, w: inner(x, w))
    assert_close(jit(op)(X, W), layer(X, W))
    assert_close(sw.jit(op)(*operands), layer(X, W))


@pytest.mark.parametrize(
    "manual, expected", [({"x", "y"}, []), ({"x"}, ["all-reduce"])], ids=in_order
)
def test_inside_a_shard_map(op, auto, operands, manual, expected):
    if not expected:
        operands = put(X, auto, P("x")), put(W, auto, P())
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x"), "check_vma": False}
    mapped = sw.jit(jax.shard_map(op, mesh=auto, axis_names=manual, **specs))
    assert_close(mapped(*operands), layer(X, W))
    assert kinds(mapped, *operands) == expected


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowering_for_another_platform_on_an_abstract_mesh(op, auto, platform):
    types = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(auto.abstract_mesh, spec))
        for a, spec in [(X, P("x", "y")), (W, P("y"))]
    ]
    text = sw.jit(op).trace(*types).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text
    assert text.count("stablehlo.all_reduce") == 1 and "tensor<6x6xf32>" in text


def test_export(op, operands):
    exported = jax.export.export(sw.jit(op))(*operands)
    assert "all_reduce" in exported.mlir_module()
    assert_close(jax.jit(exported.call)(*operands), layer(X, W))
    assert kinds(exported.call, *operands) == ["all-reduce"]


def test_an_exported_function_has_a_gradient(auto):
    x, w = put(random(32, 24), auto, P("y")), put(random(24), auto, P())
    exported = jax.export.export(sw.jit(lambda x, w: plain_norm_op(x, w).sum()))(x, w)
    with pytest.warns(UserWarning, match="under jax.export"):
        actual = jax.jit(jax.grad(exported.call))(x, w)
    assert_close(actual, jax.grad(lambda x: plain_rms_norm(x, w).sum())(x))


plain_norm_op = sw.partitioned("m n, n -> m n", need_replication_factors="n")(plain_rms_norm)


@pytest.mark.parametrize("kind", ["pure", "io", "debug"])
def test_a_host_callback_gets_blocks(auto, kind):
    shapes = []

    def on_host(x):
        shapes.append(x.shape)
        return np.sin(x)

    @sw.partitioned("i j -> i j")
    def op(x):
        if kind == "debug":
            jax.debug.callback(lambda x: on_host(x) is None, x)
            return jnp.sin(x)
        call = jax.pure_callback if kind == "pure" else io_callback
        return call(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    function, x = sw.jit(op), put(X, auto, P("x", "y"))
    for _ in range(2):
        assert_close(function(x), np.sin(X))
    jax.effects_barrier()
    assert shapes == [(6, 6)] * 16
    assert kinds(function, x) == []


def test_a_kernel_that_fails_on_its_blocks_runs_whole(auto):
    @sw.partitioned("i j -> i j")
    def op(x):
        assert x.shape[0] != 3
        return jnp.sin(x)

    with pytest.warns(UserWarning, match="fails on the blocks"):
        assert_close(sw.jit(op)(put(X, auto, P("y"))), np.sin(X))


def test_a_kernel_that_changed_since_the_call_is_refused(operands):
    class Settings:
        scale = 2.0

    op = sw.partitioned("i j -> i j")(lambda x: x * Settings.scale)

    def function(x):
        result, Settings.scale = op(x), Settings.scale + 1
        return result

    with pytest.raises(ValueError, match="has changed since the call"):
        sw.jit(function)(operands[0])


def test_equal_calls_trace_the_kernel_for_blocks_once(auto):
    traces = []
    op = sw.partitioned("i j -> i j")(lambda x: traces.append(x.shape) or jax.nn.relu(x))
    sw.jit(lambda x: op(op(op(op(x)))))(put(X, auto, P("y")))
    assert traces.count((3, 24)) == 1


def test_an_op_that_another_primitive_creates_is_left_to_the_callbacks(operands):
    primitive = jax.extend.core.Primitive("lowers_to_an_op")
    primitive.def_abstract_eval(lambda x, w: x.update(shape=(12, 20)))
    rule = jax.interpreters.mlir.lower_fun(sharded_layer, multiple_results=False)
    jax.interpreters.mlir.register_lowering(primitive, rule)
    function = sw.jit(lambda x, w: primitive.bind(x, w) + sharded_layer(x, w))
    assert function.lower(*operands).as_text().count("@CustomSPMDPartitioning") == 1
    assert_close(function(*operands), 2 * layer(X, W))


@pytest.mark.skipif(not HAS_GSPMD, reason="this JAX has no GSPMD")
def test_gspmd_is_refused(operands):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.raises(ValueError, match="jax_use_shardy_partitioner is off"):
            sw.jit(lambda x, w: sharded_layer(x, w))(*operands)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
