"""Lets our kernels run when the caller has set JAX's rank or dtype promotion to be strict."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets ranks and dtypes mix as they do by default. It also serves as a decorator."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
