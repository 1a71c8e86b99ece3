"""Attention's forward and backward passes as two partitioned ops, joined by a `custom_vjp`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import NamedSharding

from shardwise.ops.attention import heads, ring
from shardwise.ops.attention.kernels.base import Arrays
from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.ring import Residuals
from shardwise.ops.attention.ring_schedule import make_schedule
from shardwise.ops.promotion import standard_promotion
from shardwise.partitioning.partitioned import builtin
from shardwise.partitioning.rule.rule import Rule
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.known import cotangent_sharding
from shardwise.shardings.specs import Axes

OutShardings = tuple[NamedSharding | None, NamedSharding | None]  # of the output and the lse
_Saved = tuple[Operands, Residuals, jax.Array | None]  # the last is the bias, if differentiated

_QUERIES, _KEYS, _VALUES = "b t (h r) d", "b s h d", "b s h e"
_OUT, _ROWS = "b t (h r) e", "b t (h r)"

# For `jax.checkpoint` policies. The correction is a part of the log-sum-exp.
_RESIDUAL_NAMES = "shardwise_attention_out", "shardwise_attention_lse", "shardwise_attention_lse"


def _scores_pattern(shape: tuple[int, ...], name: str) -> str:
    """The rule's pattern for a bias or mask. Its keys and its dimensions of size 1 stay whole."""
    factors = zip(("b", "(h r)", "t", f"{name}_keys"), shape, strict=True)
    return " ".join(f"{name}{i}" if size == 1 else f for i, (f, size) in enumerate(factors))


def _rule(x: Operands, residuals: list[str], results: list[str], summed: list[str]) -> Rule:
    operands = [_QUERIES, _KEYS, _VALUES]
    scores = {"bias": x.bias, "mask": x.mask}
    operands += [_scores_pattern(a.shape, name) for name, a in scores.items() if a is not None]
    operands += ["b" for lengths in (x.query_lengths, x.key_lengths) if lengths is not None]
    operands += [] if x.query_segments is None else ["b t", "b s"]
    return Rule(
        f"{', '.join(operands + residuals)} -> {', '.join(results)}",
        reduction_factors=summed,
        need_replication_factors=("r", "d", "e"),
        permutation_factors=("t", "s"),
        share_axes=[("t", "s")],
    )


def _forward_rule(x: Operands, options: Options) -> Rule:
    return _rule(x, [], [_OUT, _ROWS, _ROWS], [])


def _backward_rule(
    x: Operands, options: Options, residuals: Residuals, dout: object, dlse: object
) -> Rule:
    results, summed = [_QUERIES, _KEYS, _VALUES], []
    if shape := options.dbias_shape:
        results.append(_scores_pattern(shape, "bias"))
        summed = [factor for factor, size in zip("bh", shape, strict=False) if size == 1]
    cotangents = [_OUT] if dlse is None else [_OUT, _ROWS]
    return _rule(x, [_OUT, _ROWS, _ROWS, *cotangents], results, summed)


@builtin(_forward_rule, static_argnames=("options",))
@standard_promotion()
def attention_forward(x: Operands, options: Options, mesh_axes: Mapping[str, Axes]) -> Residuals:
    schedule = make_schedule(x, options, mesh_axes["t"], mesh_axes["s"])
    return ring.forward(heads.drop_repeats(x, options.repeats), options, schedule)


@builtin(_backward_rule, static_argnames=("options",))
@standard_promotion()
def attention_backward(
    x: Operands,
    options: Options,
    residuals: Residuals,
    dout: jax.Array,
    dlse: jax.Array | None,
    mesh_axes: Mapping[str, Axes],
) -> Arrays:
    schedule = make_schedule(x, options, mesh_axes["t"], mesh_axes["s"])
    block = heads.drop_repeats(x, options.repeats)
    dquery, dkey, dvalue, dbias = ring.backward(block, options, schedule, residuals, dout, dlse)
    dkey, dvalue = (heads.pad_repeats(gradient, x.key.shape[2]) for gradient in (dkey, dvalue))
    return (dquery, dkey, dvalue) if dbias is None else (dquery, dkey, dvalue, dbias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def attend(x: Operands, options: Options, out_shardings: OutShardings) -> Arrays:
    """The output and the log-sum-exp."""
    return _forward(x, options, out_shardings)[:2]


def _forward(x: Operands, options: Options, out_shardings: OutShardings) -> Residuals:
    x = heads.repeat(x, options.repeats)
    return attention_forward(x, options, out_sharding=(*out_shardings, out_shardings[1]))


def _attend_fwd(x: Any, options: Options, out_shardings: OutShardings) -> tuple[Arrays, _Saved]:
    """`x` is an `Operands` with a `CustomVJPPrimal` in place of each array."""
    # The bias is as large as the scores, so its gradient is computed only when it is asked for.
    differentiated_bias = x.bias.value if x.bias is not None and x.bias.perturbed else None
    x = custom_vjp_primal_tree_values(x)
    residuals = _forward(x, options, out_shardings)
    residuals = Residuals(*map(checkpoint_name, residuals, _RESIDUAL_NAMES))
    return residuals[:2], (x, residuals, differentiated_bias)


def _attend_bwd(
    options: Options, _: OutShardings, saved: _Saved, cotangents: Arrays
) -> tuple[Operands | None]:
    x, residuals, bias = saved
    dout, dlse = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
    if not options.return_lse:
        dlse = None  # `lax.cond` and `lax.scan` may turn a symbolic zero into an array
    if dout is None and dlse is None:
        return (None,)
    dout = jnp.zeros_like(residuals.out) if dout is None else dout
    primals = [x.query, x.key, x.value] + ([] if bias is None else [bias])
    types = [jax.typeof(primal).to_ct_aval() for primal in primals]
    out_shardings = list(map(cotangent_sharding, primals))
    if options.repeats > 1:
        out_shardings[1:3] = None, None
    options = options._replace(dbias_shape=None if bias is None else bias.shape)
    arguments = heads.repeat(x, options.repeats), options, residuals, dout, dlse
    dquery, dkey, dvalue, *dbias = attention_backward(*arguments, out_sharding=tuple(out_shardings))
    dkey, dvalue = heads.add_repeats(dkey, x.key), heads.add_repeats(dvalue, x.value)
    # With Auto axes in the mesh, `cotangent_sharding` gives None, yet the Explicit axes must match.
    pairs = zip([dquery, dkey, dvalue, *dbias], types, strict=True)
    return (Operands(*(typed_as(g.astype(type_.dtype), type_) for g, type_ in pairs)),)


attend.defvjp(_attend_fwd, _attend_bwd, symbolic_zeros=True)
