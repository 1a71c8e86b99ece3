"""`dot_product_attention`: checks the arguments, and calls the partitioned passes."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from shardwise.ops.attention import heads, passes, segments
from shardwise.ops.attention.arguments import check_dtypes, static_soft_cap, with_static_scale
from shardwise.ops.attention.kernels import Operands, Options
from shardwise.ops.attention.kernels.arrays import match_varying_axes
from shardwise.ops.attention.kernels.dispatch import Implementation
from shardwise.shardings.out_sharding import OutSharding, finish, resolve

_OutShardingPair = tuple[OutSharding, OutSharding]

# `jax.nn.dot_product_attention`'s value for a masked score, and its residual for a masked row.
_MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    return_lse: bool = False,
    balance: bool = True,
    out_sharding: OutSharding | _OutShardingPair = None,
) -> Any:
    """Scaled dot-product attention at any sharding, with memory linear in the sequence.

    It takes the arguments of `jax.nn.dot_product_attention` and gives its results. It adds packed
    sequences, a soft cap and a differentiable log-sum-exp. Prefer it when the sequence is long or
    split, or on a CPU. It never stores the matrix of scores.

    Splitting the batch and the heads needs no collective. That holds with fewer key heads than
    devices too, except that the gradient of a shared head is summed. When the sequences are split,
    keys and values go round a ring of permutes and are not gathered. Wholly masked blocks are
    skipped, and a short window goes only as far round as it reaches. Pass tokens in their natural
    order: causal work is balanced across the devices for you, provided that each holds an even
    number of tokens and there is no bias or mask. Nothing is padded, so a length that its mesh
    axes do not divide, as after `q[:, :-1]` on Auto axes, is gathered. Keep the length, and hide
    the spare tokens with the two `seq_lengths`.

    A query that may see no key gets zeros and no gradient, where JAX gives it the mean of the
    values. There is no forward mode (`jax.jvp`), and a second derivative is not linear in memory.

    A NaN or an infinity that `segment_ids`, a length or `mask` hides from a token reaches neither
    its result nor its gradients, although in JAX's it does. A block in which a NaN comes out is
    computed again, by a much slower kernel in plain JAX. So padding is best kept finite.

    Under `jax.checkpoint`, the backward pass runs the forward ring again. To prevent that, save the
    output and the log-sum-exp, which have these names::

        policy = jax.checkpoint_policies.save_only_these_names(
            "shardwise_attention_out", "shardwise_attention_lse"
        )

    For Flax's `nnx.MultiHeadAttention`, pass this as `attention_fn`::

        def attention_fn(q, k, v, bias=None, mask=None, **flax):
            drops = flax.get("dropout_rate") and not flax.get("deterministic")
            if drops or flax.get("module") is not None:
                raise ValueError(
                    "This attention stores no weights to drop out or to sow. "
                    "Set dropout_rate=0 and sow_weights=False."
                )
            dtype = flax.get("dtype") or jnp.result_type(q, k, v)
            batch = q.shape[:-3]
            def merged(x):  # with one batch dimension
                shape = jnp.broadcast_shapes(x.shape, (*batch, 1, 1, 1))
                if len(batch) > 1:
                    x = jnp.broadcast_to(x, shape).reshape(-1, *shape[-3:])
                return x
            arrays = q.astype(dtype), k.astype(dtype), v.astype(dtype), bias
            mask = None if mask is None else mask != 0  # Flax's are floats
            out = sw.dot_product_attention(
                *jax.tree.map(merged, (*arrays, mask)),
                is_causal=flax.get("is_causal", False),
            )
            return out.reshape(*batch, *out.shape[-3:])

    Args:
        query: `(batch, queries, heads, features)`, or the same without the batch.
        key: `(batch, keys, key_heads, features)`, or the same without the batch. Each key head
            serves `heads // key_heads` consecutive query heads.
        value: Shaped like `key`, except that its number of features may differ. All three have one
            floating dtype, and may be sharded differently.
        bias: Added to the scores. It broadcasts to `(batch, heads, queries, keys)`. A device needs
            its last dimension whole.
        mask: Boolean, true where a query may see a key, and otherwise like `bias`.
        scale: Multiplies the scores. The default is `features ** -0.5`. A traced one makes the
            kernel work in float32, which cuDNN does not.
        is_causal: Whether query i sees only keys 0 to i.
        query_seq_lengths: int32 of shape `(batch,)`. Queries past the length give zeros.
        key_value_seq_lengths: int32 of shape `(batch,)`. Keys past the length are not seen.
        local_window_size: `(left, right)`, or one number for both: query i sees only keys
            `i - left` to `i + right`.
        implementation: The kernel on each device: `"cpu"` for the C++ custom call, `"cudnn"`, or
            `"xla"` for plain JAX. By default, the best for the platform being compiled for, which
            on TPU is JAX's splash attention. `"cudnn"` raises if the dtype, the head size or the
            GPU does not suit it. cuDNN and splash attention leave to plain JAX each block that
            they do not take, such as one with a bias. The table below has the details.
        return_residual: Whether to return the log-sum-exp of the scores too. As in JAX, it has the
            queries' dtype, and no gradient flows through it. To train through it, use `return_lse`.
        segment_ids: For packed sequences: integers of shape `(batch, tokens)`, or a pair of such
            arrays for the queries and the keys. A query sees only the keys that have its id. Ids
            need not be sorted or contiguous, and none is special, so give padding an id of its
            own. `is_causal` and the window still count positions in the whole row. Without
            `jax_enable_x64`, `jax.jit` keeps only the low 32 bits of an argument's ids.
        logits_soft_cap: Replaces the scores with `cap * tanh(scores / cap)`, after the scale and
            before the bias and the mask. A positive number, known while tracing.
        return_lse: Whether to return the log-sum-exp of the scores too, with a gradient, as
            attention sinks and the merging of two attentions need. It is float32, or float64 if
            the operands are. For a query that sees no key it is about -2.4e38, and not -inf, so
            that a merge gives no NaN.
        balance: Whether a causal ring may move the tokens to zigzag order, which evens out the
            devices' work. With `False`, only the keys, their ids and the values travel. That is
            better when the query heads far outnumber the key heads, or when packed segments are
            shorter than a device's block.
        out_sharding: A `PartitionSpec`, `NamedSharding` or `Format` for the output, or a pair of
            them if the log-sum-exp is returned. By default the output follows `query`, and the
            log-sum-exp follows the output.

    Returns:
        The output, shaped like `query` but with the features of `value`. With `return_lse` or
        `return_residual`, the pair of it and the log-sum-exp, of shape `query.shape[:-1]`.

    Raises:
        ValueError: If the shapes, the dtypes or the options do not fit together.

    Example:
        >>> mesh = jax.make_mesh((2, 4), ("batch", "sequence"))
        >>> sharding = NamedSharding(mesh, P("batch", "sequence"))
        >>> q = k = v = jax.device_put(jnp.ones((2, 64, 3, 16)), sharding)
        >>> set(sw.explain(sw.dot_product_attention, q, k, v).kinds)
        {'collective-permute'}
    """
    given = query, key, value, bias, mask, query_seq_lengths, key_value_seq_lengths, None, None
    x = Operands._make(None if array is None else jnp.asarray(array) for array in given)
    _check_queries_and_keys(x)
    _check_masking(x)
    if return_lse and return_residual:
        raise ValueError(
            "return_lse and return_residual both ask for the log-sum-exp. Pass one: return_lse "
            "has a gradient, and return_residual is as in JAX."
        )
    ids = segments.for_queries_and_keys(segment_ids, x.query, x.key)

    shapes = (*x.query.shape[:-1], x.value.shape[-1]), x.query.shape[:-1]
    x = Operands._make([*map(_four_dimensional, x[:5]), x.query_lengths, x.key_lengths, *ids])
    query, scale = with_static_scale(x.query, scale)
    # In a shard_map, the transpose of this cast sums the gradient of a replicated operand.
    x = match_varying_axes(x._replace(query=query))
    options = Options(
        scale=scale,
        causal=bool(is_causal),
        window=_window(local_window_size),
        implementation=implementation,
        soft_cap=static_soft_cap(logits_soft_cap),
        balance=bool(balance),
        return_lse=bool(return_lse),
    )
    out_shardings = _one_for_each_result(out_sharding, return_lse or return_residual)
    batched = _batched_out_shardings(out_shardings, shapes, x)
    out, lse = passes.attend(x, options, heads.repeats_needed(x.query, x.key, batched[0]), batched)

    out = finish(_without_batch(out, shapes[0]), out_shardings[0], jax.tree.leaves(x))
    if not (return_lse or return_residual):
        return out
    lse = jnp.maximum(lse, _MASKED_SCORE)
    if return_residual:
        lse = jax.lax.stop_gradient(lse).astype(out.dtype)
    return out, finish(_without_batch(lse, shapes[1]), out_shardings[1], jax.tree.leaves(x))


def _four_dimensional(array: jax.Array | None) -> jax.Array | None:
    return array if array is None or array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def _without_batch(result: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return result.squeeze(range(result.ndim - len(shape))) if result.shape != shape else result


def _check_queries_and_keys(x: Operands) -> None:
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


def _check_masking(x: Operands) -> None:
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


def _window(size: Any) -> tuple[int, int] | None:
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


def _one_for_each_result(
    out_sharding: OutSharding | _OutShardingPair, has_lse: bool
) -> _OutShardingPair:
    if not (has_lse and isinstance(out_sharding, tuple | list)):
        return cast(OutSharding, out_sharding), None  # `resolve` refuses a pair
    if len(out_sharding) != 2:
        raise ValueError(
            "out_sharding must be the output's sharding, or a pair of it and the log-sum-exp's, "
            f"but got {out_sharding!r}."
        )
    return out_sharding[0], out_sharding[1]


def _batched_out_shardings(
    out_shardings: _OutShardingPair, shapes: Sequence[tuple[int, ...]], x: Operands
) -> passes.OutShardings:
    """`out_shardings`, checked and with a batch dimension. The lse's defaults to the output's."""

    def batched(sharding: NamedSharding | None) -> NamedSharding | None:
        added = [None] * (4 - len(shapes[0]))
        return sharding and sharding.update(spec=PartitionSpec(*added, *sharding.spec))

    operands = jax.tree.leaves(x)
    out, lse = (batched(resolve(out_shardings[i], shapes[i], operands)) for i in (0, 1))
    if lse is None and out is not None:
        lse = out.update(spec=PartitionSpec(*out.spec[:3]))
    return out, lse
