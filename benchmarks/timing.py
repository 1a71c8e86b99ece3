"""Times contenders in turn within one run, so that drift of the machine affects all alike."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor

import jax

STEPS = 10


def repeated(step: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """A jitted `scan` that takes `STEPS` steps."""
    return jax.jit(lambda first: jax.lax.scan(lambda s, _: (step(s), None), first, length=STEPS)[0])


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, settle: float = 0
) -> dict[str, float]:
    """Each contender's median time in seconds, after one call to warm it up.

    Before each timed call, a contender runs untimed for at least `settle` seconds. That is for
    contenders from different libraries: each is slower just after another has run.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            settled = time.perf_counter() + settle
            while (start := time.perf_counter()) < settled:
                jax.block_until_ready(run())
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def in_a_new_process(function: Callable[[], object]) -> object:
    """For a benchmark that needs another number of devices, which is fixed when JAX starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()
