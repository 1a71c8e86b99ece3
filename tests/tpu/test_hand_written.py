"""Raw `custom_partitioning` ops under `sw.jit`, lowered for a TPU."""

import jax
import pytest
from jax.sharding import AxisType

import shardwise as sw
from tests.partitioning.own_kernels import forward
from tests.tpu.cases import SPLIT_ROWS, WEIGHTS, on_mesh
from tests.tpu.hand_written import CASES, by_hand
from tests.tpu.program import Program


@pytest.mark.parametrize("case", CASES)
def test_values_and_collectives(tpus, case):
    function, reference, operands, sent = CASES[case]
    program = Program(sw.jit(function), on_mesh(operands, tpus, AxisType.Auto))
    assert program.sent() == sent
    program.assert_values(jax.jit(reference))


def test_a_pallas_kernel_gets_blocks(tpus):
    def kernel(x, w):
        return forward(x, w, interpret=False)[0]

    op = by_hand(kernel, "m n, n -> m n", lambda _, x, w: kernel(x, w))
    program = Program(sw.jit(op), on_mesh([SPLIT_ROWS, WEIGHTS], tpus, AxisType.Auto))
    assert program.pallas_kernels() == [("forward_tile", "32x512")]
    assert not program.sent()


def test_under_jax_jit_the_program_keeps_its_placeholder_and_is_refused(tpus):
    function, _, operands, _ = CASES["a sum over k"]
    with pytest.raises(AssertionError, match="has a placeholder"):
        Program(jax.jit(function), on_mesh(operands, tpus, AxisType.Auto))
