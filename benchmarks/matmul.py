"""`sw.matmul`'s bytes beside `jnp.matmul`'s, its time beside a `shard_map`'s, and the planner's."""

import functools
import gc
import itertools
import random
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from benchmarks.reporting import new_plot, save_plot, save_table
from benchmarks.timing import interleaved

SPECS = [P(None, None), P("x", "y"), P("y", "x")]
SPECS += [s for a in ("x", "y", ("x", "y"), ("y", "x")) for s in (P(a, None), P(None, a))]
SHAPES = [(256, 512, 384), (512, 128, 384)]
RESULTS = [P("x", "y"), P("y", None), P(None, None)]


def make_mesh(axis_type):
    return jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)


def every_pair(shape, result):
    """For each pair: the specs, our bytes, JAX's, and whether JAX saves some by repeating work."""
    mesh, (m, k, n) = make_mesh(AxisType.Auto), shape
    wanted = NamedSharding(mesh, result)
    ours = jax.jit(functools.partial(sw.matmul, out_sharding=wanted))
    theirs = jax.jit(jnp.matmul, out_shardings=wanted)
    for specs in itertools.product(SPECS, repeat=2):
        operands = [
            jax.ShapeDtypeStruct(size, np.float32, sharding=NamedSharding(mesh, spec))
            for size, spec in zip([(m, k), (k, n)], specs, strict=True)
        ]
        sent = [sw.explain(matmul, *operands).bytes for matmul in (ours, theirs)]
        flops = (f.lower(*operands).compile().cost_analysis()["flops"] for f in (ours, theirs))
        yield specs, *sent, sent[0] > sent[1] and next(flops) * 1.5 < next(flops)


def traffic():
    rows, axes = [], new_plot(len(RESULTS), sharex=True, sharey=True)
    worst = (0,)
    for shape, (result, plot) in itertools.product(SHAPES, zip(RESULTS, axes, strict=True)):
        specs, ours, theirs, repeats = zip(*every_pair(shape, result), strict=True)
        ours, theirs = np.array(ours), np.array(theirs)
        ratios = np.maximum(ours, 1) / np.maximum(theirs, 1)
        if ratios.max() > worst[0]:
            worst = ratios.max(), *specs[ratios.argmax()], result
        rows.append(
            {
                "m×k×n": "×".join(map(str, shape)),
                "result": f"`{result}`",
                "total / JAX's": f"{ours.sum() / theirs.sum():.2f}",
                "pairs better": (ours < theirs).sum(),
                "pairs worse": (ours > theirs).sum(),
                "JAX repeats work": sum(repeats),
                "worst pair": f"{ratios.max():.2f}",
            }
        )
        plot.plot(theirs / 1024, ours / 1024, "o", markersize=3, label="×".join(map(str, shape)))
        plot.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        plot.set_title(f"result {result}")
    axes[1].set_ylabel("sw.matmul (KiB)")
    plot.figure.legend(handles=plot.lines[::2], loc="outside lower center", ncols=2)
    axes[-1].set_xlabel("jnp.matmul (KiB)")
    save_table("matmul-bytes", rows)
    headings = ["the worst pair: a", "b", "result"]
    save_table("matmul-worst", [{h: f"`{s}`" for h, s in zip(headings, worst[1:], strict=True)}])
    save_plot("matmul-bytes")


BY_HAND = {
    "rows and columns": (P("x", None), P(None, "y"), P("x", "y"), jnp.matmul),
    "k, all-reduced": (P("x", "y"), P("y", None), P("x"), lambda a, b: jax.lax.psum(a @ b, "y")),
    "k, reduce-scattered": (
        P("x", "y"),
        P("y", None),
        P("x", "y"),
        lambda a, b: jax.lax.psum_scatter(a @ b, "y", scatter_dimension=1, tiled=True),
    ),
}


def run_time(split):
    *specs, result, per_device = BY_HAND[split]
    rng, row = np.random.default_rng(0), {"split": split}
    values = [rng.standard_normal(shape, np.float32) for shape in [(1024, 2048), (2048, 768)]]
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        mesh = make_mesh(axis_type)
        operands = jax.device_put(values, [NamedSharding(mesh, spec) for spec in specs])
        ours = functools.partial(sw.matmul, out_sharding=result)
        by_hand = jax.shard_map(per_device, mesh=mesh, in_specs=tuple(specs), out_specs=result)
        functions = {"jit": jax.jit(ours), "by hand": jax.jit(by_hand), "eager": ours}
        for function in functions.values():
            np.testing.assert_allclose(function(*operands), values[0] @ values[1], atol=1e-3)
        runs = {name: functools.partial(f, *operands) for name, f in functions.items()}
        seconds = interleaved(runs, 101)
        row["by hand (ms)"] = f"{1e3 * seconds['by hand']:.0f}"
        for name in ("jit", "eager"):
            row[f"{axis_type.name}, {name}"] = f"{seconds[name] / seconds['by hand']:.2f}"
    return row


def planning():
    """Eight factors on 512 devices, with the axes dealt at random to each array's dimensions."""
    mesh = jax.sharding.AbstractMesh((2, 4, 8, 8), tuple("wxyz"), (AxisType.Explicit,) * 4)
    op = sw.partitioned("a b m p k l, a b k l n q -> a b m p n q", reduction_factors=("k", "l"))(
        functools.partial(jnp.einsum, "abmpkl,abklnq->abmpnq")
    )
    rng, seconds = random.Random(0), []

    def sharding():
        homes = {axis: rng.randrange(6) for axis in rng.sample(mesh.axis_names, 4)}
        return NamedSharding(mesh, P(*(tuple(a for a in homes if homes[a] == d) for d in range(6))))

    for _ in range(101):
        gc.collect()  # or a collection of all JAX's objects would be charged to one plan
        operands = [jax.ShapeDtypeStruct((512,) * 6, "f4", sharding=sharding()) for _ in range(2)]
        start = time.perf_counter()
        op.plan(*operands, out_sharding=sharding())
        seconds.append(time.perf_counter() - start)
    times = sorted(seconds[1:])  # the first call also fills JAX's caches
    quantiles = {"median": statistics.median(times), "slowest of 100": times[-1]}
    return {f"{name} (ms)": f"{1e3 * value:.0f}" for name, value in quantiles.items()}


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_logging_level", "ERROR")  # XLA warns of its own clumsiest reshards
    save_table("matmul-planning", [planning()])
    save_table("matmul-time", list(map(run_time, BY_HAND)))
    traffic()


if __name__ == "__main__":
    main()
