"""Kernels with a false split that looks true on the example, or on equal blocks."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.analysis.suggest.cases import bf16, by_rows, integers, like, on_host, ones, rules_in

CASES = {}
rule = rules_in(CASES)


@rule("m k, k n, n -> m n", (8, 12), (12, 6), np.zeros(6), whole="k")
def bias_inside_a_sum(x, w, bias):
    return x @ w + bias


@rule("m k, k n -> m n", bf16(8, 64), bf16(64, 6), whole="k")
def small_constant_inside_a_sum(x, w):
    return x @ w + 1e-3


@rule("m n -> m", (8, 12), whole="n")
def mean(x):
    return x.mean(1)


@rule("m n -> m n", ones(8, 12), whole="n")
def centred_ones(x):
    return x - x.mean(1, keepdims=True)


@rule("m n -> m", np.zeros((8, 12)), whole="n")
def norm_of_zeros(x):
    return jnp.linalg.norm(x, axis=1)


@rule("m n -> m n", (8, 12), whole="m")
def local_arange(x):
    return x + jnp.arange(len(x))[:, None]


@rule("m n -> m n", (8, 12), multiple_of={"m": 2})
def alternating_signs(x):
    return x * (1 - 2 * (jnp.arange(len(x))[:, None] % 2))


@rule("m n -> m n", (8, 12), whole="m n")
def clipped_by_global_norm(x):
    return x * jnp.minimum(1, 1e3 / jnp.linalg.norm(x))


@rule("m n -> m n", (8, 12), whole="m n")
def far_threshold(x):
    return jnp.where(abs(x).max() > 1e12, 0, x)


@rule("m n -> m n", (8, 12), whole="n")
def rescaled_if_tiny(x):
    return x / jnp.minimum(1, 100 * abs(x).max(1, keepdims=True) + 1e-9)


@rule("m n -> m n", (8, 12), whole="m n")
def guard_against_nan(x):
    return jnp.where(jnp.isnan(x).any(), 0, x)


@rule("t d -> t d", (16, 6), whole="t")
def position_cutoff(x):
    return x * (jnp.arange(len(x)) < 4096)[:, None]


@rule("t d -> s d", (16, 6), whole="t")
def truncation(x):
    return x[:1000]


@rule("m n -> m n", integers(100, 8, 12), whole="m n")
def integers_that_are_scaled_to_fit(x):
    return x // jnp.maximum(1, x.max() // 128)


@rule(
    "b q h d, b k h d, b k h d, b -> b q h d",
    (2, 6, 3, 8),
    (2, 10, 3, 8),
    (2, 10, 3, 8),
    ones(2, dtype=int),
    whole="k d",
)
def attention_with_lengths_of_one(q, k, v, lengths):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


@rule("m n -> m n", (8, 12), whole="m")
def another_algorithm_when_long(x):
    return x if len(x) <= 300 else x - x.mean(0)


@rule("t d -> d", (16, 6), whole="t")
def sum_of_a_window(x):
    return x[-512:].sum(0)


@rule("m k, k n -> m n", (8, 8), (8, 8), reduced="k")
def equal_sizes(x, w):
    return x @ w


@rule("m d, n d, n e -> m e", (8, 8), (8, 8), (8, 8), whole="d n")
def attention_with_equal_sizes(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


@rule("m n -> m n", (8, 8), whole="m n")
def symmetrized(x):
    return x + x.T


@rule("t v, t -> t", (8, 12), integers(12, 8), whole="t v")
def loss_over_the_share_of_valid_labels(logits, labels):
    is_valid = labels >= 0
    return is_valid * jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels] / is_valid.mean()


@rule("t, t -> t", (8,), integers(12, 8), whole="t")
def opaque_loss_that_ignores_a_label(losses, labels):
    def scale(losses, labels):
        return np.float32(losses * labels / (labels != -100).mean())

    return on_host(scale, like(losses), losses, labels)


@rule("t, t -> t", (8,), integers(12, 8, dtype=np.uint8), whole="t")
def loss_that_ignores_255(losses, labels):
    return losses * labels / (labels != 255).mean()


@rule("m n -> m n", (8, 12), whole="n")
def over_the_share_of_nonzeros(x):
    return x / (x != 0).mean(1, keepdims=True)


@rule("m n -> m", ones(8, 12), whole="n")
def relu_of_a_sum(x):
    return jax.nn.relu(x.sum(1))


@rule("m n -> ", (16, 12), reduced={"m": "max"}, whole="n")
def any_positive_row(x):
    return (x.sum(1) > 0).any()


@rule("m n -> m n", (8, 12), whole="n")
def stencil(x):
    return x + jnp.roll(x, 1, 1)


@rule("m n -> m n", (8, 12), whole="m")
def weak_coupling(x):
    return x + 1e-6 * x.mean(0)


@rule("m n -> m n", (8, 12), whole="n")
def scaled_by_the_width(x):
    return x / x.shape[1] ** 0.5


@rule("m n -> m n", (8, 32), whole="n")
def tiles_across_rows(x):
    return by_rows(jnp.tanh, x.reshape(-1, 16), 1).reshape(x.shape)


@rule("m n, -> m n", ones(8, 12), np.array(False), whole="m n")
def guard_behind_a_flag(x, is_on):
    return jnp.where(is_on & ~jnp.isfinite(x).all(), 0, x)


@rule("m n, -> m n", ones(8, 12), np.array(0), whole="m n")
def clipping_after_a_warm_up(x, step):
    return jnp.where(step >= 1000, x * jnp.minimum(1, 100 / jnp.linalg.norm(x)), x)


@rule("m n -> m n", (8, 12), whole="m n")
def opaque_guard_against_infinity(x):
    return on_host(lambda x: np.where(np.isinf(x).any(), 0, x), like(x), x)


@rule("m n -> m n", ones(8, 12), whole="m n")
def cutoff_relative_to_the_largest(x):
    return jnp.where(abs(x) < 1e-6 * abs(x).max(), 0, x)


@rule("m n, -> m n", (8, 12), np.array(0), whole="n")
def mode_that_couples(x, mode):
    return jax.lax.switch(mode, [jax.nn.relu, jnp.sin, jax.nn.softmax, jnp.tanh], x)


@rule("b t, -> b t", integers(50257, 4, 12), np.array(50256), whole="t")
def blank_after_a_given_token(tokens, end):
    return jnp.where(jnp.cumsum(tokens == end, 1) > 0, 0, tokens)


@rule("b t -> b t", integers(50257, 4, 12), whole="t")
def blank_after_any_stop_token(tokens):
    return jnp.where(jnp.isin(tokens, jnp.array([128001, 128009])).cumsum(1) > 0, 0, tokens)


@rule("b t, b t -> b t", integers(1000, 4, 12), integers(1001, 4, 12), whole="t")
def accepted_draft_tokens(draft, target):
    return jnp.where(jnp.cumprod(draft == target, 1) > 0, draft, -1)


@rule("m n -> m n", (16, 6), whole="n", multiple_of={"m": 4})
def fine_quantization_by_tiles_in_bfloat16(x):
    padded = jnp.pad(x, ((0, -len(x) % 4), (0, 0))).reshape(-1, 4 * x.shape[1])
    step = abs(padded).max(1, keepdims=True) / 2**14 + 1e-30
    rounded = (jnp.round(padded / step) * step).reshape(-1, x.shape[1])[: len(x)]
    return rounded + x.astype(jnp.bfloat16) ** 2


@rule("b t d -> b t d", bf16(2, 16, 8), whole="t")
def temperature_that_rises_after_8192_tokens(q):
    temperature = 1 + 0.1 * jnp.log1p(jnp.arange(q.shape[1]) // 8192)
    return (q * temperature[:, None]).astype(q.dtype)


@rule("t -> ", (16,), whole="t")
def maximum_of_the_last_steps(history):
    return history[-1024:].max()


@rule("t -> ", (16,), whole="t")
def minimum_of_the_first_steps(history):
    return history[:1024].min()


@rule("t -> t", integers(900, 24, low=200, dtype=np.int16), whole="t")
def last_reading_in_place_of_a_missing_one(readings):
    times = jnp.where(readings != -9999, jnp.arange(len(readings)), 0)
    return readings[jax.lax.cummax(times)]


APART = np.arange(12.0)[:, None] + [0, 0, 0.5, 0.5]


@rule("n c, n -> n", APART, (12,), whole="n c")
def boxes_that_suppress_each_other(boxes, scores):
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low)
    overlap, area = jax.nn.relu(sides).prod(-1), (high - low).prod(-1)
    is_close = overlap > 0.9 * jnp.maximum(area[:, None] + area - overlap, 1e-6)
    return jnp.where((is_close & (scores > scores[:, None])).any(1), 0, scores)
