"""`sw.dot_product_attention` beside JAX's attention and, if it is installed, PyTorch's.

All three run in float32 on one CPU device, in turn. PyTorch gets its own layout, contiguous.
The memory table and the longest sequence use 8 simulated devices, in a process of their own.
"""

import functools
import importlib.util
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks import reporting
from benchmarks.reporting import MIB, new_plot, peak_bytes, save_plot
from benchmarks.timing import in_a_new_process, interleaved

HEADS = 4
MATMUL_SIZE = 2048
ROUNDS = {512: 21, 1024: 15, 2048: 9, 4096: 7, 8192: 3}  # by length
SETTLE = 0.03  # seconds
LONGEST = 65536
CONTENDERS = {"Shardwise": sw.dot_product_attention, "JAX": jax.nn.dot_product_attention}

save_table = functools.partial(reporting.save_table, machine="machine-attention")


def random_arrays(count, *shape):
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)


def jax_pass(attention, causal, backward):
    """A function of (q, k, v, dout) that gives the output, and the gradients if `backward`."""
    attend = functools.partial(attention, is_causal=causal)

    def run(q, k, v, dout):
        if not backward:
            return (attend(q, k, v),)
        out, pull_back = jax.vjp(attend, q, k, v)
        return (out, *pull_back(dout))

    return jax.jit(run)


def torch_pass(arrays, causal, backward, dtype="float32"):
    import torch

    tensors = torch.from_numpy(arrays).to(getattr(torch, dtype))
    *qkv, dout = (x.transpose(1, 2).contiguous() for x in tensors)
    qkv = [x.requires_grad_(backward) for x in qkv]

    def run():
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal)
        results = (out, *torch.autograd.grad(out, qkv, dout)) if backward else (out,)
        return [x.detach().transpose(1, 2) for x in results]

    return run


def compare(features, length, causal, backward):
    arrays = random_arrays(4, 1, length, HEADS, features)
    on_device = jax.device_put(list(arrays))
    runs = {
        name: functools.partial(jax_pass(attention, causal, backward), *on_device)
        for name, attention in CONTENDERS.items()
    }
    if importlib.util.find_spec("torch"):
        runs["PyTorch"] = torch_pass(arrays, causal, backward)
    square = jnp.asarray(random_arrays(MATMUL_SIZE, MATMUL_SIZE))
    runs["matmul"] = lambda: square @ square

    latest = {}
    keeping = {name: functools.partial(keep, latest, name, run) for name, run in runs.items()}
    seconds = interleaved(keeping, ROUNDS[length], SETTLE)
    for ours, theirs in zip(latest["Shardwise"], latest["JAX"], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    # Two products forward and five backward, over the visible scores only.
    flops = (7 if backward else 2) * 2 * HEADS * length**2 * features / (2 if causal else 1)
    peers = [name for name in ("JAX", "PyTorch") if name in seconds]
    return {
        "head size": features,
        "length": f"{length:,}{' causal' * causal}",
        "time (ms)": f"{1e3 * seconds['Shardwise']:.1f}",
        **{f"× {name}": f"{seconds[name] / seconds['Shardwise']:.2f}" for name in peers},
        "GFLOP/s": round(flops / seconds["Shardwise"] / 1e9),
        "matmul GFLOP/s": round(2 * MATMUL_SIZE**3 / seconds["matmul"] / 1e9),
        "_rates": {name: flops / seconds[name] / 1e9 for name in ["Shardwise", *peers]},
    }


def keep(latest, name, run):
    latest[name] = run()
    return latest[name]


def split_by_sequence():
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    sharding = NamedSharding(jax.make_mesh((8,), ("x",), (AxisType.Auto,)), P(None, "x"))

    memory = []
    operands = [jax.ShapeDtypeStruct((1, 4096, 8, 64), np.float32, sharding=sharding)] * 4
    for backward in (False, True):
        for causal in (False, True):
            ours, theirs = (
                peak_bytes(jax_pass(attention, causal, backward).lower(*operands).compile()) / MIB
                for attention in CONTENDERS.values()
            )
            memory.append(
                {
                    "pass": "forward and backward" if backward else "forward",
                    "causal": "yes" if causal else "no",
                    "Shardwise (MiB)": round(ours, 1),
                    "JAX (MiB)": round(theirs, 1),
                    "times less": round(theirs / ours, 1),
                }
            )

    arrays = random_arrays(4, 1, LONGEST, 1, 64)
    operands = jax.device_put(list(arrays), sharding)
    compiled = jax_pass(sw.dot_product_attention, True, True).lower(*operands).compile()
    start = time.perf_counter()
    results = jax.device_get(compiled(*operands))
    seconds = time.perf_counter() - start
    # The last query sees every key, and is little enough for JAX's attention to check.
    q, k, v, dout = arrays
    last = jax_pass(jax.nn.dot_product_attention, False, True)(q[:, -1:], k, v, dout[:, -1:])
    for ours, theirs in zip(results, last, strict=True):
        np.testing.assert_allclose(ours[:, -1], theirs[:, -1], atol=1e-5)
    longest = {
        "length": f"{LONGEST:,}",
        "time (s)": round(seconds, 1),
        "memory (MiB)": round(peak_bytes(compiled) / MIB, 1),
        "the scores alone would take (MiB)": f"{4 * LONGEST**2 // 8 // MIB:,}",
    }
    return memory, [longest]


def plot_rates(plot, rows):
    for name in rows[0]["_rates"]:
        plot.plot([row["_rates"][name] for row in rows], "o-", markersize=4, label=name)
    plot.plot([row["matmul GFLOP/s"] for row in rows], ":", color="grey", label="a matmul")
    plot.set_xticks(range(len(rows)), [row["length"] for row in rows])
    plot.set_xlabel("length")


def main():
    jax.config.update("jax_platforms", "cpu")
    cases = [(*case, False) for case in itertools.product((64, 128), ROUNDS)]
    cases += [(64, 4096, True), (128, 4096, True)]

    plots = new_plot(2, sharey=True)
    for backward, plot in zip((False, True), plots, strict=True):
        rows = [compare(*case, backward) for case in cases]
        save_table("attention-backward" if backward else "attention-forward", rows)
        plot_rates(plot, rows[: len(ROUNDS)])
        plot.set(title="forward and backward" if backward else "forward", ylabel="GFLOP/s")
    plot.set_ylim(0, None)
    plot.figure.legend(handles=plot.lines, loc="outside lower center", ncols=2)
    save_plot("attention-rates")

    memory, longest = in_a_new_process(split_by_sequence)
    save_table("attention-memory", memory)
    save_table("attention-longest", longest)


if __name__ == "__main__":
    main()
