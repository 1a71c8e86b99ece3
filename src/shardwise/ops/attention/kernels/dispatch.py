"""Chooses a local kernel."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax import lax

from shardwise.ops.attention.kernels import cpu, cudnn, portable
from shardwise.ops.attention.kernels.block import Block, vary_alike

_NAMED = {"cpu": cpu, "cudnn": cudnn}
_FOR_PLATFORM = {"cpu": cpu, "cuda": cudnn}
IMPLEMENTATIONS = (None, "xla", *_NAMED)


def run(name: str, implementation: str | None, block: Block, *more: Any, **static: Any) -> Any:
    """Calls the function `name` of the kernel that `implementation` asks for."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {IMPLEMENTATIONS}, not {implementation!r}")
    default: ModuleType = portable
    special = {}
    if implementation is None:
        special = {p: kernel for p, kernel in _FOR_PLATFORM.items() if kernel.usable(block.query)}
    elif implementation != "xla":
        default = _NAMED[implementation]
        default.require(block.query)
    return _run(name, default, tuple(special.items()), tuple(static.items()), block, *more)


# Under jit the platform is that of the operands. An eager call would take JAX's default one.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    name: str,
    default: ModuleType,
    special: tuple[tuple[str, ModuleType], ...],
    static: tuple[tuple[str, Any], ...],
    *operands: Any,
) -> Any:
    def of(kernel: ModuleType) -> Callable[..., Any]:
        return functools.partial(getattr(kernel, name), **dict(static))

    return by_platform(
        operands, of(portable), of(default), **{p: of(kernel) for p, kernel in special}
    )


def by_platform(
    operands: tuple[Any, ...],
    plain: Callable[..., Any],
    default: Callable[..., Any],
    **special: Callable[..., Any],
) -> Any:
    """Calls the function for the platform being compiled for, with the derivatives of `plain`."""

    @jax.custom_jvp
    def chosen(*operands: Any) -> Any:
        if not special:
            return default(*operands)
        return lax.platform_dependent(*operands, default=default, **special)

    # A custom call has no derivative, and a gradient of a gradient asks for one.
    chosen.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return chosen(*vary_alike(operands))
