"""`Definition`: what was given to `partitioned`. It turns a call's arguments into an `Op`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from shardwise import _compat
from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Assignment
from shardwise.partitioning.tracing import building
from shardwise.partitioning.tracing.arguments import MESH_AXES, Arguments, Parameters, add_by_name
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.closures import Snapshot
from shardwise.partitioning.tracing.context import CallContext
from shardwise.partitioning.tracing.mesh_axes import MeshAxes
from shardwise.partitioning.tracing.op import Arrays, Op, Types
from shardwise.partitioning.tracing.passes import Passes, Vjp, refuse_call_from_own_pass
from shardwise.shardings.known import known_sharding

RuleFunction = Callable[..., Rule | str]


class Call(NamedTuple):
    op: Op
    result_tree: PyTreeDef
    operands: list[jax.Array]  # the closed-over arrays come last
    passes: Passes | None = None  # if the op has `defvjp`
    closed_over_by_passes: Arrays = ()


@dataclass(eq=False)
class Definition:
    """A kernel, its rule and its parameters.

    `is_builtin` promises that the kernel reads no state.
    """

    kernel: Callable[..., Any]
    rule: Rule | Callable[..., object]
    as_rule: Callable[[object], Rule]  # checks what a rule function returns
    parameters: Parameters
    is_builtin: bool = False
    vjp: Vjp | None = None
    cache: Cache = field(default_factory=Cache, init=False)

    def with_keywords(self, keywords: Mapping[str, object]) -> "Definition":
        """The definition with these keyword arguments fixed. They need not be hashable."""
        fixed = functools.partial(functools.partial, **keywords)
        kernel, vjp = fixed(self.kernel), self.vjp
        rule = self.rule if isinstance(self.rule, Rule) else fixed(self.rule)
        vjp = vjp and vjp._replace(forward=fixed(vjp.forward))
        return replace(self, kernel=kernel, rule=rule, parameters=Parameters(kernel), vjp=vjp)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], out_sharding: Any = None) -> Call:
        parameters, name, is_builtin = self.parameters, self.parameters.name, self.is_builtin
        refuse_call_from_own_pass(parameters)
        arguments, operands = parameters.split(args, kwargs)
        types = _types_of(arguments, operands)
        rule = self._rule_for(arguments, operands, types)
        if len(operands) < len(rule._operands):  # the rule may have a pattern for a default
            with_defaults = parameters.split(args, kwargs, with_defaults=True)
            if len(with_defaults[1]) == len(rule._operands):
                (arguments, operands), types = with_defaults, _types_of(*with_defaults)

        snapshot = None if is_builtin else Snapshot(self.kernel, arguments.static_values)
        arrays = operands + (snapshot.take_arrays() if snapshot else [])
        closed_types = building.types_of(arrays[len(types) :])
        as_given = nullcontext[Any]((self.kernel, *arguments.static_values) if is_builtin else ())

        def named_types() -> dict[str, jax.ShapeDtypeStruct]:
            return dict(zip(arguments.operand_names(), types, strict=True))

        def mesh_axes(assignment: Assignment) -> dict[str, MeshAxes]:
            shapes = {name: type_.shape for name, type_ in named_types().items()}
            return {MESH_AXES: MeshAxes.of(rule, shapes, assignment)}

        def tree_kernel(assignment: Assignment, blocks: Arrays) -> object:
            restored = snapshot.restored(blocks[len(types) :]) if snapshot else as_given
            with restored as (kernel, *static_values):
                args, kwargs = arguments.rebuild(blocks[: len(types)], static_values)
                if parameters.takes_mesh_axes:
                    add_by_name(kernel, args, kwargs, mesh_axes(assignment))
                return kernel(*args, **kwargs)

        def build() -> tuple[Op, PyTreeDef]:
            named = named_types()
            return building.build(name, rule, tree_kernel, named, closed_types, cache, is_builtin)

        cache = self.cache.get((rule, arguments, types, closed_types, CallContext.current()), Cache)
        try:
            if is_builtin:
                op, tree = cache.get("op", build)
            elif _compat.is_tracing():
                op, tree = build()
            else:
                # Only the trace for blocks will run. If that is unchanged, no other is needed.
                mesh, shardings = jax.sharding.get_abstract_mesh(), [*map(known_sharding, arrays)]
                latest = cache.get("eager", dict[str, Any], (mesh, shardings, out_sharding))
                op, tree = latest.get("op", (None, None))
                kernel = building.on_key_data(tree_kernel, types + closed_types)
                if op is None or not building.traces_alike(op, tree, kernel):
                    op, tree = latest["op"] = build()
        except (TypeError, ValueError) as error:
            if any(isinstance(value, jax.Ref) for value in arrays):
                raise TypeError(
                    f"{name} was given a Ref, and its kernel gets the Ref's value as an array, "
                    "which it cannot write to. Return the new value, and assign it after the call. "
                    f"The failure was: {error}"
                ) from error
            raise
        call = Call(op, tree, list(map(building.as_operand, arrays)))
        if self.vjp is None:
            return call
        passes = Passes(self.vjp, op, tree, rule, arguments, types, mesh_axes)
        return call._replace(passes=passes, closed_over_by_passes=passes.take_arrays())

    def _rule_for(self, arguments: Arguments, operands: list[Any], types: Types) -> Rule:
        if isinstance(self.rule, Rule):
            return self.rule
        pairs = zip(types, map(known_sharding, operands), strict=True)
        described = [type_.update(sharding=sharding) for type_, sharding in pairs]
        args, kwargs = arguments.rebuild(described, arguments.static_values)
        kwargs |= arguments.defaults_for(self.rule, len(args))
        return self.as_rule(self.rule(*args, **kwargs))


def _types_of(arguments: Arguments, operands: list[Any]) -> Types:
    types: Types = ()
    for operand in operands:
        try:
            types += building.types_of([operand])
        except TypeError:
            name = shorten(arguments.operand_names()[len(types)])
            raise TypeError(
                f"{arguments.parameters.name} got {name} = {short_repr(operand)}, which is not an "
                "array. List the argument in static_argnums or static_argnames."
            ) from None
    return types
