"""Keeps error messages short, however long the input that they quote."""

import re
from collections.abc import Callable

MAX_TEXT_LENGTH = 50_000  # of a rule or an einshard expression
_EXCERPT_WIDTH = 120


def shorten(value: object, width: int = 200) -> str:
    """`str(value)`, with the middle replaced by " ... " if it is longer than `width`."""
    text = _printed(str, value)
    if len(text) <= width:
        return text
    kept = max(width - len(" ... "), 0)
    return f"{text[: kept - kept // 2]} ... {text[len(text) - kept // 2 :]}"


def short_repr(value: object) -> str:
    return shorten(_printed(repr, value))


def _printed(show: Callable[[object], str], value: object) -> str:
    try:
        return show(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"<{type(value).__name__} too long to print>"


def check_length(text: str, what: str, cure: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(
            f"The {what} has {len(text):,} characters, but the limit is {MAX_TEXT_LENGTH:,}. {cure}"
        )


def caret_error(title: str, cause: str, text: str, position: int, indent: int) -> ValueError:
    """An error that shows the part of `text` around `position`, with a caret under it."""
    start = max(0, min(position - _EXCERPT_WIDTH // 2, len(text) - _EXCERPT_WIDTH))
    end = start + _EXCERPT_WIDTH
    margin = " " * indent + "[...] " * (start > 0)
    excerpt = re.sub(r"\s", " ", text[start:end]) + " [...]" * (end < len(text))
    caret = " " * (len(margin) + position - start) + "^"
    return ValueError(f"{title} at position {position}: {cause}.\n{margin}{excerpt}\n{caret}")
