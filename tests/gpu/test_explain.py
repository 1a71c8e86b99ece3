"""`explain` on the collectives that only XLA's GPU pipeline emits."""

import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise._reasons import because
from tests.helpers import pulled_back
from tests.tpu.cases import XY, array, block, on_mesh

RING = [(i, (i + 1) % 4) for i in range(4)]
CHAIN = RING[:-1]
WIDE, NARROW = array("f4", (64, 32), XY), array("f4", (64, 6), XY)  # 1,024 and 192 bytes a block
BUFFER, OFFSETS = array("f4", (128, 32), XY), array("i4", (32,), XY)
SQUARE = array("f4", (64, 64), XY)
PERMUTES_AS_SENDS = {
    "xla_gpu_collective_permute_decomposer_threshold": 0,
    "xla_gpu_experimental_pipeline_parallelism_opt_level": "PIPELINE_PARALLELISM_OPT_LEVEL_ENABLE",
}


@pytest.fixture
def mesh(gpus):
    return jax.make_mesh((2, 4), XY, (AxisType.Auto,) * 2, devices=gpus)


@pytest.fixture
def explain(gpus):
    def explain(fn, *operands, **options):
        jitted = jax.jit(fn, compiler_options=options)
        return sw.explain(jitted, *on_mesh(operands, gpus, AxisType.Auto)).collectives

    return explain


def in_shard_map(fn, mesh):
    return jax.shard_map(fn, mesh=mesh, in_specs=P(XY), out_specs=P(XY), check_vma=False)


def in_callback(fn, mesh):
    """As `in_shard_map`, for a function whose results are shaped like its operands."""
    rows = NamedSharding(mesh, P(XY))

    def run(*arrays):
        each = (rows,) * len(arrays)
        op = custom_partitioning(lambda *arrays: arrays)
        rule = ", ".join(f"i{n} j{n}" for n in range(len(arrays)))
        op.def_partition(lambda *_: (mesh, fn, each, each), sharding_rule=f"{rule} -> {rule}")
        return op(*arrays)

    return run


def facts(collective):
    return collective.kind, collective.axes, collective.bytes, collective.count


def code(collective):
    return collective.source.split(": ", 1)[1]


def two_permutes(a, b):
    with because("to pass it on"):
        a = lax.ppermute(a, "y", RING)
    b = lax.ppermute(b, "y", RING)
    return a, b


def then_sine(fn):
    return lambda *arrays: jax.tree.map(jnp.sin, fn(*arrays))


def test_each_part_of_a_merged_permute_has_its_bytes_reason_and_line(explain, mesh):
    [merged] = explain(then_sine(in_shard_map(two_permutes, mesh)), WIDE, NARROW)
    assert facts(merged) == ("collective-permute", ("y",), 1216, 1)
    assert code(merged) == 'a = lax.ppermute(a, "y", RING)'
    first, second, count = merged.reason.split("; ")
    assert (first, count) == ("1,024 bytes: to pass it on", "2 permutes combined into one")
    assert second.startswith("192 bytes: written in the code (ppermute), at test_explain.py:")
    assert second.endswith('b = lax.ppermute(b, "y", RING)')


def test_a_merged_permute_that_is_the_result_keeps_its_reasons_and_one_line(explain, mesh):
    [merged] = explain(in_shard_map(two_permutes, mesh), WIDE, NARROW)
    assert merged.reason.split("; ")[:2] == [
        "1,024 bytes: to pass it on",
        "192 bytes: written in the code (ppermute), at an unknown line",
    ]


@pytest.mark.parametrize("around", [then_sine, lambda fn: fn], ids=["used", "returned"])
def test_a_merged_permute_in_a_per_device_function(explain, mesh, around):
    [merged] = explain(around(in_callback(two_permutes, mesh)), WIDE, NARROW)
    assert merged.reason.split("; ")[:2] == [
        "1,024 bytes: to pass it on",
        "192 bytes: written in the per-device function",
    ]


@pytest.mark.parametrize("around", [then_sine, lambda fn: fn], ids=["used", "returned"])
def test_a_written_permute_merged_with_an_inserted_one(explain, mesh, around):
    shift = functools.partial(lax.ppermute, axis_name=XY, perm=[(i, (i + 1) % 8) for i in range(8)])
    both = around(lambda a, b: (jnp.roll(a, 8, 0), in_shard_map(shift, mesh)(b)))
    [merged] = explain(both, WIDE, NARROW)
    assert facts(merged) == ("collective-permute", XY, 1216, 1)
    assert "1,024 bytes: inserted by XLA" in merged.reason
    assert "192 bytes: written in the code (ppermute)" in merged.reason


def test_the_ring_tells_its_keys_from_their_gradients(gpus, axis_type):
    tokens = array("f4", (2, 32, 3, 8), "x", "y")
    operands = on_mesh([tokens] * 3, gpus, axis_type)
    report = sw.explain(pulled_back(sw.dot_product_attention), *operands)
    keys = "keys and values go round the ring"
    gradients = "the gradients of keys and values follow them round the ring"
    share = f"{2 * block(tokens):,} bytes"
    assert collections.Counter((c.reason, c.count) for c in report.collectives) == {
        (f"{keys}; 2 permutes combined into one", 3): 1,
        (f"{share}: {keys}; {share}: {gradients}; 4 permutes combined into one", 3): 1,
        (f"{gradients}; 2 permutes combined into one", 1): 1,
    }


