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
from shardwise.partitioning.rule.rule import Rule, RuleOfPartialSums
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.known import cotangent_sharding
from shardwise.shardings.specs import Axes

OutShardings = tuple[NamedSharding | None, NamedSharding | None]  # of the output and the lse
_Saved = tuple[Operands, Residuals, jax.Array | None]  # the last is the bias, if differentiated

_QUERIES, _KEYS, _VALUES = "b t (h r) d", "b s (h k) d", "b s (h k) e"
_OUT, _ROWS = "b t (h r) e", "b t (h r)"

# For `jax.checkpoint` policies. The correction is a part of the log-sum-exp.
_RESIDUAL_NAMES = "shardwise_attention_out", "shardwise_attention_lse", "shardwise_attention_lse"


def _scores_pattern(shape: tuple[int, ...], name: str) -> str:
    """The rule's pattern for a bias or mask. Its keys and its dimensions of size 1 stay whole."""
    factors = zip(("b", "(h r)", "t", f"{name}_keys"), shape, strict=True)
    return " ".join(f"{name}{i}" if size == 1 else f for i, (f, size) in enumerate(factors))


def _rule(x: Operands, options: Options, residuals: list[str], results: list[str]) -> Rule:
    """Each result is summed over the split factors that it lacks."""
    operands = [_QUERIES, _KEYS, _VALUES]
    scores = {"bias": x.bias, "mask": x.mask}
    operands += [_scores_pattern(a.shape, name) for name, a in scores.items() if a is not None]
    operands += ["b" for lengths in (x.query_lengths, x.key_lengths) if lengths is not None]
    operands += [] if x.query_segments is None else ["b t", "b s"]
    return RuleOfPartialSums(
        f"{', '.join(operands + residuals)} -> {', '.join(results)}",
        reduction_factors=("b", "t", "h", "r", "s"),
        need_replication_factors=("k", "d", "e"),
        permutation_factors=("t", "s"),
        share_axes=[("t", "s")],
        sizes={"h": options.head_groups},
    )


def _forward_rule(x: Operands, options: Options) -> Rule:
    return _rule(x, options, [], [_OUT, _ROWS, _ROWS])


def _backward_rule(
    x: Operands, options: Options, residuals: object, dout: object, delta: object
) -> Rule:
    results = [_QUERIES, _KEYS, _VALUES]
    if shape := options.dbias_shape:
        results.append(_scores_pattern(shape, "bias"))
    return _rule(x, options, [_OUT, _ROWS, _ROWS, _OUT, _ROWS], results)


def _with_own_key_heads(x: Operands, axes: Axes) -> tuple[Operands, jax.Array | None]:
    """The block with the key heads that its query heads read, and their indices if they differ."""
    if not axes or x.key.shape[2] == 1:
        return x, None
    indices = heads.key_heads_of_runs(x.query.shape[2], x.key.shape[2], axes)
    return x._replace(key=x.key[:, :, indices], value=x.value[:, :, indices]), indices


@builtin(_forward_rule, static_argnames=("options",))
@standard_promotion()
def attention_forward(x: Operands, options: Options, mesh_axes: Mapping[str, Axes]) -> Residuals:
    schedule = make_schedule(x, options, mesh_axes["t"], mesh_axes["s"])
    return ring.forward(_with_own_key_heads(x, mesh_axes["r"])[0], options, schedule)


@builtin(_backward_rule, static_argnames=("options",))
@standard_promotion()
def attention_backward(
    x: Operands,
    options: Options,
    residuals: Residuals,
    dout: jax.Array,
    delta: jax.Array,
    mesh_axes: Mapping[str, Axes],
) -> Arrays:
    schedule = make_schedule(x, options, mesh_axes["t"], mesh_axes["s"])
    block, indices = _with_own_key_heads(x, mesh_axes["r"])
    dquery, dkey, dvalue, dbias = ring.backward(block, options, schedule, residuals, dout, delta)
    if indices is not None:
        pairs = (x.key, dkey), (x.value, dvalue)
        dkey, dvalue = (jnp.zeros(a.shape, g.dtype).at[:, :, indices].add(g) for a, g in pairs)
    return (dquery, dkey, dvalue) if dbias is None else (dquery, dkey, dvalue, dbias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def attend(x: Operands, options: Options, out_shardings: OutShardings) -> Arrays:
    """The output and the log-sum-exp."""
    return _forward(x, options, out_shardings)[:2]


def _forward(x: Operands, options: Options, out_shardings: OutShardings) -> Residuals:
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
    # Here, so that `out` need not move to where the keys are.
    delta = (dout.astype(residuals.lse.dtype) * residuals.out.astype(residuals.lse.dtype)).sum(-1)
    if dlse is not None:
        delta -= typed_as(dlse, jax.typeof(delta))
    primals = [x.query, x.key, x.value] + ([] if bias is None else [bias])
    types = [jax.typeof(primal).to_ct_aval() for primal in primals]
    out_shardings = list(map(cotangent_sharding, primals))
    options = options._replace(dbias_shape=None if bias is None else bias.shape)
    gradients = attention_backward(x, options, residuals, dout, delta, out_sharding=out_shardings)
    # With Auto axes in the mesh, `cotangent_sharding` gives None, yet the Explicit axes must match.
    pairs = zip(gradients, types, strict=True)
    return (Operands(*(typed_as(g.astype(type_.dtype), type_) for g, type_ in pairs)),)


attend.defvjp(_attend_fwd, _attend_bwd, symbolic_zeros=True)
