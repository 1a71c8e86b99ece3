"""Picks the user's line out of a Python stack."""

import linecache
import re
from collections.abc import Iterable
from pathlib import Path

import jax

_SHARDWISE = Path(__file__).parents[2]
_SKIPPED_PACKAGES = (_SHARDWISE, Path(jax.__file__).parent)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_CELL = re.compile(r"^<|ipykernel_\d+[/\\]|ipython-input-")


def users_line(stack: Iterable[tuple[str, int]]) -> str | None:
    """The innermost line outside JAX and Shardwise, and if possible outside any library."""
    frames = [
        (file, line)
        for file, line in _from_the_outermost_op(list(stack))
        if not any(Path(file).is_relative_to(package) for package in _SKIPPED_PACKAGES)
    ]
    if not frames:
        return None
    file, line = min(frames, key=lambda frame: bool(_INSTALLED.search(frame[0])))
    code = linecache.getline(file, line).strip()
    if _CELL.search(file):  # a notebook cell's file name changes from run to run
        return code or f"line {line}"
    return f"{Path(file).name}:{line}: {code}".removesuffix(": ")


def _from_the_outermost_op(stack: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Drops the frames of an earlier call of the same op.

    JAX lowers equal calls once, and puts the first call's stack on top of each later call's.
    """
    for frame in stack:
        if stack.count(frame) > 1 and Path(frame[0]).is_relative_to(_SHARDWISE):
            return stack[len(stack) - stack[::-1].index(frame) :]
    return stack
