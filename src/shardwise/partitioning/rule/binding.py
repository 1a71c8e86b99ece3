"""Binds a rule to shapes, which gives a `Signature`, and says where they do not fit."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, zip_longest
from typing import NamedTuple

from jax.core import ShapedArray

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.halo import Halos, padded
from shardwise.partitioning.rule.notation import Pattern, factors_of, is_ellipsis, unparse
from shardwise.partitioning.rule.rule import Rule
from shardwise.partitioning.rule.signature import (
    Array,
    Assignment,
    Factor,
    Shape,
    Signature,
    declared_name,
)
from shardwise.shardings.specs import AxisSizes

Shapes = Mapping[str, Shape]  # by the name that an error gives each array

_MOST_ROWS = 24
_WIDEST_HALO = 256  # for a factor that is smaller. Each time around it is one more slice
_CURES_FOR_A_COUNT = {
    "operand": ", and list other arguments in static_argnums or static_argnames",
    "residual": ". A scalar has an empty pattern, and None has none",
}


class MisfitError(ValueError):
    """Shapes do not fit a rule. The op's public boundary adds the rule and the shapes."""


def bind(rule: Rule, operand_shapes: Shapes, result_shapes: Shapes) -> Signature:
    """The `operand_shapes` are the caller's. The `result_shapes` are the kernel's, with margins."""
    ellipsis_ranks: dict[str, int] = {}
    operands = _expand(rule, "operand", rule._operands, operand_shapes, ellipsis_ranks)
    results = _expand(rule, "result", rule._results, result_shapes, ellipsis_ranks)
    result_shapes = _interiors(rule, operand_shapes, results, result_shapes)

    def declared(names: tuple[str, ...]) -> frozenset[str]:
        return frozenset(f for f in factors_of(*operands, *results) if declared_name(f) in names)

    permuted, reduced = declared(rule.permutation_factors), declared(rule.reduction_factors)
    operand_sizes, result_sizes = _solve_sizes(
        rule, _dims(operands, operand_shapes), _dims(results, result_shapes)
    )
    _check_widths(rule._result_halos, result_sizes)
    _check_multiples(rule, result_sizes | operand_sizes)
    passed_through = set(factors_of(*operands)).intersection(*(factors_of(p) for p in results))
    allowed = passed_through | permuted | reduced.intersection(factors_of(*operands))
    allowed -= declared(rule.need_replication_factors)
    tiles = {name: tile for name, tile in rule._multiple_of if name in allowed and tile > 1}

    def most_blocks(name: str) -> int:
        first, *others = (sizes[name] for sizes in (operand_sizes, result_sizes) if name in sizes)
        tile_count = first // tiles[name] if name in tiles else first
        return math.gcd(tile_count, *others) if others and others != [first] else tile_count

    pairs = {
        frozenset({factor, other}): {declared_name(factor), declared_name(other)}
        for factor in permuted
        for other in allowed - {factor}
    }
    shared = [set(pair) for pair in rule._share_axes]
    return Signature(
        operands=tuple(
            Array(_sized(p, operand_sizes), halos=halos)
            for p, halos in zip(operands, rule._operand_halos, strict=True)
        ),
        results=tuple(
            Array(_sized(p, result_sizes), reduced=reduced, reduction=reduction, halos=halos)
            for p, reduction, halos in zip(
                results, rule._reductions, rule._result_halos, strict=True
            )
        ),
        splittable=tuple(
            Factor(name, most_blocks(name))
            for name in factors_of(*operands, *results)
            if name in allowed
        ),
        permuted=permuted,
        may_share_axes=frozenset(p for p in pairs if not rule._obstacle_to_sharing(*pairs[p])),
        share_axes=frozenset(p for p in pairs if pairs[p] in shared),
        tiles=tuple(Factor(*pair) for pair in tiles.items()),
    )


