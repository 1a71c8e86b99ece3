"""Tells a wrong result from one that is only rounded differently."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from shardwise.analysis.check.precision import computes_in, eps, is_narrow, rounds_between_devices

_PERTURBATIONS = 4
_ROUNDING_MARGIN = 8
_FILL_RATIO = 128  # a value this many times larger than another may be a mask's fill value


def on_host(value: ArrayLike) -> np.ndarray:
    return np.asarray(key_data(value))


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_data(value: ArrayLike) -> ArrayLike:
    """The integers in a typed random key. Any other value is returned as it is."""
    return jax.random.key_data(value) if is_key(value) else value


class Expected:
    """The right results, and how far each value may be from them.

    A value may be off by eps ** 0.6 of its own size plus a typical value's, where eps is that of
    the coarsest float in which the function rounds. Where terms cancel, rounding errors are larger
    than that. So we also allow for how far the result moves when the operands move by eps.

    Args:
        compute: Gives the right results for the operands.
        operands: The arrays to give it.
        program: The StableHLO of `compute`. Without it, every dtype is taken to round.
        dtypes: Floats that may round, besides those of the operands and the result.
        name_of: Names a result by its path.
    """

    def __init__(
        self,
        compute: Callable[[Sequence[np.ndarray]], object],
        operands: Sequence[np.ndarray],
        program: str | None = None,
        dtypes: Sequence[np.dtype] = (),
        name_of: Callable[[KeyPath], str] = jax.tree_util.keystr,
    ):
        self._compute = compute
        leaves = jax.tree.leaves_with_path(compute(operands))
        self.names = [name_of(path) for path, _ in leaves]
        self.results = [on_host(leaf) for _, leaf in leaves]
        self._dtypes = {d for d in (*dtypes, *(x.dtype for x in operands)) if eps(d)}
        self._rounding_dtypes = {
            dtype
            for dtype in {*self._dtypes, *(x.dtype for x in self.results)}
            if program is None or not is_narrow(dtype) or computes_in(dtype, program)
        }
        floats = [_magnitudes(x).ravel() for x in operands if eps(x.dtype)]
        sizes = np.concatenate([np.zeros(1), *floats])
        fill_threshold = _FILL_RATIO * _quantile_of_distinct(sizes, 0.75)
        self._largest_operand = sizes.max()
        self._largest_but_fills = sizes[sizes <= fill_threshold].max()
        self._movements = self._movement(operands, np.inf)
        self._movements_but_fills = self._movements
        if self._largest_operand > fill_threshold:
            self._movements_but_fills = self._movement(operands, fill_threshold)

    @property
    def is_informative(self) -> bool:
        return any(np.isfinite(as_double(result)).any() for result in self.results)

    def results_for(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(on_host, jax.tree.leaves(self._compute(operands))))

    def difference(self, results: Sequence[np.ndarray], hlo: str = "") -> str | None:
        """What is wrong with the results, if anything. `hlo` is the program that gave them."""
        if len(results) != len(self.results):
            return f"There are {len(results)} results, and there should be {len(self.results)}."
        rows = zip(self.names, results, self.results, strict=True)
        for index, (name, found, right) in enumerate(rows):
            if found.shape != right.shape:
                return f"{name} has shape {found.shape}, and should have {right.shape}."
            a, b = as_double(found), as_double(right)
            with np.errstate(invalid="ignore", over="ignore"):
                close = np.abs(a - b) <= self._tolerance(index, hlo) if eps(right.dtype) else False
                wrong = ~((found == right) | close | (np.isnan(a) & np.isnan(b)))
            if wrong.any():
                return first_wrong_value(name, a, b, wrong)
        return None

    def _movement(self, operands: Sequence[np.ndarray], limit: float) -> list[np.ndarray]:
        """How far each result moves when operand values up to `limit` are rounded differently."""
        rng = np.random.default_rng(0)
        step = max((eps(x.dtype) for x in self.results), default=0)
        farthest = [np.zeros(result.shape) for result in self.results]
        for _ in range(_PERTURBATIONS):
            moved = self.results_for([_perturb(x, step, limit, rng) for x in operands])
            with np.errstate(invalid="ignore", over="ignore"):
                farthest = [
                    np.maximum(most, _magnitudes(as_double(new) - as_double(old)))
                    for most, new, old in zip(farthest, moved, self.results, strict=True)
                ]
        return farthest

    def _tolerance(self, index: int, hlo: str) -> np.ndarray:
        result = self.results[index]
        dtypes = {*self._dtypes, result.dtype}
        exact = {
            dtype
            for dtype in dtypes - self._rounding_dtypes
            if not rounds_between_devices(dtype, hlo)
        }
        relative = max(eps(np.dtype("float32") if d in exact else d) for d in dtypes) ** 0.6

        # A value is compared only with peers that are not far larger, which leaves out fill values.
        sizes = _magnitudes(result)
        order = np.argsort(sizes, axis=None)
        ascending = sizes.ravel()[order]
        n_zeros = np.count_nonzero(sizes == 0)
        median = np.full((), _quantile_of_distinct(sizes, 0.1))
        for _ in range(2):  # the first median is too low for the smallest values of a large array
            reach = _FILL_RATIO * np.maximum(sizes, median)
            last_peer = np.searchsorted(ascending, reach, side="right") - 1
            median = ascending[(n_zeros + last_peer) // 2]
        peers_movement = np.maximum.accumulate(self._movements_but_fills[index].ravel()[order])

        # The caps keep a function that jumps, such as `floor`, from excusing everything.
        # A fill value in an operand excuses only the values that move with it.
        peers_cap = relative * np.maximum(ascending[last_peer], self._largest_but_fills)
        cancellation = np.maximum(
            np.minimum(_ROUNDING_MARGIN * peers_movement[last_peer], peers_cap),
            np.minimum(_ROUNDING_MARGIN * self._movements[index], relative * self._largest_operand),
        )
        tolerance = relative * (sizes + median) + cancellation
        if result.dtype in exact:  # a final cast may round the other way
            info = jnp.finfo(result.dtype)
            tolerance += float(info.eps) * np.maximum(sizes, float(info.tiny))
        return tolerance


def first_wrong_value(name: str, found: np.ndarray, right: np.ndarray, wrong: np.ndarray) -> str:
    at = tuple(np.argwhere(wrong)[0].tolist())
    a, b = found[at], right[at]
    digits = next((n for n in range(3, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return (
        f"{name}{list(at) or ''} is {a:.{digits}g}, and should be {b:.{digits}g}.\n"
        f"Wrong values: {wrong.sum():,} of {wrong.size:,}."
    )


def as_double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values, with zero for whatever is not finite."""
    return np.nan_to_num(np.abs(as_double(array)), nan=0, posinf=0)


def _quantile_of_distinct(sizes: np.ndarray, quantile: float) -> float:
    """Sizes within 2% count once, so a fill value counts little even with data added to it."""
    mantissas, exponents = np.frexp(sizes[sizes > 0])
    distinct = np.unique(np.ldexp(np.floor(64 * mantissas) / 64, exponents))
    return float(distinct[int(quantile * (len(distinct) - 1))]) if len(distinct) else 0.0


def _perturb(
    operand: np.ndarray, step: float, limit: float, rng: np.random.Generator
) -> np.ndarray:
    if not eps(operand.dtype):
        return operand
    signs = rng.choice([-1, 0, 1], operand.shape) * (_magnitudes(operand) <= limit)
    with np.errstate(invalid="ignore", over="ignore"):
        moved = as_double(operand) * (1 + max(step, eps(operand.dtype)) * signs)
        return np.asarray(moved).astype(operand.dtype)
