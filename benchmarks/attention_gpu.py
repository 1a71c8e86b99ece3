"""`sw.dot_product_attention` beside JAX's cuDNN attention, in bfloat16 on one NVIDIA GPU.

It needs only JAX and its CUDA plugin: `PYTHONPATH=src python3 -m benchmarks.attention_gpu`.
A ratio is JAX's time over ours, so 0.95 or more meets the aim. JAX is also timed against a second
copy of itself, which shows how much of a ratio is noise.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import shardwise as sw
from benchmarks.attention import jax_pass, random_arrays
from benchmarks.reporting import MIB, peak_bytes, save_table
from benchmarks.timing import interleaved

ROUNDS = 21
CALLS = 20  # in one timing, queued without waiting, so that the GPU is never idle between them
TOLERANCE = 2e-2  # of the largest value, for bfloat16
THEIRS = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    features: int
    causal: bool


# 16,384 tokens of 2,048 features at each length, then grouped heads.
CASES = [
    Case(16384 // length, length, 2048 // features, 2048 // features, features, causal)
    for features in (64, 128)
    for length in (512, 2048, 8192)
    for causal in (False, True)
]
CASES.append(Case(4, 4096, 32, 8, 128, True))
CASES.append(Case(32, 576, 16, 16, 64, False))  # on Hopper, its backward pass is kept from cuDNN


def operands(case):
    q, dout = random_arrays(2, case.batch, case.length, case.heads, case.features)
    k, v = random_arrays(4, case.batch, case.length, case.key_heads, case.features)[2:]
    return [jnp.asarray(x, jnp.bfloat16) for x in (q, k, v, dout)]


def queued(compiled, arrays):
    for _ in range(CALLS):
        results = compiled(*arrays)
    return results


def compare(case, backward):
    arrays = operands(case)
    contenders = {"Shardwise": sw.dot_product_attention, "JAX": THEIRS, "JAX again": THEIRS}
    programs = {
        name: jax_pass(attention, case.causal, backward).lower(*arrays).compile()
        for name, attention in contenders.items()
    }
    for pair in zip(programs["Shardwise"](*arrays), programs["JAX"](*arrays), strict=True):
        ours, theirs = (np.asarray(x, np.float32) for x in pair)
        atol = TOLERANCE * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False)

    runs = {name: functools.partial(queued, program, arrays) for name, program in programs.items()}
    seconds = {name: total / CALLS for name, total in interleaved(runs, ROUNDS).items()}
    # Two products forward and five backward, over the visible scores only.
    scores = case.batch * case.heads * case.length**2 / (2 if case.causal else 1)
    flops = (7 if backward else 2) * 2 * scores * case.features
    cudnn_calls = programs["Shardwise"].as_text().count('custom_call_target="__cudnn$fmha')
    extra_bytes = peak_bytes(programs["Shardwise"]) - peak_bytes(programs["JAX"])
    return {
        "batch": case.batch,
        "length": f"{case.length:,}{' causal' * case.causal}",
        "heads": f"{case.heads}/{case.key_heads} × {case.features}",
        "passes in cuDNN": f"{cudnn_calls} of {1 + backward}",
        "time (ms)": f"{1e3 * seconds['Shardwise']:.3f}",
        "× JAX": f"{seconds['JAX'] / seconds['Shardwise']:.3f}",
        "JAX × JAX": f"{seconds['JAX'] / seconds['JAX again']:.3f}",
        "TFLOP/s": round(flops / seconds["Shardwise"] / 1e12),
        "more memory (MiB)": round(extra_bytes / MIB, 1),
    }


def main():
    probe = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
    attend = functools.partial(sw.dot_product_attention, implementation="cudnn")
    try:
        jax.eval_shape(attend, probe, probe, probe)
    except ValueError as error:
        sys.exit(f"Nothing was measured, since cuDNN cannot run here: {error}")
    device = jax.devices()[0]
    gpu = f"{device.device_kind}, {' '.join(device.client.platform_version.split())}"
    for backward in (False, True):
        rows = [compare(case, backward) for case in CASES]
        save_table(f"attention-gpu-{'backward' if backward else 'forward'}", rows, gpu)


if __name__ == "__main__":
    main()
