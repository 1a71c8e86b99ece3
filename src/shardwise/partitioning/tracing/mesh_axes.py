"""`MeshAxes`: what a kernel's `mesh_axes` parameter gets."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.binding import Shapes, operand_sizes
from shardwise.partitioning.rule.notation import is_ellipsis
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import Assignment, declared_name
from shardwise.shardings.specs import Axes


@jax.tree_util.register_pytree_node_class  # as a plain dict is a pytree
class MeshAxes(dict[str, Axes]):
    """Maps each factor of the rule to the tuple of mesh axes that split it."""

    def __init__(self, axes: Iterable[tuple[str, Axes]], sizes: Mapping[str, int]) -> None:
        super().__init__(axes)
        self._sizes = sizes

    @classmethod
    def of(cls, rule: Rule, shapes: Shapes, assignment: Assignment) -> "MeshAxes":
        mesh_axes = cls(((factor, ()) for factor in rule._factors()), operand_sizes(rule, shapes))
        for factor in sorted(assignment, key=lambda name: int(name.partition("#")[2] or 0)):
            mesh_axes[declared_name(factor)] += assignment[factor]
        return mesh_axes

    def size(self, factor: str) -> int:
        """The factor's global size, as a Python integer."""
        if factor not in self or is_ellipsis(factor):
            named = [name for name in self if not is_ellipsis(name)]
            raise ValueError(
                f"mesh_axes has no size or offset for {short_repr(factor)}. Choose from the "
                f"rule's named factors, {shorten(named)}."
            )
        if factor not in self._sizes:
            raise ValueError(
                f"The operands' shapes do not settle the size of {short_repr(factor)}. Give it to "
                f"the rule, as in sizes={{{short_repr(factor)}: 2}}."
            )
        return self._sizes[factor]

    def offset(self, factor: str) -> jax.Array | np.integer:
        """The global index at which this device's block of the factor starts."""
        size, axes = self.size(factor), self[factor]
        # One dtype whether the factor is split or whole, so that the kernel's results have one.
        dtype = np.int64 if jax.config.jax_enable_x64 else np.int32
        if not axes:
            return dtype(0)
        return jax.lax.axis_index(axes).astype(dtype) * (size // jax.lax.axis_size(axes))

    def tree_flatten(self) -> tuple[list[Axes], Hashable]:
        return list(self.values()), (tuple(self), tuple(self._sizes.items()))

    @classmethod
    def tree_unflatten(cls, keys: Any, values: Iterable[Axes]) -> "MeshAxes":
        return cls(zip(keys[0], values, strict=True), dict(keys[1]))
