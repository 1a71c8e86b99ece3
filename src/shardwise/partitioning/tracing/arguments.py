"""Sorts a call's arguments into operands and static values, and puts them together again."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import jax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

MESH_AXES = "mesh_axes"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Arguments(NamedTuple):
    """All of a call but its operands. It is hashable, so it can key a cache."""

    parameters: "Parameters"
    tree: PyTreeDef  # of the arguments that are not static, in the order of `keys`
    keys: tuple[int | str, ...]  # a position or a keyword
    static_keys: tuple[int | str, ...]
    static_values: tuple[object, ...]
    static_text: str  # tells 1 from 1.0, which are equal

    def rebuild(
        self, operands: Sequence[object], static_values: Sequence[object]
    ) -> tuple[list[Any], dict[str, Any]]:
        values = (*self.tree.unflatten(operands), *static_values)
        given = dict(zip(self.keys + self.static_keys, values, strict=True))
        keywords = {key: value for key, value in given.items() if isinstance(key, str)}
        return [given[position] for position in range(len(given) - len(keywords))], keywords

    def operand_names(self) -> list[str]:
        """Each operand's parameter and path, as in `params["w"]`."""
        pairs = zip(map(self.parameters.name_of, self.keys), self.tree.children(), strict=True)
        return [path for name, tree in pairs for path in leaf_names(name, tree)]

    def defaults(self) -> dict[str, object]:
        """The kernel's defaults for the parameters that the call leaves out."""
        given = set(map(self.parameters.name_of, self.keys + self.static_keys))
        omitted = (p for p in self.parameters.signature.parameters.values() if p.name not in given)
        return {p.name: p.default for p in omitted if p.default is not p.empty}

    def defaults_for(self, rule_function: Callable[..., object], count: int) -> dict[str, object]:
        """Those that it takes after `count` positional arguments, by name or else by position."""
        ours, defaults, found = self.parameters, self.defaults(), {}
        names = list(ours.signature.parameters)
        for position, theirs in enumerate(parameters_of(rule_function) if defaults else ()):
            name, is_positional = theirs.name, theirs.kind in _POSITIONAL
            if is_positional and theirs.default is theirs.empty and name not in names:
                name = names[position] if position < len(names) else name
            if name in defaults and not (is_positional and position < count):
                value = defaults[name]
                is_operand = name not in ours.static and holds_only_arrays(value)
                found[theirs.name] = jax.eval_shape(lambda x: x, value) if is_operand else value
        return found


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
        self.takes_mesh_axes = any(p.name == MESH_AXES for p in declared)
        declared = [p for p in declared if p.name != MESH_AXES]
        self.signature = inspect.Signature(declared)
        self.positional = [p.name for p in declared if p.kind in _POSITIONAL]
        self._by_kind = {p.kind: p.name for p in declared}
        self.static = self._static(
            [static_argnums] if isinstance(static_argnums, int) else list(static_argnums),
            [static_argnames] if isinstance(static_argnames, str) else list(static_argnames),
        )

    def name_of(self, key: int | str) -> str:
        """The parameter that takes the argument at a position or a keyword, as in `args[2]`."""
        if isinstance(key, str):
            return key
        if key < len(self.positional):
            return self.positional[key]
        rest = self._by_kind.get(inspect.Parameter.VAR_POSITIONAL)
        return f"{rest}[{key - len(self.positional)}]"

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], with_defaults: bool = False
    ) -> tuple[Arguments, list[Any]]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}") from None
        for parameter in self.signature.parameters.values() if with_defaults else ():
            if holds_only_arrays(parameter.default):
                bound.arguments.setdefault(parameter.name, parameter.default)
        given = dict(enumerate(bound.args)) | bound.kwargs
        static = {key: given.pop(key) for key in list(given) if self.name_of(key) in self.static}
        for key, value in static.items():
            try:
                hash(value)
            except TypeError:
                raise TypeError(
                    f"The static argument {key!r} of {self.name} is not hashable: it is a "
                    f"{type(value).__name__}. Use a tuple in place of a list, and pass an array as "
                    "an operand, with its own pattern in the rule."
                ) from None
        operands, tree = jax.tree.flatten(list(given.values()))
        values = tuple(static.values())
        return Arguments(self, tree, tuple(given), tuple(static), values, repr(values)), operands

    def _static(self, numbers: list[int], names: list[str]) -> set[str]:
        count, parameters = len(self.positional), self.signature.parameters
        for number in numbers:
            is_in_rest = inspect.Parameter.VAR_POSITIONAL in self._by_kind and number >= 0
            if not (isinstance(number, int) and (-count <= number < count or is_in_rest)):
                raise ValueError(
                    f"static_argnums has {number!r}, but {self.name} has the positional "
                    f"parameters {self.positional}. Count them from 0."
                )
        for name in names:
            if name not in parameters and inspect.Parameter.VAR_KEYWORD not in self._by_kind:
                raise ValueError(
                    f"static_argnames has {name!r}, which is not a parameter of {self.name}. "
                    f"Choose from {list(parameters)}."
                )
        return {*names, *map(self.name_of, numbers)}


def add_by_name(
    function: Callable[..., object],
    args: list[Any],
    kwargs: dict[str, Any],
    available: Mapping[str, object],
) -> None:
    """Adds to the arguments for `function` each available value that it has a parameter for."""
    for position, parameter in enumerate(parameters_of(function) if available else ()):
        if parameter.name in available:
            if parameter.kind in _POSITIONAL and position <= len(args):
                args.insert(position, available[parameter.name])
            else:
                kwargs[parameter.name] = available[parameter.name]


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
