import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.analysis.checking import cases
from shardwise.analysis.checking.comparison import Expected
from tests.helpers import make_mesh, put, random


@pytest.fixture
def auto():
    return make_mesh(AxisType.Auto, x=2, y=4)


@pytest.fixture
def line(axis_type):
    """One axis has few shardings, which keeps a passing check quick."""
    return make_mesh(axis_type, x=4)


def verdict(fn, *args, **options):
    with pytest.raises(AssertionError) as caught:
        sw.check(fn, *args, **options)
    return str(caught.value)


def specs_in(message):
    return dict(re.findall(r"^  (\S+) .*  (P\(.*\))$", message, re.M))


def hand_written_matmul(sums=True, masks=True):
    @custom_partitioning
    def matmul(x, w):
        return x @ w

    def partition(mesh, operands, result):
        rows, k = operands[0].sharding.spec
        size = operands[0].shape[1]

        def per_device(x, w):
            if k and masks:
                real = lax.axis_index(k) * len(w) + jnp.arange(len(w)) < size
                x, w = jnp.where(real, x, 0), jnp.where(real[:, None], w, 0)
            return lax.psum(x @ w, k) if k and sums else x @ w

        x, w, out = (NamedSharding(mesh, s) for s in (P(rows, k), P(k, None), P(rows, None)))
        return mesh, per_device, out, (x, w)

    matmul.def_partition(partition, sharding_rule="m k, k n -> m n")
    return matmul


def test_a_missing_psum():
    message = verdict(hand_written_matmul(sums=False), random(8, 16), random(16, 24))
    assert message.splitlines()[:3] == [
        "matmul is wrong on a mesh of x=2, y=4 with",
        "  x  float32[8, 16]   P(None, 'x')",
        "  w  float32[16, 24]  P(None, None)",
    ]
    assert "result[0, 0] is " in message


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_summed_padding_on_the_given_mesh(dtype):
    x, w = (10 * random(8, 10)).astype(dtype), (10 * random(10, 12)).astype(dtype)
    mesh = make_mesh(AxisType.Auto, x=4)
    message = verdict(hand_written_matmul(masks=False), x, w, mesh=mesh)
    assert "padded" in message
    assert specs_in(message)["x"] == "P(None, 'x')"
    assert dtype == np.int32 or "is nan" in message


def test_summed_padding_where_all_eight_devices_divide_the_sizes():
    message = verdict(hand_written_matmul(masks=False), random(8, 16), random(16, 24))
    assert "y=3" in message
    assert "padded" in message


def test_the_mended_hand_written_matmul_passes():
    sw.check(hand_written_matmul(), random(8, 20), random(20, 24))


def echoing(kernel, rule):
    op = custom_partitioning(kernel)

    def partition(mesh, operands, results):
        return mesh, kernel, *jax.tree.map(lambda x: x.sharding, (results, operands))

    op.def_partition(partition, sharding_rule=rule)
    return op


def test_operands_that_disagree_with_equal_blocks(auto):
    # Every other disagreement fails to compile. The silent one is what matters.
    message = verdict(
        echoing(lambda a, b: a + b, "i, i -> i"), random(16), random(16, seed=1), mesh=auto
    )
    assert "is wrong" in message
    assert set(specs_in(message).values()) == {"P(('x', 'y'),)", "P(('y', 'x'),)"}


def test_a_failure_to_run_is_reported_with_its_cause():
    mesh = make_mesh(AxisType.Auto, x=4)
    op = echoing(lambda a, b: a + b, "i, i -> i")
    message = verdict(op, random(16), random(16, seed=1), mesh=mesh)
    assert message.startswith("The function fails")
    assert re.fullmatch(r"\w+Error: .*(shapes).*", message.splitlines()[-1])
    assert "Traceback" not in message


@pytest.mark.parametrize("kernel", [jax.nn.softmax, jnp.sort], ids=["softmax", "sort"])
def test_a_split_row(line, kernel):
    x = random(8, 12)
    broken = sw.partitioned("i j -> i j")(lambda x: kernel(x))
    assert specs_in(verdict(broken, x, mesh=line)) == {"x": "P(None, 'x')"}
    mended = sw.partitioned("i j -> i j", need_replication_factors=("j",))(lambda x: kernel(x))
    sw.check(mended, x, mesh=line)


def test_a_hand_written_split_softmax_in_bfloat16(auto):
    op = echoing(lambda x: jax.nn.softmax(x), "i j -> i j")
    message = verdict(op, random(8, 16, dtype=jnp.bfloat16), mesh=auto)
    assert specs_in(message) == {"x": "P(None, 'x')"}


