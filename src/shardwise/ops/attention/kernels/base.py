"""The interface of a local kernel. To add one, subclass `Kernel` and list it in `dispatch.py`."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple, TypeVar

import jax

from shardwise.ops.attention.kernels.operands import Operands, Options
from shardwise.ops.attention.kernels.softmax import Attended

Tree = TypeVar("Tree")  # a pytree of arrays
Arrays = tuple[jax.Array, ...]
Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # query, key, value, bias


class BackwardInputs(NamedTuple):
    """For each query, what the backward pass needs from all the keys and not only this block's."""

    lse: jax.Array  # (B, T, N): the log-sum-exp of the scores, which may be -inf
    delta: jax.Array  # (B, T, N): `(dout * out).sum(-1)`, less `dlse` under `return_lse`
    dout: jax.Array  # (B, T, N, V): the cotangent of the output
    # The output and its cotangent, with no correction for the rounding of `lse`. Where they are
    # given, a kernel that computes `delta` itself may take them in place of the two above.
    uncorrected: tuple[jax.Array, jax.Array] | None = None


@dataclasses.dataclass(frozen=True)  # so that it can be a static argument of `jax.jit`
class Kernel(abc.ABC):
    """Attention on one device, between one block of queries and one block of keys.

    A kernel does not communicate or check its operands, which are never empty and have int32
    segment ids. It holds at most a tile of the scores, skips tiles that are fully masked, and works
    under `jax.vmap`. Its results have the dtype `sum_dtype(query)`, so blocks merge accurately.
    """

    options: Options
    platform: ClassVar[str | None] = None  # where it is the default, for `lax.platform_dependent`

    @staticmethod
    def usable(query: jax.Array) -> bool:
        """Whether to pick this kernel for `query` when the caller has named none."""
        return True

    @staticmethod  # noqa: B027 (optional to override)
    def require(query: jax.Array) -> None:
        """Raises an error if the caller has named this kernel, and it cannot take `query`."""

    @abc.abstractmethod
    def forward(self, block: Operands) -> Attended:
        """The output (B, T, N, V), and the softmax's peak and total (B, T, N), over these keys."""

    @abc.abstractmethod
    def backward(self, block: Operands, inputs: BackwardInputs) -> Gradients:
        """This block's terms of the gradients. The bias's is None without `dbias_shape`."""
