"""Runs a plan's halo exchanges: `pad` before the kernel, and its transpose `fold` after it.

Both work on a block's thin ends, and copy the whole block once. Concatenating the block with its
halo along each dimension in turn took three times as long on CPU.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from shardwise._reasons import because
from shardwise.partitioning.planning.halos import Exchange

Pair = tuple[jax.Array, jax.Array]  # at the start and at the end of a dimension


def pad(block: jax.Array, exchanges: Sequence[Exchange], reason: str = "") -> jax.Array:
    """The block with its neighbours' cells around it. `explain` gives `reason` and the halo."""
    if not exchanges:
        return block
    widths = [(0, 0, 0)] * block.ndim
    for exchange in exchanges:
        widths[exchange.dim] = (exchange.halo.before, exchange.halo.after, 0)
    padded = lax.pad(block, lax.full_like(block, 0, shape=()), widths)
    if block.size != 0:
        margins = _margins(_ends(block, exchanges), exchanges, reason)
        for margin, box in zip(sum(margins, ()), _boxes(block.shape, exchanges)[0], strict=True):
            padded = lax.dynamic_update_slice(padded, margin, [part.start for part in box])
    return padded


def fold(padded: jax.Array, exchanges: Sequence[Exchange], reason: str = "") -> jax.Array:
    """The interior, with the neighbours' margins added to the cells that they cover."""
    if not exchanges:
        return padded
    if padded.dtype == bool:
        return fold(padded.astype(jnp.int32), exchanges, reason) > 0
    shape = list(padded.shape)
    for exchange in exchanges:
        shape[exchange.dim] = exchange.block_size
    boxes, interior = _boxes(shape, exchanges)
    block = padded[interior]
    if block.size == 0:
        return block
    send_back = jax.linear_transpose(
        lambda ends: sum(_margins(ends, exchanges, reason), ()), _ends(block, exchanges)
    )
    (ends,) = send_back(tuple(padded[box] for box in boxes))
    for exchange, pair in zip(exchanges, ends, strict=True):
        dim, reach = exchange.dim, _reach(exchange)
        for end, start in zip(pair, (0, exchange.block_size - reach), strict=True):
            total = lax.slice_in_dim(block, start, start + reach, axis=dim) + end
            block = lax.dynamic_update_slice_in_dim(block, total, start, dim)
    return block


def _boxes(
    shape: Sequence[int], exchanges: Sequence[Exchange]
) -> tuple[list[tuple[slice, ...]], tuple[slice, ...]]:
    """Where each margin lies in the padded block, and where the interior does."""
    before = {exchange.dim: exchange.halo.before for exchange in exchanges}
    box = [slice(before.get(dim, 0), before.get(dim, 0) + n) for dim, n in enumerate(shape)]
    interior, boxes = tuple(box), []
    for exchange in exchanges:
        dim = exchange.dim
        start, stop, end = box[dim].start, box[dim].stop, box[dim].stop + exchange.halo.after
        boxes += [
            (*box[:dim], side, *box[dim + 1 :]) for side in (slice(0, start), slice(stop, end))
        ]
        box[dim] = slice(0, end)
    return boxes, interior


def _reach(exchange: Exchange) -> int:
    """The most cells that a neighbour takes from one end of a block."""
    return exchange.hops[0].width


def _two_ends(array: jax.Array, exchange: Exchange) -> Pair:
    dim, size, reach = exchange.dim, exchange.block_size, _reach(exchange)
    first = lax.slice_in_dim(array, 0, reach, axis=dim)
    return first, lax.slice_in_dim(array, size - reach, size, axis=dim)


def _ends(block: jax.Array, exchanges: Sequence[Exchange]) -> list[Pair]:
    """For each exchange, the cells of the block that a neighbour may need."""
    return [_two_ends(block, exchange) for exchange in exchanges]


def _margins(ends: Sequence[Pair], exchanges: Sequence[Exchange], reason: str) -> list[Pair]:
    """For each exchange, the cells before and after the block. This is linear in `ends`."""
    margins: list[Pair] = []
    for (first, last), exchange in zip(ends, exchanges, strict=True):
        for (before, after), earlier in zip(margins, exchanges, strict=False):
            corners = _two_ends(before, exchange), _two_ends(after, exchange)
            first = lax.concatenate([corners[0][0], first, corners[1][0]], earlier.dim)
            last = lax.concatenate([corners[0][1], last, corners[1][1]], earlier.dim)
        with because(f"{reason}{exchange.halo}"):
            margins.append(_exchange(first, last, exchange))
    return margins


def _exchange(first: jax.Array, last: jax.Array, exchange: Exchange) -> Pair:
    """The margins along one dimension, from the block's two ends."""
    dim, count, boundary = exchange.dim, exchange.block_count, exchange.halo.boundary
    held, received = {0: (first, last)}, {}
    for distance, width, is_sent in exchange.hops:
        is_held = boundary == "periodic" and not is_sent
        ends = held[distance % count if is_held else 0]
        end, start = (ends[0], 0) if distance > 0 else (ends[1], _reach(exchange) - width)
        cells = lax.slice_in_dim(end, start, start + width, axis=dim)
        if is_sent:
            targets = [
                i for i in range(count) if boundary == "periodic" or 0 <= i + distance < count
            ]
            pairs = [((target + distance) % count, target) for target in targets]
            cells = lax.ppermute(cells, exchange.axes, pairs)  # the other devices get zeros
            if width == exchange.block_size:
                held[distance % count] = cells, cells
        received[distance] = cells if is_sent or is_held else lax.full_like(cells, 0)

    if boundary == "edge":
        received = _repeat_edges(first, last, received, exchange)
    empty = lax.slice_in_dim(first, 0, 0, axis=dim)
    before = lax.concatenate([empty, *(received[d] for d in sorted(received) if d < 0)], dim)
    after = lax.concatenate([empty, *(received[d] for d in sorted(received) if d > 0)], dim)
    return before, after


def _repeat_edges(
    first: jax.Array, last: jax.Array, received: dict[int, jax.Array], exchange: Exchange
) -> dict[int, jax.Array]:
    """Fills each hop that passes the array's end with the outermost cell of the hop before it."""
    index = lax.axis_index(exchange.axes) if exchange.axes else 0
    filled: dict[int, jax.Array] = {}
    for distance in sorted(received, key=abs):
        if distance < 0:
            edge = lax.slice_in_dim(filled.get(distance + 1, first), 0, 1, axis=exchange.dim)
        else:
            edge = lax.slice_in_dim(filled.get(distance - 1, last), -1, None, axis=exchange.dim)
        is_inside = (index + distance >= 0) & (index + distance < exchange.block_count)
        filled[distance] = jnp.where(is_inside, received[distance], edge)
    return filled
