"""Helpers for the arrays that attention's kernels and loops handle."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")  # a pytree of arrays
Arrays = tuple[jax.Array, ...]


def sum_dtype(query: jax.Array) -> jnp.dtype:
    """The dtype of the kernels' sums and results: at least float32."""
    return jnp.dtype(jnp.float64 if query.dtype == jnp.float64 else jnp.float32)


def or_zero(peak: jax.Array) -> jax.Array:
    """Replaces the -inf of a fully masked query with 0, so that `score - peak` is not NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def match_varying_axes(arrays: Tree) -> Tree:
    """Inside a `shard_map`, types each array as varying over every axis that any of them does.

    `scan` and `cond` need matching types, and a custom call's results are typed as not varying.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), arrays
    )
