"""Turns `segment_ids`, in each form that it may have, into one array for each sequence."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def for_queries_and_keys(
    segment_ids: Any, query: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
    """The ids, of shapes `(batch, queries)` and `(batch, keys)` and with one dtype."""
    if segment_ids is None:
        return None, None
    # Nested lists of numbers are one array, even if it has two rows.
    is_pair = (
        isinstance(segment_ids, tuple | list)
        and len(segment_ids) == 2
        and _as_array(segment_ids[0]).ndim == query.ndim - 2
    )
    of_queries, of_keys = map(_as_array, segment_ids if is_pair else [segment_ids] * 2)
    if (of_queries.shape, of_keys.shape) != (query.shape[:-2], key.shape[:-2]):
        got = f"shapes {of_queries.shape} and" if is_pair else "one array of shape"
        raise ValueError(
            f"segment_ids must have an id for each query, {query.shape[:-2]}, and for each key, "
            f"{key.shape[:-2]}, but got {got} {of_keys.shape}. Pass one array if those shapes are "
            "the same, and otherwise a pair. To share ids across the batch, use jnp.broadcast_to."
        )
    dtype = jnp.int64 if 8 in (of_queries.itemsize, of_keys.itemsize) else jnp.int32
    both = np.promote_types(of_queries.dtype, of_keys.dtype)
    if both.kind == "f" or both.itemsize > np.dtype(dtype).itemsize:  # signed with unsigned
        raise ValueError(
            f"The queries' segment_ids are {of_queries.dtype} and the keys' are {of_keys.dtype}, "
            "so a negative id could be taken for a large one. Give both the same dtype."
        )
    return jnp.atleast_2d(of_queries.astype(dtype)), jnp.atleast_2d(of_keys.astype(dtype))


def _as_array(ids: Any) -> jax.Array:
    is_on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ids))
    if ids is None or isinstance(ids, Mapping):
        raise ValueError(
            "segment_ids must be one array, or a pair of arrays for the queries and the keys, but "
            f"got {'None in a pair' if ids is None else 'a mapping'}."
        )
    ids = np.asarray(ids) if is_on_host else jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"segment_ids must be integers, but they are {ids.dtype}. Convert them with astype."
        )
    if is_on_host and (ids.astype(jax.dtypes.canonicalize_dtype(ids.dtype)) != ids).any():
        raise ValueError(
            "segment_ids do not fit in 32 bits, so JAX would wrap them round and might join two "
            "segments. Renumber them, with np.unique(ids, return_inverse=True)[1]."
        )
    return jnp.asarray(ids)
