"""`Definition`: what was given to `partitioned`. It turns a call's arguments into an `Op`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.binding import operand_sizes
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Assignment
from shardwise.partitioning.tracing.arguments import Arguments, Parameters
from shardwise.partitioning.tracing.building import as_operand, build, plain_type, types_of
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.closures import Snapshot
from shardwise.partitioning.tracing.context import CallContext
from shardwise.partitioning.tracing.mesh_axes import MeshAxes
from shardwise.partitioning.tracing.op import Op, Types
from shardwise.partitioning.tracing.passes import Passes, Vjp, refuse_call_from_own_pass
from shardwise.shardings.known import known_sharding

RuleFunction = Callable[..., Rule | str]


class Call(NamedTuple):
    op: Op
    result_tree: PyTreeDef
    operands: list[jax.Array]  # the closed-over arrays come last
    passes: Passes | None = None  # if the op has `defvjp`
    closed_over_by_passes: Sequence[jax.Array] = ()


class Definition:
    """A kernel, its rule and its parameters.

    `is_builtin` promises that the kernel reads no state, and is right when factors share an axis.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        rule: Rule | RuleFunction,
        as_rule: Callable[[object], Rule],
        parameters: Parameters,
        is_builtin: bool,
    ) -> None:
        self.parameters = parameters
        self._kernel, self._rule, self._as_rule = kernel, rule, as_rule
        self._is_builtin, self._cache = is_builtin, Cache()
        self._vjp: Vjp | None = None

    def set_vjp(self, vjp: Vjp) -> None:
        self._vjp, self._cache = vjp, Cache()

    def with_keywords(self, keywords: Mapping[str, object]) -> "Definition":
        """The definition with these keyword arguments fixed. They need not be hashable."""
        kernel, rule = functools.partial(self._kernel, **keywords), self._rule
        rule = rule if isinstance(rule, Rule) else functools.partial(rule, **keywords)
        definition = Definition(kernel, rule, self._as_rule, Parameters(kernel), self._is_builtin)
        if vjp := self._vjp:
            definition.set_vjp(vjp._replace(forward=functools.partial(vjp.forward, **keywords)))
        return definition

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        refuse_call_from_own_pass(self.parameters)
        arguments, operands = self.parameters.split(args, kwargs)
        types = self._types_of(arguments, operands)
        rule = self._rule_for(arguments, operands, types)
        if len(operands) < len(rule._operands):  # the rule may have a pattern for a default
            with_defaults = self.parameters.split(args, kwargs, with_defaults=True)
            if len(with_defaults[1]) == len(rule._operands):
                arguments, operands = with_defaults
                types = self._types_of(arguments, operands)

        closed_over, restored = self._copy_closure(arguments.static_values)
        closed_types, parameters = types_of(closed_over), self.parameters

        def named_types() -> dict[str, jax.ShapeDtypeStruct]:
            return dict(zip(parameters.operand_names(arguments), types, strict=True))

        def mesh_axes(assignment: Assignment) -> MeshAxes:
            sizes = operand_sizes(rule, {name: x.shape for name, x in named_types().items()})
            return MeshAxes.of(rule._factors(), assignment, sizes)

        def tree_kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> object:
            with restored(blocks[len(types) :]) as (kernel, *static_values):
                args, kwargs = arguments.rebuild(blocks[: len(types)], static_values)
                if parameters.takes_mesh_axes:
                    parameters.add_mesh_axes(args, kwargs, mesh_axes(assignment))
                return kernel(*args, **kwargs)

        cache = self._cache.get(
            (rule, arguments, types, closed_types, CallContext.current()), Cache
        )
        name, is_builtin = self.parameters.name, self._is_builtin

        def make() -> tuple[Op, PyTreeDef]:
            return build(name, rule, tree_kernel, named_types(), closed_types, cache, is_builtin)

        try:
            op, tree = cache.get("op", make) if is_builtin else make()
        except (TypeError, ValueError) as error:
            if any(isinstance(value, jax.Ref) for value in operands + closed_over):
                raise TypeError(
                    f"{name} was given a Ref, and its kernel gets the Ref's value as an array, "
                    "which it cannot write to. Return the new value, and assign it after the call. "
                    f"The failure was: {error}"
                ) from error
            raise
        call = Call(op, tree, list(map(as_operand, operands + closed_over)))
        if self._vjp is None:
            return call
        passes = Passes(self._vjp, op, tree, rule, parameters, arguments, types, mesh_axes)
        return call._replace(passes=passes, closed_over_by_passes=passes.take_arrays())

    def _copy_closure(
        self, static_values: list[object]
    ) -> tuple[list[jax.Array], Callable[[Sequence[jax.Array]], AbstractContextManager[Any]]]:
        if self._is_builtin:
            return [], lambda _: nullcontext((self._kernel, *static_values))
        snapshot = Snapshot(self._kernel, static_values)
        return snapshot.take_arrays(), snapshot.restored

    def _rule_for(
        self, arguments: Arguments, operands: list[Any], types: Sequence[jax.ShapeDtypeStruct]
    ) -> Rule:
        if isinstance(self._rule, Rule):
            return self._rule
        described = [
            type_.update(sharding=known_sharding(operand))
            for operand, type_ in zip(operands, types, strict=True)
        ]
        args, kwargs = arguments.rebuild(described, arguments.static_values)
        kwargs |= self.parameters.defaults_for(self._rule, len(args), kwargs)
        return self._as_rule(self._rule(*args, **kwargs))

    def _types_of(self, arguments: Arguments, operands: list[Any]) -> Types:
        types = []
        for index, operand in enumerate(operands):
            try:
                types.append(plain_type(jax.typeof(operand)))
            except TypeError:
                name = shorten(self.parameters.operand_names(arguments)[index])
                raise TypeError(
                    f"{self.parameters.name} got {name} = {short_repr(operand)}, which is not an "
                    "array. List the argument in static_argnums or static_argnames."
                ) from None
        return tuple(types)
