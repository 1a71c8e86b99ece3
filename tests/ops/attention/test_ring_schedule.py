"""The ring's schedule, against a count of who sees whom."""

import itertools

import jax
import numpy as np
import pytest

from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.ring_schedule import make_schedule


def schedule(n, queries, keys, may_reorder=True, **options):
    made = []
    query, key = np.zeros((1, queries, 1, 1)), np.zeros((1, keys, 1, 1))
    x = Operands(query, key, key, mask=None if may_reorder else np.ones((1, 1, 1, 1), bool))
    jax.make_jaxpr(
        lambda: made.append(make_schedule(x, Options(1.0, **options), ("y",), ("y",))),
        axis_env=[("y", n)],
    )()
    return made[0]


@pytest.mark.parametrize(("n", "queries", "keys"), [(5, 3, 3), (6, 2, 5), (4, 7, 1)])
def test_the_ring_goes_as_far_as_the_window_and_no_further(n, queries, keys):
    t, s = np.indices((n * queries, n * keys))
    for causal, left, right in itertools.product([False, True], range(-1, 8), range(8)):
        seen = (s >= t - left) & (s <= t + right) & ((s <= t) | (not causal))
        needed = (t // queries - s // keys)[seen]
        options = {"causal": causal, "window": (left, right), "may_reorder": False}
        shifts = schedule(n, queries, keys, **options).shifts
        assert {shift % n for shift in needed} <= {shift % n for shift in shifts}
        if needed.size:
            assert len(shifts) == min(n, np.ptp(needed) + 1)


def test_zigzag_order_is_for_causal_work_that_can_be_halved():
    assert schedule(4, 6, 8, causal=True).zigzag
    assert schedule(4, 6, 6, causal=True, window=(20, 0)).zigzag
    assert not schedule(4, 6, 6, causal=True, window=(3, 0)).zigzag
    assert not schedule(4, 6, 6).zigzag
    assert not schedule(4, 6, 5, causal=True).zigzag
    assert not schedule(4, 6, 6, causal=True, may_reorder=False).zigzag
