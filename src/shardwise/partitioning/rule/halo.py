"""`Halo`, and the checking of a rule's `halo`, `result_halo` and `boundary`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.notation import Pattern, factors_of, is_ellipsis, unparse

Widths = Mapping[str, int | Sequence[int]]
HaloOption = Widths | Sequence[Widths | None] | None

_BOUNDARIES = ("periodic", "zero", "edge")


class Halo(NamedTuple):
    """The extra cells at the two ends of a block, along one factor."""

    factor: str
    before: int
    after: int
    boundary: str

    def __str__(self) -> str:
        width = self.before if self.before == self.after else (self.before, self.after)
        return f"{width} along {self.factor}"


Halos = tuple[Halo, ...]  # those of one array


def padded(
    shape: Sequence[int], pattern: Iterable[Sequence[str]], halos: Halos, sign: int = 1
) -> tuple[int, ...]:
    """`shape` with the halos added, or with a `sign` of -1, taken away."""
    extra = {halo.factor: sign * (halo.before + halo.after) for halo in halos}
    by_dim = {dim: extra.get(factors[0], 0) for dim, factors in enumerate(pattern)}
    return tuple(size + by_dim.get(dim, 0) for dim, size in enumerate(shape))


def _check_boundary(boundary: object) -> None:
    for name in boundary.values() if isinstance(boundary, Mapping) else [boundary]:
        if not isinstance(name, str) or name not in _BOUNDARIES:
            raise ValueError(
                f"boundary has {short_repr(name)}, which is unknown. Choose from "
                f"{list(_BOUNDARIES)}, which are jnp.pad's 'wrap', 'constant' and 'edge', or map "
                "factors to those, as in {'i': 'zero'}. For any other, correct the outer cells in "
                "the kernel, which finds its place with mesh_axes.offset(factor)."
            )


def parse_halos(
    option: str, given: object, patterns: Sequence[Pattern], boundary: str | Mapping[str, str]
) -> tuple[Halos, ...]:
    """The halos of each array, in the order of its dimensions. A width of 0 is no halo."""
    _check_boundary(boundary)
    role = "operand" if option == "halo" else "result"
    if given is None or isinstance(given, Mapping):
        _check_factors(option, given or {}, patterns, f"any {role}")
        given = [given] * len(patterns)
    elif isinstance(given, tuple | list) and all(isinstance(x, Mapping | None) for x in given):
        if len(given) != len(patterns):
            raise ValueError(
                f"{option} has {len(given)} entries, but the rule has {len(patterns)} {role}(s). "
                f"Give one mapping or None for each {role}, or a single mapping for all."
            )
        for index, (widths, pattern) in enumerate(zip(given, patterns, strict=True)):
            _check_factors(option, widths or {}, [pattern], f"{role} {index}")
    else:
        raise TypeError(
            f"{option} must map factors to widths, as in {{'i': 1, 'j': (2, 0)}}, or be a list "
            f"with such a mapping or None for each {role}, but got {short_repr(given)}."
        )

    def of_array(widths: Mapping[str, Any], pattern: Pattern) -> Iterable[Halo]:
        for dim in pattern:
            for factor in dim:
                before, after = _both_widths(option, factor, widths.get(factor, 0))
                if (before or after) and len(dim) > 1:
                    raise ValueError(
                        f"{option} names {short_repr(factor)}, which stands in brackets in "
                        f"{short_repr(unparse(pattern))}. Reshape that {role} so that the factor "
                        f"is a dimension of its own, or give {option} a list with None for it."
                    )
                if before or after:
                    kind = boundary if isinstance(boundary, str) else boundary.get(factor)
                    yield Halo(factor, before, after, kind or "periodic")

    return tuple(tuple(of_array(w or {}, p)) for w, p in zip(given, patterns, strict=True))


def as_options(operand_halos: Sequence[Halos], result_halos: Sequence[Halos]) -> dict[str, object]:
    """The keywords of `Rule` that give these halos. An empty one can be left out."""

    def widths(arrays: Sequence[Halos]) -> object:
        each = [{f: a if a == b else (a, b) for f, a, b, _ in halos} or None for halos in arrays]
        return each[0] if each == each[:1] * len(each) else each

    every = [halo for halos in (*operand_halos, *result_halos) for halo in halos]
    return {
        "halo": widths(operand_halos),
        "result_halo": widths(result_halos),
        "boundary": {halo.factor: halo.boundary for halo in every if halo.boundary != "periodic"},
    }


def _check_factors(
    option: str, named: Iterable[object], patterns: Sequence[Pattern], arrays: str
) -> None:
    factors = dict.fromkeys(f for f in factors_of(*patterns) if not is_ellipsis(f))
    for factor in named:
        if factor not in factors:
            raise ValueError(
                f"{option} names {short_repr(factor)}, which is not a named factor of {arrays}. "
                f"Choose from {shorten(list(factors))}."
            )


def _both_widths(option: str, factor: str, given: Any) -> tuple[int, int]:
    try:
        before, after = map(operator.index, given if np.ndim(given) else (given, given))
    except (TypeError, ValueError):
        before = after = -1
    if min(before, after) < 0:
        raise ValueError(
            f"{option} gives {short_repr(factor)} the width {short_repr(given)}. Give a whole "
            "number of cells that is not negative, or two of them as (before, after)."
        )
    return before, after
