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
from shardwise.analysis.check import cases
from shardwise.analysis.check.comparison import Expected
from shardwise.partitioning.tracing import per_device
from tests.helpers import make_mesh, put, random

pytestmark = pytest.mark.matrix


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
    mesh = make_mesh(AxisType.Auto, x=4)  # which pads k
    sw.check(hand_written_matmul(), random(8, 10), random(10, 12), mesh=mesh)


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
    expected = Expected(lambda operands: {"result": compute(*operands)}, [x])
    assert expected.difference([compute(x)]) is None
    assert expected.difference([spoil(compute(x))])


def test_the_budget_covers_attention(auto):
    shapes = ((8, 16, 24, 32), (8, 40, 4, 32), (8, 40, 4, 32), (8, 16, 24, 32))
    chosen = cases.choose(cases.Setup(shapes, 3, auto))
    assert len(set(chosen)) == len(chosen) == cases.BUDGET == 64
    splits = [set(dict(case.splits)) for case in chosen]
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


def refuses_split_rows_only(kernel, *args, mesh, **options):
    """The kernel needs whole rows. Checks it under a false rule, and under the true one."""
    rule = f"{', '.join(['i j'] * len(args))} -> i j"
    message = verdict(sw.partitioned(rule)(kernel), *args, mesh=mesh, **options)
    assert "is wrong" in message
    assert "P(None, 'x')" in message
    sw.check(
        sw.partitioned(rule, need_replication_factors=("j",))(kernel), *args, mesh=mesh, **options
    )
    return message


@pytest.fixture
def pair():
    """The mesh with the fewest shardings, for tests of the tolerance."""
    return make_mesh(AxisType.Explicit, x=2)


def centre(x):
    return x - x.mean(1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, "min"])
@pytest.mark.parametrize("adds", [False, True], ids=["where", "additive"])
def test_a_fill_value_in_the_result_hides_no_fault(pair, adds, fill, dtype):
    def kernel(x):
        value = jnp.finfo(x.dtype).min if fill == "min" else fill
        if adds:
            return centre(x) + jnp.where(x > 1.5, 0, value)
        return jnp.where(x > 1.5, centre(x), value)

    refuses_split_rows_only(kernel, random(16, 24, dtype=dtype), mesh=pair)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, "min"])
def test_a_fill_value_in_an_operand_hides_no_fault(pair, fill, dtype):
    bias = np.zeros((16, 24), dtype)
    bias[::2] = bias[:, ::3] = jnp.finfo(dtype).min if fill == "min" else fill
    refuses_split_rows_only(
        lambda x, bias: jax.nn.softmax(x + bias), random(16, 24, dtype=dtype), bias, mesh=pair
    )


@pytest.mark.full
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_rounding_in_wholly_masked_rows_is_not_a_fault(fill):
    bias = np.where(np.arange(96)[:, None] % 2, fill, np.zeros(128)).astype(np.float32)
    operands = random(96, 16), random(16, 128, seed=1)
    mesh = make_mesh(AxisType.Auto, x=2)
    sw.check(lambda q, k, bias: jax.nn.softmax(q @ k + bias), *operands, bias, mesh=mesh)


NARROW = [jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.bfloat16, np.float16]


def slightly_centred(x):
    return x - x.mean(1, keepdims=True) / 256


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize("takes_float32", [False, True])
def test_a_narrow_operand_that_is_widened_hides_no_fault(
    pair, dtype, with_reference, takes_float32
):
    def kernel(x):
        assert takes_float32 or x.dtype == dtype
        return slightly_centred(x.astype(np.float32))

    reference = (lambda x: kernel(np.asarray(x))) if with_reference else None
    refuses_split_rows_only(kernel, random(8, 12, dtype=dtype), mesh=pair, reference=reference)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_arithmetic_hides_no_fault(pair, dtype):
    message = refuses_split_rows_only(slightly_centred, random(8, 12, dtype=dtype), mesh=pair)
    assert "widened to float32" in message


@pytest.mark.parametrize(
    ("dtype", "error"), [(jnp.float8_e5m2, 0.25), (jnp.float8_e4m3fn, 0.1), (jnp.bfloat16, 0.01)]
)
@pytest.mark.parametrize("narrow_operand", [False, True])
@pytest.mark.parametrize("with_reference", [False, True])
def test_a_final_cast_hides_no_fault(pair, dtype, error, narrow_operand, with_reference):
    def kernel(x):
        x = x.astype(np.float32)
        return (x - error * x.mean(1, keepdims=True)).astype(dtype)

    x = random(32, 12, dtype=dtype if narrow_operand else np.float32)
    refuses_split_rows_only(kernel, x, mesh=pair, reference=kernel if with_reference else None)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("narrow_operands", [False, True])
def test_partial_sums_may_be_rounded_to_the_dtype_of_the_result(dtype, narrow_operands):
    @sw.partitioned("m k, k n -> m n", reduction_factors=("k",))
    def matmul(x, w):
        return (x.astype(np.float32) @ w.astype(np.float32)).astype(dtype)

    operand_dtype = dtype if narrow_operands else np.float32
    x, w = random(7, 16, dtype=operand_dtype), random(16, 5, dtype=operand_dtype, seed=1)
    sw.check(matmul, x, w, mesh=make_mesh(AxisType.Explicit, x=4))


