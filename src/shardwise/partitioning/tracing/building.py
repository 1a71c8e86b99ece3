"""Builds an `Op` from a kernel and a rule, and refuses those that do not fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.planning.plan import is_allowed
from shardwise.partitioning.rule.binding import MisfitError, bind, matching_table, padded_shapes
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import UNNAMED, Array, Assignment, Factor, Signature
from shardwise.partitioning.tracing.arguments import leaf_names
from shardwise.partitioning.tracing.cache import Cache
from shardwise.partitioning.tracing.context import CallContext
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.partitioning.tracing.op import WHOLE, Arrays, Kernel, Op, Split, Types, attempt
from shardwise.shardings.specs import Axes, prime_factors

# From each factor's mesh axes, and blocks of the operands and closed-over arrays, to a pytree.
TreeKernel = Callable[[Assignment, Arrays], object]


def as_operand(value: jax.Array) -> jax.Array:
    """A `Ref` is passed as its value, and a random key as its bits, with one more dimension."""
    value = value[...] if isinstance(value, jax.Ref) else value
    return jax.random.key_data(value) if _is_key(jax.typeof(value)) else value


def type_of_operand(type_: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The type of what `as_operand` makes."""
    return plain_type(jax.eval_shape(jax.random.key_data, type_)) if _is_key(type_) else type_


def with_keys(blocks: Arrays, given: Types) -> list[jax.Array]:
    """Undoes `as_operand` for arrays of the types `given`."""
    return [
        jax.random.wrap_key_data(block, dtype=type_.dtype) if _is_key(type_) else block
        for block, type_ in zip(blocks, given, strict=True)
    ]


def on_key_data(tree_kernel: TreeKernel, given: Types) -> TreeKernel:
    """The kernel for what `as_operand` makes of arrays of the types `given`."""
    return lambda axes, blocks: jax.tree.map(
        jnp.asarray, tree_kernel(axes, with_keys(blocks, given))
    )


class TracedKernel(NamedTuple):
    """A kernel, and what tracing it at global shapes, with halos, showed."""

    kernel: Kernel
    whole: Trace
    result_tree: PyTreeDef
    context: CallContext


def build(
    name: str,
    rule: Rule,
    tree_kernel: TreeKernel,
    operands: Mapping[str, jax.ShapeDtypeStruct],
    closed_over: Types,
    cache: Cache,
    is_builtin: bool,
) -> tuple[Op, PyTreeDef]:
    """Traces the kernel at global shapes. Returns the op and the tree of its results."""
    shapes = {operand: type_.shape for operand, type_ in operands.items()}
    result_shapes = None
    try:
        padded = zip(operands.values(), padded_shapes(rule, shapes), strict=True)
        given = (*(type_.update(shape=shape) for type_, shape in padded), *closed_over)
        try:
            traced = trace_whole(name, tree_kernel, given, CallContext.current())
        except Exception as error:
            if any(rule._operand_halos):
                seen = ", ".join(f"{n} {x.shape}" for n, x in zip(operands, given, strict=False))
                error.add_note(
                    f"With their halos, the operands of {name} have the shapes {shorten(seen)}. "
                    "One mapping for halo pads every operand that has the factor. A list gives "
                    "each its own, or None, in that order."
                )
            raise
        names = leaf_names("result", traced.result_tree)
        results = zip(names, traced.whole.closed.out_avals, strict=True)
        result_shapes = {result: aval.shape for result, aval in results}
        signature = bind(rule, shapes, result_shapes)
    except MisfitError as error:
        tables = matching_table(rule._operands, shapes)
        if result_shapes is not None:
            tables += matching_table(rule._results, result_shapes)
        raise ValueError(
            f"{name} does not fit its rule: {error}\n  rule: {short_repr(rule)}{tables}"
        ) from None
    op = as_op(name, short_repr(rule), signature, traced, cache, tuple(operands), is_builtin)
    return op, traced.result_tree


