"""The interface of a local kernel. To add one, subclass `Kernel` and list it in `dispatch.py`."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from shardwise.ops.attention.kernels.arrays import sum_dtype


class Block(NamedTuple):
    """A local kernel's operands: those of `Operands`, with the positions reduced to `band`.

    `band` is int32 of shape (B, 4), and stands for the lengths, the offsets, causality and the
    window. With `(queries, keys, lowest, highest) = band[b]`, query i of this block may see key j
    of this block if `i < queries`, `j < keys` and `lowest <= j - i <= highest`. The segment ids
    are int32.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None
    band: jax.Array
    query_segments: jax.Array | None
    key_segments: jax.Array | None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.value.shape[-1]


class Attended(NamedTuple):
    """Attention over some keys. Each query's log-sum-exp over them is `peak + log(total)`.

    The two are kept apart because a bias of -1e9 makes `peak` so large that adding to it does
    nothing. `peak` is the highest score, or near it. A fully masked query has 0, -inf and 1.
    """

    out: jax.Array
    peak: jax.Array
    total: jax.Array

    @classmethod
    def fully_masked(cls, query: jax.Array, value: jax.Array) -> "Attended":
        out = jnp.zeros_like(query, sum_dtype(query), (*query.shape[:-1], value.shape[-1]))
        total = jnp.ones_like(out, shape=out.shape[:-1])
        return cls(out, -jnp.inf * total, total)


class BackwardInputs(NamedTuple):
    """For each query, what the backward pass needs from all the keys and not only this block's."""

    lse: jax.Array  # (B, T, N): the log-sum-exp of the scores, which may be -inf
    delta: jax.Array  # (B, T, N): `(dout * out).sum(-1) - dlse`
    dout: jax.Array  # (B, T, N, V): the cotangent of the output
    # The output and its cotangent, with no correction for the rounding of `lse`. Where they are
    # given, a kernel that computes `delta` itself may take them in place of the two above.
    uncorrected: tuple[jax.Array, jax.Array] | None = None


Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # query, key, value, bias


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Attention on one device, between one block of queries and one block of keys.

    A kernel does not communicate or check its operands, which are never empty. It holds at most a
    tile of the scores, skips tiles that are fully masked, and works under `jax.vmap`. Its results
    have the dtype `sum_dtype(query)`, so that blocks merge accurately.

    The fields are the static options. Instances compare by class and fields, so one can be a
    static argument of `jax.jit`.
    """

    scale: float
    soft_cap: float | None = None
    with_dbias: bool = False  # whether `backward` computes the bias's gradient, or gives None
    with_dlse: bool = False  # whether `BackwardInputs.delta` may have its term `dlse`
    isolates: bool = False  # whether a NaN must not pass a length, a mask or a segment's edge
    static_band: tuple[int, ...] | None = None  # each row of `Block.band`, if known while tracing
    platform: ClassVar[str | None] = None  # where it is the default, for `lax.platform_dependent`

    @staticmethod
    def usable(query: jax.Array) -> bool:
        """Whether to pick this kernel for `query` when the caller has named none."""
        return True

    @staticmethod  # noqa: B027 (optional to override)
    def require(query: jax.Array) -> None:
        """Raises an error if the caller has named this kernel, and it cannot take `query`."""

    @abc.abstractmethod
    def forward(self, block: Block) -> Attended:
        """The output, and the softmax's peak and total, over this block's keys."""

    @abc.abstractmethod
    def backward(self, block: Block, inputs: BackwardInputs) -> Gradients:
        """This block's terms of the gradients."""
