"""One array's blocks as SVG: a strip, a grid, or a box seen from the front, the top and the right.

The three directions of a picture are down, across and deep. A flat picture is a box of no depth.
"""

import dataclasses
import html
import itertools
import math
from collections.abc import Sequence

import numpy as np

from shardwise.analysis.draw.blocks import Blocks, Position, list_devices

# Okabe and Ito's palette for colour-blind readers. Wine replaces its black, for dark pages.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7", "#882255")
GREY = "#7b7b7b"  # about as far from a white page as from a black one
_REPLICATED = "#dfe3e8"  # a block that several devices hold

_DOWN, _ACROSS, _DEEP = range(3)
_ON_PAGE = np.array([[0, 1], [1, 0], [0.76, -0.65]])  # (x, y) of a step in each direction
_FRONT, _TOP, _SIDE = (_DOWN, _ACROSS), (_DEEP, _ACROSS), (_DEEP, _DOWN)
_SHADES = {_FRONT: 0.0, _TOP: 0.22, _SIDE: -0.16}

_GAP = 3
_LONGEST = 480  # beyond this, blocks shrink and lose their labels
_MOST_CHIPS = 16
_LETTER = 7  # the width of a character, near enough

View = tuple[tuple[int, ...], ...]  # for each direction, the dimensions that run along it


@dataclasses.dataclass(frozen=True)
class Picture:
    svg: str
    width: int
    height: int


@dataclasses.dataclass
class _Layout:
    blocks: Blocks
    view: View
    ways: np.ndarray  # blocks in each direction
    lengths: np.ndarray  # of the whole array in each direction
    face: tuple[int, int]  # where the labels go
    columns: int  # of chips in a label, or 0 if no label fits

    def edge(self, direction: int) -> tuple[object, ...]:
        """Equal for the edges of neighbouring pictures that should be equally long."""
        sizes = [self.blocks.dimensions[d].size for d in self.view[direction]]
        return direction, bool(self.view[_DEEP]), *sizes


def pictures(arrays: Sequence[Blocks]) -> list[Picture]:
    """Draws arrays on one scale, so that an array keeps its outline when its sharding changes."""
    views = [_choose_view(blocks, arrays) for blocks in arrays]
    shown = list(zip(arrays, views, strict=True))
    sizes = [blocks.dimensions[d].size or 1 for blocks, view in shown for ds in view for d in ds]
    layouts = [_lay_out(blocks, view, max(sizes, default=1)) for blocks, view in shown]
    for one, other, direction in itertools.product(layouts, layouts, range(3)):
        if one.edge(direction) == other.edge(direction):
            one.lengths[direction] = max(one.lengths[direction], other.lengths[direction])
    return [_paint(layout) for layout in layouts]


def _choose_view(blocks: Blocks, arrays: Sequence[Blocks]) -> View:
    """Beyond three dimensions, shows those that are split here or in a neighbouring picture."""
    rank = len(blocks.dimensions)
    if rank < 2:
        return (), tuple(range(rank)), ()
    shown = list(range(rank))
    if rank > 3:
        shown = _split([other for other in arrays if len(other.dimensions) == rank])
        shown = shown if len(shown) <= 3 else _split([blocks])
        whole = [d for d in range(rank) if d not in shown]
        shown = sorted(shown + whole[: max(0, 2 - len(shown))])
    if len(shown) == 2:
        return (shown[0],), (shown[1],), ()
    return tuple(shown[:-2]), (shown[-2],), (shown[-1],)


def _split(arrays: Sequence[Blocks]) -> list[int]:
    return sorted({i for a in arrays for i, d in enumerate(a.dimensions) if d.ways > 1})


