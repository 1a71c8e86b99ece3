"""Parses the text of a rule, such as `"... m k, k n -> ... m n"`."""

import re
import string

from shardwise._messages import caret_error, check_length, short_repr

Dimension = tuple[str, ...]  # its factors, major first
Pattern = tuple[Dimension, ...]  # one array

ELLIPSIS = "..."
_TOKEN = re.compile(r"(?P<factor>[^\W\d_]\w*)|(?P<ellipsis>\.\.\.[0-9]*)|->|\S")


def is_ellipsis(factor: str) -> bool:
    return factor.startswith(ELLIPSIS)


def factors_of(*patterns: Pattern) -> list[str]:
    """In the order of their first appearance."""
    return list(dict.fromkeys(f for pattern in patterns for dim in pattern for f in dim))


def parse(text: str) -> tuple[tuple[Pattern, ...], tuple[Pattern, ...]]:
    """The patterns of the operands and of the results. An empty pattern is a scalar."""
    check_length(text, "rule", "Use shorter names, or '...' for dimensions that go together.")
    sides: list[list[list[Dimension]]] = [[[]]]
    compound: list[str] | None = None
    opened_at = 0
    seen: set[str] = set()  # the current array's factors, with ELLIPSIS for any ellipsis

    for match in _TOKEN.finditer(text):
        token, position, array = match.group(), match.start(), sides[-1][-1]
        if match["factor"]:
            if _is_run_on(token) and _touches_ellipsis(match):
                raise _error(text, position, _einsum_spelling(text, token))
            if token in seen:
                problem = f"the factor {short_repr(token)} stands twice in one array"
                raise _error(text, position, f"{problem}. Give each dimension its own name")
            seen.add(token)
            if compound is None:
                array.append((token,))
            else:
                compound.append(token)
        elif token == ")" and compound is not None:
            if not compound:
                raise _error(text, position, "these brackets are empty. Name the factors in them")
            array.append(tuple(compound))
            compound = None
        elif compound is not None and (match["ellipsis"] or token in ("(", ",", "->")):
            problem = f"{short_repr(token)} cannot stand inside brackets. Close them first"
            raise _error(text, position, problem)
        elif match["ellipsis"]:
            if ELLIPSIS in seen:
                raise _error(text, position, "an array has two ellipses. Keep one")
            seen.add(ELLIPSIS)
            array.append((ELLIPSIS + token.removeprefix(ELLIPSIS).lstrip("0"),))
        elif token == "(":
            compound, opened_at = [], position
        elif token == ",":
            sides[-1].append([])
            seen.clear()
        elif token == "->" and len(sides) == 1:
            sides.append([[]])
            seen.clear()
        else:
            raise _error(text, position, _unexpected(token))

    if compound is not None:
        raise _error(text, opened_at, "this bracket is never closed. Add ')'")
    if len(sides) == 1:
        raise _error(text, len(text), "there is no '->'. Write 'operands -> results'")
    operands, results = (tuple(tuple(array) for array in side) for side in sides)
    return operands, results


def unparse(pattern: Pattern) -> str:
    return " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in pattern)


def _is_run_on(name: str) -> bool:
    return len(name) > 1 and name.isalpha()


def _touches_ellipsis(name: re.Match[str]) -> bool:
    before, after = name.string[: name.start()], name.string[name.end() :]
    return before.rstrip(string.digits).endswith(ELLIPSIS) or after.startswith(ELLIPSIS)


def _einsum_spelling(text: str, name: str) -> str:
    """Read as one factor, the name would leave its other dimensions to the ellipsis, unnoticed."""
    tokens = (match.group() for match in _TOKEN.finditer(text))
    spaced = " ".join(" ".join(token) if _is_run_on(token) else token for token in tokens)
    spaced = spaced.replace(" ,", ",").replace("( ", "(").replace(" )", ")")
    return (
        f"{short_repr(name)} touches an ellipsis, as in einsum, but here it would be one factor. "
        f"Separate factors with spaces: {short_repr(spaced)}. If it is one name, put a space "
        "between it and the ellipsis"
    )


def _unexpected(token: str) -> str:
    if token == "->":
        return "there is a second '->'. Keep one, between the operands and the results"
    if token == ")":
        return "this bracket was never opened. Remove it, or add '('"
    return f"{token!r} is not part of the notation. " + (
        "Start each name with a letter. A dimension of size 1 needs a name too, as in 'm one'"
        if token.isdigit()
        else "Use names that start with a letter, '...', brackets, commas and '->'"
    )


def _error(text: str, position: int, problem: str) -> ValueError:
    return caret_error("Malformed rule", problem, text, position, indent=2)
