"""Draws the checked tensor as HTML: the neighbours of a bad element, images of slices, and a histogram."""

import base64
import io
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

from .. import Finding
from ..picture import BAD, SHADES, Bar, Picture, Plane
from .neighbours import Element, around, place, plane_at, slice_name
from .safe import escape, one_line
from .style import BAD_LOOK, BLUE, GREY, MONO, NO_MATH, QUIET, RED, SMALL, WRAPPING, element, table_of, tint
from .words import counted, number, position

_STRIP_WIDTH = 720  # in pixels, roughly
_INDEX = "font-size:10px;opacity:0.6;font-weight:normal"
_BAR_HEIGHT = 56
_LEAST_BAR_HEIGHT = 5  # so that one element in a million shows

_HATCH, _CURSOR, _CLEAR = range(BAD + 1, BAD + 4)
_PALETTE = [
    *((84, 132, 196, 40 + shade * 160 // (SHADES - 1)) for shade in range(SHADES)),
    (128, 128, 128, 12),  # ignored
    (235, 45, 40, 255),  # bad
    (255, 205, 200, 255),  # stripes across the bad cells, which set them apart without colour
    (255, 176, 0, 255),  # the cursor
    (0, 0, 0, 0),  # clear
]
_MAX_SIDE = 512
_MAX_RINGS = 24
_MARGIN = 5  # room for a ring around a cell at the edge


def figure(finding: Finding, picture: Picture) -> str:
    """Draws the first bad position and the histogram, which the report itself shows with no kernel behind it."""
    at = finding.bad_positions[0] if finding.bad_positions else []
    return element("div", WRAPPING, _position_panels(finding, picture, at, explored=False) + _histogram(picture.bars))


def explored(finding: Finding, at: Sequence[int] | None, plane: Plane | None = None) -> str:
    """Draws what the widget shows: one bad position in its slice, or else a slice alone."""
    if (picture := finding.picture) is None:
        return ""
    panels = _image(finding, picture, plane) if at is None else _position_panels(finding, picture, at, explored=True)
    # The grid keeps a wide table from stretching the widgets around it.
    style = "display:grid;grid-template-columns:minmax(0,1fr);line-height:1.4;color:inherit"
    return element("div", style, element("div", WRAPPING, panels), f'class="cudadoc-explored {NO_MATH}"')


def _position_panels(finding: Finding, picture: Picture, at: Sequence[int], explored: bool) -> str:
    """Draws the neighbours of a position, and an image of its slice if they leave out a part of that slice."""
    rows, column = around(picture, at), place(picture, at)[1]
    if len(rows) == 1:  # as many of the nearest as fit on one line
        letters = [max(len(it.text) + 1, len(it.token or "") + 1, len(str(it.column))) for it in rows[0]]
        nearest = sorted(rows[0], key=lambda it: abs(it.column - column))
        rows = [sorted(nearest[: max(1, _STRIP_WIDTH * len(letters) // sum(max(25, 7 * n + 7) for n in letters))])]
    shown = sum(map(len, rows))
    needs_image = picture.kind == "mask" or shown < math.prod(_sizes(picture))
    image = _image(finding, picture, plane_at(picture, at), at if explored else None) if needs_image else ""
    if not rows:
        return element("div", QUIET, "The report is too small to hold the neighbours of this one.") * explored + image
    name = _name(finding)
    caption = f"All of {name}" if shown == math.prod(picture.shape) else f"Around {name}{position(at)}"
    style = f"{MONO};{SMALL};text-align:center;white-space:pre;padding:2px;overflow-x:auto"
    if rows[1:] and 2 * column > rows[0][0].column + rows[0][-1].column:
        style += ";direction:rtl"  # a grid that is too wide starts scrolled to the end nearer to the bad element
    neighbours = _panel(caption, element("div", style, _grid(rows, at) if rows[1:] else _strip(rows[0], at)))
    return image + neighbours if picture.kind == "mask" else neighbours + image


def _panel(caption: str, content: str) -> str:
    title = element("div", f"{SMALL};{QUIET};margin-bottom:3px", escape(caption))
    return element("div", "margin:10px 20px 0 0;max-width:100%;overflow-x:auto", title + content)


def _name(finding: Finding) -> str:
    name = one_line(finding.tensors[0].name, 60) if finding.tensors else "values"
    return {"step": f"steps in {name}", "row_total": f"largest of {name}"}.get(finding.valid.kind, name)


def _sizes(picture: Picture) -> tuple[int, int]:
    height, width = place(picture, picture.shape)
    return max(1, height), max(1, width)


def _image(finding: Finding, picture: Picture, plane: Plane | None, at: Sequence[int] | None = None) -> str:
    """Draws a slice as a PNG, the only kind of image that every front end keeps. The cell of `at` gets a frame."""
    if plane is None or not (cells := _cells_of(plane)):
        return ""
    from PIL import Image, ImageDraw, ImageOps  # most reports have no image

    rows, columns = _sizes(picture)
    width, height = min(360, 18 * columns), max(18, min(112, 9 * rows))
    if picture.kind == "mask":
        width, height = (160 * size // max(rows, columns) for size in (columns, rows))
    # Enlarged here, because the style that asks for sharp pixels does not survive in untrusted notebooks.
    across, down = max(1, round(width / plane.width)), max(1, round(height / plane.height))
    image = Image.frombytes("L", (plane.width, plane.height), cells).point(lambda cell: min(cell, BAD))
    image = image.resize((plane.width * across, plane.height * down), Image.Resampling.NEAREST)
    image = ImageOps.expand(image, _MARGIN, _CLEAR)
    _set_bad_cells_apart(image, are_small=min(across, down) < 8 and cells.count(BAD) <= _MAX_RINGS)
    row, column = place(picture, at or [])
    if at is not None and 0 <= row < rows and 0 <= column < columns:
        left, top = column // math.ceil(columns / plane.width) * across, row // math.ceil(rows / plane.height) * down
        box = left, top, left + across + 2 * _MARGIN - 1, top + down + 2 * _MARGIN - 1
        ImageDraw.Draw(image).rectangle(box, outline=_CURSOR, width=2)
    image.putpalette([channel for colour in _PALETTE for channel in colour], "RGBA")
    image.save(png := io.BytesIO(), "PNG")
    whole = math.prod(picture.shape) == rows * columns
    name = f"All of {_name(finding)}" if whole else _name(finding) + slice_name(picture, plane.corner)
    caption = f"{name}: {plane.bad_count:,} bad" if plane.bad_count else f"{name}: all valid"
    uri = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    style = "max-width:100%;height:auto;margin:0;display:block;background:transparent"
    return _panel(caption, f'<img src="{uri}" alt="{escape(caption)}" width="{image.width}" style="{style}">')


def _cells_of(plane: Plane) -> bytes:
    """Unpacks a plane. A damaged one has no cells."""
    size = plane.width * plane.height if 0 < plane.width <= _MAX_SIDE and 0 < plane.height <= _MAX_SIDE else 0
    try:
        cells = zlib.decompressobj().decompress(base64.b64decode(plane.cells), size + 1)
    except (ValueError, zlib.error):
        return b""
    return cells if len(cells) == size else b""


def _set_bad_cells_apart(image: Any, are_small: bool) -> None:
    """Draws a ring around each group of a few small bad cells, or else stripes across them."""
    from PIL import Image, ImageChops, ImageDraw, ImageFilter

    if are_small:
        bad = image.point(lambda cell: 255 * (cell == BAD))
        outer, inner = (bad.filter(ImageFilter.BoxBlur(n)).point(lambda near: 255 * (near > 0)) for n in (_MARGIN, 3))
        image.paste(BAD, mask=ImageChops.subtract(outer, inner))
    else:
        stripes = Image.new("1", image.size)
        for x in range(0, image.width + image.height, 6):
            ImageDraw.Draw(stripes).line((x, 0, 0, x), 1)
        image.paste(image.point(lambda cell: _HATCH if cell == BAD else cell), mask=stripes)


def _cell(tag: str, item: Element, at: Sequence[int], style: str = "") -> str:
    content = escape(item.text)
    if item.token is not None:  # its white space is made visible, or it would leave the cell blank
        token = (item.token if item.token.strip() else item.token.replace(" ", "\N{OPEN BOX}")).replace("\t", r"\t")
        content = escape(one_line(token, 40) or " ") + element("div", _INDEX, content)
    if item.bad:
        content = f"<b>{content}</b>"  # for readers that drop every style
    style += f"padding:3px 5px;border-radius:3px;{BAD_LOOK if item.bad else tint(GREY, 0.1)}"
    outline = f";outline:2px solid rgb({RED})" if item.position == list(at) else ""
    return element(tag, style + outline, content, f'title="{position(item.position)}"')


def _strip(row: list[Element], at: Sequence[int]) -> str:
    cells = (element("div", f"{_INDEX};padding:0 3px", str(item.column)) + _cell("div", item, at) for item in row)
    return element("div", WRAPPING, "".join(element("div", "margin:0 3px 3px 0;min-width:22px", it) for it in cells))


def _grid(rows: list[list[Element]], at: Sequence[int]) -> str:
    def index(label: int | str) -> str:
        return element("th", f"{_INDEX};padding:0 4px;border:none;text-align:center", str(label))

    style = "text-align:center;border:none;white-space:pre;"
    lines = [[index(row[0].row), *(_cell("td", item, at, style) for item in row)] for row in rows]
    header = [index(""), *(index(item.column) for item in rows[0])]
    return table_of([header, *lines], "border-collapse:separate;border-spacing:2px;direction:ltr;margin-right:auto")


def _histogram(bars: list[Bar]) -> str:
    counts = [bar.count for bar in bars if bar.count > 0]
    if len(bars) < 2 or not counts:  # one bar says nothing that the report has not
        return ""
    is_logarithmic = max(counts) > 50 * min(counts)
    scale: Any = math.log if is_logarithmic else float
    heights = {n: max(_LEAST_BAR_HEIGHT, round(_BAR_HEIGHT * scale(n) / scale(max(counts)))) for n in counts}
    groups = itertools.groupby(bars, lambda bar: (bar.state, bar.low in ("nan", "inf", "-inf") and bar.low))
    content = "".join(_bar_group(list(group), heights) for _, group in groups)
    caption = "How often each value occurs (log scale)" if is_logarithmic else "How often each value occurs"
    return _panel(caption, element("div", f"{WRAPPING};{SMALL}", content))


def _bar_group(bars: list[Bar], heights: dict[int, int]) -> str:
    state, total = bars[0].state, sum(bar.count for bar in bars)
    colour = {"valid": BLUE, "bad": RED}.get(state, GREY)
    width = max(3, min(14, (60 if state == "bad" else 140) // len(bars)))
    look = f"width:{width}px;margin:0 1px 1px 0;{tint(colour, 0.95 if state == 'bad' else 0.65)}"
    columns = ""
    for bar in bars:
        title = f'title="{escape(_span(bar.low, bar.high))}: {counted(bar.count, "element")}"'
        columns += element("div", f"height:{heights.get(bar.count, 0)}px;{look}", "", title)
    layout = f"display:flex;align-items:flex-end;justify-content:center;height:{_BAR_HEIGHT}px"
    label = f"<div>{escape(_span(bars[0].low, bars[-1].high))}</div>"
    count = element("div", "font-weight:bold" if state == "bad" else QUIET, escape(f"{total:,} {one_line(state, 12)}"))
    axis = element("div", f"border-top:2px solid rgba({colour},0.8);padding-top:2px;white-space:nowrap", label + count)
    return element("div", "margin-right:12px;text-align:center", element("div", layout, columns) + axis)


def _span(low: str, high: str) -> str:
    return number(low) if low == high else f"{number(low)} to {number(high)}"
