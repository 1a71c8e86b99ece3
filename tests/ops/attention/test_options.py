"""The options that JAX's attention lacks: values against a dense formula, and what is sent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, make_mesh, put, random
from tests.ops.attention.cases import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    compile_quickly,
    dense,
    forward,
    operands,
    place,
    random_mask,
    run,
)

pytestmark = pytest.mark.matrix

PERMUTE, REDUCE = "collective-permute", "all-reduce"
TOKENS = P("x", "y")
EXPLICIT = make_mesh(AxisType.Explicit, x=2, y=4)

# Unsorted, and the first row's 7 comes back after other segments.
IDS = np.int32([np.repeat([7, -2, 40, 7], [5, 21, 13, 9]), np.repeat([3, 0], [31, 17])])
PAIR = IDS[:, ::3] + (np.arange(QUERIES, dtype=np.int32) == 4), IDS  # query 4 sees no key
ALL = {"logits_soft_cap": 1.5, "return_lse": True}


def packed(queries=KEYS, **others):
    ids = IDS if queries == KEYS else PAIR
    return operands(queries, key_heads=4, segment_ids=ids, **others) | {
        "value": random(BATCH, KEYS, 4, 3, seed=3)
    }


def with_sinks(attention, **options):
    """The loss has the output with a sink for each head, and the gradients are of all floats."""

    def differentiate(arrays):
        def loss(floating):
            out, lse = attention(**arrays | floating, **options)
            out *= jax.nn.sigmoid(lse - np.linspace(-1, 2, HEADS, dtype=np.float32))[..., None]
            return jnp.sin(out).sum(), (out, jnp.maximum(lse, -99))

        names = "query", "key", "value", "bias", "scale"
        return jax.grad(loss, has_aux=True)({n: a for n, a in arrays.items() if n in names})

    return differentiate


def check(arrays, implementation=None, balance=True, **options):
    ours = with_sinks(
        sw.dot_product_attention, implementation=implementation, balance=balance, **ALL, **options
    )
    results, kinds = run(ours, arrays)
    assert_close(results, run(with_sinks(dense, **ALL, **options), jax.device_get(arrays))[0])
    return results, kinds


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        pytest.param(packed(), {"is_causal": True}, id="zigzag"),
        pytest.param(
            packed(
                QUERIES,
                bias=random(BATCH, HEADS, QUERIES, KEYS),
                mask=random_mask(QUERIES, KEYS),
                key_value_seq_lengths=np.int32([44, 29]),
            ),
            {"local_window_size": (9, 30), "scale": 0.7},
            id="a pair of ids, and JAX's options",
        ),
    ],
)
def test_every_option_at_once_on_the_ring(mesh, arrays, options):
    placed = place(arrays, mesh, TOKENS, bias=P("x", None, "y"))
    placed["segment_ids"] = jax.tree.map(lambda a: put(a, mesh, TOKENS), arrays["segment_ids"])
    (gradients, results), kinds = check(placed, **options)
    assert kinds == {PERMUTE}
    assert all(has_sharding(x, mesh, TOKENS) for x in (*results, gradients["value"]))


@pytest.mark.parametrize(
    ("axis_type", "query", "key", "ids", "options", "kinds"),
    [
        (AxisType.Auto, P("x", None, "y"), P("x", None, "y"), P("x"), {}, set()),
        (AxisType.Explicit, P(None, "y"), P(), P(), {}, {REDUCE}),
        (AxisType.Auto, P("x"), TOKENS, (P("x"), TOKENS), {}, {REDUCE}),
        (AxisType.Explicit, TOKENS, TOKENS, P(), {"balance": False}, {PERMUTE}),
        (AxisType.Auto, TOKENS, TOKENS, P("x"), {"implementation": "xla"}, {PERMUTE}),
    ],
    ids=["heads", "queries", "keys", "unbalanced", "portable"],
)
def test_other_splits(axis_type, query, key, ids, options, kinds):
    placed = place(packed(), mesh := make_mesh(axis_type, x=2, y=4), query, key)
    placed["segment_ids"] = jax.tree.map(lambda spec: put(IDS, mesh, spec), ids)
    assert check(placed, is_causal=True, **options)[1] == kinds


def test_ids_that_are_split_by_tokens_do_not_move_operands_that_are_split_by_heads(mesh):
    heads = P("x", None, "y")
    placed = place(packed(), mesh, heads, segment_ids=TOKENS)
    assert sw.explain(forward(), placed).bytes <= 2 * IDS.nbytes // 2 * 3 // 4
    assert has_sharding(forward()(placed), mesh, heads)


def test_an_eager_call_and_its_gradient_with_a_traced_scale(mesh):
    arrays = packed(scale=np.float32(0.6))
    with jax.set_mesh(mesh):
        found = with_sinks(sw.dot_product_attention, **ALL)(place(arrays, mesh, TOKENS))
    assert_close(found, run(with_sinks(dense, **ALL), arrays)[0])


@pytest.mark.full
def test_vmap_over_the_ids_on_the_ring(mesh):
    arrays, stack = packed(), np.stack([IDS, IDS[::-1], IDS % 2])

    def mapped(attention):
        one = with_sinks(attention, is_causal=True, **ALL)
        return jax.vmap(lambda arrays, ids: one(arrays | {"segment_ids": ids}), (None, 0))

    results, kinds = run(mapped(sw.dot_product_attention), place(arrays, mesh, TOKENS), stack)
    assert_close(results, run(mapped(dense), arrays, stack)[0])
    assert kinds == {PERMUTE}


@pytest.mark.full
def test_the_first_and_second_derivatives_of_the_lse_alone(mesh):
    arrays = operands(heads=2, key_heads=1)

    def derivatives(attention):
        def first(arrays):
            lse = lambda a: attention(**a, segment_ids=PAIR, **ALL)[1]  # noqa: E731
            return jax.grad(lambda a: jnp.maximum(lse(a), -9).sum())(arrays)

        return jax.grad(lambda a: ((first(a)["key"] ** 2).sum(), first(a)), has_aux=True)

    placed = place(arrays, mesh, P(None, "x"))
    with jax.set_mesh(mesh):
        found, _ = run(derivatives(sw.dot_product_attention), placed)
    assert_close(found, run(derivatives(dense), arrays)[0])


@pytest.mark.parametrize("spec", [P("x"), TOKENS], ids=["one block", "ring"])
def test_the_gradient_of_an_lse_that_a_huge_bias_has_rounded(spec):
    bias = np.zeros((QUERIES, KEYS), np.float32)
    bias[[3, 8]] = np.float32([[-1e9], [1e9]])

    def total(bias, arrays):
        return sw.dot_product_attention(**arrays, bias=bias, return_lse=True)[1].sum()

    with jax.set_mesh(EXPLICIT):
        found, _ = run(jax.grad(total), bias, place(operands(), EXPLICIT, spec))
    # It is the softmax's weights, of every sequence and head. In those two rows they are equal.
    assert_close(np.asarray(found).sum(1), np.full(QUERIES, BATCH * HEADS))
    assert_close(np.asarray(found)[[3, 8]], np.full((2, KEYS), BATCH * HEADS / KEYS))


def test_two_attentions_merge_into_one_even_where_a_query_sees_no_key():
    arrays = packed(QUERIES)
    of_queries, of_keys = arrays.pop("segment_ids")

    def merged(query, key, value):
        (a, lse_a), (b, lse_b) = (
            sw.dot_product_attention(
                query, key[:, s], value[:, s], segment_ids=(of_queries, of_keys[:, s]), **ALL
            )
            for s in (slice(20), slice(20, None))
        )
        lse = jnp.logaddexp(lse_a, lse_b)
        return jnp.exp(lse_a - lse)[..., None] * a + jnp.exp(lse_b - lse)[..., None] * b, lse

    whole = with_sinks(dense, segment_ids=PAIR, **ALL)
    assert_close(run(with_sinks(merged), arrays)[0], run(whole, arrays)[0])


def test_the_lse_is_float32_and_takes_an_out_sharding():
    arrays = {name: a[0].astype(jnp.bfloat16) for name, a in operands(key_heads=2).items()}
    wanted = P("y"), P(None, "x")
    out, lse = forward(return_lse=True, out_sharding=wanted)(place(arrays, EXPLICIT, P()))
    assert (out.dtype, lse.dtype, lse.shape) == (jnp.bfloat16, np.float32, (QUERIES, HEADS))
    assert has_sharding(out, EXPLICIT, wanted[0]) and has_sharding(lse, EXPLICIT, wanted[1])
    wide = {name: a[None].astype(np.float32) for name, a in arrays.items()}
    assert_close(lse, dense(**wide, return_lse=True)[1][0])


def test_the_forms_that_ids_may_have():
    arrays = operands(KEYS, heads=1, key_heads=1)
    wanted = dense(**arrays, segment_ids=IDS)
    forms = [IDS.astype(dtype) for dtype in (np.int8, np.uint32, np.int64)]
    forms += [IDS.tolist(), list(IDS), tuple(IDS), [IDS, IDS], (jnp.asarray(IDS), IDS.tolist())]
    for ids in forms:
        assert_close(sw.dot_product_attention(**arrays, segment_ids=ids), wanted)
    unbatched = {name: array[0] for name, array in arrays.items()}
    for ids in IDS[0], (IDS[0], IDS[0]):
        assert_close(sw.dot_product_attention(**unbatched, segment_ids=ids), wanted[0])


def test_a_traced_cap_is_refused():
    with pytest.raises(ValueError, match="known while tracing"):
        jax.jit(lambda cap: sw.dot_product_attention(**operands(), logits_soft_cap=cap))(30.0)


def long_operands(mesh, tokens, heads=8, key_heads=8):
    def typed(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(None, "y")))

    keys = typed(np.float32, 1, tokens, key_heads, 64)
    return typed(np.float32, 1, tokens, heads, 64), keys, keys, typed(np.int32, 1, tokens)


@pytest.mark.full
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_packing_takes_little_more_memory(implementation):
    *qkv, ids = long_operands(make_mesh(AxisType.Explicit, y=8), 131072)

    def peak(ids):
        def step(qkv, ids):
            options = {"is_causal": True, "segment_ids": ids, "implementation": implementation}
            out, pull_back = jax.vjp(functools.partial(sw.dot_product_attention, **options), *qkv)
            return pull_back(out)

        return compile_quickly(step, qkv, ids).memory_analysis().temp_size_in_bytes

    assert peak(ids) < 1.25 * peak(None)


def test_without_balancing_a_causal_pass_sends_no_more_than_jax(axis_type):
    def sent(attention, axis_type, **options):
        qkv = long_operands(make_mesh(axis_type, y=4), 1024, heads=32, key_heads=1)[:3]
        return sw.explain(functools.partial(attention, is_causal=True, **options), *qkv).bytes

    theirs = sent(jax.nn.dot_product_attention, AxisType.Auto)
    assert sent(sw.dot_product_attention, axis_type, balance=False) == theirs
    assert sent(sw.dot_product_attention, axis_type) > 5 * theirs


@pytest.mark.full
def test_the_saved_names_keep_remat_from_running_the_ring_twice(mesh):
    names = "shardwise_attention_out", "shardwise_attention_lse"
    arrays = place(operands(KEYS), mesh, TOKENS)

    def gradients(checkpoint):
        @checkpoint
        def layer(arrays, _):
            out = jnp.sin(sw.dot_product_attention(**arrays))
            return {name: array + out.mean(2, keepdims=True) for name, array in arrays.items()}, out

        # Outside a loop, the CPU compiler of JAX 0.10 merges the repeated ring with the first.
        two_layers = functools.partial(jax.lax.scan, layer, length=2)
        return jax.value_and_grad(lambda arrays: (two_layers(arrays)[1] ** 2).sum())

    def saving(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        return gradients(functools.partial(jax.checkpoint, policy=policy))

    def blocks(step):
        return sw.explain(step, arrays).bytes // (arrays["key"].nbytes // 8)

    plain = gradients(lambda layer: layer)
    assert [blocks(step) for step in (plain, saving(), saving(*names))] == [40, 52, 40]
    assert_close(run(saving(*names), arrays)[0], run(plain, arrays)[0])
