"""`Op`: a kernel with its signature. Transforming an op gives another, so transformations nest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from shardwise import _compat
from shardwise.partitioning.signature import Assignment, MisfitError, Signature
from shardwise.shardings.specs import AxisSizes, block_shape

Kernel = Callable[[Assignment, Sequence[jax.Array]], Sequence[jax.Array]]

NO_MESH = AbstractMesh((), ())

# The settings that change what a kernel computes. A kernel is traced again after the `with` blocks
# around its call have ended, so it takes them along.
_SETTINGS: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)


def current_settings() -> tuple[Any, ...]:
    return tuple(setting.value for setting in _SETTINGS)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    rule: str  # for error messages
    signature: Signature
    kernel: Kernel
    operand_types: tuple[jax.ShapeDtypeStruct, ...]
    result_dtypes: tuple[Any, ...]
    settings: tuple[Any, ...]
    effects: frozenset[Any]
    tangent_of: tuple["Op", tuple[int, ...]] | None = None  # and the operands that have tangents
    derived: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    def derive(self, make: Callable[..., Any], *args: Any) -> Any:
        """`make(self, *args)`, remembered, so that a repeated call compiles nothing."""
        if (make, args) not in self.derived:
            self.derived[make, args] = make(self, *args)
        return self.derived[make, args]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_compat.varying_axes_unchecked())
            for setting, value in zip(_SETTINGS, self.settings, strict=True):
                stack.enter_context(setting(value))
            yield

    def run(
        self, assignment: Assignment, axis_sizes: AxisSizes, blocks: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        """The kernel on one device's blocks, with its results checked against the signature."""
        blocks = [
            _compat.weakly_typed(block) if type_.weak_type else block
            for block, type_ in zip(blocks, self.operand_types, strict=True)
        ]
        results = self.kernel(assignment, blocks)
        found = [(result.shape, str(result.dtype)) for result in results]
        expected = [
            (block_shape(array.shape, array.spec(assignment), axis_sizes), str(dtype))
            for array, dtype in zip(self.signature.results, self.result_dtypes, strict=True)
        ]
        if found != expected:
            raise MisfitError(
                f"The kernel of {self.name} does not fit {self.rule}. For blocks of shapes "
                f"{[block.shape for block in blocks]} it must return {expected}, but it returns "
                f"{found}. Take the result's shape from the operands' shapes, or put the factors "
                "that cannot be split in need_replication_factors."
            )
        return results

    def trace(self, assignment: Assignment, axis_sizes: AxisSizes) -> ClosedJaxpr:
        """The kernel alone, at the local shapes that `assignment` gives."""
        blocks = [
            type_.update(shape=block_shape(array.shape, array.spec(assignment), axis_sizes))
            for array, type_ in zip(self.signature.operands, self.operand_types, strict=True)
        ]
        with self.tracing(), outside_any_sharding():
            return jax.make_jaxpr(
                lambda *blocks: self.run(assignment, axis_sizes, blocks),
                axis_env=list(axis_sizes.items()),
            )(*blocks)

    @cached_property
    def whole(self) -> ClosedJaxpr:
        return self.trace({}, {})

    @cached_property
    def unread(self) -> frozenset[int]:
        """The operands that the kernel ignores, as the derivative of a linear kernel does."""
        _, read = dce_jaxpr(self.whole.jaxpr, [True] * len(self.result_dtypes))
        return frozenset(index for index, is_read in enumerate(read) if not is_read)


def outside_any_sharding() -> Any:
    """A context in which arrays have no shardings in their types, as inside a kernel."""
    context = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(context if context.manual_axes else NO_MESH)


def equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, at any depth."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def calls_host(traced: ClosedJaxpr) -> bool:
    names = (equation.primitive.name for equation in equations(traced.jaxpr))
    return any("callback" in name or name == "debug_print" for name in names)


def with_replaced(values: Sequence[Any], replacements: Mapping[int, Any]) -> list[Any]:
    return [replacements.get(index, value) for index, value in enumerate(values)]
