"""`matmul`: `jnp.matmul` on each device, with a rule built from the operands' shapes."""

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from shardwise.partitioning.partitioned import builtin
from shardwise.partitioning.rule.rule import Rule
from shardwise.shardings.out_sharding import OutSharding


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The matrix product, as `jax.numpy.matmul`, with broadcasting and vectors.

    Prefer it where the contraction may be split. It takes operands sharded in any way, also on
    Explicit axes, and sums with a reduce-scatter where the result is wanted split. Split by batch,
    rows and columns it has no collective.

    Args:
        a: Of shape `(..., m, k)` or `(k,)`.
        b: Of shape `(..., k, n)` or `(k,)`.
        precision: As in `jax.numpy.matmul`.
        preferred_element_type: The dtype of the result, and of the sum across devices.
        out_sharding: A `PartitionSpec`, `NamedSharding` or `Format` for the result. By default it
            is split as `a`'s batch and rows are, then as `b`'s batch and columns.

    Example:
        >>> sw.matmul(jnp.ones((3, 4, 8)), jnp.ones((8, 2))).shape
        (3, 4, 2)
    """
    for operand in (a, b):
        if not hasattr(operand, "shape") and not isinstance(operand, int | float | complex):
            raise TypeError(
                f"matmul takes arrays, but got a {type(operand).__name__}. Use jnp.asarray first."
            )
    return _matmul(a, b, precision, preferred_element_type, out_sharding=out_sharding)


def _rule(
    a: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct, _: PrecisionLike, dtype: DTypeLike | None
) -> Rule:
    if not a.ndim or not b.ndim:
        raise ValueError(
            f"matmul needs arrays of rank 1 or more, but got shapes {a.shape} and {b.shape}. "
            "To multiply by a scalar, use *."
        )
    batch_shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    batch = [f"b{index}" for index in range(len(batch_shape))]

    def batch_of(shape: tuple[int, ...]) -> str:
        skipped = len(batch) - len(shape)
        return " ".join(
            factor if size == full_size else f"broadcast_{factor}"
            for factor, size, full_size in zip(
                batch[skipped:], shape, batch_shape[skipped:], strict=True
            )
        )

    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    spec = (
        f"{batch_of(a.shape[:-2])} {rows} k, {batch_of(b.shape[:-2])} k {columns}"
        f" -> {' '.join(batch)} {rows} {columns}"
    )
    # Partial sums that are each rounded to a whole number do not add up to the rounded sum.
    if dtype is not None and not _is_inexact(dtype) and any(_is_inexact(x.dtype) for x in (a, b)):
        return Rule(spec, need_replication_factors=("k",))
    return Rule(spec, reduction_factors=("k",))


def _is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@builtin(_rule, static_argnames=("precision", "preferred_element_type"))
def _matmul(
    a: jax.Array, b: jax.Array, precision: PrecisionLike, preferred_element_type: DTypeLike | None
) -> jax.Array:
    return jnp.matmul(a, b, precision=precision, preferred_element_type=preferred_element_type)
