"""The ambient state under which a kernel is traced."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh

from shardwise import _compat
from shardwise.shardings.specs import AxisSizes

T = TypeVar("T")

NO_MESH = AbstractMesh((), ())

# The settings that change what a kernel computes.
_SETTINGS: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)

_cache_key = jax.make_user_context(None)

# What a lowering tells the built-in kernels that it traces.
exporting = ContextVar("exporting", default=False)  # `jax.export` refuses most custom calls
on_one_tpu = ContextVar("on_one_tpu", default=False)  # XLA cannot partition a Pallas call

# Where `check` collects the calls of `request_sw_jit`, while `jax.jit` traces and lowers.
sw_jit_requests: ContextVar[list[None] | None] = ContextVar("sw_jit_requests", default=None)


class CallContext(NamedTuple):
    """The context of an op's call. Its kernel may be traced after those `with` blocks end."""

    settings: tuple[object, ...]
    named_axes: tuple[tuple[Hashable, int], ...]  # of enclosing shard_maps and vmaps

    @classmethod
    def current(cls) -> "CallContext":
        return cls(tuple(setting.value for setting in _SETTINGS), _compat.named_axes())

    @contextmanager
    def with_settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_compat.varying_axes_unchecked())
            stack.enter_context(jax.disable_jit(False))  # or two traces would differ in form
            for setting, value in zip(_SETTINGS, self.settings, strict=True):
                stack.enter_context(setting(value))
            yield

    def make_jaxpr(
        self,
        function: Callable[[Sequence[jax.Array]], object],
        types: Sequence[jax.ShapeDtypeStruct],
        axis_sizes: AxisSizes,
        mesh: AbstractMesh = NO_MESH,
    ) -> tuple[ClosedJaxpr, Any]:
        """Traces `function` on a list of arrays. Returns the jaxpr and the types of the results.

        A kernel gets no `mesh`, or that would get into the types of the constants that a library
        such as diffrax makes while it traces.
        """
        axis_env = list(dict([*self.named_axes, *axis_sizes.items()]).items())
        abstract = jax.sharding.use_abstract_mesh(mesh)
        with self.with_settings(), _compat.without_concrete_mesh(), abstract:
            return jax.make_jaxpr(function, axis_env=axis_env, return_shape=True)(list(types))


def without_trace_caches() -> AbstractContextManager[None]:
    """Makes `jit`, `remat` and the control-flow functions run their Python functions again."""
    return _cache_key(object())


def request_sw_jit() -> bool:
    """Tells `check` that its function needs `sw.jit`. If it listens, this lowering goes unused."""
    if (requests := sw_jit_requests.get()) is not None:
        requests.append(None)
    return requests is not None


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[T]:
    before = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(before)
