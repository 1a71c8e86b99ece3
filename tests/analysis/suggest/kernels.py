"""Kernels, each under the rule that a person would write for it, and with one example."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tests.analysis.suggest.cases import bf16, by_rows, integers, like, on_host, ones, rules_in
from tests.helpers import random
from tests.partitioning import own_kernels

CASES = {}
rule = rules_in(CASES)

SPD = np.einsum("bij,bkj->bik", *[random(6, 4, 4)] * 2) + 4 * np.eye(4, dtype=np.float32)

# Linear algebra


@rule("m k, k n -> m n", (8, 12), (12, 6), reduced="k")
def matmul(x, w):
    return x @ w


@rule("b m k, b k n -> b m n", (3, 5, 7), (3, 7, 11), reduced="k")
def batched_matmul_of_prime_sizes(x, w):
    return x @ w


@rule("m d, d f, f n -> m n", (8, 6), (6, 12), (12, 10), reduced="f", whole="d")
def fused_mlp(x, up, down):
    return jax.nn.gelu(x @ up) @ down


@rule(
    "m d, f n, d f, d f -> m n",
    (8, 6),
    {"up": random(6, 12), "gate": random(6, 12, seed=1), "down": random(12, 10)},
    reduced="f",
    whole="d",
)
def swiglu_in_a_dict(x, weights):
    return (jax.nn.silu(x @ weights["gate"]) * (x @ weights["up"])) @ weights["down"]


@rule("m n, m k, k n -> m k, k n", (8, 6), (8, 10), (10, 6), reduced=("m", "n"))
def matmul_backward(d_out, x, w):
    return d_out @ w.T, x.T @ d_out


@rule("m, n -> m n", (8,), (6,))
def outer(x, y):
    return jnp.outer(x, y)


@rule("m n -> n m", (8, 6))
def transpose(x):
    return x.T


@rule("b i j -> b i j", SPD, whole="i j")
def cholesky(a):
    return jnp.linalg.cholesky(a)


@rule("b i j, b i r -> b i r", SPD, (6, 4, 10), whole="i j")
def solve(a, b):
    return jnp.linalg.solve(a, b)


@rule("m d -> d e", (12, 6), reduced="m", whole="d")
def gram(x):
    return x.T @ x


@rule("m d, n d -> m n", (8, 6), (10, 6), reduced="d")
def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


@rule("m d, n d -> m n", (8, 6), (10, 6), whole="d")
def distances(x, y):
    return jnp.sqrt(squared_distances(x, y))


@rule("m d, n d -> m", (8, 6), (10, 6), reduced={"n": "min"}, whole="d")
def nearest(x, y):
    return squared_distances(x, y).min(1)


@rule("m k, k n -> m n", (8, 12), (12, 6), reduced={"k": "max"})
def max_plus(x, w):
    return (x[:, :, None] + w).max(1)


@rule("m k, k n -> m n", random(8, 12, dtype="F"), random(12, 6, dtype="F"), reduced="k")
def complex_matmul(x, w):
    return x @ w.conj()


@rule("n c, n c -> n c", (8, 3), (8, 3), whole="c")
def cross(a, b):
    return jnp.cross(a, b)


@rule("b t -> b f", (6, 16), whole="t")
def spectrum(x):
    return jnp.fft.rfft(x)


# Norms and reductions


@rule("m n, n -> m n", (8, 12), (12,), whole="n")
def rms_norm(x, w):
    return own_kernels.plain_rms_norm(x, w)


@rule("b t d, d, d -> b t d", (4, 6, 10), (10,), (10,), whole="d")
def layer_norm(x, scale, bias):
    return jax.nn.standardize(x) * scale + bias


@rule("b c, c -> b c", (8, 6), (6,), whole="b")
def batch_norm(x, scale):
    return jax.nn.standardize(x, 0) * scale


@rule("b c -> b c", (6, 20), multiple_of={"c": 4})
def group_norm(x):
    return jax.nn.standardize(x.reshape(len(x), -1, 4)).reshape(x.shape)


@rule("m n -> m n", (8, 12), whole="n")
def softmax(x):
    return jax.nn.softmax(x)


@rule("m n -> m", (8, 12), reduced={"n": "logsumexp"})
def logsumexp(x):
    return jax.nn.logsumexp(x, 1)


@rule("m n -> m, m, m", (8, 12), reduced={"n": ("sum", "max", "min")})
def statistics(x):
    return x.sum(1), x.max(1), x.min(1)


@rule("m n -> ", (8, 12), reduced=("m", "n"))
def sum_of_squares(x):
    return (x * x).sum()


@rule("m n -> m", (8, 12), whole="n")
def argmax(x):
    return x.argmax(1)


@rule("m n -> m k, m k", (8, 12), whole="n")
def top_k(x):
    return lax.top_k(x, 3)


@rule("m n -> m n", (8, 12), whole="n")
def cumsum(x):
    return x.cumsum(1)


@rule("m n -> m n", (8, 12), whole="n")
def sort(x):
    return jnp.sort(x)


@rule("m n -> ", (8, 12), reduced={"m": "min", "n": "min"})
def all_finite(x):
    return jnp.isfinite(x).all()


@rule("m n -> m", ones(8, 12, dtype=bool), reduced={"n": "max"})
def any_of_a_row(mask):
    return mask.any(1)


@rule("m n -> m", (8, 12), reduced="n")
def count_of_nans(x):
    return jnp.isnan(x).sum(1)


@rule("m n, n -> m", ones(8, 12), ones(12), reduced="n")
def only_for_positive_numbers(x, w):
    return jnp.log(x) @ jnp.sqrt(w)


@rule(
    "m n, m n, m n, -> m n, m n, ",
    (8, 6),
    (8, 6),
    (8, 6),
    np.array(3),
    reduced={"m": "max", "n": "max"},
)
def momentum_with_a_step_count(weights, velocity, gradient, step):
    velocity = 0.9 * velocity + gradient
    return weights - velocity / (1 + abs(step)), velocity, step + 1


# Attention

QKV = (2, 6, 4, 10), (2, 14, 4, 10), (2, 14, 4, 12)


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


def weighted(scores, v):
    return jnp.einsum("bhqk,bkhe->bqhe", jax.nn.softmax(scores), v)


@rule("b q h d, b k h d, b k h e -> b q h e", *QKV, whole="k d")
def attention(q, k, v):
    return weighted(scores(q, k), v)


@rule("b q h d, b k h d, b k h e -> b q h e", *QKV, whole="q k d")
def causal_attention(q, k, v):
    return weighted(jnp.where(np.tri(q.shape[1], k.shape[1]), scores(q, k), -1e9), v)


@rule("b q h d, b k h d, b k h e, b -> b q h e", *QKV, np.array([14, 14]), whole="k d")
def attention_with_lengths(q, k, v, lengths):
    is_real = jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    return weighted(jnp.where(is_real, scores(q, k), -1e9), v)


@rule(
    "b q (h g) d, b k h d, b k h d -> b q (h g) d",
    (2, 5, 12, 8),
    (2, 7, 3, 8),
    (2, 7, 3, 8),
    whole="k d",
)
def grouped_heads(q, k, v):
    return jax.nn.dot_product_attention(q, k, v)


@rule("b q h d, b k h d -> b h q", *QKV[:2], reduced={"k": "logsumexp"}, whole="d")
def attention_normalizer(q, k):
    return jax.nn.logsumexp(scores(q, k), -1)


@rule("t h d, t -> t h d", (6, 4, 10), np.arange(6), whole="d")
def rotary_embedding(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


# Gathers and scatters


@rule("v d, b t -> b t d", (20, 6), integers(20, 4, 10), whole="v")
def embedding(table, ids):
    return table[ids]


@rule("n d, n -> s d", (12, 6), integers(5, 12), reduced="n")
def segment_sum(x, ids):
    return jax.ops.segment_sum(x, ids, 5)


@rule("n d, n -> s d", (12, 6), integers(5, 12), reduced={"n": "max"})
def segment_max(x, ids):
    return jax.ops.segment_max(x, ids, 5)


@rule("v d, n, n d -> v d", (10, 6), integers(10, 8), (8, 6), whole="v n")
def scatter_add(table, ids, updates):
    return table.at[ids].add(updates)


@rule("m n -> k", integers(7, 8, 12), reduced=("m", "n"))
def histogram(ids):
    return jnp.bincount(ids.ravel(), length=7)


@rule("t v, t -> ", (8, 12), np.zeros(8, int), reduced="t", whole="v")
def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).sum()


@rule("t d, t, e d f -> t f", (8, 6), integers(4, 8), (4, 6, 10), reduced="d", whole="e")
def experts(x, choices, w):
    return jnp.einsum("td,tdf->tf", x, w[choices])


# Compound factors


@rule("m (b r), m b -> m (b r)", integers(99, 6, 32, low=-99, dtype=np.int8), (6, 4))
def dequantize(x, scales):
    return x * jnp.repeat(scales, x.shape[1] // scales.shape[1], 1)


@rule("m (b r) -> m (b r), m b", (6, 32), whole="r")
def quantize(x):
    blocks = x.reshape(len(x), -1, 8)
    scales = abs(blocks).max(-1) / 127
    return jnp.round(blocks / scales[..., None]).astype(np.int8).reshape(x.shape), scales


@rule("m (b r), (b r) n, b n -> m n", (6, 32), (32, 10), (4, 10), reduced=("b", "r"))
def matmul_with_block_scales(x, w, scales):
    return x @ dequantize(w.T, scales.T).T


@rule("b (t r) -> b t", (6, 20), whole="r")
def max_pool(x):
    return x.reshape(len(x), -1, 4).max(-1)


@rule("b t d -> (b t) d", (4, 6, 10))
def flatten(x):
    return x.reshape(-1, x.shape[-1])


@rule("b t -> b (t r)", (6, 10))
def upsample(x):
    return jnp.repeat(x, 2, 1)


@rule("b (t r) -> b (t s)", (6, 20), whole="r", sizes={"r": 4})
def resample(x):
    return (x.reshape(len(x), -1, 4) @ random(4, 3)).reshape(len(x), -1)


@rule("m n, p q -> (m p) (n q)", (4, 6), (3, 5))
def kronecker(a, b):
    return jnp.kron(a, b)


# Pallas


@rule("m n, n -> m n", (32, 12), (12,), whole="n", multiple_of={"m": 8})
def pallas_rms_norm(x, w):
    return own_kernels.forward(x, w)[0]


@rule("m n, n -> m n", (8, 12), (12,), whole="n", multiple_of={"m": 8})
def pallas_with_one_tile(x, w):
    return own_kernels.forward(x, w)[0]


@rule("m k, k n -> m n", (16, 48), (48, 12), reduced="k", multiple_of={"m": 8, "k": 16, "n": 4})
def pallas_matmul(x, w):
    def tile(x, w, out):
        out[...] = jnp.where(pl.program_id(2) == 0, 0, out[...]) + x[...] @ w[...]

    return pl.pallas_call(
        tile,
        like(x, (len(x), w.shape[1])),
        grid=(len(x) // 8, w.shape[1] // 4, len(w) // 16),
        in_specs=[
            pl.BlockSpec((8, 16), lambda i, j, k: (i, k)),
            pl.BlockSpec((16, 4), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((8, 4), lambda i, j, k: (i, j)),
        interpret=True,
    )(x, w)


@rule("m n -> m n", (32, 12), whole="n", multiple_of={"m": 8})
def pallas_with_a_tile_that_shrinks(x):
    return by_rows(jax.nn.softmax, x, min(8, len(x)))


@rule("m n -> m n", (20, 6))
def pallas_with_a_partial_last_tile(x):
    return by_rows(jnp.tanh, x, 8, pl.cdiv(len(x), 8))


@rule("m n -> m n", bf16(32, 6), multiple_of={"m": 16})
def pallas_with_a_tile_for_each_dtype(x):
    return by_rows(jnp.tanh, x, 32 // x.dtype.itemsize)


@rule("m n -> m n", (16, 6), whole="m")
def pallas_that_reads_its_position(x):
    return by_rows(lambda tile: tile + pl.program_id(0), x, 4)


# Callbacks, keys and 16-bit floats


@rule("m k, k n -> m n", (8, 12), (12, 6), reduced="k")
def numpy_matmul(x, w):
    return on_host(np.matmul, like(x, (len(x), w.shape[1])), x, w)


@rule("m d, d f, f n -> m n", (8, 6), (6, 12), (12, 10), reduced="f", whole="d")
def numpy_mlp(x, up, down):
    result = like(x, (len(x), down.shape[1]))
    return on_host(lambda x, up, down: np.tanh(x @ up) @ down, result, x, up, down)


@rule("v d, t -> t d", (10, 6), integers(10, 8), whole="v")
def lookup_that_refuses_negative_ids(table, ids):
    def lookup(table, ids):
        if (ids < 0).any():
            raise IndexError
        return table[ids]

    return on_host(lookup, like(table, (len(ids), table.shape[1])), table, ids)


@rule("b n, k -> b k", (8, 12), np.array([0, 4, 7, 9, 11]), whole="n k")
def sums_between_offsets_that_must_ascend(x, offsets):
    def sums(x, offsets):
        if offsets[0] != 0 or (np.diff(offsets) <= 0).any():
            raise ValueError
        return np.add.reduceat(x, offsets, 1)

    return on_host(sums, like(x, (len(x), len(offsets))), x, offsets)


def drop(x, key):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


@rule("m n, m -> m n", (8, 12), jax.random.split(jax.random.key(0), 8), whole="n")
def dropout_with_a_key_for_each_row(x, keys):
    return jax.vmap(drop)(x, keys)


@rule("m n, -> m n", (8, 12), jax.random.key(0), whole="m n")
def dropout_with_one_key(x, key):
    return drop(x, key)


@rule("m n, two -> m n", (8, 12), jax.random.PRNGKey(0), whole="n two")
def one_mask_for_all_rows(x, key):
    return x * drop(jnp.ones(x.shape[1]), key)


@rule("m k, k n -> m n", bf16(8, 64), bf16(64, 6), reduced="k")
def matmul_in_bfloat16(x, w):
    return x @ w


@rule("m n, n -> m n", random(8, 12, dtype="e"), random(12, dtype="e"), whole="n")
def rms_norm_in_float16(x, w):
    return own_kernels.plain_rms_norm(x, w)


@rule("m k, k n -> m n", (16, 32), (32, 24), whole="k")
def layer_that_rounds_inside(x, w):
    """XLA may skip the rounding for one row, and that is no reason for a tile."""
    return jnp.tanh((x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32))


@rule("m n -> m n", integers(50, 8, 6, low=1))
def loop_that_may_not_end(n):
    def collatz_steps(n):
        def step(n, count):
            return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1

        return lax.while_loop(lambda s: s[0] != 1, lambda s: step(*s), (n, 0))[1]

    return jnp.vectorize(collatz_steps)(n)


@rule("m n -> m n", ones(8, 6))
def square_root_that_never_converges_below_zero(x):
    def root(x):
        return lax.while_loop(lambda y: abs(y * y / x - 1) > 1e-5, lambda y: (y + x / y) / 2, x + 1)

    return jnp.vectorize(root)(x)
