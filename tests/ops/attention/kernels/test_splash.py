"""What is particular to the TPU's kernel. Its values are checked in test_kernels.py."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.ops.attention.kernels import dispatch, splash
from tests.helpers import make_mesh, pulled_back, random
from tests.ops.attention import test_options
from tests.ops.attention.cases import place
from tests.ops.attention.kernels.test_kernels import InterpretedSplash, Kernel, segments

PASSES = {"fwd", "dq", "dkv"}


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setitem(dispatch.KERNELS, "splash", InterpretedSplash)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def passes(function, *operands, platform="tpu"):
    traced = jax.jit(pulled_back(function)).trace(*operands)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', text))


def operands(t=256, s=384, h=64, dtype=jnp.bfloat16, sharding=None):
    return [jax.ShapeDtypeStruct((2, n, 4, h), dtype, sharding=sharding) for n in (t, s, s)]


@pytest.mark.parametrize(
    ("sizes", "options", "wanted"),
    [
        ({}, {}, PASSES),
        ({"t": 200, "s": 65536, "h": 200, "dtype": np.float32}, {"is_causal": True}, PASSES),
        ({"t": 127}, {}, set()),
        ({"s": 65537}, {}, set()),
        ({"h": 257}, {}, set()),
        ({"dtype": np.float16}, {}, set()),
        ({}, {"bias": random(384)}, set()),
        ({}, {"mask": random(384) > 0}, set()),
        ({}, {"implementation": "xla"}, set()),
    ],
)
def test_it_is_the_default_on_tpu_for_the_blocks_that_it_takes(sizes, options, wanted):
    attend = functools.partial(sw.dot_product_attention, **options)
    assert passes(attend, *operands(**sizes)) == wanted


def test_no_other_platform_traces_it(monkeypatch):
    monkeypatch.setattr(splash, "_takes", None)
    for platform in "cpu", "cuda":
        assert not passes(sw.dot_product_attention, *operands(t=130), platform=platform)


@pytest.mark.parametrize(
    "setting",
    [jax.enable_x64(True), jax.default_matmul_precision("high"), pltpu.force_tpu_interpret_mode()],
)
def test_it_is_lowered_whatever_jaxs_settings(setting):
    ids = np.zeros((2, 256), np.int64), np.zeros((2, 384), np.int64)
    attend = functools.partial(sw.dot_product_attention, segment_ids=ids, logits_soft_cap=9)
    with setting:
        assert passes(attend, *operands(dtype=np.float32)) == PASSES


def test_where_xla_partitions_the_whole_op_it_gets_plain_jax():
    heads = NamedSharding(make_mesh(AxisType.Auto, x=2, y=4), P("x", None, "y"))
    with pytest.warns(UserWarning, match="Auto axes on TPU"):
        assert not passes(sw.dot_product_attention, *operands(sharding=heads))


@pytest.mark.parametrize(
    ("axis_type", "y", "manual"),
    [
        (AxisType.Explicit, 4, {"x", "y"}),
        (AxisType.Explicit, 4, {"x"}),
        (AxisType.Explicit, 1, {"x"}),
        (AxisType.Auto, 1, {"x"}),
    ],
)
def test_inside_a_shard_map(axis_type, y, manual):
    mesh = make_mesh(axis_type, x=2, y=y)
    specs = {"in_specs": P("x"), "out_specs": P("x"), "axis_names": manual}
    mapped = jax.shard_map(sw.dot_product_attention, mesh=mesh, **specs)
    assert passes(mapped, *operands(sharding=NamedSharding(mesh, P("x")))) == PASSES


@pytest.mark.parametrize("platforms", [["tpu"], ["cpu", "tpu"]], ids=str)
def test_an_export_has_it_unless_it_is_for_other_platforms_too(platforms):
    export = jax.export.export(jax.jit(sw.dot_product_attention), platforms=platforms)
    assert ("tpu_custom_call" in export(*operands()).mlir_module()) == (len(platforms) == 1)


def test_it_serves_the_ring_in_both_passes(interpreted):
    mesh = make_mesh(AxisType.Explicit, x=2, y=2)
    placed = place(test_options.packed(), mesh, P("x", "y"))
    test_options.check(placed, is_causal=True, implementation="splash")


def test_the_last_keys_of_the_longest_block(interpreted):
    kernel = Kernel("splash", np.float32)
    ids = {"query_segments": segments({1: 3}), "key_segments": segments({0: 65530, 1: 6})}
    arrays = kernel.operands(b=1, t=3, s=65536, n=1, k=1, h=2)
    kernel.check(**arrays, **ids, window=(1, 2), query_offset=65532)
