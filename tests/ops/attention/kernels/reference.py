"""Attention written out in NumPy at float64, with the local kernels' interface."""

import functools

import numpy as np

_einsum = functools.partial(np.einsum, optimize=True)


def _wide(x):
    return np.asarray(x).astype(np.float64)


def _repeat(x, query):
    return np.repeat(_wide(x), query.shape[2] // x.shape[2], axis=2)


def _products(query, key, scale, soft_cap):
    products = scale * _einsum("btnh,bsnh->bnts", _wide(query), _repeat(key, query))
    return products if soft_cap is None else soft_cap * np.tanh(products / soft_cap)


def _scores(
    query,
    key,
    scale,
    bias=None,
    mask=None,
    query_lengths=None,
    key_lengths=None,
    query_offset=0,
    key_offset=0,
    causal=False,
    window=None,
    query_segments=None,
    key_segments=None,
    soft_cap=None,
):
    scores = _products(query, key, scale, soft_cap)
    i = query_offset + np.arange(query.shape[1])[:, None]
    j = key_offset + np.arange(key.shape[1])
    visible = np.ones(scores.shape, bool)
    if bias is not None:
        scores += _wide(bias)
    if mask is not None:
        visible &= mask
    if query_lengths is not None:
        visible &= i < query_lengths[:, None, None, None]
    if key_lengths is not None:
        visible &= j < key_lengths[:, None, None, None]
    if query_segments is not None:
        visible &= query_segments[:, None, :, None] == key_segments[:, None, None]
    if causal:
        visible &= j <= i
    if window is not None:
        visible &= (i - window[0] <= j) & (j <= i + window[1])
    return np.where(visible, scores, -np.inf)


def _weights(scores, lse):
    return np.exp(scores - np.where(lse == -np.inf, 0, lse).swapaxes(1, 2)[..., None])


def forward(query, key, value, **options):
    scores = _scores(query, key, **options)
    lse = np.logaddexp.reduce(scores, axis=3).swapaxes(1, 2)
    return _einsum("bnts,bsnh->btnh", _weights(scores, lse), _repeat(value, query)), lse


def backward(query, key, value, lse, delta, dout, **options):
    weights = _weights(_scores(query, key, **options), _wide(lse))
    dweights = _einsum("btnh,bsnh->bnts", _wide(dout), _repeat(value, query))
    dscores = weights * (dweights - _wide(delta).swapaxes(1, 2)[..., None])

    def over_queries(tile, x):
        each_head = _einsum("bnts,btnh->bsnh", tile, _wide(x))
        return each_head.reshape(*key.shape[:3], -1, x.shape[3]).sum(3)

    dbias = None
    if (bias := options.get("bias")) is not None:
        dbias = dscores.sum(tuple(d for d in range(4) if bias.shape[d] == 1), keepdims=True)
    if cap := options.get("soft_cap"):
        dscores = dscores * (1 - (_products(query, key, options["scale"], cap) / cap) ** 2)
    dq = options["scale"] * _einsum("bnts,bsnh->btnh", dscores, _repeat(key, query))
    return dq, options["scale"] * over_queries(dscores, query), over_queries(weights, dout), dbias
