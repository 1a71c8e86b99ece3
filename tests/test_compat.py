"""Each test fails if JAX moves something that `_compat` relies on."""

import functools
import inspect
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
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


def test_without_concrete_mesh_works_while_tracing():
    def function(x):
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with _compat.without_concrete_mesh(), no_mesh, jax.ensure_compile_time_eval():
            assert len(jax.numpy.arange(4).devices()) == 1
        return x

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, x=2)):
        jax.jit(function)(1.0)
        assert jax.sharding.get_mesh() == mesh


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


def test_splash_attention_has_its_tables_and_three_calls():
    tables, *calls = _compat.splash_attention()
    assert {"data_next", "block_mask", "q_sequence"} <= set(tables._fields)
    assert all("mask_function" in inspect.signature(call).parameters for call in calls)


def test_named_axes_are_those_of_shard_map_and_vmap():
    found = []
    mapped = jax.vmap(lambda x: found.extend(_compat.named_axes()), axis_name="batch")
    mesh = make_mesh(AxisType.Auto, b=2, a=4)
    jax.eval_shape(jax.shard_map(mapped, mesh=mesh, in_specs=P(), out_specs=None), random(3))
    assert dict(found) == {"b": 2, "a": 4, "batch": 3}


def test_a_jit_is_made_again_with_its_options():
    jit = _compat.with_the_options_of(jax.jit(lambda x, n: x, static_argnums=1))
    assert jit(lambda x, n: x[:n])(random(4), 2).shape == (2,)
    assert _compat.with_the_options_of(lambda x: x) is None


def test_a_jaxpr_loses_its_internal_refs():
    closed = jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(random(3))
    assert closed.effects and not _compat.without_internal_refs(closed).effects


def test_sharding_errors_cover_what_explicit_axes_refuse():
    x = put(random(8, 8), make_mesh(AxisType.Explicit, x=2), P("x"))
    for refused in (lambda: x.T @ x, lambda: x @ x.T):
        with pytest.raises(_compat.SHARDING_ERRORS[:2]):
            jax.eval_shape(refused)


def test_only_an_old_jax_aborts_on_an_axis_name_that_is_not_ascii():
    script = """
import jax, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
jax.config.update("jax_num_cpu_devices", 2)
jax.set_mesh(jax.make_mesh((2,), ("\\xe9",), devices=jax.devices("cpu")))
jax.numpy.ones(2) + 1
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (done.returncode != 0) == _compat.NEEDS_ASCII_AXIS_NAMES


def test_stack_frames_can_be_left_out_of_the_rest_of_a_module():
    def lower(ctx, x):
        _compat.stop_recording_stack_frames(ctx)
        return [x]

    stop = Primitive("stop")
    stop.def_abstract_eval(lambda x: x)
    mlir.register_lowering(stop, lower)

    def earlier(x):
        return jax.lax.sin(x)

    def later(x):
        return jax.lax.cos(x)

    text = jax.jit(lambda x: later(stop.bind(earlier(x)))).lower(1.0).as_text(debug_info=True)
    assert '.earlier"' in text
    assert '.later"' not in text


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


def test_an_array_takes_a_weak_type():
    weak = jax.ShapeDtypeStruct((2,), "float32", weak_type=True)
    assert _compat.with_weak_type_of(jax.numpy.ones(2, "float32"), weak).weak_type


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


def test_custom_partitioning_lowers_inside_a_primitive_that_is_given_devices():
    op = custom_partitioning(lambda x: x)
    op.def_partition(print, sharding_rule="i -> i")

    def rule(ctx, x):
        with_devices = _compat.with_device_assignment(ctx, mesh.abstract_mesh)
        return mlir.lower_fun(op, multiple_results=False)(with_devices, x)

    mesh = make_mesh(AxisType.Auto, x=2)
    x = put(random(8), mesh, P("x"))
    assert "CustomSPMDPartitioning" in lowered_by(rule, x)


def test_a_primitive_is_lowered_with_another_rule():
    traced = jax.jit(jax.lax.neg).trace(1.0)
    lowered = _compat.lower_with_rule(traced, None, jax.lax.neg_p, lambda ctx, x: [x])
    assert "negate" not in lowered.as_text()
    assert "negate" in traced.lower().as_text()


def test_a_lowered_program_has_its_meshs_devices():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[::-1], ("x",))

    def devices(mesh):
        x = jax.ShapeDtypeStruct((8,), "float32", sharding=NamedSharding(mesh, P("x")))
        return _compat.devices_of(jax.jit(jax.lax.neg).trace(x).lower(lowering_platforms=("cpu",)))

    assert devices(mesh) == tuple(mesh.devices)
    assert devices(mesh.abstract_mesh) is None


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_is_tracing_inside_any_transformation(transform):
    seen = [_compat.is_tracing()]
    x = 1.0 if transform is jax.grad else np.ones(2)
    transform(lambda x: seen.append(_compat.is_tracing()) or x)(x)
    assert seen == [False, True]


def test_static_arguments_are_completed_from_the_signature():
    jitted = jax.jit(lambda x, n: x, static_argnames="n")
    assert _compat.static_arguments(jitted) == ((1,), ("n",))


def test_an_inline_jit_leaves_no_equation():
    closed = jax.make_jaxpr(jax.jit(jax.lax.neg, inline=_compat.INLINE))(1.0)
    assert [equation.primitive for equation in closed.eqns] == [jax.lax.neg_p]


def test_a_cache_miss_hook_sees_only_new_arguments():
    jitted, seen = jax.jit(lambda x: -x), []

    def hook(*args, **kwargs):
        seen.append(args[0].shape)
        return _compat.call_uncached(jitted, args, kwargs)

    hooked = _compat.with_cache_miss(jitted, hook)
    assert [hooked(jax.numpy.ones(n)).sum() for n in (2, 2, 3)] == [-2, -2, -3]
    assert seen == [(2,), (3,)]


def test_grad_takes_a_primitives_own_linearization():
    primitive = Primitive("linearized")
    primitive.multiple_results = True

    def rule(nonzero, primals, *, slope):
        return list(primals), list(nonzero), lambda tangents: [slope * tangents[0]]

    _compat.register_linearization(primitive, rule)
    assert jax.grad(lambda x: primitive.bind(x, slope=3.0)[0])(1.0) == 3


def test_a_sum_over_adjacent_parts_of_an_axis_compiles_under_set_mesh():
    rule = sw.Rule("(b i), b ->", reduction_factors=("b", "i"))
    op = sw.partitioned(rule)(lambda a, scales: (scales @ a.reshape(len(scales), -1)).sum())
    with jax.set_mesh(jax.make_mesh((8,), ("x",), devices=jax.devices("cpu"))):
        assert jax.jit(op)(jax.device_put(np.ones(16), P("x")), np.array([1.0, 2.0])) == 24
