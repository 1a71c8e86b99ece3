"""The local kernel for NVIDIA GPUs: cuDNN's fused attention, through JAX.

It has not been run on a GPU. Its tests lower it for CUDA, and run it with a stand-in for cuDNN;
the suite that all the kernels share runs the real thing wherever there is a GPU.

So cuDNN is given only the plain cases: a block of even lengths, with no bias or mask, that is
wholly visible or is square and causal. That is known only at run time, since the offsets of a
ring's blocks are traced. The portable kernel takes every other block.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from shardwise import _compat
from shardwise.ops.attention.kernels import portable
from shardwise.ops.attention.kernels.block import Backward, Block, Forward, Gradients, vary_alike
from shardwise.partitioning.routes import is_exporting


def _has_gpu() -> bool:
    return _compat.has_cudnn() and all(
        float(device.compute_capability) >= 8 for device in jax.local_devices(backend="cuda")
    )


def _obstacle(query: jax.Array) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, not {query.dtype}"
    if query.shape[3] % 8 or query.shape[3] > 128:
        return f"takes a head size that is a multiple of 8 up to 128, not {query.shape[3]}"
    if not _has_gpu():
        return "needs JAX's CUDA plugin and a GPU of compute capability 8.0 or later"
    return None


def usable(query: jax.Array) -> bool:
    return _obstacle(query) is None and not is_exporting()


def require(query: jax.Array) -> None:
    if obstacle := _obstacle(query):
        raise ValueError(
            f'implementation="cudnn" {obstacle}. Leave implementation out to get one that fits.'
        )


def _choose(fused: Callable[..., Any], plain: Callable[..., Any], *operands: Any) -> Any:
    """`fused(causal, *operands)` if cuDNN takes the block, and otherwise `plain(*operands)`."""
    block = operands[0]
    t, s = block.query.shape[1], block.key.shape[1]
    if block.bias is not None or block.mask is not None or t % 2 or s % 2:
        return plain(*operands)

    def branch(causal: bool) -> Callable[..., Any]:
        return lambda *operands: vary_alike((fused(causal, *operands), operands))[0]

    @sequential_vmap  # a batched switch would run every branch
    def run(*operands: Any) -> Any:
        queries, keys, lowest, highest = operands[0].band.T
        open_below = jnp.all((queries == t) & (keys == s) & (lowest <= 1 - t))
        whole = open_below & jnp.all(highest >= s - 1)
        causal = open_below & jnp.all(highest == 0) & (t == s)
        branches = [plain, branch(False), branch(t == s)]
        return lax.switch(jnp.where(whole, 1, 2 * causal), branches, *operands)

    return run(*operands)


def forward(block: Block, scale: float) -> Forward:
    def fused(causal: bool, block: Block) -> Forward:
        out, lse = _compat.cudnn_attention(*block[:3], scale=scale, causal=causal)
        return Forward(out.astype(jnp.float32), lse.mT, jnp.ones_like(lse.mT))

    return _choose(fused, lambda block: portable.forward(block, scale), block)


def backward(block: Block, known: Backward, scale: float, with_dbias: bool) -> Gradients:
    def fused(causal: bool, block: Block, known: Backward) -> Gradients:
        # cuDNN asks for the output only to compute delta = (dout * out).sum(-1), so it is handed
        # the multiple of dout that gives our delta. Dividing by the peak keeps squares in range.
        dout = known.dout.astype(jnp.float32)
        peak = jnp.abs(dout).max(3, keepdims=True)
        unit = dout / jnp.where(peak == 0, 1, peak)
        norm = (dout * unit).sum(3, keepdims=True)
        out = unit * (known.delta[..., None] / jnp.where(norm == 0, 1, norm))
        dtype = block.query.dtype
        residuals = (known.lse.mT, out.astype(dtype), known.dout.astype(dtype))
        gradients = _compat.cudnn_attention(*block[:3], *residuals, scale=scale, causal=causal)
        dq, dk, dv = (x.astype(jnp.float32) for x in gradients)
        return dq, dk, dv, None

    def plain(block: Block, known: Backward) -> Gradients:
        return portable.backward(block, known, scale, with_dbias)

    return _choose(fused, plain, block, known)