def _lay_out(blocks: Blocks, view: View, largest: int) -> _Layout:
    ways = np.array([math.prod(blocks.dimensions[d].ways for d in dims) for dims in view])
    # Labels go on a face that every block shows.
    face = _FRONT if ways[_DEEP] == 1 else _SIDE if ways[_ACROSS] == 1 else _TOP

    # Lengths grow with the root of the size, so that a 4096×64 array is more than a line.
    sizes = [math.prod(blocks.dimensions[d].size or largest for d in dims) for dims in view]
    scale = np.sqrt(np.array(sizes) / largest)
    if view[_DEEP]:
        lengths = np.clip(scale * (128, 128, 84), (72, 104, 56), (128, 128, 84))
    else:
        lengths = np.array([*np.clip(scale[:2] * 160, 56, 160), 0])
        lengths[:2] = np.where([bool(dims) for dims in view[:2]], lengths[:2], 36)

    copies = len(next(iter(blocks.device_ids.values())))
    chips = copies if copies <= _MOST_CHIPS else 1
    letters = max(len(word) for ids in blocks.device_ids.values() for word in _device_labels(ids))
    width = letters * _LETTER + 4
    deep = 21 if face == _TOP else max(16, width * 1.3)
    pitch = np.array([17, max(16, width), deep] if copies == 1 else [19, max(19, width), 26])

    def with_labels(columns: int) -> np.ndarray:
        needed = np.zeros(3)
        needed[list(face)] = pitch[list(face)] * (-(-chips // columns), columns) + 7 * (copies > 1)
        return np.maximum(lengths, needed * ways)

    # The least growth, then rows of four, which are easy to count.
    choices = [n for n in range(1, chips + 1) if chips % n == 0 or n == 4]
    columns = min(choices, key=lambda n: (round(with_labels(n).sum()), abs(n - 4)))
    if with_labels(columns).max() > _LONGEST:
        return _Layout(blocks, view, ways, lengths * 1.5, face, 0)
    return _Layout(blocks, view, ways, with_labels(columns), face, columns)


def _paint(layout: _Layout) -> Picture:
    blocks, view, ways = layout.blocks, layout.view, layout.ways
    stride = layout.lengths / ways
    size = stride - np.minimum(_GAP, stride / 5)
    if layout.face == _TOP and ways[_DOWN] > 1:  # lift the layers apart, or they would hide blocks
        size[_DOWN] = min(size[_DOWN], 24)
        stride[_DOWN] = size[_DOWN] - _ON_PAGE[_DEEP, 1] * layout.lengths[_DEEP] + 2 * _GAP

    canvas = _Canvas()
    places = {position: _place(blocks, view, position) for position in blocks.device_ids}
    back_to_front = sorted(places, key=lambda p: (-places[p][2], -places[p][0], places[p][1]))
    for position in back_to_front:
        ids, corner = blocks.device_ids[position], places[position] * stride
        filled = [math.prod(blocks.dimensions[d].filled(position[d]) for d in ds) for ds in view]
        padded = min(filled) < 1
        colour = _colour(ids[0]) if len(ids) == 1 else _REPLICATED
        for side in (_FRONT, _TOP, _SIDE) if view[_DEEP] else (_FRONT,):
            if padded:
                canvas.polygon(_face(corner, size, side), "none")
            if min(filled) > 0:
                canvas.polygon(_face(corner, size * filled, side), _shade(colour, _SHADES[side]))
        if layout.columns:
            centre = _face(corner, size, layout.face).mean(axis=0)
            _label(canvas, layout, ids, centre, on_own_colour=len(ids) == 1 and not padded)
    _name_dimensions(canvas, blocks, view, (ways - 1) * stride + size)
    return canvas.finish()


def _place(blocks: Blocks, view: View, position: Position) -> np.ndarray:
    place = np.zeros(3, int)
    for direction, dims in enumerate(view):
        for d in dims:
            place[direction] = place[direction] * blocks.dimensions[d].ways + position[d]
    return place


def _face(corner: np.ndarray, size: np.ndarray, face: tuple[int, int]) -> np.ndarray:
    """The four points on the page of one face of a box."""
    edges = np.diag(size)
    start = corner + edges[_ACROSS] if face == _SIDE else corner
    u, v = edges[list(face)]
    return np.array([start, start + u, start + u + v, start + v]) @ _ON_PAGE


def _device_labels(ids: tuple[int, ...]) -> list[str]:
    if len(ids) <= _MOST_CHIPS:
        return [str(device) for device in ids]
    text = list_devices(ids)
    return [text if len(text) < 16 else f"{ids[0]} and {len(ids) - 1} more"]


def _label(
    canvas: "_Canvas",
    layout: _Layout,
    ids: tuple[int, ...],
    centre: np.ndarray,
    on_own_colour: bool,
) -> None:
    """Labels a block with its one device's number, or with a coloured chip for each device."""
    words, columns = _device_labels(ids), layout.columns
    if on_own_colour or len(words) < len(ids):
        canvas.text(
            centre, words[0], _text_colour(_colour(ids[0]) if on_own_colour else _REPLICATED)
        )
        return
    width = max(17, len(words[-1]) * _LETTER + 2)
    steps = (_ON_PAGE * [[19], [width + 2], [26]])[list(layout.face)]
    middle = np.array([(len(ids) - 1) // columns, columns - 1]) / 2
    for index, device in enumerate(ids):
        point = centre + (divmod(index, columns) - middle) @ steps
        canvas.chip(point, width, _colour(device))
        canvas.text(point, str(device), _text_colour(_colour(device)))


def _name_dimensions(canvas: "_Canvas", blocks: Blocks, view: View, extent: np.ndarray) -> None:
    """Writes each dimension's size and mesh axes along an edge that runs its way."""
    height, width, depth = extent
    middles = np.array([[height / 2, 0, 0], [height, width / 2, 0], [height, width, depth / 2]])
    offsets, angles = np.array([[-11, 0], [0, 12], [13, 7]]), (-90, 0, -40.5)
    for direction, dims in enumerate(view):
        for line, d in enumerate(reversed(dims)):
            prefix = f"dim {d}: " if len(blocks.dimensions) > 2 else ""
            point = middles[direction] @ _ON_PAGE + offsets[direction] * (1 + 1.4 * line)
            text = prefix + str(blocks.dimensions[d])
            if direction != _ACROSS:  # a label longer than its edge slides away from the others
                overhang = max(0, len(text) * 5.8 - extent[direction]) / 2
                point += _ON_PAGE[direction] * (overhang if direction == _DEEP else -overhang)
            canvas.text(point, text, GREY, angles[direction])


def _colour(device: int) -> str:
    return COLOURS[device % len(COLOURS)]


def _text_colour(background: str) -> str:
    brightness = np.dot(list(bytes.fromhex(background[1:])), (0.3, 0.59, 0.11))
    return "#000" if brightness > 100 else "#fff"


def _shade(colour: str, amount: float) -> str:
    """Mixes in white, or black for a negative amount."""
    channels, target = bytes.fromhex(colour[1:]), 255 * (amount > 0)
    return "#" + bytes(round(c + (target - c) * abs(amount)) for c in channels).hex()


def _number(value: float) -> str:
    # The offset keeps a tie from rounding one way on one CPU and the other way on the next.
    return f"{round(float(value) + 1e-4, 1):g}"


class _Canvas:
    """SVG elements, and the points that the picture must be large enough to hold."""

    def __init__(self) -> None:
        self.elements: list[str] = []
        self.points: list[np.ndarray] = []

    def polygon(self, points: np.ndarray, fill: str) -> None:
        self.points.extend(points)
        corners = " ".join(f"{_number(x)},{_number(y)}" for x, y in points)
        edge = f'"{GREY}" stroke-dasharray="3 2"' if fill == "none" else f'"{_shade(fill, -0.35)}"'
        self.elements.append(f'<polygon points="{corners}" fill="{fill}" stroke={edge}/>')

    def chip(self, centre: np.ndarray, width: int, fill: str) -> None:
        x, y = map(_number, centre - (width / 2, 8.5))
        self.elements.append(
            f'<rect x="{x}" y="{y}" width="{width}" height="17" rx="8.5" fill="{fill}"/>'
        )

    def text(self, centre: np.ndarray, text: str, fill: str, angle: float = 0) -> None:
        along = np.array([math.cos(math.radians(angle)), math.sin(math.radians(angle))])
        reach = abs(along) * len(text) * _LETTER / 2 + abs(along[::-1]) * 8
        self.points.extend([centre - reach, centre + reach])
        x, y = map(_number, centre)
        turn = f' transform="rotate({angle} {x} {y})"' if angle else ""
        self.elements.append(
            f'<text x="{x}" y="{y}" dy=".35em" fill="{fill}"{turn}>{html.escape(text)}</text>'
        )

    def finish(self) -> Picture:
        left, top = np.floor(np.min(self.points, axis=0) - 1.0001).astype(int)
        width, height = np.ceil(np.max(self.points, axis=0) - (left, top) + 1.0001).astype(int)
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="{left} {top} {width} {height}" font-family="Helvetica,Arial,sans-serif" '
            'font-size="13" text-anchor="middle" stroke-width=".7" stroke-linejoin="round">'
            f"{''.join(self.elements)}</svg>"
        )
        return Picture(svg, int(width), int(height))
