"""`paged_attention`: one decode step over a paged cache, which stays where it is."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from shardwise._reasons import because
from shardwise.ops.attention.kernels import decode
from shardwise.ops.attention.kernels.portable import or_zero
from shardwise.ops.attention.scaling import with_static_scale
from shardwise.ops.promotion import standard_promotion
from shardwise.partitioning.partitioned import partitioned
from shardwise.partitioning.rule import Rule
from shardwise.shardings.known import known_sharding, mesh_in_effect
from shardwise.shardings.out_sharding import OutSharding
from shardwise.shardings.specs import Axes, block_count, to_spec


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    lengths: ArrayLike,
    page_indices: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Attention from one new token of each sequence to its keys and values in a paged cache.

    Token t of sequence b lies in slot `t % page_size` of page `page_indices[b, t // page_size]`.
    The result is that of copying each sequence's pages out and calling
    `jax.nn.dot_product_attention`, but no such copy is made. It is a custom call on CPU, and plain
    JAX elsewhere. Sequences may share pages. Slots and page indices past a sequence's length may
    hold anything, even NaN.

    Splitting the batch and the heads needs no collective, even with fewer key heads than devices.
    A cache that is split by pages stays in place too, and the devices' results are merged with two
    small all-reduces. Keep `page_size` and `dim` whole, or the cache has to move.

    A sequence of length 0 gives zeros. One that needs a page index outside the cache, or is longer
    than its row of `page_indices` allows, gives NaN: a compiled program cannot raise an error.

    Args:
        q: `(batch, heads, dim)`.
        k_pages: `(kv_heads, pages, page_size, dim)`. Each key head serves `heads // kv_heads`
            consecutive query heads.
        v_pages: Shaped like `k_pages`. All three have one floating dtype.
        lengths: Integers of shape `(batch,)`: how many tokens each sequence has in the cache.
        page_indices: Integers of shape `(batch, pages_per_sequence)`.
        scale: Multiplies the scores. The default is `dim ** -0.5`.
        out_sharding: A `PartitionSpec`, `NamedSharding` or `Format` for the result. By default it
            follows `q`.

    Returns:
        An array of the shape and dtype of `q`.

    Raises:
        ValueError: If the shapes or the dtypes do not fit together.

    Example:
        >>> q, pages = jnp.ones((2, 4, 32)), jnp.ones((1, 8, 16, 32))
        >>> lengths, page_indices = jnp.array([20, 5]), jnp.array([[3, 0], [7, -1]])
        >>> sw.paged_attention(q, pages, pages, lengths, page_indices).shape
        (2, 4, 32)
    """
    q, *cache = map(jnp.asarray, (q, k_pages, v_pages))
    lengths, page_indices = map(_as_indices, (lengths, page_indices))
    _check(q, cache[0], cache[1], lengths, page_indices)
    q, scale = with_static_scale(q, scale)
    grouped = _splits_between_groups(q, len(cache[0]))
    return paged_decode(q, *cache, lengths, page_indices, scale, grouped, out_sharding=out_sharding)


def _as_indices(x: ArrayLike) -> jax.Array:
    """Outside its 64-bit mode, JAX would narrow a NumPy array without saturating."""
    return jnp.asarray(_int32(x) if isinstance(x, np.ndarray) and x.dtype.kind in "iu" else x)


def _check(q: Any, k_pages: Any, v_pages: Any, lengths: Any, page_indices: Any) -> None:
    shapes = f"Got q {q.shape}, k_pages {k_pages.shape} and v_pages {v_pages.shape}."
    if q.ndim != 3 or k_pages.ndim != 4 or k_pages.shape != v_pages.shape:
        raise ValueError(
            "q must be (batch, heads, dim), and k_pages and v_pages must both be "
            f"(kv_heads, pages, page_size, dim). {shapes}"
        )
    batch, heads, dim = q.shape
    if dim != k_pages.shape[3] or not dim:
        raise ValueError(f"q and the pages must have one last dimension, above 0. {shapes}")
    if not (heads and len(k_pages)) or heads % len(k_pages):
        raise ValueError(
            f"The query heads ({heads}) must be a positive multiple of the key heads "
            f"({len(k_pages)}), which are the first dimension of the pages. {shapes}"
        )
    dtypes = [x.dtype.name for x in (q, k_pages, v_pages)]
    if len(set(dtypes)) > 1 or dtypes[0] not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(
            "q, k_pages and v_pages must all be float16, bfloat16, float32 or float64, and the "
            f"same, but they are {', '.join(dtypes)}. Convert q with astype."
        )
    for name, x, ndim in [("lengths", lengths, 1), ("page_indices", page_indices, 2)]:
        if x.ndim != ndim or len(x) != batch or not jnp.issubdtype(x.dtype, jnp.integer):
            shape = f"({batch},)" if ndim == 1 else f"({batch}, pages_per_sequence)"
            raise ValueError(
                f"{name} must be integers of shape {shape}, but it is {x.dtype} of shape {x.shape}."
            )


