"""Reads and edits a jaxpr together with the jaxprs nested in it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        yield from inner_equations(equation)


def inner_equations(equation: JaxprEqn) -> list[JaxprEqn]:
    return [inner for jaxpr in jaxprs_in_params(equation.params) for inner in equations(jaxpr)]


def calls_host(jaxpr: Jaxpr) -> bool:
    names = (equation.primitive.name for equation in equations(jaxpr))
    return any("callback" in name or name == "debug_print" for name in names)


def calls_pallas(jaxpr: Jaxpr) -> bool:
    names = {equation.primitive.name for equation in equations(jaxpr)}
    return not names.isdisjoint({"pallas_call", "core_map", "mpmd_map", "tpu_custom_call"})


def axis_of(effect: Effect) -> Hashable | None:
    """JAX records the use of a named axis as an effect. This is None for a real side effect."""
    return getattr(effect, "name", None)


def primitives_by_axis(jaxpr: Jaxpr) -> dict[Hashable, set[str]]:
    """For each mesh or vmap axis that the jaxpr names, the primitives that name it."""
    found: dict[Hashable, set[str]] = {}
    for equation in equations(jaxpr):
        if not any(True for _ in jaxprs_in_params(equation.params)):
            named = equation.params.get("axis_name", ())  # `ppermute` has no effect
            axes = {*(named if isinstance(named, tuple) else [named])}
            for axis in axes.union(map(axis_of, equation.effects)) - {None}:
                found.setdefault(axis, set()).add(equation.primitive.name)
    return found


def edited(
    closed: ClosedJaxpr,
    replacement: Callable[[JaxprEqn], JaxprEqn | None] = lambda equation: None,
    edit_constant: Callable[[Any], Any] = lambda constant: constant,
) -> ClosedJaxpr:
    """Edits at any depth, but not inside an equation that `replacement` gives.

    What no edit touches keeps its identity, which JAX's caches go by.
    """

    def kept(old: Sequence[Any], new: Sequence[Any]) -> bool:
        return all(a is b for a, b in zip(old, new, strict=True))

    def atom(old: Var | Literal) -> Var | Literal:
        if isinstance(old, Literal) and (new := edit_constant(old.val)) is not old.val:
            return Literal(new, old.aval)
        return old

    def equation(old: JaxprEqn) -> JaxprEqn:
        if new := replacement(old):
            return new
        params = {name: value(param) for name, param in old.params.items()}
        invars = list(map(atom, old.invars))
        if kept([*old.params.values(), *old.invars], [*params.values(), *invars]):
            return old
        return old.replace(params=params, invars=invars)

    def value(old: Any) -> Any:
        if isinstance(old, tuple):  # the branches of a `cond`, or the parts of a linear solve
            if kept(old, new := tuple(map(value, old))):
                return old
            return new if type(old) is tuple else type(old)(*new)
        if not isinstance(old, Jaxpr | ClosedJaxpr):
            return old
        jaxpr, consts = getattr(old, "jaxpr", old), getattr(old, "consts", [])
        eqns, new_consts = list(map(equation, jaxpr.eqns)), list(map(edit_constant, consts))
        outvars = list(map(atom, jaxpr.outvars))
        if kept([*jaxpr.eqns, *consts, *jaxpr.outvars], [*eqns, *new_consts, *outvars]):
            return old
        jaxpr = jaxpr.replace(eqns=eqns, outvars=outvars)
        return ClosedJaxpr(jaxpr, new_consts) if isinstance(old, ClosedJaxpr) else jaxpr

    return value(closed)


def as_equation(function: Callable[..., Any], operands: Sequence[Var | Literal]) -> JaxprEqn:
    (equation,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in operands)).eqns
    return equation.replace(invars=list(operands))


def evaluate(closed: ClosedJaxpr, operands: Sequence[Any]) -> list[jax.Array]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)
