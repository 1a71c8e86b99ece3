"""The time that `sw.jit` takes to trace and compile a deep model, beside `jax.jit`."""

import functools
import statistics

import jax
import numpy as np

import shardwise as sw
from benchmarks.compile_time import ROUNDS, contenders, model, timed_compilation, weights_and_input
from benchmarks.reporting import save_table


def row(name, transform):
    arguments, seconds, values = weights_and_input(), {}, {}
    for _ in range(ROUNDS + 1):
        for jit in (jax.jit, sw.jit):
            function = jit(transform(functools.partial(model, contenders()[name])))
            elapsed, compiled = timed_compilation(function, *arguments)
            seconds.setdefault(jit, []).append(elapsed)
            values[jit] = jax.tree.leaves(compiled(*arguments))[0]
    np.testing.assert_allclose(values[sw.jit], values[jax.jit], rtol=1e-3, atol=1e-6)
    theirs, ours = (statistics.median(samples[1:]) for samples in seconds.values())
    return f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}"


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    programs = {"forward": lambda f: f, "gradient": jax.grad}
    rows = [
        {"matmul": name} | {kind: row(name, transform) for kind, transform in programs.items()}
        for name in ("by hand", "`sw.matmul`", "own kernel", "`jnp.matmul`")
    ]
    save_table("jit-compile-time", rows)


if __name__ == "__main__":
    main()
