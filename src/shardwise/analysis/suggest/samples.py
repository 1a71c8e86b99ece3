"""Values for the operands. The example's own may be all ones, under which any split looks true."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.comparison import Arrays
from shardwise.analysis.check.dtypes import as_double, eps, magnitudes, with_values
from shardwise.analysis.check.native import calls_native_code
from shardwise.analysis.suggest.kernel import Kernel
from shardwise.partitioning.tracing.op import attempt

# Each is for kernels with a narrower domain than the last, such as `log`, or `cholesky`.
_STYLES = ("any sign", "positive", "near the example", "the example's integers")
_INTEGERS = (0, -1, -100, 100)  # labels to ignore, and a length past the end
_MOST_CONSTANTS = 12
RANDOM_SAMPLES = 3


def draw_samples(kernel: Kernel, rng: np.random.Generator) -> list[Arrays]:
    """Random samples in the first style that gives the fewest NaNs, and the example."""
    example, best, fewest = kernel.function.operands, None, 1.0
    shortest = min(size for x in kernel.function.types for size in x.shape if size > 1)
    for style in _STYLES:
        samples = [
            [_redrawn(x, style, shortest, rng) for x in example] for _ in range(RANDOM_SAMPLES)
        ]
        runs = [attempt(kernel, sample) for sample in samples]
        nans = max(1.0 if isinstance(run, Exception) else _share_of_nans(run) for run in runs)
        if nans < fewest:
            best, fewest = samples, nans
        if not fewest:
            break
    if best is None:
        raise ValueError(
            "suggest_rule has nothing to compare: on random operands, and on ones near the "
            "example, the kernel fails, or returns no finite value in some result. "
            "Pass an example well inside its domain, with at least one whole tile."
        )
    return [*best, example]


def variations(sample: Arrays, kernel: Kernel, rng: np.random.Generator) -> Iterator[Arrays]:
    """Values that `check`'s probes lack: tiny ones, one large operand, and sentinels."""
    floats = [i for i, x in enumerate(sample) if eps(x.dtype)]

    def scaled(chosen: list[int], scale: float) -> Arrays:
        return [with_values(x, as_double(x) * scale ** (i in chosen)) for i, x in enumerate(sample)]

    yield from (scaled(floats, scale) for scale in (2**-10, -1) if floats)
    yield from (scaled([index], 2**6) for index in floats)

    # A number that the kernel compares with may be a sentinel, or a threshold to get past.
    for_floats, for_integers = [0, np.nan], list(_INTEGERS)
    if not calls_native_code(kernel.program):  # which so wild an index might crash
        for_integers.append(10_000)
    for constant in kernel.compared_with:
        found = for_floats if eps(constant.dtype) else for_integers
        found += [constant.item(), 2 * constant.item() + 1]
    groups = [(floats, for_floats)] if floats else []
    for index, x in enumerate(sample):
        if x.dtype == bool:
            groups.append(([index], [False, True]))
        elif jnp.issubdtype(kernel.function.types[index].dtype, jnp.integer):
            info = jnp.iinfo(x.dtype)
            groups.append(([index], [v for v in for_integers if info.min <= v <= info.max]))
    for chosen, values in groups:
        for value in list(dict.fromkeys(values))[:_MOST_CONSTANTS]:
            for share in (0, 0.25, 1):
                yield [
                    _sprinkled(x, value, share, rng) if index in chosen else x
                    for index, x in enumerate(sample)
                ]


def _redrawn(x: np.ndarray, style: str, shortest: int, rng: np.random.Generator) -> np.ndarray:
    if x.dtype == bool:
        return np.asarray(rng.random(x.shape) < 0.5)
    if not eps(x.dtype):
        if style == _STYLES[-1]:
            return x
        # Beyond the example's range, take only indices that fit every dimension.
        low, high = int(x.min()), int(x.max())
        if low == high:
            low, high = min(low, 0), max(high, min(shortest - 1, jnp.iinfo(x.dtype).max))
        dtype = np.int64 if low < 0 else np.uint64
        return rng.integers(low, high, x.shape, dtype, endpoint=True).astype(x.dtype)
    real, imaginary = rng.normal(size=(2, *x.shape))
    noise = real + 1j * imaginary if np.iscomplexobj(x) else real
    near = as_double(x) + 0.05 * (magnitudes(x).mean() or 1) * noise
    return with_values(x, {"any sign": noise, "positive": abs(noise) + 0.1}.get(style, near))


def _sprinkled(x: np.ndarray, value: float, share: float, rng: np.random.Generator) -> np.ndarray:
    """With `value` in a share of the places: at least one, and never all of several."""
    count = max(1, min(int(share * x.size), x.size - 1))
    x = x.copy()
    x.flat[rng.choice(x.size, count, replace=False)] = np.array(value).astype(x.dtype)
    return x


def _share_of_nans(results: Arrays) -> float:
    """The most in any result. One with no finite value counts as all NaN."""
    doubles = [as_double(y) for y in results if y.size]
    return max((np.isnan(y).mean() if np.isfinite(y).any() else 1 for y in doubles), default=1)
