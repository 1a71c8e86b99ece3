"""Each test fails if JAX moves something that `_compat` relies on."""

import functools

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardwise import _compat
from tests.helpers import kinds, make_mesh, put, random


def test_partition_holders_hold_the_callback():
    def partition(mesh, operands, result):
        raise NotImplementedError

    op = custom_partitioning(lambda x: x)
    op.def_partition(partition, sharding_rule="i -> i")
    x = put(random(8), make_mesh(AxisType.Auto, x=2), P("x"))
    [holder] = _compat.partition_holders(jax.jit(op).lower(x))
    assert holder.partition is partition
    assert (holder.in_tree.num_leaves, holder.out_tree.num_leaves) == (1, 1)


def test_compile_afresh_compiles_each_time(tmp_path):
    lowered = jax.jit(lambda x: x + 1).lower(1.0)
    lowered.compile()
    assert _compat.compile_afresh(lowered, {"xla_dump_to": str(tmp_path)})(1.0) == 2
    assert any(tmp_path.iterdir())


def test_xla_warnings_are_silenced_only_inside_the_block(capfd, monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")
    mesh = make_mesh(AxisType.Auto, x=2, y=4)

    def warns():
        clumsy = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P(None, "y", "x")))
        clumsy.lower(put(random(8, 8, 8), mesh, P(("x", "y")))).compile()
        return "spmd_partitioner" in capfd.readouterr().err

    with _compat.xla_warnings_silenced():
        assert not warns()
    assert warns()


def test_cudnn_is_found_only_beside_a_gpu():
    assert not _compat.has_cudnn() or jax.devices()[0].platform == "gpu"


def test_cudnn_attention_lowers_in_both_directions():
    x = jax.ShapeDtypeStruct((2, 6, 4, 8), "bfloat16")

    def both(x):
        out, lse = _compat.cudnn_attention(x, x, x, scale=1.0, causal=True)
        assert (lse.shape, lse.dtype) == ((2, 4, 6), "float32")
        return _compat.cudnn_attention(x, x, x, lse, out, x, scale=1.0, causal=True)

    text = jax.jit(both).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("__cudnn$fmhaSoftmax") == 2 and "CustomSPMDPartitioning" not in text


def test_in_mesh_order_sorts_a_per_device_functions_axes():
    found = []

    def per_device():
        found.append(_compat.in_mesh_order(("a", "b")))

    mesh = make_mesh(AxisType.Auto, b=2, c=2, a=2)
    jax.eval_shape(jax.shard_map(per_device, mesh=mesh, in_specs=(), out_specs=None))
    assert found == [("b", "a")]


def test_has_gspmd_tells_whether_the_flag_selects_it():
    x = put(random(8), make_mesh(AxisType.Auto, x=2), P("x"))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        text = jax.jit(lambda x: -x).lower(x).as_text()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert ("sdy.mesh" not in text) == _compat.HAS_GSPMD


def test_a_layout_constraint_never_gathers():
    def constrained(x):
        return _compat.with_layout_constraint(x, Layout((1, 0)))

    x = put(random(8, 6), make_mesh(AxisType.Auto, x=2), P("x"))
    assert kinds(constrained, x) == []
    assert ("LayoutConstraint" in jax.jit(constrained).lower(x).as_text()) != _compat.HAS_GSPMD


def test_text_with_constants_tells_large_constants_apart():
    def text(constant):
        return _compat.text_with_constants(jax.jit(lambda x: x + constant).trace(1.0))

    assert text(random(500)) == text(random(500)) != text(random(500, seed=1))


def only_equation(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


def test_attributes_come_back_as_they_were_given():
    call = jax.ffi.ffi_call("target", jax.ShapeDtypeStruct((), "float32"))
    composite = jax.lax.composite(lambda x, **_: x, "test.name")
    for function in (call, composite):
        given = functools.partial(function, size=3, table=np.arange(2))
        attributes = _compat.attributes_of(only_equation(given, 1.0))
        assert (attributes["size"], attributes["table"].tolist()) == (3, [0, 1])


def test_a_composites_constants_come_before_its_operands():
    constant = random(3)
    equation = only_equation(
        jax.lax.composite(lambda x, y: x * y + constant, "test.name"), 1.0, 2.0
    )
    operands = equation.invars[_compat.composite_constant_count(equation) :]
    assert [operand.aval.shape for operand in operands] == [(), ()]


def test_scan_operands_are_constants_carry_and_scanned_arrays():
    def scanned(a, b, xs):
        return jax.lax.scan(lambda carry, x: (carry + a.sum() + x, None), b, xs)

    equation = only_equation(scanned, random(2), random(3), random(4))
    shapes = [operand.aval.shape for operand in equation.invars]
    assert _compat.scan_operands(equation, shapes) == ([(2,)], [(3,)], [(4,)])


def test_varying_axes_go_unchecked_inside_the_block():
    def per_device(x):
        assert jax.typeof(jax.lax.axis_index("x")).manual_axis_type.varying == {"x"}
        with _compat.varying_axes_unchecked():
            assert not jax.typeof(jax.lax.axis_index("x")).manual_axis_type.varying

    mesh = make_mesh(AxisType.Auto, x=2)
    jax.eval_shape(jax.shard_map(per_device, mesh=mesh, in_specs=P("x"), out_specs=None), random(8))


def test_weakly_typed_gives_a_weak_type():
    assert jax.typeof(_compat.weakly_typed(jax.numpy.ones(2, "float32"))).weak_type


def test_a_tracer_is_live_until_its_transformation_ends():
    seen = []
    jax.vmap(lambda x: seen.extend([x, _compat.is_live(x)]))(random(2))
    assert seen[1] and not _compat.is_live(seen[0])


def test_to_hlo_sharding_counts_the_blocks():
    sharding = NamedSharding(make_mesh(AxisType.Auto, x=2, y=4), P("y", None, "x"))
    assert _compat.to_hlo_sharding(sharding, 3).tile_assignment_dimensions() == [4, 1, 2]


def lowered_by(rule, x):
    primitive = Primitive("test")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, rule)
    return jax.jit(lambda x: primitive.bind(x)).lower(x).as_text()


def test_a_lowered_value_is_pinned_to_its_type():
    def rule(ctx, x):
        return [_compat.lower_with_sharding_in_types(ctx, x, ctx.avals_out[0])]

    x = put(random(8), make_mesh(AxisType.Explicit, x=2), P("x"))
    assert "sdy.sharding_constraint" in lowered_by(rule, x)


def test_custom_partitioning_lowers_inside_a_primitive_that_is_given_devices():
    op = custom_partitioning(lambda x: x)
    op.def_partition(print, sharding_rule="i -> i")

    def rule(ctx, x):
        return mlir.lower_fun(op, multiple_results=False)(_compat.with_device_assignment(ctx), x)

    x = put(random(8), make_mesh(AxisType.Auto, x=2), P("x"))
    assert "CustomSPMDPartitioning" in lowered_by(rule, x)
