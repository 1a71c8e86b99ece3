"""Parses an einshard expression, such as `"a b -> 2 a b*"`, and works out its device grid."""

import itertools
import re
from typing import NamedTuple

from shardwise._messages import caret_error, check_length, short_repr, shorten

ELLIPSIS = "..."
_MAX_DIGITS = 100  # of a count; `int` is slow on thousands, and then refuses them

_WORD = re.compile(r"->|(?:(?!->)\S)+")
_PARTS = re.compile(r"(?P<name>\.\.\.|[^\W\d]*)(?P<count>[0-9]*)(?P<star>\*?)")


class Element(NamedTuple):
    """One word of an expression. On the right it is an axis of the device grid."""

    name: str  # empty for a bare count or star, which replicates
    ways: int  # the count, or 1 if there is none
    star: bool
    position: int


class Expression(NamedTuple):
    text: str
    left: tuple[Element, ...]
    right: tuple[Element, ...]

    def dimensions(self, n_dims: int | None) -> list[str]:
        """The name of each dimension of the array."""
        names = [element.name for element in self.left]
        named = len(names) - (ELLIPSIS in names)
        if n_dims is not None and (n_dims < named or n_dims > named == len(names)):
            where = self.left[min(n_dims, named - 1)].position if named else 0
            cause = f"the left names {_pluralize(named, 'dimension')}, but the array has "
            raise error(self.text, cause + shorten(n_dims), where)
        if ELLIPSIS not in names:
            return names
        index = names.index(ELLIPSIS)
        if n_dims is None and index < named:
            cause = "pass n_dims, since the names after an ellipsis count from the end"
            raise error(self.text, cause, self.left[index].position)
        return names[:index] + [ELLIPSIS] * ((n_dims or named) - named) + names[index + 1 :]

    def grid(self, device_count: int) -> list[int]:
        """The number of devices along each element of the right."""
        fixed = 1
        for element in self.right:
            fixed *= element.ways
            if device_count % fixed:
                what = fixed if fixed == element.ways else f"the counts' product, {fixed},"
                cause = f"{what} does not divide {_pluralize(device_count, 'device')}"
                raise error(self.text, cause, element.position)
        spare = device_count // fixed
        stars = [element for element in self.right if element.star]
        if not stars and spare > 1:
            cause = f"it uses {fixed} of {device_count} devices; add a * to take up the rest"
            raise error(self.text, cause, len(self.text.rstrip()))
        multiplier = next(n for n in range(1, spare + 1) if n ** len(stars) >= spare)
        if multiplier ** len(stars) != spare:
            power = {2: "a square", 3: "a cube"}.get(len(stars), f"a whole n**{len(stars)}")
            cause = (
                f"{len(stars)} stars must share {spare} devices equally, but {spare} is not {power}"
            )
            raise error(self.text, cause, stars[0].position)
        return [element.ways * (multiplier if element.star else 1) for element in self.right]


def parse(text: str) -> Expression:
    """Refuses whatever is wrong with an expression on any array and any number of devices."""
    if not isinstance(text, str):
        raise TypeError(f"An einshard expression is a string, not a {type(text).__name__}.")
    check_length(text, "einshard expression", "Use shorter names, or '...' for whole dimensions.")
    words = list(_WORD.finditer(text))
    arrows = [word.start() for word in words if word[0] == "->"]
    if len(arrows) != 1:
        where = arrows[1] if arrows else len(text)
        raise error(text, "it needs exactly one '->', as in 'a b -> a* b'", where)
    left = [_element(text, word, on_left=True) for word in words if word.start() < arrows[0]]
    right = [_element(text, word, on_left=False) for word in words if word.start() > arrows[0]]

    sides = {"left": left, "right": right}
    for (side, elements), (other, others) in itertools.permutations(sides.items()):
        seen, other_names = set(), {element.name for element in others}
        for element in (element for element in elements if element.name):
            what = "an ellipsis" if element.name == ELLIPSIS else short_repr(element.name)
            if element.name in seen:
                raise error(text, f"{what} appears twice on the {side}", element.position)
            if element.name not in other_names:
                cause = f"{what} is on the {side} but is missing on the {other}"
                raise error(text, cause, element.position)
            seen.add(element.name)
    return Expression(text, tuple(left), tuple(right))


def _element(text: str, word: re.Match[str], on_left: bool) -> Element:
    parts = _PARTS.match(word[0])
    assert parts is not None  # every part is optional
    name, count, star = parts.groups()
    after_name, rest = word.start() + len(name), word[0][parts.end() :]
    if on_left and (count or star):
        raise error(text, "counts and stars belong on the right", after_name)
    if name == ELLIPSIS and (count or star):
        raise error(text, "an ellipsis cannot be split; name the dimension", after_name)
    if rest:
        if star and rest[0].isdigit():
            cause = "the count goes before the star, as in 'a2*'"
        else:
            cause = f"unexpected {rest[0]!r}; write a name, a count and a star, and then a space"
        raise error(text, cause, word.start() + parts.end())
    digits = count.lstrip("0")
    if count and not digits:
        raise error(text, "a count cannot be zero", after_name)
    if len(digits) > _MAX_DIGITS:
        cause = f"a count of {len(digits):,} digits is too large; it must divide the device count"
        raise error(text, cause, after_name)
    return Element(name, int(digits or 1), bool(star), word.start())


def error(text: str, cause: str, position: int) -> ValueError:
    return caret_error("Invalid einshard expression", cause, text, position, indent=4)


def _pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
