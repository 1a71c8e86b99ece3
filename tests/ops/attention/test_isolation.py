"""A NaN or an infinity stays in its document, and padding reaches nothing, on the ring too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.ops.attention.kernels import dispatch
from tests.helpers import assert_close, make_mesh, put, random
from tests.ops.attention.cases import compile_quickly, dense
from tests.ops.attention.kernels import by_keyword
from tests.ops.attention.kernels.test_kernels import InterpretedSplash

pytestmark = pytest.mark.matrix

SHAPES = {"query": (2, 32, 6, 8), "key": (2, 32, 3, 8), "value": (2, 32, 3, 5)}
SHAPES |= {"dout": (2, 32, 6, 5), "dlse": (2, 32, 6)}
ARRAYS = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}
IDS = np.repeat(np.int32([[4, 1, 7], [1, 7, 1]]), [5, 14, 13], axis=1)
LENGTHS = np.int32([13, 22])
HIDING = {  # the options, and the tokens that they keep from the others
    "segments": ({"segment_ids": IDS, "is_causal": True}, IDS == 1),
    "capped segments": ({"segment_ids": IDS, "logits_soft_cap": 2.0}, IDS == 1),
    "a mask": ({"mask": IDS[:, None, :, None] == IDS[:, None, None]}, IDS == 1),
    "lengths": (
        {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
        np.arange(32) >= LENGTHS[:, None],
    ),
}


def both_passes(attention, **options):
    def run(arrays):
        operands = (arrays[name] for name in ("query", "key", "value"))
        results, pull_back = jax.vjp(
            lambda *xs: attention(*xs, return_lse=True, **options), *operands
        )
        return *results, *pull_back((arrays["dout"], arrays["dlse"]))

    return run


def spoiled(name, tokens, value):
    arrays = ARRAYS | {name: ARRAYS[name].copy()}
    arrays[name][tokens] = value
    return arrays


@pytest.mark.parametrize("implementation", ["cpu", "xla", "splash"])
@pytest.mark.parametrize("by", HIDING)
@pytest.mark.parametrize("devices", [1, 4], ids=["one device", "ring"])
def test_what_is_hidden_reaches_no_other_token(monkeypatch, implementation, by, devices):
    monkeypatch.setitem(dispatch.KERNELS, "splash", InterpretedSplash)
    (options, hidden), mesh = HIDING[by], make_mesh(AxisType.Explicit, x=devices)
    expected = jax.jit(both_passes(dense, **options))(ARRAYS)
    attend = both_passes(sw.dot_product_attention, implementation=implementation, **options)
    compiled = compile_quickly(attend, put(ARRAYS, mesh, P(None, "x")))
    kept = np.ones_like(hidden) if by == "lengths" else ~hidden
    for name in ARRAYS:
        for value in (np.nan, np.inf, -np.inf, 3e38):
            results = jax.device_get(
                compiled(put(spoiled(name, hidden, value), mesh, P(None, "x")))
            )
            for found, right in zip(results, jax.device_get(expected), strict=True):
                rows = kept & ~hidden if found.ndim == 3 else kept  # a padded lse is -2.4e38
                assert_close(found[rows], right[rows])
            if np.isnan(value) and by != "lengths":  # and it is not lost
                assert np.isnan(results[2][hidden]).all()


def test_a_nan_in_the_bias_and_its_gradient():
    def d_bias(attention, bias):
        operands = [ARRAYS[name] for name in ("query", "key", "value")]
        return jax.jit(jax.grad(lambda b: attention(*operands, b, segment_ids=IDS).sum()))(bias)

    bias, is_spoiled = random(2, 1, 32, 32), (IDS == 1)[:, None, :, None]
    found = d_bias(sw.dot_product_attention, np.where(is_spoiled, np.nan, bias))
    assert_close(np.where(is_spoiled, 0, found), np.where(is_spoiled, 0, d_bias(dense, bias)))


def test_padding_reaches_neither_a_traced_scale_nor_a_second_derivative():
    options, hidden = HIDING["lengths"]

    def derivatives(attention, *operands):
        def loss(scale, *operands):
            return jnp.sin(attention(*operands, scale=scale, **options)).sum()

        def squares(*arguments):
            return sum((x**2).sum() for x in jax.grad(loss, (0, 1, 2, 3))(*arguments))

        return jax.jit(jax.value_and_grad(squares, (0, 1, 2, 3)))(0.3, *operands)

    names = "query", "key", "value"
    padded = (spoiled(name, hidden, np.nan)[name] for name in names)
    expected = derivatives(dense, *(ARRAYS[name] for name in names))
    assert_close(derivatives(sw.dot_product_attention, *padded), expected, 1e-4)


def test_under_vmap_the_slow_kernel_still_runs_only_when_it_is_needed(monkeypatch):
    calls = []

    class Counted(dispatch.IsolatingKernel):
        def forward(self, block):
            jax.debug.callback(lambda: calls.append(None))
            return super().forward(block)

    monkeypatch.setattr(dispatch, "IsolatingKernel", Counted)
    by_keyword.bypass_jit_cache(monkeypatch)

    def attend(q, k, v, ids):
        ids = {"query_segments": ids, "key_segments": ids}
        return by_keyword.forward(q, k, v, **ids, scale=0.25, implementation="xla").out

    for value, is_needed in [(1.0, False), (np.nan, True)]:
        arrays = spoiled("value", IDS == 4, value)
        operands = [arrays[name] for name in ("query", "key", "value")]
        out = jax.jit(jax.vmap(attend))(*(x[:, None] for x in [*operands, IDS]))[:, 0]
        jax.effects_barrier()
        assert bool(calls) == is_needed and np.isfinite(np.asarray(out)[IDS != 4]).all()
