"""Every place from which an op can be called."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise._compat import HAS_GSPMD, NEEDS_ASCII_AXIS_NAMES
from tests.helpers import assert_close, has_sharding, kinds, make_mesh, put, random
from tests.partitioning.examples import lapack_cholesky, layer, positive_definite, sharded_layer
from tests.partitioning.own_kernels import rms_norm_for_tpu

X, W = random(12, 24), random(24, 20)


def gradients(f):
    return jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))


@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_with_and_without_jit_and_set_mesh(mesh, wrap, in_context):
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        result = wrap(sharded_layer)(put(X, mesh, P("x", "y")), W)
    assert_close(result, layer(X, W))
    assert has_sharding(result, mesh, P("x"))


def test_on_one_device(axis_type):
    on_mesh = put(X, make_mesh(axis_type, x=1), P("x"))
    for x in (X, jnp.asarray(X), on_mesh):
        assert_close(sharded_layer(x, W), layer(X, W))
        assert_close(jax.jit(gradients(sharded_layer))(x, W), gradients(layer)(X, W))


def test_with_jit_disabled(mesh):
    with jax.disable_jit():
        assert_close(sharded_layer(put(X, mesh, P("x", "y")), W), layer(X, W))
    around_the_call = jax.jit(jax.disable_jit()(sw.partitioned("i j -> i j")(jax.nn.softplus)))
    assert_close(around_the_call(put(X, mesh, P("x"))), jax.nn.softplus(X))


def test_with_jaxs_internal_checks(mesh):
    with jax.enable_checks():
        actual = jax.jit(gradients(sharded_layer))(put(X, mesh, P("x", "y")), put(W, mesh, P("y")))
    assert_close(actual, gradients(layer)(X, W))


def test_a_repeated_eager_call_compiles_nothing(mesh, caplog):
    def work():
        x, w = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
        sw.matmul(x, w, out_sharding=P("y"))
        jax.vmap(sharded_layer, (0, None))(x[None], w)
        with jax.set_mesh(mesh):
            gradients(sharded_layer)(x, w)

    jax.clear_caches()
    with jax.log_compiles():
        work()
        assert "Compiling" in caplog.text
        caplog.clear()
        work()
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("sizes", [{"x": 3, "y": 1}, {"x": 2, "y": 3}, {"x": 3, "y": 2}], ids=str)
def test_odd_meshes_in_a_permuted_device_order(axis_type, sizes):
    devices = np.roll(jax.devices()[: sizes["x"] * sizes["y"]][::-1], 1)
    mesh = Mesh(devices.reshape(*sizes.values()), tuple(sizes), (axis_type,) * 2)
    operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
    assert_close(jax.jit(gradients(sharded_layer))(*operands), gradients(layer)(X, W))
    assert kinds(sharded_layer, *operands) == ["all-reduce"] * (sizes["y"] > 1)


def test_when_no_type_names_the_mesh():
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    function = jax.jit(sharded_layer, out_shardings=NamedSharding(mesh, P("x", "y")))
    assert_close(function(X, W), layer(X, W))
    assert kinds(function, X, W) == []


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_operands_on_two_auto_meshes(wrap):
    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("x", "y"))
    w = put(W, make_mesh(AxisType.Auto, a=4, b=2), P("b", "a"))
    assert_close(wrap(sharded_layer)(x, w), layer(X, W))


def test_operands_on_two_explicit_meshes():
    x = put(X, make_mesh(AxisType.Explicit, x=2, y=4), P("x", "y"))
    w = put(W, make_mesh(AxisType.Explicit, a=4, b=2), P("b", "a"))
    assert_close(sharded_layer(x, w), layer(X, W))
    with pytest.raises(ValueError, match=r"two meshes.*device_put"):
        jax.jit(sharded_layer)(x, w)


def test_a_sharding_on_part_of_an_axis():
    flat = put(random(48), make_mesh(AxisType.Auto, x=2, y=4), P("y"))
    actual = jax.jit(lambda flat: sharded_layer(flat.reshape(2, 24), W))(flat)
    assert_close(actual, layer(random(48).reshape(2, 24), W))


def test_an_unreduced_operand_is_summed_first():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)

    @jax.jit
    def function(x, w):
        owed = jnp.matmul(x, w, out_sharding=P("x", None, unreduced={"y"}))
        return sharded_layer(owed, W.T)

    with jax.set_mesh(mesh):
        actual = function(put(X, mesh, P("x", "y")), put(W, mesh, P("y")))
    assert_close(actual, layer(X @ W, W.T))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_inside_a_full_shard_map(mesh, wrap):
    mapped = jax.shard_map(sharded_layer, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    with jax.set_mesh(mesh):
        operands = put(X, mesh, P("x")), put(W, mesh, P())
        actual = wrap(gradients(mapped))(*operands)
        assert kinds(mapped, *operands) == []
    assert_close(actual, gradients(layer)(X, W))


def test_an_ffi_result_keeps_its_varying_axes(mesh):
    op = sw.partitioned("b i j -> b i j", need_replication_factors=("i", "j"))(lapack_cholesky)
    claims_replicated = jax.shard_map(op, mesh=mesh, in_specs=P("x"), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(claims_replicated)(put(positive_definite(4, size=3), mesh, P("x")))


def test_inside_a_partial_shard_map(mesh, axis_type):
    over_x = jax.shard_map(mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    mapped, auto = over_x(sharded_layer), axis_type == AxisType.Auto
    warning = pytest.warns(UserWarning, match="partly manual") if auto else contextlib.nullcontext()
    with jax.set_mesh(mesh), warning:
        operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
        actual = jax.jit(gradients(mapped))(*operands)
        # On Explicit axes, JAX 0.10's own shard_map gathers what it is given.
        gathers = kinds(over_x(lambda x, w: x.sum(1) + w.sum()), *operands).count("all-gather")
        assert not gathers or HAS_GSPMD
        assert kinds(mapped, *operands) == ["all-gather"] * gathers + ["all-reduce"]
    assert_close(actual, gradients(layer)(X, W))


def test_resharding_inside_a_partial_shard_map():
    mesh = make_mesh(AxisType.Explicit, x=2, y=2, z=2)
    mapped = jax.shard_map(
        lambda x, w: sharded_layer(x, w, out_sharding=P("z", "x")),
        mesh=mesh,
        in_specs=(P("y"), P()),
        out_specs=P("y"),
        axis_names={"y"},
    )
    with jax.set_mesh(mesh):
        actual = jax.jit(mapped)(put(X, mesh, P(("y", "x"), "z")), put(W, mesh, P("x", "z")))
    assert_close(actual, layer(X, W))


def test_export(mesh, axis_type):
    operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
    auto = axis_type == AxisType.Auto
    warning = pytest.warns(UserWarning, match="jax.export") if auto else contextlib.nullcontext()
    with warning:
        exported = jax.export.export(jax.jit(sharded_layer))(*operands)
    assert_close(jax.jit(exported.call)(*operands), layer(X, W))
    assert kinds(exported.call, *operands) == ["all-reduce"]


def test_lowering_for_tpu_on_an_abstract_mesh(mesh, axis_type):
    operands = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh.abstract_mesh, spec))
        for a, spec in [(X, P("x", "y")), (W, P("y"))]
    ]
    auto = axis_type == AxisType.Auto
    warning = pytest.warns(UserWarning, match=r"on TPU.*sw\.jit.*explicit_axes")
    with warning if auto else contextlib.nullcontext():
        text = jax.jit(sharded_layer).trace(*operands).lower(lowering_platforms=("tpu",)).as_text()
    assert "CustomSPMDPartitioning" not in text
    assert ("all_reduce" in text) != auto


def lowered_for_tpu(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("tpu",)).as_text()


def mosaic_operands(text):
    """The shape of the first operand of each Mosaic kernel."""
    return re.findall(r"@tpu_custom_call.* : \(tensor<(\d+x\d+)", text)


@pytest.mark.parametrize("axis_types", [AxisType.Auto, (AxisType.Explicit, AxisType.Auto)], ids=str)
def test_on_tpu_an_out_sharding_stands_in_for_propagation(axis_types):
    mesh = make_mesh(axis_types, x=2, y=4)
    op = functools.partial(rms_norm_for_tpu, out_sharding=P(("x", "y")))
    with jax.set_mesh(mesh):
        text = lowered_for_tpu(op, put(random(64, 128), mesh, P(("x", "y"))), random(128))
    assert mosaic_operands(text) == ["8x128"]


@pytest.mark.parametrize("out_sharding", [None, P(), P(None, "y")], ids=str)
def test_on_tpu_a_mosaic_kernel_that_nothing_splits_runs_whole(out_sharding):
    mesh = make_mesh(AxisType.Auto, x=2, y=4)
    op = functools.partial(rms_norm_for_tpu, out_sharding=out_sharding)
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match=r"on TPU.*sw\.jit"):
        text = lowered_for_tpu(op, put(random(64, 128), mesh, P("x")), random(128))
    assert mosaic_operands(text) == ["64x128"]


@pytest.mark.parametrize(
    "op, reference, spec, out_spec, expected",
    [
        (sharded_layer, layer, P("y"), P("y"), []),
        (sharded_layer, layer, P("x", "y"), P("x", "y"), ["all-gather"]),
        (sw.fftn, jnp.fft.fftn, P("y"), P(None, "y"), ["all-to-all"]),
        (sw.fftn, jnp.fft.fftn, P(None, "y"), P("y"), ["all-to-all"] * 3),
    ],
)
def test_what_an_out_sharding_alone_gives(op, reference, spec, out_spec, expected):
    """`jax.export` has no callbacks either, and unlike a TPU's program, its program runs here."""
    mesh, rest = make_mesh(AxisType.Auto, x=2, y=4), [W] * (op is sharded_layer)
    x = put(X, mesh, spec)
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(lambda x: op(x, *rest, out_sharding=out_spec)))(x)
        result = jax.jit(exported.call)(x)
        assert kinds(exported.call, x) == expected
    assert_close(result, reference(X, *rest))
    assert has_sharding(result, mesh, out_spec)


