"""Pairs query heads with key heads when the queries' heads are split more finely.

The rules write the queries' heads as `(h r)` and the keys' as `(h k)`. Usually `h` counts the key
heads and `k` is 1. But 12 query heads on 4 devices do not keep to the groups of 3 key heads. Then
`h` is smaller, and a device picks what it needs from its `k` key heads.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from shardwise.shardings.known import known_sharding, mesh_of, undecided_axes
from shardwise.shardings.specs import Axes, block_count, to_spec


def group_count(query: jax.Array, key_heads: int, out_sharding: NamedSharding | None) -> int:
    """The size of `h`. On Auto axes it is chosen for the finest split that the mesh allows."""

    def blocks(sharding: NamedSharding) -> int:
        return block_count(to_spec(sharding.spec, query.ndim)[-2], sharding.mesh.shape)

    most = blocks(known_sharding(query) or jax.typeof(query).sharding)
    if known_sharding(query) is None:
        most *= block_count(undecided_axes(mesh := mesh_of([query])), mesh.shape)
    most = math.gcd(query.shape[-2], math.lcm(most, blocks(out_sharding) if out_sharding else 1))
    return key_heads if key_heads % most == 0 else math.gcd(most, key_heads)


def key_heads_of_runs(query_heads: int, key_heads: int, axes: Axes) -> jax.Array:
    """The key head for each equal run of a block's query heads. `axes` split only the latter."""
    group = query_heads * jax.lax.axis_size(axes) // key_heads
    starts = jnp.arange(0, query_heads, math.gcd(query_heads, group), dtype=jnp.int32)
    return (jax.lax.axis_index(axes) * query_heads + starts) // group
