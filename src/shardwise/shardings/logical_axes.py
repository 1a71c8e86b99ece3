"""Renames logical axes, such as "batch", to the axes of a mesh."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar, cast

import jax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec

from shardwise.shardings.specs import to_open_spec, to_partition_spec

AnySharding = TypeVar("AnySharding", bound=PartitionSpec | NamedSharding | Format)
MeshAxes = str | Sequence[str] | None
_Table = dict[str, tuple[str, ...]]


def apply_rules(
    sharding: AnySharding, rules: Mapping[str, MeshAxes] | Iterable[tuple[str, MeshAxes]]
) -> AnySharding:
    """Renames the logical axes of a sharding to mesh axes.

    A model can then say what its dimensions mean, and one table say how they are split. It does
    what Flax NNX does with `sharding_rules`, and also renames inside tuples. Each name is replaced
    once, and a name without a rule is kept. Flax's ambient `logical_axis_rules` are not read.

    Args:
        sharding: A `PartitionSpec`, a `NamedSharding` or a `Format`. JAX lets the last two name
            only axes of their own mesh, so there the rules exchange or drop mesh axes.
        rules: A mapping, or pairs, from a logical axis to a mesh axis, a tuple of them, or `None`
            for whole. Two different rules for one name are refused, since NNX takes the last and
            Linen the first.

    Returns:
        A sharding of the same type, with its mesh, memory kind and layout.

    Raises:
        ValueError: If the result would use a mesh axis twice, or one that the mesh lacks.

    Example:
        >>> rules = {"batch": "x", "heads": "y", "embed": None}
        >>> sw.apply_rules(P("batch", "embed"), rules)
        P('x', None)
        >>> sw.apply_rules(P(("batch", "heads"), "embed"), rules)
        P(('x', 'y'), None)
    """
    table = _table(rules)
    if isinstance(sharding, PartitionSpec):
        return cast(AnySharding, _renamed(sharding, table))
    named = sharding.sharding if isinstance(sharding, Format) else sharding
    if not isinstance(named, NamedSharding):
        raise TypeError(
            "apply_rules takes a PartitionSpec, a NamedSharding, or a Format that holds a "
            f"NamedSharding, but got {sharding!r}. For a pytree of them, use jax.tree.map."
        )
    spec, mesh_axes = _renamed(named.spec, table), named.mesh.axis_names
    for axis in jax.tree.leaves([*spec.partitions, *spec.unreduced, *spec.reduced]):
        if axis is not PartitionSpec.UNCONSTRAINED and axis not in mesh_axes:
            raise ValueError(
                f"These rules turn {named.spec} into {spec}, but the mesh has no axis "
                f"{axis!r}, only {mesh_axes}."
            )
    new = named.update(spec=spec)
    return cast(AnySharding, Format(sharding.layout, new) if isinstance(sharding, Format) else new)


def _table(rules: object) -> _Table:
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        raise TypeError(f"rules must be a mapping or a sequence of pairs, not {rules!r}.")
    table: _Table = {}
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not pair or not all(isinstance(name, str) for name in (rule[0], *_names(rule[1]))):
            raise TypeError(
                "A rule pairs a logical axis with a mesh axis, a tuple of them or None, "
                f"as in ('batch', 'x'), but got {rule!r}."
            )
        name, axes = rule[0], _names(rule[1])
        if table.setdefault(name, axes) != axes:
            raise ValueError(f"{name!r} has two rules, {table[name]} and {axes}. Keep one.")
    return table


def _names(entry: MeshAxes) -> tuple[str, ...]:
    if isinstance(entry, tuple | list):
        return tuple(entry)
    return () if entry is None else (cast(str, entry),)  # `_table` refuses any other type


def _renamed(spec: PartitionSpec, table: _Table) -> PartitionSpec:
    users: dict[str, str] = {}

    def rename(names: Iterable[str]) -> tuple[str, ...]:
        pairs = [(name, axis) for name in names for axis in table.get(name, (name,))]
        for name, axis in pairs:
            if axis in users:
                raise ValueError(
                    f"These rules make {spec} use mesh axis {axis!r} twice: for {users[axis]!r} "
                    f"and for {name!r}. Give one of them another axis, or None."
                )
            users[axis] = name
        return tuple(axis for _, axis in pairs)

    dims = to_open_spec(spec, 0)
    entries = to_partition_spec(tuple(axes and rename(axes) for axes in dims)).partitions
    unreduced, reduced = (frozenset(rename(sorted(s))) for s in (spec.unreduced, spec.reduced))
    # With no unreduced axis left, `update` would still keep the spec's kind of reduction.
    if spec.unreduced and not unreduced:
        return PartitionSpec(*entries, reduced=reduced)
    return spec.update(partitions=entries, unreduced=unreduced, reduced=reduced)
