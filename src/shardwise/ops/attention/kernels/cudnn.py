"""The local kernel for NVIDIA GPUs: cuDNN's fused attention, through JAX.

It has not been run on a GPU. Its tests lower it for CUDA, and run it with a stand-in for cuDNN;
the suite that all the kernels share runs the real thing wherever there is a GPU.

So cuDNN is given only the plain cases: a block that it `_takes`, and that is wholly visible or is
square and causal. The portable kernel takes every other block, also when the caller has named
cuDNN, since a block's lengths depend on the mesh.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from shardwise import _compat
from shardwise.ops.attention.kernels.base import Arrays, BackwardInputs, Gradients, Kernel, Tree
from shardwise.ops.attention.kernels.operands import Operands
from shardwise.ops.attention.kernels.portable import PortableKernel
from shardwise.ops.attention.kernels.softmax import Attended
from shardwise.partitioning.tracing.context import exporting


def _capabilities() -> list[float]:
    """The compute capability of each GPU that cuDNN can be called on."""
    devices = jax.local_devices(backend="cuda") if _compat.has_cudnn() else []
    return [float(device.compute_capability) for device in devices]


def _may_give_nan(block: Operands) -> bool:
    """Whether cuDNN's backward pass may leave the padding of its last tile of keys unmasked.

    The queries' gradient is then NaN where the log-sum-exp is below -88.7. cuDNN 9.26 is said to
    mend it (NVIDIA/cudnn-frontend#628), but we have not seen that, so every version is kept away.
    """
    return block.key.shape[1] % 128 == 64 and 9.0 in _capabilities()


def _obstacle(query: jax.Array) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, not {query.dtype}"
    if query.shape[3] % 8 or query.shape[3] > 128:
        return f"takes a head size that is a multiple of 8 up to 128, not {query.shape[3]}"
    if min(_capabilities(), default=0) < 8:
        return "needs JAX's CUDA plugin and a GPU of compute capability 8.0 or later"
    return None


def _branch_index(band: Sequence[jax.Array | int], t: int, s: int) -> jax.Array | int:
    """0 for the portable kernel, 1 for cuDNN with no mask, and 2 for cuDNN's causal mask."""
    queries, keys, lowest, highest = band  # integers, or arrays with an entry for each sequence
    open_below = (queries == t) & (keys == s) & (lowest <= 1 - t)
    return open_below * ((highest >= s - 1) + 2 * ((highest == 0) & (t == s)))


def _call(*arrays: jax.Array, scale: float, causal: bool) -> Arrays:
    """Either of cuDNN's passes. Under `vmap` it is still one call, with a larger batch."""

    @custom_vmap
    def call(*arrays: jax.Array) -> Arrays:
        return tuple(_compat.cudnn_attention(*arrays, scale=scale, causal=causal))

    @call.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[Arrays, object]:
        pairs = zip(arrays, batched, strict=True)
        stacks = [x if is_batched else lax.broadcast(x, [size]) for x, is_batched in pairs]
        results = call(*(lax.collapse(x, 0, 2) for x in stacks))
        leading = stacks[0].shape[:2]
        return tuple(x.reshape(*leading, *x.shape[1:]) for x in results), (True,) * len(results)

    return call(*arrays)


def _output_for(delta: jax.Array, dout: jax.Array) -> jax.Array:
    """The multiple of `dout` for which `(dout * out).sum(-1)` is `delta`.

    cuDNN uses the output for that sum only, and the ring does not pass the real one around.
    """
    dout = dout.astype(jnp.float32)
    peak = jnp.abs(dout).max(3, keepdims=True)  # dividing by it keeps the squares in range
    unit = dout / jnp.where(peak == 0, 1, peak)
    norm = (dout * unit).sum(3, keepdims=True)
    return unit * (delta[..., None] / jnp.where(norm == 0, 1, norm))


class CudnnKernel(Kernel):
    """`implementation="cudnn"`: for 16-bit floats, and head sizes up to 128."""

    platform = "cuda"

    @staticmethod
    def usable(query: jax.Array) -> bool:
        return _obstacle(query) is None and not exporting.get()

    @staticmethod
    def require(query: jax.Array) -> None:
        if obstacle := _obstacle(query):
            raise ValueError(
                f'implementation="cudnn" {obstacle}. Leave implementation out to get one that fits.'
            )

    def forward(self, block: Operands) -> Attended:
        def fused(causal: bool, block: Operands) -> Attended:
            out, lse = _call(*block[:3], scale=self.options.scale, causal=causal)
            return Attended(out.astype(jnp.float32), lse.mT, jnp.ones_like(lse.mT))

        plain = PortableKernel(self.options).forward
        return self._switch(plain, fused, block) if self._takes(block) else plain(block)

    def backward(self, block: Operands, inputs: BackwardInputs) -> Gradients:
        def fused(causal: bool, block: Operands, inputs: BackwardInputs) -> Gradients:
            out, dout = inputs.uncorrected or (_output_for(inputs.delta, inputs.dout), inputs.dout)
            dtype = block.query.dtype
            arrays = (*block[:3], inputs.lse.mT, out.astype(dtype), dout.astype(dtype))
            gradients = _call(*arrays, scale=self.options.scale, causal=causal)
            dq, dk, dv = (x.astype(jnp.float32) for x in gradients)
            return dq, dk, dv, None

        plain = PortableKernel(self.options).backward
        # No output gives `delta` its term `dlse` in a row where `dout` is zero.
        if self.options.return_lse or _may_give_nan(block) or not self._takes(block):
            return plain(block, inputs)
        return self._switch(plain, fused, block, inputs)

    def _takes(self, block: Operands) -> bool:
        extras = block.bias, block.mask, block.query_segments, self.options.soft_cap
        return (
            all(extra is None for extra in extras)
            and block.query.shape[1] % 2 == block.key.shape[1] % 2 == 0
            and block.value.shape == block.key.shape
            and self.options.scale > 0
        )

    def _switch(
        self, plain: Callable[..., Tree], fused: Callable[..., Tree], block: Operands, *more: object
    ) -> Tree:
        """`fused(causal, block, *more)` if cuDNN has the block's mask, or else `plain`."""
        t, s = block.query.shape[1], block.key.shape[1]
        branches: list[Callable[..., Tree]]
        branches = [plain, functools.partial(fused, False), functools.partial(fused, t == s)]
        # XLA would keep a switch on a constant, and copy its results in and out of float32.
        if band := block.static_band(self.options):
            return branches[_branch_index(band, t, s)](block, *more)

        @sequential_vmap  # a batched switch would run every branch
        def run(block: Operands, *more: object) -> Tree:
            indices = jnp.asarray(_branch_index(list(block.band(self.options).T), t, s))
            index = jnp.where(jnp.all(indices == indices[0]), indices[0], 0)
            return lax.switch(index, branches, block, *more)

        return run(block, *more)