def operand_sizes(rule: Rule, shapes: Shapes) -> dict[str, int]:
    """The factors' sizes, as far as the operands settle them.

    This finds a misfit before the kernel is traced, where it would raise a vaguer error.
    """
    known = _given_sizes(rule)
    _learn_sizes(known, list(_dims(_expand(rule, "operand", rule._operands, shapes, {}), shapes)))
    sizes = {factor: size for factor, (size, _) in known.items()}
    _check_multiples(rule, sizes)
    _check_widths(rule._operand_halos, sizes)
    return sizes


def padded_shapes(rule: Rule, shapes: Shapes) -> list[Shape]:
    """The operands' shapes as the kernel sees them on one device, if they fit the rule."""
    operand_sizes(rule, shapes)
    patterns = _expand(rule, "operand", rule._operands, shapes, {})
    return list(map(padded, shapes.values(), patterns, rule._operand_halos))


def misfit_of_blocks(
    signature: Signature, assignment: Assignment, sizes: AxisSizes, avals: Sequence[ShapedArray]
) -> str:
    """What a kernel that returns `avals` for its blocks must return instead. Empty if they fit."""
    if len(avals) != len(signature.results):
        return f"{len(signature.results)} arrays, not {len(avals)}"
    for index, (result, aval) in enumerate(zip(signature.results, avals, strict=True)):
        shape = result.kernel_shape(assignment, sizes)
        if (aval.shape, aval.dtype) != (shape, result.dtype):
            halos, given = result.halos, [operand.halos for operand in signature.operands]
            interior = padded(shape, result.dim_names, halos, sign=-1)
            dims = zip(result.dims, interior, shape, aval.shape, strict=False)
            whys = (_why_that_size(d[0].name, n, halos, given) for d, n, a, b in dims if a != b)
            why = next((f". {why.removesuffix('.')}" for why in whys if why), "")
            return (
                f"{result.name or f'result {index}'} as {result.dtype}{list(shape)}, but it "
                f"returns {aval.dtype}{list(aval.shape)}{why}"
            )
    return ""


def _why_that_size(factor: str, size: int, halos: Halos, operand_halos: Iterable[Halos]) -> str:
    """Why a result with `halos` has its size along a factor. Empty if no halo plays a part."""
    own = [halo for halo in halos if halo.factor == factor]
    given = [halo for each in operand_halos for halo in each if halo.factor == factor]
    if own:
        return (
            f"That is the block's {size} cells of {short_repr(factor)}, and the result_halo of "
            f"{own[0].before} before and {own[0].after} after them. Return the margins too."
        )
    if not given:
        return ""
    before, after = given[0].before, given[0].after
    return (
        f"The kernel gets the block's {size} cells of {short_repr(factor)} with a halo of {before} "
        f"before and {after} after them, and must return only the interior, "
        f"[{before or ''}:{-after or ''}]. If it uses up more cells than that, widen the halo."
    )


def bind_residuals(
    rule: Rule, signature: Signature, patterns: Sequence[Pattern], shapes: Shapes
) -> list[Array]:
    """The residuals of `defvjp`. A factor that the op's rule lacks is whole."""
    factors = {f for array in signature.operands + signature.results for f in array.factors}
    known = _given_sizes(rule) | {
        name: _Known(size, "the op's rule")
        for array in signature.results + signature.operands
        for name, size in array.factors
    }
    ranks = {
        ellipsis: sum(declared_name(name) == ellipsis for name in known)
        for ellipsis in filter(is_ellipsis, rule._factors())
    }
    expanded = _expand(rule, "residual", patterns, shapes, ranks)
    # A permutation factor that changes size may have either size.
    dims = [d for d in _dims(expanded, shapes) if (*d.factors, d.size) not in factors]
    _learn_all_sizes(known, dims)

    def sized(dim: tuple[str, ...], size: int) -> tuple[Factor, ...]:
        return tuple(Factor(f, size if len(dim) == 1 else known[f].size) for f in dim)

    return [
        Array(tuple(map(sized, pattern, shape)), name=name)
        for pattern, (name, shape) in zip(expanded, shapes.items(), strict=True)
    ]


