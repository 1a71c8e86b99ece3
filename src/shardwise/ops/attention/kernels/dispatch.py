"""Runs a local kernel on a block: the one that the caller names, or else one for each platform."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from shardwise.ops.attention.kernels.base import Arrays, BackwardInputs, Gradients, Kernel, Tree
from shardwise.ops.attention.kernels.cpu import CpuKernel
from shardwise.ops.attention.kernels.cudnn import CudnnKernel
from shardwise.ops.attention.kernels.operands import Implementation, Operands, Options
from shardwise.ops.attention.kernels.portable import IsolatingKernel, PortableKernel, zero_gradients
from shardwise.ops.attention.kernels.softmax import Attended
from shardwise.ops.attention.kernels.splash import SplashKernel

KERNELS: dict[Implementation, type[Kernel]] = {
    "xla": PortableKernel,
    "cpu": CpuKernel,
    "cudnn": CudnnKernel,
}


def forward(block: Operands, options: Options) -> Attended:
    if not (block.query.size and block.key.size):
        return Attended.fully_masked(block.query, block.value)
    return _run(_choose(block.query, options), options, block)


def backward(block: Operands, options: Options, inputs: BackwardInputs) -> Gradients:
    if not (block.query.size and block.key.size):
        return zero_gradients(block, options)
    return _run(_choose(block.query, options), options, block, inputs)


def _choose(query: jax.Array, options: Options) -> tuple[type[Kernel], ...]:
    """The default kernel, followed by those that replace it on their own platforms."""
    if options.implementation is not None:
        KERNELS[options.implementation].require(query)
        return (KERNELS[options.implementation],)
    kinds: list[type[Kernel]] = [SplashKernel, *KERNELS.values()]
    return PortableKernel, *(kind for kind in kinds if kind.platform and kind.usable(query))


# Jitted so that a ring's loop and its last step share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    kinds: tuple[type[Kernel], ...], options: Options, block: Operands, *inputs: BackwardInputs
) -> Attended | Gradients:
    """The backward pass if there are `inputs`, and otherwise the forward pass."""

    def pass_of(kind: type[Kernel]) -> Callable[..., Attended | Gradients]:
        return kind(options).backward if inputs else kind(options).forward

    segments = jax.tree.leaves((block.query_segments, block.key_segments))
    if segments and segments[0].dtype == jnp.int64:
        query_ids, key_ids = jax.vmap(_ranks)(*segments)
        block = block._replace(query_segments=query_ids, key_segments=key_ids)
    plain, passes = pass_of(PortableKernel), list(map(pass_of, kinds))
    # A NaN must not pass a segment's edge, a mask or a length.
    if segments or jax.tree.leaves((block.mask, block.query_lengths, block.key_lengths)):
        plain = pass_of(IsolatingKernel)
        passes = [functools.partial(_retry_on_nan, fast, plain) for fast in passes]
    special = {str(kind.platform): f for kind, f in zip(kinds[1:], passes[1:], strict=True)}
    return by_platform((block, *inputs), plain, passes[0], special)


def _ranks(query_ids: jax.Array, key_ids: jax.Array) -> Arrays:
    """Ids in int32 that are equal where these are. A cast could make two different ones equal."""
    ids = jnp.concatenate([query_ids, key_ids])
    ranks = jnp.searchsorted(jnp.sort(ids), ids).astype(jnp.int32)
    return ranks[: len(query_ids)], ranks[len(query_ids) :]


def _retry_on_nan(fast: Callable[..., Tree], slow: Callable[..., Tree], *operands: object) -> Tree:
    """What leaks is always a NaN. So results with none are right, and nearly all have none."""
    results = fast(*operands)
    has_nan = jnp.isnan(sum(x.sum() for x in jax.tree.leaves(results)))
    return lax.cond(_in_any_example(has_nan), lambda: slow(*operands), lambda: results)


@custom_vmap
def _in_any_example(flag: jax.Array) -> jax.Array:
    """One flag for all of a `vmap`, under which a `cond` on a flag for each runs both branches."""
    return flag


_in_any_example.def_vmap(lambda size, batched, flags: (_in_any_example(flags.any()), False))


def by_platform(
    operands: tuple[object, ...],
    plain: Callable[..., Tree],
    default: Callable[..., Tree],
    special: Mapping[str, Callable[..., Tree]],
) -> Tree:
    """Calls `special[platform]`, or else `default`. Derivatives are always those of `plain`."""

    @jax.custom_jvp
    def chosen(*operands: object) -> Tree:
        if not special:
            return default(*operands)
        return lax.platform_dependent(*operands, default=default, **special)

    # A custom call has no derivative, and a gradient of a gradient asks for one.
    chosen.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return chosen(*operands)
