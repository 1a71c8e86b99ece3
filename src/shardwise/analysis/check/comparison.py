"""Tells a wrong result from one that is only rounded differently."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.dtypes import (
    as_double,
    eps,
    is_narrow,
    magnitudes,
    on_host,
    with_values,
)
from shardwise.analysis.text import leaf_names

Arrays = Sequence[np.ndarray]
Dtypes = Collection[np.dtype]

_PERTURBATIONS = 4
_ROUNDING_MARGIN = 8
_FILL_RATIO = 128  # a value this many times larger than another may be a mask's fill value
_EXACT_OPS = (
    *("broadcast_in_dim", "concatenate", "constant", "dynamic_slice", "gather", "pad"),
    *("reshape", "return", "select", "slice", "transpose"),
)


class Expected:
    """The right results, and how far each value may be from them.

    A value may be off by eps ** 0.6 of its own size plus a typical value's, where eps is that of
    the coarsest float in which the function rounds. Where terms cancel, rounding errors are larger
    than that. So we also allow for how far the result moves when the operands move by eps.

    Args:
        compute: Gives the right results for the operands, as pytrees by name.
        operands: The arrays to give it.
        program: The StableHLO of `compute`. Without it, every dtype is taken to round.
        dtypes: Floats that may round, besides those of the operands and the result.
    """

    def __init__(
        self,
        compute: Callable[[Arrays], Mapping[str, object]],
        operands: Arrays,
        program: str | None = None,
        dtypes: Sequence[np.dtype] = (),
    ):
        self._compute, self.operands = compute, operands
        results = compute(operands)
        self.names, self.results = leaf_names(results), on_host(results)
        self.dtypes = {d for d in (*dtypes, *(x.dtype for x in operands)) if eps(d)}
        self._only_stored = {
            dtype
            for dtype in {*self.dtypes, *(x.dtype for x in self.results)}
            if program and is_narrow(dtype) and not _computes_in(dtype, program)
        }
        floats = [magnitudes(x).ravel() for x in operands if eps(x.dtype)]
        sizes = np.concatenate([np.zeros(1), *floats])
        fill_threshold = _FILL_RATIO * _quantile_of_distinct(sizes, 0.75)
        self._largest_operand = sizes.max()
        self._largest_but_fills = sizes[sizes <= fill_threshold].max()
        self._movements = self._movement(np.inf)
        self._movements_but_fills = self._movements
        if self._largest_operand > fill_threshold:
            self._movements_but_fills = self._movement(fill_threshold)

    def results_for(self, operands: Arrays) -> list[np.ndarray]:
        return on_host(self._compute(operands))

    @np.errstate(invalid="ignore", over="ignore")
    def difference(self, results: Arrays, hlo: str = "") -> str | None:
        """What is wrong with the results, if anything. `hlo` is the program that gave them."""
        if len(results) != len(self.results):
            return f"There are {len(results)} results, and there should be {len(self.results)}."
        rounded = {d for d in self._only_stored if _rounds_between_devices(d, hlo)}
        rows = zip(self.names, results, self.results, strict=True)
        for index, (name, found, right) in enumerate(rows):
            if found.shape != right.shape:
                return f"{name} has shape {found.shape}, and should have {right.shape}."
            if (wrong := self.wrong(index, found, rounded)).any():
                return first_wrong_value(name, as_double(found), as_double(right), wrong)
        return None

    @np.errstate(invalid="ignore", over="ignore")
    def wrong(self, index: int, found: np.ndarray, rounded: Dtypes = ()) -> np.ndarray:
        """Where one result is wrong. Parts of it may have been rounded to the `rounded` dtypes."""
        right = self.results[index]
        wrong = differs(found, right)
        if eps(right.dtype) and wrong.any():
            error = np.abs(as_double(found) - as_double(right))
            wrong &= ~(error <= self.tolerance(index, rounded))
        return wrong

    @np.errstate(invalid="ignore", over="ignore")
    def _movement(self, limit: float) -> list[np.ndarray]:
        """How far each result moves when operand values up to `limit` are rounded differently."""
        rng = np.random.default_rng(0)

        def perturbed(x: np.ndarray) -> np.ndarray:
            step = max(eps(y.dtype) for y in (x, *self.results))
            signs = rng.choice([-1, 0, 1], x.shape) * (magnitudes(x) <= limit)
            return with_values(x, as_double(x) * (1 + step * signs))

        farthest = [np.zeros(result.shape) for result in self.results]
        for _ in range(_PERTURBATIONS):
            moved = self.results_for([perturbed(x) if eps(x.dtype) else x for x in self.operands])
            for most, new, old in zip(farthest, moved, self.results, strict=True):
                np.maximum(most, magnitudes(as_double(new) - as_double(old)), out=most)
        return farthest

    def tolerance(self, index: int, rounded: Dtypes = ()) -> np.ndarray:
        result = self.results[index]
        dtypes = {*self.dtypes, result.dtype, *rounded}
        exact = (dtypes & self._only_stored).difference(rounded)
        relative = max(eps(np.dtype("float32") if d in exact else d) for d in dtypes) ** 0.6

        # A value is compared only with peers that are not far larger, which leaves out fill values.
        sizes = magnitudes(result)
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


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a != b`, but a NaN equals a NaN."""
    return (a != b) & ((a == a) | (b == b))


def first_wrong_value(name: str, found: np.ndarray, right: np.ndarray, wrong: np.ndarray) -> str:
    at = tuple(np.argwhere(wrong)[0].tolist())
    a, b = found[at], right[at]
    digits = next((n for n in range(3, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return (
        f"{name}{list(at) or ''} is {a:.{digits}g}, and should be {b:.{digits}g}.\n"
        f"Wrong values: {wrong.sum():,} of {wrong.size:,}."
    )


def _quantile_of_distinct(sizes: np.ndarray, quantile: float) -> float:
    """Sizes within 2% count once, so a fill value counts little even with data added to it."""
    mantissas, exponents = np.frexp(sizes[sizes > 0])
    distinct = np.unique(np.ldexp(np.floor(64 * mantissas) / 64, exponents))
    return float(distinct[int(quantile * (len(distinct) - 1))]) if len(distinct) else 0.0


def _computes_in(dtype: np.dtype, stablehlo: str) -> bool:
    """False if the program only widens values of this dtype, or only casts its results to it."""
    has_dtype = re.compile(rf"[<x]{_xla_name(dtype)}>", re.IGNORECASE).search
    uses = {
        (op, has_dtype(rest.rpartition("->")[2]) is not None)
        for op, rest in re.findall(r"(?:stable|c)hlo\.(\w+)(.*)", stablehlo)
        if op not in _EXACT_OPS and has_dtype(rest)
    }
    return len(uses) > 1 or any(op != "convert" for op, _ in uses)


def _rounds_between_devices(dtype: np.dtype, hlo: str) -> bool:
    """Whether a compiled program may round partial results to `dtype` and then combine them."""
    communicates = re.search("(replica_groups|source_target_pairs)=", hlo)
    return bool(communicates and re.search(rf"= {_xla_name(dtype)}\[\S* convert\(", hlo))


def _xla_name(dtype: np.dtype) -> str:
    return dtype.name.replace("float", "f").replace("_", "")
