"""Chooses a local kernel: the one that the caller names, or else one for each platform."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from shardwise.ops.attention.kernels.arrays import Tree, match_varying_axes
from shardwise.ops.attention.kernels.base import Attended, BackwardInputs, Block, Gradients, Kernel
from shardwise.ops.attention.kernels.cpu import CpuKernel
from shardwise.ops.attention.kernels.cudnn import CudnnKernel
from shardwise.ops.attention.kernels.portable import IsolatingKernel, PortableKernel
from shardwise.ops.attention.kernels.splash import SplashKernel

Implementation = Literal["xla", "cpu", "cudnn"]
KERNELS: dict[Implementation, type[Kernel]] = {
    "xla": PortableKernel,
    "cpu": CpuKernel,
    "cudnn": CudnnKernel,
}


def choose(name: Implementation | None, query: jax.Array, **options: Any) -> tuple[Kernel, ...]:
    """The default kernel, followed by those that replace it on their own platforms."""
    if name is not None:
        KERNELS[name].require(query)
        return (KERNELS[name](**options),)
    kinds: list[type[Kernel]] = [SplashKernel, *KERNELS.values()]
    special = [kind for kind in kinds if kind.platform and kind.usable(query)]
    return PortableKernel(**options), *(kind(**options) for kind in special)


# Jitted so that the platform is that of the operands. An eager call would take JAX's default one.
@functools.partial(jax.jit, static_argnums=0)
def forward(kernels: tuple[Kernel, ...], block: Block) -> Attended:
    return _run(kernels, lambda kernel: kernel.forward, block)


@functools.partial(jax.jit, static_argnums=0)
def backward(kernels: tuple[Kernel, ...], block: Block, inputs: BackwardInputs) -> Gradients:
    return _run(kernels, lambda kernel: kernel.backward, block, inputs)


def _run(
    kernels: tuple[Kernel, ...], method: Callable[[Kernel], Callable[..., Tree]], *operands: object
) -> Tree:
    default, *others = kernels
    special = {kernel.platform: method(kernel) for kernel in others if kernel.platform}
    if not default.isolates:
        plain = method(PortableKernel(**vars(default)))
        return by_platform(operands, plain, method(default), special)

    isolating = method(IsolatingKernel(**vars(default)))

    def isolated(fast: Callable[..., Tree]) -> Callable[..., Tree]:
        """What leaks is always a NaN. So results with none are right, and nearly all have none."""

        def run(*operands: object) -> Tree:
            results = fast(*operands)
            has_nan = jnp.isnan(sum(x.sum() for x in jax.tree.leaves(results)))
            return lax.cond(_in_any_example(has_nan), lambda: isolating(*operands), lambda: results)

        return run

    special = {platform: isolated(fast) for platform, fast in special.items()}
    return by_platform(operands, isolating, isolated(method(default)), special)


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
    return chosen(*match_varying_axes(operands))
