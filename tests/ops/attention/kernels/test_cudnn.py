"""What can be checked of the cuDNN kernel with no GPU. With one, test_kernels.py runs it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise import _compat
from shardwise.ops.attention import kernels
from shardwise.ops.attention.kernels import cudnn, dispatch
from tests.helpers import random
from tests.ops.attention.kernels import reference
from tests.ops.attention.kernels.test_kernels import Kernel, expected


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "_has_gpu", lambda: True)
    monkeypatch.setattr(dispatch, "_run", dispatch._run.__wrapped__)  # past jit's cache


def for_cuda(function, *args, **kwargs):
    return jax.jit(function).trace(*args, **kwargs).lower(lowering_platforms=("cuda",)).as_text()


def test_lowers_to_cudnn_only_where_it_applies(gpu):
    half, single = Kernel(None, jnp.bfloat16), Kernel(None, np.float32)

    def text(kernel, h=8, **more):
        both = functools.partial(kernel.both, scale=1.0)
        return for_cuda(both, **kernel.operands(h=h), **more)

    plain = text(half)
    assert "__cudnn$fmhaSoftmax(" in plain and "__cudnn$fmhaSoftmaxBackward" in plain
    for other in text(single), text(half, h=12), text(half, bias=random(1, 1, 1, 100)):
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


def test_each_block_goes_to_the_right_branch_of_a_stand_in(gpu, monkeypatch):
    calls = []

    def on_host(causal, scale, q, k, v, *saved):
        calls.append(causal)
        if not saved:
            out, lse = reference.forward(q, k, v, scale=scale, causal=causal)
            return [out.astype(q.dtype), lse.swapaxes(1, 2).astype(np.float32)]
        lse, out, dout = (np.asarray(x, np.float64) for x in saved)
        known = lse.swapaxes(1, 2), (out * dout).sum(3), dout
        gradients = reference.backward(q, k, v, *known, scale=scale, causal=causal)
        return [x.astype(q.dtype) for x in gradients[:3]]

    def stand_in(*arrays, scale, causal):
        types = jax.eval_shape(functools.partial(real, scale=scale, causal=causal), *arrays)
        return jax.pure_callback(functools.partial(on_host, causal, scale), list(types), *arrays)

    real = _compat.cudnn_attention
    monkeypatch.setattr(_compat, "cudnn_attention", stand_in)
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
        assert calls == wanted * 2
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
        kernels.forward(x, x, x, scale=1.0, implementation="cudnn")
