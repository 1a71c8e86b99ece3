"""Records what JAX hands to each callback of a `custom_partitioning` op, and what it gets back."""

import dataclasses
import functools
import html
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding

from shardwise.analysis.text import positional_names

# The attributes in which `custom_partitioning` keeps its callables, and the book's names for them.
CALLBACKS = {
    "fun": "kernel",
    "sharding_rule": "rule",
    "infer_sharding_from_operands": "infer",
    "propagate_user_sharding": "propagate",
    "partition": "partition",
}
PARTITION_RETURNS = ("mesh", "lower_fn", "result", "operands")


@dataclasses.dataclass
class Call:
    """One call of a callback.

    Attributes:
        callback: "kernel", "rule", "infer", "propagate", "partition" or "lower_fn".
        arguments: What it received, by the names of its parameters. A tracer is kept as a
            `ShapeDtypeStruct`, and everything else as it came.
        returned: What it returned.
    """

    callback: str
    arguments: dict[str, Any]
    returned: Any = None


class Calls(list[Call]):
    """Calls in the order they were made. It shows as a table, in which equal calls share a row."""

    def of(self, *callbacks: str) -> "Calls":
        """Only the calls of the named callbacks."""
        known = (*CALLBACKS.values(), "lower_fn")
        if unknown := [name for name in callbacks if name not in known]:
            raise ValueError(f"No callback is named {unknown[0]!r}. Choose from {known}.")
        return Calls(call for call in self if call.callback in callbacks)

    def __repr__(self) -> str:
        lines = []
        for (callback, received, returned), numbers in self._rows().items():
            lines.append(f"{callback} ({numbered(numbers)})")
            for verb, items in (("receives", received), ("returns", returned)):
                text = "\n".join(f"{name}: {value}" if name else value for name, value in items)
                lines.append(f"  {verb:<10}{textwrap.indent(text, ' ' * 12).lstrip()}")
        return "\n".join(lines) or "No callback was called."

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        rows = "".join(
            f'<div style="{ROW}"><div style="width:100%"><b>{callback}</b>&ensp;'
            f'<span style="{LABEL}">{numbered(numbers)}</span></div>'
            f"{cell('receives', received, 24)}{cell('returns', returned, 17)}</div>"
            for (callback, received, returned), numbers in self._rows().items()
        )
        return f'<div style="font-size:0.85em;line-height:1.45">{rows}</div>'

    def _rows(self) -> dict[tuple[str, "Items", "Items"], list[int]]:
        rows: dict[tuple[str, Items, Items], list[int]] = {}
        for number, call in enumerate(self, start=1):
            returned = {"": call.returned}
            if call.callback == "partition" and call.returned is not None:
                returned = dict(zip(PARTITION_RETURNS, call.returned, strict=False))
            key = (call.callback, items(call.arguments), items(returned))
            rows.setdefault(key, []).append(number)
        return rows


def record(fn: Callable[..., Any], *args: Any) -> Calls:
    """Compiles `fn`, and lists the calls that JAX and XLA made to its ops' callbacks.

    It sees every `custom_partitioning` op that `fn` calls, and the ops need no change. Nothing is
    run. JAX's caches are cleared first, since a cached program calls no callback.

    Args:
        fn: A function, plain or jitted, or an op itself.
        *args: Its arguments, each an array or a `ShapeDtypeStruct`.

    Returns:
        The calls, in order. They show as a table.
    """
    calls = Calls()
    jax.clear_caches()
    try:
        with recording(calls):
            (fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args).compile()
    finally:
        jax.clear_caches()  # or a cached trace would go on adding to `calls`
    return calls


def recording(calls: Calls) -> AbstractContextManager[object]:
    """Inside the block, every op is traced with callbacks that append their calls to `calls`."""
    call_op = custom_partitioning.__call__

    def call_recorded_op(op: custom_partitioning, *args: Any, **kwargs: Any) -> Any:
        copy = object.__new__(type(op))
        vars(copy).update(vars(op))
        for attribute, name in CALLBACKS.items():
            if callable(callback := vars(op).get(attribute)):
                setattr(copy, attribute, recorded(callback, name, calls))
        return call_op(copy, *args, **kwargs)

    return mock.patch.object(custom_partitioning, "__call__", call_recorded_op)


def recorded(callback: Callable[..., Any], name: str, calls: Calls) -> Callable[..., Any]:
    @functools.wraps(callback)
    def wrapper(*args: Any) -> Any:
        names = positional_names(callback)
        names += [f"args[{i}]" for i in range(len(args) - len(names))]
        call = Call(name, dict(zip(names, without_tracers(args), strict=False)))
        calls.append(call)
        returned = callback(*args)
        call.returned = without_tracers(returned)
        if name != "partition":
            return returned
        mesh, per_device, *shardings = returned
        return mesh, recorded(per_device, "lower_fn", calls), *shardings

    return wrapper


def without_tracers(tree: Any) -> Any:
    """`tree` without its tracers, which must not outlive their trace."""

    def leaf(x: object) -> object:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x

    return jax.tree.map(leaf, tree)


# The table: plain blocks that wrap on a phone, in the page's own colours.
Items = tuple[tuple[str, str], ...]
ROW = "display:flex;flex-wrap:wrap;gap:0.2em 1em;padding:0.5em 0;border-top:1px solid #8886"
GRID = "display:grid;grid-template-columns:auto 1fr;gap:0 0.6em;align-items:baseline"
LABEL = "opacity:0.75"
VALUE = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:0.92em;white-space:pre-wrap"


def cell(verb: str, entries: Items, width: int) -> str:
    lines = "".join(
        f'<span style="{LABEL}">{html.escape(name)}</span>'
        f'<span style="{VALUE}">{html.escape(value)}</span>'
        if name
        else f'<span style="{VALUE};grid-column:span 2">{html.escape(value)}</span>'
        for name, value in entries
    )
    return (
        f'<div style="flex:1 1 {width}em;padding-left:0.8em"><i style="{LABEL}">{verb}</i>'
        f'<div style="{GRID}">{lines}</div></div>'
    )


def numbered(numbers: list[int]) -> str:
    return f"call{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def items(values: dict[str, Any]) -> Items:
    """One line for each array or sharding, named as one would index it."""
    return tuple(
        (name + jax.tree_util.keystr(path), describe(leaf))
        for name, value in values.items()
        for path, leaf in jax.tree.leaves_with_path(value, is_leaf=lambda x: x is None)
    )


def describe(value: object) -> str:
    if isinstance(value, Mesh):
        return ", ".join(f"{axis}={size}" for axis, size in value.shape.items()) or "empty"
    if isinstance(value, NamedSharding):
        return f"P({', '.join(map(repr, value.spec))})"
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray):
        dtype = np.dtype(value.dtype)
        short = f"{dtype.kind}{8 * dtype.itemsize}" if dtype.kind in "fiuc" else dtype.name
        array = f"{short}[{','.join(map(str, value.shape))}]"
        has_sharding = isinstance(value, jax.ShapeDtypeStruct) and value.sharding is not None
        return f"{array} {describe(value.sharding)}" if has_sharding else array
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value) if isinstance(value, str) else str(value)
