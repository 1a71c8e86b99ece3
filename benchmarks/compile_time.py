"""The time to trace and compile a deep model on Auto axes, beside hand-written callbacks."""

import functools
import gc
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks.reporting import save_table

LAYERS, ROUNDS = 48, 7


def by_hand(rule):
    """A `custom_partitioning` einsum that takes each factor's axes from the first operand with it.

    It plans nothing and checks nothing.
    """
    *patterns, result = rule.replace("->", ",").split(",")

    def partition(mesh, operands, _):
        axes = {}
        for pattern, operand in zip(patterns, operands, strict=True):
            for factor, axis in zip(pattern, operand.sharding.spec, strict=True):
                axes.setdefault(factor, axis)
        summed = tuple(axis for factor, axis in axes.items() if axis and factor not in result)
        *ins, out = (NamedSharding(mesh, P(*map(axes.get, p))) for p in [*patterns, result])
        return mesh, lambda a, b: jax.lax.psum(jnp.einsum(rule, a, b), summed), out, tuple(ins)

    op = custom_partitioning(lambda a, b: jnp.einsum(rule, a, b))
    spaced = ", ".join(map(" ".join, patterns)) + " -> " + " ".join(result)
    op.def_partition(partition, sharding_rule=spaced)
    return op


def with_backward(matmul, backward):
    op = jax.custom_vjp(lambda x, w: matmul(x, w))
    op.defvjp(lambda x, w: (matmul(x, w), (x, w)), lambda saved, g: backward(*saved, g))
    return op


def contenders():
    """Made anew for each round, so that a kernel's guard runs every time."""
    dx, dw = by_hand("mn,kn->mk"), by_hand("mk,mn->kn")
    partitioned = sw.partitioned("m k, k n -> m n", reduction_factors=("k",))
    return {
        "by hand": with_backward(by_hand("mk,kn->mn"), lambda x, w, g: (dx(g, w), dw(x, g))),
        "`jnp.matmul`": jnp.matmul,
        "`sw.matmul`": sw.matmul,
        "own kernel": partitioned(lambda x, w: x @ w),
        "own `custom_vjp`": partitioned(
            with_backward(jnp.matmul, lambda x, w, g: (g @ w.T, x.T @ g))
        ),
    }


def model(matmul, weights, x):
    for up, down in weights:
        x = x + matmul(jnp.tanh(matmul(x, up)), down)
    return (x**2).mean()


def weights_and_input():
    mesh, rng = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2), np.random.default_rng(0)

    def random(shape, spec):
        return jax.device_put(rng.standard_normal(shape, "f4") / 32, NamedSharding(mesh, spec))

    weights = [
        (random((32, 128), P(None, "y")), random((128, 32), P("y", None))) for _ in range(LAYERS)
    ]
    return weights, random((16, 32), P("x", None))


def timed_compilation(function, *args):
    gc.collect()
    start = time.perf_counter()
    compiled = function.lower(*args).compile()
    return time.perf_counter() - start, compiled


def compile_times(transform):
    (weights, x), seconds, values = weights_and_input(), {}, {}
    for _ in range(ROUNDS + 1):
        for name, matmul in contenders().items():
            function = jax.jit(transform(functools.partial(model, matmul)))
            elapsed, compiled = timed_compilation(function, weights, x)
            seconds.setdefault(name, []).append(elapsed)
            values[name] = jax.tree.leaves(compiled(weights, x))[0]
    for value in values.values():
        np.testing.assert_allclose(value, values["`jnp.matmul`"], rtol=1e-3, atol=1e-6)
    medians = {name: statistics.median(samples[1:]) for name, samples in seconds.items()}
    floor = medians.pop("by hand")
    return {"by hand (s)": f"{floor:.2f}"} | {n: f"{t / floor:.2f}" for n, t in medians.items()}


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    programs = {"forward": lambda f: f, "gradient": jax.grad}
    save_table("compile-time", [{"": name} | compile_times(f) for name, f in programs.items()])


if __name__ == "__main__":
    main()
