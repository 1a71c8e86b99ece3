"""Derivatives as rewrites of the signature: the derivative of an op is another op."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import NamedSharding

from shardwise import _compat
from shardwise.partitioning.lowering.shardings import OutShardings
from shardwise.partitioning.rule.signature import Array, Assignment
from shardwise.partitioning.tracing.op import Arrays, Kernel, Op, Split, inexact
from shardwise.partitioning.transforms import reductions
from shardwise.partitioning.transforms.indices import Indices, pick, put
from shardwise.partitioning.transforms.linearization import with_residuals
from shardwise.partitioning.transforms.primitive import call, known_split, partitioned_p
from shardwise.shardings.constraint import typed_as
from shardwise.shardings.known import undecided_axes


def register() -> None:
    ad.primitive_jvps[partitioned_p] = jvp
    ad.primitive_transposes[partitioned_p] = transpose
    _compat.register_linearization(partitioned_p, linearize)


def jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Arrays, list[Any]]:
    """Forward mode keeps no residuals, since a kernel with a long loop would store every step."""
    nonzero = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    results, _, push_forward = linearize(nonzero, primals, **params, may_keep=False)
    return results, push_forward(tangents)


def linearize(
    nonzero: Sequence[bool],
    primals: Arrays,
    *,
    op: Op,
    out_shardings: OutShardings,
    may_keep: bool = True,
) -> tuple[Arrays, list[bool], Callable[[Sequence[Any]], list[Any]]]:
    """The results, which of them have tangents, and the function that computes those."""
    count, outputs = len(op.result_types), inexact(op.result_types)
    argnums = tuple(index for index in inexact(op.operand_types) if nonzero[index])
    if not argnums or not outputs:
        results = call(op, primals, out_shardings)
        return results, [False] * count, lambda _: _zeros(results)
    split = known_split(op, primals, out_shardings)
    forward = op.derive(_forward_op, argnums, split) if op.has_rules else op
    if may_keep and (kept := with_residuals(op, forward, primals, out_shardings, argnums)):
        forward, op, residual_shardings = kept
        out_shardings, split = out_shardings + residual_shardings, op.forward_split
        if split:  # now, while the kernel's closure is as it was at the call
            op.kept_trace(split)
    if all(op.signature.results[index].reduction == "sum" for index in outputs):
        results = call(forward, primals, out_shardings)
    else:
        results, op = reductions.as_sums(op, forward, primals, out_shardings, split)
    results, saved = results[:count], results[count:]

    def push_forward(tangents: Sequence[Any]) -> list[Any]:
        tangents_out = call(
            _derivative(op, tangent_op, argnums, split),
            [*primals, *saved, *pick(tangents, argnums)],
            pick(out_shardings, outputs),
        )
        typed = map(typed_as, tangents_out, map(jax.typeof, pick(results, outputs)))
        return put(_zeros(results), outputs, typed)

    return results, [index in outputs for index in range(count)], push_forward


def _zeros(results: Arrays) -> list[ad.Zero]:
    return [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def transpose(
    cotangents: Sequence[Any], *operands: Any, op: Op, out_shardings: OutShardings
) -> list[jax.Array | None]:
    linear = tuple(index for index, x in enumerate(operands) if ad.is_undefined_primal(x))
    nonzero = tuple(index for index, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero))
    if not nonzero:
        return [None] * len(operands)

    base, argnums, wanted, outputs = op, linear, linear, nonzero
    if op.source and op.tangent_of:
        # Differentiate the original kernel: a `custom_vjp` in it has no forward mode to transpose.
        op.guard_rules()
        base, argnums = op.source[0], op.tangent_of
        wanted = tuple(argnums[index - len(base.operand_types)] for index in linear)
        outputs = pick(inexact(base.result_types), nonzero)
    primals = [
        ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x
        for x in operands[: len(base.operand_types)]
    ]
    avals = [operands[index].aval for index in linear]
    split = op.forward_split
    if base is op and not any(undecided_axes(aval.sharding.mesh) for aval in avals):
        split = known_split(op, primals, out_shardings)
    pulled_back = call(
        _derivative(base, transposed_op, argnums, wanted, outputs, split),
        [*primals, *pick(cotangents, nonzero)],
        tuple(map(_cotangent_sharding, avals)),
    )
    return put([None] * len(operands), linear, map(typed_as, pulled_back, avals))


def _derivative(op: Op, make: Callable[..., Op], *args: Hashable) -> Op:
    try:
        return op.derive(make, *args)
    except (ValueError, NotImplementedError) as error:
        error.add_note(
            f"JAX cannot differentiate an FFI or Pallas call. If the kernel of {op.declared.name} "
            "has one, give the op a backward kernel with op.defvjp(forward, backward)."
        )
        raise


def _forward_op(op: Op, argnums: Indices, split: Split | None) -> Op:
    """The results as the kernel's custom rules compute them, which is what `grad` returns."""
    outputs = tuple(range(len(op.result_types)))

    def forward(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        function = _restricted(kernel, assignment, blocks, argnums, outputs)
        return jax.vjp(function, *pick(blocks, argnums))[0]

    return op.transformed("", forward, split)


def tangent_op(op: Op, argnums: Indices, split: Split | None) -> Op:
    """From the operands and the tangents of `argnums` to the tangents of the inexact results."""
    outputs, count = inexact(op.result_types), len(op.operand_types)

    def tangent(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        function = _restricted(kernel, assignment, blocks[:count], argnums, outputs)
        return jax.jvp(function, pick(blocks, argnums), tuple(blocks[count:]))[1]

    operands = op.signature.operands + pick(op.signature.operands, argnums)
    results = pick(op.signature.results, outputs)
    derived = op.transformed("jvp", tangent, split, operands=operands, results=results)
    return replace(derived, tangent_of=argnums)


def transposed_op(
    op: Op, argnums: Indices, wanted: Indices, outputs: Indices, split: Split | None
) -> Op:
    """From the operands and the cotangents of results `outputs` to the cotangents of `wanted`.

    It differentiates by all of `argnums`, as the forward pass did, so that JAX reuses its trace of
    a custom forward rule.
    """
    operands, named = op.signature.operands, "the cotangent of result {}".format
    cotangents = tuple(replace(op.signature.results[i], name=named(i)) for i in outputs)
    has_logsumexp = any(y.reduction == "logsumexp" for y in op.declared.signature.results)

    def transposed(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        function = _restricted(kernel, assignment, blocks[: len(operands)], argnums, outputs)
        _, pull_back = jax.vjp(function, *pick(blocks, argnums))
        if assignment and has_logsumexp:
            pull_back = reductions.with_absorbing_zeros(pull_back)
        pairs = zip(blocks[len(operands) :], cotangents, strict=True)
        pulled_back = pull_back(tuple(_scaled(ct, result, assignment) for ct, result in pairs))
        return [pulled_back[argnums.index(index)] for index in wanted]

    results = tuple(map(op.signature.cotangent_of, pick(operands, wanted)))
    return op.transformed("vjp", transposed, split, operands=operands + cotangents, results=results)


def _scaled(cotangent: jax.Array, result: Array, assignment: Assignment) -> jax.Array:
    """Divides the cotangent of a result by the number of devices that return a copy of it."""
    accounted = {*sum(result.spec(assignment), ()), *result.reduced_axes(assignment)}
    copied_over = {axis for axes in assignment.values() for axis in axes} - accounted
    return cotangent / jax.lax.axis_size(tuple(copied_over)) if copied_over else cotangent


def _restricted(
    kernel: Kernel, assignment: Assignment, blocks: Arrays, argnums: Indices, outputs: Indices
) -> Callable[..., tuple[jax.Array, ...]]:
    """The kernel as a function from the operands at `argnums` to the results at `outputs`."""
    return lambda *chosen: pick(kernel(assignment, put(blocks, argnums, chosen)), outputs)


def _cotangent_sharding(aval: ShapedArray) -> NamedSharding | None:
    """A cotangent has its operand's type. Only over Auto axes is there anything left to choose."""
    mesh = aval.sharding.mesh
    return None if mesh.empty or undecided_axes(mesh) else aval.sharding
