"""Other values for the operands, which show faults that ordinary values hide.

Large ones pass a threshold, zeros leave only a constant that each device adds, and a NaN sets off
a guard. They may lie outside the function's domain, so they are compared leniently.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from shardwise.analysis.check.comparison import Arrays, Dtypes, Expected, first_wrong_value
from shardwise.analysis.check.dtypes import as_double, eps, magnitudes, with_values
from shardwise.analysis.check.native import finite_for_native_code
from shardwise.analysis.explain.hlo import Module

_SCALES = (2**8, 2**20)
_MOST_NANS = 4  # operands that get one, in turn
_STEPS = 8
_NOISE_MARGIN = 4


class Probe:
    """Other operands, and their right results. Only values finite on both sides are compared.

    How far a NaN or an overflow spreads depends on the order of the arithmetic. `difference`
    leaves out integer results too, since several indices are right at a tie.

    Args:
        expected: The results for the caller's operands.
        description: How `operands` differ from those.
    """

    def __init__(self, expected: Expected, operands: Arrays, description: str, has_nan: bool):
        self.operands, self.results = operands, expected.results_for(operands)
        self._names, self._description, self._has_nan = expected.names, description, has_nan
        relative = max(map(eps, [*expected.dtypes, *(y.dtype for y in expected.results)])) ** 0.6
        sizes = np.array([magnitudes(result).max(initial=0) for result in self.results])
        self._tolerances = _NOISE_MARGIN * _noise(expected, operands, relative) + relative * sizes

    def difference(self, results: Arrays, hlo: str = "") -> str | None:
        """What is wrong with the results, if anything. `hlo` is the program that gave them."""
        rows = zip(self._names, results, self.results, strict=True)
        for index, (name, found, right) in enumerate(rows):
            a, b, wrong = as_double(found), as_double(right), self.wrong(index, found)
            if wrong.any() and not jnp.issubdtype(right.dtype, jnp.integer):
                if self._has_nan and hlo and _may_drop_nan(hlo):
                    return None
                return f"{first_wrong_value(name, a, b, wrong)}\n{self._description} to show this."
        return None

    def wrong(self, index: int, found: np.ndarray, rounded: Dtypes = ()) -> np.ndarray:
        """Where one result is wrong. The tolerance already allows for rounding in every dtype."""
        a, b = as_double(found), as_double(self.results[index])
        return np.isfinite(a) & np.isfinite(b) & (np.abs(a - b) > self._tolerances[index])


def probes(
    expected: Expected, operand_names: Sequence[str], program: str, infinity: bool = False
) -> Iterator[Probe]:
    """The probes that the function accepts on one device. They may overflow, so NumPy may warn.

    An `infinity` may refute a true rule, since the order of the arithmetic decides if it turns NaN.
    """
    made_safe = finite_for_native_code(expected, program)
    for operands, description, has_nan in _variants(expected.operands, operand_names, infinity):
        try:
            probe = Probe(expected, made_safe(operands), description, has_nan)
        except Exception:  # outside its domain, the user's code may raise anything
            continue
        yield probe


def _variants(
    operands: Arrays, names: Sequence[str], infinity: bool
) -> Iterator[tuple[Arrays, str, bool]]:
    floats = [i for i, x in enumerate(operands) if eps(x.dtype) and x.size]
    if not floats:
        return
    for scale in _SCALES:
        scaled = [with_values(x, as_double(x) * scale) for x in operands]
        yield scaled, f"The float operands were multiplied by {scale:,}", False
    yield (
        [with_values(x, np.zeros_like(x)) for x in operands],
        "The float operands were set to zero",
        False,
    )
    for index in sorted(floats, key=lambda i: -operands[i].size)[:_MOST_NANS]:
        for value, name in [(np.nan, "NaN"), (np.inf, "infinity")][: 1 + infinity]:
            spoiled = [x.copy() for x in operands]
            spoiled[index].flat[operands[index].size // 3] = value
            yield spoiled, f"{names[index]} was given one {name}", True


def _noise(expected: Expected, operands: Arrays, step: float) -> np.ndarray:
    """Each result's rounding errors and jumps, measured in small steps away from `operands`.

    Third differences along those steps cancel the smooth part of the function.
    """
    rng = np.random.default_rng(0)
    paths = []
    for x, ordinary in zip(operands, expected.operands, strict=True):
        direction = step * rng.uniform(0, 2, x.shape) * as_double(np.where(x == 0, ordinary, x))
        direction = np.where(np.isfinite(direction), direction, 0)
        paths.append([with_values(x, as_double(x) + steps * direction) for steps in range(_STEPS)])
    runs = map(expected.results_for, map(list, zip(*paths, strict=True)))
    lines = (np.stack(list(map(as_double, results))) for results in zip(*runs, strict=True))
    return np.array([magnitudes(np.diff(line, 3, axis=0)).max(initial=0) for line in lines])


def _may_drop_nan(hlo: str) -> bool:
    """XLA's all-reduce of floats by a maximum or a minimum does, which is no fault of a rule."""
    module = Module(hlo)
    return any(
        module.roots[step.called[0]].opcode in ("maximum", "minimum")
        for step in module.instructions
        if step.opcode.startswith("all-reduce") and step.called and "f" in step.shape
    )
