"""Every primitive and its gradient, compiled for eight H100s, with its collectives."""

import collections

import jax
import pytest
from jax.sharding import AxisType

import shardwise as sw
from tests.helpers import pulled_back
from tests.partitioning.own_kernels import cross_entropy, rms_norm
from tests.tpu import test_primitives as tpu
from tests.tpu.test_primitives import PERMUTE, REDUCE, XY, array, block, on_mesh, sent


@sw.partitioned("t v -> t", reduction_factors={"v": "max"})
def row_maxima(x):
    return x.max(1)


LOGITS, LABELS = array("f4", (256, 1024), "x", "y"), array("i4", (256,), "x")
A_SUM_FOR_EACH_ROW = block(LABELS) * 3 / 2

# A GPU sends what a TPU does. With no GPU to find, attention takes the portable kernel.
CASES = tpu.CASES | {
    "a tiled kernel with a backward kernel": (
        rms_norm,
        [tpu.SPLIT_ROWS, tpu.WEIGHTS],
        {},
        {(REDUCE, XY): block(tpu.WEIGHTS) * 7 / 4},
    ),
    "a loss over a split vocabulary": (
        cross_entropy,
        [LOGITS, LABELS],
        {(REDUCE, ("y",)): 3 * A_SUM_FOR_EACH_ROW},
        {},
    ),
    "a maximum": (
        row_maxima,
        [LOGITS],
        {(REDUCE, ("y",)): A_SUM_FOR_EACH_ROW},
        {(REDUCE, ("y",)): 2 * A_SUM_FOR_EACH_ROW},
    ),
}

# The forward and the backward pass each permute q, k and v into zigzag order. XLA merges the two
# sets of permutes, unless they come from `partition` callbacks.
REPEATED_BY_CALLBACKS = {"causal ring attention": {(PERMUTE, ("y",)): 3 * block(tpu.TOKENS)}}


def check(jit, op, operands, *passes):
    assert sent(jit(op), operands) == passes[0]
    both = sum(map(collections.Counter, passes), collections.Counter())
    assert sent(jit(pulled_back(op)), operands) == both


@pytest.mark.parametrize("case", CASES)
def test_on_explicit_axes(gpus, case):
    op, operands, *passes = CASES[case]
    check(jax.jit, op, on_mesh(operands, gpus, AxisType.Explicit), *passes)


@pytest.mark.parametrize("case", CASES)
def test_on_auto_axes(gpus, case):
    op, operands, *passes = CASES[case]
    repeated = REPEATED_BY_CALLBACKS.get(case, {})
    check(jax.jit, op, on_mesh(operands, gpus, AxisType.Auto), *passes, repeated)


@pytest.mark.parametrize("case", CASES)
def test_on_auto_axes_under_sw_jit(gpus, case):
    op, operands, *passes = CASES[case]
    check(sw.jit, op, on_mesh(operands, gpus, AxisType.Auto), *passes)