def test_mispaired_grouped_heads(axis_type):
    def scores(q, k):
        return (q * jnp.repeat(k, len(q) // len(k), axis=0)).sum(axis=1)

    q, k, mesh = random(8, 3), random(2, 3), make_mesh(axis_type, x=2)
    broken = sw.partitioned("h d, g d -> h")(scores)
    assert specs_in(verdict(broken, q, k, mesh=mesh)) == {"q": "P('x', None)", "k": "P(None, None)"}
    sw.check(sw.partitioned("(g r) d, g d -> (g r)")(scores), q, k, mesh=mesh)


def test_a_false_rule(line):
    def affine(x, w, b):
        return x @ w + b

    args = random(3, 8), random(8, 5), random(5)
    broken = sw.partitioned("m k, k n, n -> m n", reduction_factors=("k",))(affine)
    split = set(specs_in(verdict(broken, *args, mesh=line)).items())
    assert split & {("x", "P(None, 'x')"), ("w", "P('x', None)")}
    sw.check(lambda x, w, b: sw.matmul(x, w) + b, *args, mesh=line)


def test_pytrees_static_arguments_and_several_results(line):
    op = sw.partitioned("i -> i, i")(lambda x: (2 * x, jnp.cumsum(x)))

    def fn(data, name):
        return dict(zip(("fine", name), op(data["a"]), strict=True))

    message = verdict(fn, {"a": random(8)}, "running", mesh=line)
    assert specs_in(message) == {"data['a']": "P('x',)"}
    assert "result['running'][2] is" in message


def test_a_reference_is_compared_with_the_unsplit_run_too(line):
    x = random(8)
    sw.check(jnp.exp, x, mesh=line, reference=np.exp)
    message = verdict(lambda x: 1.001 * jnp.exp(x), x, mesh=line, reference=np.exp)
    assert specs_in(message) == {"x": "P(None,)"}
    assert "should have (4,)" in verdict(jnp.exp, x, mesh=line, reference=lambda x: x[:4])


def test_the_mesh_comes_from_the_context_or_an_argument(line):
    flip = sw.partitioned("i -> i")(lambda x: x[::-1])
    assert "mesh of x=4" in verdict(flip, put(random(8), line, P()))
    with jax.set_mesh(line):
        assert "mesh of x=4" in verdict(flip, random(8))


def test_shardings_that_explicit_axes_refuse_are_skipped():
    mesh = make_mesh(AxisType.Explicit, x=4)
    sw.check(jnp.matmul, random(4, 8), random(8, 12), mesh=mesh)
    with pytest.raises(ValueError, match="tested nothing"):
        sw.check(jnp.sort, random(8), mesh=mesh)


def test_a_function_tied_to_its_mesh_needs_a_reference(auto):
    total = jax.shard_map(
        lambda x: x.sum(), mesh=auto, in_specs=P("y"), out_specs=P(), check_vma=False
    )
    with pytest.raises(ValueError) as caught:
        sw.check(total, random(8), mesh=auto)
    assert "pass reference=" in caught.value.__notes__[-1]
    assert "is wrong" in verdict(total, random(8), mesh=auto, reference=np.sum)


def test_it_never_passes_for_want_of_anything_to_test(auto):
    with pytest.raises(ValueError, match="several devices"):
        sw.check(jnp.sin, random(8), mesh=make_mesh(AxisType.Auto, x=1))
    with pytest.raises(ValueError, match="tested nothing"):
        sw.check(jnp.sin, random(), mesh=auto)
    with pytest.raises(ValueError, match="nothing to compare"):
        sw.check(lambda x: x * jnp.nan, random(8), mesh=auto)
    with pytest.raises(TypeError, match="hold values"):
        sw.check(jnp.sin, jax.ShapeDtypeStruct((8,), np.float32))
    with pytest.raises(TypeError, match=r"needs a jax\.sharding\.Mesh"):
        sw.check(jnp.sin, random(8), mesh=auto.abstract_mesh)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.complex64])
def test_rounding_is_not_a_fault(dtype):
    def fn(x):
        return x.T @ x, (x - x.mean()).sum()  # the second is zero but for rounding

    sw.check(fn, random(256, 3, dtype=dtype), mesh=make_mesh(AxisType.Auto, x=4))


@pytest.mark.parametrize(
    ("compute", "spoil"),
    [
        (lambda x: 1e-20 * x, lambda y: 1.01 * y),
        (lambda x: np.where(x > 1, -1e30, x), lambda y: y + 0.01),
        (lambda x: np.floor(np.round(x)), lambda y: y + 1),
        (lambda x: np.full(3, 2**60), lambda y: y + 1),
        (lambda x: np.where(x > 1, np.inf, x), np.nan_to_num),
        (lambda x: x, lambda y: y * np.nan),
    ],
    ids=["tiny", "masked", "jumping", "integer", "infinite", "nan"],
)
def test_the_tolerance_hides_no_fault(compute, spoil):
    x = random(64)
    expected = Expected(lambda operands: compute(*operands), [x])
    assert expected.difference([compute(x)]) is None
    assert expected.difference([spoil(compute(x))])


def test_the_budget_covers_attention():
    shapes = ((8, 16, 24, 32), (8, 40, 4, 32), (8, 40, 4, 32), (8, 16, 24, 32))
    chosen = cases.choose([cases.Space(shapes, 3, (("x", 2), ("y", 4)), allows_uneven=True)])
    assert len(set(chosen)) == len(chosen) == cases.BUDGET == 64
    splits = [set(case.splits) for case in chosen]
    for dim in range(4):
        assert all({(operand, dim)} in splits for operand in range(3))
    for dim in (0, 2, 3):
        assert {(0, dim), (1, dim), (2, dim)} in splits
    assert {(1, 1), (2, 1)} in splits


def test_a_coarse_operand_that_is_only_widened_excuses_nothing(auto):
    @sw.partitioned("i j, j -> i j")  # false, by about one part in a hundred
    def normalise(x, gain):
        return x / x.mean(axis=1, keepdims=True) * gain

    x, gain = 1 + random(8, 16) / 100, random(16, dtype=jnp.bfloat16)
    assert "normalise is wrong" in verdict(normalise, x, gain, mesh=auto)


def test_a_sum_in_bfloat16_may_round_though_the_result_is_float32(line):
    operands = random(6, 16, dtype=jnp.bfloat16), random(16, 3, dtype=jnp.bfloat16)
    sw.check(lambda x, w: sw.matmul(x, w).astype(jnp.float32), *operands, mesh=line)
