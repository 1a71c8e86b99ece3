"""The `scale` argument of both attentions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def with_static_scale(query: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """The kernels take a constant, so a traced scale goes into the queries.

    They become float32 at least, since 16 bits would round the product or overflow.
    """
    if np.ndim(scale):
        raise ValueError(f"scale must be one number, but got shape {np.shape(scale)}.")
    if isinstance(scale, jax.core.Tracer):
        wide = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
        return query.astype(wide) * scale.astype(wide), 1.0
    return query, query.shape[-1] ** -0.5 if scale is None else float(scale)
