"""A rule applied to shapes: every dimension's factors and sizes, and what may be split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from shardwise.partitioning.notation import Pattern, is_ellipsis, unparse
from shardwise.partitioning.rule import Rule
from shardwise.shardings.specs import Axes, AxisSizes, Spec, block_count, dividing_prefix

Shape = tuple[int, ...]
Assignment = Mapping[str, Axes]  # the mesh axes of each factor; one that is absent is whole

UNNAMED = ""  # the factor of a dimension that no rule speaks of, which is always whole


class Factor(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class Array:
    """An operand or a result. A result is summed over the axes of its `summed` factors."""

    dims: tuple[tuple[Factor, ...], ...]
    itemsize: int = 1
    summed: frozenset[str] = frozenset()

    @cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(factor.size for factor in dim) for dim in self.dims)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for dim in self.dims for factor in dim)

    def spec(self, assignment: Assignment) -> Spec:
        spec = []  # in plain loops, since the planner spends much of its time here
        for dim in self.dims:
            axes: Axes = ()
            for name, _ in dim:
                axes += assignment.get(name, ())
            spec.append(axes)
        return tuple(spec)

    def summed_axes(self, assignment: Assignment) -> Axes:
        own = {axis for name, _ in self.factors for axis in assignment.get(name, ())}
        owed = (axis for factor in sorted(self.summed) for axis in assignment.get(factor, ()))
        return tuple(dict.fromkeys(axis for axis in owed if axis not in own))

    def assignment(self, spec: Spec, axis_sizes: AxisSizes) -> dict[str, Axes]:
        """The axes that `spec` gives each factor, as far as they divide it."""
        found = {}
        for dim, axes in zip(self.dims, spec, strict=True):
            for name, size in dim:
                taken = dividing_prefix(axes, size, axis_sizes)
                if taken and name != UNNAMED:
                    found[name] = taken
                if block_count(taken, axis_sizes) != size:
                    break
                axes = axes[len(taken) :]
        return found

    def has_contiguous_blocks(self, assignment: Assignment, axis_sizes: AxisSizes) -> bool:
        """In brackets, a factor can be split only if those before it are split all the way."""
        return all(
            block_count(assignment.get(major.name, ()), axis_sizes) == major.size
            for dim in self.dims
            for major, minor in combinations(dim, 2)
            if assignment.get(minor.name)
        )


def unnamed_dims(shape: Shape) -> tuple[tuple[Factor, ...], ...]:
    return tuple((Factor(UNNAMED, size),) for size in shape)


@dataclass(frozen=True)
class Signature:
    """What the planner needs to know of an op. Transformations of the op rewrite it."""

    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    splittable: tuple[Factor, ...]  # with the size that a factor's block count must divide
    permuted: frozenset[str]
    may_share_axes: frozenset[frozenset[str]]  # pairs of factors


class MisfitError(ValueError):
    """Shapes do not fit a rule. The op's public boundary adds the rule and the shapes."""


def declared_name(factor: str) -> str:
    """The name in the rule's text: each dimension of `...` is a factor of its own here."""
    return factor.partition("#")[0]


def bind(rule: Rule, operand_shapes: Sequence[Shape], result_shapes: Sequence[Shape]) -> Signature:
    ellipsis_ranks: dict[str, int] = {}
    operands = _expand(rule, "operand", operand_shapes, ellipsis_ranks)
    results = _expand(rule, "result", result_shapes, ellipsis_ranks)

    def factors_of(*patterns: Pattern) -> list[str]:
        return list(dict.fromkeys(f for pattern in patterns for dim in pattern for f in dim))

    def declared(names: tuple[str, ...]) -> frozenset[str]:
        return frozenset(f for f in factors_of(*operands, *results) if declared_name(f) in names)

    permuted, reduced = declared(rule.permutation_factors), declared(rule.reduction_factors)
    operand_sizes, result_sizes = _solve_sizes(
        rule, _dims("operand", operands, operand_shapes), _dims("result", results, result_shapes)
    )
    passed_through = set(factors_of(*operands)).intersection(*(factors_of(p) for p in results))
    allowed = passed_through | permuted | reduced.intersection(factors_of(*operands))
    allowed -= declared(rule.need_replication_factors)
    splittable = tuple(
        Factor(name, _common_divisor(operand_sizes.get(name), result_sizes.get(name)))
        for name in factors_of(*operands, *results)
        if name in allowed
    )
    arrays = [set(factors_of(pattern)) for pattern in operands + results]

    def may_share(pair: frozenset[str]) -> bool:
        # A result that is split over an axis cannot be summed over it too.
        in_a_sum = pair & reduced and any((pair - reduced) & r for r in arrays[len(operands) :])
        return bool(pair & permuted) and not in_a_sum and not any(pair <= a for a in arrays)

    def sized(pattern: Pattern, sizes: Mapping[str, int]) -> tuple[tuple[Factor, ...], ...]:
        return tuple(tuple(Factor(name, sizes[name]) for name in dim) for dim in pattern)

    return Signature(
        operands=tuple(Array(sized(p, operand_sizes)) for p in operands),
        results=tuple(Array(sized(p, result_sizes), summed=reduced) for p in results),
        splittable=splittable,
        permuted=permuted,
        may_share_axes=frozenset(filter(may_share, map(frozenset, combinations(allowed, 2)))),
    )


