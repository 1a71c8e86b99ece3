"""Attention split by batch and heads, also with too few key heads to go round."""

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.ops.attention import heads
from tests.helpers import has_sharding, make_mesh, put, random
from tests.ops.attention.cases import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    assert_matches_jax,
    forward,
    operands,
    place,
    random_mask,
)

pytestmark = pytest.mark.matrix

BY_HEADS = P("x", None, "y")


def test_batch_and_heads_need_no_collective(mesh):
    arrays = operands(
        key_heads=4,
        bias=random(BATCH, HEADS, QUERIES, KEYS),
        mask=random_mask(BATCH, 1, QUERIES, KEYS),
        key_value_seq_lengths=jax.numpy.int32([40, 9]),
    )
    placed = place(arrays, mesh, BY_HEADS, bias=P("x", "y"), mask=P("x"))
    (out, _), kinds = assert_matches_jax(placed, is_causal=True, local_window_size=7)
    assert not kinds
    assert has_sharding(out, mesh, BY_HEADS)


@pytest.mark.parametrize("key_heads", [1, 3])
def test_too_few_key_heads_need_no_collective_but_the_gradients_sum(mesh, key_heads):
    placed = place(operands(key_heads=key_heads), mesh, BY_HEADS, P("x"))
    assert sw.explain(forward(), placed).kinds == []
    (out, _), _ = assert_matches_jax(placed)
    assert has_sharding(out, mesh, BY_HEADS)


def test_key_heads_that_are_on_no_mesh():
    arrays = operands(key_heads=2)
    query = put(arrays["query"], make_mesh(AxisType.Explicit, x=2, y=4), BY_HEADS)
    assert_matches_jax(arrays | {"query": query})


def test_key_heads_split_over_the_major_axis_alone(mesh):
    arrays = operands(heads=8, key_heads=2)
    placed = place(arrays, mesh, P(None, None, ("x", "y")), P(None, None, "x"))
    assert sw.explain(forward(), placed).kinds == []
    assert assert_matches_jax(placed)[1] == {"all-reduce"}


def test_the_ring_carries_no_copies_of_a_key_head(mesh):
    arrays = operands(heads=8, key_heads=1)
    report = sw.explain(forward(), place(arrays, mesh, P(None, "y", "x"), P(None, "y")))
    assert report.bytes == 2 * 3 * arrays["key"].nbytes // 4


def test_heads_are_repeated_only_as_far_as_the_queries_may_be_split():
    def repeats(query, traced=True):
        found = []

        def note(query):
            found.append(heads.repeats_needed(query, random(BATCH, KEYS, 2, 5), None))

        jax.jit(note).trace(query) if traced else note(query)
        return found[0]

    query = random(BATCH, QUERIES, 16, 5)
    auto, explicit = (make_mesh(kind, x=2, y=4) for kind in (AxisType.Auto, AxisType.Explicit))
    assert repeats(query) == 1
    assert repeats(put(query, explicit, P("x", "y"))) == 1
    assert repeats(put(query, explicit, BY_HEADS)) == 2
    assert repeats(put(query, auto, P("x", "y")), traced=False) == 1
    assert repeats(put(query, auto, P("x", "y"))) == 4