def matching_table(patterns: Sequence[Pattern], shapes: Shapes) -> str:
    """A line for each array, with its shape and the pattern that it was matched with."""
    rows = [
        (
            *((shorten(array[0], 60), shorten(array[1])) if array else ("no array", "")),
            "no pattern" if pattern is None else short_repr(unparse(pattern)),
        )
        for array, pattern in zip_longest(shapes.items(), patterns)
    ]
    shown = rows[:_MOST_ROWS]
    widths = [max((len(row[column]) for row in shown), default=0) for column in (0, 1)]
    lines = [f"{name:{widths[0]}}  {shape:{widths[1]}}  {text}" for name, shape, text in shown]
    if len(rows) > len(shown):
        lines.append(f"and {len(rows) - len(shown):,} more")
    if any('["' in name for name in shapes):
        lines.append("The arrays in a dict are matched in the sorted order of its keys.")
    return "".join(f"\n  {line}" for line in lines)


def _sized(pattern: Pattern, sizes: Mapping[str, int]) -> tuple[tuple[Factor, ...], ...]:
    return tuple(tuple(Factor(name, sizes[name]) for name in dim) for dim in pattern)


def _check_multiples(rule: Rule, sizes: Mapping[str, int]) -> None:
    for factor, tile in rule._multiple_of:
        if factor in sizes and (size := sizes[factor]) % tile != 0:
            raise MisfitError(
                f"{short_repr(factor)} has size {size}, which is not a multiple of {tile}, as "
                f"multiple_of requires. Pad it to {size - size % tile + tile} before the call, or "
                "use a smaller tile."
            )


def _check_widths(arrays: Iterable[Halos], sizes: Mapping[str, int]) -> None:
    for factor, before, after, _ in (halo for halos in arrays for halo in halos):
        if (width := max(before, after)) > _WIDEST_HALO and width > sizes[factor]:
            raise MisfitError(
                f"a halo of {short_repr(factor)} has the width {short_repr(width)}, but the limit "
                f"is the factor's size, {sizes[factor]}, or {_WIDEST_HALO} if that is more. Narrow "
                "the halo, or pad the array before the call."
            )


def _interiors(
    rule: Rule, operand_shapes: Shapes, patterns: Sequence[Pattern], shapes: Shapes
) -> Shapes:
    """The results' shapes without their margins."""
    if not any(rule._operand_halos + rule._result_halos):
        return shapes
    sizes = operand_sizes(rule, operand_shapes)
    interiors = {}
    for (name, shape), pattern, halos in zip(
        shapes.items(), patterns, rule._result_halos, strict=True
    ):
        interiors[name] = interior = padded(shape, pattern, halos, sign=-1)
        for dim, (factor, *others) in enumerate(pattern):
            is_settled = factor in sizes and factor not in rule.permutation_factors
            size = sizes[factor] if is_settled else max(interior[dim], 0)
            why = _why_that_size(factor, size, halos, rule._operand_halos)
            if interior[dim] != size and why and not others:
                expected = f"{'' if is_settled else 'at least '}{size + shape[dim] - interior[dim]}"
                raise MisfitError(
                    f"dimension {dim} of {shorten(name)} has size {shape[dim]}, but on one device "
                    f"it must have {expected}. {why}"
                )
    return interiors


def _expand(
    rule: Rule,
    role: str,
    patterns: Sequence[Pattern],
    shapes: Shapes,
    ellipsis_ranks: dict[str, int],
) -> list[Pattern]:
    """The patterns, with a factor for each dimension of an ellipsis."""
    if len(patterns) != len(shapes):
        raise MisfitError(
            f"the rule has {len(patterns)} {role}(s), but there are {len(shapes)}. Give the rule "
            f"one pattern for each, with commas between{_CURES_FOR_A_COUNT.get(role, '')}."
        )
    expanded = []
    for pattern, (name, shape) in zip(patterns, shapes.items(), strict=True):
        dims = list(pattern)
        for position, (factor, *_) in enumerate(pattern):
            if is_ellipsis(factor):
                rank = ellipsis_ranks.setdefault(factor, max(0, len(shape) - len(pattern) + 1))
                dims[position : position + 1] = [(f"{factor}#{i}",) for i in range(rank)]
        if len(dims) != len(shape):
            raise MisfitError(
                f"{shorten(name)} has rank {len(shape)}, but its pattern "
                f"{short_repr(unparse(pattern))} stands for rank {len(dims)}. Name one factor for "
                "each dimension; '...' is the same dimensions wherever it stands."
                f"{rule._spacing_hint()}"
            )
        expanded.append(tuple(dims))
    return expanded


