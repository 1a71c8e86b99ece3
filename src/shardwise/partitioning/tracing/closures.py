"""Copies a kernel's closure at the call, for a trace that comes later.

By then a tracer in the closure is dead, and a loop variable has moved on. The copy covers the
kernel's variables, its module's globals, and the functions, containers and plain objects that they
lead to. It need not be complete: `Op.trace` refuses a copy that no longer traces as the kernel did.
"""

import copy
import dis
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import jax

from shardwise import _compat

# The libraries' wrappers of a user's function, and the attributes that lead to that function.
COPIED_ATTRIBUTES: dict[type, set[str]] = {
    jax.custom_jvp: {"fun", "jvp", "__wrapped__"},
    jax.custom_vjp: {"fun", "fwd", "bwd", "__wrapped__"},
}

_LIBRARIES = ("builtins", "jax", "jaxlib", "logging", "shardwise")
_SCALARS = (type(None), bool, int, float, complex, str)
_UNASSIGNED = object()
_MOST_LEVELS = 100  # a long linked list would overflow the stack


class _Parts(NamedTuple):
    """A container, taken apart by one level."""

    keys: object
    values: Sequence[Any]
    assemble: Callable[[list[Any]], object]  # a new container like this one, from other values


@dataclass(eq=False)
class _Node:
    """A value as it was at the call. `original` is dropped if it holds one of the arrays."""

    original: object
    parts: _Parts | None = None  # whose values are nodes
    array_index: int | None = None
    holds_arrays: bool = False


