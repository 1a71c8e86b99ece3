"""Moves mesh axes between the dimensions of a block, padding those that they do not divide."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from shardwise.ops.fft.search import Move

# Identifies a dimension while a block is reshaped: an int for one of the original dimensions, a
# mesh axis's name for one that indexes that axis's devices, and None for the inside of a tile.
Label = int | str | None

_TILE = 8


def apply_move(block: jax.Array, move: Move, innermost: int, upcoming: Sequence[int]) -> jax.Array:
    """Runs `move`. `innermost` and `upcoming` affect only its speed.

    XLA transforms only trailing dimensions. So the previous transform left the dimension
    `innermost` contiguous in memory, and the next needs the dimensions `upcoming` to be last.
    """
    group = sum(move.removed_axes, ())
    if not group:
        return _slice(block, move)
    order = [*(dim for dim in range(block.ndim) if dim not in upcoming), *upcoming]
    if any(move.added_axes):
        pieces, labels = _pack(block, move, innermost, order)
        pieces = lax.all_to_all(pieces, group, 0, 0)
    else:
        pieces, labels = lax.all_gather(block, group), list(range(block.ndim))
    return _unpack(pieces, labels, move, innermost, order)


def split(block: jax.Array, position: int, count: int) -> jax.Array:
    """Makes one dimension into `count` equal pieces, with zeros at the end if need be."""
    size = block.shape[position]
    if size % count:
        block = jnp.pad(block, [(0, -size % count * (p == position)) for p in range(block.ndim)])
    before, after = block.shape[:position], block.shape[position + 1 :]
    return block.reshape(*before, count, -(-size // count), *after)


def merge(block: jax.Array, position: int, size: int) -> jax.Array:
    """Undoes `split`, for a dimension that had this size."""
    return lax.slice_in_dim(lax.collapse(block, position, position + 2), 0, size, axis=position)


def _slice(block: jax.Array, move: Move) -> jax.Array:
    for dim, axes in enumerate(move.added_axes):
        for axis in axes:
            pieces = split(block, dim, lax.axis_size(axis))
            block = lax.dynamic_index_in_dim(pieces, lax.axis_index(axis), dim, keepdims=False)
    return block


def _pack(
    block: jax.Array, move: Move, innermost: int, order: list[int]
) -> tuple[jax.Array, list[Label]]:
    """A stack of one piece for each device, and the labels of a piece's dimensions."""
    labels: list[Label] = list(range(block.ndim))
    for dim, axes in enumerate(move.added_axes):
        for axis in axes:
            block = split(block, labels.index(dim), lax.axis_size(axis))
            labels.insert(labels.index(dim), axis)
    piece: list[Label] = list(order)
    position = labels.index(innermost)
    size = block.shape[position]
    if innermost != order[-1] and size and size % _TILE == 0:
        # Packing and unpacking are copies, and XLA fuses a transpose into each, but does not tile
        # it. So packing moves whole tiles and unpacking transposes them, and both stay in cache.
        block = split(block, position, size // _TILE)
        labels.insert(position + 1, None)
        piece.append(None)
    group = sum(move.removed_axes, ())
    block = _transpose(block, labels, [*group, *piece])
    return block.reshape(lax.axis_size(group), *block.shape[len(group) :]), piece


def _unpack(
    pieces: jax.Array, piece: list[Label], move: Move, innermost: int, order: list[int]
) -> jax.Array:
    """Concatenates the received pieces along the dimensions that lost mesh axes."""
    group = sum(move.removed_axes, ())
    block = pieces.reshape(*map(lax.axis_size, group), *pieces.shape[1:])
    labels: list[Label] = []
    for dim in order:
        labels += [*move.removed_axes[dim], dim]
    if None in piece:
        labels.insert(labels.index(innermost) + 1, None)
    block = _transpose(block, [*group, *piece], labels)
    if None in piece:
        position = labels.index(innermost)
        block = merge(block, position, block.shape[position] * _TILE)
    for position, dim in enumerate(order):
        for count in reversed(range(len(move.removed_axes[dim]))):
            remaining = move.target[dim] + move.removed_axes[dim][:count]
            block = merge(block, position + count, -(-move.shape[dim] // lax.axis_size(remaining)))
    return _transpose(block, order, range(block.ndim))


def _transpose(block: jax.Array, labels: Sequence[Label], order: Sequence[Label]) -> jax.Array:
    return block.transpose([labels.index(label) for label in order])
