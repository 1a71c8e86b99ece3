"""`dot_product_attention`: brings the arguments to one form, and calls the partitioned passes."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from shardwise.ops.attention import arguments, heads, passes
from shardwise.ops.attention.kernels.dispatch import KERNELS
from shardwise.ops.attention.kernels.operands import Implementation, Operands, Options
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
    axes do not divide, as after `q[:, :-1]` on Auto axes, may be gathered. Keep the length, and
    hide the spare tokens with the two `seq_lengths`.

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
    given = query, key, value, bias, mask, query_seq_lengths, key_value_seq_lengths
    arrays: list[Any] = [None if array is None else jnp.asarray(array) for array in given]
    x = Operands(*arrays)
    arguments.check_queries_and_keys(x)
    arguments.check_masking(x)
    if implementation not in (names := (None, *KERNELS)):
        raise ValueError(f"implementation must be one of {names}, but got {implementation!r}.")
    if return_lse and return_residual:
        raise ValueError(
            "return_lse and return_residual both ask for the log-sum-exp. Pass one: return_lse "
            "has a gradient, and return_residual is as in JAX."
        )
    ids = arguments.segment_ids_of_each(segment_ids, x.query, x.key)

    shapes = x.out_shape, x.query.shape[:-1]
    x = Operands(*jax.tree.map(_four_dimensional, arrays[:5]), *arrays[5:], *ids)
    query, scale = arguments.with_static_scale(x.query, scale)
    x = _match_varying_axes(x._replace(query=query))
    out_shardings = _one_for_each_result(out_sharding, return_lse or return_residual)
    batched = _batched_out_shardings(out_shardings, shapes, x)
    options = Options(
        scale=scale,
        soft_cap=arguments.static_soft_cap(logits_soft_cap),
        causal=bool(is_causal),
        window=arguments.static_window(local_window_size),
        implementation=implementation,
        balance=bool(balance),
        return_lse=bool(return_lse),
        head_groups=heads.group_count(x.query, x.key.shape[2], batched[0]),
    )
    out, lse = passes.attend(x, options, batched)

    out = finish(_without_batch(out, shapes[0]), out_shardings[0], jax.tree.leaves(x))
    if not (return_lse or return_residual):
        return out
    lse = jnp.maximum(lse, _MASKED_SCORE)
    if return_residual:
        lse = jax.lax.stop_gradient(lse).astype(out.dtype)
    return out, finish(_without_batch(lse, shapes[1]), out_shardings[1], jax.tree.leaves(x))


def _four_dimensional(array: jax.Array) -> jax.Array:
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def _match_varying_axes(x: Operands) -> Operands:
    """In a `shard_map`, the transpose of this cast sums the gradient of a replicated operand."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(x)))
    return jax.tree.map(lambda a: jax.lax.pcast(a, (*sorted(axes - varying(a)),), to="varying"), x)


def _without_batch(result: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return result.squeeze(range(result.ndim - len(shape))) if result.shape != shape else result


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
        return sharding and sharding.update(spec=PartitionSpec(*added, *sharding.spec.partitions))

    operands = jax.tree.leaves(x)
    out, lse = (batched(resolve(out_shardings[i], shapes[i], operands)) for i in (0, 1))
    if lse is None and out is not None:
        lse = out.update(spec=PartitionSpec(*out.spec[:3]))
    return out, lse
