"""The local kernel for TPUs: JAX's splash attention, which is written in Pallas.

Splash attention reads its mask from tables: which tiles to compute, which tile to fetch next, and
one integer for each query. JAX fills those in while tracing. On a ring they depend on the device,
the step and the segment ids, so this module computes them on the device.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardwise import _compat
from shardwise.ops.attention.kernels.base import Arrays, BackwardInputs, Gradients, Kernel
from shardwise.ops.attention.kernels.operands import Operands
from shardwise.ops.attention.kernels.portable import PortableKernel
from shardwise.ops.attention.kernels.softmax import Attended
from shardwise.partitioning.tracing.context import on_one_tpu

TILE = 512
_LANES = 128  # a tile is a multiple of it
_LONGEST = 128 * TILE  # so that a tile's number fits in int8, and a key's in 16 bits
_WIDEST_HEAD = 256
_MASKED = -0.7 * float(jnp.finfo(jnp.float32).max)  # splash attention's score for a hidden key


def _takes(block: Operands) -> bool:
    return (
        block.bias is None
        and block.mask is None
        and block.key.dtype in (jnp.bfloat16, jnp.float32)
        and max(block.query.shape[1], block.key.shape[1]) <= _LONGEST
        and max(block.key.shape[3], block.value.shape[3]) <= _WIDEST_HEAD
    )


def _precision(block: Operands) -> str:
    """Pallas has two precisions on TPU, and the higher one is for float32 operands only."""
    is_raised = jax.default_matmul_precision.value not in (None, "default", "bfloat16")
    return "highest" if is_raised and block.query.dtype == jnp.float32 else "default"


def _tile(length: int) -> int:
    """The smallest tile that covers `length` with as few tiles as `TILE` does."""
    count = -(-length // TILE)
    return -(-length // (count * _LANES)) * _LANES


def _padded(x: jax.Array) -> jax.Array:
    """From (tokens, heads, features) to (heads, tokens, features), or likewise for fewer of those.

    The tokens fill whole tiles, and the features a multiple of 64.
    """
    multiples = _tile(len(x)), 1, 64
    x = jnp.pad(x, [(0, -size % m) for size, m in zip(x.shape, multiples, strict=False)])
    return x.swapaxes(0, 1) if x.ndim > 1 else x


def _unpadded(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x.swapaxes(0, 1)[tuple(map(slice, shape))].astype(jnp.float32)


def _in_span(span: jax.Array, key: jax.Array) -> jax.Array:
    """The mask, inside the kernel. `span` has a query's first key and its last, in 16 bits each."""
    return (lax.shift_right_logical(span, jnp.int32(16)) <= key) & (key <= span & 0xFFFF)


def _next_needed(needed: jax.Array) -> jax.Array:
    """For each tile, the column of the next needed one in row-major order, itself included."""
    places = jnp.where(needed.ravel(), jnp.arange(needed.size), needed.size)
    return (lax.cummin(places, reverse=True) % needed.shape[1]).reshape(needed.shape)


class _Mask(NamedTuple):
    """One sequence's mask, in the forms that splash attention reads."""

    needed: jax.Array  # (query tiles, key tiles): whether to compute the tile
    spans: jax.Array  # for `_in_span`
    segments: Any  # splash attention's `SegmentIds`, or None

    @classmethod
    def of(cls, block: Operands, band: jax.Array) -> "_Mask":
        from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

        t, s = len(block.query), len(block.key)
        i = jnp.arange(t + -t % _tile(t), dtype=jnp.int32)
        j = jnp.arange(s + -s % _tile(s), dtype=jnp.int32).reshape(-1, _tile(s))
        queries, keys, lowest, highest = band
        first, last = jnp.maximum(i + lowest, 0), jnp.minimum(i + highest, keys - 1)
        sees_some = (i < queries) & (first <= last)
        spans = jnp.where(sees_some, first << 16 | last, 1 << 16)

        in_band = sees_some[:, None] & (first[:, None] <= j[:, -1]) & (j[:, 0] <= last[:, None])
        needed = in_band.reshape(-1, _tile(t), len(j)).any(1)
        if block.query_segments is None or block.key_segments is None:
            return cls(needed, spans, None)
        ids = SegmentIds(_padded(block.query_segments), _padded(block.key_segments))
        shares_an_id = lax.map(
            lambda tile: (tile[:, None, None] == ids.kv.reshape(j.shape)).any((0, 2)),
            ids.q.reshape(-1, _tile(t)),
        )
        return cls(needed & shares_an_id, spans, ids)

    def info(self, *, keys_outermost: bool = False) -> Any:
        following = _next_needed(self.needed.T).T if keys_outermost else _next_needed(self.needed)
        return _compat.splash_attention()[0](
            data_next=following[None].astype(jnp.int8),
            mask_next=None,
            block_mask=self.needed[None].astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=self.spans,
        )


