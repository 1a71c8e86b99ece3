"""The handling of arguments that `dot_product_attention` and `paged_attention` share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from shardwise.ops.attention.kernels.arrays import sum_dtype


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
