"""Sorts a call's arguments into operands and static values, and puts them together again."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import jax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from shardwise.shardings.specs import Axes

MESH_AXES = "mesh_axes"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Arguments:
    """All of a call but its operands. It is hashable, so it can key a cache."""

    tree: PyTreeDef  # of the other arguments, in the order of `names`
    names: tuple[int | str, ...]  # a position or a keyword
    static: tuple[tuple[int | str, object, str], ...]  # the repr tells 1 from 1.0, which are equal

    @property
    def static_values(self) -> list[object]:
        return [value for _, value, _ in self.static]

    @property
    def given(self) -> set[int | str]:
        return {*self.names, *(name for name, _, _ in self.static)}

    def rebuild(
        self, operands: Sequence[object], static_values: Sequence[object]
    ) -> tuple[list[Any], dict[str, Any]]:
        values = dict(zip(self.names, self.tree.unflatten(operands), strict=True))
        values.update(zip((name for name, _, _ in self.static), static_values, strict=True))
        positions = sorted(name for name in values if isinstance(name, int))
        keywords = {name: value for name, value in values.items() if isinstance(name, str)}
        return [values[position] for position in positions], keywords


class Parameters:
    """A kernel's parameters as its callers see them: without `mesh_axes`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
    ) -> None:
        self.name = getattr(getattr(kernel, "func", kernel), "__name__", "kernel").strip("_<>")
        declared = parameters_of(kernel)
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

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], with_defaults: bool = False
    ) -> tuple[Arguments, list[Any]]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}") from None
        if with_defaults:
            for parameter in self.signature.parameters.values():
                if holds_only_arrays(parameter.default):
                    bound.arguments.setdefault(parameter.name, parameter.default)
        given = dict(enumerate(bound.args)) | bound.kwargs
        static = tuple((n, value, repr(value)) for n, value in given.items() if n in self.static)
        for name, value, _ in static:
            self._check_static(name, value)
        names = tuple(name for name in given if name not in self.static)
        operands, tree = jax.tree.flatten([given[name] for name in names])
        return Arguments(tree, names, static), operands

    def operand_names(self, arguments: Arguments) -> list[str]:
        """Each operand's parameter and path, as in `params["w"]`."""
        parameters = self.signature.parameters.values()
        positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")

        def parameter(name: int | str) -> str:
            if isinstance(name, str):
                return name
            return (
                positional[name] if name < len(positional) else f"{rest}[{name - len(positional)}]"
            )

        pairs = zip(arguments.names, arguments.tree.children(), strict=True)
        return [path for name, tree in pairs for path in leaf_names(parameter(name), tree)]

    def defaults_for(
        self, rule_function: Callable[..., object], count: int, keywords: Iterable[str]
    ) -> dict[str, object]:
        """The kernel's defaults for the parameters of a rule function that a call leaves out.

        The call gives `count` positional arguments and these `keywords`.
        """
        by_name, defaults = self.signature.parameters, {}
        if count + len(keywords := set(keywords)) >= len(by_name):
            return {}
        by_position = dict(enumerate(by_name.values()))
        for position, parameter in enumerate(parameters_of(rule_function)):
            is_positional = parameter.kind in _POSITIONAL
            ours = by_name.get(parameter.name)
            if ours is None and is_positional and parameter.default is parameter.empty:
                ours = by_position.get(position)
            is_given = parameter.name in keywords or (is_positional and position < count)
            if ours and not is_given and ours.default is not ours.empty:
                is_operand = ours.name not in self.static and holds_only_arrays(ours.default)
                defaults[parameter.name] = (
                    jax.eval_shape(lambda x: x, ours.default) if is_operand else ours.default
                )
        return defaults

    def add_mesh_axes(
        self, args: list[Any], kwargs: dict[str, Any], mesh_axes: Mapping[str, Axes]
    ) -> None:
        if self.mesh_axes_position is not None and self.mesh_axes_position <= len(args):
            args.insert(self.mesh_axes_position, mesh_axes)
        else:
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

    def _check_static(self, name: int | str, value: object) -> None:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"The static argument {name!r} of {self.name} is not hashable: it is a "
                f"{type(value).__name__}. Use a tuple in place of a list, and pass an array as an "
                "operand, with its own pattern in the rule."
            ) from None


def leaf_names(root: str, tree: PyTreeDef) -> list[str]:
    """A distinct name for each leaf of a pytree, as in `root["w"][0]`."""
    leaves = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    names = [root + jax.tree_util.keystr(path).replace("'", '"') for path, _ in leaves]
    is_usable = len(set(names)) == tree.num_leaves
    return names if is_usable else [f"leaf {index} of {root}" for index in range(tree.num_leaves)]


def parameters_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a function written in C
        return parameters_of(lambda *args, **kwargs: None)


def is_array(value: object) -> bool:
    return isinstance(value, get_args(ArrayLike))  # Python 3.11's Union would miss a tracer


def holds_only_arrays(tree: object) -> bool:
    return all(map(is_array, jax.tree.leaves(tree)))
