"""These tests compile for a TPU and run nothing. They need libtpu: `make test-tpu-compile`."""

import os

import pytest
from jax.experimental import topologies

_NEEDED = ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES")


@pytest.fixture(scope="session", autouse=True)
def _variables_are_set():
    if missing := [name for name in _NEEDED if name not in os.environ]:
        pytest.exit(f"Without {missing}, libtpu looks for a server. Use make test-tpu-compile.", 1)


@pytest.fixture
def tpus():
    return topologies.get_topology_desc("v5e:2x4", "tpu").devices