def check_operands(rule: Rule, shapes: Sequence[Shape]) -> None:
    """Finds a misfit before the kernel is traced, where it would raise a vaguer error."""
    patterns = _expand(rule, "operand", shapes, {})
    _learn_sizes(_given_sizes(rule), list(_dims("operand", patterns, shapes)))


def _common_divisor(first: int | None, second: int | None) -> int:
    if first is None or second is None or first == second:
        return next(size for size in (first, second) if size is not None)
    return math.gcd(first, second)


def _expand(
    rule: Rule, role: str, shapes: Sequence[Shape], ellipsis_ranks: dict[str, int]
) -> list[Pattern]:
    """The patterns of one side, with a factor for each dimension of an ellipsis."""
    patterns = rule._operands if role == "operand" else rule._results
    if len(patterns) != len(shapes):
        cure = "Give the rule one pattern for each, with commas between"
        if role == "operand":
            cure += ", and list other arguments in static_argnums or static_argnames"
        raise MisfitError(
            f"the rule has {len(patterns)} {role}(s), but there are {len(shapes)}. {cure}."
        )
    expanded = []
    for index, (pattern, shape) in enumerate(zip(patterns, shapes, strict=True)):
        dims = list(pattern)
        for position, (factor, *_) in enumerate(pattern):
            if is_ellipsis(factor):
                rank = ellipsis_ranks.setdefault(factor, max(0, len(shape) - len(pattern) + 1))
                dims[position : position + 1] = [(f"{factor}#{i}",) for i in range(rank)]
        if len(dims) != len(shape):
            raise MisfitError(
                f"{role} {index} has rank {len(shape)}, but its pattern {unparse(pattern)!r} "
                f"stands for rank {len(dims)}. Name one factor for each dimension; '...' is the "
                f"same dimensions wherever it stands.{rule._spacing_hint()}"
            )
        expanded.append(tuple(dims))
    return expanded


class _Dim(NamedTuple):
    place: str
    factors: tuple[str, ...]
    size: int


class _Known(NamedTuple):
    size: int
    place: str


def _dims(role: str, patterns: Sequence[Pattern], shapes: Sequence[Shape]) -> Iterator[_Dim]:
    for index, (pattern, shape) in enumerate(zip(patterns, shapes, strict=True)):
        for position, (factors, size) in enumerate(zip(pattern, shape, strict=True)):
            yield _Dim(f"dimension {position} of {role} {index}", factors, size)


def _given_sizes(rule: Rule) -> dict[str, _Known]:
    return {factor: _Known(size, "`sizes`") for factor, size in rule._sizes}


def _solve_sizes(
    rule: Rule, operand_dims: Iterator[_Dim], result_dims: Iterator[_Dim]
) -> tuple[dict[str, int], dict[str, int]]:
    """Each factor's size in the operands and in the results, where a permuted one may differ."""
    operands, results = list(operand_dims), list(result_dims)
    plain = {dim.factors[0] for dim in results if len(dim.factors) == 1}
    resized = {f: f"{f}#result" for f in plain if declared_name(f) in rule.permutation_factors}
    renamed = [d._replace(factors=tuple(resized.get(f, f) for f in d.factors)) for d in results]
    known = _given_sizes(rule)
    if unsolved := _learn_sizes(known, operands + renamed):
        missing = [factor for factor in unsolved[0].factors if factor not in known]
        raise MisfitError(
            f"the shapes do not settle the sizes of {missing} in {unsolved[0].place}. "
            f"Give one, as in sizes={{{missing[-1]!r}: 2}}."
        )
    return (
        {f: known[f].size for dim in operands for f in dim.factors},
        {f: known[resized.get(f, f)].size for dim in results for f in dim.factors},
    )


def _learn_sizes(known: dict[str, _Known], dims: list[_Dim]) -> list[_Dim]:
    """Adds to `known` the sizes that follow from `dims`, and returns the dims left unsolved."""
    unsolved = []
    for dim in sorted(dims, key=lambda dim: len(dim.factors)):
        missing = [factor for factor in dim.factors if factor not in known]
        product = math.prod(known[factor].size for factor in dim.factors if factor in known)
        if len(missing) > 1 or (missing and product == 0 == dim.size):
            unsolved.append(dim)
        elif missing and product != 0 and dim.size % product == 0:
            known[missing[0]] = _Known(dim.size // product, dim.place)
        elif missing or product != dim.size:
            sizes = " and ".join(
                f"{declared_name(f)!r} has size {known[f].size} in {known[f].place}"
                for f in dim.factors
                if f in known
            )
            pattern = unparse((tuple(map(declared_name, dim.factors)),))
            raise MisfitError(
                f"{dim.place}, {pattern!r}, has size {dim.size}, but {sizes}. Make the sizes "
                "agree, or give dimensions that differ their own factors."
            )
    return _learn_sizes(known, unsolved) if 0 < len(unsolved) < len(dims) else unsolved
