"""What is particular to the cuDNN kernel. A test that takes `either` also runs the real cuDNN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise import _compat
from shardwise.ops.attention.kernels import cudnn
from tests.helpers import assert_close, in_order, put, random, with_gradients
from tests.ops.attention.kernels import by_keyword, stand_in
from tests.ops.attention.kernels.gpu import cudnn_passes
from tests.ops.attention.kernels.test_kernels import TOLERANCES, Kernel, expected

pytestmark = pytest.mark.matrix

BOTH = {"forward", "backward"}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "_capabilities", lambda: [9.0])
    by_keyword.bypass_jit_cache(monkeypatch)
    yield
    jax.clear_caches()  # their traces hold the mocks


@pytest.fixture
def calls(gpu, monkeypatch):
    """Puts the stand-in in cuDNN's place, and lists its calls."""
    monkeypatch.setattr(_compat, "cudnn_attention", stand_in.cudnn_attention)
    monkeypatch.setattr(stand_in, "calls", [])
    return stand_in.calls


@pytest.fixture(params=["calls", "real_cudnn"], ids=["stand-in", "real"])
def either(request):
    request.getfixturevalue(request.param)


def for_cuda(function, *args, **kwargs):
    return jax.jit(function).trace(*args, **kwargs).lower(lowering_platforms=("cuda",)).as_text()


def test_lowers_to_cudnn_only_where_it_applies(gpu):
    half, single = Kernel(None, jnp.bfloat16), Kernel(None, np.float32)

    def text(kernel, h=8, **more):
        both = functools.partial(kernel.both, scale=1.0)
        return for_cuda(both, **kernel.operands(h=h), **more)

    plain = text(half)
    assert "__cudnn$fmhaSoftmax(" in plain and "__cudnn$fmhaSoftmaxBackward" in plain
    narrow_values = for_cuda(functools.partial(half.both, scale=1.0), **half.operands(v=8))
    biased = text(half, bias=random(1, 1, 1, 100))
    for other in text(single), text(half, h=12), biased, narrow_values:
        assert "__cudnn" not in other


def test_lowers_inside_the_ring(gpu):
    mesh = AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(
        (1, 48, 3, 8), jnp.bfloat16, sharding=NamedSharding(mesh, P(None, "x"))
    )

    def gradients(x):
        out, pull_back = jax.vjp(
            functools.partial(sw.dot_product_attention, is_causal=True), x, x, x
        )
        return pull_back(out)

    text = for_cuda(gradients, x)
    assert "__cudnn$fmhaSoftmaxBackward" in text and "CustomSPMDPartitioning" not in text


def lowered_gradients(t=128, s=128, devices=1, **options):
    mesh = AbstractMesh((devices,), ("x",), (AxisType.Explicit,))
    q, k = (
        jax.ShapeDtypeStruct((2, n, 3, 8), jnp.bfloat16, sharding=NamedSharding(mesh, P(None, "x")))
        for n in (t, s)
    )
    return for_cuda(with_gradients(functools.partial(sw.dot_product_attention, **options)), q, k, k)


@pytest.mark.parametrize("implementation", [None, "cudnn"])
@pytest.mark.parametrize(
    ("case", "passes"),
    [
        ({"scale": -0.5}, set()),
        ({"scale": 0.0}, set()),
        ({"logits_soft_cap": 30.0}, set()),
        ({"segment_ids": np.zeros((2, 128), np.int32)}, set()),
        ({"return_lse": True}, {"forward"}),
        ({"t": 64}, BOTH),
        ({"s": 64}, {"forward"}),
        ({"s": 192}, {"forward"}),
        # What counts is the length of the keys that one call sees, which zigzag order halves.
        ({"s": 256, "devices": 4}, {"forward"}),
        ({"s": 192, "devices": 2}, BOTH),
        ({"t": 256, "s": 256, "devices": 2}, BOTH),
        ({"t": 256, "s": 256, "devices": 2, "is_causal": True}, {"forward"}),
    ],
    ids=in_order,
)
def test_what_it_gets_wrong_is_kept_from_it(gpu, implementation, case, passes):
    assert cudnn_passes(lowered_gradients(**case, implementation=implementation)) == passes


@pytest.mark.parametrize(
    ("capabilities", "passes"), [([8.0], BOTH), ([10.0], BOTH), ([8.0, 9.0], {"forward"})]
)
def test_only_hopper_has_the_nan_gradients(gpu, monkeypatch, capabilities, passes):
    monkeypatch.setattr(cudnn, "_capabilities", lambda: capabilities)
    assert cudnn_passes(lowered_gradients(s=192)) == passes


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, BOTH),
        ({"is_causal": True}, BOTH),
        ({"local_window_size": (127, 0)}, BOTH),
        ({"local_window_size": (126, 0)}, set()),
        ({"is_causal": True, "s": 256}, set()),
    ],
    ids=in_order,
)
def test_whole_sequences_choose_their_kernel_while_tracing(gpu, options, passes):
    text = lowered_gradients(**options)
    assert cudnn_passes(text) == passes
    assert ("stablehlo.while" in text) == (not passes)  # the portable kernel's loop


