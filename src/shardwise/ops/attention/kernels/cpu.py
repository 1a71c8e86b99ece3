"""The local kernel for CPUs: XLA FFI calls into the C++ in `cpp/`."""

import functools
import threading
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardwise.ops.attention.kernels import build
from shardwise.ops.attention.kernels.base import BackwardInputs, Gradients, Kernel
from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.kernels.softmax import Attended
from shardwise.partitioning.tracing.context import exporting

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

_TARGETS = ("attention_forward", "attention_backward", "paged_attention")
_ABSENT = (0,)  # the shape that stands for no bias, mask, segment ids or dbias
_CURE = "Install g++ or clang++, or name a C++17 compiler in the environment variable CXX."
_first_use = threading.Lock()


@functools.cache
def _register() -> str | None:
    """Builds and registers the handlers, once. Returns None, or the reason that it failed."""
    try:
        library = build.load()
    except build.BuildError as error:
        return str(error)
    for target in _TARGETS:
        handler = jax.ffi.pycapsule(getattr(library, f"shardwise_{target}"))
        jax.ffi.register_ffi_target(f"shardwise_{target}", handler, platform="cpu")
    return None


def _failure() -> str | None:
    with _first_use:
        return _register()


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"Shardwise cannot build its CPU attention kernel, so a slower one in plain JAX runs "
        f"instead: {failure}. {_CURE}",
        RuntimeWarning,
        stacklevel=1,
    )


def call(
    target: str, operands: Sequence[jax.Array], shapes: Sequence[tuple[int, ...]], options: Options
) -> Sequence[jax.Array]:
    """Calls a handler that gives float32 results of these shapes."""
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    # "sequential", since the other methods would copy whichever operands are not batched.
    handler = jax.ffi.ffi_call(f"shardwise_{target}", types, vmap_method="sequential")
    scale, soft_cap = np.float32(options.scale), np.float32(options.soft_cap or 0)
    return handler(*operands, scale=scale, soft_cap=soft_cap)


class CpuKernel(Kernel):
    """`implementation="cpu"`: compiled on first use, for float32 and 16-bit floats."""

    platform = "cpu"

    @staticmethod
    def usable(query: jax.Array) -> bool:
        """Warns once if the only obstacle is that the C++ library cannot be built."""
        if query.dtype not in DTYPES or exporting.get():
            return False
        failure = _failure()
        if failure and jax.default_backend() == "cpu":
            _warn_once(failure)
        return not failure

    @staticmethod
    def require(query: jax.Array) -> None:
        if query.dtype not in DTYPES:
            raise ValueError(
                f'implementation="cpu" takes float32, bfloat16 or float16, not {query.dtype}. '
                "Leave implementation out to get a kernel that takes it."
            )
        if failure := _failure():
            raise RuntimeError(f'implementation="cpu" cannot be built: {failure}. {_CURE}')

    def forward(self, block: Operands) -> Attended:
        shapes = [block.out_shape, block.query.shape[:3], block.query.shape[:3]]
        return Attended(*call("attention_forward", self._buffers(block), shapes, self.options))

    def backward(self, block: Operands, inputs: BackwardInputs) -> Gradients:
        bias = block.bias if self.options.dbias_shape else None
        shapes = [_ABSENT if x is None else x.shape for x in (*block[:3], bias)]
        operands = [*self._buffers(block), inputs.lse, inputs.delta, inputs.dout]
        dq, dk, dv, dbias = call("attention_backward", operands, shapes, self.options)
        return dq, dk, dv, None if bias is None else dbias

    def _buffers(self, block: Operands) -> list[jax.Array]:
        if block.bias is not None and block.bias.dtype not in DTYPES:
            block = block._replace(bias=block.bias.astype(jnp.float32))
        arrays = *block[:5], block.band(self.options), block.query_segments, block.key_segments
        return [jnp.zeros(_ABSENT, jnp.float32) if x is None else x for x in arrays]
