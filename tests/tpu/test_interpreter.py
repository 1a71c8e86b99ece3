"""The Pallas kernels under the TPU interpreter, which simulates a chip's memory.

It raises on a read out of bounds, which `interpret=True` lets pass, and unwritten memory is NaN.
"Your own kernel" runs its kernels in this way itself.
"""

import jax
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.ops.attention.kernels import dispatch
from tests.chapters import cell_with, chapter
from tests.helpers import assert_close, make_mesh, pulled_back, put, random
from tests.ops.attention.kernels import test_kernels
from tests.partitioning.own_kernels import plain_rms_norm, rms_norm_for_tpu
from tests.tpu.cases import each_route

STRICT = pltpu.InterpretParams(detect_races=True)
QUICK = {"all but a bias and a mask", "many ragged tiles", "one key of each tile", "lengths"}
X, W = random(96, 128), random(128)


class StrictSplash(test_kernels.InterpretedSplash):
    interpret = STRICT


@pytest.fixture
def splash(monkeypatch):
    monkeypatch.setitem(dispatch.KERNELS, "splash", StrictSplash)
    with jax.default_device(jax.devices("cpu")[0]):
        yield test_kernels.Kernel("splash", np.float32)


def interpreted(jitted, *operands):
    with pltpu.force_tpu_interpret_mode(STRICT):
        assert "callback" in jitted.lower(*operands).as_text()  # which is how it reaches memory
        return jax.block_until_ready(jitted(*operands))


@pytest.mark.parametrize(
    "case",
    [c if c in QUICK else pytest.param(c, marks=pytest.mark.full) for c in test_kernels.CASES],
)
def test_splash_attention(splash, case):
    sizes, options = test_kernels.CASES[case]
    # The interpreter fails on a grid that `vmap` has extended, so this takes one sequence of many.
    options = jax.tree.map(lambda x: x[-1:] if isinstance(x, np.ndarray) else x, options)
    splash.check(**splash.operands(**sizes | {"b": 1}), **options)


@each_route
def test_a_tiled_kernel_and_its_backward_kernel(axis_type, jit):
    mesh = make_mesh(axis_type, x=2, y=2)
    operands = put(X, mesh, P(("x", "y"))), put(W, mesh, P())
    results = interpreted(jit(pulled_back(rms_norm_for_tpu)), *operands)
    assert_close(results, jax.jit(pulled_back(plain_rms_norm))(X, W))


def test_the_softmax_of_welcome():
    kernels, op = (cell_with(text, chapter("welcome")) for text in ("def kernel(", "def softmax("))
    namespace = {"jax": jax, "pl": pl, "sw": sw}
    exec(kernels[kernels.index("def ") :] + "\n" + op.partition("\n\n\n")[0], namespace)
    logits = put(X, make_mesh(AxisType.Auto, x=4), P("x"))
    assert_close(interpreted(sw.jit(namespace["softmax"]), logits), jax.nn.softmax(X))


@each_route
def test_a_read_past_the_block_is_caught_even_after_a_call_that_let_it_pass(axis_type, jit):
    @jit
    @sw.partitioned("m n -> m n")
    def next_tile(x):
        def copy(tile, out):
            out[...] = tile[...]

        specs = {
            "in_specs": [pl.BlockSpec((8, 128), lambda i: (i + 1, 0))],
            "out_specs": pl.BlockSpec((8, 128), lambda i: (i, 0)),
        }
        like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(copy, like_x, grid=len(x) // 8, interpret=True, **specs)(x)

    x = put(X, make_mesh(axis_type, x=2), P("x"))
    assert np.isfinite(next_tile(x)).all()
    try:
        with pytest.raises(Exception, match=r"Out-of-bounds.*shape \(48, 128\)"):
            interpreted(next_tile, x)
    finally:
        pltpu.reset_tpu_interpret_mode_state()
        runtime_tokens.clear()
