"""Repeats the key heads when they are too few to be split as the query heads are.

On Auto axes the split is unknown while tracing, so the heads are repeated for the finest split that
the mesh allows. A device then drops the copies in its own block. XLA fuses the two steps, so the
kernel and the ring handle no more heads than they need.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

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


def repeat(keys: jax.Array, repeats: int) -> jax.Array:
    if repeats == 1:
        return keys
    batch, tokens, heads, features = keys.shape
    copies = jnp.broadcast_to(keys[:, :, :, None], (batch, tokens, heads, repeats, features))
    return copies.reshape(batch, tokens, heads * repeats, features)


def drop_repeats(block: jax.Array, repeats: int) -> jax.Array:
    """One head from each run of copies in a device's block."""
    return jax.lax.slice_in_dim(block, 0, None, math.gcd(repeats, block.shape[2]), axis=2)


def pad_repeats(gradient: jax.Array, heads: int) -> jax.Array:
    """The transpose of `drop_repeats`: the copies that it dropped get no gradient."""
    gap = heads // gradient.shape[2] - 1
    whole = (0, 0, 0)
    return jax.lax.pad(
        gradient, jnp.zeros((), gradient.dtype), [whole, whole, (0, gap, gap), whole]
    )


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
