"""Attention's per-device functions, for any split of the two sequences.

The queries stay where they are. Over the mesh axes that split both sequences, the keys and values
go round a ring. Over those that split only one, nothing travels, and partial results are summed.
On each device, the bias and the mask have a column for every key of the whole sequence. The keys'
segment ids travel with the keys.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shardwise._reasons import because
from shardwise.ops.attention import kernels
from shardwise.ops.attention.kernels import Offsets, Operands, Options
from shardwise.ops.attention.kernels.arrays import Arrays, sum_dtype
from shardwise.ops.attention.kernels.base import Attended, BackwardInputs, Gradients
from shardwise.ops.attention.ring_schedule import RingSchedule, make_schedule
from shardwise.ops.attention.softmax import PartialSoftmax
from shardwise.shardings.specs import Axes

_PyTree = Any  # JAX has no type for a pytree of arrays
_Sums = tuple[_PyTree, Arrays]  # those that stay with the queries, and that move with the keys

_KEYS_TRAVEL = "keys and values go round the ring"
_GRADIENTS_TRAVEL = "the gradients of keys and values follow them round the ring"


class Residuals(NamedTuple):
    """What the forward pass saves. A score's softmax weight is `correction * exp(score - lse)`.

    `correction` makes up for the rounding of `lse`. It is about 1, unless the scores are huge, as
    under a bias of -1e9. A fully masked query has the lowest finite `lse`.
    """

    out: jax.Array
    lse: jax.Array
    correction: jax.Array

    @classmethod
    def of(cls, softmax: Attended, dtype: DTypeLike) -> "Residuals":
        peak = jnp.maximum(softmax.peak, jnp.finfo(softmax.peak.dtype).min)
        # Without the barrier, XLA may simplify (peak + x) - peak to x, and lose the rounding.
        lse = jax.lax.optimization_barrier(peak + jnp.log(softmax.total))
        return cls(softmax.out.astype(dtype), lse, jnp.exp(lse - peak) / softmax.total)


def forward(x: Operands, options: Options, query_axes: Axes, key_axes: Axes) -> Residuals:
    """This device's blocks of the results. The output has the values' dtype."""
    schedule = make_schedule(x, options, query_axes, key_axes)
    if not key_axes:
        return Residuals.of(kernels.forward(x, _offsets(x, schedule), options), x.value.dtype)

    def attend(block: Operands, offsets: Offsets, _: None, sums: _Sums) -> _Sums:
        return sums[0].merge(PartialSoftmax.of(kernels.forward(block, offsets, options))), ()

    zeros = _zeros((*x.query.shape[:3], x.value.shape[3]), sum_dtype(x.query), schedule)
    empty = PartialSoftmax(zeros, zeros[..., 0] - jnp.inf, zeros[..., 0])
    softmax, _ = _circulate(attend, x, options, schedule, None, (empty, ()))
    with because("each device attended to some of the keys, so the results are merged"):
        softmax = softmax.merge_over(schedule.key_only_axes)
    out, *rows = Residuals.of(softmax.normalized(), x.value.dtype)
    together = schedule.from_chunks(jnp.stack(rows, -1), query_axes)  # one permute, not two
    return Residuals(schedule.from_chunks(out, query_axes), *jnp.unstack(together, axis=-1))


def backward(
    x: Operands,
    residuals: Residuals,
    dout: jax.Array,
    dlse: jax.Array | None,
    options: Options,
    query_axes: Axes,
    key_axes: Axes,
    dbias_shape: tuple[int, ...] | None,
) -> Gradients:
    """This device's blocks of the gradients, in `sum_dtype` and summed over both sequences.

    `dbias_shape` is that of the whole bias, or None if its gradient is not wanted.
    """
    schedule = make_schedule(x, options, query_axes, key_axes)
    out, lse, correction = residuals
    # The gradients are linear in the weights and in `dout`, so `correction` can scale either.
    corrected = dout * correction[..., None]
    delta = (corrected * out).sum(-1)
    if dlse is not None:
        delta -= dlse * correction
    inputs = BackwardInputs(lse, delta, corrected.astype(dout.dtype))
    with_dbias = dbias_shape is not None

    def accumulate(block: Operands, offsets: Offsets, chunk: _PyTree, sums: _Sums) -> _Sums:
        (dquery, dbias), (dkey, dvalue) = sums
        dq, dk, dv, columns = kernels.backward(block, offsets, options, chunk, with_dbias)
        if columns is not None:
            columns += jax.lax.dynamic_slice_in_dim(dbias, offsets[1], columns.shape[3], axis=3)
            dbias = jax.lax.dynamic_update_slice_in_dim(dbias, columns, offsets[1], axis=3)
        return (dquery + dq, dbias), (dkey + dk, dvalue + dv)

    if not key_axes:
        offsets, inputs = _offsets(x, schedule), inputs._replace(uncorrected=(out, dout))
        dquery, dkey, dvalue, dbias = kernels.backward(x, offsets, options, inputs, with_dbias)
    else:
        zeros = functools.partial(_zeros, dtype=lse.dtype, schedule=schedule)
        chunks = schedule.to_chunks(inputs, query_axes)
        dbias = None if x.bias is None or dbias_shape is None else zeros(x.bias.shape)
        sums = (zeros(x.query.shape), dbias), (zeros(x.key.shape), zeros(x.value.shape))
        (dquery, dbias), key_sums = _circulate(accumulate, x, options, schedule, chunks, sums)
        dquery = schedule.from_chunks(dquery, query_axes)
        dkey, dvalue = (schedule.from_chunks(a, key_axes) for a in key_sums)
        dbias = None if dbias is None else dbias[0]

    same_bias_axes = query_axes if dbias_shape is not None and dbias_shape[2] == 1 else ()
    with because("each device has a part of this gradient, from its part of the sequence"):
        dquery = jax.lax.psum(dquery, schedule.key_only_axes)
        dkey, dvalue = jax.lax.psum((dkey, dvalue), schedule.query_only_axes)
        dbias = jax.lax.psum(dbias, schedule.key_only_axes + same_bias_axes)
    return dquery, dkey, dvalue, dbias


def _offsets(x: Operands, schedule: RingSchedule) -> Offsets:
    """The offsets of a block that has all the keys. They are static if it has all the queries."""
    return schedule.query_offsets(x.query.shape[1])[0] if schedule.query_axes else 0, 0


def _circulate(
    visit: Callable[[Operands, Offsets, _PyTree, _Sums], _Sums],
    x: Operands,
    options: Options,
    schedule: RingSchedule,
    inputs: _PyTree,
    sums: _Sums,
) -> _Sums:
    """Runs the ring, calling `visit` to update `sums` for each pair of chunks not fully masked.

    `inputs` and `sums[0]` are stacked by query chunk, and stay on this device. `sums[1]` is stacked
    by key chunk, moves with the keys, and returns to its first device at the end.
    """
    queries = schedule.to_chunks((x.query, x.query_segments), schedule.query_axes)
    keys: _PyTree = schedule.to_chunks((x.key, x.value, x.key_segments), schedule.key_axes)
    query_offsets = schedule.query_offsets(queries[0].shape[2])
    width = keys[0].shape[2]

    def visit_all(shift: jax.Array | int, keys: _PyTree, sums: _Sums) -> _Sums:
        key_offsets = schedule.key_offsets(width, shift)

        def for_queries(key_sums: Arrays, query_chunk: _PyTree) -> tuple[Arrays, _PyTree]:
            (query, query_ids), query_offset, inputs, query_sums = query_chunk

            def for_keys(query_sums: _PyTree, key_chunk: _PyTree) -> _Sums:
                (key, value, key_ids), key_offset, key_sums = key_chunk
                bias, mask = (_columns(a, key_offset, width) for a in (x.bias, x.mask))
                lengths = x.query_lengths, x.key_lengths
                block = Operands(query, key, value, bias, mask, *lengths, query_ids, key_ids)
                offsets = query_offset, key_offset
                return jax.lax.cond(
                    _is_visible(block, offsets, options),
                    lambda sums: visit(block, offsets, inputs, sums),
                    lambda sums: sums,
                    (query_sums, key_sums),
                )

            return jax.lax.scan(for_keys, query_sums, (keys, key_offsets, key_sums))[::-1]

        return jax.lax.scan(for_queries, sums[1], (queries, query_offsets, inputs, sums[0]))[::-1]

    def step(shift: jax.Array, state: tuple[_PyTree, _Sums]) -> tuple[_PyTree, _Sums]:
        keys, sums = state
        # Independent of `visit_all`, so that XLA can overlap the permute with the computation.
        next_keys = schedule.rotate(keys, 1, _KEYS_TRAVEL)
        query_sums, key_sums = visit_all(shift, keys, sums)
        return next_keys, (query_sums, schedule.rotate(key_sums, 1, _GRADIENTS_TRAVEL))

    first, last = schedule.shifts[0], schedule.shifts[-1]
    keys = schedule.rotate(keys, first, _KEYS_TRAVEL)
    if last > first:
        keys, sums = jax.lax.fori_loop(first, last, step, (keys, sums))
    query_sums, key_sums = visit_all(last, keys, sums)
    return query_sums, schedule.rotate(key_sums, -last, _GRADIENTS_TRAVEL)


def _is_visible(x: Operands, offsets: Offsets, options: Options) -> jax.Array:
    """False only if no query of a block sees any of its keys. The kernel looks more closely."""
    queries, keys, lowest, highest = kernels.make_band(x, offsets, options).T
    overlaps = jnp.maximum(lowest, 1 - queries) <= jnp.minimum(highest, keys - 1)
    if x.query_segments is not None and x.key_segments is not None:
        overlaps &= x.query_segments.min(1) <= x.key_segments.max(1)
        overlaps &= x.key_segments.min(1) <= x.query_segments.max(1)
    visible = (overlaps & (queries > 0) & (keys > 0)).any()
    return visible if x.mask is None else visible & x.mask.any()


def _columns(array: jax.Array | None, start: ArrayLike, width: int) -> jax.Array | None:
    """The part of a bias or mask for one chunk of keys."""
    if array is None or array.shape[3] == 1:
        return array
    return jax.lax.dynamic_slice_in_dim(array, start, width, axis=3)


def _zeros(shape: tuple[int, ...], dtype: DTypeLike, schedule: RingSchedule) -> jax.Array:
    """Zeros in the shape that `schedule.to_chunks` gives a block of `shape`."""
    batch, tokens, *rest = shape
    chunks = 2 if schedule.zigzag else 1
    return jnp.zeros((chunks, batch, tokens // chunks, *rest), dtype)
