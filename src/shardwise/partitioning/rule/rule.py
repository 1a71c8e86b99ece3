"""`Rule`: which dimensions of an op's arrays go together, and which may be split."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardwise._messages import short_repr, shorten
from shardwise.partitioning.rule.halo import HaloOption, Halos, as_options, parse_halos
from shardwise.partitioning.rule.notation import Pattern, factors_of, is_ellipsis, parse, unparse

_KINDS = ("reduction_factors", "need_replication_factors", "permutation_factors")
_REDUCTIONS = ("sum", "max", "min", "logsumexp")


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """A parsed, validated and hashable sharding rule.

    The notation is that of `custom_partitioning`'s `sharding_rule`: one name, called a factor, for
    each dimension, with commas between arrays and `->` before the results. `...` stands for any
    number of dimensions, `(h r)` for one dimension that is the product of two factors, and an
    empty pattern for a scalar. Unlike JAX, Shardwise enforces the kind of each factor.

    An undeclared factor may be split if it stands in an operand and in every result. Any other
    undeclared factor reaches the kernel whole.

    Args:
        spec: The rule, such as `"... m k, k n -> ... m n"`. Unlike in `einsum`, a name may have
            several letters, so names need spaces between them, and `"...mk"` is refused. It may
            have up to 50,000 characters.
        reduction_factors: May be split. Each result that lacks the factor is summed across the
            devices for you. A mapping names another way to combine the blocks' results: `"sum"`,
            `"max"`, `"min"` or `"logsumexp"`, as in `{"v": "max"}`. A tuple there gives one for
            each result. All the reduction factors that one result lacks must combine alike.
        need_replication_factors: Always reach the kernel whole.
        permutation_factors: May be split, and the kernel does the communicating, over the axes in
            `mesh_axes`. It returns a result that lacks the factor replicated. Such a factor may
            change size from operand to result. The same mesh axis may also split a factor that
            shares no array with this one, if the kernel only passes this factor's operands round
            with `ppermute`, as ring attention does, or sends the other's out and back with
            `all_to_all`, as an expert layer does.
        share_axes: Pairs of factors that one mesh axis may split together, whatever collectives
            the kernel uses, as in `[("t", "e")]`. One of each pair is a permutation factor. You
            promise that the kernel is right when the devices along that axis hold different
            blocks of both. `check` tries that.
        sizes: The sizes of factors in brackets, where the shapes do not settle them.
        multiple_of: Each factor's tile size, as in `{"m": 8}`. A block holds a whole number of
            tiles, so the factor is split fewer ways if the mesh does not allow that. The global
            size must be a multiple too.
        halo: The kernel gets each block with this many of its neighbours' cells around it, corners
            included. Map each factor to a width or to `(before, after)`, as in
            `{"i": (2, 1), "j": 1}`. That applies to every operand that has the factor. A list gives
            one mapping or `None` for each operand. A width may exceed a block, and be as large as
            the factor's global size, or 256 if that is more.
        result_halo: The reverse, for the results: the kernel returns each block with a margin, and
            the op adds the margin to the neighbours' cells.
        boundary: What lies beyond the array's ends: `"periodic"`, `"zero"`, or `"edge"` for copies
            of the last cell. A result's margin there is wrapped around, dropped, or added to the
            last cell. A mapping gives one for each factor, and one that it omits is periodic.

    Raises:
        ValueError: If the rule is malformed, or an option names a factor that it lacks or an
            unknown reduction or boundary.

    Example:
        >>> sw.Rule("m k,k n->m n", reduction_factors=("k",))
        Rule('m k, k n -> m n', reduction_factors=('k',))
    """

    _operands: tuple[Pattern, ...]
    _results: tuple[Pattern, ...]
    reduction_factors: tuple[str, ...]
    need_replication_factors: tuple[str, ...]
    permutation_factors: tuple[str, ...]
    _share_axes: tuple[tuple[str, ...], ...]
    _sizes: tuple[tuple[str, int], ...]
    _multiple_of: tuple[tuple[str, int], ...]
    _reductions: tuple[str, ...]  # one for each result
    _operand_halos: tuple[Halos, ...]
    _result_halos: tuple[Halos, ...]

    def __init__(
        self,
        spec: str,
        *,
        reduction_factors: Iterable[str] | Mapping[str, str | Sequence[str]] = (),
        need_replication_factors: Iterable[str] = (),
        permutation_factors: Iterable[str] = (),
        share_axes: Iterable[Iterable[str]] = (),
        sizes: Mapping[str, int] | None = None,
        multiple_of: Mapping[str, int] | None = None,
        halo: HaloOption = None,
        result_halo: HaloOption = None,
        boundary: str | Mapping[str, str] = "periodic",
    ) -> None:
        if not isinstance(spec, str):
            raise _wrong_type("A rule is a string such as 'm k, k n -> m n'", spec)
        operands, results = parse(spec)
        vars(self).update(_operands=operands, _results=results)  # past the frozen __setattr__
        declared = (reduction_factors, need_replication_factors, permutation_factors)
        for kind, factors in zip(_KINDS, declared, strict=True):
            vars(self)[kind] = self._checked_factors(kind, factors)
        vars(self).update(
            _share_axes=self._checked_pairs(share_axes),
            _sizes=self._checked_sizes("sizes", sizes, least=0),
            _multiple_of=self._checked_sizes("multiple_of", multiple_of, least=1),
            _reductions=self._checked_reductions(reduction_factors),
        )
        if isinstance(boundary, Mapping):
            self._checked_factors("boundary", boundary)
        vars(self).update(
            _operand_halos=parse_halos("halo", halo, operands, boundary),
            _result_halos=parse_halos("result_halo", result_halo, results, boundary),
        )
        self._check_one_kind_each()
        self._check_ellipses()
        self._check_margins_are_summed()

    @property
    def spec(self) -> str:
        """The rule's text, with its spacing made regular."""
        operands, results = (", ".join(map(unparse, s)) for s in (self._operands, self._results))
        return f"{operands.rstrip()} -> {results}".strip()

    def __repr__(self) -> str:
        options = {kind: getattr(self, kind) for kind in _KINDS}
        options |= {"share_axes": list(self._share_axes)}
        options |= {"sizes": dict(self._sizes), "multiple_of": dict(self._multiple_of)}
        options |= as_options(self._operand_halos, self._result_halos)
        if (names := set(self._reductions)) != {"sum"}:
            reductions = self._reductions if len(names) > 1 else self._reductions[0]
            options["reduction_factors"] = dict.fromkeys(self.reduction_factors, reductions)
        given = "".join(f", {name}={value}" for name, value in options.items() if value)
        return f"Rule({self.spec!r}{given})"

    def _factors(self) -> list[str]:
        return factors_of(*self._operands, *self._results)

    def _spacing_hint(self) -> str:
        """Advice for a rule that seems to be written for `einsum`, with one letter a factor."""
        patterns = self._operands + self._results
        named = [[f for f in factors_of(p) if not is_ellipsis(f)] for p in patterns]
        run_on = [f for factors in named for f in factors if len(f) > 1 and f.isalpha()]
        if not run_on or any(len(factors) > 1 for factors in named):
            return ""
        return (
            f" {short_repr(run_on[0])} is read as one factor: if it is several, separate the "
            f"factors with spaces, as in {short_repr(' '.join(run_on[0]))}."
        )

    def _checked_factors(self, option: str, factors: Iterable[str]) -> tuple[str, ...]:
        if isinstance(factors, str):
            factors = (factors,)
        if not isinstance(factors, Iterable):
            raise _wrong_type(f"{option} must name factors, as in ('k',)", factors)
        factors, in_rule = list(factors), dict.fromkeys(self._factors())
        for factor in factors:
            if not isinstance(factor, str) or factor not in in_rule:
                raise ValueError(
                    f"{option} names {short_repr(factor)}, which is not in the rule "
                    f"{short_repr(self.spec)}. Choose from {shorten(list(in_rule))}."
                    f"{self._spacing_hint()}"
                )
        named = set(factors)
        return tuple(factor for factor in in_rule if factor in named)

    def _obstacle_to_sharing(self, *pair: str) -> str | None:
        """Why one mesh axis can never split both factors."""
        factors, reduced = set(pair), set(self.reduction_factors)
        if factors.isdisjoint(self.permutation_factors):
            return "neither is in permutation_factors, so no device would see the others' blocks"
        if not factors.isdisjoint(self.need_replication_factors):
            return "one of them is in need_replication_factors"
        if any(factors <= set(factors_of(p)) for p in self._operands + self._results):
            return "one array has both"
        if factors & reduced and (factors - reduced) & set(factors_of(*self._results)):
            return "a result would be split over an axis that it is reduced over"
        return None

    def _checked_pairs(self, given: object) -> tuple[tuple[str, ...], ...]:
        entries = list(given) if isinstance(given, Iterable) else [given]
        is_one_pair = entries and all(isinstance(entry, str) for entry in entries)
        pairs = set()
        for entry in [given] if is_one_pair else entries:
            if len(pair := self._checked_factors("share_axes", entry)) != 2:  # type: ignore[arg-type]
                raise ValueError(
                    f"share_axes takes pairs of two different factors, as in [('t', 'e')], but "
                    f"it has {short_repr(entry)}."
                )
            if obstacle := self._obstacle_to_sharing(*pair):
                raise ValueError(
                    f"The factors {shorten(pair)} of the rule {short_repr(self.spec)} cannot share "
                    f"a mesh axis, since {obstacle}. Change that, or take them out of share_axes."
                )
            pairs.add(pair)
        return tuple(sorted(pairs))

    def _checked_sizes(
        self, option: str, sizes: Mapping[str, int] | None, least: int
    ) -> tuple[tuple[str, int], ...]:
        if sizes is None:
            return ()
        if not isinstance(sizes, Mapping):
            raise _wrong_type(f"{option} must map factors to sizes, as in {{'r': 4}}", sizes)
        for factor, size in sizes.items():
            if not hasattr(size, "__index__") or size < least or is_ellipsis(str(factor)):
                raise ValueError(
                    f"{option} gives {short_repr(factor)} the size {short_repr(size)} in the rule "
                    f"{short_repr(self.spec)}. Give each named factor a whole number that is "
                    f"{'positive' if least else 'not negative'}."
                )
        return tuple((f, operator.index(sizes[f])) for f in self._checked_factors(option, sizes))

    def _checked_reductions(self, declared: object) -> tuple[str, ...]:
        """How each result combines over the reduction factors that it lacks."""
        count = len(self._results)
        if not isinstance(declared, Mapping):
            return ("sum",) * count
        names_of = {}
        for factor, given in declared.items():
            names = tuple(given) if isinstance(given, tuple | list) else (given,)
            if unknown := [n for n in names if not isinstance(n, str) or n not in _REDUCTIONS]:
                raise ValueError(
                    f"reduction_factors gives {short_repr(factor)} the reduction "
                    f"{short_repr(unknown[0])}, which is unknown. Choose from {list(_REDUCTIONS)}. "
                    "For a mean, divide a sum by mesh_axes.size(factor)."
                )
            if isinstance(given, tuple | list) and len(names) != count:
                raise ValueError(
                    f"reduction_factors gives {short_repr(factor)} {len(names)} reduction(s), but "
                    f"the rule {short_repr(self.spec)} has {count} result(s). Give one for each "
                    "result, or one name for all."
                )
            names_of[factor] = names * (count // len(names))

        def of_result(index: int) -> str:
            own = set(factors_of(self._results[index]))
            lacked = {f: names[index] for f, names in names_of.items() if f not in own}
            if len(set(lacked.values())) > 1:
                raise ValueError(
                    f"Result {index} of the rule {short_repr(self.spec)} would be reduced by "
                    f"{shorten(lacked)}. Different reductions do not commute, so keep one, and put "
                    "the other factors in need_replication_factors."
                )
            return next(iter(lacked.values()), "sum")

        return tuple(map(of_result, range(count)))

    def _check_one_kind_each(self) -> None:
        declared = {kind: set(getattr(self, kind)) for kind in _KINDS}
        for factor in self._factors():
            kinds = [kind for kind in _KINDS if factor in declared[kind]]
            if len(kinds) > 1:
                raise ValueError(
                    f"The factor {short_repr(factor)} of the rule {short_repr(self.spec)} is in "
                    f"both {kinds[0]} and {kinds[1]}. A factor has one kind: keep it in one of "
                    "them."
                )

    def _check_ellipses(self) -> None:
        in_operands = {dim for pattern in self._operands for dim in pattern}
        for factor in filter(is_ellipsis, self._factors()):
            if (factor,) not in in_operands:
                raise ValueError(
                    f"The rule {short_repr(self.spec)} has {short_repr(factor)} in a result but "
                    "in no operand. Add it to an operand, or name the result's dimensions."
                )

    def _check_margins_are_summed(self) -> None:
        for index, reduction in enumerate(self._reductions):
            if self._result_halos[index] and reduction != "sum":
                raise ValueError(
                    f"Result {index} of the rule {short_repr(self.spec)} has a result_halo, whose "
                    f"margins are added, and is reduced by {reduction!r}. The two do not commute, "
                    "so put the factors that the result lacks in need_replication_factors."
                )


class RuleOfPartialSums(Rule):
    """For attention, whose sequences are permutation factors and reduction factors at once.

    The kernel finishes a sum over the axes that split its result too, and the op over the others.
    """

    def _check_one_kind_each(self) -> None:
        pass


def _wrong_type(expected: str, value: object) -> TypeError:
    return TypeError(f"{expected}, but got {short_repr(value)}.")
