"""Attention split by batch and heads, also with too few key heads to go round."""

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import has_sharding, make_mesh, put, random, traffic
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


def test_one_key_head_that_is_split_by_tokens_stays_where_it_is(mesh):
    keys = random(BATCH, 256, 1, 5)
    arrays = operands(heads=8) | {"key": keys, "value": keys + 1}
    placed = place(arrays, mesh, P(None, None, "y"), P(None, "y"))
    assert "reduce-scatter" in assert_matches_jax(placed)[1]
    # The queries are gathered and the output is scattered. A row also has two sums and two results.
    query, rows = arrays["query"].nbytes, arrays["query"].nbytes // 5
    assert traffic(forward(), placed).bytes <= 2 * query * 3 // 4 + 3 * rows * 3 // 2


@pytest.mark.parametrize(("key_heads", "query_heads"), [(2, 12), (6, 12), (3, 12), (10, 40)])
def test_keys_that_are_split_as_far_as_they_can_be_do_not_move(mesh, key_heads, query_heads):
    arrays = operands(heads=query_heads, key_heads=key_heads)
    keys = P(None, None, "x" if key_heads % 2 == 0 else None)
    placed = place(arrays, mesh, P(None, None, ("x", "y") if query_heads == 40 else "x"), keys)
    assert traffic(forward(), placed).kinds == []
    assert_matches_jax(placed)
