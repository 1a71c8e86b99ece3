"""Copies a kernel's closure at the call, for a trace that comes later.

By then a tracer in the closure is dead, and a loop variable has moved on. The copy covers the
kernel's variables, its module's globals, and their items and attributes. It need not be complete:
`Op.guard` refuses a copy that no longer traces as the kernel did.
"""

import copy
import dis
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax

from shardwise import _compat

# A container's keys, its values, and a function that makes one like it from other values.
_Parts = tuple[object, Sequence[Any], Callable[[list[Any]], object]]

# The libraries' wrappers of a user's function, and the attributes that lead to that function.
COPIED_ATTRIBUTES: dict[type, set[str]] = {
    jax.custom_jvp: {"fun", "jvp", "__wrapped__"},
    jax.custom_vjp: {"fun", "fwd", "bwd", "__wrapped__"},
}
_LIBRARIES = ("builtins", "jax", "jaxlib", "logging", "shardwise")
_MOST_LEVELS = 100  # a long linked list would overflow the stack


@dataclass(eq=False)
class _Node:
    """A value as it was at the call. The values among its `parts` are nodes."""

    original: object
    parts: _Parts | None = None
    array_index: int | None = None
    holds_arrays: bool = False


class Snapshot:
    """A kernel and its static arguments, as they were when this was made."""

    def __init__(self, kernel: Callable[..., object], static_values: Sequence[object]) -> None:
        self._modules, self._names = set(_modules_of(kernel)), {"__call__"}
        # An object is visited again if a function met later names more of its attributes.
        self._skipped = set(self._names)
        while self._skipped & self._names:
            self._skipped, self._arrays, self._nodes = set(), list[jax.Array](), dict[int, _Node]()
            self._root = self._visit((kernel, *static_values), 0)

    def take_arrays(self) -> list[jax.Array]:
        """The traced and the sharded arrays, which become operands. No tracer stays alive here."""
        arrays, self._arrays = self._arrays, []
        for node in self._nodes.values():
            node.original = None if node.holds_arrays else node.original
        return arrays

    @contextmanager
    def restored(self, arrays: Sequence[jax.Array]) -> Iterator[Any]:
        """The tuple `(kernel, *static_values)`, with `arrays` in place of those that were taken.

        A container that changes inside the block, such as a log, is never copied from then on.
        """
        unchanged = set(filter(self._is_unchanged, self._nodes.values()))

        @cache
        def restore(node: _Node) -> object:
            if node.parts is None:
                return node.original if node.array_index is None else arrays[node.array_index]
            values = list(map(restore, node.parts[1]))
            is_original = node in unchanged and _are_originals(values, node.parts[1])
            return node.original if is_original else node.parts[2](values)

        yield restore(self._root)
        for node in unchanged:
            node.parts = node.parts if self._is_unchanged(node) else None

    def _is_unchanged(self, node: _Node) -> bool:
        if node.parts is None or node.holds_arrays or not (now := self._parts_of(node.original)):
            return False
        return now[0] == node.parts[0] and _are_originals(now[1], node.parts[1])

    def _visit(self, value: object, level: int) -> _Node:
        if value is None or isinstance(value, int | float | str) or level > _MOST_LEVELS:
            return _Node(value)
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        self._nodes[id(value)] = node = _Node(value)  # which a cycle ends at
        if isinstance(value, jax.Array):
            is_traced = isinstance(value, jax.core.Tracer)
            if _compat.is_live(value) and (is_traced or value.sharding.num_devices > 1):
                node.array_index, node.holds_arrays = len(self._arrays), True
                self._arrays.append(value)
        elif parts := self._parts_of(value):
            children = [self._visit(part, level + 1) for part in parts[1]]
            self._nodes[id(value)] = node = _Node(value, (parts[0], children, parts[2]))
            node.holds_arrays = any(child.holds_arrays for child in children)
        return node

    def _parts_of(self, value: Any) -> _Parts | None:
        """None for a value that is not copied."""
        kind = type(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if kind is CellType:
            with suppress(ValueError):  # the variable has no value yet
                return None, [value.cell_contents], lambda parts: CellType(*parts)
        if kind is MethodType:
            return None, [value.__func__, value.__self__], lambda parts: MethodType(*parts)
        if kind is partial:
            parts = [value.func, value.args, value.keywords]
            return None, parts, lambda p: partial(p[0], *p[1], **p[2])
        if jit := _compat.with_the_options_of(value):
            return None, [value.__wrapped__], lambda parts: jit(*parts)
        if kind in (dict, OrderedDict, defaultdict):  # `jax.tree.flatten` would sort the keys
            keys, empty = list(value), copy.copy(value)
            empty.clear()
            return keys, list(value.values()), lambda vs: empty | dict(zip(keys, vs, strict=True))
        if kind in (list, deque):
            return None, list(value), list if kind is list else partial(deque, maxlen=value.maxlen)
        if jax.tree_util.is_tree_node(kind):
            children, tree = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
            return tree, children, partial(jax.tree.unflatten, tree)
        return self._object_parts(value) if kind in COPIED_ATTRIBUTES or _is_plain(kind) else None

    def _function_parts(self, function: FunctionType) -> _Parts | None:
        code, scope, attributes = function.__code__, function.__globals__, vars(function)
        name, (names, loaded) = function.__name__, _names_in(code)
        self._names |= names
        own = [key for key in loaded if key in scope] if id(scope) in self._modules else []
        if not (function.__closure__ or id(scope) in self._modules):
            return None

        def assemble(parts: list[Any]) -> FunctionType:
            defaults, closure, keyword_defaults, *values = parts
            new_scope = scope | dict(zip(own, values, strict=True)) if own else scope
            new = FunctionType(code, new_scope, name, defaults, closure)
            new.__kwdefaults__, new.__dict__ = keyword_defaults, attributes
            return new

        parts = [function.__defaults__, function.__closure__, function.__kwdefaults__]
        return own, [*parts, *map(scope.get, own)], assemble

    def _object_parts(self, value: object) -> _Parts:
        """Only the attributes that the code names, since the others may lead anywhere."""
        kind: Any = type(value)
        for member in (vars(base)[n] for base in kind.__mro__ for n in self._names & {*vars(base)}):
            method = member.fget if isinstance(member, property) else member
            if isinstance(method := getattr(method, "__wrapped__", method), FunctionType):
                self._names |= _names_in(method.__code__)[0]
        state: Any = object.__getstate__(value)
        in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
        others, slots = (in_dict or {}) | in_slots, set(in_slots)
        names = [name for name in others if name in COPIED_ATTRIBUTES.get(kind, self._names)]
        values = list(map(others.pop, names))
        self._skipped.update(() if kind in COPIED_ATTRIBUTES else others)

        def assemble(values: list[Any]) -> object:
            new = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            for name, value in (*others.items(), *zip(names, values, strict=True)):
                if name in slots:
                    object.__setattr__(new, name, value)
                else:
                    vars(new)[name] = value
            return new

        return names, values, assemble


def _is_plain(kind: Any) -> bool:
    """Whether an instance holds nothing but its attributes, so that a copy can stand for it."""
    return (
        (kind is SimpleNamespace or kind.__new__ is object.__new__)
        and kind.__module__.partition(".")[0] not in _LIBRARIES
        and not hasattr(kind, "__del__")
    )


def _modules_of(kernel: Any) -> Iterator[int]:
    """The ids of the globals of the kernel's module, and of those that define its decorators."""
    while kernel is not None:
        function = kernel if isinstance(kernel, FunctionType | MethodType) else kernel.__call__
        scope = getattr(function, "__globals__", {"__name__": "builtins"})
        if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield id(scope)
        is_partial = isinstance(kernel, partial)
        kernel = kernel.func if is_partial else getattr(kernel, "__wrapped__", None)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Every name, and the globals. `co_names` would take `layer.w` for a global array `w` too."""
    names, loaded = frozenset(code.co_names), dis.get_instructions(code)
    in_globals = tuple(step.argval for step in loaded if step.opname == "LOAD_GLOBAL")
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        names, in_globals = names | inner[0], in_globals + inner[1]
    return names, in_globals


def _are_originals(values: Sequence[object], nodes: Sequence[_Node]) -> bool:
    return list(map(id, values)) == [id(node.original) for node in nodes]
