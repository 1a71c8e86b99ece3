"""cuDNN's two passes on the host, with the faults that the kernel must keep away from."""

import functools

import jax
import numpy as np

from shardwise import _compat
from tests.ops.attention.kernels import reference

calls = []  # for each call that has run: its pass, whether it was causal, and its batch size
_real = _compat.cudnn_attention


def _on_host(causal, scale, q, k, v, *saved):
    q, k, v = map(np.asarray, (q, k, v))
    calls.append(("backward" if saved else "forward", causal, len(q)))
    if not saved:
        out, lse = reference.forward(q, k, v, scale=scale if scale > 0 else np.nan, causal=causal)
        return [out.astype(q.dtype), lse.swapaxes(1, 2).astype(np.float32)]
    lse, out, dout = (np.asarray(x, np.float64) for x in saved)
    lse = lse.swapaxes(1, 2)
    inputs = lse, (out * dout).sum(3), dout
    dq, dk, dv, _ = reference.backward(q, k, v, *inputs, scale=scale, causal=causal)
    if k.shape[1] % 128 == 64:
        dq[lse < -88.7] = np.nan
    return [x.astype(q.dtype) for x in (dq, dk, dv)]


def cudnn_attention(*arrays, scale, causal):
    types = jax.eval_shape(functools.partial(_real, scale=scale, causal=causal), *arrays)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    return jax.pure_callback(functools.partial(_on_host, causal, scale), types, *arrays)
