"""Takes a snapshot of a kernel, with the arrays that it closes over as extra operands.

A kernel is traced again when its local shapes are known, long after the call. By then a tracer in
its closure is dead, and a loop variable has moved on. The snapshot covers the kernel's variables,
its module's globals, and the functions, pytrees and plain objects that they lead to.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from shardwise._compat import is_live
from shardwise.partitioning.bytecode import uses

T = TypeVar("T")
Rebuild = Callable[[Sequence[Any]], Any]
_Parts = tuple[Any, list[Any]]  # the outline of a value, and what fills it

_OPAQUE_PACKAGES = ("builtins", "jax", "jaxlib", "logging", "shardwise")


class Snapshot(NamedTuple):
    arrays: list[jax.Array]  # the traced and the sharded ones
    rebuild: Rebuild  # the kernel as it was, with others in their place
    state: list[Any]  # equal for two snapshots that differ in those arrays alone


def snapshot(kernel: Callable[..., Any]) -> Snapshot:
    home = kernel
    while isinstance(home, functools.partial):
        home = home.func
    if not isinstance(home, FunctionType | MethodType):
        home = type(home).__call__
    attributes: set[str] = set()
    mutated: set[str] = set()
    # A function that is met late may use an object that was met early.
    while True:
        known = len(attributes), len(mutated)
        walker = _Walker(getattr(home, "__globals__", None), attributes, mutated)
        rebuild = walker.visit(kernel).rebuild
        if not walker.met_mutable or known == (len(attributes), len(mutated)):
            return Snapshot(walker.arrays, rebuild, walker.state)


class Latest(Generic[T]):
    """What `make` gave for the latest state. It is made anew when the state changes."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._latest: tuple[list[Any], T] | None = None

    def at(self, state: list[Any]) -> T:
        latest = self._latest
        if latest is None or latest[0] != state:
            latest = self._latest = state, self._make()
        return latest[1]


class Same:
    """Equal to another for the very same object, which it does not keep alive if it can help it."""

    def __init__(self, value: Any) -> None:
        self._get: Callable[[], Any]
        try:
            self._get = weakref.ref(value)
        except TypeError:
            self._get = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._get() is other._get() is not None


class _Node(NamedTuple):
    rebuild: Rebuild
    has_arrays: bool = False


