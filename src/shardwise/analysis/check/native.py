"""Keeps NaN and infinity away from native code that might turn them into an index.

FINUFFT is an example: one NaN among its points corrupts the heap.
"""

import re
from collections.abc import Callable

import numpy as np

from shardwise.analysis.check.comparison import Arrays, Expected
from shardwise.analysis.check.dtypes import as_double, eps, with_values
from shardwise.partitioning.tracing.op import attempt

# The custom calls of JAX, XLA and Shardwise, which take any values.
_KNOWN = r"lapack_|cusolver_|xla[._]|mhlo\.|__|Sharding|LayoutConstraint|\w*TopK|shardwise_"
_SCALE = 2**8


def calls_native_code(program: str) -> bool:
    """`program` is StableHLO or HLO."""
    targets = re.findall(r'custom_call(?:_target=| @)"?([\w.]+)', program)
    return not all(re.match(_KNOWN, target) for target in targets)


def finite_for_native_code(expected: Expected, program: str) -> Callable[[Arrays], Arrays]:
    """Gives a function that puts `expected`'s values back where a probe's are not finite.

    It spares the operands in which the results are affine, since no index is made from those.
    """
    floats = (index for index, x in enumerate(expected.operands) if eps(x.dtype))
    suspects = floats if calls_native_code(program) else ()
    guarded = {index for index in suspects if attempt(_is_affine, expected, index) is not True}
    return lambda operands: [
        np.where(np.isfinite(x), x, expected.operands[index]) if index in guarded else x
        for index, x in enumerate(operands)
    ]


def _is_affine(expected: Expected, index: int) -> bool:
    def results(scale: float) -> list[np.ndarray]:
        operands = list(expected.operands)
        operands[index] = with_values(operands[index], scale * as_double(operands[index]))
        if not np.isfinite(operands[index]).all():
            raise OverflowError
        return list(map(as_double, expected.results_for(operands)))

    pairs = enumerate(zip(results(0), results(_SCALE), strict=True))
    between = ((i, zero + (large - zero) / _SCALE) for i, (zero, large) in pairs)
    return not any(expected.wrong(i, y, expected.dtypes).any() for i, y in between)
