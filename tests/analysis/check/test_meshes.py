"""`check` chooses meshes that the sizes allow, so that more devices never make it weaker."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from scripts.versions import ROOT
from tests.helpers import make_mesh, random


def rolled(turn):
    """Moves each element one place on. That is right if the ring turns by 1."""

    @sw.partitioned("i -> i", permutation_factors=("i",))
    def roll(x, mesh_axes):
        count = lax.axis_size(mesh_axes["i"])
        pairs = [(i, (i + turn) % count) for i in range(count)]
        last = lax.ppermute(x[-1:], mesh_axes["i"], pairs) if count > 1 else x[-1:]
        return jnp.concatenate([last, x[:-1]])

    return roll


def check_rings(*sizes):
    for size in sizes:
        with pytest.raises(AssertionError, match="roll is wrong"):
            sw.check(rolled(-1), random(size))


@pytest.mark.parametrize("size", [6, 10, 7])
def test_a_size_that_the_main_mesh_splits_two_ways_or_not_at_all(size):
    check_rings(size)


def test_beside_the_mesh_that_is_set(mesh):
    with jax.set_mesh(mesh):
        check_rings(6)
        sw.check(rolled(1), random(6))


@pytest.mark.parametrize("count", [4, 7, 64])
def test_on_other_numbers_of_devices(count):
    program = (
        f"import jax; jax.config.update('jax_num_cpu_devices', {count})\n"
        "from tests.analysis.check.test_meshes import check_rings, check_a_tied_function\n"
        "check_rings(8, 6); check_a_tied_function()"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def check_a_tied_function():
    """Its constraint names all the devices, so it cannot run on fewer."""
    everywhere = NamedSharding(make_mesh(AxisType.Auto, z=jax.device_count()), P())
    sw.check(
        lambda x: lax.with_sharding_constraint(x, everywhere), random(8), reference=lambda x: x
    )
