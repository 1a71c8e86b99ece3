"""Tells a wrong result from one that is only rounded differently."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NUDGES = 3
_ROUNDING_MARGIN = 8
_MOVES = ("broadcast_in_dim", "dynamic_slice", "gather", "reshape", "slice", "transpose")


def on_host(value: Any) -> np.ndarray:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


class Expected:
    """The right results, and how far each value may be from them.

    A value may be off by eps ** 0.6 of its own size plus a typical value's, where eps is that of
    the coarsest float among the result and the operands, but for those that `program` only widens.
    Where terms cancel, rounding errors are larger than that. So we also allow for how far the
    result moves when the operands move by eps.
    """

    def __init__(
        self,
        compute: Callable[[Sequence[np.ndarray]], Any],
        operands: Sequence[np.ndarray],
        program: str | None = None,
    ):
        leaves = jax.tree.leaves_with_path(compute(operands))
        self.names = [f"result{jax.tree_util.keystr(path)}" for path, _ in leaves]
        self.results = [on_host(leaf) for _, leaf in leaves]
        rng = np.random.default_rng(0)
        nudged = [
            jax.tree.leaves(compute([_nudge(operand, rng) for operand in operands]))
            for _ in range(_NUDGES)
        ]
        floats = [operand for operand in operands if _eps(operand)]
        eps = max((_eps(x) for x in floats if not _only_widened(x.dtype, program)), default=0)
        self._allowed = [
            _allowed(result, [on_host(results[i]) for results in nudged], floats, eps)
            for i, result in enumerate(self.results)
        ]

    @property
    def is_informative(self) -> bool:
        return any(np.isfinite(_wide(result)).any() for result in self.results)

    def difference(self, results: Sequence[np.ndarray]) -> str | None:
        """What is wrong with the results, if anything."""
        if len(results) != len(self.results):
            return f"There are {len(results)} results, and there should be {len(self.results)}."
        rows = zip(self.names, results, self.results, self._allowed, strict=True)
        for name, found, right, allowed in rows:
            if found.shape != right.shape:
                return f"{name} has shape {found.shape}, and should have {right.shape}."
            a, b = _wide(found), _wide(right)
            with np.errstate(invalid="ignore", over="ignore"):
                close = np.abs(a - b) <= allowed if _eps(right) else False
                wrong = ~((found == right) | close | (np.isnan(a) & np.isnan(b)))
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                digits = next((n for n in range(3, 17) if f"{a[at]:.{n}g}" != f"{b[at]:.{n}g}"), 17)
                return (
                    f"{name}{list(at) or ''} is {a[at]:.{digits}g}, and should be "
                    f"{b[at]:.{digits}g}.\nWrong values: {wrong.sum():,} of {wrong.size:,}."
                )
        return None


def _eps(array: np.ndarray) -> float:
    return float(jnp.finfo(array.dtype).eps) if jnp.issubdtype(array.dtype, jnp.inexact) else 0.0


def _only_widened(dtype: np.dtype, program: str | None) -> bool:
    """Whether the StableHLO `program` does no arithmetic in this 16-bit dtype."""
    name = {"bfloat16": "bf16", "float16": "f16"}.get(dtype.name)
    if program is None or name is None:
        return False
    holds = re.compile(rf"[<x]{name}>").search
    return all(
        op in _MOVES or (op == "convert" and not holds(rest.rpartition("->")[2]))
        for op, rest in re.findall(r"(?:stable|c)hlo\.(\w+)(.*)", program)
        if holds(rest)
    )


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _sizes(array: np.ndarray) -> np.ndarray:
    """The magnitudes, with zero for whatever is not finite."""
    return np.nan_to_num(np.abs(_wide(array)), nan=0, posinf=0)


def _nudge(operand: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not _eps(operand):
        return operand
    factors = 1 + _eps(operand) * rng.choice([-1, 0, 1], operand.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(_wide(operand) * factors).astype(operand.dtype)


def _allowed(
    result: np.ndarray, nudged: Sequence[np.ndarray], operands: Sequence[np.ndarray], eps: float
) -> np.ndarray:
    tolerance = max(_eps(result), eps) ** 0.6
    sizes = _sizes(result)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        movement = max(_sizes(_wide(other) - _wide(result)).max(initial=0) for other in nudged)
    # The cap keeps a function that jumps, such as `floor`, from excusing everything.
    cap = tolerance * max(_sizes(array).max(initial=0) for array in [result, *operands])
    return tolerance * (sizes + typical) + min(_ROUNDING_MARGIN * movement, cap)
