"""The forward pass on batches of short sequences, beside PyTorch's and our own on a long one."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

import shardwise as sw
from benchmarks.attention import SETTLE, jax_pass, random_arrays, save_table, torch_pass
from benchmarks.timing import interleaved

LONG = (1, 4096, 4, 64)
SHAPES = [LONG, (32, 128, 12, 64), (1, 512, 4, 64), (8, 512, 12, 64)]
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}
ROUNDS = 151


def flops(shape):
    return 4 * math.prod(shape) * shape[1]


def compare(dtype):
    runs = {}
    for shape in SHAPES:
        arrays = random_arrays(4, *shape)
        attend = jax_pass(sw.dot_product_attention, False, False)
        ours = functools.partial(attend, *jnp.asarray(arrays, dtype))
        theirs = torch_pass(arrays, False, False, dtype)
        found, wanted = np.float32(ours()[0]), theirs()[0].float().numpy()
        np.testing.assert_allclose(found, wanted, atol=TOLERANCES[dtype])
        runs |= {f"ours {shape}": ours, f"PyTorch {shape}": theirs}
    seconds = interleaved(runs, ROUNDS, SETTLE)

    rates = {shape: flops(shape) / seconds[f"ours {shape}"] / 1e9 for shape in SHAPES}
    return [
        {
            "dtype": dtype,
            "shape": "×".join(map(str, shape)),
            "time (ms)": f"{1e3 * seconds[f'ours {shape}']:.1f}",
            "GFLOP/s": round(rates[shape]),
            "share of the rate at 4,096": f"{rates[shape] / rates[LONG]:.2f}",
            "× PyTorch": f"{seconds[f'PyTorch {shape}'] / seconds[f'ours {shape}']:.2f}",
        }
        for shape in SHAPES
    ]


def main():
    jax.config.update("jax_platforms", "cpu")
    save_table("attention-short", list(itertools.chain(*map(compare, TOLERANCES))))


if __name__ == "__main__":
    main()
