"""What is particular to the C++ kernel. Its values are checked in test_kernels.py."""

import functools
import re
import shutil

import jax
import numpy as np
import pytest

import shardwise as sw
from shardwise.ops.attention.kernels import build, cpu
from shardwise.ops.attention.kernels.operands import Options
from tests.helpers import assert_close, random
from tests.ops.attention.kernels import by_keyword, reference
from tests.ops.attention.kernels.test_kernels import Kernel, with_lse

Q, K = random(2, 5, 4, 3), random(2, 7, 2, 3)
ABSENT = np.zeros(0, np.float32)


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def lowered(platform, implementation=None):
    forward = functools.partial(by_keyword.forward, scale=1.0, implementation=implementation)
    return jax.jit(forward).trace(Q, K, K).lower(lowering_platforms=(platform,)).as_text()


def test_the_platform_being_compiled_for_chooses_the_kernel():
    assert "@shardwise_attention_forward" in lowered("cpu")
    assert "stablehlo.while" not in lowered("cpu")
    for text in lowered("tpu"), lowered("cuda"), lowered("cpu", "xla"):
        assert "@shardwise" not in text and "stablehlo.while" in text


def test_an_implementation_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="implementation must be one of"):
        sw.dot_product_attention(Q, K, K, implementation="fast")
    with jax.enable_x64(), pytest.raises(ValueError, match="not float64"):
        by_keyword.forward(
            *(x.astype(np.float64) for x in (Q, K, K)), scale=1.0, implementation="cpu"
        )


def test_with_no_compiler_the_portable_kernel_runs_after_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    for name in ("_register", "_warn_once"):
        monkeypatch.setattr(cpu, name, functools.cache(getattr(cpu, name).__wrapped__))
    with pytest.warns(RuntimeWarning, match="'no-such-compiler', which was not found") as caught:
        found = with_lse(by_keyword.forward(Q, K, K, scale=1.0))
        assert_close(found, reference.forward(Q, K, K, scale=1.0))
        assert "@shardwise" not in lowered("cpu")
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="cannot be built"):
        by_keyword.forward(Q, K, K, scale=1.0, implementation="cpu")


WIDTHS = re.compile(r"kLanes = \d+, kPanelVectors = \d+")


@pytest.mark.parametrize("width", WIDTHS.findall((build.SOURCES / "simd.h").read_text())[:3])
def test_the_sizes_for_avx512_avx2_and_neon_on_any_processor(width, monkeypatch, tmp_path):
    """The compiler makes vectors of any width out of those that this processor has."""
    header = shutil.copytree(build.SOURCES, tmp_path / "cpp") / "simd.h"
    header.write_text(WIDTHS.sub(width, header.read_text()))
    monkeypatch.setattr(build, "_FLAGS", [*build._FLAGS, "-O0"])  # which compiles faster
    library, ffi_call, called = build.load(header.parent), jax.ffi.ffi_call, []

    def of_this_width(target, *args, **options):
        called.append(target)
        name = f"{target} {width}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, target)))
        return ffi_call(name, *args, **options)

    monkeypatch.setattr(jax.ffi, "ffi_call", of_this_width)
    by_keyword.bypass_jit_cache(monkeypatch)
    kernel = Kernel("cpu", np.float32)
    scores = {"bias": random(1, 4, 150, 203), "mask": random(2, 1, 150, 203) > -1}
    kernel.check(**kernel.operands(t=150, s=203, h=21), **scores, window=(90, 70))
    kernel.check(**kernel.operands(b=1, t=40, s=400, h=5))  # has a plain tile
    assert len(called) == 4


def call(target, operands, shapes):
    cpu.CpuKernel.require(Q)
    return jax.block_until_ready(cpu.call(target, list(operands.values()), shapes, Options(1.0)))


