"""What a function reads from outside itself, and what it writes to, by its bytecode."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTE_LOADS)
_MUTATORS = ("append", "extend", "insert", "pop", "clear", "update", "setdefault")


class Uses(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    mutated: frozenset[str]  # the x of x.append(...), x[k] = ..., x.a = ... and x.a += ...
    assigns_outside: bool  # with `global` or `nonlocal`


@functools.cache
def uses(code: CodeType) -> Uses:
    steps = list(_instructions(code))
    return Uses(
        tuple(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname in _ATTRIBUTE_LOADS),
        frozenset(
            step.argval
            for step, second, third in zip(steps, steps[1:], steps[2:], strict=False)
            if step.opname in _LOADS and _mutates(second, third)
        ),
        any(
            step.opname == "STORE_GLOBAL"
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
            for step in steps
        ),
    )


def _mutates(second: dis.Instruction, third: dis.Instruction) -> bool:
    """Whether the two instructions after a load change what was loaded."""
    if second.opname in _ATTRIBUTE_LOADS:
        return second.argval in _MUTATORS
    augments_attribute = second.opname == "COPY" and third.opname == "LOAD_ATTR"
    augments_item = third.opname == "COPY" and third.arg == 2 and second.opname.startswith("LOAD")
    assigns = second.opname == "STORE_ATTR" or third.opname == "STORE_SUBSCR"
    return assigns or augments_attribute or augments_item


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
