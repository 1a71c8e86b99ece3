"""Values for the operands. The example's own may be all ones, under which any split looks true."""

import itertools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.comparison import Arrays
from shardwise.analysis.check.dtypes import as_double, eps, magnitudes, with_values
from shardwise.analysis.suggest.kernel import Kernel
from shardwise.partitioning.tracing.op import attempt

# Each is for kernels with a narrower domain than the last, such as `log`, or `cholesky`.
_STYLES = ("any sign", "positive", "near the example", "the example's integers")
_INTEGERS = (0, 1, 2, 3, -1, -100)  # special tokens, modes, and labels to ignore
_OUTLIER = 2.0**20
_MOST_VALUES = 16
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


def settings(sample: Arrays, example: Arrays, kernel: Kernel) -> list[Arrays]:
    """`sample` with other scalars, since a flag or a step count may switch a guard on.

    They are the example's, and then all flags and counts at their lowest and at their highest.
    """

    def extreme(x: np.ndarray, is_high: bool) -> np.ndarray:
        high = True if x.dtype == bool else 0 if eps(x.dtype) else _large_integer(x, kernel)
        return x if eps(x.dtype) else np.full_like(x, high * is_high)

    choices = [sample, example, *([extreme(x, high) for x in example] for high in (False, True))]
    distinct = {tuple(x.tobytes() for x in choice if x.size == 1): choice for choice in choices}
    return [
        [y if y.size == 1 else x for x, y in zip(sample, choice, strict=True)]
        for choice in list(distinct.values())[1:]
    ]


def variations(sample: Arrays, kernel: Kernel, rng: np.random.Generator) -> Iterator[Arrays]:
    """Values that `check`'s probes lack: tiny ones, one large operand or value, ties, sentinels."""
    dtypes = [x.dtype for x in kernel.function.types]
    floats = [i for i, dtype in enumerate(dtypes) if eps(dtype)]
    integers = [i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.integer)]

    def changed(chosen: list[int], change: Callable[..., np.ndarray], *args: object) -> Arrays:
        return [change(x, *args) if i in chosen else x for i, x in enumerate(sample)]

    for chosen, scale in [(floats, 2**-10), (floats, -1), *(([i], 2**6) for i in floats)]:
        yield changed(chosen, lambda x, scale: with_values(x, as_double(x) * scale), scale)
    for index in (i for i in floats if jnp.finfo(sample[i].dtype).max > _OUTLIER**2):
        yield changed([index], _sprinkled, _OUTLIER, 0, rng)
    for _ in range(RANDOM_SAMPLES if integers else 0):  # so that integers often equal each other
        yield changed(integers, lambda x: rng.integers(0, 2, x.shape).astype(x.dtype))

    # A constant of the kernel's may be a sentinel, or a threshold to get past.
    for_floats, for_integers = [0, np.nan], list(_INTEGERS)
    for constant in kernel.constants:
        found = for_floats if isinstance(constant, float) else for_integers
        found += [constant, 2 * constant + 1]
    groups = [(floats, for_floats)]
    groups += [([i], [False, True]) for i, x in enumerate(sample) if x.dtype == bool]
    for index in integers:
        info, large = jnp.iinfo(dtypes[index]), _large_integer(sample[index], kernel)
        groups.append(([index], [v for v in [large, *for_integers] if info.min <= v <= info.max]))
    for chosen, values in groups:
        shares = (0, 0.25, 1) if any(sample[i].size > 1 for i in chosen) else (0,) * bool(chosen)
        for value, share in itertools.product(list(dict.fromkeys(values))[:_MOST_VALUES], shares):
            yield changed(chosen, _sprinkled, value, share, rng)


def _large_integer(x: np.ndarray, kernel: Kernel) -> int:
    """Past any length or threshold. But a wild index might crash native code."""
    return min(100 if kernel.is_native else 2**20, jnp.iinfo(x.dtype).max)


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