KEYS = pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"]
)


def add_noise(x, key):
    return x + jax.random.normal(key, x.shape)


@KEYS
def test_a_random_key_is_no_fault(axis_type, make_key):
    def step(x, state):
        key, subkey = jax.random.split(state["key"])
        return add_noise(x, subkey), {"key": key}

    with jax.set_mesh(make_mesh(axis_type, x=2)):
        sw.check(step, random(6), {"key": make_key(0)})


@pytest.mark.full
@KEYS
@pytest.mark.parametrize("rows", [4, 5])
def test_a_batch_of_random_keys_is_no_fault(axis_type, make_key, rows):
    def step(x, keys):
        return jax.vmap(add_noise)(x, keys), keys

    with jax.set_mesh(make_mesh(axis_type, x=2)):
        sw.check(step, random(rows, 6), jax.random.split(make_key(0), rows))


def test_a_batch_of_keys_is_split_like_any_operand(line):
    keys = jax.random.split(jax.random.key(0), 8)
    sw.check(sw.partitioned("i -> i")(jax.vmap(jax.random.normal)), keys, mesh=line)
    first_only = sw.partitioned("i -> i")(lambda keys: jax.random.normal(keys[0], keys.shape))
    assert "keys  key<fry>[8]  P('x',)" in verdict(first_only, keys, mesh=line)


def ring(rule, passes_sums):
    """The sum over j of tanh(a_i . b_j), where `b` has j last and `a` has i before d."""

    @sw.partitioned(rule, permutation_factors=("j",))
    def interactions(a, b, mesh_axes):
        axes = mesh_axes["j"]
        n = lax.axis_size(axes) if axes else 1
        pairs = [(i, (i + 1) % n) for i in range(n)]
        total = part = jnp.tanh(a @ b).sum(-1)
        for _ in range(n - 1):
            if passes_sums:
                part = lax.ppermute(part, axes, pairs)
            else:
                b = lax.ppermute(b, axes, pairs)
                part = jnp.tanh(a @ b).sum(-1)
            total += part
        return total

    return interactions


@pytest.mark.parametrize(("batch", "sizes"), [("", ()), ("b h ", (2, 6))])
def test_a_fault_that_shows_only_where_one_axis_splits_two_factors(line, batch, sizes, monkeypatch):
    monkeypatch.setattr(per_device, "may_share_axes", lambda *_: True)  # as a callback might
    rule = f"{batch}i d, {batch}d j -> {batch}i"
    operands = random(*sizes, 8, 3), random(*sizes, 3, 12, seed=1)
    specs = specs_in(verdict(ring(rule, passes_sums=True), *operands, mesh=line))
    assert specs["b"].endswith("'x')")
    sw.check(ring(rule, passes_sums=False), *operands, mesh=line)


@pytest.mark.parametrize(
    ("shapes", "dims"),
    [
        ([(8, 16, 24, 40, 32), (8, 16, 24, 32, 48)], {(0, 3), (1, 4)}),
        ([(8, 16, 24, 40, 32), (8, 16, 24, 32, 40)], {(0, 3), (1, 4)}),
        ([(8, 16, 24, 32, 32), (8, 16, 24, 32, 48)], {(0, 3), (1, 4)}),
        ([(8, 16, 24, 6, 32), (8, 16, 24, 32, 10)], {(0, 3), (1, 4)}),
        ([(8, 24, 16, 32), (8, 40, 4, 32), (8, 40, 4, 56)], {(0, 2), (1, 1), (2, 1)}),
    ],
)
def test_the_budget_covers_two_factors_on_one_axis(auto, shapes, dims):
    chosen = cases.choose(cases.Setup((*shapes, shapes[0]), len(shapes), auto))
    even = [dict(case.splits) for case in chosen if not case.padding]
    assert any(set(splits) == dims and len(set(splits.values())) == 1 for splits in even)


@pytest.mark.parametrize("operand_dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("shape", "trials"), [((2, 1), 100), ((256, 256), 1)])
def test_small_values_are_allowed_the_rounding_of_their_terms(operand_dtype, shape, trials):
    def matmul(x, w, blocks):
        pairs = zip(np.split(x, blocks, 1), np.split(w, blocks), strict=True)
        return sum(np.matmul(a, b, dtype=np.float32).astype(jnp.bfloat16) for a, b in pairs)

    for seed in range(trials):
        x = random(shape[0], 32, dtype=operand_dtype, seed=2 * seed)
        w = random(32, shape[1], dtype=operand_dtype, seed=2 * seed + 1)
        expected = Expected(lambda operands: {"result": matmul(*operands, 1)}, [x, w])
        assert expected.difference([matmul(x, w, 8)]) is None


def test_a_function_that_takes_only_split_operands_passes_against_a_reference():
    mesh, x = make_mesh(AxisType.Explicit, x=2), random(8)
    mapped = jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    sw.check(mapped, x, mesh=mesh, reference=np.sin)
    with pytest.raises(AssertionError, match="is wrong"):
        sw.check(mapped, x, mesh=mesh, reference=np.cos)
