"""Attention's per-device functions, for any split of the two sequences.

The queries stay where they are. Over the mesh axes that split both sequences, the keys and values
go round a ring. Over those that split only one, nothing travels, and the op sums the results.
On each device, the bias and the mask have a column for every key of the whole sequence. The keys'
segment ids travel with the keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shardwise._reasons import because
from shardwise.ops.attention.kernels import dispatch
from shardwise.ops.attention.kernels.base import Arrays, BackwardInputs, Gradients
from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.kernels.softmax import Attended
from shardwise.ops.attention.ring_schedule import RingSchedule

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


def forward(x: Operands, options: Options, schedule: RingSchedule) -> Residuals:
    """This device's terms of the results. The output has the values' dtype."""
    if not schedule.key_axes:
        return Residuals.of(dispatch.forward(_only_block(x, schedule), options), x.value.dtype)

    def attend(block: Operands, _: None, sums: _Sums) -> _Sums:
        return sums[0].merge(dispatch.forward(block, options)), ()

    empty = Attended.fully_masked(_zeros(x.query, x.query.dtype, schedule), x.value)
    softmax, _ = _circulate(attend, x, options, schedule, None, (empty, ()))
    with because("each device attended to some of the keys, so the results are merged"):
        softmax = softmax.term_of_merge(schedule.key_only_axes)
    out, *rows = Residuals.of(softmax, x.value.dtype)
    stacked = jnp.stack(rows, -1)  # for one permute, not two
    stacked = jnp.where(jax.lax.axis_index(schedule.key_only_axes) == 0, stacked, 0)  # summed too
    out, stacked = schedule.from_chunks((out, stacked), schedule.query_axes)
    return Residuals(out, *jnp.unstack(stacked, axis=-1))


def backward(
    x: Operands,
    options: Options,
    schedule: RingSchedule,
    residuals: Residuals,
    dout: jax.Array,
    delta: jax.Array,
) -> Gradients:
    """This device's terms of the gradients, in `sum_dtype`. `delta` is `dout · out - dlse`."""
    out, lse, correction = residuals
    # The gradients are linear in the weights and in `dout`, so `correction` can scale either.
    corrected = dout * correction[..., None]
    inputs = BackwardInputs(lse, delta * correction, corrected.astype(dout.dtype))

    def accumulate(block: Operands, inputs: BackwardInputs, sums: _Sums) -> _Sums:
        (dquery, dbias), (dkey, dvalue) = sums
        dq, dk, dv, columns = dispatch.backward(block, options, inputs)
        if columns is not None:
            start = cast(jax.Array, block.key_offset)
            columns += jax.lax.dynamic_slice_in_dim(dbias, start, columns.shape[3], axis=3)
            dbias = jax.lax.dynamic_update_slice_in_dim(dbias, columns, start, axis=3)
        return (dquery + dq, dbias), (dkey + dk, dvalue + dv)

    if not schedule.key_axes:
        inputs = inputs._replace(uncorrected=(out, dout))
        dquery, dkey, dvalue, dbias = dispatch.backward(_only_block(x, schedule), options, inputs)
    else:
        primals = (x.query, x.bias if options.dbias_shape else None), (x.key, x.value)
        zeros = jax.tree.map(lambda primal: _zeros(primal, lse.dtype, schedule), primals)
        chunks = schedule.to_chunks(inputs, schedule.query_axes)
        query_sums, key_sums = _circulate(accumulate, x, options, schedule, chunks, zeros)
        dquery, dbias = schedule.from_chunks(query_sums, schedule.query_axes)
        dkey, dvalue = schedule.from_chunks(key_sums, schedule.key_axes)
    return dquery, dkey, dvalue, dbias


def _only_block(x: Operands, schedule: RingSchedule) -> Operands:
    """The block of a device that has all the keys."""
    offset = schedule.query_offsets(x.query.shape[1])[0] if schedule.query_axes else None
    return x._replace(query_offset=offset)


def _circulate(
    visit: Callable[[Operands, _PyTree, _Sums], _Sums],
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
                where = x.query_lengths, x.key_lengths, query_ids, key_ids, query_offset, key_offset
                block = Operands(query, key, value, bias, mask, *where)
                if not schedule.ring_axes:  # to skip the only block would cost a copy of the sums
                    return visit(block, inputs, (query_sums, key_sums))
                return jax.lax.cond(
                    _is_visible(block, options),
                    lambda sums: visit(block, inputs, sums),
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


def _is_visible(x: Operands, options: Options) -> jax.Array:
    """False only if no query of a block sees any of its keys. The kernel looks more closely."""
    queries, keys, lowest, highest = x.band(options).T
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


def _zeros(block: jax.Array, dtype: DTypeLike, schedule: RingSchedule) -> jax.Array:
    """Zeros in the shape that `schedule.to_chunks` gives `block`."""
    batch, tokens, *rest = block.shape
    chunks = 2 if schedule.zigzag else 1
    return jnp.zeros((chunks, batch, tokens // chunks, *rest), dtype)
