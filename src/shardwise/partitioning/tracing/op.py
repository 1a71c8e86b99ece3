"""`Op`: a kernel with its signature, and the one place that decides when the kernel is traced.

A jaxpr traced at global shapes cannot run on blocks, so there is a trace for each split. It comes
from the first of these that applies:

1. The op has it already, from the call.
2. The op is a transformation of one that has it, so that jaxpr is transformed.
3. The kernel runs again, from the copy of its closure. A guard first traces the copy at global
   shapes, and refuses it unless that gives the jaxpr from the call.

A built-in kernel reads no state, so it needs no guard, and is traced whenever it is lowered.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Effects, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from shardwise._messages import shorten
from shardwise.partitioning.planning.halos import exchanges
from shardwise.partitioning.rule.binding import why_that_size
from shardwise.partitioning.rule.signature import Array, Assignment, Shape, Signature
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.context import NO_MESH, CallContext, without_trace_caches
from shardwise.partitioning.tracing.fingerprint import Fingerprint, Trace
from shardwise.partitioning.tracing.halos import fold, pad
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.random_draws import repeats_of_a_draw, shared_key_error
from shardwise.shardings.specs import Axes, block_shape

T = TypeVar("T")
Kernel = Callable[[Assignment, Sequence[jax.Array]], Sequence[jax.Array]]  # from blocks to blocks
Types = tuple[jax.ShapeDtypeStruct, ...]


class Split(NamedTuple):
    """The mesh axes of the factors that are split. Under `shard_map` the mesh is all Manual."""

    factor_axes: tuple[tuple[str, Axes], ...]
    mesh: AbstractMesh

    @classmethod
    def of(cls, assignment: Assignment, mesh: AbstractMesh) -> "Split":
        factor_axes = tuple(sorted(pair for pair in assignment.items() if pair[1]))
        return cls(factor_axes, mesh) if factor_axes or mesh.manual_axes else WHOLE

    @property
    def assignment(self) -> dict[str, Axes]:
        return dict(self.factor_axes)

    def kernel_shape(self, array: Array) -> Shape:
        """The shape of the array's block, with its halos."""
        return array.padded(block_shape(array.shape, array.spec(self.assignment), self.mesh.shape))


