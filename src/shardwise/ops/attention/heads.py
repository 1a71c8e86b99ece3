"""Repeats the key heads when they are too few to be split as the query heads are.

On Auto axes the split is unknown while tracing, so the heads are repeated for the finest split that
the mesh allows. A device then drops the copies in its own block. XLA fuses the two steps, so the
kernel and the ring handle no more heads than they need.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from shardwise.ops.attention.kernels.operands import Operands
from shardwise.shardings.known import known_sharding, mesh_of, undecided_axes
from shardwise.shardings.specs import block_count, to_spec


def repeats_needed(query: jax.Array, key: jax.Array, out_sharding: NamedSharding | None) -> int:
    """The copies of each key head needed to split the keys' heads as finely as the queries'."""

    def blocks(sharding: NamedSharding) -> int:
        return block_count(to_spec(sharding.spec, 4)[2], sharding.mesh.shape)

    if (sharding := known_sharding(query)) is not None:
        most = blocks(sharding)
    else:
        mesh = mesh_of([query, key])
        most = blocks(jax.typeof(query).sharding) * block_count(undecided_axes(mesh), mesh.shape)
    most = math.gcd(
        query.shape[2], most if out_sharding is None else math.lcm(most, blocks(out_sharding))
    )
    return math.lcm(most, key.shape[2]) // key.shape[2]


def repeat(x: Operands, repeats: int) -> Operands:
    def repeated(keys: jax.Array) -> jax.Array:
        shape = *keys.shape[:3], repeats, keys.shape[3]
        return jax.lax.collapse(jnp.broadcast_to(keys[:, :, :, None], shape), 2, 4)

    return x if repeats == 1 else x._replace(key=repeated(x.key), value=repeated(x.value))


def drop_repeats(block: Operands, repeats: int) -> Operands:
    """One head from each run of copies in a device's block."""
    stride = math.gcd(repeats, block.key.shape[2])
    key, value = (jax.lax.slice_in_dim(x, 0, None, stride, 2) for x in (block.key, block.value))
    return block._replace(key=key, value=value)


def pad_repeats(gradient: jax.Array, heads: int) -> jax.Array:
    """The transpose of `drop_repeats`: the copies that it dropped get no gradient."""
    gap = heads // gradient.shape[2] - 1
    padding = [(0, gap, gap) if dim == 2 else (0, 0, 0) for dim in range(4)]
    return jax.lax.pad(gradient, jnp.zeros((), gradient.dtype), padding)


def add_repeats(gradient: jax.Array, keys: jax.Array) -> jax.Array:
    """The transpose of `repeat`, sharded as `keys` is."""
    if gradient.shape == keys.shape:
        return gradient
    batch, tokens, heads, features = keys.shape

    def add(gradient: jax.Array) -> jax.Array:
        return gradient.reshape(batch, tokens, heads, -1, features).sum(3)

    typed = jax.typeof(gradient).sharding.update(spec=jax.typeof(keys).sharding.spec)
    if not typed.mesh.explicit_axes:
        return add(gradient)
    # The copies of one head lie along a part of a mesh axis, which no Explicit type expresses.
    return jax.sharding.auto_axes(add, axes=typed.mesh.explicit_axes, out_sharding=typed)(gradient)