# The batch and head factors are dot_product_attention's. Where a mesh axis may split both the key
# heads and their groups, no factor can be given that axis, and repeating the key heads would copy
# the cache. Then the query heads get a factor of their own, and the kernel pairs the heads up.
_GROUPED = Rule(
    "b (h g) d, h p s d, h p s d, b, b i -> b (h g) d",
    need_replication_factors=("d",),
    permutation_factors=("p",),
)
_UNGROUPED = Rule(
    "b n d, h p s d, h p s d, b, b i -> b n d",
    need_replication_factors=("d",),
    permutation_factors=("n", "h", "p"),
)


def _choose_rule(
    q: Any, k_pages: Any, v_pages: Any, lengths: Any, page_indices: Any, scale: float, grouped: bool
) -> Rule:
    return _GROUPED if grouped else _UNGROUPED


def _splits_between_groups(q: jax.Array, key_heads: int) -> bool:
    """Whether every device is sure to hold whole groups of query heads, or part of the only one."""
    if (known := known_sharding(q)) is not None:
        blocks = block_count(to_spec(known.spec, 3)[1], known.mesh.shape)
    else:
        blocks = mesh_in_effect([jax.typeof(q).sharding.mesh]).size or 1
    return key_heads == 1 or key_heads % math.gcd(blocks, q.shape[1]) == 0


def _size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def _index(axes: Axes) -> Any:
    return lax.axis_index(axes) if axes else 0


def _resplit(x: jax.Array, source: tuple[Axes, ...], target: tuple[Axes, ...]) -> jax.Array:
    changes = [
        (d, old, new) for d, (old, new) in enumerate(zip(source, target, strict=True)) if old != new
    ]
    with because("the queries are split differently from the cache, which stays in place"):
        for dimension, old, _ in changes:
            x = lax.all_gather(x, old, axis=dimension, tiled=True) if old else x
    for dimension, _, new in changes:
        size = x.shape[dimension] // _size(new)
        x = lax.dynamic_slice_in_dim(x, _index(new) * size, size, dimension)
    return x


def _int32(x: Any) -> Any:
    """Saturates, so that a huge index does not wrap round to a valid one."""
    ours, theirs = jnp.iinfo(jnp.int32), jnp.iinfo(x.dtype)
    return x.clip(max(ours.min, theirs.min), min(ours.max, theirs.max)).astype(jnp.int32)


@partitioned(_choose_rule, static_argnames=("scale", "grouped"))
@standard_promotion()
def paged_decode(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    scale: float,
    grouped: bool,
    *,
    mesh_axes: Mapping[str, Axes],
) -> jax.Array:
    """Brings the queries to the devices that hold their keys, if they are not there already."""
    batch_axes, key_axes, page_axes = mesh_axes["b"], mesh_axes["h"], mesh_axes["p"]
    head_axes = key_axes + mesh_axes["g"] if grouped else mesh_axes["n"]
    batch_there = tuple(axis for axis in batch_axes if axis not in key_axes + page_axes)
    finer = head_axes[len(key_axes) :]
    if key_axes + finer != head_axes or set(finer) & {*page_axes, *batch_there}:
        finer = ()
    given, there = (batch_axes, head_axes), (batch_there, key_axes + finer)

    q = _resplit(q, given, there)
    lengths, table = (_resplit(_int32(x), given[:1], there[:1]) for x in (lengths, page_indices))
    out = _attend(q, k_pages, v_pages, lengths, table, scale, finer, page_axes)
    return _resplit(out, there, given)


def _attend(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    table: jax.Array,
    scale: float,
    finer: Axes,
    page_axes: Axes,
) -> jax.Array:
    """`finer` splits the query heads further than the key heads are split."""
    heads, (key_heads, pages, page_size, _) = q.shape[1], k_pages.shape
    group = heads * _size(finer) // key_heads
    run_starts = _index(finer) * heads + jnp.arange(0, heads, math.gcd(heads, group))
    own_table = table - _index(page_axes) * pages
    step = decode.Step(q, k_pages, v_pages, lengths, own_table, _int32(run_starts // group))
    out, peak, total = decode.attend(step, scale)
    if page_axes:
        out = _merge(out, peak[..., None], total[..., None], page_axes)

    needed = jnp.arange(table.shape[1]) * page_size < lengths[:, None]
    missing = needed & ((table < 0) | (table >= pages * _size(page_axes)))
    broken = missing.any(1) | (lengths > table.shape[1] * page_size)
    return jnp.where(broken[:, None, None], jnp.nan, out).astype(v_pages.dtype)


def _merge(out: jax.Array, peak: jax.Array, total: jax.Array, axes: Axes) -> jax.Array:
    with because("the cache is split by pages, so each device has seen only some of the tokens"):
        weight = total * jnp.exp(peak - or_zero(lax.pmax(lax.stop_gradient(peak), axes)))
        sums = lax.psum(jnp.concatenate([weight * out, weight], axis=2), axes)
    out, total = sums[..., :-1], sums[..., -1:]
    return out / jnp.where(total == 0, 1, total)
