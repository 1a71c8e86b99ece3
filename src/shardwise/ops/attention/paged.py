"""`paged_attention`: one decode step over a paged cache, without resharding the cache."""

from collections.abc import Mapping, Sequence
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from shardwise._reasons import because
from shardwise.ops.attention import heads
from shardwise.ops.attention.arguments import check_dtypes, static_soft_cap, with_static_scale
from shardwise.ops.attention.kernels import decode
from shardwise.ops.attention.kernels.operands import Options
from shardwise.ops.promotion import standard_promotion
from shardwise.partitioning.partitioned import builtin
from shardwise.partitioning.planning.resharding import steps
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.tracing.collectives import reshard
from shardwise.shardings.out_sharding import OutSharding
from shardwise.shardings.specs import Axes, Spec


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    lengths: ArrayLike,
    page_indices: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Attention from one new token of each sequence to its keys and values in a paged cache.

    Token t of sequence b lies in slot `t % page_size` of page `page_indices[b, t // page_size]`.
    The result is that of copying each sequence's pages out and calling
    `jax.nn.dot_product_attention`, but no such copy is made. It is a custom call on CPU, and plain
    JAX elsewhere. Sequences may share pages. Slots and page indices past a sequence's length may
    hold anything, even NaN.

    Splitting the batch and the heads needs no collective, even with fewer key heads than devices.
    A cache that is split by pages stays in place too, and the devices' results are merged with two
    small all-reduces. Keep `page_size` and `dim` whole, or the cache has to move.

    Write a step's new key and value into the cache first, with `.at[...].set` as in the example.
    The write needs no collective if the key and the value are split by key heads as the cache is,
    and if none of the key, the value, `lengths` and `page_indices` is split by batch. In a `scan`
    on Auto axes, constrain the carried `lengths` to `P()`, or propagation splits it as `q` is. On
    Explicit axes, give `set` the argument `out_sharding=jax.typeof(pages).sharding`. Allocate the
    token's page before you write.
    `wrap_negative_indices=False` drops a write to page -1, which would land in the last page.

    A sequence of length 0 gives zeros. One that needs a page index outside the cache, or is longer
    than its row of `page_indices` allows, gives NaN: a compiled program cannot raise an error.

    Args:
        q: `(batch, heads, dim)`.
        k_pages: `(kv_heads, pages, page_size, dim)`. Each key head serves `heads // kv_heads`
            consecutive query heads.
        v_pages: Shaped like `k_pages`. All three have one floating dtype. Quantised caches are not
            supported.
        lengths: Integers of shape `(batch,)`: how many tokens each sequence has in the cache.
        page_indices: Integers of shape `(batch, pages_per_sequence)`.
        scale: Multiplies the scores. The default is `dim ** -0.5`. Pallas's paged attention for TPU
            does not scale its scores, so code that moves over from it passes `scale=1.0`.
        logits_soft_cap: Replaces the scaled scores with `cap * tanh(scores / cap)`.
        out_sharding: A `PartitionSpec`, `NamedSharding` or `Format` for the result. By default it
            follows `q`.

    Returns:
        An array of the shape and dtype of `q`.

    Raises:
        ValueError: If the shapes or the dtypes do not fit together.

    Example:
        >>> q, pages = jnp.ones((2, 4, 32)), jnp.ones((1, 8, 16, 32))
        >>> lengths, page_indices = jnp.array([20, 5]), jnp.array([[3, 0], [7, -1]])
        >>> number, slot = jnp.divmod(lengths, 16)
        >>> new = jnp.zeros((1, 2, 32))  # (kv_heads, batch, dim)
        >>> page = page_indices[jnp.arange(2), number]
        >>> pages = pages.at[:, page, slot].set(new, wrap_negative_indices=False)
        >>> sw.paged_attention(q, pages, pages, lengths + 1, page_indices).shape
        (2, 4, 32)
    """
    q, k_pages, v_pages = jnp.asarray(q), _as_cache(k_pages), _as_cache(v_pages)
    rest = k_pages, v_pages, _as_indices(lengths), _as_indices(page_indices)
    _check(q, *rest)
    q, scale = with_static_scale(q, scale)
    options = Options(scale, static_soft_cap(logits_soft_cap))
    options = options._replace(head_groups=heads.group_count(q, len(k_pages), None))
    return paged_decode((q, *rest, k_pages), options, out_sharding=out_sharding)


def _as_cache(pages: ArrayLike) -> Array:
    # A quantised cache, such as Pallas's QuantizedTensor, is a pair: integer pages and scales.
    if isinstance(pages, tuple) and len(pages) == 2 and np.ndim(pages[0]) == 4:
        found = f"a {type(pages).__name__} with scales"
    else:
        pages = jnp.asarray(pages)
        if pages.dtype.itemsize > 1 and not jnp.issubdtype(pages.dtype, jnp.integer):
            return pages
        found = pages.dtype.name
    raise ValueError(
        f"Quantised caches are not supported, and these pages are {found}. Keep k_pages and "
        "v_pages in bfloat16, float16 or float32, with any scales multiplied in."
    )


def _as_indices(x: ArrayLike) -> Array:
    """Clips NumPy integers to int32, since outside its 64-bit mode JAX would wrap them round."""
    return _int32(x) if isinstance(x, np.ndarray) and x.dtype.kind in "iu" else jnp.asarray(x)


def _check(q: Array, k_pages: Array, v_pages: Array, lengths: Array, page_indices: Array) -> None:
    shapes = f"Got q {q.shape}, k_pages {k_pages.shape} and v_pages {v_pages.shape}."
    if q.ndim != 3 or k_pages.ndim != 4 or k_pages.shape != v_pages.shape:
        raise ValueError(
            "q must be (batch, heads, dim), and k_pages and v_pages must both be "
            f"(kv_heads, pages, page_size, dim). {shapes}"
        )
    batch, query_heads, dim = q.shape
    if dim != k_pages.shape[3] or not dim:
        raise ValueError(f"q and the pages must have one last dimension, above 0. {shapes}")
    if not (query_heads and len(k_pages)) or query_heads % len(k_pages):
        raise ValueError(
            f"The query heads ({query_heads}) must be a positive multiple of the key heads "
            f"({len(k_pages)}), which are the first dimension of the pages. {shapes}"
        )
    check_dtypes("q, k_pages and v_pages", q, k_pages, v_pages, convert="q")
    for name, x, ndim in [("lengths", lengths, 1), ("page_indices", page_indices, 2)]:
        if x.ndim != ndim or len(x) != batch or not jnp.issubdtype(x.dtype, jnp.integer):
            shape = f"({batch},)" if ndim == 1 else f"({batch}, pages_per_sequence)"
            raise ValueError(
                f"{name} must be integers of shape {shape}, but it is {x.dtype} of shape {x.shape}."
            )


def _rule(arrays: Sequence[jax.ShapeDtypeStruct], options: Options) -> Rule:
    """The cache's heads are a factor of their own, since even a slice of the cache is a copy.

    The last operand is the keys again, and is never read. It links the two kinds of head for
    propagation, and for the result's default sharding.
    """
    return Rule(
        "b (h r) d, c p s d, c p s d, b, b i, (h k) pages s d -> b (h r) d",
        need_replication_factors=("d",),
        permutation_factors=("c", "p"),
        share_axes=product("bhr", "cp"),
        sizes={"h": options.head_groups},
    )


def _resplit(x: Array, source: Spec, target: Spec) -> Array:
    """Reshards a block whose leading dimensions are split as `source`."""
    whole = ((),) * (x.ndim - len(source))
    source, target = source + whole, target + whole
    sizes = {axis: lax.axis_size(axis) for axis in sum(source + target, ())}
    shape = tuple(n * lax.axis_size(axes) for n, axes in zip(x.shape, source, strict=True))
    with because("the queries are split differently from the cache, which stays in place"):
        return reshard(x, steps(shape, source, target, sizes), sizes)


def _int32(x: Array | np.ndarray) -> Array:
    """Clips before converting, so that a huge index does not wrap round to a valid one."""
    int32, own = jnp.iinfo(jnp.int32), jnp.iinfo(x.dtype)
    return jnp.asarray(x.clip(max(int32.min, own.min), min(int32.max, own.max)).astype(jnp.int32))


@builtin(_rule, static_argnames=("options",))
@standard_promotion()
def paged_decode(arrays: Sequence[Array], options: Options, mesh_axes: Mapping[str, Axes]) -> Array:
    """Reshards the queries to match the cache, attends, and reshards the result back."""
    q, k_pages, v_pages, *indices, _ = arrays
    batch_axes, key_axes, page_axes = mesh_axes["b"], mesh_axes["c"], mesh_axes["p"]
    head_axes = mesh_axes["h"] + mesh_axes["r"]
    local_batch_axes = tuple(axis for axis in batch_axes if axis not in key_axes + page_axes)
    group_axes = head_axes[len(key_axes) :]
    if key_axes + group_axes != head_axes or set(group_axes) & {*page_axes, *local_batch_axes}:
        group_axes = ()
    spec, local = (batch_axes, head_axes), (local_batch_axes, key_axes + group_axes)

    q = _resplit(q, spec, local)
    lengths, table = (_resplit(_int32(x), spec[:1], local[:1]) for x in indices)
    out = _attend((q, k_pages, v_pages, lengths, table), options, group_axes, page_axes)
    return _resplit(out, local, spec)


def _attend(arrays: Sequence[Array], options: Options, group_axes: Axes, page_axes: Axes) -> Array:
    """Attends to this device's pages. `group_axes` split the query heads but not the key heads."""
    q, k_pages, v_pages, lengths, table = arrays
    key_heads, pages, page_size, _ = k_pages.shape
    own_table = table - lax.axis_index(page_axes) * pages
    runs = heads.key_heads_of_runs(q.shape[1], key_heads, group_axes)
    block = decode.PagedBlock(q, k_pages, v_pages, lengths, own_table, runs)
    result = decode.attend(block, options)
    with because("the cache is split by pages, so each device has seen only some of the tokens"):
        result = result.merge_over(page_axes)

    needed = jnp.arange(table.shape[1]) * page_size < lengths[:, None]
    missing = needed & ((table < 0) | (table >= pages * lax.axis_size(page_axes)))
    broken = missing.any(1) | (lengths > table.shape[1] * page_size)
    return jnp.where(broken[:, None, None], jnp.nan, result.out).astype(v_pages.dtype)
