"""Attention's per-device functions, for any split of the two sequences.

The queries stay where they are. Over the mesh axes that split both sequences, the keys and values
go round a ring. Over those that split only one, nothing travels, and partial results are summed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shardwise._reasons import because
from shardwise.ops.attention import kernels
from shardwise.ops.attention.kernels.block import Forward, Gradients, make_band
from shardwise.ops.attention.schedule import Axes, Schedule, Tree, make_schedule

_Offsets = tuple[jax.Array, jax.Array]
_Sums = tuple[Any, Any]

_KEYS_TRAVEL = "keys and values go round the ring"
_GRADIENTS_TRAVEL = "the gradients of keys and values follow them round the ring"


class Operands(NamedTuple):
    """Attention's arrays, all batched. On a device, bias and mask have a column for every key."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None
    query_lengths: jax.Array | None
    key_lengths: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The local kernels' static arguments."""

    scale: float
    causal: bool
    window: tuple[int, int] | None
    implementation: str | None


class Saved(NamedTuple):
    """The output, and for each query what turns a score into a weight: `share * exp(score - lse)`.

    `share` makes up for the rounding of `lse`. It is about 1, unless the scores are huge, as under
    a bias of -1e9. A query that sees nothing has the lowest finite `lse`.
    """

    out: jax.Array
    lse: jax.Array
    share: jax.Array

    @classmethod
    def of(cls, softmax: Forward, dtype: DTypeLike) -> "Saved":
        peak = jnp.maximum(softmax.peak, jnp.finfo(softmax.peak.dtype).min)
        # Without the barrier, XLA may simplify (peak + x) - peak to x, and lose the rounding.
        lse = jax.lax.optimization_barrier(peak + jnp.log(softmax.total))
        return cls(softmax.out.astype(dtype), lse, jnp.exp(lse - peak) / softmax.total)


class _Softmax(NamedTuple):
    """Attention over some of the keys: `weighted / total`, both in units of `exp(top)`."""

    weighted: jax.Array
    total: jax.Array
    top: jax.Array

    def in_units_of(self, top: jax.Array) -> tuple[jax.Array, jax.Array]:
        factor = jnp.exp(self.top - jnp.where(top == -jnp.inf, 0, top))
        return self.weighted * factor[..., None], self.total * factor

    def merge(self, other: "_Softmax") -> "_Softmax":
        top = jnp.maximum(self.top, other.top)
        weighted, total = _add(self.in_units_of(top), other.in_units_of(top))
        return _Softmax(weighted, total, top)

    def merge_over(self, axes: Axes) -> "_Softmax":
        if not axes:
            return self
        with because("each device attended to some of the keys, so the results are merged"):
            top = jax.lax.pmax(jax.lax.stop_gradient(self.top), axes)
            weighted, total = jax.lax.psum(self.in_units_of(top), axes)
        return _Softmax(weighted, total, top)


def forward(x: Operands, options: Options, query_axes: Axes, key_axes: Axes) -> Saved:
    """This device's blocks of the results. The output has the values' dtype."""
    schedule = _schedule(x, options, query_axes, key_axes)
    if not key_axes:
        offset = schedule.query_offsets(x.query.shape[1])[0]
        return Saved.of(kernels.forward(*x, offset, 0, **vars(options)), x.value.dtype)

    def attend(block: Operands, offsets: _Offsets, _: None, sums: _Sums) -> _Sums:
        out, peak, total = kernels.forward(*block, *offsets, **vars(options))
        return sums[0].merge(_Softmax(out * total[..., None], total, peak)), None

    zeros = _zeros(x.query, jnp.promote_types(x.query.dtype, jnp.float32), schedule)
    nothing = _Softmax(zeros, zeros[..., 0], zeros[..., 0] - jnp.inf)
    softmax, _ = _circulate(attend, x, options, schedule, None, (nothing, None))

    weighted, total, top = softmax.merge_over(schedule.key_only_axes)
    total = jnp.where(total == 0, 1, total)
    out, *rows = Saved.of(Forward(weighted / total[..., None], top, total), x.value.dtype)
    together = schedule.from_chunks(jnp.stack(rows, -1), query_axes)  # which saves a permute
    return Saved(schedule.from_chunks(out, query_axes), *jnp.unstack(together, axis=-1))


