"""Attention with a sequence split: values and gradients against JAX, and what is sent."""

import collections

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise import _compat
from shardwise.ops.attention.kernels import dispatch
from tests.helpers import assert_close, has_sharding, make_mesh, random
from tests.ops.attention.cases import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    assert_matches_jax,
    compile_quickly,
    expected,
    forward,
    operands,
    place,
    random_mask,
    run,
    with_gradients,
)

pytestmark = pytest.mark.matrix

PERMUTE, REDUCE = "collective-permute", "all-reduce"
TOKENS = P("x", "y")
LENGTHS = {
    "query_seq_lengths": np.array([13, 16], np.int32),
    "key_value_seq_lengths": np.array([29, 7], np.int32),
}
EXPLICIT = make_mesh(AxisType.Explicit, x=2, y=4)


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        pytest.param(operands(key_heads=3, **LENGTHS), {"is_causal": True}, id="zigzag, lengths"),
        pytest.param(operands(20, 20, key_heads=1), {"is_causal": True}, id="causal, odd blocks"),
        pytest.param(operands(KEYS), {"local_window_size": (5, 9), "scale": 0.7}, id="window"),
        pytest.param(
            operands(bias=random(BATCH, HEADS, QUERIES, KEYS), mask=random_mask(QUERIES, KEYS)),
            {"is_causal": True},
            id="bias and mask",
        ),
    ],
)
def test_a_split_sequence_takes_only_permutes(mesh, arrays, options):
    placed = place(arrays, mesh, TOKENS, bias=P("x", None, "y"))
    (out, gradients), kinds = assert_matches_jax(placed, **options)
    assert kinds == {PERMUTE}
    assert has_sharding(out, mesh, TOKENS)
    assert all(has_sharding(gradients[name], mesh, TOKENS) for name in ("query", "key", "value"))


@pytest.mark.parametrize("shape", [(KEYS,), (HEADS, QUERIES, 1), (BATCH, 1, 1, KEYS)], ids=str)
def test_a_broadcast_bias_has_its_gradient_summed(shape):
    mesh = make_mesh(AxisType.Auto if len(shape) == 1 else AxisType.Explicit, x=2, y=2, z=2)
    arrays = operands(key_heads=4, bias=random(*shape), mask=random_mask(*shape))
    _, kinds = assert_matches_jax(place(arrays, mesh, P("x", "y", "z")))
    assert {PERMUTE, REDUCE} <= kinds


def test_one_query_a_device_is_not_mistaken_for_a_broadcast():
    assert_matches_jax(place(operands(4, 4, bias=random(4, 4)), EXPLICIT, TOKENS))


def test_batch_sequence_and_heads_on_three_axes(axis_type):
    mesh = make_mesh(axis_type, x=2, y=2, z=2)
    placed = place(operands(KEYS, key_heads=4), mesh, P("x", "y", "z"))
    assert assert_matches_jax(placed, is_causal=True)[1] == {PERMUTE}


@pytest.mark.parametrize(
    ("axis_type", "query_axes", "key_axes", "kinds"),
    [
        (AxisType.Auto, ("y", "x"), ("y", "x"), {PERMUTE}),
        (AxisType.Explicit, ("x", "y"), ("x", "y"), {PERMUTE}),
        (AxisType.Explicit, ("x", "y"), ("y", "x"), {PERMUTE}),
        (AxisType.Auto, "y", None, {REDUCE}),
        (AxisType.Explicit, None, "y", {REDUCE}),
        (AxisType.Auto, "x", "y", {REDUCE}),
        (AxisType.Explicit, ("y", "x"), "x", {PERMUTE, REDUCE}),
        (AxisType.Auto, "y", ("y", "x"), {PERMUTE, REDUCE}),
    ],
)
def test_any_axes_may_split_either_sequence(axis_type, query_axes, key_axes, kinds):
    mesh = make_mesh(axis_type, x=2, y=4)
    placed = place(operands(KEYS, key_heads=4), mesh, P(None, query_axes), P(None, key_axes))
    (out, _), found = assert_matches_jax(placed, is_causal=True)
    assert found == kinds
    assert has_sharding(out, mesh, P(None, query_axes))


def test_a_bias_is_right_when_the_keys_alone_are_split():
    assert_matches_jax(place(operands(bias=random(QUERIES, KEYS)), EXPLICIT, P("x"), TOKENS))


