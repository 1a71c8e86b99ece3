"""Differentiates a maximum, a minimum or a log-sum-exp across devices, as a weighted sum."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from shardwise._reasons import because
from shardwise.partitioning.lowering.shardings import OutShardings
from shardwise.partitioning.rule.signature import Assignment
from shardwise.partitioning.tracing.jaxprs import as_equation, edited, evaluate
from shardwise.partitioning.tracing.op import Arrays, Kernel, Op, Split, inexact
from shardwise.partitioning.tracing.reductions import all_reduce, logsumexp_with_error, rounded
from shardwise.partitioning.transforms.primitive import call
from shardwise.shardings.specs import Axes


def as_sums(
    op: Op, forward: Op, primals: Arrays, out_shardings: OutShardings, split: Split | None
) -> tuple[list[jax.Array], Op]:
    """The results and then the arrays to save, and an op with the same derivative that only sums.

    That op takes the operands and then the saved arrays: each log-sum-exp, and each one's rounding
    error. With those, the derivative of a log-sum-exp needs no collective.
    """
    count, indices = len(forward.result_types), _logsumexps(op)
    weighted = op.derive(_weighted_op)
    if split:  # now, while the kernel's closure is as it was at the call
        weighted.kept_trace(split)
        forward.kept_trace(split)
    if indices:
        forward = forward.derive(_with_errors_op, split)
    results = call(forward, primals, (*out_shardings, *(out_shardings[i] for i in indices)))
    return results[:count] + [results[i] for i in indices] + results[count:], weighted


def with_absorbing_zeros(pull_back: Callable[..., Any]) -> Callable[..., Any]:
    """`pull_back`, with 0 * NaN = 0.

    A block of only -inf has the cotangent 0, and JAX multiplies that by the block's softmax, NaN.
    """

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(a * b) & ((a == 0) | (b == 0)), 0, a * b)

    def replacement(equation: JaxprEqn) -> JaxprEqn | None:
        dtypes = {atom.aval.dtype for atom in [*equation.invars, *equation.outvars]}  # type: ignore
        if equation.primitive.name == "mul" and len(dtypes) == 1:
            return as_equation(multiply, equation.invars).replace(outvars=equation.outvars)
        return equation if equation.primitive.name == "pallas_call" else None

    def absorbing(cotangents: Arrays) -> list[jax.Array]:
        closed = jax.make_jaxpr(pull_back)(cotangents)
        return evaluate(edited(closed, replacement), cotangents)

    return absorbing


def _logsumexps(op: Op) -> list[int]:
    return [i for i, result in enumerate(op.signature.results) if result.reduction == "logsumexp"]


def _with_errors_op(op: Op, split: Split | None) -> Op:
    """Also returns each log-sum-exp's rounding error. So its kernel does those reductions."""
    indices, results = _logsumexps(op), op.signature.results

    def with_errors(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        outputs, errors = list(kernel(assignment, blocks)), []
        for index in indices:
            error = jnp.zeros_like(outputs[index])
            if axes := results[index].reduced_axes(assignment):
                name, over = results[index].name or f"result {index}", ", ".join(map(str, axes))
                with because(f"{op.name}: {name} is reduced by logsumexp over {over}"):
                    outputs[index], error = logsumexp_with_error(outputs[index], axes)
            errors.append(error)
        return outputs + errors

    finished = {i: replace(results[i], reduced=frozenset(), reduction="sum") for i in indices}
    arrays = (*(finished.get(i, result) for i, result in enumerate(results)), *finished.values())
    return op.transformed("", with_errors, split, results=arrays)


def _weighted_op(op: Op) -> Op:
    """Its value means nothing. Its derivative by the operands of `op` is that of `op`."""
    count, indices, results = len(op.operand_types), _logsumexps(op), op.signature.results

    def weighted(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        outputs, saved = list(kernel(assignment, blocks[:count])), blocks[count:]
        for index in inexact(op.result_types):
            axes, reduction = results[index].reduced_axes(assignment), results[index].reduction
            if axes and reduction == "logsumexp":
                total, error = saved[indices.index(index) :: len(indices)]
                outputs[index] = _share_of_exponentials(outputs[index], total, error)
            elif axes and reduction != "sum":
                with because(f"{op.name}: finds the devices that hold the {reduction}"):
                    outputs[index] = _share_of_extreme(outputs[index], axes, reduction)
        return outputs

    sums = tuple(replace(result, reduction="sum") for result in results)
    operands = op.signature.operands + tuple(sums[index] for index in indices) * 2
    return op.transformed("", weighted, operands=operands, results=sums)


def _share_of_exponentials(partial: jax.Array, total: jax.Array, error: jax.Array) -> jax.Array:
    # Selected before the arithmetic too, since the tangent of an empty block is NaN.
    is_empty = partial == -jnp.inf
    partial, total = jnp.where(is_empty, 0, rounded(partial)), jnp.where(is_empty, 0, total)
    return jnp.where(is_empty, 0, jnp.exp(partial - total - error))


def _share_of_extreme(partial: jax.Array, axes: Axes, reduction: str) -> jax.Array:
    """The devices that tie share equally.

    The extreme is found again, since the forward pass may have rounded `partial` another way.
    """
    value = lax.optimization_barrier(lax.stop_gradient(partial))
    holds_it = value == all_reduce(value, axes, reduction)
    holders = lax.psum(holds_it.astype(jnp.int32), axes)
    return jnp.where(holds_it, partial, 0) / holders.astype(partial.dtype)