def check_gradients(attend, q, k, v, **options):
    out, gradients = with_gradients(attend)(q, k, v)
    arrays = dict(zip(("query", "key", "value"), jax.device_get((q, k, v)), strict=True))
    wanted, _, *wanted_gradients, _ = expected(np.asarray(out), **arrays, **options)
    assert_close([out, *gradients], [wanted, *wanted_gradients], TOLERANCES[q.dtype.name])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2])
def test_values_and_gradients(either, dtype, causal, scale):
    q, k, v = (random(2, 128, n, 16, dtype=dtype, seed=i) for i, n in enumerate([6, 3, 3]))
    options = {"scale": scale, "is_causal": causal, "implementation": "cudnn"}
    attend = functools.partial(sw.dot_product_attention, **options)
    check_gradients(attend, q, k, v, scale=scale, causal=causal)


@pytest.mark.parametrize("keys", [64, 128, 192])
@pytest.mark.parametrize("split", [False, True], ids=["one device", "ring"])
def test_gradients_are_finite_when_every_score_is_far_below_zero(either, keys, split):
    count = min(2, jax.device_count()) if split else 1
    mesh = jax.make_mesh((count,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:count])
    q, k, v = (random(1, keys * count, 2, 16, dtype=np.float16, seed=i) for i in range(3))
    q[..., 0], k[..., 0] = 20, -24
    attend = functools.partial(sw.dot_product_attention, scale=0.25, implementation="cudnn")
    _, gradients = with_gradients(attend)(*(put(x, mesh, P(None, "x")) for x in (q, k, v)))
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.parametrize("size", [0.0, 1e-7])
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("split", [False, True], ids=["one device", "ring"])
def test_a_zero_or_tiny_cotangent_of_the_output(either, size, return_lse, split):
    count = min(2, jax.device_count()) if split else 1
    mesh = jax.make_mesh((count,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:count])
    *qkv, dout = (random(1, 256, 2, 16, dtype=np.float16, seed=i) for i in range(4))
    cotangent = (size * dout, random(1, 256, 2)) if return_lse else size * dout

    def gradients(implementation):
        options = {"return_lse": return_lse, "implementation": implementation}
        attend = functools.partial(sw.dot_product_attention, **options)
        placed = put((qkv, cotangent), mesh, P(None, "x"))
        return jax.jit(lambda qkv, cotangent: jax.vjp(attend, *qkv)[1](cotangent))(*placed)

    found = gradients("cudnn")
    assert_close(found, gradients("xla"), TOLERANCES["float16"])
    assert (np.abs(found[0]).max() > 0.1) == return_lse


def test_vmap_makes_one_call_with_a_larger_batch(calls):
    q = random(5, 3, 2, 6, 4, 8, dtype=jnp.bfloat16)
    k, v = (random(3, 2, 10, 2, 8, dtype=jnp.bfloat16, seed=i) for i in range(2))

    def run(implementation):
        attend = functools.partial(sw.dot_product_attention, implementation=implementation)
        return with_gradients(jax.vmap(jax.vmap(attend), (0, None, None)))(q, k, v)

    assert_close(run("cudnn"), run("xla"), TOLERANCES["bfloat16"])
    assert calls == [("forward", False, 30), ("backward", False, 30)]


def test_each_block_goes_to_the_right_branch_at_run_time(calls):
    kernel = Kernel("cudnn", jnp.bfloat16)
    operands = kernel.operands(t=10, s=10)
    operands["dout"][0, 3] = 0
    options = {"scale": 0.3, "causal": True}
    run = jax.jit(functools.partial(kernel.both, **options))

    for offset, length, wanted in [(0, 10, [True]), (9, 10, [False]), (8, 10, []), (0, 9, [])]:
        where = {"query_offset": offset, "key_lengths": np.int32([10, length])}
        kernel.compare(
            jax.block_until_ready(run(**operands, **where)),
            expected(**operands, **where, **options),
        )
        assert [causal for _, causal, _ in calls] == wanted * 2
        calls.clear()


@pytest.mark.parametrize(
    ("dtype", "h", "message"),
    [
        (np.float32, 8, "not float32"),
        (np.float16, 12, "not 12"),
        (np.float16, 8, "needs JAX's CUDA"),
    ],
)
def test_asking_for_it_where_it_cannot_run(dtype, h, message, monkeypatch):
    monkeypatch.setattr(_compat, "has_cudnn", lambda: False)
    x = random(1, 2, 1, h, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        by_keyword.forward(x, x, x, scale=1.0, implementation="cudnn")
