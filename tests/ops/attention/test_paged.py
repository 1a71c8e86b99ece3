import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.paged_attention import quantization_utils
from jax.sharding import PartitionSpec as P

import shardwise as sw
from shardwise.ops.attention import paged
from shardwise.ops.attention.kernels import cpu
from shardwise.ops.attention.kernels.operands import Options
from tests.helpers import assert_close, has_sharding, kinds, put, random
from tests.ops.attention.kernels import reference


def make_step(heads=8, kv_heads=4, dim=20, page_size=5, lengths=(33, 0, 1, 10, 35, 17), dtype="f4"):
    """Shuffled pages, the first of them shared, with garbage wherever no token lies."""
    lengths = np.array(lengths, np.int32)
    width = -(-lengths.max() // page_size)
    pages = 8 * width
    table = np.random.default_rng(0).permutation(pages)[: len(lengths) * width].astype(np.int32)
    table = table.reshape(len(lengths), width)
    table[-1, 0] = table[0, 0]
    used = np.zeros((pages, page_size, 1), bool)
    for row, length in zip(table, lengths, strict=True):
        used[row[np.arange(length) // page_size], np.arange(length) % page_size] = True
        row[-(-length // page_size) :] = 2**31 - 1 if length % 2 else -7
    k, v = (random(kv_heads, pages, page_size, dim, seed=seed) for seed in (1, 2))
    k, v = np.where(used, k, np.inf).astype(dtype), np.where(used, v, np.nan).astype(dtype)
    return [random(len(lengths), heads, dim, dtype=dtype), k, v, lengths, table]


def dense(q, k_pages, v_pages, lengths, table, scale=None, soft_cap=None):
    out = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        pages, slots = np.divmod(np.arange(length), k_pages.shape[2])
        k, v = (x[:, table[b, pages], slots].swapaxes(0, 1)[None] for x in (k_pages, v_pages))
        options = {"scale": scale or q.shape[2] ** -0.5, "soft_cap": soft_cap}
        out[b] = reference.forward(q[None, None, b], k, v, **options)[0]
    return out


@pytest.fixture(params=["custom call", "portable"])
def attend(request, monkeypatch):
    if request.param == "custom call":
        return sw.paged_attention
    monkeypatch.setattr(cpu.CpuKernel, "usable", lambda q: False)
    # Below the partitioned op, which would remember the kernel that it traced before.
    return lambda q, *rest, logits_soft_cap=None: jax.jit(
        lambda arrays: paged._attend(arrays, Options(q.shape[2] ** -0.5, logits_soft_cap), (), ())
    )((q, *rest))


@pytest.mark.parametrize(
    ("sizes", "tolerance"),
    [
        ({}, 1e-5),
        ({"heads": 7, "kv_heads": 1, "dim": 64, "page_size": 48, "lengths": (1100, 3, 96)}, 1e-5),
        ({"heads": 3, "kv_heads": 3, "dim": 1, "page_size": 1, "dtype": np.float16}, 2e-3),
        ({"dtype": jnp.bfloat16}, 2e-2),
    ],
    ids=["grouped", "long multi-query", "tiny float16", "bfloat16"],
)
def test_matches_dense_attention(attend, sizes, tolerance):
    step = make_step(**sizes)
    out = attend(*step)
    assert out.dtype == step[0].dtype
    assert_close(out.astype(np.float32), dense(*step), tolerance)


def test_a_soft_cap(attend):
    step = make_step()
    assert_close(attend(*step, logits_soft_cap=0.7), dense(*step, soft_cap=0.7))


def test_a_bad_index_or_length_gives_nan_for_its_sequence_alone(attend):
    step = make_step(lengths=(33, 7, 1, 10, 35, 17))
    wanted = dense(*step)
    _, k_pages, _, lengths, table = step
    table[0, 6], table[1, 0], table[2, 0], table[3, 1] = k_pages.shape[1], -1, 2**31 - 1, -(2**31)
    lengths[4] += 1
    out = np.asarray(attend(*step))
    assert np.isnan(out[:5]).all()
    assert_close(out[5], wanted[5])


def test_float64_and_indices_too_wide_for_int32():
    step = make_step(dtype=np.float64)
    wanted = dense(*step)
    step[4] = step[4].astype(np.int64)
    step[4][0, 0] += 2**32
    with jax.enable_x64():
        out = np.asarray(sw.paged_attention(*step))
    assert np.isnan(out[0]).all()
    assert_close(out[1:], wanted[1:], 1e-12)


def test_no_pages_at_all():
    q, k, v, lengths, table = make_step()
    assert not sw.paged_attention(q, k[:, :0], v[:, :0], 0 * lengths, table[:, :0]).any()
    assert sw.paged_attention(q[:0], k, v, lengths[:0], table[:0]).shape == (0, 8, 20)


def test_vmap_with_a_traced_scale():
    step = make_step()
    out = jax.jit(jax.vmap(lambda s: sw.paged_attention(*step, scale=s)))(np.float32([0.1, 0.5]))
    assert_close(out, np.stack([dense(*step, scale=s) for s in (0.1, 0.5)]))


def test_it_is_a_custom_call_on_cpu_and_plain_jax_elsewhere():
    traced = jax.jit(sw.paged_attention).trace(*make_step())
    assert "@shardwise_paged_attention" in traced.lower().as_text()
    assert "@shardwise_paged" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_cache_is_not_copied(attend):
    step = make_step(kv_heads=1, dim=8, page_size=64, lengths=(16384,) * 8)
    compiled = jax.jit(attend).lower(*step).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < step[1].nbytes / 4


def place(step, mesh, q_spec, cache_spec):
    specs = [q_spec, cache_spec, cache_spec, P(q_spec[0]), P(q_spec[0])]
    return [put(x, mesh, spec) for x, spec in zip(step, specs, strict=True)]


SPLITS = {
    "batch and heads": (8, 4, P("x", "y"), P("y"), []),
    "multi-query": (8, 1, P("x", "y"), P(), []),
    "fewer key heads than devices": (8, 2, P("x", "y"), P(), []),
    "groups that straddle devices": (12, 3, P("x", "y"), P(), []),
    "queries split finer": (16, 2, P(None, ("x", "y")), P("x"), []),
    "pages": (8, 4, P(None, "y"), P("y", "x"), ["all-reduce"] * 2),
}


@pytest.mark.parametrize("case", SPLITS)
def test_split(mesh, case):
    heads, kv_heads, q_spec, cache_spec, collectives = SPLITS[case]
    step = make_step(heads, kv_heads)
    placed = place(step, mesh, q_spec, cache_spec)
    soft_cap = 0.7 if case == "pages" else None
    attend = jax.jit(lambda *step: sw.paged_attention(*step, logits_soft_cap=soft_cap))
    out = attend(*placed)
    assert_close(out, dense(*step, soft_cap=soft_cap))
    assert has_sharding(out, mesh, q_spec)
    assert kinds(attend, *placed) == collectives


@pytest.mark.parametrize(
    ("q_spec", "cache_spec"),
    [(P(None, "y"), P("x")), (P("x", "y"), P("x", "y")), (P("x"), P(None, "x"))],
    ids=str,
)
def test_queries_move_to_a_cache_that_is_split_differently(mesh, q_spec, cache_spec):
    step = make_step(kv_heads=2, page_size=64, lengths=(500, 0, 1, 70, 512, 17))
    placed = place(step, mesh, q_spec, cache_spec)
    attend = jax.jit(sw.paged_attention)
    assert_close(attend(*placed), dense(*step))
    assert sw.explain(attend, *placed).bytes < 4 * step[0].nbytes


@pytest.mark.parametrize("cache_spec", [P("y"), P("y", "x")], ids=["heads", "heads and pages"])
def test_the_documented_write_into_the_cache_sends_nothing(mesh, cache_spec):
    q, k, v, lengths, table = make_step(lengths=(33, 2, 1, 10, 35, 17))
    page, slot = table[np.arange(6), (lengths - 1) // 5], (lengths - 1) % 5
    new, before = k[:, page, slot], k.copy()
    before[:, page, slot] = np.nan
    table[2], lengths[2] = -1, 0  # an idle sequence, whose write must be dropped
    k[:, page[2], slot[2]] = np.nan

    @jax.jit
    def append(pages, new, lengths, table):
        number, slot = jnp.divmod(lengths, pages.shape[2])
        options = {"out_sharding": jax.typeof(pages).sharding} if mesh.explicit_axes else {}
        place = pages.at[:, table[jnp.arange(6), number], slot]
        return place.set(new, wrap_negative_indices=False, **options)

    with jax.set_mesh(mesh):
        operands = put(before, mesh, cache_spec), put(new, mesh, P("y")), lengths - 1, table
        written = append(*operands)
        assert kinds(append, *operands) == []
    assert has_sharding(written, mesh, cache_spec)
    np.testing.assert_array_equal(written, k)
    assert_close(sw.paged_attention(q, written, v, lengths, table), dense(q, k, v, lengths, table))


def test_eager_call_with_out_sharding(mesh):
    step = make_step()
    out = sw.paged_attention(*place(step, mesh, P("x", "y"), P("y")), out_sharding=P("x"))
    assert_close(out, dense(*step))
    assert has_sharding(out, mesh, P("x"))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda q: q[0], r"q must be \(batch, heads, dim\)"),
        (0, lambda q: q[:, :6], r"query heads \(6\) must be a positive multiple"),
        (0, lambda q: q[..., 1:], "one last dimension"),
        (0, lambda q: q.astype(np.float16), "float16, float32, float32"),
        (2, lambda v: v[:, 1:], "must both be"),
        (1, lambda k: np.zeros(k.shape, np.int8), "Quantised caches are not supported.* int8"),
        (2, lambda v: v.astype(jnp.float8_e4m3fn), "Quantised caches are not supported"),
        (1, quantization_utils.quantize_to_int8, "not supported.* QuantizedTensor"),
        (1, lambda k: (np.zeros(k.shape, np.int8), k[..., :1]), "not supported.* with scales"),
        (3, lambda lengths: lengths[1:], r"lengths must be integers of shape \(6,\)"),
        (4, lambda table: table.astype(np.float32), "page_indices must be integers"),
    ],
)
def test_bad_input(position, change, message):
    step = make_step()
    step[position] = change(step[position])
    with pytest.raises(ValueError, match=message):
        sw.paged_attention(*step)


def test_a_64_bit_index_does_not_wrap_round_to_a_page():
    q, k, v, lengths, table = make_step()
    wrapping, outside = table.astype(np.int64), table.copy()
    wrapping[0, 1] += 2**32
    outside[0, 1] = -1
    expected = sw.paged_attention(q, k, v, lengths, outside)
    np.testing.assert_array_equal(sw.paged_attention(q, k, v, lengths, wrapping), expected)


def test_a_traced_scale_does_not_overflow_float16():
    q, *rest = make_step(dtype=np.float16)
    scaled = jax.jit(lambda scale: sw.paged_attention(q * 300, *rest, scale=scale))(300.0)
    assert_close(scaled, dense((q * 300).astype(np.float32), *rest, scale=300.0), 2e-3)
