"""The book's pictures of ideas. Each is filled in from a program that it traces or compiles."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from shardwise.analysis.draw.svg import COLOURS
from shardwise.analysis.explain.api import explain
from shardwise.notebook.recorder import Calls, describe, record
from shardwise.notebook.sketch import BLUE, GREEN, ORANGE, PLAIN, Diagram, Point, Sketch

WIDTH = 360  # fits a phone
LEFT, MIDDLE, RIGHT = 85, WIDTH / 2, WIDTH - 85

# Each stage: who does it and what comes of it, and the callbacks that it can call, by their names
# in `record` and in JAX.
STAGES = [
    (["*trace (JAX)", "global shapes,", "no shardings"], {"kernel": "your kernel"}),
    (["*lower (JAX)", "the op becomes a", "call with a rule"], {"rule": "sharding_rule"}),
    (
        ["*propagate (XLA)", "every array gets", "a sharding"],
        {"infer": "infer (GSPMD)", "propagate": "propagate (GSPMD)"},
    ),
    (
        ["*partition (XLA)", "block shapes,", "and collectives"],
        {"partition": "partition", "lower_fn": "lower_fn"},
    ),
    (["*compile (XLA)", "layouts, and", "machine code"], {}),
]

# Each step around an op, and the words by which `explain` attributes a collective to it.
STEPS = [
    ("XLA reshards the operands", "which partition asked for", GREEN),
    ("lower_fn runs on the blocks", "written in the per-device function", ORANGE),
    ("XLA reshards the results", "which partition returned", GREEN),
]


def pipeline(calls: Calls) -> Diagram:
    """The stages of compiling an op, and the callbacks among `calls` that each stage called."""
    pitch = 100
    sketch = Sketch(WIDTH, pitch * len(STAGES) - 6)
    sketch.text((LEFT - 15, 10), ["*stage"])
    sketch.text((RIGHT - 5, 10), ["*the Python that it calls"])
    for row, (stage, callbacks) in enumerate(STAGES):
        y = 62 + pitch * row
        sketch.box((LEFT - 15, y), 136, stage, PLAIN)
        if row:
            sketch.arrow((LEFT - 15, y - pitch + 32), (LEFT - 15, y - 32))
        for place, (callback, name) in enumerate(callbacks.items()):
            beside = y + 45 * (place - (len(callbacks) - 1) / 2)
            made = [n for n, call in enumerate(calls, start=1) if call.callback == callback]
            when = f"call {', '.join(map(str, made))}" if made else "not called"
            sketch.box((RIGHT - 5, beside), 176, [f"`{name}", when], ORANGE if made else None)
            if made:
                sketch.arrow((141, y + (beside - y) / 2), (179, beside))
        if not callbacks:
            sketch.text((RIGHT - 5, y), ["none, and none when", "the program runs"])
    return Diagram(sketch)


def reshards(fn: Callable[..., Any], *args: Any) -> Diagram:
    """The shardings and the collectives before, in and after `lower_fn`, for the one op in `fn`."""
    calls, report = record(fn, *args), explain(fn, *args)
    (partition,), (kernel,) = calls.of("partition"), calls.of("kernel")
    *_, operands, results = partition.arguments.values()
    _, _, result_shardings, operand_shardings = partition.returned
    results = jax.tree.leaves(results)
    operand_names = list(kernel.arguments)[-len(operands) :]
    result_names = [f"result {i}" for i in range(len(results))] if results[1:] else ["result"]

    sketch = Sketch(WIDTH, 398)
    rows = [
        ("is told", operand_names, [operand.sharding for operand in operands], PLAIN),
        ("returns", operand_names, operand_shardings, BLUE),
        ("returns", result_names, jax.tree.leaves(result_shardings), BLUE),
        ("is told", result_names, [result.sharding for result in results], PLAIN),
    ]
    for row, (caption, names, shardings, fill) in enumerate(rows):
        y, width = 23 + 117 * row, 264 / len(names)
        sketch.text((44, y), ["`partition", caption])
        for place, (name, sharding) in enumerate(zip(names, shardings, strict=True)):
            centre = (96 + width * (place + 0.5), y)
            sketch.box(centre, min(width - 6, 160), [f"*{name}", f"`{describe(sharding)}"], fill)

    drawn = 0
    for row, (title, reason, fill) in enumerate(STEPS):
        y = 81 + 117 * row
        kinds = [
            c.kind.removeprefix("collective-") for c in report.collectives if reason in c.reason
        ]
        sketch.arrow((228, y - 36), (228, y - 23))
        sketch.box((228, y), 258, [f"*{title}", ", ".join(kinds) or "no collective"], fill)
        sketch.arrow((228, y + 23), (228, y + 36))
        drawn += len(kinds)
    if drawn != len(report.collectives):
        raise ValueError(f"The diagram would leave out a collective of this report:\n{report}")
    return Diagram(sketch)


def auto_and_explicit(fn: Callable[..., Any], auto: jax.Array, explicit: jax.Array) -> Diagram:
    """When the sharding of `fn`'s result is first known, for an operand on each type of mesh."""
    sketch = Sketch(WIDTH, 296)
    for x, title, operand in (LEFT, "Auto", auto), (RIGHT, "Explicit", explicit):
        traced = jax.jit(fn).trace(operand)
        (before,), (after,) = traced.jaxpr.in_avals, traced.jaxpr.out_avals
        compiled = describe(traced.lower().compile().output_shardings)
        in_type = any(after.sharding.spec)
        sketch.text((x, 10), [f"*{title} axes"])
        sketch.box((x, 66), 166, ["the operand's type", f"`{before}"], BLUE if in_type else PLAIN)
        sketch.arrow((x, 90), (x, 116))
        sketch.box((x, 140), 166, ["the result's type", f"`{after}"], BLUE if in_type else PLAIN)
        sketch.arrow((x, 164), (x, 210))
        decider = "taken from the type" if in_type else "found by propagation"
        sketch.box((x, 264), 166, ["the result's sharding", f"`{compiled}", decider], BLUE)
    sketch.text((MIDDLE, 32), ["while JAX traces your Python code"])
    sketch.text((MIDDLE, 222), ["while XLA compiles the program"])
    return Diagram(sketch)