class Snapshot:
    """A kernel and its static arguments, as they were when this was made.

    Attributes:
        arrays: The traced and the sharded arrays found, which must become operands of the op.
    """

    def __init__(self, kernel: Callable[..., object], static_values: Sequence[object]) -> None:
        self._modules = list(_globals_of(kernel))
        self._names = {"__call__"}
        # An object is visited again if a function met later names more of its attributes.
        while True:
            name_count = len(self._names)
            self.arrays: list[jax.Array] = []
            self._nodes: dict[int, _Node] = {}
            self._met_object = False
            self._root = self._visit((kernel, *static_values))
            if not self._met_object or len(self._names) == name_count:
                break

    def take_arrays(self) -> list[jax.Array]:
        """Returns `arrays` and forgets them, so that the snapshot keeps no tracer alive."""
        arrays, self.arrays = self.arrays, []
        for node in self._nodes.values():
            if node.holds_arrays:
                node.original = None
        return arrays

    @contextmanager
    def restored(self, arrays: Sequence[jax.Array]) -> Iterator[Any]:
        """The tuple `(kernel, *static_values)`, with `arrays` in place of those that were taken.

        A container that changes inside the block, such as a log, is never copied from then on.
        """
        unchanged = {node for node in self._nodes.values() if self._is_unchanged(node)}

        @functools.cache
        def restore(node: _Node) -> object:
            if node.array_index is not None:
                return arrays[node.array_index]
            if node.parts is None:
                return node.original
            values = list(map(restore, node.parts.values))
            originals = [part.original for part in node.parts.values]
            if node in unchanged and _identical(values, originals):
                return node.original
            return node.parts.assemble(values)

        yield restore(self._root)
        for node in unchanged:
            if not self._is_unchanged(node):
                node.parts = None

    def _is_unchanged(self, node: _Node) -> bool:
        if node.parts is None or node.holds_arrays or not (now := self._parts_of(node.original)):
            return False
        then = [part.original for part in node.parts.values]
        return _identical(now.values, then) and now.keys == node.parts.keys

    def _visit(self, value: object, level: int = 0) -> _Node:
        if type(value) in _SCALARS or level > _MOST_LEVELS:
            return _Node(value)
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        self._nodes[id(value)] = node = _Node(value)  # which a cycle ends at
        if isinstance(value, jax.Array):
            is_traced = isinstance(value, jax.core.Tracer)
            if _compat.is_live(value) and (is_traced or value.sharding.num_devices > 1):
                node.array_index, node.holds_arrays = len(self.arrays), True
                self.arrays.append(value)
        elif parts := self._parts_of(value):
            children = [self._visit(part, level + 1) for part in parts.values]
            holds_arrays = any(child.holds_arrays for child in children)
            node = _Node(value, parts._replace(values=children), holds_arrays=holds_arrays)
            self._nodes[id(value)] = node
        return node

    def _parts_of(self, value: Any) -> _Parts | None:
        """None for a value that is not copied."""
        kind = type(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if kind is MethodType:
            return _Parts(None, [value.__func__, value.__self__], lambda parts: MethodType(*parts))
        if kind is functools.partial:
            parts = [value.func, value.args, value.keywords]
            return _Parts(None, parts, lambda p: functools.partial(p[0], *p[1], **p[2]))
        if jit := _compat.with_the_options_of(value):
            return _Parts(None, [value.__wrapped__], lambda parts: jit(*parts))
        if kind in (dict, OrderedDict, defaultdict, list, deque):
            return _collection_parts(value)
        if kind in COPIED_ATTRIBUTES:
            return _attribute_parts(value, COPIED_ATTRIBUTES[kind])
        if jax.tree_util.is_tree_node(kind) and value is not None:
            children, tree = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
            return _Parts(tree, children, functools.partial(jax.tree.unflatten, tree))
        return self._object_parts(value) if _is_plain(kind) else None

    def _function_parts(self, function: FunctionType) -> _Parts | None:
        code, module, name = function.__code__, function.__globals__, function.__name__
        is_ours = any(module is known for known in self._modules)
        self._names.update(_names_in(code).everything)
        if not (function.__closure__ or is_ours):
            return None
        names = [n for n in _names_in(code).globals if n in module] if is_ours else []
        cell_count, attributes = len(code.co_freevars), vars(function)

        def assemble(parts: list[Any]) -> FunctionType:
            *values, defaults, keyword_defaults = parts
            scope = module | dict(zip(names, values[cell_count:], strict=True)) if names else module
            cells = (CellType() if v is _UNASSIGNED else CellType(v) for v in values[:cell_count])
            new = FunctionType(code, scope, name, defaults, tuple(cells))
            new.__kwdefaults__ = keyword_defaults
            vars(new).update(attributes)
            return new

        values = [*map(_contents, function.__closure__ or ()), *map(module.get, names)]
        return _Parts(names, [*values, function.__defaults__, function.__kwdefaults__], assemble)

    def _object_parts(self, value: object) -> _Parts:
        """Only the attributes that the code names, since the others may lead anywhere."""
        self._met_object = True
        for owner in type(value).__mro__:
            for name in vars(owner).keys() & self._names:
                member = vars(owner)[name]
                method = member.fget if isinstance(member, property) else member
                if isinstance(method := getattr(method, "__wrapped__", method), FunctionType):
                    self._names.update(_names_in(method.__code__).everything)
        return _attribute_parts(value, self._names)


def _collection_parts(collection: Any) -> _Parts:
    """Not by `jax.tree.flatten`, which sorts a dict's keys."""
    empty = copy.copy(collection)  # keeps a default factory or a maximum length
    empty.clear()
    keys = list(collection) if isinstance(collection, dict) else None

    def assemble(values: list[Any]) -> object:
        new = copy.copy(empty)
        if keys is None:
            new.extend(values)
        else:
            new.update(zip(keys, values, strict=True))
        return new

    return _Parts(keys, list(collection if keys is None else collection.values()), assemble)


def _attribute_parts(value: object, wanted: set[str]) -> _Parts:
    kind: Any = type(value)
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    others = (in_dict or {}) | in_slots
    slots, names = set(in_slots), [name for name in others if name in wanted]
    values = list(map(others.pop, names))

    def assemble(values: list[Any]) -> object:
        new = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        for name, value in (others | dict(zip(names, values, strict=True))).items():
            if name in slots:
                object.__setattr__(new, name, value)
            else:
                vars(new)[name] = value
        return new

    return _Parts(names, values, assemble)


def _is_plain(kind: Any) -> bool:
    """Whether an instance holds nothing but its attributes, so that a copy can stand for it."""
    return (
        (kind is SimpleNamespace or kind.__new__ is object.__new__)
        and kind.__module__.partition(".")[0] not in _LIBRARIES
        and not hasattr(kind, "__del__")
    )


def _globals_of(kernel: Any) -> Iterator[dict[str, Any]]:
    """The globals of the kernel's module, and of those that define its decorators."""
    while kernel is not None:
        function = kernel if isinstance(kernel, FunctionType | MethodType) else kernel.__call__
        module = getattr(function, "__globals__", {"__name__": "builtins"})
        if module.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield module
        is_partial = isinstance(kernel, functools.partial)
        kernel = kernel.func if is_partial else getattr(kernel, "__wrapped__", None)


class _Names(NamedTuple):
    globals: tuple[str, ...]
    everything: frozenset[str]  # attributes too


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    """`co_names` alone would take `layer.w` for a global `w`, and make that array an operand."""
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return _Names(
        tuple(dict.fromkeys(loaded + [name for names in nested for name in names.globals])),
        frozenset(code.co_names).union(*(names.everything for names in nested)),
    )


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNASSIGNED


def _identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))
