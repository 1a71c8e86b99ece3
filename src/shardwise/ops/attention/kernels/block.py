"""What every local kernel is given: a block of queries, a block of keys, and who sees whom."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Tree = TypeVar("Tree")

_FAR = 2**30  # further than any two tokens lie apart, and safe to add to a position in int32


class Block(NamedTuple):
    """The operands of a local kernel.

    `band` is int32 of shape (B, 4), and stands for the lengths, the offsets, causality and the
    window. With `(queries, keys, lowest, highest) = band[b]`, query i of this block may see key j
    of this block if `i < queries`, `j < keys` and `lowest <= j - i <= highest`.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None
    band: jax.Array

    @property
    def sum_dtype(self) -> jnp.dtype:
        """The dtype of the kernel's sums and of its results."""
        return jnp.dtype(jnp.float64 if self.query.dtype == jnp.float64 else jnp.float32)


class Forward(NamedTuple):
    """Attention over some keys. Each query's log-sum-exp over them is `peak + log(total)`.

    The two are kept apart because a bias of -1e9 makes `peak` so large that adding to it does
    nothing. `peak` is the highest score, or near it. With no key to see, the three are 0, -inf, 1.
    """

    out: jax.Array
    peak: jax.Array
    total: jax.Array

    @classmethod
    def blind(cls, query: jax.Array) -> "Forward":
        out = jnp.zeros_like(query, jnp.promote_types(query.dtype, jnp.float32))
        total = jnp.ones_like(out, shape=out.shape[:-1])
        return cls(out, -jnp.inf * total, total)


class Backward(NamedTuple):
    """What the backward pass knows about each query, from all the keys and not only a block."""

    lse: jax.Array
    delta: jax.Array
    dout: jax.Array


Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]


def vary_alike(arrays: Tree) -> Tree:
    """Inside a `shard_map`, types each array as varying over every axis that any of them does.

    Loops and branches need that of their state, and a custom call's results lose it.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), arrays
    )


def make_band(
    query: jax.Array,
    key: jax.Array,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    query_offset: ArrayLike,
    key_offset: ArrayLike,
    causal: bool,
    window: tuple[int, int] | None,
) -> jax.Array:
    """`Block.band`, from positions in the whole sequence."""
    batch, queries = query.shape[:2]
    keys = key.shape[1]

    def inside(lengths: jax.Array | None, offset: ArrayLike, size: int) -> ArrayLike:
        return size if lengths is None else jnp.clip(jnp.maximum(lengths, 0) - offset, 0, size)

    left, right = (max(-_FAR, min(int(side), _FAR)) for side in window or (_FAR, _FAR))
    shift = jnp.subtract(query_offset, key_offset).astype(jnp.int32)
    columns = (
        inside(query_lengths, query_offset, queries),
        inside(key_lengths, key_offset, keys),
        jnp.clip(shift - left, -queries, keys),
        jnp.clip(shift + (min(right, 0) if causal else right), -queries, keys),
    )
    return jnp.stack([jnp.broadcast_to(c, (batch,)).astype(jnp.int32) for c in columns], axis=1)
