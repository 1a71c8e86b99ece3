"""Parses the text of a rule, such as `"... m k, k n -> ... m n"`."""

import re

Dimension = tuple[str, ...]  # its factors, major first
Pattern = tuple[Dimension, ...]  # one array

ELLIPSIS = "..."
_TOKEN = re.compile(r"(?P<factor>[^\W\d_]\w*)|(?P<ellipsis>\.\.\.[0-9]*)|->|\S")


def is_ellipsis(factor: str) -> bool:
    return factor.startswith(ELLIPSIS)


def parse(text: str) -> tuple[tuple[Pattern, ...], tuple[Pattern, ...]]:
    """The patterns of the operands and of the results. An empty pattern is a scalar."""
    sides: list[list[list[Dimension]]] = [[[]]]
    compound: list[str] | None = None
    opened_at = 0

    for match in _TOKEN.finditer(text):
        token, position, array = match.group(), match.start(), sides[-1][-1]
        seen = [factor for dimension in array for factor in dimension] + (compound or [])
        if match["factor"]:
            if token in seen:
                raise _error(text, position, _repeated(token))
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
            raise _error(
                text, position, f"{token!r} cannot stand inside brackets. Close them first"
            )
        elif match["ellipsis"]:
            if any(map(is_ellipsis, seen)):
                raise _error(text, position, "an array has two ellipses. Keep one")
            array.append((ELLIPSIS + token.removeprefix(ELLIPSIS).lstrip("0"),))
        elif token == "(":
            compound, opened_at = [], position
        elif token == ",":
            sides[-1].append([])
        elif token == "->" and len(sides) == 1:
            sides.append([[]])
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


def _repeated(factor: str) -> str:
    return f"the factor {factor!r} stands twice in one array. Give each dimension its own name"


def _unexpected(token: str) -> str:
    if token == "->":
        return "there is a second '->'. Keep one, between the operands and the results"
    if token == ")":
        return "this bracket was never opened. Remove it, or add '('"
    return (
        f"{token!r} is not part of the notation. Use names that start with a letter, '...', "
        "brackets, commas and '->'"
    )


def _error(text: str, position: int, problem: str) -> ValueError:
    one_line = re.sub(r"\s", " ", text)
    return ValueError(
        f"Malformed rule at position {position}: {problem}.\n  {one_line}\n  {' ' * position}^"
    )
