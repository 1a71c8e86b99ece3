"""Takes some of an op's arrays by their indices, and puts others in their places."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Indices = tuple[int, ...]


def pick(values: Sequence[T], indices: Indices) -> tuple[T, ...]:
    return tuple(values[index] for index in indices)


def put(values: Sequence[Any], indices: Indices, new: Iterable[Any]) -> list[Any]:
    """`values`, with `new` at the `indices`."""
    replacements = dict(zip(indices, new, strict=True))
    return [replacements.get(index, value) for index, value in enumerate(values)]
