"""Rebuilds a `custom_jvp` or `custom_vjp` call so that its rule is rewritten too.

A rule is traced at the types for which it was written, and only then run on the new operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.interpreters.ad import zeros_like_aval
from jax.tree_util import PyTreeDef

from shardwise.partitioning.transforms.autodiff import of_arguments, with_replaced
from shardwise.shardings.constraint import typed_as

Evaluate = Callable[[ClosedJaxpr, Sequence[jax.Array]], list[jax.Array]]  # replaces listed calls


def rebind(equation: JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def rebuild_jvp(
    run: Evaluate, equation: JaxprEqn, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    call = jax.custom_jvp(lambda *args: run(equation.params["call_jaxpr"], args))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        argnums = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def jvp(args: list[Any], tangents: list[Any]) -> Any:
            return jax.jvp(_of(equation, args, argnums), [args[i] for i in argnums], tangents)

        types = _types(equation.invars)
        traced, tree = _trace(jvp, types, [types[i] for i in argnums])
        results, tangents = tree.unflatten(run(traced, [*primals, *(tangents[i] for i in argnums)]))
        return results, list(map(typed_as, tangents, map(jax.typeof, results)))

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


def rebuild_vjp(
    run: Evaluate, equation: JaxprEqn, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    call = jax.custom_vjp(lambda *args: run(equation.params["call_jaxpr"], args))
    avals = list(map(jax.typeof, operands))

    def forward(*primals: Any) -> Any:
        argnums = [index for index, primal in enumerate(primals) if primal.perturbed]
        traced, tree = _trace(_forward_pass(equation, argnums), _types(equation.invars))
        results, pull_back = tree.unflatten(run(traced, [primal.value for primal in primals]))
        _, pull_back_type = tree.unflatten(traced.out_avals)

        def backward(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            result_types = [result.aval.to_tangent_aval() for result in equation.outvars]
            traced, _ = _trace(lambda f, cts: f(cts), pull_back_type, result_types)
            pulled = run(traced, [*residuals, *map(_instantiated, cotangents)])
            typed = {i: typed_as(ct, avals[i]) for i, ct in zip(argnums, pulled, strict=True)}
            return tuple(with_replaced([None] * len(avals), typed))

        return results, jax.tree_util.Partial(backward, jax.tree.leaves(pull_back))

    call.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
    return call(*operands)


def trace_both_passes(equation: JaxprEqn) -> ClosedJaxpr:
    types = _types(equation.invars)
    inexact = [i for i, type_ in enumerate(types) if jnp.issubdtype(type_.dtype, jnp.inexact)]
    argnums = [index for index in inexact if index >= equation.params["num_consts"]]

    def both(args: list[Any]) -> Any:
        results, pull_back = _forward_pass(equation, argnums)(args)
        return pull_back([zeros_like_aval(jax.typeof(y).to_tangent_aval()) for y in results])

    return _trace(both, types)[0]


def _forward_pass(equation: JaxprEqn, argnums: Sequence[int]) -> Callable[[list[Any]], Any]:
    return lambda args: jax.vjp(_of(equation, args, argnums), *(args[i] for i in argnums))


def _of(
    equation: JaxprEqn, args: Sequence[Any], argnums: Sequence[int]
) -> Callable[..., list[Any]]:
    """The equation as a function of the operands at `argnums`."""
    return of_arguments(lambda operands: rebind(equation, operands), args, argnums)


def _types(variables: Sequence[Var | Literal]) -> list[Any]:
    return [variable.aval for variable in variables]


def _trace(function: Callable[..., Any], *types: object) -> tuple[ClosedJaxpr, PyTreeDef]:
    traced, returned = jax.make_jaxpr(function, return_shape=True)(*types)
    return traced, jax.tree.structure(returned)


def _instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array:
    return zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
