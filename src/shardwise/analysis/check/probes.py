"""Other values for the operands, which show faults that ordinary values hide.

Large ones pass a threshold, zeros leave only a constant that each device adds, and a NaN sets off
a guard. They may lie outside the function's domain, so they are compared leniently.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.comparison import as_double, first_wrong_value
from shardwise.analysis.check.precision import eps
from shardwise.analysis.explain.hlo import Module

Arrays = Sequence[np.ndarray]
Compute = Callable[[Arrays], Arrays]  # from the operands to the results on one device

_SCALES = (2**8, 2**20)
_MOST_NANS = 4  # operands that get one, in turn
_STEPS = 8
_NOISE_MARGIN = 4


class Probe(NamedTuple):
    description: str
    operands: Arrays
    nan_in: int | None = None  # the operand that has the NaN


def probes(operands: Arrays) -> Iterator[Probe]:
    floats = [i for i, x in enumerate(operands) if eps(x.dtype) and x.size]
    for scale in _SCALES if floats else ():
        yield Probe(f"multiplied by {scale:,}", [_times(x, scale) for x in operands])
    if floats:
        yield Probe("set to zero", [np.zeros_like(x) if eps(x.dtype) else x for x in operands])
    for index in sorted(floats, key=lambda i: -operands[i].size)[:_MOST_NANS]:
        spoiled = operands[index].copy()
        spoiled.flat[spoiled.size // 3] = np.nan
        yield Probe("given one NaN", [*operands[:index], spoiled, *operands[index + 1 :]], index)


def may_drop_nan(hlo: str) -> bool:
    """XLA's all-reduce of floats by a maximum or a minimum does, which is no fault of a rule."""
    module = Module(hlo)
    return any(
        module.roots[step.called[0]].opcode in ("maximum", "minimum")
        for step in itertools.chain(*module.computations.values())
        if step.opcode.startswith("all-reduce") and step.called and "f" in step.shape
    )


class Verdict:
    """What a probe must give. Only values that are finite on both sides are compared.

    How far a NaN or an overflow spreads depends on the order of the arithmetic. Integer results
    are left out too, since several indices are right at a tie.

    Args:
        original: The caller's operands.
        relative: The error allowed, as a share of a result's largest value.
    """

    def __init__(self, probe: Probe, original: Arrays, compute: Compute, relative: float):
        self._results = compute(probe.operands)
        noises = zip(self._results, _noise(probe, original, compute, relative), strict=True)
        self._tolerances = [_NOISE_MARGIN * noise + relative * _largest(y) for y, noise in noises]

    def difference(self, names: Sequence[str], results: Arrays) -> str | None:
        rows = zip(names, results, self._results, self._tolerances, strict=True)
        for name, found, right, tolerance in rows:
            a, b = as_double(found), as_double(right)
            wrong = np.isfinite(a) & np.isfinite(b) & (np.abs(a - b) > tolerance)
            if wrong.any() and not jnp.issubdtype(right.dtype, jnp.integer):
                return first_wrong_value(name, a, b, wrong)
        return None


def _noise(probe: Probe, original: Arrays, compute: Compute, step: float) -> list[float]:
    """Each result's rounding errors and jumps, measured in small steps away from the probe.

    Third differences along those steps cancel the smooth part of the function.
    """
    rng = np.random.default_rng(0)
    directions = [
        step * rng.uniform(0, 2, x.shape) * as_double(np.where(x == 0, ordinary, x))
        for x, ordinary in zip(probe.operands, original, strict=True)
    ]

    def moved(x: np.ndarray, direction: np.ndarray, steps: int) -> np.ndarray:
        is_moved = np.isfinite(direction) & bool(eps(x.dtype))
        return np.where(is_moved, (as_double(x) + steps * direction).astype(x.dtype), x)

    runs = [
        compute([moved(x, d, steps) for x, d in zip(probe.operands, directions, strict=True)])
        for steps in range(_STEPS)
    ]
    lines = (np.stack(list(map(as_double, results))) for results in zip(*runs, strict=True))
    return [_largest(np.diff(line, 3, axis=0)) for line in lines]


def _largest(array: np.ndarray) -> float:
    sizes = np.abs(as_double(array))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0))


def _times(operand: np.ndarray, scale: float) -> np.ndarray:
    if not eps(operand.dtype):
        return operand
    return np.asarray(as_double(operand) * scale).astype(operand.dtype)
