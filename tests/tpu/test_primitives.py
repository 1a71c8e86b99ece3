"""Every primitive and its gradient, lowered for a TPU: its collectives, and its values."""

import functools

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import pulled_back
from tests.partitioning.own_kernels import rms_norm_for_tpu
from tests.tpu.cases import (
    CASES,
    GATHER,
    PENCIL,
    PENCIL_MOVES,
    REDUCE,
    SPLIT_ROWS,
    WEIGHTS,
    WITH_SPLASH,
    XY,
    added,
    block,
    each_route,
    on_mesh,
)
from tests.tpu.program import Program


@functools.cache
def on_one_cpu(case):
    """The op and its gradient. It has a mesh only so that an `out_sharding` can name the axes."""
    op, operands, _, _ = CASES[case]
    types = on_mesh(operands, jax.devices("cpu"), AxisType.Auto, sizes=(1, 1))
    both = jax.jit(pulled_back(op))
    return lambda *arrays: both(*jax.device_put(list(arrays), [like.sharding for like in types]))


def warns_of_auto_axes():
    return pytest.warns(UserWarning, match=r"Auto axes on TPU.*sw\.jit")


@pytest.mark.matrix
@each_route
@pytest.mark.parametrize("case", CASES)
def test_the_forward_pass(tpus, axis_type, jit, case):
    op, operands, forward, _ = CASES[case]
    assert Program(jit(op), on_mesh(operands, tpus, axis_type)).sent() == forward


@each_route
@pytest.mark.parametrize("case", CASES)
def test_both_passes(tpus, axis_type, jit, case):
    op, operands, *passes = CASES[case]
    program = Program(jit(pulled_back(op)), on_mesh(operands, tpus, axis_type))
    assert program.sent() == added(*passes)
    if case in WITH_SPLASH:
        assert {name.split("_")[2] for name, _ in program.pallas_kernels()} == {"fwd", "dq", "dkv"}
    else:
        program.assert_values(on_one_cpu(case))


@pytest.mark.parametrize("case", ["matmul with a split result", "irfftn"])
def test_on_auto_axes_an_out_sharding_splits_the_kernel_with_no_warning(tpus, case):
    op, operands, _, _ = CASES[case]
    program = Program(jax.jit(op), on_mesh(operands, tpus, AxisType.Auto))
    assert "sdy.manual_computation" in program.text
    assert program.sent()
    program.assert_values(lambda *arrays: on_one_cpu(case)(*arrays)[0])


@pytest.mark.parametrize("case", CASES)
def test_on_auto_axes_jax_jit_warns_and_is_right(tpus, case):
    op, operands, _, _ = CASES[case]
    with warns_of_auto_axes():
        program = Program(jax.jit(pulled_back(op)), on_mesh(operands, tpus, AxisType.Auto))
    program.lowered.compile()
    if case not in WITH_SPLASH:  # whose portable kernel the short ring runs, at less cost
        program.assert_values(on_one_cpu(case))


@each_route
def test_a_pallas_kernel_with_a_backward_kernel(tpus, axis_type, jit):
    operands = on_mesh([SPLIT_ROWS, WEIGHTS], tpus, axis_type)
    program = Program(jit(pulled_back(rms_norm_for_tpu)), operands)
    assert program.pallas_kernels() == [("forward_tile", "32x512"), ("backward_tile", "32x512")]
    assert program.sent() == {(REDUCE, XY): block(WEIGHTS) * 7 / 4}


def test_a_pallas_kernel_that_nothing_splits_runs_whole_with_a_warning(tpus):
    operands = on_mesh([SPLIT_ROWS, WEIGHTS], tpus, AxisType.Auto)
    with warns_of_auto_axes():
        program = Program(jax.jit(rms_norm_for_tpu), operands)
    assert program.pallas_kernels() == [("forward_tile", "256x512")]
    assert program.sent() == {(GATHER, XY): block(SPLIT_ROWS) * 7}


def test_explicit_axes_around_one_call(tpus):
    (pencils,) = on_mesh([PENCIL], tpus, AxisType.Auto)
    transform = jax.sharding.explicit_axes(sw.fftn, in_sharding=(P("x", "y"),))
    with jax.sharding.use_abstract_mesh(pencils.sharding.mesh.abstract_mesh):
        program = Program(jax.jit(transform), [pencils])
    assert program.sent() == PENCIL_MOVES
    program.assert_values(jax.numpy.fft.fftn)


@pytest.mark.parametrize("case", ["matmul along k", "causal ring attention"])
def test_one_chip_needs_no_callback_and_gets_no_warning(tpus, case):
    op, operands, _, _ = CASES[case]
    assert not Program(jax.jit(op), on_mesh(operands, tpus, AxisType.Auto, sizes=(1, 1))).sent()
