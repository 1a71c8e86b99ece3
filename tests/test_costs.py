"""Each job of benchmarks/jobs.py costs no more than its hand-written `shard_map`."""

import jax
import numpy as np
import pytest

from benchmarks.jobs import AIM, BACKWARD, JOBS, Cost
from tests.helpers import assert_close

# The quantities in which a pass misses the aim. book/benchmarks.md gives the reason for each.
MISSES = {
    ("MLP, 4 layers (Auto)", BACKWARD): {"flops"},
    ("experts, 3 layers (Auto)", BACKWARD): {"bytes", "flops"},
    ("4 microbatches", BACKWARD): {"memory"},
}
PASSES = [(job, direction) for job in JOBS for direction in job.passes]


@pytest.mark.parametrize(
    ("job", "direction"), PASSES, ids=[f"{job.title}-{direction}" for job, direction in PASSES]
)
def test_a_job_costs_no_more_than_its_shard_map(job, direction):
    ours, peer = job.costs(direction)
    over = {name for name, a, b in zip(Cost._fields, ours, peer, strict=True) if a > AIM * b}
    assert over <= MISSES.get((job.title, direction), set()), f"ours: {ours}, peer: {peer}"


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.title)
def test_a_job_and_its_shard_map_give_the_same_values_and_gradients(job):
    ours, peer = job.values()
    assert all(np.any(leaf) for leaf in jax.tree.leaves(peer))
    assert_close(ours, peer)
