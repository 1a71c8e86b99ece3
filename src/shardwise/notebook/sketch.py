"""Boxes, arrows and labels as SVG, in colours that read on a light page and on a dark one."""

import base64
import html
import math
from collections.abc import Sequence

from shardwise.analysis.draw.svg import GREY

# Black text on an opaque, pale fill is the same in both themes.
PLAIN, BLUE, GREEN, ORANGE = "#dfe3e8", "#b5ddf5", "#b3e2d0", "#f7d9a0"
LINE = 17  # the distance between lines of text

Point = tuple[float, float]


class Sketch:
    """One SVG image. In a line of text, `*` first makes it bold, and `` ` `` first monospaced."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.texts: list[str] = []
        self._elements: list[str] = []

    def rectangle(self, centre: Point, width: float, height: float, fill: str | None) -> None:
        """With no fill, a dashed outline."""
        paint = f'fill="{fill}"' if fill else f'fill="none" stroke="{GREY}" stroke-dasharray="3 2"'
        self._elements.append(
            f'<rect x="{centre[0] - width / 2:g}" y="{centre[1] - height / 2:g}" width="{width:g}" '
            f'height="{height:g}" rx="{min(6, height / 6):g}" {paint}/>'
        )

    def text(self, centre: Point, lines: Sequence[str], colour: str = GREY) -> None:
        styles = {"*": ' font-weight="bold"', "`": ' font-family="Menlo,Consolas,monospace"'}
        for index, line in enumerate(lines):
            style = styles.get(line[:1], "")
            self.texts.append(line[1:] if style else line)
            y = centre[1] + LINE * (index - (len(lines) - 1) / 2)
            self._elements.append(
                f'<text x="{centre[0]:g}" y="{y:g}" dy=".35em" fill="{colour}"{style}>'
                f"{html.escape(self.texts[-1])}</text>"
            )

    def box(self, centre: Point, width: float, lines: Sequence[str], fill: str | None) -> None:
        self.rectangle(centre, width, LINE * len(lines) + 8, fill)
        self.text(centre, lines, "#000" if fill else GREY)

    def arrow(self, start: Point, end: Point) -> None:
        across, down = end[0] - start[0], end[1] - start[1]
        length, angle = math.hypot(across, down), math.degrees(math.atan2(down, across))
        self._elements.append(
            f'<path d="M0 0H{length - 6:.1f}v-3l6 3l-6 3v-3" fill="{GREY}" stroke="{GREY}" '
            f'stroke-width="1.3" transform="translate({start[0]:g} {start[1]:g}) '
            f'rotate({angle:.1f})"/>'
        )

    def svg(self) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self.width} {self.height}" '
            'font-family="Helvetica,Arial,sans-serif" font-size="13" text-anchor="middle">'
            f"{''.join(self._elements)}</svg>"
        )


class Diagram:
    """Sketches side by side, which wrap on a phone. Printed, it is their labels."""

    def __init__(self, *sketches: Sketch) -> None:
        self._sketches = sketches

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(sketch.texts) for sketch in self._sketches)

    def _repr_html_(self) -> str:
        images = "".join(
            # The class keeps Sphinx themes from dimming the image on a dark page.
            f'<img class="dark-light" style="max-width:98%;margin:4px 1%" '
            f'width="{round(sketch.width * 1.12)}" alt="{html.escape("; ".join(sketch.texts))}" '
            f'src="data:image/svg+xml;base64,{base64.b64encode(sketch.svg().encode()).decode()}">'
            for sketch in self._sketches
        )
        return f'<div class="shardwise-drawing">{images}</div>'
