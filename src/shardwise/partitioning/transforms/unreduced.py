"""`out_sharding=P(unreduced=...)` as a rewrite of the signature: the terms get a dimension.

JAX then sums that dimension into an unreduced array, which sends nothing.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.partitioning.rule.signature import Assignment, Factor
from shardwise.partitioning.tracing.op import Arrays, Kernel, Op


def stacked_sharding(sharding: NamedSharding) -> NamedSharding:
    axes = tuple(axis for axis in sharding.mesh.axis_names if axis in sharding.spec.unreduced)
    return sharding.update(spec=PartitionSpec(axes, *sharding.spec.partitions))


def stacked_terms_op(op: Op, index: int, count: int) -> Op:
    """Result `index` comes as `count` terms, along a new first dimension, which add up to it."""
    signature, result = op.signature, op.signature.results[index]
    terms = Factor(f"terms#{len(signature.splittable)}", count)

    def stacked(kernel: Kernel, assignment: Assignment, blocks: Arrays) -> Arrays:
        own = {name: axes for name, axes in assignment.items() if name != terms.name}
        outputs, axes = list(kernel(own, blocks)), assignment.get(terms.name, ())
        # Along these the devices have the same term, so only the first keeps it.
        copies = tuple(axis for axis in axes if axis not in result.reduced_axes(own))
        term = outputs[index]
        if copies:
            term = jnp.where(lax.axis_index(copies) == 0, term, jnp.zeros_like(term))
        padding = [(0, count // lax.axis_size(axes) - 1, 0)] + [(0, 0, 0)] * term.ndim
        outputs[index] = jax.lax.pad(term[None], jnp.zeros_like(term, shape=()), padding)
        return outputs

    others = dict(signature.splittable).keys() - dict(result.factors).keys()
    pairs = {frozenset({terms.name, other}) for other in others}
    results = list(signature.results)
    results[index] = replace(result, dims=((terms,), *result.dims))
    return op.transformed(
        "",
        stacked,
        op.forward_split,
        results=tuple(results),
        splittable=(*signature.splittable, terms),
        may_share_axes=signature.may_share_axes | pairs,
        share_axes=signature.share_axes | pairs,
    )
