"""What attention's tests share: operands, JAX's answer, and one way to compare with it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import shardwise as sw
from tests.helpers import assert_close, put, random

BATCH, QUERIES, KEYS, HEADS, FEATURES = 2, 16, 48, 12, 5
_COLLECTIVE = r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("


def operands(queries=QUERIES, keys=KEYS, heads=HEADS, key_heads=HEADS, batch=BATCH, **others):
    return {
        "query": random(batch, queries, heads, FEATURES, seed=1),
        "key": random(batch, keys, key_heads, FEATURES, seed=2),
        "value": random(batch, keys, key_heads, FEATURES, seed=3),
        **others,
    }


def random_mask(*shape):
    return random(*shape, seed=4) > -0.5


def place(arrays, mesh, query, key=None, **specs):
    """Puts the arrays on the mesh. Values follow keys, and keys follow queries, by default."""
    key = query if key is None else key
    specs = {"query": query, "key": key, "value": key, **specs}
    return {name: put(a, mesh, specs[name]) if name in specs else a for name, a in arrays.items()}


def dense(query, key, value, bias=0, mask=True, *, segment_ids=None, logits_soft_cap=None, **rest):
    """The output and the log-sum-exp, written out, with the options that JAX's attention lacks."""
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) * rest.pop("scale", query.shape[3] ** -0.5)
    if logits_soft_cap:
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap)
    t, s = np.indices(scores.shape[2:])
    left, right = rest.pop("local_window_size", (np.inf, np.inf))
    right = 0 if rest.pop("is_causal", False) else right
    mask = jnp.asarray(mask) & (t - left <= s) & (s <= t + right)
    for name, positions in [("query_seq_lengths", t), ("key_value_seq_lengths", s)]:
        if name in rest:
            mask &= positions < rest.pop(name)[:, None, None, None]
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        mask &= of_queries[:, None, :, None] == of_keys[:, None, None]
    return_lse = rest.pop("return_lse", False)
    assert not rest
    scores = jnp.where(mask, scores + bias, -0.7 * np.finfo(np.float32).max)
    out = jnp.einsum("bnts,bsnh->btnh", jnp.where(mask, jax.nn.softmax(scores), 0), value)
    return (out, jax.nn.logsumexp(scores, axis=3).mT) if return_lse else out


def reference(return_residual=False, **arguments):
    """JAX's attention, but with zeros for a query that sees no key."""
    out, residual = jax.nn.dot_product_attention(**arguments, return_residual=True)
    out = jnp.where(residual[..., None] > -1e38, out, 0)
    return (out, residual) if return_residual else out


def with_gradients(attention, **options):
    """A function from the arrays to the output, and the gradient of each floating one."""

    def differentiate(arrays):
        floating = {n: a for n, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}
        out, pull_back = jax.vjp(lambda f: attention(**arrays | f, **options), floating)
        return out, pull_back(jax.tree.map(jnp.cos, out))[0]

    return differentiate


def compile_quickly(fn, *args):
    return jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})


def run(fn, *args):
    """The results of `fn` under jit and its kinds of collective, from one compilation."""
    compiled = compile_quickly(fn, *args)
    return compiled(*args), set(re.findall(_COLLECTIVE, compiled.as_text()))


def expected(arrays, **options):
    frozen = tuple((n, a.tobytes(), a.dtype, a.shape) for n, a in jax.device_get(arrays).items())
    return _expected(frozen, tuple(options.items()))


@functools.cache  # one compilation serves every mesh and sharding
def _expected(frozen, options):
    arrays = {n: np.frombuffer(data, dtype).reshape(shape) for n, data, dtype, shape in frozen}
    return run(with_gradients(reference, **dict(options)), arrays)[0]


def assert_matches_jax(arrays, **options):
    """Checks the output and gradients under jit. Returns them and the kinds of collective."""
    results, kinds = run(with_gradients(sw.dot_product_attention, **options), arrays)
    theirs = {n: o for n, o in options.items() if n not in ("out_sharding", "implementation")}
    assert_close(results, expected(arrays, **theirs))
    return results, kinds


def forward(**options):
    return jax.jit(lambda arrays: sw.dot_product_attention(**arrays, **options))