def backward(
    x: Operands,
    saved: Saved,
    dout: jax.Array,
    options: Options,
    query_axes: Axes,
    key_axes: Axes,
    dbias_shape: tuple[int, ...] | None,
) -> Gradients:
    """This device's blocks of the gradients, unrounded and summed over both sequences.

    `dbias_shape` is that of the whole bias, or None if its gradient is not wanted.
    """
    schedule = _schedule(x, options, query_axes, key_axes)
    out, lse, share = saved
    # The gradients are linear in a query's weights and in its cotangent: either can take `share`.
    shared = dout * share[..., None]
    delta = (shared * out).sum(-1)
    rows: dict[str, Any] = {"lse": lse, "delta": delta, "dout": shared.astype(dout.dtype)}

    def kernel(block: Operands, offsets: Any, rows: Any) -> Gradients:
        settings = vars(options) | rows | {"with_dbias": dbias_shape is not None}
        return kernels.backward(*block, offsets[0], offsets[1], **settings)

    def accumulate(block: Operands, offsets: _Offsets, rows: Any, sums: _Sums) -> _Sums:
        (dquery, dbias), dkey_and_dvalue = sums
        dq, dk, dv, columns = kernel(block, offsets, rows)
        if columns is not None:
            columns += _columns(dbias, offsets[1], block.key.shape[1])
            dbias = jax.lax.dynamic_update_slice_in_dim(dbias, columns, offsets[1], axis=3)
        return (dquery + dq, dbias), _add(dkey_and_dvalue, (dk, dv))

    if not key_axes:
        offset = schedule.query_offsets(x.query.shape[1])[0]
        dquery, dkey, dvalue, dbias = kernel(x, (offset, 0), rows)
    else:
        zeros = functools.partial(_zeros, dtype=lse.dtype, schedule=schedule)
        rows = {name: schedule.to_chunks(row, query_axes) for name, row in rows.items()}
        dbias = None if x.bias is None or dbias_shape is None else zeros(x.bias)
        staying = zeros(x.query), dbias
        travelling = zeros(x.key), zeros(x.value)
        sums = _circulate(accumulate, x, options, schedule, rows, (staying, travelling))
        (dquery, dbias), travelling = sums
        dquery = schedule.from_chunks(dquery, query_axes)
        dkey, dvalue = (schedule.from_chunks(chunks, key_axes) for chunks in travelling)
        dbias = None if dbias is None else dbias[0]

    same_bias_axes = query_axes if dbias_shape is not None and dbias_shape[2] == 1 else ()
    with because("each device has a part of this gradient, from its part of the sequence"):
        dquery = jax.lax.psum(dquery, schedule.key_only_axes)
        dkey, dvalue = jax.lax.psum((dkey, dvalue), schedule.query_only_axes)
        dbias = jax.lax.psum(dbias, schedule.key_only_axes + same_bias_axes)
    return dquery, dkey, dvalue, dbias


def _circulate(
    visit: Callable[[Operands, _Offsets, Any, _Sums], _Sums],
    x: Operands,
    options: Options,
    schedule: Schedule,
    rows: Any,
    sums: _Sums,
) -> _Sums:
    """Has `visit` update `sums` for each pair of a query chunk and a key chunk that can see it.

    `rows` is stacked by query chunk. So is `sums[0]`, which stays on this device. `sums[1]` is
    stacked by key chunk, travels with the keys, and comes home at the end.
    """
    queries = schedule.to_chunks(x.query, schedule.query_axes)
    keys = tuple(schedule.to_chunks(a, schedule.key_axes) for a in (x.key, x.value))
    query_offsets = schedule.query_offsets(queries.shape[2])
    width = keys[0].shape[2]

    def visit_all(shift: jax.Array | int, keys: tuple[jax.Array, ...], sums: _Sums) -> _Sums:
        key_offsets = schedule.key_offsets(width, shift)

        def for_queries(travelling: Any, query_chunk: Any) -> _Sums:
            query, query_offset, rows, staying = query_chunk

            def for_keys(staying: Any, key_chunk: Any) -> _Sums:
                (key, value), key_offset, travelling = key_chunk
                bias, mask = (_columns(a, key_offset, width) for a in (x.bias, x.mask))
                block = x._replace(query=query, key=key, value=value, bias=bias, mask=mask)
                offsets = query_offset, key_offset
                return jax.lax.cond(
                    _is_visible(block, offsets, options),
                    lambda sums: visit(block, offsets, rows, sums),
                    lambda sums: sums,
                    (staying, travelling),
                )

            return jax.lax.scan(for_keys, staying, (keys, key_offsets, travelling))[::-1]

        return jax.lax.scan(for_queries, sums[1], (queries, query_offsets, rows, sums[0]))[::-1]

    def step(shift: jax.Array, state: Any) -> Any:
        keys, sums = state
        # Sent first, and independent of the visits, so that a back end can overlap the two.
        next_keys = schedule.rotate(keys, 1, _KEYS_TRAVEL)
        staying, travelling = visit_all(shift, keys, sums)
        return next_keys, (staying, schedule.rotate(travelling, 1, _GRADIENTS_TRAVEL))

    first, last = schedule.shifts[0], schedule.shifts[-1]
    keys = schedule.rotate(keys, first, _KEYS_TRAVEL)
    if last > first:
        keys, sums = jax.lax.fori_loop(first, last, step, (keys, sums))
    staying, travelling = visit_all(last, keys, sums)
    return staying, schedule.rotate(travelling, -last, _GRADIENTS_TRAVEL)


def _schedule(x: Operands, options: Options, query_axes: Axes, key_axes: Axes) -> Schedule:
    return make_schedule(
        query_axes,
        key_axes,
        x.query.shape[1],
        x.key.shape[1],
        causal=options.causal,
        window=options.window,
        may_reorder=x.bias is None and x.mask is None,
    )


def _is_visible(x: Operands, offsets: _Offsets, options: Options) -> jax.Array:
    """False when no query of a block sees any of its keys, so that the block can be skipped."""
    lengths = x.query_lengths, x.key_lengths
    band = make_band(x.query, x.key, *lengths, *offsets, options.causal, options.window)
    queries, keys, lowest, highest = band.T
    overlaps = jnp.maximum(lowest, 1 - queries) <= jnp.minimum(highest, keys - 1)
    visible = (overlaps & (queries > 0) & (keys > 0)).any()
    return visible if x.mask is None else visible & x.mask.any()


def _columns(array: Any, start: jax.Array, width: int) -> Any:
    """The part of a bias or mask for one chunk of keys."""
    if array is None or array.shape[3] == 1:
        return array
    return jax.lax.dynamic_slice_in_dim(array, start, width, axis=3)


def _zeros(block: jax.Array, dtype: DTypeLike, schedule: Schedule) -> jax.Array:
    """An empty sum for each chunk of `block`."""
    batch, tokens, *rest = block.shape
    chunks = 2 if schedule.zigzag else 1
    return jnp.zeros((chunks, batch, tokens // chunks, *rest), dtype)


def _add(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)
