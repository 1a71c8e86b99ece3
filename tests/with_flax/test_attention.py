"""`nnx.MultiHeadAttention` on our attention, through the adapter that its docstring shows."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise as sw
from tests.helpers import assert_close, kinds, make_mesh, put, random
from tests.ops.attention.cases import run

BATCH, LENGTH, WIDTH, HEADS = 2, 16, 24, 4


@pytest.fixture(scope="module")
def attention_fn():
    paragraphs = map(textwrap.dedent, sw.dot_product_attention.__doc__.split("\n\n"))
    (source,) = (text for text in paragraphs if text.startswith("def attention_fn"))
    namespace = {"sw": sw}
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


def test_a_plain_adapter_serves_with_a_boolean_mask():
    def attention_fn(query, key, value, mask=None, is_causal=False, **_):
        return sw.dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)

    def layer(**options):
        return nnx.MultiHeadAttention(4, 12, decode=False, rngs=nnx.Rngs(0), **options)

    tokens, mask = random(BATCH, LENGTH, 12), ~np.tri(LENGTH, k=-5, dtype=bool)[None, None]
    placed = put(tokens, make_mesh(AxisType.Auto, x=2, y=4), P("x", "y"))
    ours, theirs = layer(attention_fn=attention_fn), layer()
    out, found = run(lambda tokens: ours(tokens, mask=mask, is_causal=True), placed)
    assert_close(out, run(lambda tokens: theirs(tokens, mask=mask, is_causal=True), tokens)[0])
    assert found == {"collective-permute"}
