"""Compares rules apart from their letters."""

import jax

from shardwise.analysis.check.function_under_test import bind as bind_arguments
from shardwise.partitioning.rule.binding import bind


def meaning(rule, kernel, args):
    """The patterns with numbers for names, and how each factor splits and joins."""
    function = bind_arguments(kernel, args)
    sides = function.types, jax.tree.leaves(jax.eval_shape(function.call, function.operands))
    signature = bind(rule, *({str(i): x.shape for i, x in enumerate(side)} for side in sides))
    arrays = signature.operands + signature.results
    names = dict.fromkeys(name for array in arrays for name, _ in array.factors)
    number = {name: index for index, name in enumerate(names)}
    splits = {
        number[name]: (
            count,
            [y.reduction for y in signature.results if name not in dict(y.factors)],
        )
        for name, count in signature.splittable
    }
    patterns = [[[number[name] for name in dim] for dim in array.dim_names] for array in arrays]
    return patterns, splits, {number[name]: size for name, size in rule._sizes}
