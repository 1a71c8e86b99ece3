"""Attention's forward and backward passes as two partitioned ops, joined by a `custom_vjp`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import NamedSharding

from shardwise.ops.attention import heads, ring
from shardwise.ops.attention.ring import Operands, Options, Saved
from shardwise.ops.promotion import standard_promotion
from shardwise.partitioning.partitioned import partitioned
from shardwise.partitioning.rule import Rule
from shardwise.shardings.known import known_sharding
from shardwise.shardings.specs import Axes, to_spec

Wishes = tuple[NamedSharding | None, NamedSharding | None]

_QUERIES, _KEYS, _ROWS = "b t (h g) d", "b s h d", "b t (h g)"


def _scores(array: Any, name: str) -> str:
    """The pattern of a bias or mask. Its keys, and what it broadcasts along, are never split."""
    factors = zip(("b", "(h g)", "t", f"{name}_keys"), array.shape, strict=True)
    return " ".join(f"{name}{i}" if size == 1 else f for i, (f, size) in enumerate(factors))


def _rule(x: Operands, saved: list[str], results: list[str], summed: list[str]) -> Rule:
    operands = [_QUERIES, _KEYS, _KEYS]
    operands += [_scores(a, n) for a, n in [(x.bias, "bias"), (x.mask, "mask")] if a is not None]
    operands += ["b" for lengths in (x.query_lengths, x.key_lengths) if lengths is not None]
    return Rule(
        f"{', '.join(operands + saved)} -> {', '.join(results)}",
        reduction_factors=summed,
        need_replication_factors=("g", "d"),
        permutation_factors=("t", "s"),
    )


def _forward_rule(x: Operands, options: Options, repeats: int) -> Rule:
    return _rule(x, [], [_QUERIES, _ROWS, _ROWS], [])


def _backward_rule(
    x: Operands, saved: Any, dout: Any, options: Options, repeats: int, dbias_shape: Any
) -> Rule:
    results, summed = [_QUERIES, _KEYS, _KEYS], []
    if dbias_shape is not None:
        results.append(_scores(x.bias, "bias"))
        summed = [factor for factor, size in zip("bh", dbias_shape, strict=False) if size == 1]
    return _rule(x, [_QUERIES, _ROWS, _ROWS, _QUERIES], results, summed)


@partitioned(_forward_rule, static_argnames=("options", "repeats"))
@standard_promotion()
def attention_forward(
    x: Operands, options: Options, repeats: int, *, mesh_axes: Mapping[str, Axes]
) -> Saved:
    x = x._replace(key=heads.distinct(x.key, repeats), value=heads.distinct(x.value, repeats))
    return ring.forward(x, options, mesh_axes["t"], mesh_axes["s"])


@partitioned(_backward_rule, static_argnames=("options", "repeats", "dbias_shape"))
@standard_promotion()
def attention_backward(
    x: Operands,
    saved: Saved,
    dout: jax.Array,
    options: Options,
    repeats: int,
    dbias_shape: tuple[int, ...] | None,
    *,
    mesh_axes: Mapping[str, Axes],
) -> tuple[jax.Array, ...]:
    local_heads = x.key.shape[2]
    x = x._replace(key=heads.distinct(x.key, repeats), value=heads.distinct(x.value, repeats))
    axes = mesh_axes["t"], mesh_axes["s"]
    dquery, dkey, dvalue, dbias = ring.backward(x, saved, dout, options, *axes, dbias_shape)
    dkey, dvalue = heads.spread(dkey, local_heads), heads.spread(dvalue, local_heads)
    return (dquery, dkey, dvalue) if dbias is None else (dquery, dkey, dvalue, dbias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def attend(
    x: Operands, options: Options, repeats: int, wishes: Wishes
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, sharded as wished. No gradient flows through the second."""
    return _forward(x, options, repeats, wishes)[:2]


def _forward(x: Operands, options: Options, repeats: int, wishes: Wishes) -> Saved:
    for_each = wishes[0], wishes[1], wishes[1]
    return attention_forward(_repeated(x, repeats), options, repeats, out_sharding=for_each)


def _attend_and_save(x: Any, options: Options, repeats: int, wishes: Wishes) -> Any:
    # The bias is as large as the scores, so its gradient is computed only when it is asked for.
    differentiated_bias = x.bias.value if x.bias is not None and x.bias.perturbed else None
    x = custom_vjp_primal_tree_values(x)
    saved = _forward(x, options, repeats, wishes)
    return saved[:2], (x, saved, differentiated_bias)


def _pull_back(options: Options, repeats: int, _: Wishes, kept: Any, cotangents: Any) -> Any:
    x, saved, bias = kept
    dout = cotangents[0]
    if isinstance(dout, SymbolicZero):
        return (None,)
    primals = [x.query, x.key, x.value] + ([] if bias is None else [bias])
    wishes = [known_sharding(primal) for primal in primals]
    if repeats > 1:
        wishes[1:3] = None, None
    dquery, dkey, dvalue, *dbias = attention_backward(
        _repeated(x, repeats),
        saved,
        dout,
        options,
        repeats,
        None if bias is None else bias.shape,
        out_sharding=tuple(wishes),
    )
    dkey, dvalue = heads.add_repeats(dkey, x.key), heads.add_repeats(dvalue, x.value)
    gradients = list(map(_typed_like, [dquery, dkey, dvalue, *dbias], primals))
    return (Operands(*gradients, *[None] * (len(x) - len(gradients))),)


attend.defvjp(_attend_and_save, _pull_back, symbolic_zeros=True)


def _repeated(x: Operands, repeats: int) -> Operands:
    return x._replace(key=heads.repeat(x.key, repeats), value=heads.repeat(x.value, repeats))


def _typed_like(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    """On a mesh with Auto axes too, no wish was made, but the Explicit ones must still match."""
    found, spec = jax.typeof(gradient).sharding, jax.typeof(primal).sharding.spec
    gradient = gradient.astype(primal.dtype)
    if to_spec(found.spec, primal.ndim) == to_spec(spec, primal.ndim):
        return gradient
    return jax.sharding.reshard(gradient, found.update(spec=spec))
