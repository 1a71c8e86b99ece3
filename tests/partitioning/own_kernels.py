"""A tiled RMSNorm with a backward kernel, and a fused loss, as a user would write them."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import shardwise as sw

TILE, EPSILON = 8, 1e-6


def plain_rms_norm(x, w):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * w


def forward_tile(x, w, y, r):
    r[...] = jax.lax.rsqrt((x[...] ** 2).mean(1, keepdims=True) + EPSILON)
    y[...] = x[...] * r[...] * w[...]


def backward_tile(x, w, r, dy, dx, dw):
    normed, scaled = x[...] * r[...], dy[...] * w[...]
    dx[...] = r[...] * (scaled - normed * (scaled * normed).mean(1, keepdims=True))
    dw[...] = dy[...] * normed


def by_rows(tile_kernel, arrays, result_widths, interpret):
    rows = len(arrays[0])
    results = [jax.ShapeDtypeStruct((rows, n), arrays[0].dtype) for n in result_widths]

    def spec(array):
        if array.shape[0] == 1:
            return pl.BlockSpec(array.shape, lambda i: (0, 0))
        return pl.BlockSpec((TILE, array.shape[1]), lambda i: (i, 0))

    return pl.pallas_call(
        tile_kernel,
        results,
        grid=rows // TILE,
        in_specs=list(map(spec, arrays)),
        out_specs=list(map(spec, results)),
        interpret=interpret,
    )(*arrays)


def forward(x, w, interpret=True):
    y, r = by_rows(forward_tile, [x, w[None]], [len(w), 1], interpret)
    return y, (x, w, r[:, 0])


def backward(residuals, dy, interpret=True):
    x, w, r = residuals
    dx, dw = by_rows(backward_tile, [x, w[None], r[:, None], dy], [len(w)] * 2, interpret)
    return dx, dw.sum(0)


@sw.partitioned(
    "m n, n -> m n",
    need_replication_factors="n",
    multiple_of={"m": TILE},
    static_argnames="interpret",
)
def rms_norm(x, w, interpret=True):
    return forward(x, w, interpret)[0]


rms_norm.defvjp(forward, backward, residuals="m n, n, m")
rms_norm_for_tpu = functools.partial(rms_norm, interpret=False)


@sw.partitioned("t v, t -> t, t", reduction_factors={"v": ("logsumexp", "sum")})
def loss_terms(logits, labels, mesh_axes):
    ids = mesh_axes.offset("v") + jnp.arange(logits.shape[1])
    chosen = jnp.where(ids == labels[:, None], logits, 0)
    return jax.nn.logsumexp(logits, axis=1), chosen.sum(1)


def cross_entropy(logits, labels):
    normalizer, chosen = loss_terms(logits, labels)
    return normalizer - chosen
