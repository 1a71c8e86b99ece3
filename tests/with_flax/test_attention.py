"""`nnx.MultiHeadAttention` on our attention, through the adapter that its docstring shows."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.chapters import cell_with, chapter
from tests.helpers import assert_close, kinds, put, random

BATCH, LENGTH, WIDTH, HEADS = 2, 16, 24, 4


@pytest.fixture(scope="module")
def attention_fn():
    paragraphs = map(textwrap.dedent, sw.dot_product_attention.__doc__.split("\n\n"))
    (source,) = (text for text in paragraphs if text.startswith("def attention_fn"))
    namespace = {"sw": sw, "jax": jax, "jnp": jnp}
    exec(source, namespace)
    return namespace["attention_fn"]


def kernel_init(key, shape, dtype):
    return jnp.asarray(random(*shape, seed=int(jax.random.key_data(key)[0])) / 4)


def make_layer(attention_fn, **options):
    options = {"decode": False, "kernel_init": kernel_init, **options}
    return nnx.MultiHeadAttention(
        HEADS, WIDTH, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options
    )


@jax.jit
def output_and_gradients(layer, x):
    out, backward = jax.vjp(lambda layer, x: layer(x, is_causal=True), layer, x)
    return out, jax.tree.leaves(backward(jnp.cos(out)))


def test_split_sequence_matches_flax_and_gathers_nothing(attention_fn, mesh):
    x = random(BATCH, LENGTH, WIDTH)
    expected = output_and_gradients(make_layer(nnx.dot_product_attention), x)

    layer = jax.tree.map(lambda array: put(array, mesh, P()), make_layer(attention_fn))
    x = put(x, mesh, P("x", "y"))
    with jax.set_mesh(mesh):
        assert_close(output_and_gradients(layer, x), expected)
        found = set(kinds(output_and_gradients, layer, x))
    assert found == {"collective-permute", "all-reduce"}


def test_grouped_heads_with_flaxs_float_mask(attention_fn):
    x = random(BATCH, LENGTH, WIDTH)
    mask = nnx.make_causal_mask(x[..., 0])
    assert mask.dtype == jnp.float32
    ours, theirs = (
        jax.jit(lambda layer: layer(x, mask=mask))(make_layer(fn, num_kv_heads=2))
        for fn in (attention_fn, nnx.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_decoding_with_a_cache_matches_the_causal_pass(attention_fn):
    x = random(BATCH, 3, WIDTH)
    expected = jax.jit(lambda layer: layer(x, is_causal=True))(
        make_layer(nnx.dot_product_attention)
    )
    layer = make_layer(attention_fn, decode=True)
    layer.init_cache(x.shape)
    decode = nnx.jit(lambda layer, token: layer(token))
    for i in range(3):
        assert_close(decode(layer, x[:, i : i + 1]), expected[:, i : i + 1])


@pytest.fixture(params=["docstring", "chapter 13"])
def either_adapter(request, attention_fn):
    if request.param == "docstring":
        return attention_fn
    namespace = {"sw": sw, "jax": jax, "jnp": jnp}
    exec(cell_with("def attention_fn", chapter("13")), namespace)
    return namespace["attention_fn"]


def test_dropout_and_sowing_are_refused(either_adapter):
    x, layer = random(BATCH, 3, WIDTH), make_layer(either_adapter, dropout_rate=0.1)
    for options in [{"deterministic": False}, {"deterministic": True, "sow_weights": True}]:
        with pytest.raises(ValueError, match="Set dropout_rate=0 and sow_weights=False"):
            layer(x, **options)
    theirs = make_layer(nnx.dot_product_attention, dropout_rate=0.1)
    assert_close(layer(x, deterministic=True), theirs(x, deterministic=True))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_mixed_dtypes_and_any_batch_dimensions(either_adapter, batch, dtype):
    q = random(*batch, 5, HEADS, 6, dtype=jnp.bfloat16)
    k, v = random(*batch, 5, 2, 6, seed=1), random(*batch, 5, 2, 6, seed=2)
    ours, theirs = (
        fn(q, k, v, mask=None, is_causal=True, dtype=dtype, dropout_rate=0.0, deterministic=True)
        for fn in (either_adapter, nnx.dot_product_attention)
    )
    assert ours.dtype == theirs.dtype
    assert_close(ours.astype("float32"), theirs.astype("float32"), 2e-2 if dtype else 1e-5)


@pytest.mark.parametrize("shape", [(5, 5), (2, 1, 1, 5, 5), (3, HEADS, 1, 5)], ids=str)
def test_a_mask_broadcasts_over_several_batch_dimensions(attention_fn, shape):
    q, mask = random(2, 3, 5, HEADS, 6), (random(*shape) > 0) | (np.arange(5) == 0)
    full = np.broadcast_to(mask, (2, 3, HEADS, 5, 5))
    assert_close(attention_fn(q, q, q, mask=mask), nnx.dot_product_attention(q, q, q, mask=full))
