"""Every primitive and its gradient, compiled for eight H100s, with its collectives."""

import jax
import pytest
from jax.sharding import AxisType

import shardwise as sw
from tests.helpers import pulled_back
from tests.partitioning.own_kernels import rms_norm
from tests.tpu import cases, hand_written
from tests.tpu.cases import PERMUTE, REDUCE, XY, added, block, on_mesh, sent

# A GPU sends what a TPU does. With no GPU to find, attention takes the portable kernel.
CASES = cases.CASES | {
    "a tiled kernel with a backward kernel": (
        rms_norm,
        [cases.SPLIT_ROWS, cases.WEIGHTS],
        {},
        {(REDUCE, XY): block(cases.WEIGHTS) * 7 / 4},
    ),
}
del CASES["a short causal ring"]  # here the long one takes the same kernel

# The forward and the backward pass each permute q, k and v into zigzag order. XLA merges the two
# sets of permutes, unless they come from `partition` callbacks.
REPEATED_BY_CALLBACKS = {"causal ring attention": {(PERMUTE, ("y",)): 3 * block(cases.TOKENS)}}


def check(jit, op, operands, *passes):
    assert sent(jit(op), operands) == passes[0]
    assert sent(jit(pulled_back(op)), operands) == added(*passes)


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


@pytest.mark.parametrize("jit", [jax.jit, sw.jit], ids=["jax.jit", "sw.jit"])
@pytest.mark.parametrize("case", hand_written.CASES)
def test_a_hand_written_op(gpus, case, jit):
    function, _, operands, expected = hand_written.CASES[case]
    assert sent(jit(function), on_mesh(operands, gpus, AxisType.Auto)) == expected
