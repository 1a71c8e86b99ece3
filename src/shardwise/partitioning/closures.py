"""Takes a snapshot of a kernel, with the arrays that it closes over as extra operands.

A kernel is traced again when its local shapes are known, long after the call. By then a tracer in
its closure is dead, and a loop variable has moved on.
"""

import dis
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import jax

from shardwise._compat import is_live

Rebuild = Callable[[Sequence[Any]], Any]


def lift(kernel: Callable[..., Any]) -> tuple[list[jax.Array], Rebuild]:
    """The traced and sharded arrays that `kernel` can reach, and how to rebuild it with others."""
    home = kernel
    while isinstance(home, functools.partial):
        home = home.func
    walker = _Walker(getattr(home, "__globals__", None))
    return walker.arrays, walker.visit(kernel) or (lambda _: kernel)


class _Walker:
    def __init__(self, home: dict[str, Any] | None) -> None:
        self.home = home  # the globals of the kernel's module; other modules' are left alone
        self.arrays: list[jax.Array] = []
        self.visited: dict[int, tuple[Any, Rebuild | None]] = {}

    def visit(self, value: Any) -> Rebuild | None:
        """How to rebuild `value`, or None if it can stay as it is."""
        if id(value) not in self.visited:
            self.visited[id(value)] = (value, None)  # ends cycles, and keeps the id in use
            self.visited[id(value)] = (value, self._rebuilder(value))
        return self.visited[id(value)][1]

    def _rebuilder(self, value: Any) -> Rebuild | None:
        if isinstance(value, jax.Array):
            traced = isinstance(value, jax.core.Tracer)
            if not is_live(value) or (not traced and value.sharding.num_devices == 1):
                return None
            index = len(self.arrays)
            self.arrays.append(value)
            return lambda arrays: arrays[index]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._composite([value.__func__, value.__self__], lambda p: MethodType(*p))
        if type(value) is functools.partial:
            return self._composite(
                [value.func, value.args, value.keywords],
                lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
            )
        try:
            leaves, tree = jax.tree.flatten(value)
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            return None
        if leaves and leaves[0] is value:
            return None
        return self._composite(leaves, functools.partial(jax.tree.unflatten, tree))

    def _composite(
        self, parts: list[Any], assemble: Callable[[list[Any]], Any], always: bool = False
    ) -> Rebuild | None:
        rebuilders = [self.visit(part) for part in parts]
        if not always and not any(rebuilders):
            return None
        # Replaced parts are dropped here, so that the snapshot keeps no tracer alive.
        kept = [None if rebuild else part for part, rebuild in zip(parts, rebuilders, strict=True)]
        return lambda arrays: assemble(
            [f(arrays) if f else part for part, f in zip(kept, rebuilders, strict=True)]
        )

    def _function(self, function: FunctionType) -> Rebuild | None:
        code, module, name = function.__code__, function.__globals__, function.__name__
        if not (function.__closure__ or module is self.home) or _assigns_outside(code):
            return None
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that is not assigned yet
            return None
        names = [n for n in _globals_read(code) if n in module] if module is self.home else []
        attributes = vars(function)

        def assemble(parts: list[Any]) -> FunctionType:
            defaults, keyword_defaults, *values = parts
            scope = module | dict(zip(names, values[len(code.co_freevars) :], strict=True))
            closure = tuple(map(CellType, values[: len(code.co_freevars)]))
            copy = FunctionType(code, scope if names else module, name, defaults, closure)
            copy.__kwdefaults__ = keyword_defaults
            vars(copy).update(attributes)
            return copy

        parts = [function.__defaults__, function.__kwdefaults__, *cells, *map(module.get, names)]
        return self._composite(parts, assemble, always=bool(cells or names))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.cache
def _globals_read(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(i.argval for i in _instructions(code) if i.opname == "LOAD_GLOBAL"))


@functools.cache
def _assigns_outside(code: CodeType) -> bool:
    """Whether the code has `global` or `nonlocal` variables, which a copy would not update."""
    return any(
        i.opname == "STORE_GLOBAL" or (i.opname == "STORE_DEREF" and i.argval in code.co_freevars)
        for i in _instructions(code)
    )
