"""`Rule`: which dimensions of an op's arrays go together, and which may be split."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardwise.partitioning.notation import ELLIPSIS, Pattern, is_ellipsis, parse, unparse

_KINDS = ("reduction_factors", "need_replication_factors", "permutation_factors")


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """A parsed, validated and hashable sharding rule.

    The notation is that of `custom_partitioning`'s `sharding_rule`: one name, called a factor, for
    each dimension, with commas between arrays and `->` before the results. `...` stands for any
    number of dimensions, `(h g)` for one dimension that is the product of two factors, and an
    empty pattern for a scalar. Unlike JAX, Shardwise enforces the kind of each factor.

    An undeclared factor may be split if it stands in an operand and in every result. Any other
    undeclared factor reaches the kernel whole.

    Args:
        spec: The rule, such as `"... m k, k n -> ... m n"`. Spaces and line breaks do not matter.
        reduction_factors: May be split. Each result that lacks the factor is summed across the
            devices for you.
        need_replication_factors: Always reach the kernel whole.
        permutation_factors: May be split, and the kernel does the communicating, over the axes in
            `mesh_axes`. It returns a result that lacks the factor replicated. Such a factor may
            change size from operand to result, and may share mesh axes with a factor that it
            never meets in one array, as the keys and queries of ring attention do. It does not
            where a sum, the op's or the kernel's own `psum`, would then mix unrelated blocks.
        sizes: The sizes of factors in brackets, where the shapes do not settle them.

    Raises:
        ValueError: If the rule is malformed, or an option names a factor that it lacks.

    Example:
        >>> sw.Rule("m k,k n->m n", reduction_factors=("k",))
        Rule('m k, k n -> m n', reduction_factors=('k',))
    """

    _operands: tuple[Pattern, ...]
    _results: tuple[Pattern, ...]
    reduction_factors: tuple[str, ...]
    need_replication_factors: tuple[str, ...]
    permutation_factors: tuple[str, ...]
    _sizes: tuple[tuple[str, int], ...]

    def __init__(
        self,
        spec: str,
        *,
        reduction_factors: Iterable[str] = (),
        need_replication_factors: Iterable[str] = (),
        permutation_factors: Iterable[str] = (),
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(spec, str):
            raise TypeError(f"A rule is a string such as 'm k, k n -> m n', but got {spec!r}.")
        operands, results = parse(spec)
        vars(self).update(_operands=operands, _results=results)  # past the frozen __setattr__
        declared = (reduction_factors, need_replication_factors, permutation_factors)
        for kind, factors in zip(_KINDS, declared, strict=True):
            vars(self)[kind] = self._checked_factors(kind, factors)
        vars(self)["_sizes"] = self._checked_sizes({} if sizes is None else sizes)
        self._check_one_kind_each()
        self._check_ellipses()

    @property
    def spec(self) -> str:
        """The rule's text, with its spacing made regular."""
        operands, results = (", ".join(map(unparse, s)) for s in (self._operands, self._results))
        return f"{operands} -> {results}".strip()

    def __repr__(self) -> str:
        options = {kind: getattr(self, kind) for kind in _KINDS} | {"sizes": dict(self._sizes)}
        given = "".join(f", {name}={value}" for name, value in options.items() if value)
        return f"Rule({self.spec!r}{given})"

    def _factors(self) -> list[str]:
        patterns = self._operands + self._results
        return list(dict.fromkeys(f for pattern in patterns for dim in pattern for f in dim))

    def _spacing_hint(self) -> str:
        """Advice for a rule that seems to be written for `einsum`, with one letter a factor."""
        patterns = self._operands + self._results
        named = [[f for dim in p for f in dim if not is_ellipsis(f)] for p in patterns]
        run_on = [f for factors in named for f in factors if len(f) > 1 and f.isalpha()]
        if not run_on or any(len(factors) > 1 for factors in named):
            return ""
        return (
            f" {run_on[0]!r} is read as one factor: if it is several, separate the factors with "
            f"spaces, as in {' '.join(run_on[0])!r}."
        )

    def _checked_factors(self, option: str, factors: Iterable[str]) -> tuple[str, ...]:
        if isinstance(factors, str):
            factors = (factors,)
        if not isinstance(factors, Iterable):
            raise TypeError(f"{option} must name factors, as in ('k',), but got {factors!r}.")
        factors, known = list(factors), self._factors()
        for factor in factors:
            if factor not in known:
                raise ValueError(
                    f"{option} names {factor!r}, which is not in the rule {self.spec!r}. "
                    f"Choose from {known}.{self._spacing_hint()}"
                )
        return tuple(factor for factor in known if factor in factors)

    def _checked_sizes(self, sizes: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
        if not isinstance(sizes, Mapping):
            raise TypeError(
                f"sizes must map factors to sizes, as in {{'g': 4}}, but got {sizes!r}."
            )
        for factor, size in sizes.items():
            if not hasattr(size, "__index__") or size < 0 or factor == ELLIPSIS:
                raise ValueError(
                    f"sizes gives {factor!r} the size {size!r} in the rule {self.spec!r}. "
                    "Give each named factor a whole number that is not negative."
                )
        return tuple((f, operator.index(sizes[f])) for f in self._checked_factors("sizes", sizes))

    def _check_one_kind_each(self) -> None:
        for factor in self._factors():
            kinds = [kind for kind in _KINDS if factor in getattr(self, kind)]
            if len(kinds) > 1:
                raise ValueError(
                    f"The factor {factor!r} of the rule {self.spec!r} is in both {kinds[0]} and "
                    f"{kinds[1]}. A factor has one kind: keep it in one of them."
                )

    def _check_ellipses(self) -> None:
        in_operands = {dim for pattern in self._operands for dim in pattern}
        for factor in filter(is_ellipsis, self._factors()):
            if (factor,) not in in_operands:
                raise ValueError(
                    f"The rule {self.spec!r} has {factor!r} in a result but in no operand. "
                    "Add it to an operand, or name the result's dimensions."
                )