class _Dim(NamedTuple):
    place: str
    factors: tuple[str, ...]
    size: int
    is_of_result: bool = False


class _Known(NamedTuple):
    size: int
    place: str


def _dims(patterns: Sequence[Pattern], shapes: Shapes) -> Iterator[_Dim]:
    for pattern, (name, shape) in zip(patterns, shapes.items(), strict=True):
        for position, (factors, size) in enumerate(zip(pattern, shape, strict=True)):
            yield _Dim(f"dimension {position} of {name}", factors, size)


def _given_sizes(rule: Rule) -> dict[str, _Known]:
    return {factor: _Known(size, "`sizes`") for factor, size in rule._sizes}


def _solve_sizes(
    rule: Rule, operand_dims: Iterable[_Dim], result_dims: Iterable[_Dim]
) -> tuple[dict[str, int], dict[str, int]]:
    """Each factor's size in the operands and in the results, where a permuted one may differ."""
    operands, results = list(operand_dims), list(result_dims)
    plain = {dim.factors[0] for dim in results if len(dim.factors) == 1}
    resized = {f: f"{f}#result" for f in plain if declared_name(f) in rule.permutation_factors}
    renamed = [
        d._replace(factors=tuple(resized.get(f, f) for f in d.factors), is_of_result=True)
        for d in results
    ]
    known = _given_sizes(rule)
    _learn_all_sizes(known, operands + renamed)
    return (
        {f: known[f].size for dim in operands for f in dim.factors},
        {f: known[resized.get(f, f)].size for dim in results for f in dim.factors},
    )


def _learn_all_sizes(known: dict[str, _Known], dims: list[_Dim]) -> None:
    if unsolved := _learn_sizes(known, dims):
        missing = [factor for factor in unsolved[0].factors if factor not in known]
        raise MisfitError(
            f"the shapes do not settle the sizes of {shorten(missing)} in "
            f"{shorten(unsolved[0].place)}. Give one, as in sizes={{{short_repr(missing[-1])}: 2}}."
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
            taken = {*known, *(factor for other in dims for factor in other.factors)}
            raise MisfitError(
                f"{shorten(dim.place)}, {short_repr(pattern)}, has size {dim.size}, but "
                f"{shorten(sizes)}. {_cure_for_size(dim, product, taken)}"
            )
    return _learn_sizes(known, unsolved) if 0 < len(unsolved) < len(dims) else unsolved


def _cure_for_size(dim: _Dim, expected: int, taken: set[str]) -> str:
    cure = "Make the sizes agree, or give dimensions that differ their own factors."
    factor = declared_name(dim.factors[0])
    if len(dim.factors) > 1 or is_ellipsis(factor):
        return cure
    small, large = sorted([dim.size, expected])
    if small > 1 and large % small == 0:
        minor = next(name for name in chain("ijl", map("i{}".format, count())) if name not in taken)
        cure = (
            f"If each of the {small} goes with a run of {large // small}, as with block scales or "
            f"grouped heads, write {short_repr(f'({factor} {minor})')} for every dimension of size "
            f"{large} that is now {short_repr(factor)}. Otherwise m{cure[1:]}"
        )
    if dim.is_of_result and dim.size < expected:
        cure += f" If the kernel is a stencil along it, give {short_repr(factor)} a halo."
    return cure
