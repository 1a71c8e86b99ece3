"""Lets NumPy work on arrays of every JAX dtype, narrow floats and random keys included."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def eps(dtype: np.dtype) -> float:
    """The dtype's relative spacing, or 0 for integers and booleans."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def is_narrow(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_data(value: ArrayLike) -> ArrayLike:
    """The integers in a typed random key. Any other value is returned as it is."""
    return jax.random.key_data(value) if is_key(value) else value


def on_host(tree: object) -> list[np.ndarray]:
    return [np.asarray(key_data(leaf)) for leaf in jax.tree.leaves(tree)]


def as_double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values, with zero for whatever is not finite."""
    return np.nan_to_num(np.abs(as_double(array)), nan=0, posinf=0)


def with_values(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` in the dtype of `array`, if that is a float. Any other array is left as it is."""
    return np.asarray(values).astype(array.dtype) if eps(array.dtype) else array
