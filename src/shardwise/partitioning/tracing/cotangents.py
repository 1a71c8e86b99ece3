"""Matches what a backward kernel returns with the operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.tracing.arguments import holds_only_arrays, is_array
from shardwise.partitioning.tracing.op import Op, inexact


def one_for_each_operand(
    op: Op, returned: Any, arguments: PyTreeDef, blocks: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """The cotangents of the inexact operands, whose blocks have the types `blocks`."""
    cotangents = _flattened(
        list(returned) if type(returned) in (tuple, list) else [returned], arguments
    )
    if cotangents is None:
        shapes = jax.tree.map(jnp.shape, returned) if holds_only_arrays(returned) else returned
        raise ValueError(
            f"The backward kernel of {op.name} must return a tuple with a cotangent for each of "
            f"{shorten(', '.join(op.operand_names))}, but it returns {short_repr(shapes)}. Give "
            "each argument that is not static its own structure, with None for no cotangent."
        )
    return [_checked(op, i, cotangents[i], blocks[i]) for i in inexact(tuple(blocks))]


def _flattened(returned: list[Any], arguments: PyTreeDef) -> list[Any] | None:
    """A leaf for each operand, from the structure of the arguments or from a flat sequence."""
    found: dict[int, Any] = {}

    def match(cotangent: Any, operands: Any) -> None:
        if cotangent is not None and not isinstance(operands, int):
            raise ValueError("an array stands for a pytree")
        found.update(dict.fromkeys(jax.tree.leaves(operands), cotangent))

    count = arguments.num_leaves
    try:
        jax.tree.map(
            match, returned, arguments.unflatten(range(count)), is_leaf=lambda x: x is None
        )
    except ValueError:
        is_flat = all(leaf is None or is_array(leaf) for leaf in returned)
        return returned if is_flat and len(returned) == count else None
    return [found[index] for index in range(count)]


def _checked(op: Op, index: int, cotangent: Any, block: jax.ShapeDtypeStruct) -> jax.Array:
    if cotangent is None:
        return jnp.zeros(block.shape, block.dtype)
    cotangent = jnp.asarray(cotangent)
    drops_a_part = jnp.iscomplexobj(cotangent) and not jnp.issubdtype(
        block.dtype, jnp.complexfloating
    )
    if cotangent.shape != block.shape or drops_a_part:
        name = shorten(op.operand_names[index])
        halo = " with its halo" * bool(op.signature.operands[index].halos)
        raise ValueError(
            f"The backward kernel of {op.name} returns {cotangent.dtype}{list(cotangent.shape)} as "
            f"the cotangent of {name}, whose block{halo} is {block.dtype}{list(block.shape)}. "
            f"Return the cotangents in the order {shorten(', '.join(op.operand_names))}, each "
            "summed over the dimensions that its operand lacks."
        )
    return cotangent.astype(block.dtype)