@pytest.mark.filterwarnings("ignore:jax.lax.p(send|recv) is deprecated")
def test_a_send_and_its_recv_are_one_collective(explain, mesh):
    def pass_on(a):
        token = lax.psend(a, "y", CHAIN)
        return lax.precv(token, jax.ShapeDtypeStruct(a.shape, a.dtype), "y", CHAIN)

    [send] = explain(in_shard_map(pass_on, mesh), WIDE)
    assert facts(send) == ("send", ("y",), 1024, 1)
    assert send.reason == "written in the code (psend)"
    assert code(send) == 'token = lax.psend(a, "y", CHAIN)'


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (in_shard_map, "written in the code (ppermute)"),
        (in_callback, "written in the per-device function"),
    ],
)
def test_a_permute_that_xla_turns_into_a_send(explain, mesh, wrap, reason):
    def pipeline(a):
        return (lax.fori_loop(0, 5, lambda _, a: jnp.sin(lax.ppermute(a, "y", CHAIN)), a),)

    [send] = explain(wrap(pipeline, mesh), WIDE, **PERMUTES_AS_SENDS)
    assert (*facts(send), send.reason) == ("send", ("y",), 1024, 5, reason)


def test_a_broadcast(explain, mesh):
    def from_the_second(a):
        return lax.pbroadcast(a, "y", 1)

    [broadcast] = explain(in_shard_map(from_the_second, mesh), WIDE)
    assert facts(broadcast) == ("collective-broadcast", ("y",), 1024, 1)
    assert broadcast.reason == "written in the code (pbroadcast)"
    assert code(broadcast) == 'return lax.pbroadcast(a, "y", 1)'


@pytest.mark.parametrize("dtype", ["i4", "i8"])  # XLA widens the first, and drops the name
def test_ragged_all_to_alls(explain, mesh, dtype):
    def there_and_back(a, buffer, i):
        there = lax.ragged_all_to_all(a, buffer, i, i, i, i, axis_name="y")
        return lax.ragged_all_to_all(there, a, i, i, i, i, axis_name="y")

    with jax.enable_x64():
        found = explain(in_shard_map(there_and_back, mesh), WIDE, BUFFER, array(dtype, (32,), XY))
    assert list(map(facts, found)) == [("ragged-all-to-all", ("y",), n, 1) for n in (768, 1536)]
    assert [code(c).split()[0] for c in found] == ["there", "return"]
    for collective in found:
        assert collective.reason.startswith("written in the code (ragged_all_to_all); its sizes")


def test_ragged_all_to_alls_that_cannot_be_told_apart_name_both_lines(explain, mesh):
    def twice(a, i):
        once = lax.ragged_all_to_all(a, a, i, i, i, i, axis_name="y")
        return lax.ragged_all_to_all(once, a, i, i, i, i, axis_name="y")

    found = explain(in_shard_map(twice, mesh), WIDE, OFFSETS)
    assert [c.source for c in found] == [None, None]
    assert all("once = lax" in c.reason and "return lax" in c.reason for c in found)


def test_a_ragged_all_to_all_in_a_per_device_function(explain, mesh):
    def exchange(a):
        i = a[:4, 0].astype(jnp.int32)
        return (lax.ragged_all_to_all(a, a, i, i, i, i, axis_name="y"),)

    [ragged] = explain(in_callback(exchange, mesh), WIDE)
    assert facts(ragged) == ("ragged-all-to-all", ("y",), 768, 1)
    assert ragged.reason.startswith("written in the per-device function; ")


def test_collectives_that_overlap_count_once_each(gpus, mesh):
    def five(a):
        return (
            lax.all_gather(a, "x"),
            lax.psum(a + 1, "y"),
            lax.psum_scatter(a + 2, "y", tiled=True),
            lax.all_to_all(a + 3, "y", 1, 0, tiled=True),
            lax.ppermute(a + 4, "y", RING),
        )

    jitted = jax.jit(then_sine(in_shard_map(five, mesh)))
    operands = on_mesh([WIDE], gpus, AxisType.Auto)
    assert "-done(" in jitted.lower(*operands).compile().as_text()
    assert sorted((*facts(c), c.reason) for c in sw.explain(jitted, *operands).collectives) == [
        ("all-gather", ("x",), 1024, 1, "written in the code (all_gather)"),
        ("all-reduce", ("y",), 1536, 1, "written in the code (psum)"),
        ("all-to-all", ("y",), 768, 1, "written in the code (all_to_all)"),
        ("collective-permute", ("y",), 1024, 1, "written in the code (ppermute)"),
        ("reduce-scatter", ("y",), 768, 1, "written in the code (psum_scatter)"),
    ]


def test_a_gather_ahead_of_a_library_call_names_it(explain):
    [gather] = explain(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), SQUARE)
    assert facts(gather) == ("all-gather", XY, 7 * block(SQUARE), 1)
    assert "the custom call cusolver_potrf_ffi runs at global shape" in gather.reason
