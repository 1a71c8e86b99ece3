"""Runs a jaxpr again, with the listed calls replaced.

On Explicit axes a replaced call changes the types of all that follows it. So each construct that
holds a jaxpr is built anew through JAX's public functions, rather than patched.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding, PartitionSpec

from shardwise import _compat
from shardwise.partitioning.tracing.jaxprs import equations, inner_equations
from shardwise.rule_tables import custom_derivatives
from shardwise.rule_tables.custom_derivatives import Arrays, rebind, types_of
from shardwise.rule_tables.entries import ENTRY_ERROR, Table, apply, name_of
from shardwise.shardings.constraint import constrain, typed_as
from shardwise.shardings.specs import Spec, to_spec

_CUSTOM_DERIVATIVES = {
    "custom_jvp_call": custom_derivatives.rebuild_jvp,
    "custom_vjp_call": custom_derivatives.rebuild_vjp,
}
_RETYPED_ERROR = "On Explicit axes a listed call's result is split in its type"


def names_in(traced: ClosedJaxpr, derivatives: bool) -> set[str]:
    """The names that a table could list in a jaxpr, and if asked in its derivative rules."""
    names = set()
    for equation in equations(traced.jaxpr):
        if (name := name_of(equation)) is not None:
            names.add(name)
        if derivatives and equation.primitive.name in _CUSTOM_DERIVATIVES:
            with suppress(Exception):  # a user's rule that cannot be traced has no calls to list
                for one_pass in custom_derivatives.both_passes(equation):
                    names |= names_in(one_pass, False)
    return names


class Rewriter:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.rebuilders: dict[str, Callable[[JaxprEqn, Arrays], Arrays]] = {
            "jit": self._jit,
            "closed_call": self._inline,
            "composite": self._inline,
            "remat2": self._remat,
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            **{name: functools.partial(f, self.run) for name, f in _CUSTOM_DERIVATIVES.items()},
        }

    def run(self, traced: ClosedJaxpr | Jaxpr, args: Arrays) -> list[jax.Array]:
        jaxpr, consts = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Var | Literal) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            source = equation.source_info
            name_stack = source_info_util.current_name_stack() + source.name_stack
            context = source_info_util.user_context(source.traceback, name_stack=name_stack)
            with context, equation.ctx.manager:
                results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        if (name := name_of(equation)) in self.table:
            return apply(self.table, str(name), equation, operands)
        retyped = any(
            _spec(jax.typeof(operand)) != _spec(variable.aval)
            for operand, variable in zip(operands, equation.invars, strict=True)
        )
        rebuild = self.rebuilders.get(equation.primitive.name)
        try:
            if rebuild and (retyped or self._may_hold_listed(equation)):
                return rebuild(equation, operands)
            if retyped and not inner_equations(equation):
                with suppress(*_compat.SHARDING_ERRORS):
                    return rebind(equation, operands)
                operands = _aligned(operands)  # `select_n` needs its operands typed alike
            return self._unchanged(equation, operands)
        except _compat.SHARDING_ERRORS as error:
            if not retyped or _RETYPED_ERROR in str(error) or ENTRY_ERROR in str(error):
                raise
            types = ", ".join(str(jax.typeof(operand)) for operand in operands)
            raise TypeError(
                f"{_RETYPED_ERROR}, and JAX refuses a later {equation.primitive.name} of {types}. "
                "Let XLA choose the shardings with jax.sharding.auto_axes(sw.with_rules(fn, "
                f"table), out_sharding=...). JAX said: {error}"
            ) from error

    def _may_hold_listed(self, equation: JaxprEqn) -> bool:
        """True for any custom derivative, whose rule is not traced until it is needed."""
        return any(
            name_of(inner) in self.table or inner.primitive.name in _CUSTOM_DERIVATIVES
            for inner in [equation, *inner_equations(equation)]
        )

    def _unchanged(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        if inner := inner_equations(equation):
            if not equation.primitive.name.startswith("scatter"):  # whose jaxpr is for scalars
                operands = _typed_like(operands, types_of(equation.invars))
            hidden = self.table.keys() & map(name_of, inner)
            if hidden and not _is_fully_manual(equation):
                warnings.warn(  # noqa: B028
                    f"{sorted(hidden)} is not partitioned inside a {equation.primitive.name}. "
                    "Apply with_rules to the function that you pass to it."
                )
        return rebind(equation, operands)

    def _inline(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        (body,) = (value for key, value in equation.params.items() if key.endswith("jaxpr"))
        return self.run(body, operands)

    def _jit(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        def pinned(arrays: Arrays, shardings: Sequence[Any]) -> list[jax.Array]:
            return [
                constrain(array, sharding) if isinstance(sharding, NamedSharding) else array
                for array, sharding in zip(arrays, shardings, strict=True)
            ]

        results = self._inline(equation, pinned(operands, equation.params["in_shardings"]))
        return pinned(results, equation.params["out_shardings"])

    def _remat(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        body = jax.make_jaxpr(lambda *xs: self._inline(equation, xs))(*operands)
        if body.consts:  # the primitive takes none, so let `checkpoint` hoist them
            return jax.checkpoint(
                lambda *xs: jax.core.eval_jaxpr(body.jaxpr, body.consts, *xs),
                policy=equation.params["policy"],
            )(*operands)
        return equation.primitive.bind(*operands, **equation.params | {"jaxpr": body.jaxpr})

    def _scan(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        consts, carry, xs = _compat.scan_operands(equation, list(operands))

        def step(carry: Arrays, x: Arrays) -> tuple[list[jax.Array], Arrays]:
            results = self.run(equation.params["jaxpr"], [*consts, *carry, *x])
            return _typed_like(results[: len(carry)], types), results[len(carry) :]

        types = list(map(jax.typeof, carry))
        if any(jax.typeof(x).sharding.mesh.explicit_axes for x in operands):
            first = jax.eval_shape(
                lambda: self.run(equation.params["jaxpr"], [*consts, *carry, *(x[0] for x in xs)])
            )
            types = _most_split([first[: len(carry)], types])
        options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
        final, ys = lax.scan(step, _typed_like(carry, types), xs, **options)
        return [*final, *ys]

    def _while(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        split = equation.params["cond_nconsts"]
        start = split + equation.params["body_nconsts"]
        carry = list(operands[start:])

        def step(carry: Arrays) -> list[jax.Array]:
            return self.run(equation.params["body_jaxpr"], [*operands[split:start], *carry])

        def predicate(carry: Arrays) -> jax.Array:
            return self.run(equation.params["cond_jaxpr"], [*operands[:split], *carry])[0]

        def step_some(carry: Arrays) -> list[jax.Array]:
            active = predicate(carry)
            return [
                jax.numpy.where(lax.expand_dims(active, range(active.ndim, old.ndim)), new, old)
                for new, old in zip(step(carry), carry, strict=True)
            ]

        # Under `vmap` each example stops on its own, which `while_loop` cannot be told.
        if equation.params["cond_jaxpr"].out_avals[0].shape:
            return lax.while_loop(lambda carry: predicate(carry).any(), step_some, carry)
        types = _most_split([jax.eval_shape(step, carry), list(map(jax.typeof, carry))])
        return lax.while_loop(
            predicate, lambda carry: _typed_like(step(carry), types), _typed_like(carry, types)
        )

    def _cond(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        index, *args = operands
        branches = [functools.partial(self.run, b, args) for b in equation.params["branches"]]
        types = _most_split(list(map(jax.eval_shape, branches)))
        typed = [lambda branch=branch: _typed_like(branch(), types) for branch in branches]
        if platforms := equation.params.get("branches_platforms"):
            pairs = zip(typed, platforms, strict=True)
            return lax.platform_dependent(**{p: f for f, ps in pairs for p in ps or ["default"]})
        return lax.switch(index, typed)


def _is_fully_manual(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "shard_map" and all(
        variable.aval.sharding.mesh.are_all_axes_manual
        for variable in equation.params["jaxpr"].invars
    )


def _aligned(operands: Arrays) -> list[jax.Array]:
    """Operands of one shape, all typed as the most split of them."""
    types = list(map(jax.typeof, operands))
    peers = [[other for other in types if other.shape == type_.shape] for type_ in types]
    return _typed_like(operands, [max(group, key=_split_count) for group in peers])


def _split_count(type_: Any) -> int:
    return sum(map(len, _spec(type_)))


def _spec(type_: Any) -> Spec:
    sharding = getattr(type_, "sharding", None)  # a token has none
    return to_spec(sharding.spec if sharding else PartitionSpec(), getattr(type_, "ndim", 0))


def _most_split(alternatives: Sequence[Sequence[Any]]) -> list[Any]:
    """Where types must agree, the others are brought to the most split: slicing sends nothing."""
    return [max(types, key=_split_count) for types in zip(*alternatives, strict=True)]


def _typed_like(arrays: Arrays, types: Sequence[Any]) -> list[jax.Array]:
    return [typed_as(array, type_) for array, type_ in zip(arrays, types, strict=True)]
