"""Sorts a call's arguments into operands and static values, and puts them together again."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

MESH_AXES = "mesh_axes"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Arguments:
    """All of a call but its operands. It is hashable, so it can key a cache."""

    tree: Any  # of the other arguments, in the order of `names`
    names: tuple[int | str, ...]  # a position or a keyword
    static: tuple[tuple[int | str, Any, str], ...]  # the repr tells 1 from 1.0, which are equal

    def with_operands(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = dict(zip(self.names, self.tree.unflatten(operands), strict=True))
        values.update((name, value) for name, value, _ in self.static)
        positions = sorted(name for name in values if isinstance(name, int))
        keywords = {name: value for name, value in values.items() if isinstance(name, str)}
        return [values[position] for position in positions], keywords


class Parameters:
    """A kernel's parameters as its callers see them: without `mesh_axes`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        name: str,
        static_argnums: int | Iterable[int],
        static_argnames: str | Iterable[str],
    ) -> None:
        self.name = name
        try:
            declared = list(inspect.signature(kernel).parameters.values())
        except ValueError:  # a built-in
            declared = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        positional = [p.name for p in declared if p.kind in _POSITIONAL]
        self.takes_mesh_axes = any(p.name == MESH_AXES for p in declared)
        self.mesh_axes_position = positional.index(MESH_AXES) if MESH_AXES in positional else None
        self.signature = inspect.Signature([p for p in declared if p.name != MESH_AXES])
        self.static = self._static(
            [static_argnums] if isinstance(static_argnums, int) else list(static_argnums),
            [static_argnames] if isinstance(static_argnames, str) else list(static_argnames),
        )

    def signature_with_out_sharding(self) -> inspect.Signature:
        keyword = inspect.Parameter("out_sharding", inspect.Parameter.KEYWORD_ONLY, default=None)
        others = [p for p in self.signature.parameters.values() if p.name != keyword.name]
        return inspect.Signature(sorted([*others, keyword], key=lambda p: p.kind))

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, list[Any]]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}") from None
        given = dict(enumerate(bound.args)) | bound.kwargs
        static = tuple((n, value, repr(value)) for n, value in given.items() if n in self.static)
        for name, value, _ in static:
            self._check_static(name, value)
        names = tuple(name for name in given if name not in self.static)
        operands, tree = jax.tree.flatten([given[name] for name in names])
        return Arguments(tree, names, static), operands

    def add_mesh_axes(self, args: list[Any], kwargs: dict[str, Any], mesh_axes: Any) -> None:
        if self.mesh_axes_position is not None and self.mesh_axes_position <= len(args):
            args.insert(self.mesh_axes_position, mesh_axes)
        elif self.takes_mesh_axes:
            kwargs[MESH_AXES] = mesh_axes

    def _static(self, numbers: list[int], names: list[str]) -> set[int | str]:
        """Each static parameter by position and by name, since it may be passed either way."""
        parameters = self.signature.parameters
        positional = [p.name for p in parameters.values() if p.kind in _POSITIONAL]
        kinds = {parameter.kind for parameter in parameters.values()}
        static: set[int | str] = set()
        for number in numbers:
            if isinstance(number, int) and -len(positional) <= number < len(positional):
                names.append(positional[number])
            elif inspect.Parameter.VAR_POSITIONAL in kinds and number >= 0:
                static.add(number)
            else:
                raise ValueError(
                    f"static_argnums has {number!r}, but {self.name} has the positional "
                    f"parameters {positional}. Count them from 0."
                )
        for name in names:
            if name not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ValueError(
                    f"static_argnames has {name!r}, which is not a parameter of {self.name}. "
                    f"Choose from {list(parameters)}."
                )
            static.update([name, positional.index(name)] if name in positional else [name])
        return static

    def _check_static(self, name: int | str, value: Any) -> None:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"The static argument {name!r} of {self.name} is not hashable: it is a "
                f"{type(value).__name__}. Use a tuple in place of a list, and pass an array as an "
                "operand, with its own pattern in the rule."
            ) from None
