"""How often `sw.suggest_rule` finds the written rule, and its time beside that of `sw.check`."""

import time
import warnings
from statistics import median

import jax

import shardwise as sw
from benchmarks.reporting import save_table


def timed(function, *args, **options):
    jax.clear_caches()
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def measure(title, cases, mesh):
    exact, ours, peers = 0, [], []
    for case in cases.values():
        rule, seconds = timed(sw.suggest_rule, case.kernel, *case.args)
        exact += case.is_exact(rule)
        ours.append(seconds)
        peers.append(
            timed(sw.check, sw.partitioned(case.rule)(case.kernel), *case.args, mesh=mesh)[1]
        )
    return {
        "kernels": title,
        "exact": f"{exact} of {len(cases)}",
        "median (s)": f"{median(ours):.1f}",
        "slowest (s)": f"{max(ours):.1f}",
        "median, over `sw.check`'s": f"{median(ours) / median(peers):.1f}",
    }


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    warnings.filterwarnings("ignore", "check never split")

    from tests.analysis.suggest import kernels, traps  # their random keys start JAX's backend

    rows = [measure("ordinary", kernels.CASES, mesh), measure("traps", traps.CASES, mesh)]
    save_table("suggest-rule", rows, machine="machine-suggest-rule")


if __name__ == "__main__":
    main()
