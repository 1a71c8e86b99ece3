"""These tests compile for eight H100s and run nothing: `make test-gpu-compile`."""

from pathlib import Path

import pytest
from jax.experimental import topologies


@pytest.fixture(scope="session")
def gpus():
    h100 = Path(__file__).with_name("h100.textproto").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=h100, topology="1x1x8"
    ).devices