def test_rows_that_see_no_key_give_zeros_and_no_nan():
    mask = random_mask(QUERIES, KEYS)
    mask[[0, 9]] = False
    mask[3, 1:] = False  # sees one block only
    arrays = operands(mask=mask, key_value_seq_lengths=np.array([KEYS, 0], np.int32))
    (out, gradients), _ = assert_matches_jax(place(arrays, EXPLICIT, TOKENS))
    for array in map(np.asarray, (out, gradients["query"])):
        assert not array[:, [0, 9]].any()
        assert not array[1].any()


def test_scores_far_apart_merge_without_overflow():
    bias = np.repeat(np.array([-1e30, 90, -np.inf, -90], np.float32), KEYS // 4)
    arrays = operands(bias=np.stack([bias, np.full(KEYS, -1e30, np.float32)])[:, None, None])
    assert_close(forward()(place(arrays, EXPLICIT, TOKENS)), jax.nn.dot_product_attention(**arrays))


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 2 * 3),
        ({"is_causal": True}, 2 * 3 + 4),  # and q, k, v and the output, each in two halves
        ({"is_causal": True, "local_window_size": 12}, 2 * 1),
    ],
    ids=str,
)
def test_bytes_sent(options, blocks):
    arrays = operands(KEYS)
    report = sw.explain(forward(**options), place(arrays, EXPLICIT, TOKENS))
    assert report.bytes == blocks * arrays["key"].nbytes // 8


def test_a_ring_of_two_sends_only_the_halves_that_move():
    placed = place(operands(KEYS), EXPLICIT, P(None, "x"))
    assert sw.explain(forward(is_causal=True), placed).kinds == [PERMUTE] * (2 + 4)


@pytest.fixture
def visits(monkeypatch):
    """Counts, for each place on "y", the calls of each local kernel that really run."""
    counts = {"forward": collections.Counter(), "backward": collections.Counter()}

    def counting(name, kernel):
        def count(*args, **kwargs):
            if "y" in dict(_compat.named_axes()):  # not the trace at global shapes
                place = jax.lax.axis_index("y")
                jax.debug.callback(lambda y: counts[name].update([int(y)]), place)
            return kernel(*args, **kwargs)

        return count

    for name in counts:
        monkeypatch.setattr(dispatch, name, counting(name, getattr(dispatch, name)))
    return counts


@pytest.mark.parametrize(
    ("arrays", "options", "counts"),
    [
        pytest.param({}, {"is_causal": True}, [9, 9, 9, 9], id="zigzag"),
        pytest.param({}, {"is_causal": True, "balance": False}, [1, 2, 3, 4], id="unbalanced"),
        pytest.param(
            {"segment_ids": np.repeat(np.int32([[5, 3, 1]]), [6, 7, 11], axis=1)},
            {},
            [1, 2, 3, 2],
            id="segments",
        ),
        pytest.param({"mask": np.tri(24, dtype=bool)}, {}, [1, 2, 3, 4], id="mask"),
        pytest.param(
            {"query_seq_lengths": np.int32([18]), "key_value_seq_lengths": np.int32([13])},
            {"local_window_size": (6, 1)},
            [2, 3, 2, 0],
            id="window and lengths",
        ),
    ],
)
def test_masked_blocks_are_skipped_and_causal_work_is_balanced(visits, arrays, options, counts):
    placed = place(
        operands(24, 24, batch=1, **arrays), make_mesh(AxisType.Explicit, y=4), P(None, "y")
    )
    jax.block_until_ready(run(with_gradients(sw.dot_product_attention, **options), placed))
    jax.effects_barrier()
    assert [visits["forward"][y] for y in range(4)] == counts
    assert [visits["backward"][y] for y in range(4)] == counts


def test_the_portable_kernel_serves_the_ring():
    placed = place(operands(KEYS, key_heads=4), EXPLICIT, TOKENS)
    assert_matches_jax(placed, is_causal=True, implementation="xla")


def test_an_eager_call_and_its_gradient(mesh):
    arrays = operands()
    eager = with_gradients(sw.dot_product_attention)
    out, gradients = eager(place(arrays, mesh, TOKENS))
    assert_close((out, gradients), expected(arrays))
    assert has_sharding(gradients["key"], mesh, TOKENS)


def test_memory_is_linear_in_the_tokens_that_a_device_holds():
    def scratch(tokens, devices):
        sharding = NamedSharding(make_mesh(AxisType.Explicit, y=devices), P(None, "y"))
        array = jax.ShapeDtypeStruct((1, tokens, 8, 64), np.float32, sharding=sharding)
        step = with_gradients(sw.dot_product_attention, is_causal=True)
        compiled = compile_quickly(step, dict.fromkeys(["query", "key", "value"], array))
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(65536, 8) < 4.05 * scratch(8192, 4)
