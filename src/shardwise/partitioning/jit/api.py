"""`jit`: `jax.jit`, with the partitioning of custom ops settled before XLA runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardwise import _compat
from shardwise.partitioning.jit.call_sites import with_call_sites
from shardwise.partitioning.jit.two_passes import in_two_passes
from shardwise.partitioning.tracing.context import request_sw_jit
from shardwise.partitioning.tracing.jaxprs import evaluate


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, but each custom op on Auto axes becomes a `shard_map`, with no callback.

    Under `jax.jit`, XLA calls back into Python to partition such an op. The TPU's compiler cannot,
    and neither can an exported program. `sw.jit` runs Shardy's propagation itself, reads the
    shardings around each call, and lowers the call with them. It does so for Shardwise's ops and
    for hand-written `custom_partitioning` ops, at any depth of control flow and inner jits.

    Make it the outermost transformation, with `grad` and `vmap` inside it. Inside another
    transformation it is plain `jax.jit`. It cannot see an op that another primitive creates while
    that primitive is lowered. On Explicit axes, Shardwise's ops do not need it.

    Args:
        fn: The function to compile. Without it, the result is a decorator.
        **options: Those of `jax.jit`, such as `static_argnames`, `donate_argnums` and
            `out_shardings`.

    Returns:
        A function with `lower`, `trace`, `eval_shape` and `clear_cache`, as `jax.jit`'s has.

    Example:
        >>> mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
        >>> a = jax.ShapeDtypeStruct((16, 24, 32), "c8", sharding=NamedSharding(mesh, P("x")))
        >>> exported = jax.export.export(sw.jit(sw.fftn), platforms=["tpu"])(a)
        >>> exported.mlir_module().count("stablehlo.all_to_all")
        1
    """
    if fn is None:
        return functools.partial(jit, **options)
    plain: Any = jax.jit(fn, **options)
    static = _compat.static_arguments(plain)
    with_sites = _WITH_SITES.setdefault(fn, {}).setdefault(static, _WithSites(fn, *static))
    rewritten: Any = jax.jit(with_sites, **options)

    def on_cache_miss(*args: Any, **kwargs: Any) -> Any:
        if _compat.is_tracing():
            request_sw_jit()
            return _compat.call_uncached(plain, args, kwargs)
        with in_two_passes(rewritten.trace(*args, **kwargs)):
            return _compat.call_uncached(rewritten, args, kwargs)

    def trace(*args: Any, **kwargs: Any) -> Traced:
        return Traced(plain.trace(*args, **kwargs), rewritten.trace(*args, **kwargs))

    def clear_cache() -> None:
        plain.clear_cache()
        rewritten.clear_cache()

    jitted = _compat.with_cache_miss(rewritten, on_cache_miss)
    vars(jitted).update(vars(plain), trace=trace, clear_cache=clear_cache)
    jitted.lower = lambda *args, **kwargs: trace(*args, **kwargs).lower()
    jitted._kept_alive = with_sites.fn()  # an earlier function that equals `fn`, as methods do
    return jitted


class Traced:
    """A `jax.stages.Traced` that lowers in two passes. Its `jaxpr` is the function's own."""

    def __init__(self, plain: jax.stages.Traced, rewritten: jax.stages.Traced):
        self._plain, self._rewritten = plain, rewritten

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def lower(
        self, *, lowering_platforms: tuple[str, ...] | None = None, **options: Any
    ) -> jax.stages.Lowered:
        with in_two_passes(self._rewritten, lowering_platforms):
            return self._rewritten.lower(lowering_platforms=lowering_platforms, **options)


class _WithSites:
    """`fn` with a call site for each custom op. It holds `fn` weakly, as JAX's caches do."""

    def __init__(self, fn: Callable[..., Any], argnums: Sequence[int], argnames: Sequence[str]):
        self.fn = weakref.ref(fn)
        self._static: dict[str, Any] = {"static_argnums": argnums, "static_argnames": argnames}
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)

    def __repr__(self) -> str:
        return repr(self.fn())

    @property
    def __wrapped__(self) -> Callable[..., Any] | None:
        """`jax.jit` reads the parameters' names from here."""
        return self.fn()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self.fn()
        assert fn is not None
        if jax.config.jax_disable_jit or not _compat.is_tracing():  # the latter to find a NaN
            return fn(*args, **kwargs)
        inlined = jax.jit(fn, **self._static, inline=_compat.INLINE)
        closed, types = jax.make_jaxpr(lambda: inlined(*args, **kwargs), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(types), evaluate(with_call_sites(closed), []))


# JAX's caches go by the function, so that `jit(fn)(x)` in a loop compiles once.
_WITH_SITES: weakref.WeakKeyDictionary[Callable[..., Any], dict[object, _WithSites]]
_WITH_SITES = weakref.WeakKeyDictionary()
