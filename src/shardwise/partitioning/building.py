"""Builds an `Op` from a user's kernel and rule, and refuses those that do not fit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from shardwise import _compat
from shardwise.partitioning.op import Op, current_settings, outside_any_sharding
from shardwise.partitioning.plan import is_allowed
from shardwise.partitioning.rule import Rule
from shardwise.partitioning.signature import (
    Array,
    Assignment,
    MisfitError,
    bind,
    check_operands,
    declared_name,
    unnamed_dims,
)
from shardwise.shardings.specs import Axes, prime_factors

# From each factor's mesh axes, the operands and the closed-over arrays to a pytree of results.
UserKernel = Callable[[dict[str, Axes], Sequence[Any], Sequence[Any]], Any]


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def raw(array: Any) -> Any:
    """A random key travels as its bits, which have one more dimension."""
    return jax.random.key_data(array) if is_key(jax.typeof(array)) else array


def build(
    name: str,
    rule: Rule,
    user_kernel: UserKernel,
    operands: Sequence[jax.ShapeDtypeStruct],
    closed_over: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Op, Any]:
    """The op, whose operands are both lists, and the tree of its results."""
    given = [*operands, *closed_over]

    def call_kernel(assignment: Assignment, blocks: Sequence[jax.Array]) -> Any:
        values = [
            jax.random.wrap_key_data(block, dtype=type_.dtype) if is_key(type_) else block
            for block, type_ in zip(blocks, given, strict=True)
        ]
        mesh_axes: dict[str, Axes] = dict.fromkeys(rule._factors(), ())
        for factor, axes in assignment.items():
            mesh_axes[declared_name(factor)] += axes
        results = user_kernel(mesh_axes, values[: len(operands)], values[len(operands) :])
        return jax.tree.map(jnp.asarray, results)

    shapes = [operand.shape for operand in operands]
    try:
        check_operands(rule, shapes)
        with outside_any_sharding(), _compat.varying_axes_unchecked():
            types = tuple(_raw_type(type_) if is_key(type_) else type_ for type_ in given)
            traced, returned = jax.make_jaxpr(
                lambda *blocks: call_kernel({}, blocks), return_shape=True
            )(*types)
        results, tree = jax.tree.flatten(returned)
        signature = bind(rule, shapes, [result.shape for result in results])
    except MisfitError as error:
        raise ValueError(
            f"{name} does not fit its rule: {error}\n  rule: {rule!r}\n  operand shapes: {shapes}"
        ) from None
    _check_traced(name, traced, results)

    arrays = [*signature.operands, *(Array(()) for _ in closed_over)]
    signature = replace(
        signature,
        operands=tuple(map(_completed, arrays, types)),
        results=tuple(map(_completed, signature.results, results)),
    )
    op = Op(
        name=name,
        rule=repr(rule),
        signature=signature,
        kernel=lambda assignment, blocks: jax.tree.leaves(call_kernel(assignment, blocks)),
        operand_types=types,
        result_dtypes=tuple(result.dtype for result in results),
        settings=current_settings(),
        effects=frozenset(traced.effects),
    )
    vars(op)["whole"] = traced  # spares a second trace
    return op, tree


def check_local_shapes(op: Op) -> None:
    """Splits every factor on trial, to catch a kernel whose result does not shrink with it.

    On Auto axes the real local shapes come only while XLA compiles, too late for a clear error.
    """
    assignment: dict[str, Axes] = {}
    axis_sizes: dict[str, int] = {}
    for factor, size in op.signature.splittable:
        if size > 1 and factor not in op.signature.permuted:
            axis = f"trial axis of {factor}"
            axis_sizes[axis] = prime_factors(size)[0]
            if is_allowed(op.signature, assignment | {factor: (axis,)}, axis_sizes):
                assignment[factor] = (axis,)
    # Any other failure may be due to the trial's sizes, which nobody asked for.
    misfit = None
    with suppress(Exception):
        try:
            op.trace(assignment, axis_sizes)
        except MisfitError as error:
            misfit = error
    if misfit:
        raise ValueError(str(misfit))


def _raw_type(key: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    bits = jax.eval_shape(jax.random.key_data, key)
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype)


def _completed(array: Array, type_: jax.ShapeDtypeStruct) -> Array:
    """The array with its item size, and with the trailing dimensions that the rule leaves out."""
    dims = array.dims + unnamed_dims(type_.shape[len(array.dims) :])
    return replace(array, dims=dims, itemsize=type_.dtype.itemsize)


def _check_traced(name: str, traced: Any, results: Sequence[Any]) -> None:
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise TypeError(
            f"The kernel of {name} reaches a traced array through an object that Shardwise cannot "
            "look into. Pass that array as an operand, with its own pattern in the rule."
        )
    if any(map(is_key, results)):
        raise TypeError(
            f"The kernel of {name} returns a random key. Return jax.random.key_data(key), and "
            "wrap it again after the call."
        )
