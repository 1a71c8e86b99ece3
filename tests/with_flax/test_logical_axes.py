import pytest
from flax.core import spmd
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.shardings.test_logical_axes import RENAMED, RULES, SWAP


@pytest.mark.parametrize("spec", [spec for spec, _ in RENAMED])
def test_specs_agree_with_flax(spec):
    assert sw.apply_rules(spec, RULES) == spmd.apply_rules(spec, tuple(RULES.items()))


def test_shardings_and_formats_agree_with_flax(mesh):
    sharding = NamedSharding(mesh, P("x", None, "y"))
    for value in sharding, Format(Layout((2, 0, 1)), sharding):
        assert sw.apply_rules(value, SWAP) == spmd.apply_rules(value, SWAP)
