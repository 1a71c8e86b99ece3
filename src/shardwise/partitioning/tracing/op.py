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
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Effects
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from shardwise._messages import shorten
from shardwise.partitioning.planning.halos import exchanges
from shardwise.partitioning.rule.binding import misfit_of_blocks
from shardwise.partitioning.rule.signature import Assignment, Signature
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.context import NO_MESH, CallContext, without_trace_caches
from shardwise.partitioning.tracing.fingerprint import Fingerprint, Trace
from shardwise.partitioning.tracing.halos import fold, pad
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.random_draws import repeats_of_a_draw, shared_key_error
from shardwise.shardings.specs import Axes

T = TypeVar("T")
Arrays = Sequence[jax.Array]
Types = tuple[jax.ShapeDtypeStruct, ...]
Kernel = Callable[[Assignment, Arrays], Arrays]  # from blocks to blocks
Transform = Callable[[Kernel, Assignment, Arrays], Arrays]  # a kernel that calls another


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


WHOLE = Split((), NO_MESH)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A user's kernel gets an `Op` for each call. Those that traced alike are equal."""

    name: str
    rule: str  # for error messages
    signature: Signature
    kernel: Kernel
    operand_names: tuple[str, ...]  # for error messages. A closed-over array has none
    context: CallContext
    is_builtin: bool
    cache: Cache  # shared by the calls of one kernel with the same types
    traces: dict[Split, Trace] = field(default_factory=dict)  # those made at the call
    source: tuple["Op", Transform] | None = None  # and its transformation
    tangent_of: tuple[int, ...] | None = None  # the operands of the source that have tangents
    forward_split: Split | None = None  # for a derivative, if that was known
    free_factors: frozenset[str] = frozenset()  # those added since, which the planner may split
    is_pinned: bool = False  # whether it has residuals that hold only under `forward_split`
    linearized_from: "Op | None" = None  # the op whose custom rules made those residuals

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return id(self.cache)

    def __eq__(self, other: object) -> bool:
        """JAX lowers the equal ops of a program once."""
        return isinstance(other, Op) and self.cache is other.cache and self.traces == other.traces

    def __call__(self, *operands: jax.Array) -> Arrays:
        """The kernel on whole operands. JAX's caches hold a parameter weakly if it is callable."""
        signature = self.signature
        with self.context.with_settings():
            blocks = map(pad, operands, (exchanges(x, {}, {}) for x in signature.operands))
            results = evaluate(self.trace(WHOLE).closed, list(blocks))
            return list(map(fold, results, (exchanges(y, {}, {}) for y in signature.results)))

    def add_to(self, fingerprint: Fingerprint) -> None:
        traces = [self.whole] if self.is_builtin else self.traces.values()
        fingerprint.structure += [self.name, self.signature]
        fingerprint.structure += [trace.fingerprint.structure for trace in traces]
        fingerprint.objects += [trace.fingerprint.objects for trace in traces]
        fingerprint.has_rules |= self.has_rules

    @cached_property
    def operand_types(self) -> Types:
        return tuple(operand.type for operand in self.signature.operands)

    @cached_property
    def result_types(self) -> Types:
        return tuple(result.type for result in self.signature.results)

    @property
    def declared(self) -> "Op":
        """The op that the user wrote, without the transformations."""
        return self.source[0].declared if self.source else self

    @property
    def whole(self) -> Trace:
        return self.traces.get(WHOLE) or self.kept_trace(WHOLE)

    @property
    def has_rules(self) -> bool:
        return not self.is_builtin and self.whole.fingerprint.has_rules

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

    def transformed(
        self, name: str, transform: Transform, forward_split: Split | None = None, **changes: Any
    ) -> "Op":
        """The op whose kernel is `transform` of this one's, with `changes` to the signature."""
        signature = replace(self.signature, **changes)
        added = dict(signature.splittable).keys() - dict(self.signature.splittable).keys()
        forward_split = self.forward_split if self.is_pinned else forward_split
        is_inherited = forward_split is self.forward_split
        return replace(
            self,
            name=f"{name}({self.name})" if name else self.name,
            signature=signature,
            kernel=partial(transform, self.kernel),
            traces={},
            source=(self, transform),
            tangent_of=None,
            forward_split=forward_split,
            free_factors=self.free_factors | added if is_inherited else frozenset(),
        )

    def own_part_of(self, split: Split) -> Split:
        """A derived op's split, without the factors that the transformations added."""
        factors = dict(self.signature.splittable)
        return Split.of({f: axes for f, axes in split.factor_axes if f in factors}, split.mesh)

    def trace(self, split: Split) -> Trace:
        """The kernel for the blocks that `split` gives, as it was at the call."""
        if self.is_builtin:
            return self._checked_trace(self.kernel, split)
        return self._from_the_call(split) or self._guarded_trace(split)

    def kept_trace(self, split: Split) -> Trace:
        """`trace`, for a split that is known at the call. Derived ops will transform this jaxpr."""
        self.traces[split] = trace = self.trace(split)
        return trace

    def guard(self) -> None:
        """Raises unless the copy of the closure still traces as the kernel did at the call."""
        if not self.is_builtin:
            with without_trace_caches():
                self._retrace_whole()

    def guard_rules(self) -> None:
        """Raises if a NumPy array in the source's custom rules has been changed in place.

        JAX traces such a rule once and keeps the array itself, where `Trace` cannot copy it.
        """
        if self.linearized_from:
            self.linearized_from.guard_rules()
        if self.source and self.source[0].has_rules:
            self._as_at_the_call(self._transform(self.source[0].whole, WHOLE))

    def run(self, kernel: Kernel, split: Split) -> ClosedJaxpr:
        """Traces `kernel` on the blocks that `split` gives."""
        axes, sizes = split.assignment, split.mesh.shape
        shapes = [operand.kernel_shape(axes, sizes) for operand in self.signature.operands]
        types = [x.update(shape=s) for x, s in zip(self.operand_types, shapes, strict=True)]

        def on_blocks(blocks: Arrays) -> Arrays:
            try:
                return kernel(axes, blocks)
            except Exception as error:  # here, so that this note comes before JAX's own
                text = ", ".join(f"{factor} over {over}" for factor, over in axes.items())
                error.add_note(
                    f"This came from tracing the kernel of {self.name} on blocks of shapes "
                    f"{shapes}, with {text or 'no factor split'}."
                )
                raise

        return self.context.make_jaxpr(on_blocks, types, sizes)[0]

    def check(self, closed: ClosedJaxpr, split: Split, most_repeats: float = 1) -> None:
        """Raises unless the results are the blocks that the rule implies, with their own draws."""
        signature, assignment, sizes = self.signature, split.assignment, split.mesh.shape
        if misfit := misfit_of_blocks(signature, assignment, sizes, closed.out_avals):
            blocks = zip(self.operand_names, closed.in_avals, strict=False)
            raise ValueError(
                f"The kernel of {self.name} does not fit {self.rule}. For the blocks "
                f"{shorten(', '.join(f'{name} {aval.shape}' for name, aval in blocks))} it must "
                f"return {misfit}. Take each shape from the blocks' shapes, check that each "
                "pattern names the right factors, or put those that cannot be split in "
                "need_replication_factors."
            )
        if assignment and not self.is_builtin and not self.is_pinned:
            axes = [sum(operand.spec(assignment), ()) for operand in signature.operands]
            if repeats_of_a_draw(self.whole.closed.jaxpr, closed.jaxpr, axes, sizes) > most_repeats:
                named = (factor for factor, _ in signature.splittable if "#" not in factor)
                raise shared_key_error(self.declared.name, next(named, "rows"))

    def _checked_trace(self, kernel: Kernel, split: Split) -> Trace:
        trace = Trace(self.run(kernel, split))
        self.check(trace.closed, split)
        return trace

    def _from_the_call(self, split: Split) -> Trace | None:
        source = self.source and self.source[0]
        if split in self.traces or not source:
            return self.traces.get(split)
        if not (known := source._from_the_call(source.own_part_of(split))):
            return None
        if known.fingerprint.has_rules:
            return self._transform(known, split)
        return self.cache.get(split, lambda: self._transform(known, split), known.fingerprint)

    def _transform(self, of_source: Trace, split: Split) -> Trace:
        assert self.source is not None
        source, transform = self.source
        with suppress(jax.errors.UnexpectedTracerError):
            kernel = partial(transform, lambda _, blocks: evaluate(of_source.closed, blocks))
            if not (trace := self._checked_trace(kernel, split)).closes_over_tracer:
                return trace
        # A custom rule closes over one of the kernel's arrays, so it works only inside the kernel.
        source.guard()
        return self._checked_trace(self.kernel, split)

    def _guarded_trace(self, split: Split) -> Trace:
        # The guard is slow, so it is skipped for a pair of traces that has passed it before.
        whole = self.whole.fingerprint.structure
        passed = self.cache.get(("passed the guard", split), list[object], whole)
        trace = attempt(self._checked_trace, self.kernel, split) if passed else None
        if not isinstance(trace, Trace) or trace.fingerprint.structure not in passed:
            with without_trace_caches():
                self._retrace_whole()
                trace = self._checked_trace(self.kernel, split)
            passed[:] = [trace.fingerprint.structure]
        return trace

    def _retrace_whole(self) -> Trace:
        if self.source is None:
            return self._as_at_the_call(attempt(self._checked_trace, self.kernel, WHOLE))
        of_source = self.source[0]._retrace_whole()
        if not of_source.fingerprint.has_rules:
            return self.whole
        return self._as_at_the_call(attempt(self._transform, of_source, WHOLE))

    def _as_at_the_call(self, again: Trace | Exception) -> Trace:
        at_the_call = self.whole.fingerprint.structure
        if isinstance(again, Trace) and again.fingerprint.structure == at_the_call:
            return again
        raise ValueError(
            f"The kernel of {self.declared.name} has changed since the call. It is traced again "
            "for each device's blocks, and something that it reads from outside itself now has "
            "another value: a class attribute, another module's global, a NumPy array changed in "
            "place, a counter that the kernel advances, or a variable behind a jax.jit that cached "
            "its old value. Pass that value as an operand or a static argument."
        ) from (again if isinstance(again, Exception) else None)


def inexact(types: Types) -> tuple[int, ...]:
    """The indices of the arrays that have derivatives."""
    return tuple(i for i, type_ in enumerate(types) if jnp.issubdtype(type_.dtype, jnp.inexact))


def attempt(function: Callable[..., T], *args: object) -> T | Exception:
    """What `function(*args)` returns or raises. It runs a user's code, which may raise anything."""
    try:
        return function(*args)
    except Exception as error:
        return error
