"""Each job of benchmarks/jobs.py costs no more than its hand-written `shard_map`."""

import jax
import numpy as np
import pytest

from benchmarks.jobs import AIM, BACKWARD, JOBS, Cost
from tests.helpers import assert_close

# Where a pass misses the aim, a ceiling that keeps it from growing. book/benchmarks.md lists these.
MISSES = {
    ("MLP, 4 layers (Auto)", BACKWARD): {"flops": 1.2},
    ("experts, 3 layers (Auto)", BACKWARD): {"bytes": 1.3, "flops": 1.4},
    ("multi-query attention (Auto)", BACKWARD): {"bytes": 1.3},
    ("matmul after a reshape (Auto)", BACKWARD): {"memory": 1.7},
    ("4 microbatches", BACKWARD): {"memory": 1.2},
}
PASSES = [(job, direction) for job in JOBS for direction in job.passes]


@pytest.mark.parametrize(
    ("job", "direction"), PASSES, ids=[f"{job.title}-{direction}" for job, direction in PASSES]
)
def test_a_job_costs_no_more_than_its_shard_map(job, direction):
    ours, peer = job.costs(direction)
    ceilings = MISSES.get((job.title, direction), {})
    for quantity, spent, needed in zip(Cost._fields, ours, peer, strict=True):
        assert spent <= ceilings.get(quantity, AIM) * needed, quantity


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.title)
def test_a_job_and_its_shard_map_give_the_same_values_and_gradients(job):
    ours, peer = job.values()
    assert all(np.any(leaf) for leaf in jax.tree.leaves(peer))
    assert_close(ours, peer)