WHOLE = Split((), NO_MESH)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A user's kernel gets an `Op` for each call. Those that traced alike are equal."""

    name: str
    rule: str  # for error messages
    signature: Signature
    kernel: Kernel
    operand_names: tuple[str, ...]  # for error messages. A closed-over array has none
    operand_types: Types
    result_types: Types
    context: CallContext
    is_builtin: bool
    cache: Cache  # shared by the calls of one kernel with the same types
    traces: dict[Split, Trace] = field(default_factory=dict)  # those made at the call
    source: tuple["Op", Callable[[Kernel], Kernel]] | None = None  # and its transformation
    tangent_of: tuple[int, ...] | None = None  # the operands of the source that have tangents
    forward_split: Split | None = None  # for a derivative, if that was known

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return id(self.cache)

    def __eq__(self, other: object) -> bool:
        """JAX lowers the equal ops of a program once."""
        return self is other or (
            isinstance(other, Op)
            and self.cache is other.cache
            and self._fingerprints() == other._fingerprints()
        )

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """The kernel on whole operands. JAX's caches hold a parameter weakly if it is callable."""
        signature = self.signature
        with self.context.with_settings():
            blocks = map(pad, operands, (exchanges(x, {}, {}) for x in signature.operands))
            results = evaluate(self.trace(WHOLE).closed, list(blocks))
            return list(map(fold, results, (exchanges(y, {}, {}) for y in signature.results)))

    def add_to(self, fingerprint: Fingerprint) -> None:
        fingerprint.structure += [self.name, self.signature]
        for trace in [self.whole] if self.is_builtin else self.traces.values():
            fingerprint.extend(trace.fingerprint)
        fingerprint.has_rules |= self.has_rules

    @property
    def declared_name(self) -> str:
        """The kernel's own name, without those of the transformations."""
        return self.source[0].declared_name if self.source else self.name

    @property
    def whole(self) -> Trace:
        return self.traces.get(WHOLE) or self.kept_trace(WHOLE)

    @property
    def has_rules(self) -> bool:
        return not self.is_builtin and self.whole.fingerprint.has_rules

    @property
    def has_logsumexp(self) -> bool:
        """Whether the op, or one that it is derived from, has that reduction."""
        reductions = (result.reduction for result in self.signature.results)
        return "logsumexp" in reductions or bool(self.source and self.source[0].has_logsumexp)

    @property
    def effects(self) -> Effects:
        return frozenset() if self.is_builtin else self.whole.closed.effects

    @cached_property
    def unread(self) -> frozenset[int]:
        """The operands that the kernel ignores, as the derivative of a linear kernel does."""
        _, read = dce_jaxpr(self.whole.closed.jaxpr, [True] * len(self.result_types))
        return frozenset(index for index, is_read in enumerate(read) if not is_read)

    def derive(self, make: Callable[..., "Op"], *args: Hashable) -> "Op":
        """`make(self, *args)`, which builds its result with `transformed`."""
        cache = self.cache.get((make, args), Cache)
        if self.is_builtin:
            return cache.get("op", lambda: replace(make(self, *args), cache=cache))
        derived = replace(make(self, *args), cache=cache)
        derived.kept_trace(WHOLE)  # now is when JAX would run a custom rule
        return derived

    def transformed(self, name: str, transform: Callable[[Kernel], Kernel]) -> "Op":
        return replace(
            self,
            name=f"{name}({self.name})",
            kernel=transform(self.kernel),
            traces={},
            source=(self, transform),
            tangent_of=None,
            forward_split=None,
        )

    def trace(self, split: Split) -> Trace:
        """The kernel for the blocks that `split` gives, as it was at the call."""
        if self.is_builtin:
            return self.trace_unguarded(split)
        if split in self.traces:
            return self.traces[split]
        if self.source and (known := self.source[0].traces.get(self._split_of_source(split))):
            if known.fingerprint.has_rules:
                return self._transform(known, split)
            return self.cache.get(split, lambda: self._transform(known, split), known.fingerprint)
        return self._trace_guarded(split)

    def declared_kernel(self, split: Split) -> tuple["Op", Jaxpr]:
        """The op without its transformations, and its jaxpr for the blocks of `split`."""
        if self.source:
            return self.source[0].declared_kernel(self._split_of_source(split))
        return self, self.trace(split).closed.jaxpr

    def kept_trace(self, split: Split) -> Trace:
        """`trace`, for a split that is known at the call. Derived ops will transform this jaxpr."""
        self.traces[split] = trace = self.trace(split)
        return trace

    def trace_unguarded(self, split: Split) -> Trace:
        return self.checked(self.run(self.kernel, split), split)

    def guard(self) -> None:
        """Raises unless the copy of the closure still traces as the kernel did at the call."""
        if not self.is_builtin:
            with without_trace_caches():
                self._retrace_whole()

    def guard_rules(self) -> None:
        """Raises if a NumPy array in the source's custom rules has been changed in place.

        JAX traces such a rule once and keeps the array itself, where `Trace` cannot copy it.
        """
        if self.source and self.source[0].has_rules:
            again = self._transform(self.source[0].whole, WHOLE)
            if again.fingerprint.structure != self.whole.fingerprint.structure:
                raise self._stale()

    def make_jaxpr(
        self,
        function: Callable[..., Sequence[jax.Array]],
        shapes: Sequence[Shape],
        split: Split,
        sees_mesh: bool = True,
    ) -> ClosedJaxpr:
        """Traces `function` on blocks of the operands, in the context of the call."""
        blocks = [x.update(shape=s) for x, s in zip(self.operand_types, shapes, strict=True)]
        mesh = split.mesh if split.mesh.manual_axes else self.context.mesh
        axes = dict(self.context.named_axes) | dict(split.mesh.shape)
        with self.context.for_tracing(mesh if sees_mesh else NO_MESH):
            return jax.make_jaxpr(function, axis_env=list(axes.items()))(*blocks)

    def run(self, kernel: Kernel, split: Split) -> ClosedJaxpr:
        """Traces `kernel` on the blocks that `split` gives."""

        def on_blocks(*blocks: jax.Array) -> Sequence[jax.Array]:
            try:
                return kernel(split.assignment, blocks)
            except Exception as error:
                axes = ", ".join(f"{factor} over {axes}" for factor, axes in split.factor_axes)
                error.add_note(
                    f"This came from tracing the kernel of {self.name} on blocks of shapes "
                    f"{[block.shape for block in blocks]}, with {axes or 'no factor split'}."
                )
                raise

        shapes = list(map(split.kernel_shape, self.signature.operands))
        return self.make_jaxpr(on_blocks, shapes, split, sees_mesh=self.is_builtin)

    def checked(self, closed: ClosedJaxpr, split: Split) -> Trace:
        """Raises unless the results are the blocks that the rule implies, with their own draws."""
        self.check_shapes(closed, split)
        trace = Trace(closed)
        if self.repeats_of_a_draw(trace.closed, split) > 1:
            raise self.shared_key_error()
        return trace

    def repeats_of_a_draw(self, closed: ClosedJaxpr, split: Split) -> float:
        if self.is_builtin or not split.factor_axes:
            return 1
        axes = [sum(operand.spec(split.assignment), ()) for operand in self.signature.operands]
        return repeats_of_a_draw(self.whole.closed.jaxpr, closed.jaxpr, axes, split.mesh.shape)

    def shared_key_error(self) -> ValueError:
        named = (factor for factor, _ in self.signature.splittable if "#" not in factor)
        return shared_key_error(self.declared_name, next(named, "rows"))

    def check_shapes(self, closed: ClosedJaxpr, split: Split) -> None:
        found = [(aval.shape, str(aval.dtype)) for aval in closed.out_avals]
        expected = [
            (split.kernel_shape(y), str(type_.dtype))
            for y, type_ in zip(self.signature.results, self.result_types, strict=True)
        ]
        if found != expected:
            blocks = zip(self.operand_names, closed.in_avals, strict=False)
            pairs = enumerate(zip(self.signature.results, expected, found, strict=False))
            wrong = [
                f"{y.name or f'result {index}'} as {right[1]}{list(right[0])}, but it returns "
                f"{given[1]}{list(given[0])}{self._about_halos(y, right[0], given[0])}"
                for index, (y, right, given) in pairs
                if right != given
            ]
            raise ValueError(
                f"The kernel of {self.name} does not fit {self.rule}. For the blocks "
                f"{shorten(', '.join(f'{name} {aval.shape}' for name, aval in blocks))} it must "
                f"return {wrong[0] if wrong else f'{len(expected)} arrays, not {len(found)}'}. "
                "Take each shape from the blocks' shapes, check that each pattern names the right "
                "factors, or put those that cannot be split in need_replication_factors."
            )

    def _about_halos(self, result: Array, expected: Shape, found: Shape) -> str:
        """A further sentence for `check_shapes`, if a dimension of the wrong size has a halo."""
        operand_halos = [operand.halos for operand in self.signature.operands]
        interior = result.padded(expected, sign=-1)
        for dim, size, right, given in zip(result.dims, interior, expected, found, strict=False):
            why = why_that_size(dim[0].name, size, result.halos, operand_halos)
            if why and right != given:
                return f". {why.removesuffix('.')}"
        return ""

    def _transform(self, of_source: Trace, split: Split) -> Trace:
        assert self.source is not None
        source, transform = self.source
        try:
            kernel = transform(lambda _, blocks: evaluate(of_source.closed, blocks))
            trace = self.checked(self.run(kernel, split), split)
            if not trace.closes_over_tracer:
                return trace
        except jax.errors.UnexpectedTracerError:
            pass
        # A custom rule closes over one of the kernel's arrays, so it works only inside the kernel.
        source.guard()
        return self.trace_unguarded(split)

    def _trace_guarded(self, split: Split) -> Trace:
        def structures(trace: Trace) -> object:
            return self.whole.fingerprint.structure, trace.fingerprint.structure

        # The guard is slow, so it is skipped for a pair of traces that has passed it before.
        passed = self.cache.get(("passed the guard", split), list[object])
        trace = attempt(self.trace_unguarded, split) if passed else None
        if isinstance(trace, Trace) and structures(trace) in passed:
            return trace
        with without_trace_caches():
            self._retrace_whole()
            trace = self.trace_unguarded(split)
        passed[:] = [structures(trace)]
        return trace

    def _retrace_whole(self) -> Trace:
        again: Trace | Exception
        if self.source is None:
            again = attempt(self.trace_unguarded, WHOLE)
        else:
            of_source = self.source[0]._retrace_whole()
            if not of_source.fingerprint.has_rules:
                return self.whole
            again = attempt(self._transform, of_source, WHOLE)
        at_the_call = self.whole.fingerprint.structure
        if isinstance(again, Trace) and again.fingerprint.structure == at_the_call:
            return again
        raise self._stale() from (again if isinstance(again, Exception) else None)

    def _stale(self) -> ValueError:
        return ValueError(
            f"The kernel of {self.declared_name} has changed since the call. It is traced again "
            "for each device's blocks, and something that it reads from outside itself now has "
            "another value: a class attribute, another module's global, a NumPy array changed in "
            "place, a counter that the kernel advances, or a variable behind a jax.jit that cached "
            "its old value. Pass that value as an operand or a static argument."
        )

    def _split_of_source(self, split: Split) -> Split:
        assert self.source is not None
        factors = {factor.name for factor in self.source[0].signature.splittable}
        return Split.of({f: axes for f, axes in split.factor_axes if f in factors}, split.mesh)

    def _fingerprints(self) -> dict[Split, Fingerprint]:
        return {split: trace.fingerprint for split, trace in self.traces.items()}


def inexact(types: Types) -> tuple[int, ...]:
    """The indices of the arrays that have derivatives."""
    return tuple(i for i, type_ in enumerate(types) if jnp.issubdtype(type_.dtype, jnp.inexact))


def attempt(trace: Callable[..., T], *args: object) -> T | Exception:
    """What `trace(*args)` returns or raises. It runs a user's kernel, which may raise anything."""
    try:
        return trace(*args)
    except Exception as error:
        return error
