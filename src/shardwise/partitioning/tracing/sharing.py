"""Reads from a kernel's trace whether it is right when one mesh axis splits two of its factors."""

from collections.abc import Callable
from itertools import combinations

from shardwise.partitioning.rule.signature import Factor
from shardwise.partitioning.tracing.dependencies import dependencies
from shardwise.partitioning.tracing.fingerprint import Trace
from shardwise.partitioning.tracing.jaxprs import primitives_by_axis
from shardwise.partitioning.tracing.op import Op, Split

_MOVES = {"ppermute", "all_to_all", "ragged_all_to_all"}


def may_share_axes(op: Op, trace: Callable[[Split], Trace], split: Split) -> bool:
    """A ring of keys is right when its axis also splits the queries, and so is an expert layer.

    Any other collective would combine different queries or tokens. So might a custom call that
    communicates, which is why a kernel with no collective does not pass.
    """
    undeclared = op.signature.may_share_axes - op.signature.share_axes
    pairs = [
        ({factor, other}, axis)
        for (factor, axes), (other, other_axes) in combinations(split.factor_axes, 2)
        for axis in set(axes) & set(other_axes)
        if {factor, other} in undeclared
    ]
    if not pairs or op.is_pinned:
        return True
    used = primitives_by_axis(trace(split).closed.jaxpr)
    if not all(set() < used.get(axis, set()) - {"axis_index"} <= _MOVES for _, axis in pairs):
        return False
    # A right ring's gradient does pass on sums, so it is the declared kernel that decides.
    declared = op.declared
    kernel = declared.trace(declared.own_part_of(split))
    return all(_moves_no_partial_result(declared, kernel, *pair) for pair in pairs)


def _moves_no_partial_result(op: Op, kernel: Trace, pair: set[str], axis: str) -> bool:
    """What depends on both factors may only travel back, after an all-to-all of the tokens."""
    factors = (operand.factors for operand in op.signature.operands)
    in_results = {factor.name for result in op.signature.results for factor in result.factors}
    sent_out = False
    for equation, labels in dependencies(kernel.closed.jaxpr, factors):
        name, axes = equation.primitive.name, equation.params.get("axis_name")
        if name in _MOVES and axis in (axes if isinstance(axes, tuple) else [axes]):
            carried = {label.name for label in labels if isinstance(label, Factor)} & pair
            if name == "ppermute" and (carried == pair or carried - op.signature.permuted):
                return False
            if carried == pair and not sent_out:
                return False
            sent_out |= name != "ppermute" and bool(carried & in_results)
    return True
