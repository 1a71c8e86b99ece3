"""What `explain` returns, and how it shows in a terminal and in a notebook."""

import textwrap
from dataclasses import dataclass, field
from html import escape
from itertools import groupby

from shardwise.analysis.text import printable


@dataclass(frozen=True)
class Collective:
    """One collective of a compiled program.

    Attributes:
        kind: `"all-gather"`, `"all-reduce"`, `"reduce-scatter"`, `"all-to-all"` or
            `"collective-permute"`. On a GPU also `"send"`, which stands for its `recv` too,
            `"collective-broadcast"` and `"ragged-all-to-all"`. A rarer kind has XLA's name for it.
        axes: The mesh axes that it runs along, in mesh order. An axis that it spans only in part
            appears as `"part of y"`. `None` if they cannot be told.
        bytes: The bytes that one device sends in one execution, by the ring model. `None` if they
            cannot be told.
        count: How often the loops around it run it. `None` if that is decided at run time.
        source: The line of your code that it comes from, after its file name and line number
            unless it is in a notebook. `None` if XLA kept no line.
        reason: Why it is there, in words that may change between releases.
    """

    kind: str
    axes: tuple[str, ...] | None
    bytes: int | None
    count: int | None
    source: str | None
    reason: str
    _known_count: int = field(default=1, repr=False)  # with each loop of unknown length run once


@dataclass(frozen=True, repr=False)
class Report:
    """The collectives of a compiled program. Print it, or leave it last in a notebook cell.

    Attributes:
        collectives: A `Collective` for each, in program order.
    """

    collectives: list[Collective]

    @property
    def bytes(self) -> int:
        """The bytes that one device sends in all, which is the sum of `bytes` times `count`.

        A loop of unknown length counts as one pass, and every branch of a conditional counts.
        A collective of unknown size adds nothing.
        """
        return sum((c.bytes or 0) * (c.count or c._known_count) for c in self.collectives)

    @property
    def kinds(self) -> list[str]:
        """The kind of each collective, in program order."""
        return [collective.kind for collective in self.collectives]

    def __repr__(self) -> str:
        if not self.collectives:
            return self._summary()
        rows = [_HEADINGS, *map(_cells, self.collectives)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *lines = (
            f"{kind:<{widths[0]}}  {axes:<{widths[1]}}  {size:>{widths[2]}}  {count:>{widths[3]}}"
            for kind, axes, size, count in rows
        )
        text = [header]
        for group in self._groups():
            collective = group[0]
            text += [lines.pop(0) for _ in group]
            text += textwrap.wrap(
                printable(collective.reason), 72, initial_indent="    ", subsequent_indent="      "
            )
            if collective.source:
                text.append(f"    > {collective.source}")
        return "\n".join([*text, self._summary()])

    def _repr_html_(self) -> str:
        if not self.collectives:
            return f"<p>{self._summary()}</p>"
        # The prose has a row to itself, so that the table fits a phone. Colours are inherited.
        rows = [_html_row("th", _HEADINGS)]
        for group in self._groups():
            collective = group[0]
            note = escape(printable(collective.reason))
            if collective.source:
                note += f'<br><code style="{_CODE}">{escape(collective.source)}</code>'
            rows += [_html_row("td", _cells(member)) for member in group]
            rows.append(f'<tr style="{_ROW}"><td colspan="4" style="{_NOTE}">{note}</td></tr>')
        rows.append(
            f'<tr style="{_ROW}"><td colspan="4" style="{_CELL};text-align:left">'
            f"{self._summary()}</td></tr>"
        )
        return "\n".join([f'<table class="shardwise-report" style="{_TABLE}">', *rows, "</table>"])

    def _groups(self) -> list[list[Collective]]:
        """Neighbours with the same reason and source, which are shown once, below the last."""
        return [
            list(group) for _, group in groupby(self.collectives, lambda c: (c.reason, c.source))
        ]

    def _summary(self) -> str:
        n = len(self.collectives)
        if n == 0:
            return "No collectives."
        summary = f"{n} collective{'s' * (n > 1)}: each device sends {self.bytes:,} bytes"
        if any(c.bytes is None or c.count is None for c in self.collectives):
            return f"{summary}, as far as is known."
        return f"{summary}."


_HEADINGS = ("collective", "axes", "bytes", "count")
_TABLE = "border-collapse:collapse;table-layout:auto;width:100%;max-width:40em;color:inherit"
_ROW = "background:none;border:0"
_CELL = "padding:.35em .5em .1em;border:0;border-top:1px solid #8886"
_NOTE = "padding:0 .5em .45em 1.5em;border:0;text-align:left;white-space:normal"
_CODE = "white-space:pre-wrap;overflow-wrap:anywhere;color:inherit;background:#8882;border:0"


def _cells(collective: Collective) -> tuple[str, str, str, str]:
    return (
        collective.kind,
        "?" if collective.axes is None else printable(", ".join(collective.axes)) or "none",
        "?" if collective.bytes is None else f"{collective.bytes:,}",
        "?" if collective.count is None else f"{collective.count:,}",
    )


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    styles = ("left;font-weight:600", "left", "right", "right")
    row = "".join(
        f'<{tag} style="{_CELL};text-align:{style}">{escape(cell)}</{tag}>'
        for cell, style in zip(cells, styles, strict=True)
    )
    return f'<tr style="{_ROW}">{row}</tr>'
