"""What the book says about the TPU compiler."""

import jax
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.chapter_14 import FFT_FOR_TPU, compile_the_matmul
from tests.test_errors_page import QUOTED


def test_raw_custom_partitioning_fails_as_the_errors_page_says(tpus):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=tpus)
    rows = NamedSharding(mesh, P("x"))
    op = custom_partitioning(lambda x: -x)
    op.def_partition(lambda *_: (mesh, lambda x: -x, rows, (rows,)), sharding_rule="i -> i")
    (quotation,) = QUOTED["TPU"]
    with pytest.raises(jax.errors.JaxRuntimeError, match=quotation):
        jax.jit(op).lower(jax.ShapeDtypeStruct((64,), "float32", sharding=rows)).compile()


def test_the_fft_of_chapter_14():
    assert "assert" in FFT_FOR_TPU
    exec(FFT_FOR_TPU, {})


def test_the_op_of_chapter_3_under_sw_jit(tpus):
    assert compile_the_matmul(tpus).kinds == ["all-reduce"]