class SplashKernel(Kernel):
    """The default on TPU. The portable kernel gets each block that `_takes` refuses."""

    platform = "tpu"
    interpret: ClassVar[bool] = False

    @staticmethod
    def usable(query: jax.Array) -> bool:
        """Fewer queries than one tile, as in decoding, would be mostly padding."""
        return on_one_tpu.get() and query.shape[1] >= _LANES

    def forward(self, block: Operands) -> Attended:
        if not _takes(block):
            return PortableKernel(self.options).forward(block)
        return Attended(*self._each_sequence(self._forward, block))

    def backward(self, block: Operands, inputs: BackwardInputs) -> Gradients:
        if not _takes(block):
            return PortableKernel(self.options).backward(block, inputs)
        dq, dk, dv = self._each_sequence(self._backward, block, *inputs[:3])
        return dq, dk, dv, None

    def _each_sequence(self, run: Callable[..., Arrays], block: Operands, *more: object) -> Arrays:
        from jax.experimental.pallas.tpu import force_tpu_interpret_mode

        def one(block: Operands, band: jax.Array, *more: object) -> Arrays:
            # Pallas loops over a batch that has several tables, and otherwise extends its grid.
            band = band if static_band is None else jnp.array(static_band, jnp.int32)
            query = (block.query.astype(jnp.float32) * self.options.scale).astype(block.query.dtype)
            qkv = [_padded(x.astype(query.dtype)) for x in (query, block.key, block.value)]
            return run(block, qkv, _Mask.of(block, band), *more)

        band, static_band = block.band(self.options), block.static_band(self.options)
        with (
            jax.default_matmul_precision(_precision(block)),
            jax.enable_x64(False),  # splash attention's indices must be int32
            # The caller's interpreter would add callbacks, for which the op declares no effect.
            force_tpu_interpret_mode(None),  # type: ignore[arg-type]
        ):
            return jax.vmap(one)(block._replace(query_offset=None, key_offset=None), band, *more)

    def _keywords(self) -> dict[str, Any]:
        return {
            "mask_value": _MASKED,
            "mask_function": _in_span,
            "attn_logits_soft_cap": self.options.soft_cap,
            "is_mqa": False,
            "interpret": self.interpret,
        }

    def _forward(self, block: Operands, qkv: Arrays, mask: _Mask) -> Arrays:
        from jax.experimental.pallas.ops.tpu.splash_attention import BlockSizes

        out, (lse,) = _compat.splash_attention()[1](
            mask.info(),
            *qkv,
            mask.segments,
            sinks=None,
            block_sizes=BlockSizes(_tile(len(block.query)), _tile(len(block.key))),
            residual_checkpoint_name=None,
            save_residuals=True,
            **self._keywords(),
        )
        out, lse = _unpadded(out, block.out_shape), _unpadded(lse, block.out_shape[:2])
        sees_none = lse < _MASKED / 2
        peak = jnp.where(sees_none, -jnp.inf, lse)
        return jnp.where(sees_none[..., None], 0, out), peak, jnp.ones_like(lse)

    def _backward(self, block: Operands, qkv: Arrays, mask: _Mask, *inputs: jax.Array) -> Arrays:
        from jax.experimental.pallas.ops.tpu.splash_attention import QKVLayout

        lse, delta, dout = map(_padded, inputs)
        lse = jnp.where(lse < _MASKED / 2, 0, lse)  # or a hidden key would get a weight
        arrays = *qkv, mask.segments, None, lse, dout.astype(qkv[0].dtype), delta
        keywords = self._keywords() | {"bq": _tile(len(block.query)), "bkv": _tile(len(block.key))}
        keywords |= dict.fromkeys(["q_layout", "k_layout", "v_layout"], QKVLayout.HEAD_DIM_MINOR)
        *_, for_queries, for_keys = _compat.splash_attention()
        dq = for_queries(*arrays, mask_info=mask.info(), **keywords)
        _, dk, dv = for_keys(
            *arrays,
            mask_info=mask.info(keys_outermost=True),
            bkv_compute=keywords["bkv"],
            use_fused_bwd_kernel=False,  # it would store a dq for each tile of keys
            **keywords,
        )
        dq, dk, dv = (_unpadded(g, x.shape) for g, x in zip((dq, dk, dv), block[:3], strict=True))
        return self.options.scale * dq, dk, dv
