import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import shardwise as sw
from shardwise.partitioning.planning import resharding
from shardwise.partitioning.tracing.collectives import reshard
from shardwise.shardings.specs import block_count, to_partition_spec
from tests.helpers import make_mesh, put, traffic

SHAPE = (24, 48)


def all_specs(axes):
    for count in range(len(axes) + 1):
        for order in itertools.permutations(axes, count):
            for cut in range(count + 1):
                yield (order[:cut], order[cut:])


@pytest.mark.parametrize("sizes", [{"x": 2, "y": 4}, {"x": 3, "y": 2}], ids=["2x4", "3x2"])
def test_every_reshard_gives_the_right_blocks_at_the_stated_cost(sizes):
    mesh, values = make_mesh(AxisType.Auto, **sizes), np.arange(np.prod(SHAPE)).reshape(SHAPE)
    sources = list(all_specs(sizes))
    journeys = [
        (index, target, summed, resharding.steps(SHAPE, source, target, sizes, summed))
        for index, source in enumerate(sources)
        for summed in dict.fromkeys([(), tuple(a for a in sizes if a not in sum(source, ()))])
        for target in sources
    ]

    def reshard_all(*blocks):
        # Scaled apart, so that XLA cannot merge the collectives of two journeys.
        return [
            reshard(blocks[index] * scale, steps, sizes)
            for scale, (index, _, _, steps) in enumerate(journeys, 1)
        ]

    mapped = jax.jit(
        jax.shard_map(
            reshard_all,
            mesh=mesh,
            in_specs=tuple(map(to_partition_spec, sources)),
            out_specs=[to_partition_spec(target) for _, target, _, _ in journeys],
            check_vma=False,
        )
    )
    arrays = [put(values.astype(np.int32), mesh, to_partition_spec(spec)) for spec in sources]

    for scale, (result, journey) in enumerate(zip(mapped(*arrays), journeys, strict=True), 1):
        for shard in result.addressable_shards:
            expected = values[shard.index] * scale * block_count(journey[2], sizes)
            np.testing.assert_array_equal(shard.data, expected)
    stated = sum(4 * step.elements_sent for *_, steps in journeys for step in steps)
    assert sw.explain(mapped, *arrays).bytes == pytest.approx(stated, abs=len(journeys))


@pytest.mark.parametrize("sizes", [{"x": 2, "y": 4, "z": 3}, {"x": 6, "y": 2, "z": 4}])
def test_steps_end_at_the_target_and_send_a_few_blocks_at_most(sizes):
    specs = list(all_specs(sizes))
    for source, target in itertools.product(specs, specs):
        steps = resharding.steps((96, 48), source, target, sizes)
        if source == target:
            assert not steps
            continue
        ended = tuple(tuple(dict.fromkeys(d.axis for d in dim)) for dim in steps[-1].after)
        assert ended == target
        larger_block = 96 * 48 / min(block_count(sum(s, ()), sizes) for s in (source, target))
        assert sum(step.elements_sent for step in steps) <= 6 * larger_block


def test_unequal_axes_trade_places_without_a_gather():
    steps = resharding.steps(SHAPE, (("x",), ("y",)), (("y",), ("x",)), {"x": 2, "y": 4})
    assert [step.kind for step in steps] == ["all-to-all", "permute"]


def test_the_lower_bound_that_the_planner_prunes_by_is_one():
    sizes, shape = {"x": 2, "y": 4, "z": 3}, (96, 48)
    tight = 0
    for source, target in itertools.product(all_specs(sizes), repeat=2):
        for summed in {(), tuple(a for a in sizes if a not in sum(source, ()))}:
            journey = shape, source, target, sizes, summed
            sent = sum(step.elements_sent for step in resharding.steps(*journey))
            assert resharding.fewest_sent(*journey) <= sent
            tight += 0 < resharding.fewest_sent(*journey) == sent
    assert tight > 100


def test_no_reshard_sends_more_than_xlas():
    sizes = {"x": 2, "y": 4}
    mesh = make_mesh(AxisType.Auto, **sizes)
    for source, target in itertools.product(all_specs(sizes), repeat=2):
        if source[0]:  # these take long to compile, and mostly mirror the others
            continue
        array = put(np.zeros(SHAPE, np.float32), mesh, to_partition_spec(source))
        moved = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, to_partition_spec(target)))
        steps = resharding.steps(SHAPE, source, target, sizes)
        assert 4 * sum(step.elements_sent for step in steps) <= traffic(moved, array).bytes


def test_a_slice_comes_before_the_permute():
    steps = resharding.steps(SHAPE, ((), ("x",)), (("x",), ("y",)), {"x": 2, "y": 4})
    assert [step.kind for step in steps] == ["slice", "slice", "permute"]
    assert steps[-1].elements_sent == np.prod(SHAPE) / 8
