import jax
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardwise import _compat
from shardwise.notebook import record
from tests.helpers import assert_close, make_mesh, put, random


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Auto, x=2, y=4)


@pytest.fixture
def x(mesh):
    return put(random(8, 12), mesh, P("x", "y"))


def scale_op(**options):
    def scale(x, factor):
        return x * factor

    def partition(factor, mesh, arg_shapes, result_shape):
        sharding = arg_shapes[0].sharding
        return mesh, lambda block: block * factor, sharding, (sharding,)

    op = custom_partitioning(scale, static_argnums=(1,))
    op.def_partition(partition, **{"sharding_rule": "i j -> i j", **options})
    return op


def test_keeps_each_call_with_its_real_arguments(mesh, x):
    op = scale_op()
    kernel, partition, per_device = record(lambda x: op(x, 3), x)
    sharding = NamedSharding(mesh, P("x", "y"))

    assert kernel.callback == "kernel"
    assert kernel.arguments == {"x": jax.ShapeDtypeStruct((8, 12), x.dtype), "factor": 3}
    assert list(partition.arguments) == ["factor", "mesh", "arg_shapes", "result_shape"]
    assert partition.arguments["arg_shapes"][0].sharding.is_equivalent_to(sharding, 2)
    assert partition.returned[2].is_equivalent_to(sharding, 2)
    assert per_device.arguments["block"].shape == per_device.returned.shape == (4, 3)


def test_table_for_a_terminal(x):
    op = scale_op()
    assert repr(record(lambda x: op(x, 3), x).of("partition", "lower_fn")) == (
        "partition (call 1)\n"
        "  receives  factor: 3\n"
        "            mesh: x=2, y=4\n"
        "            arg_shapes[0]: f32[8,12] P('x', 'y')\n"
        "            result_shape: f32[8,12] P('x', 'y')\n"
        "  returns   mesh: x=2, y=4\n"
        "            lower_fn: <lambda>\n"
        "            result: P('x', 'y')\n"
        "            operands[0]: P('x', 'y')\n"
        "lower_fn (call 2)\n"
        "  receives  block: f32[4,3]\n"
        "  returns   f32[4,3]"
    )


def test_table_for_a_notebook_is_escaped_and_folds_equal_calls(x):
    op = scale_op()
    page = record(lambda x: op(op(x, 3), 3), x)._repr_html_()
    assert "&lt;lambda&gt;" in page
    assert "calls 1, 2" in page
    assert page.count("<b>") == 3


def test_records_a_rule_function(x):
    op = scale_op(sharding_rule=lambda factor, mesh, operands, results: "i j -> i j")
    (rule,) = record(lambda x: op(x, 3), x).of("rule")
    assert rule.returned == "i j -> i j"
    assert rule.arguments["operands"][0].shape == [8, 12]


def test_sees_through_jit_caches_and_leaves_nothing_behind(x):
    op, call = scale_op(), custom_partitioning.__call__
    inner = jax.jit(lambda x: op(x, 3))
    inner(x)
    first, second = record(lambda x: inner(x), x), record(inner, x)
    assert_close(inner(x.T), 3 * x.T)
    assert len(first) == len(second) == 3
    assert custom_partitioning.__call__ is call


def test_restores_jax_after_an_error(x):
    call = custom_partitioning.__call__
    with pytest.raises(ZeroDivisionError):
        record(lambda x: 1 / 0, x)
    assert custom_partitioning.__call__ is call


def test_says_when_nothing_was_called(x):
    calls = record(lambda x: x + 1, x)
    assert repr(calls) == "No callback was called."
    with pytest.raises(ValueError, match="No callback is named 'inferr'"):
        calls.of("inferr")


def test_infer_runs_exactly_where_jax_has_gspmd(x):
    op = scale_op(infer_sharding_from_operands=lambda _, mesh, args, result: args[0].sharding)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        calls = record(lambda x: op(x, 3), x)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert bool(calls.of("infer")) == _compat.HAS_GSPMD