class _Walker:
    def __init__(self, home: dict[str, Any] | None, attributes: set[str], mutated: set[str]):
        self.home = home  # the globals of the kernel's module; other modules' are left alone
        self.attributes, self.mutated = attributes, mutated
        self.met_mutable = False
        self.arrays: list[jax.Array] = []
        self.state: list[Any] = []
        self.visited: dict[int, tuple[int, Any, _Node]] = {}

    def visit(self, value: Any, name: str | None = None) -> _Node:
        if value is None or type(value) in (bool, int, float, complex, str):
            self.state.append(repr(value))  # tells 1 from 1.0, and 0.0 from -0.0
            return _Node(lambda _: value)
        if name in self.mutated and not isinstance(value, jax.Array):
            return self._opaque(value)  # a log or a counter: what a copy was given would be lost
        if id(value) in self.visited:
            self.state.append(self.visited[id(value)][0])
        else:
            order = len(self.visited)
            self.visited[id(value)] = order, value, _Node(lambda _: value)  # ends cycles
            self.visited[id(value)] = order, value, self._node(value)
        return self.visited[id(value)][2]

    def _node(self, value: Any) -> _Node:
        if isinstance(value, jax.Array):
            return self._array(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._composite(
                value, lambda m: (MethodType, [m.__func__, m.__self__]), lambda p: MethodType(*p)
            )
        if type(value) is functools.partial:
            return self._composite(
                value,
                lambda f: (functools.partial, [f.func, f.args, f.keywords]),
                lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
            )
        try:
            tree, leaves = _flatten(value)
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            return self._opaque(value)
        if leaves and leaves[0] is value:
            return self._object(value) if _is_plain(value) else self._opaque(value)
        self.met_mutable |= not isinstance(value, tuple)
        return self._composite(value, _flatten, tree.unflatten)

    def _opaque(self, value: Any) -> _Node:
        self.state.append(Same(value))
        return _Node(lambda _: value)

    def _array(self, array: jax.Array) -> _Node:
        traced = isinstance(array, jax.core.Tracer)
        if not is_live(array) or (not traced and array.sharding.num_devices == 1):
            return self._opaque(array)
        index = len(self.arrays)
        self.arrays.append(array)
        self.state.append(jax.Array)
        return _Node(lambda arrays: arrays[index], has_arrays=True)

    def _composite(
        self,
        value: Any,
        take_apart: Callable[[Any], _Parts],
        assemble: Callable[[list[Any]], Any],
        names: Iterable[str | None] = (),
    ) -> _Node:
        outline, parts = take_apart(value)
        self.state.append(outline)
        named = iter(names)
        nodes = [self.visit(part, next(named, None)) for part in parts]
        if any(node.has_arrays for node in nodes):  # drops `value`, to keep no tracer alive
            return _Node(lambda arrays: assemble([n.rebuild(arrays) for n in nodes]), True)

        def original_if_unchanged(arrays: Sequence[Any]) -> Any:
            then = [node.rebuild(arrays) for node in nodes]
            outline_now, now = take_apart(value)
            unchanged = outline_now == outline and list(map(id, now)) == list(map(id, then))
            return value if unchanged else assemble(then)

        return _Node(original_if_unchanged)

    def _function(self, function: FunctionType) -> _Node:
        code, module, name = function.__code__, function.__globals__, function.__name__
        if not (function.__closure__ or module is self.home) or uses(code).assigns_outside:
            return self._opaque(function)
        self._note_uses(function)
        names = [n for n in uses(code).globals if n in module] if module is self.home else []
        cells, attributes = len(code.co_freevars), vars(function)

        def take_apart(f: FunctionType) -> _Parts:
            values = [*map(_contents, f.__closure__ or ()), *map(module.get, names)]
            return (code, names), [*values, f.__defaults__, f.__kwdefaults__]

        def assemble(parts: list[Any]) -> FunctionType:
            *values, defaults, keyword_defaults = parts
            scope = module | dict(zip(names, values[cells:], strict=True)) if names else module
            closure = tuple(CellType() if v is _EMPTY else CellType(v) for v in values[:cells])
            copy = FunctionType(code, scope, name, defaults, closure)
            copy.__kwdefaults__ = keyword_defaults
            vars(copy).update(attributes)
            return copy

        return self._composite(function, take_apart, assemble, [*code.co_freevars, *names])

    def _object(self, value: Any) -> _Node:
        """Looks only at the attributes that the code names, as the rest may lead anywhere."""
        self.met_mutable = True
        self.state.append(Same(value))
        kind: Any = type(value)
        for owner in kind.__mro__:
            for name in vars(owner).keys() & {"__call__", *self.attributes}:
                member = vars(owner)[name]
                method = member.fget if isinstance(member, property) else member
                if isinstance(method, FunctionType) and method.__globals__ is self.home:
                    self._note_uses(method)
        names = [name for name in vars(value) if name in self.attributes]
        others = {name: part for name, part in vars(value).items() if name not in names}

        def assemble(parts: list[Any]) -> Any:
            copy = kind.__new__(kind)
            vars(copy).update(others, **dict(zip(names, parts, strict=True)))
            return copy

        return self._composite(
            value, lambda x: (names, [*map(vars(x).get, names)]), assemble, names
        )

    def _note_uses(self, function: FunctionType) -> None:
        self.attributes |= uses(function.__code__).attributes
        self.mutated |= uses(function.__code__).mutated


_EMPTY = object()


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned yet
        return _EMPTY


def _flatten(value: Any) -> _Parts:
    leaves, tree = jax.tree.flatten(value)
    return tree, leaves


def _is_plain(value: Any) -> bool:
    """Whether all that an object holds is in its `__dict__`, so that a copy can stand for it."""
    kind: Any = type(value)
    return (
        (kind is SimpleNamespace or kind.__new__ is object.__new__)
        and kind.__module__.partition(".")[0] not in _OPAQUE_PACKAGES
        and kind.__dictoffset__ != 0
        and not hasattr(kind, "__del__")
        and not any(getattr(owner, "__slots__", ()) for owner in kind.__mro__)
    )
