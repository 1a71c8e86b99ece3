"""`dot_product_attention` as a replacement for JAX's: arguments, results and errors."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, has_sharding, make_mesh, put, random
from tests.ops.attention.cases import (
    BATCH,
    FEATURES,
    HEADS,
    KEYS,
    QUERIES,
    assert_matches_jax,
    expected,
    forward,
    operands,
    place,
    random_mask,
    reference,
    run,
    with_gradients,
)

pytestmark = pytest.mark.matrix

TOKENS = P("x", "y")


def test_the_parameters_and_defaults_are_jaxs():
    def parameters(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    theirs = parameters(jax.nn.dot_product_attention)
    assert parameters(sw.dot_product_attention)[: len(theirs)] == theirs


def test_every_option_at_once_on_one_device():
    arrays = operands(
        13,
        37,
        key_heads=3,
        bias=random(HEADS, 13, 37),
        mask=random_mask(BATCH, 1, 1, 37),
        query_seq_lengths=np.int32([13, 6]),
        key_value_seq_lengths=np.int32([9, 37]),
    )
    options = {"scale": 0.3, "is_causal": True, "local_window_size": (4, 2)}
    assert_matches_jax(arrays, **options)


def test_a_traced_scale_has_a_gradient():
    assert_matches_jax(operands(scale=np.array(0.3, np.float32)))


def test_unbatched_operands_and_the_residual(mesh):
    arrays = {name: array[0] for name, array in operands(QUERIES, QUERIES).items()}
    placed = place(arrays, mesh, P("y", "x"))
    ((out, residual), _), kinds = assert_matches_jax(placed, is_causal=True, return_residual=True)
    assert kinds == {"collective-permute"}
    assert has_sharding(out, mesh, P("y", "x"))
    assert has_sharding(residual, mesh, P("y", "x"))


def test_the_residual_of_a_masked_row_is_jaxs():
    arrays = operands(query_seq_lengths=np.int32([3, 0]))
    ours, theirs = (
        jax.jit(lambda arrays, fn=fn: fn(**arrays, return_residual=True)[1])(arrays)
        for fn in (sw.dot_product_attention, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_dtype(dtype):
    mesh = make_mesh(AxisType.Auto if dtype == jnp.float16 else AxisType.Explicit, x=2, y=4)
    arrays = jax.tree.map(lambda a: a.astype(dtype), operands(key_heads=4, bias=random(KEYS)))
    results, _ = run(with_gradients(sw.dot_product_attention), place(arrays, mesh, TOKENS))
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(dtype)}
    widen = jax.tree_util.Partial(jax.tree.map, lambda a: np.asarray(a, np.float32))
    assert_close(widen(results), expected(widen(arrays)), 2 * float(jnp.finfo(dtype).eps))


def test_vmap_over_some_operands_with_a_split_sequence(mesh):
    arrays = operands(KEYS, key_heads=3)
    queries = np.stack([arrays["query"] * factor for factor in (1, -1, 0.5)])
    lengths = np.int32([[48, 5], [1, 30], [17, 17]])

    def mapped(attention):
        def one(query, lengths, key, value):
            return attention(
                query=query, key=key, value=value, key_value_seq_lengths=lengths, is_causal=True
            )

        def all_three(query, key, value):
            return jax.vmap(one, (0, 0, None, None))(query, lengths, key, value)

        return with_gradients(all_three)

    arrays["query"] = queries
    placed = place(arrays, mesh, P(None, "x", "y"), TOKENS)
    results, kinds = run(mapped(sw.dot_product_attention), placed)
    assert_close(results, run(mapped(reference), arrays)[0])
    assert kinds == {"collective-permute"}


def test_vmap_over_a_split_dimension_with_a_bias(mesh):
    arrays = operands(key_heads=2, bias=random(BATCH, QUERIES, KEYS), mask=random_mask(BATCH, KEYS))
    placed = place(arrays, mesh, P("x", None, "y"), P("x"), bias=P("x"), mask=P("x"))

    results, _ = run(jax.vmap(with_gradients(sw.dot_product_attention)), placed)
    assert_close(results, run(jax.vmap(with_gradients(reference)), arrays)[0])


def test_under_scan_and_remat():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)

    def layers(attention):
        def twice(query, key, value):
            layer = jax.checkpoint(lambda q, _: (attention(query=q, key=key, value=value), None))
            return jax.lax.scan(layer, query, length=2)[0]

        return with_gradients(twice)

    arrays = operands(key_heads=2)
    placed = place(arrays, mesh, P(None, "x", "y"), P(None, "x"))
    with jax.set_mesh(mesh):
        results, _ = run(layers(sw.dot_product_attention), placed)
    assert_close(results, run(layers(reference), arrays)[0])


def test_a_gradient_of_a_gradient():
    def second(attention):
        first = with_gradients(attention, query_seq_lengths=np.int32([3, QUERIES]))
        return jax.grad(lambda arrays: sum((x**2).sum() for x in jax.tree.leaves(first(arrays))))

    arrays = operands(heads=1, key_heads=1)
    placed = place(arrays, make_mesh(AxisType.Auto, y=2), P(), P(None, "y"))
    results, _ = run(second(sw.dot_product_attention), placed)
    assert_close(results, run(second(reference), arrays)[0])


def test_inside_shard_map():
    mesh, spec = make_mesh(AxisType.Explicit, x=2, y=4), P("x", None, "y")
    arrays = operands(key_heads=4)
    per_device = with_gradients(sw.dot_product_attention, is_causal=True)
    mapped = jax.shard_map(per_device, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(run(mapped, place(arrays, mesh, spec))[0], expected(arrays, is_causal=True))


def test_a_second_derivative_inside_a_partly_manual_shard_map():
    mesh, q, ids = make_mesh(AxisType.Explicit, x=2, y=4), random(2, 16, 3, 8), np.arange(16) // 7

    def attend(q):
        return sw.dot_product_attention(q, q, q, segment_ids=jnp.broadcast_to(ids, q.shape[:2]))

    def second(f):
        first = jax.grad(lambda q: jnp.sin(f(q)).sum())
        return jax.jit(jax.grad(lambda q: (first(q) ** 2).sum()))

    mapped = jax.shard_map(attend, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    with jax.set_mesh(mesh):
        found = second(mapped)(put(q, mesh, P("x", "y")))
    assert_close(found, second(attend)(q), 1e-4)


def test_query_key_and_value_may_be_sharded_differently(mesh):
    arrays = operands(heads=8, key_heads=4, bias=random(QUERIES, KEYS))
    specs = {"value": P(None, "x", "y"), "bias": P("x", "y")}
    (out, _), _ = assert_matches_jax(place(arrays, mesh, P("x", None, "y"), TOKENS, **specs))
    assert has_sharding(out, mesh, P("x", None, "y"))


def test_a_mesh_with_both_kinds_of_axis():
    mesh = make_mesh((AxisType.Explicit, AxisType.Auto), x=2, y=3)
    arrays = operands(key_heads=2)
    assert_matches_jax(place(arrays, mesh, P(None, None, "y"), P(None, "x"), value=P("x")))


def test_out_sharding_may_differ_from_the_queries(mesh):
    wanted = P(None, "x", "y")
    (out, _), _ = assert_matches_jax(place(operands(), mesh, P("x")), out_sharding=wanted)
    assert has_sharding(out, mesh, wanted)


def test_out_sharding_in_its_other_forms_for_each_unbatched_result(mesh):
    arrays = {name: array[0] for name, array in operands(key_heads=2).items()}
    layout = Layout(major_to_minor=(1, 0, 2))
    wanted = Format(layout, NamedSharding(mesh, P(None, "y"))), NamedSharding(mesh, P("x"))
    placed = place(arrays, mesh, P())
    out, residual = sw.dot_product_attention(**placed, return_residual=True, out_sharding=wanted)
    assert_close((out, residual), expected(arrays, return_residual=True)[0])
    assert has_sharding(out, mesh, P(None, "y"))
    assert out.format.layout.major_to_minor == (1, 0, 2)
    assert has_sharding(residual, mesh, P("x"))


def test_a_bias_that_is_not_differentiated_gets_no_gradient_computed():
    mesh = make_mesh(AxisType.Explicit, x=2, y=4)
    placed = place(operands(), mesh, P("x", None, "y"))
    bias = put(random(QUERIES, KEYS), mesh, P())

    def with_fixed_bias(arrays, bias):
        return with_gradients(sw.dot_product_attention, bias=bias)(arrays)

    assert sw.explain(with_fixed_bias, placed, bias).kinds == []


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_an_empty_dimension(empty):
    arrays = operands(**{empty: 0})
    out = forward()(arrays)
    assert out.shape == arrays["query"].shape
    assert not np.asarray(out).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": random(1, BATCH, QUERIES, HEADS, FEATURES)}, "reshape or use jax.vmap"),
        ({"value": random(BATCH, KEYS, 3, FEATURES)}, "key and value must have one shape"),
        ({"query": random(3, QUERIES, HEADS, FEATURES)}, "one batch size"),
        ({"query": random(BATCH, QUERIES, HEADS, 3)}, "one number of features"),
        ({"query": random(BATCH, HEADS, QUERIES, FEATURES)}, "Heads come after tokens"),
        ({"key": random(BATCH, KEYS, HEADS, FEATURES, dtype=np.float16)}, "float32, float16"),
        ({n: a.astype(np.int32) for n, a in operands().items()}, "int32, int32, int32"),
        ({"bias": random(KEYS, QUERIES)}, r"bias must broadcast to .* \(2, 12, 16, 48\)"),
        ({"bias": random(KEYS, dtype=np.complex64)}, "bias must be real"),
        ({"mask": random_mask(1, 1, 1, 1, KEYS)}, "mask must broadcast"),
        ({"mask": random(KEYS)}, "additive mask as bias"),
        ({"query_seq_lengths": np.int32([1, 2, 3])}, r"int32 of shape \(2,\)"),
        ({"key_value_seq_lengths": random(BATCH)}, "key_value_seq_lengths must be int32"),
        ({"local_window_size": (1, 2, 3)}, "an integer or a pair"),
        ({"local_window_size": 1.5}, "an integer or a pair"),
        ({"scale": random(HEADS)}, "scale must be one number"),
        ({"value": random(BATCH, KEYS, HEADS, 0)}, "features, above 0"),
        ({"segment_ids": np.zeros((BATCH, KEYS), int)}, r"each query, \(2, 16\).*otherwise a pair"),
        ({"segment_ids": (np.zeros((1, QUERIES), int),) * 2}, "use jnp.broadcast_to"),
        ({"segment_ids": random(BATCH, KEYS)}, "segment_ids must be integers"),
        ({"segment_ids": np.full((BATCH, KEYS), 2**32)}, "do not fit in 32 bits"),
        ({"segment_ids": (np.zeros((BATCH, QUERIES), int), None)}, "None in a pair"),
        ({"segment_ids": {"q": np.zeros((BATCH, QUERIES), int)}}, "got a mapping"),
        (
            {"segment_ids": (np.zeros((BATCH, QUERIES), "i4"), np.zeros((BATCH, KEYS), "u4"))},
            "int32 and the keys' are uint32",
        ),
        *(
            ({"logits_soft_cap": cap}, "For no cap, pass None")
            for cap in (0, -1.0, np.nan, np.inf, True, np.True_, "30", 1j, np.ones(HEADS))
        ),
        ({"return_lse": True, "return_residual": True}, "Pass one"),
        ({"implementation": "flash"}, "implementation must be one of"),
        ({"out_sharding": [P()] * 3, "return_residual": True}, "or a pair of it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        sw.dot_product_attention(**operands() | changes)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("spec", [P("x"), P("x", "y")], ids=["one block", "ring"])
def test_a_huge_bias_over_a_whole_row_gives_equal_weights(mesh, spec, implementation):
    bias = np.zeros((QUERIES, KEYS), np.float32)
    bias[[3, 8, 13]] = np.float32([[-1e9], [1e9], [-1e30]])
    arrays = operands(bias=bias, key_value_seq_lengths=np.int32([KEYS, 29]))
    assert_matches_jax(place(arrays, mesh, spec), implementation=implementation)


@pytest.mark.parametrize("split", [("query",), ("query", "key", "value"), ("bias",)], ids=str)
def test_gradients_of_replicated_operands_inside_a_shard_map(mesh, split):
    arrays = operands(bias=random(BATCH, 1, QUERIES, KEYS))
    tiled = {n: a if n in split else np.concatenate([a[:1]] * BATCH) for n, a in arrays.items()}
    specs = {name: P("x") if name in split else P() for name in arrays}
    given = {n: put(a if n in split else a[:1], mesh, specs[n]) for n, a in arrays.items()}

    def mapped(**arrays):
        attend = forward()
        return jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=P("x"))(arrays)

    out, gradients = expected(tiled)
    gradients = {n: g if n in split else g.sum(0, keepdims=True) for n, g in gradients.items()}
    with jax.set_mesh(mesh):
        assert_close(run(with_gradients(mapped), given)[0], (out, gradients))


def test_a_traced_scale_does_not_overflow_float16():
    arrays = operands()
    arrays |= {"query": 3000 * arrays["query"], "key": 1e-4 * arrays["key"]}
    arrays = {name: array.astype(np.float16) for name, array in arrays.items()}
    out = jax.jit(lambda scale: sw.dot_product_attention(**arrays, scale=scale))(20.0)
    wide = {name: array.astype(np.float32) for name, array in arrays.items()}
    assert out.dtype == np.float16
    assert_close(out.astype(np.float32), reference(**wide, scale=20.0), 1e-3)


def test_a_blind_query_does_not_trip_debug_infs():
    arrays = operands(query_seq_lengths=np.int32([3, QUERIES]))
    with jax.debug_infs(True):
        out = sw.dot_product_attention(**arrays)
    assert_close(out, reference(**arrays))
