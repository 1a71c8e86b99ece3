"""Rebuilds a `custom_jvp` or `custom_vjp` call so that its rule is rewritten too.

A rule is traced at the types for which it was written, and only then run on the new operands.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.interpreters.ad import zeros_like_aval
from jax.tree_util import Partial, PyTreeDef

from shardwise.shardings.constraint import typed_as

Arrays = Sequence[jax.Array]
Evaluate = Callable[[ClosedJaxpr, Arrays], Arrays]  # replaces listed calls


def rebind(equation: JaxprEqn, operands: Arrays) -> list[jax.Array]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def types_of(variables: Sequence[Var | Literal]) -> list[jax.core.ShapedArray]:
    return [cast(jax.core.ShapedArray, variable.aval) for variable in variables]


def rebuild_jvp(run: Evaluate, equation: JaxprEqn, operands: Arrays) -> Arrays:
    call = jax.custom_jvp(lambda *args: run(equation.params["call_jaxpr"], args))
    types = types_of(equation.invars)

    def jvp(args: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        return jax.jvp(_of_some(equation, args), [{i: args[i] for i in tangents}], [tangents])

    def rule(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        nonzero = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
        traced, tree = _trace(jvp, types, {i: types[i] for i in nonzero})
        results, tangents = tree.unflatten(run(traced, [*primals, *nonzero.values()]))
        return results, list(map(typed_as, tangents, map(jax.typeof, results)))

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


def rebuild_vjp(run: Evaluate, equation: JaxprEqn, operands: Arrays) -> Arrays:
    call = jax.custom_vjp(lambda *args: run(equation.params["call_jaxpr"], args))
    avals = list(map(jax.typeof, operands))

    def forward(*primals: CustomVJPPrimal) -> tuple[Arrays, Partial]:
        argnums = [index for index, primal in enumerate(primals) if primal.perturbed]
        traced, tree = _forward_pass(equation, argnums)
        results, pull_back = tree.unflatten(run(traced, [primal.value for primal in primals]))

        def backward(residuals: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
            given = [zeros_like_aval(x.aval) if type(x) is SymbolicZero else x for x in cotangents]
            pulled = run(_backward_pass(equation, traced, tree), [*residuals, *given])
            typed = {
                i: typed_as(x, avals[i].to_ct_aval()) for i, x in zip(argnums, pulled, strict=True)
            }
            return tuple(map(typed.get, range(len(avals))))

        return results, Partial(backward, jax.tree.leaves(pull_back))

    call.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
    return call(*operands)


def both_passes(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """The passes of a gradient with respect to every operand that can have one."""
    types = list(enumerate(types_of(equation.invars)))[equation.params["num_consts"] :]
    argnums = [index for index, type_ in types if jnp.issubdtype(type_.dtype, jnp.inexact)]
    traced, tree = _forward_pass(equation, argnums)
    return [traced, _backward_pass(equation, traced, tree)]


def _forward_pass(equation: JaxprEqn, argnums: Sequence[int]) -> tuple[ClosedJaxpr, PyTreeDef]:
    """Its results are the leaves of what `jax.vjp` returns."""
    types = types_of(equation.invars)
    return _trace(lambda xs: jax.vjp(_of_some(equation, xs), {i: xs[i] for i in argnums}), types)


def _backward_pass(equation: JaxprEqn, forward: ClosedJaxpr, tree: PyTreeDef) -> ClosedJaxpr:
    _, pull_back = tree.unflatten(forward.out_avals)
    cotangents = [result.aval.to_tangent_aval() for result in equation.outvars]
    return jax.make_jaxpr(lambda f, cotangents: f(cotangents))(pull_back, cotangents)


def _of_some(equation: JaxprEqn, operands: Arrays) -> Callable[[dict[int, jax.Array]], Arrays]:
    """The equation as a function of some of its operands, which are given by position."""
    return lambda some: rebind(equation, [some.get(i, x) for i, x in enumerate(operands)])


def _trace(function: Callable[..., object], *types: object) -> tuple[ClosedJaxpr, PyTreeDef]:
    traced, returned = jax.make_jaxpr(function, return_shape=True)(*types)
    return traced, jax.tree.structure(returned)