def trace_whole(
    name: str, tree_kernel: TreeKernel, given: Types, context: CallContext
) -> TracedKernel:
    kernel, types = on_key_data(tree_kernel, given), list(map(type_of_operand, given))
    closed, returned = context.make_jaxpr(partial(kernel, {}), types, {})
    whole = Trace(closed)
    if whole.closes_over_tracer:
        raise TypeError(
            f"The kernel of {name} reaches a traced array or Ref through an object that Shardwise "
            "cannot look into. Pass that array as an operand, with its own pattern in the rule."
        )
    tree = jax.tree.structure(returned)
    return TracedKernel(lambda *args: jax.tree.leaves(kernel(*args)), whole, tree, context)


def as_op(
    name: str,
    rule: str,
    signature: Signature,
    traced: TracedKernel,
    cache: Cache,
    names: tuple[str, ...],
    is_builtin: bool = False,
) -> Op:
    """The operands beyond those of `signature` are closed over, and stay whole."""
    kernel, whole, _, context = traced
    inputs, outputs = whole.closed.in_avals, whole.closed.out_avals
    closed_over = (Array(()),) * (len(inputs) - len(signature.operands))
    operands = tuple(map(_completed, signature.operands + closed_over, inputs))
    results = tuple(map(_completed, signature.results, outputs))
    for result in results:
        _check_result(name, result.reduction, result.type)
    signature = replace(signature, operands=operands, results=results)
    signature = signature.sharing_only_as_declared() if is_builtin else signature
    return Op(name, rule, signature, kernel, names, context, is_builtin, cache, {WHOLE: whole})


def traces_alike(op: Op, result_tree: PyTreeDef, tree_kernel: TreeKernel) -> bool:
    """Whether `op` has been traced for blocks, and the kernel gives those traces again."""

    def kernel(assignment: Assignment, blocks: Arrays) -> Arrays:
        results, tree = jax.tree.flatten(tree_kernel(assignment, blocks))
        return results if tree == result_tree else []

    def again(split: Split) -> Trace:
        return Trace(op.run(kernel, split))

    splits = op.traces.keys() - {WHOLE}
    return bool(splits) and all(attempt(again, split) == op.traces[split] for split in splits)


def plain_type(aval: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
    """The type without a sharding, as a kernel sees it."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def types_of(arrays: Arrays) -> Types:
    return tuple(plain_type(jax.typeof(array)) for array in arrays)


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
    mesh = AbstractMesh(tuple(axis_sizes.values()), tuple(axis_sizes))
    split = Split.of(assignment, mesh)
    closed = attempt(op.run, op.kernel, split)
    if not isinstance(closed, Exception):  # which may be due to the trial's sizes
        # A draw that shrinks with only some factors is right as long as XLA leaves those whole.
        op.check(closed, split, most_repeats=split.mesh.size - 1)


def _is_key(type_: jax.ShapeDtypeStruct | jax.core.ShapedArray) -> bool:
    return jax.dtypes.issubdtype(type_.dtype, jax.dtypes.prng_key)


def _completed(array: Array, aval: jax.core.ShapedArray) -> Array:
    """The array with its dtype, and with the trailing dimensions that the rule leaves out."""
    unnamed = tuple((Factor(UNNAMED, size),) for size in aval.shape[len(array.dims) :])
    return replace(array, dims=array.dims + unnamed, dtype=aval.dtype, weak_type=aval.weak_type)


def _check_result(name: str, reduction: str, type_: jax.ShapeDtypeStruct) -> None:
    if _is_key(type_):
        raise TypeError(
            f"The kernel of {name} returns a random key. Return jax.random.key_data(key), and "
            "wrap it again after the call."
        )
    is_complex = jnp.issubdtype(type_.dtype, jnp.complexfloating)
    needs_float = reduction == "logsumexp" and not jnp.issubdtype(type_.dtype, jnp.floating)
    if needs_float or (is_complex and reduction != "sum"):
        raise TypeError(
            f"The kernel of {name} returns {type_.dtype} for a {reduction!r} reduction, which "
            f"needs real {'floats' if needs_float else 'numbers'}. Convert that result in the "
            "kernel, or name a reduction for each result with a tuple."
        )