FORWARD = {"query": Q, "key": K, "value": K, "bias": ABSENT, "mask": ABSENT}
FORWARD["band"] = np.tile(np.int32([5, 7, -5, 7]), (2, 1))
FORWARD |= {"query_ids": np.zeros((2, 5), np.int32), "key_ids": np.zeros((2, 7), np.int32)}
PAGED = {"q": Q[0], "k_pages": K, "v_pages": K, "lengths": np.full(5, 4, np.int32)}
PAGED |= {"page_indices": np.zeros((5, 2), np.int32), "head_indices": np.int32([0, 1])}
BACKWARD = FORWARD | {"lse": Q[..., 0], "delta": Q[..., 0], "dout": Q}
CALLS = {
    "attention_forward": (FORWARD, [Q.shape, Q.shape[:3], Q.shape[:3]]),
    "attention_backward": (BACKWARD, [Q.shape, K.shape, K.shape, (0,)]),
    "paged_attention": (PAGED, [Q.shape[1:], Q.shape[1:3], Q.shape[1:3]]),
}
REFUSED = (jax.errors.JaxRuntimeError, ValueError)


@pytest.mark.parametrize("target", CALLS)
def test_every_buffer_is_checked(target):
    operands, shapes = CALLS[target]
    call(target, operands, shapes)
    # The backward handler shares the checks of its first operands with the forward one.
    for name in list(operands)[len(FORWARD) if operands is BACKWARD else 0 :]:
        for wrong in operands[name][..., None], np.ones(np.maximum(operands[name].shape, 1), "i1"):
            with pytest.raises(REFUSED, match=f"INVALID_ARGUMENT: {name} must"):
                call(target, operands | {name: wrong}, shapes)
    for i in range(len(shapes)):
        with pytest.raises(REFUSED, match="must have shape"):
            call(target, operands, [*shapes[:i], (1,), *shapes[i + 1 :]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": K[:, :6]}, r"value must have shape \(2, 7, 2, 3\)"),
        ({"key": K[:1], "value": K[:1]}, r"key must have shape \(2, 7, 2, 3\)"),
        ({"key": K[:, :, :0]}, "must not be empty"),
        ({"query": Q[:, :, :3]}, "a multiple of key's heads"),
        ({"bias": random(1, 1, 5, 6)}, "bias must broadcast"),
        ({"mask": random(1, 1, 5, 7)}, "mask must be bool"),
        ({"query_ids": ABSENT}, "query_ids must come with key_ids"),
        ({"key_ids": ABSENT}, r"key_ids must have shape \(2, 7\)"),
    ],
)
def test_buffers_that_disagree(change, message):
    with pytest.raises(REFUSED, match=message):
        call("attention_forward", FORWARD | change, CALLS["attention_forward"][1])


def test_no_value_of_an_index_leads_outside_a_buffer():
    lowest, highest = -(2**31), 2**31 - 1
    band = np.int32([[highest, highest, lowest, highest], [lowest, 7, highest, lowest]])
    out, *_ = call("attention_forward", FORWARD | {"band": band}, CALLS["attention_forward"][1])
    assert_close(out, reference.forward(Q, K, K, scale=1.0)[0] * [[[[1]]], [[[0]]]])

    wild = {"lengths": np.full(5, highest, np.int32), "head_indices": np.int32([0, 2])}
    wild["page_indices"] = np.int32([[7, -1], [highest, lowest]] * 2 + [[0, 7]])
    out, peak, _ = call("paged_attention", PAGED | wild, CALLS["paged_attention"][1])
    assert np.isfinite(peak).nonzero()[0].tolist() == [4, 4] and not out[:4].any()


def test_every_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 1, 1, -1)
    zeros = np.zeros_like(values)
    out, *_ = by_keyword.forward(zeros, zeros, values, scale=1.0, implementation="cpu")
    np.testing.assert_array_equal(out, values)


@pytest.mark.parametrize("rise", [3, 7.5, 12, 150, -150])
def test_a_later_tile_of_keys_above_or_below_the_peak_so_far(rise):
    """Only some queries see the rise, and they share their lanes with queries that are NaN."""
    q, k, v = random(1, 128, 1, 5), random(1, 700, 1, 5) / 100, random(1, 700, 1, 5, seed=1)
    q[..., 0], k[..., 0] = 0, 0
    q[0, 3], k[0, 200:600:150, 0, 0] = [1, 0, 0, 0, 0], rise
    broken = np.isin(np.arange(128), [19, 35, 51])
    expected = reference.forward(q, k, v, scale=1.0)[0]
    q[0, broken] = np.nan
    out = np.asarray(sw.dot_product_attention(q, k, v, scale=1.0, implementation="cpu"))
    assert np.isnan(out[0, broken]).all()
    assert_close(out[0, ~broken], expected[0, ~broken])
