"""Every primitive under `jax.export`, and under JAX's strict promotion."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, make_mesh, put, random, with_gradients

pytestmark = pytest.mark.matrix

TABLE = np.array([[4, 0, 2], [1, 3, 3]], np.int32)
CASES = {
    "matmul": (sw.matmul, [(random(6, 16), P(None, "y")), (random(16, 10), P("y"))]),
    "pencils": (sw.rfftn, [(random(8, 16, 6), P("x", "y"))]),
    "one long transform": (sw.fftn, [(random(192, dtype=np.complex64), P(("x", "y")))]),
    "ring": (
        functools.partial(sw.dot_product_attention, is_causal=True),
        [(random(2, 16, 3, 5, seed=seed), P("x", "y")) for seed in range(3)],
    ),
    "paged": (
        functools.partial(sw.paged_attention, lengths=np.int32([9, 4]), page_indices=TABLE),
        [(random(2, 8, 6), P(None, "y"))] + [(random(4, 5, 3, 6, seed=i), P("y")) for i in (0, 1)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_export(name):
    op, operands = CASES[name]
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    placed = [put(x, mesh, spec) for x, spec in operands]
    exported = jax.export.export(jax.jit(op))(*placed)
    assert_close(jax.jit(exported.call)(*placed), op(*(x for x, _ in operands)))


@pytest.mark.parametrize("name", CASES)
def test_strict_promotion(mesh, name):
    op, operands = CASES[name]
    expected = with_gradients(op)(*(x for x, _ in operands))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(with_gradients(op)(*(put(x, mesh, spec) for x, spec in operands)), expected)
