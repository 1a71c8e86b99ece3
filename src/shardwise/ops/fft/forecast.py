"""Tells XLA's propagation that the real transform of pencils is a slab.

That result has the mesh axes of two dimensions on one. No rule can say so without knowing how many
blocks the first dimension has, so one rule is tried for each size that a mesh axis has. Only the
cost depends on this file: where no forecast holds, the transform's own rule keeps the pencils.
"""

from collections.abc import Callable

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from shardwise.ops.fft.transform import Transform
from shardwise.partitioning.partitioned import builtin
from shardwise.partitioning.rule.rule import Rule
from shardwise.shardings.known import mesh_of, undecided_axes
from shardwise.shardings.specs import block_count


def with_forecasts(
    op: Callable[[list[jax.Array], jax.Array], jax.Array], a: jax.Array, transform: Transform
) -> jax.Array:
    """`op(forecasts, a)`, where the forecasts are copies of `a` that the op does not read.

    If `a` is in pencils, propagation makes one forecast a slab. Any other gets only mesh axes that
    `a` has on the same dimension, which changes nothing. The forecasts go first, since Shardy
    settles a conflict between operands of one size in favour of the first.
    """
    rules = _stacking_rules(transform, mesh_of([a]))
    if not rules:
        return op([], a)

    def linear(a: jax.Array) -> jax.Array:
        return op([_unread_p.bind(fft(a, a, rule=rule)) for rule in rules], a)

    # The op's own derivative would keep the forecasts for the backward pass.
    function = jax.custom_jvp(linear)
    function.defjvp(lambda primals, tangents: (function(*primals), linear(*tangents)))
    # The derivative of this copy takes the gradient from the slab back to the sharding of `a`.
    return function(fft(a, rule=Rule("... -> ...")))


def _stacking_rules(transform: Transform, mesh: AbstractMesh) -> list[Rule]:
    """In three dimensions, `(major minor i) a1 a2, b0 (minor j) b2 -> (major minor i) c1 c2`."""
    dims = [dim for dim in transform.dims if dim != transform.half]
    axes = undecided_axes(mesh)
    count = block_count(axes, mesh.shape)
    sizes = [shape[dim] for shape in (transform.shape, transform.result_shape) for dim in dims]
    is_rfftn = transform.half is not None and not transform.inverse
    may_be_pencils = len(dims) == 2 and len(axes) > 1 and not mesh.explicit_axes
    if not (is_rfftn and may_be_pencils and all(size and size % count == 0 for size in sizes)):
        return []

    def pattern(name: str, dim: int, factors: str) -> str:
        return " ".join(factors if d == dim else f"{name}{d}" for d in range(len(transform.shape)))

    first, result = (pattern(name, dims[0], "(major minor i)") for name in "ac")
    spec = f"{first}, {pattern('b', dims[1], '(minor j)')} -> {result}"
    majors = sorted({mesh.shape[axis] for axis in axes})
    return [Rule(spec, sizes={"major": major, "minor": count // major}) for major in majors]


@builtin(lambda *_, rule: rule, static_argnames=("rule",))
def fft(*operands: jax.Array, rule: Rule) -> jax.Array:
    """A copy that propagation shards by `rule`. Warnings give it the name of the transform."""
    return operands[0]


# `lax.stop_gradient`, except that `jax.linear_transpose` accepts it.
_unread_p = Primitive("unread")
_unread_p.def_impl(lambda x: x)
_unread_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_unread_p, lambda _, x: [x])
batching.defvectorized(_unread_p)
ad.defjvp(_unread_p, None)
ad.primitive_transposes[_unread_p] = lambda cotangent, x: [None]
