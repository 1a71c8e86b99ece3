"""`draw`, and the forms that its result takes: in a notebook, in a terminal and in a file."""

import base64
import html
import os
from collections.abc import Sequence
from pathlib import Path

from shardwise.analysis.draw.blocks import Blocks, Drawable, find_blocks, list_devices
from shardwise.analysis.draw.svg import GREY, Picture, pictures
from shardwise.analysis.text import printable


def draw(*arrays_or_shardings: Drawable, titles: str | Sequence[str] | None = None) -> "Drawing":
    """Shows which device holds which block.

    A block has its device's colour and number. One that several devices hold is grey, with a chip
    for each of them. The edges give each dimension's size and the mesh axes that split it. Like
    `jax.debug.visualize_array_sharding`, but for any rank, and for several arrays side by side.

    Three dimensions are drawn as a box. Of four or more, the whole ones are left out. Lengths are
    not to scale, colours repeat after eight devices, and blocks too small for a number have none.

    Args:
        *arrays_or_shardings: JAX arrays, `ShapeDtypeStruct` objects with a sharding, shardings or
            `Format` objects. No data is read or moved. On an abstract mesh, devices are numbered
            in row-major order.
        titles: A title for each. A control character is shown as its escape.

    Returns:
        A drawing. It is a picture as the last expression of a notebook cell, and text when printed.
        Its `save(path)` writes an SVG file.

    Example:
        >>> mesh = jax.make_mesh((2, 4), ("x", "y"))
        >>> print(sw.draw(jax.device_put(jnp.ones((16, 32)), NamedSharding(mesh, P("x", "y")))))
        16×32 P('x', 'y'): 8 blocks of 8×8
        +---+---+---+---+
        | 0 | 1 | 2 | 3 |
        +---+---+---+---+
        | 4 | 5 | 6 | 7 |
        +---+---+---+---+
    """
    count = len(arrays_or_shardings)
    if not count:
        raise TypeError("draw needs at least one array or sharding.")
    titles = [""] * count if titles is None else [titles] if isinstance(titles, str) else titles
    if len(titles) != count:
        raise ValueError(f"draw needs one title for each array, but got {len(titles)} for {count}.")
    arrays = []
    for index, value in enumerate(arrays_or_shardings):
        try:
            arrays.append(find_blocks(value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot draw argument {index}: {error}") from None
    return Drawing(arrays, [printable(str(title)) for title in titles])


class Drawing:
    """What `draw` returns."""

    def __init__(self, arrays: list[Blocks], titles: list[str]) -> None:
        self._arrays = arrays
        self._titles = titles

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture to a file, whose name must end in `.svg`."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"A drawing is saved as SVG, so {os.fspath(path)!r} must end in .svg.")
        parts, left, height = [], 0, 0
        for title, blocks, image in self._panels():
            lines = [title, blocks.heading(), blocks.summary()]
            width = max(image.width, 8 * max(map(len, lines))) + 24
            for line, y in zip(lines, (16, 34, 60 + image.height), strict=True):
                parts.append(f'<text x="{left + width // 2}" y="{y}">{html.escape(line)}</text>')
            corner = f"{left + (width - image.width) // 2} 44"
            parts.append(f'<g transform="translate({corner})">{image.svg}</g>')
            left, height = left + width, max(height, 68 + image.height)
        Path(path).write_text(
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{height}" '
            f'font-family="Helvetica,Arial,sans-serif" font-size="14" fill="{GREY}" '
            f'text-anchor="middle">{"".join(parts)}</svg>\n',
            encoding="utf-8",
        )

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._titles, self._arrays))

    def _repr_html_(self) -> str:
        panels = [_as_html(*panel) for panel in self._panels()]
        if len(panels) == 4:  # so that they wrap as two and two, and not as three and one
            pair = '<div style="display:inline-block;vertical-align:top">{}{}</div>'
            panels = [pair.format(*panels[:2]), pair.format(*panels[2:])]
        return f'<div class="shardwise-drawing">{"".join(panels)}</div>'

    def _panels(self) -> list[tuple[str, Blocks, Picture]]:
        return list(zip(self._titles, self._arrays, pictures(self._arrays), strict=True))


def _as_html(title: str, blocks: Blocks, image: Picture) -> str:
    """An inline block, so that panels wrap on a phone. An image, since viewers strip inline SVG."""
    source = base64.b64encode(image.svg.encode()).decode()
    heading, summary = html.escape(blocks.heading()), html.escape(blocks.summary())
    return (
        '<div style="display:inline-block;vertical-align:top;text-align:center;'
        'margin:6px 8px;max-width:100%">'
        f'<div style="font-weight:bold">{html.escape(title)}</div>'
        f'<div style="font-family:monospace;font-size:12px;margin-bottom:6px">{heading}</div>'
        # The class keeps Sphinx themes from dimming the image on a dark page.
        f'<img class="dark-light" style="max-width:100%" width="{image.width}" '
        f'alt="{heading}: {summary}" src="data:image/svg+xml;base64,{source}">'
        f'<div style="font-size:12px">{summary}</div></div>'
    )


def _as_text(title: str, blocks: Blocks) -> str:
    """Device numbers in a grid of the last two dimensions, or else a line for each block."""
    lines = [": ".join(filter(None, [title, blocks.heading(), blocks.summary()]))]
    labels = {position: list_devices(ids) for position, ids in blocks.device_ids.items()}
    columns = blocks.dimensions[-1].ways if blocks.dimensions else 1
    width = max(map(len, labels.values()))
    if len(blocks.dimensions) > 2 or columns * (width + 3) > 100:
        lines += [f"  block {list(position)} on {label}" for position, label in labels.items()]
        return "\n".join(lines)
    cells = [label.center(width + 2) for label in labels.values()]
    rule = "+" + ("-" * (width + 2) + "+") * columns
    for start in range(0, len(cells), columns):
        lines += [rule, f"|{'|'.join(cells[start : start + columns])}|"]
    return "\n".join([*lines, rule])