def test_explicit_axes_and_auto_axes_switch_the_route(mesh, axis_type):
    if axis_type == AxisType.Auto:
        switched = jax.sharding.explicit_axes(sharded_layer, in_sharding=(P("x", "y"), P("y")))
    else:
        switched = jax.sharding.auto_axes(sharded_layer, out_sharding=P("x"))
    with jax.set_mesh(mesh):
        operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
        text = jax.jit(switched).lower(*operands).as_text()
        actual = jax.jit(switched)(*operands)
        assert kinds(switched, *operands) == ["all-reduce"]
    assert ("CustomSPMDPartitioning" in text) == (axis_type == AxisType.Explicit)
    assert_close(actual, layer(X, W))


@pytest.mark.skipif(not HAS_GSPMD, reason="this JAX has no GSPMD")
def test_under_gspmd(mesh):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        operands = put(X, mesh, P("x", "y")), put(W, mesh, P("y"))
        assert_close(jax.jit(gradients(sharded_layer))(*operands), gradients(layer)(X, W))
        assert set(kinds(gradients(sharded_layer), *operands)) == {"all-reduce"}
        assert kinds(lambda x, w: sw.matmul(x, w, out_sharding=P("x", "y")), *operands) == [
            "reduce-scatter"
        ]
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("names", [("données", "模型"), ("{c}", "a b"), ("axis_1", "axis_0 ")])
def test_any_axis_names(axis_type, names):
    @sw.partitioned("m k, k n -> m n", permutation_factors="k")
    def own_sum(x, w, mesh_axes):
        return jax.jit(lambda y: jax.lax.psum(y, mesh_axes["k"]))(layer(x, w))

    mesh = make_mesh(axis_type, **dict(zip(names, (2, 4), strict=True)))
    operands = put(X, mesh, P(*names)), put(W, mesh, P(*names))
    for op in (sharded_layer, own_sum):
        if NEEDS_ASCII_AXIS_NAMES and not str(names).isascii():
            with pytest.raises(ValueError, match=r"not ASCII.*Rename the axes"):
                jax.jit(op)(*operands)
        else:
            assert_close(op(*operands), layer(X, W))
            assert_close(jax.jit(gradients(op))(*operands), gradients(layer)(X, W))


def test_the_equal_calls_of_a_program_are_lowered_once():
    traces = []
    op = sw.partitioned("i j -> i j")(lambda x: traces.append(x.shape) or jax.nn.relu(x))
    x = put(X, make_mesh(AxisType.Auto, x=2, y=4), P("y"))
    jax.jit(lambda x: op(op(op(op(x)))))(x)
    assert traces.count((3, 24)) == 1