def ring(held: Any) -> Diagram:
    """A ring of four devices, where `held[step][device]` is the number of a block of keys.

    The grid in each ring has a row for each block of queries and a column for each block of keys.
    Coloured tiles are computed in that step, and grey ones were computed earlier.
    """
    held, sketches = np.asarray(held), []
    corners = [(28, 48), (122, 48), (122, 142), (28, 142)]
    for step, blocks in enumerate(held):
        sketch = Sketch(150, 168)
        sketch.text((75, 10), [f"*step {step}"])
        for device, (corner, block) in enumerate(zip(corners, blocks, strict=True)):
            sketch.rectangle(corner, 46, 46, PLAIN)
            sketch.text((corner[0], corner[1] - 11), [f"q{device}"], "#000")
            sketch.rectangle((corner[0], corner[1] + 10), 38, 19, COLOURS[block])
            sketch.text((corner[0], corner[1] + 10), [f"kv{block}"], "#000")
            if step + 1 < len(held):
                receiver = corners[list(held[step + 1]).index(block)]
                sketch.arrow(_towards(corner, receiver), _towards(receiver, corner))
            for column in range(len(blocks)):
                earlier = "#aab0b8" if column in held[:step, device] else None
                fill = COLOURS[column] if column == block else earlier
                sketch.rectangle((58.5 + 11 * column, 78.5 + 11 * device), 9, 9, fill)
        sketches.append(sketch)
    return Diagram(*sketches)


def _towards(start: Point, end: Point) -> Point:
    """The point just outside the device at `start`, on the way to `end`."""
    part = 27 / math.dist(start, end)
    return start[0] + part * (end[0] - start[0]), start[1] + part * (end[1] - start[1])
