"""Keeps a kernel's residuals on their devices, so that its gradient does not run it again.

The op becomes two, both pinned to the split that it has at the call. One also returns each
device's residuals, stacked along a first dimension. The other takes them as further operands, and
has the op's derivative. Under any other split, such as the whole one that every op is traced for,
the residuals are zeros and the second op runs the kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from shardwise.partitioning.lowering.shardings import OutShardings, at_the_call
from shardwise.partitioning.rule.signature import UNNAMED, Array, Assignment, Factor
from shardwise.partitioning.tracing.building import as_operand, types_of, with_keys
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.partitioning.tracing.jaxprs import evaluate
from shardwise.partitioning.tracing.op import (
    WHOLE,
    Arrays,
    Kernel,
    Op,
    Split,
    Types,
    attempt,
    inexact,
)
from shardwise.partitioning.tracing.per_device import choose_plan
from shardwise.partitioning.tracing.sharing import may_share_axes
from shardwise.partitioning.transforms.indices import Indices, pick, put
from shardwise.shardings.known import is_staged
from shardwise.shardings.specs import block_count

DEVICES = "devices#0"  # the factor of a residual's first dimension


@dataclass(frozen=True)
class _Linearized:
    """The kernel on blocks, split by `jax.linearize`. Equal ones share their executables."""

    argnums: Indices
    split: Split  # with DEVICES
    residuals: tuple[Array, ...]
    forward: ClosedJaxpr = field(compare=False)  # to the results and the residuals
    restore: Any = field(compare=False)  # `_restore`: to the results and the linear function


def with_residuals(
    op: Op, forward: Op, operands: Arrays, out_shardings: OutShardings, argnums: Indices
) -> tuple[Op, Op, OutShardings] | None:
    """The two ops and the residuals' shardings. None if the gradient must run the kernel again.

    `forward` is `op` as its custom rules compute it.
    """
    shardings = None if op.is_builtin or op.is_pinned else at_the_call(op, operands, out_shardings)
    if not shardings or (shardings.mesh.empty and any(map(is_staged, operands))):
        return None
    plan, split = choose_plan(op, shardings)
    split = split if shardings.axis_sizes else WHOLE
    used = {part for axes in plan.factor_axes.values() for part in axes}
    parts = {axis: own for axis, own in shardings.parts_for(op)[1].items() if used & set(own)}
    devices = sum(parts.values(), ())
    kernel = op.kept_trace(split)
    # A residual's type can name only whole axes, so it cannot leave a part unused.
    if set(devices) != used or (op.has_rules and not _rules_suit(op, kernel, argnums, split)):
        return None
    split = Split.of(split.assignment | {DEVICES: devices}, split.mesh)
    free = tuple(index for index, transfer in enumerate(plan.operands) if not transfer.bytes)
    if isinstance(linearized := attempt(_linearize, op, kernel, argnums, split, free), Exception):
        return None  # the derivative raises it again, with advice
    specs = [(tuple(parts),)] * len(linearized.residuals)
    named = (None,) * len(specs) if shardings.mesh.empty else shardings.named(specs)
    restoring = replace(op.derive(_restoring_op, linearized), linearized_from=forward)
    return op.derive(_saving_op, linearized), restoring, named


def _rules_suit(op: Op, kernel: Trace, argnums: Indices, split: Split) -> bool:
    """A custom rule may close over an array of the kernel, or sum over a shared axis."""

    def pulled_back(_: Assignment, blocks: Arrays) -> Arrays:
        function, outputs = _of(kernel, blocks, argnums), inexact(op.result_types)
        results, pull_back = jax.vjp(
            lambda *xs: pick(function(*xs), outputs), *pick(blocks, argnums)
        )
        return pull_back(results)

    both = attempt(lambda: Trace(op.run(pulled_back, split)))
    if isinstance(both, Exception) or both.closes_over_tracer:
        return False
    return may_share_axes(op, lambda _: both, split)


def _linearize(op: Op, kernel: Trace, argnums: Indices, split: Split, free: Indices) -> _Linearized:
    """An operand in `free` reaches the kernel with no collective, so it is not stored again."""
    restore = None

    def forward(_: Assignment, blocks: Arrays) -> Arrays:
        nonlocal restore
        results, linear = jax.linearize(_of(kernel, blocks, argnums), *pick(blocks, argnums))
        # The derivative of a maximum or a log-sum-exp reads the device's own result too.
        pairs = zip(results, op.signature.results, strict=True)
        partials = [None if array.reduction == "sum" else result for result, array in pairs]
        leaves, tree = jax.tree.flatten((partials, linear))
        places = {id(blocks[index]): index for index in free}
        traced = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)}
        kept = [leaf for leaf in traced.values() if id(leaf) not in places]
        places |= {id(leaf): index for index, leaf in enumerate(kept, len(blocks))}
        sources = [(places.get(id(x)), None if id(x) in places else x) for x in leaves]
        restore = partial(_restore, tree, sources, types_of([*blocks, *kept]))
        return [*results, *(jax.lax.expand_dims(as_operand(x), [0]) for x in kept)]

    closed = op.run(forward, split)
    devices = Factor(DEVICES, block_count(split.assignment.get(DEVICES, ()), split.mesh.shape))
    residuals = tuple(
        Array(((devices,), *((Factor(UNNAMED, n),) for n in x.shape[1:])), x.dtype, x.weak_type)
        for x in closed.out_avals[len(op.result_types) :]
    )
    return _Linearized(argnums, split, residuals, closed, restore)


def _of(kernel: Trace, blocks: Arrays, argnums: Indices) -> Callable[..., Arrays]:
    """The kernel as a function of the operands at `argnums`."""
    return lambda *chosen: evaluate(kernel.closed, put(blocks, argnums, chosen))


def _restore(tree: Any, sources: list[tuple[int | None, Any]], types: Types, arrays: Arrays) -> Any:
    """Each leaf is one of the operands and residuals, by its index, or else a constant."""
    arrays = with_keys(arrays, types)
    return tree.unflatten(
        constant if index is None else arrays[index] for index, constant in sources
    )


def _saving_op(op: Op, linearized: _Linearized) -> Op:
    def saving(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        if assignment == linearized.split.assignment:
            return evaluate(linearized.forward, blocks)
        zeros = [jnp.zeros(x.shape, x.dtype) for x in linearized.residuals]
        return [*kernel(assignment, blocks), *zeros]

    return _pinned(op, saving, linearized, results=op.signature.results + linearized.residuals)


def _restoring_op(op: Op, linearized: _Linearized) -> Op:
    """A result that is summed is zero here. Only its derivative matters."""
    count = len(op.operand_types)

    def restoring(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        if assignment != linearized.split.assignment:
            return kernel(assignment, blocks[:count])

        @jax.custom_jvp
        def results(*arrays: jax.Array) -> Arrays:
            pairs = zip(linearized.restore(arrays)[0], linearized.forward.out_avals, strict=False)
            return [jnp.zeros(aval.shape, aval.dtype) if y is None else y for y, aval in pairs]

        @results.defjvp
        def _(arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
            linear = linearized.restore(arrays)[1]
            return results(*arrays), linear(*pick(tangents, linearized.argnums))

        return results(*blocks[:count], *(jax.lax.squeeze(x, [0]) for x in blocks[count:]))

    return _pinned(op, restoring, linearized, operands=op.signature.operands + linearized.residuals)


def _pinned(op: Op, transform: Any, linearized: _Linearized, **changes: Any) -> Op:
    signature, split = op.signature, linearized.split
    count = block_count(split.assignment.get(DEVICES, ()), split.mesh.shape)
    splittable = (*signature.splittable, Factor(DEVICES, count))
    pairs = {frozenset({DEVICES, factor}) for factor, _ in signature.splittable}
    changes |= {"splittable": splittable, "may_share_axes": signature.may_share_axes | pairs}
    return replace(op.transformed("", transform, split, **changes), is_pinned=True)
