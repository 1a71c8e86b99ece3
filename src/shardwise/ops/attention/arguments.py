"""Checks attention's arguments, and converts those that may have several forms."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardwise.ops.attention.kernels.operands import Operands
from shardwise.ops.attention.kernels.softmax import sum_dtype


def with_static_scale(query: jax.Array, scale: ArrayLike | None) -> tuple[jax.Array, float]:
    """The queries, and a static scale for the kernels. A traced scale is folded into the queries.

    Those then become float32 at least, since 16 bits would round the product or overflow.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if np.ndim(scale):
        raise ValueError(f"scale must be one number, but got shape {np.shape(scale)}.")
    if isinstance(scale, jax.core.Tracer):
        query, scale = query.astype(sum_dtype(query)), scale.astype(sum_dtype(query))
        is_finite = jnp.isfinite(query)  # or a NaN in the padding would reach the scale's gradient
        return jnp.where(is_finite, jnp.where(is_finite, query, 0) * scale, query), 1.0
    return query, float(scale)  # type: ignore[arg-type]  # a complex scale raises here


def static_soft_cap(cap: float | None) -> float | None:
    """The cap as a number. Its limits keep `scores / cap` well inside float32's range."""
    if cap is None:
        return None
    is_number = not isinstance(cap, jax.core.Tracer | bool | np.bool_ | str) and np.ndim(cap) == 0
    if not (is_number and np.isrealobj(cap) and 1e-20 <= float(cap) <= 1e20):
        raise ValueError(
            "logits_soft_cap must be one positive number, from 1e-20 to 1e20 and known while "
            f"tracing, but got {cap!r}. For no cap, pass None."
        )
    return float(cap)


def check_dtypes(names: str, *arrays: jax.Array, convert: str) -> None:
    """Requires one floating dtype. The error lists `names`, and advises converting `convert`."""
    dtypes = [array.dtype.name for array in arrays]
    if len(set(dtypes)) > 1 or dtypes[0] not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(
            f"{names} must all be float16, bfloat16, float32 or float64, and the same, "
            f"but they are {', '.join(dtypes)}. Convert {convert} with astype."
        )


def check_queries_and_keys(x: Operands) -> None:
    shapes = f"Got query {x.query.shape}, key {x.key.shape} and value {x.value.shape}."
    if not all(2 <= array.ndim <= 4 for array in (x.query, x.key, x.value)):
        raise ValueError(
            "query, key and value must be (batch, tokens, heads, features), or the same without "
            f"the batch. For more batch dimensions, reshape or use jax.vmap. {shapes}"
        )
    query, key, value = ((1, 1, *array.shape)[-4:] for array in (x.query, x.key, x.value))
    if key[:3] != value[:3] or not value[3]:
        raise ValueError(
            f"key and value must have one shape, but for their features, above 0. {shapes}"
        )
    if query[0] != key[0]:
        raise ValueError(f"query and key must have one batch size. {shapes}")
    if query[3] != key[3] or not key[3]:
        raise ValueError(f"query and key must have one number of features, above 0. {shapes}")
    if not (query[2] and key[2]) or query[2] % key[2]:
        raise ValueError(
            f"The query heads ({query[2]}) must be a positive multiple of the key heads "
            f"({key[2]}). Heads come after tokens: (batch, tokens, heads, features). {shapes}"
        )
    check_dtypes("query, key and value", x.query, x.key, x.value, convert="them")


def check_masking(x: Operands) -> None:
    batch, queries, query_heads, _ = (1, 1, *x.query.shape)[-4:]
    scores = batch, query_heads, queries, (1, 1, *x.key.shape)[-3]
    for name, array in [("bias", x.bias), ("mask", x.mask)]:
        if array is None:
            continue
        sizes = zip(array.shape[::-1], scores[::-1], strict=False)
        if array.ndim > 4 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"{name} must broadcast to (batch, heads, queries, keys) = {scores}, but its shape "
                f"is {array.shape}. Put a 1 for each dimension that it does not vary along."
            )
    if x.bias is not None and jnp.iscomplexobj(x.bias):
        raise ValueError(f"bias must be real, but it is {x.bias.dtype}.")
    if x.mask is not None and x.mask.dtype != bool:
        raise ValueError(
            f"mask must be boolean, but it is {x.mask.dtype}. Convert it with astype(bool), or "
            "pass an additive mask as bias."
        )
    lengths = {"query_seq_lengths": x.query_lengths, "key_value_seq_lengths": x.key_lengths}
    for name, array in lengths.items():
        if array is not None and (array.shape != (batch,) or array.dtype != jnp.int32):
            raise ValueError(
                f"{name} must be int32 of shape ({batch},), a length for each sequence, but it is "
                f"{array.dtype} of shape {array.shape}."
            )


def static_window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    try:
        left, right = (size, size) if np.ndim(size) == 0 else size
        return operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise ValueError(
            "local_window_size must be an integer or a pair (left, right) of them, known while "
            f"tracing, but got {size!r}. For a window that is traced, pass a mask."
        ) from None


def segment_ids_of_each(
    segment_ids: Any, query: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
    """The ids, of shapes `(batch, queries)` and `(batch, keys)` and with one dtype."""
    if segment_ids is None:
        return None, None
    # Nested lists of numbers are one array, even if it has two rows.
    is_pair = (
        isinstance(segment_ids, tuple | list)
        and len(segment_ids) == 2
        and _as_ids(segment_ids[0]).ndim == query.ndim - 2
    )
    of_queries, of_keys = map(_as_ids, segment_ids if is_pair else [segment_ids] * 2)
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


def _as_ids(ids: Any) -> jax.Array:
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
