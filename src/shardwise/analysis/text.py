"""Helpers for showing a user's names in reports and drawings."""

import inspect
import re
from collections.abc import Callable, Mapping

import jax

# Control characters, line separators, and the code points that UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Writes the characters that would break a table or an SVG file as Python escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def positional_names(fn: Callable[..., object]) -> list[str]:
    """The names of the positional parameters. A built-in may have none."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def leaf_names(trees: Mapping[str, object]) -> list[str]:
    """A name for each leaf of the named pytrees, as one would index it."""
    paths = ((name, path) for name in trees for path, _ in jax.tree.leaves_with_path(trees[name]))
    return [name + jax.tree_util.keystr(path) for name, path in paths]
