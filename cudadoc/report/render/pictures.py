"""Draws the checked tensor as HTML: the neighbours of a bad element, images of slices, and a histogram."""

import base64
import io
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence

from .. import Finding
from ..picture import BAD, SHADES, Bar, Picture, Plane
from .neighbours import Element, around, place, plane_at, slice_name
from .safe import escape, one_line
from .style import BLUE, GREY, MONO, NO_MATH, QUIET, RED, ROW, SMALL, TABLE, element, tint
from .words import counted, number, position

_STRIP_WIDTH = 720  # in pixels, roughly
_GOOD_LOOK = tint(GREY, 0.1)
# A border, since an underline would hide the underscores of a token.
_BAD_LOOK = f"{tint(RED, 0.26)};font-weight:bold;border-bottom:2px solid rgb({RED})"
_CURRENT_LOOK = f"{_BAD_LOOK};outline:2px solid rgb({RED})"
_INDEX = "font-size:10px;opacity:0.6;font-weight:normal"
_BAR_HEIGHT = 56
_LEAST_BAR_HEIGHT = 5  # so that one element in a million shows

_HATCH, _RING, _CURSOR, _CLEAR = range(BAD + 1, BAD + 5)
_PALETTE = [
    *((84, 132, 196, 40 + shade * 160 // (SHADES - 1)) for shade in range(SHADES)),
    (128, 128, 128, 12),  # ignored
    (235, 45, 40, 255),  # bad
    (255, 205, 200, 255),  # stripes across the bad cells, which set them apart without colour
    (235, 45, 40, 255),  # a ring around a few bad cells
    (255, 176, 0, 255),  # the cursor
    (0, 0, 0, 0),  # clear
]
_TO_CELLS = bytes(min(byte, BAD) for byte in range(256))
_MAX_SIDE = 512
_MAX_RINGS = 24
_MARGIN = 5  # room for a ring around a cell at the edge


def figure(finding: Finding, picture: Picture) -> str:
    """Draws the first bad position and the histogram, which the report itself shows with no kernel behind it."""
    at = finding.bad_positions[0] if finding.bad_positions else []
    return _side_by_side(_position_panels(finding, picture, at, explored=False) + _histogram(picture.bars))


def explored(finding: Finding, at: Sequence[int] | None, plane: Plane | None = None) -> str:
    """Draws what the widget shows: one bad position in its slice, or else a slice alone."""
    picture = finding.picture
    if picture is None:
        return ""
    panels = _image(finding, picture, plane) if at is None else _position_panels(finding, picture, at, explored=True)
    # The grid keeps a wide table from stretching the widgets around it.
    style = "display:grid;grid-template-columns:minmax(0,1fr);line-height:1.4;color:inherit"
    return element("div", style, _side_by_side(panels), f'class="cudadoc-explored {NO_MATH}"')


def _position_panels(finding: Finding, picture: Picture, at: Sequence[int], explored: bool) -> str:
    """Draws the neighbours of a position, and an image of its slice if they leave out a part of that slice."""
    rows = around(picture, at)
    if len(rows) == 1:
        rows = [_fitting(picture, rows[0], at)]
    needs_image = picture.kind == "mask" or sum(map(len, rows)) < math.prod(_sizes(picture))
    image = _image(finding, picture, plane_at(picture, at), at if explored else None) if needs_image else ""
    missing = element("div", QUIET, "The report is too small to hold the neighbours of this one.") if explored else ""
    neighbours = _neighbours(finding, picture, rows, at) if rows else missing
    return image + neighbours if picture.kind == "mask" else neighbours + image


def _side_by_side(panels: str) -> str:
    return element("div", "display:flex;flex-wrap:wrap;align-items:flex-start", panels)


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
    if plane is None:
        return ""
    rows, columns = _sizes(picture)
    if picture.kind == "mask":
        width, height = (160 * size // max(rows, columns) for size in (columns, rows))
    else:
        width, height = min(360, 18 * columns), max(18, min(112, 9 * rows))
    cursor = None
    if at is not None and plane.height > 0 and plane.width > 0:
        row, column = place(picture, at)
        cursor = row // math.ceil(rows / plane.height), column // math.ceil(columns / plane.width)
    if not (image := draw(plane, width, height, cursor)):
        return ""
    uri, width = image
    whole = math.prod(picture.shape) == rows * columns
    name = f"All of {_name(finding)}" if whole else _name(finding) + slice_name(picture, plane.corner)
    caption = f"{name}: {plane.bad_count:,} bad" if plane.bad_count else f"{name}: all valid"
    style = "max-width:100%;height:auto;margin:0;display:block;background:transparent"
    return _panel(caption, f'<img src="{uri}" alt="{escape(caption)}" width="{width}" style="{style}">')


def draw(plane: Plane, width: int, height: int, cursor: tuple[int, int] | None = None) -> tuple[str, int] | None:
    """Returns a data URI of about `width` by `height` pixels and its true width, or None if the plane is damaged.

    It is a PNG, the only kind of image that every front end keeps. The cell at `cursor` gets a frame.
    """
    if not (0 < plane.width <= _MAX_SIDE and 0 < plane.height <= _MAX_SIDE):
        return None
    try:
        cells = zlib.decompressobj().decompress(base64.b64decode(plane.cells), plane.width * plane.height)
    except (ValueError, zlib.error):
        return None
    if len(cells) != plane.width * plane.height:
        return None
    from PIL import Image, ImageDraw, ImageOps  # most reports have no image

    cells = cells.translate(_TO_CELLS)
    # Enlarged here, because the style that asks for sharp pixels does not survive in untrusted notebooks.
    across, down = max(1, round(width / plane.width)), max(1, round(height / plane.height))
    image = Image.frombytes("L", (plane.width, plane.height), cells)
    image = image.resize((plane.width * across, plane.height * down), Image.Resampling.NEAREST)
    image = ImageOps.expand(image, _MARGIN, _CLEAR)

    def frame(top: int, left: int, bottom: int, right: int, colour: int) -> None:
        box = left * across, top * down, (right + 1) * across + 2 * _MARGIN - 1, (bottom + 1) * down + 2 * _MARGIN - 1
        ImageDraw.Draw(image).rectangle(box, outline=colour, width=2)

    if min(across, down) < 8 and cells.count(BAD) <= _MAX_RINGS:
        for cluster in _clusters(cells, plane.width):
            frame(*cluster, _RING)
    else:
        stripes = Image.new("1", image.size)
        for x in range(0, image.width + image.height, 6):
            ImageDraw.Draw(stripes).line((x, 0, 0, x), 1)
        image.paste(image.point(lambda cell: _HATCH if cell == BAD else cell), mask=stripes)
    if cursor and cursor[0] < plane.height and cursor[1] < plane.width and min(cursor) >= 0:
        frame(*cursor, *cursor, _CURSOR)
    image.putpalette([channel for colour in _PALETTE for channel in colour], "RGBA")
    image.save(png := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode(), image.width


def _clusters(cells: bytes, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields the top, left, bottom and right of each group of bad cells that touch."""
    left_over = [divmod(index, width) for index, cell in enumerate(cells) if cell == BAD]
    while left_over:
        group = [left_over.pop()]
        for y, x in group:  # it grows meanwhile
            group += [(v, u) for v, u in left_over if max(abs(y - v), abs(x - u)) <= 1]
            left_over = [cell for cell in left_over if cell not in group]
        rows, columns = zip(*group, strict=True)
        yield min(rows), min(columns), max(rows), max(columns)


def _neighbours(finding: Finding, picture: Picture, rows: list[list[Element]], at: Sequence[int]) -> str:
    content = _strip(picture, rows[0], at) if len(rows) == 1 else _grid(picture, rows, at)
    whole = sum(map(len, rows)) == math.prod(picture.shape)
    caption = f"All of {_name(finding)}" if whole else f"Around {_name(finding)}{position(at)}"
    # Where a grid is too wide, it starts scrolled to the end that is nearer to the bad element.
    columns = [place(picture, item.position)[1] for item in rows[0]]
    from_right = len(rows) > 1 and place(picture, at)[1] > sum(columns) / max(1, len(columns))
    style = f"{MONO};{SMALL};text-align:center;white-space:pre;padding:2px;overflow-x:auto"
    return _panel(caption, element("div", f"{style};direction:rtl" if from_right else style, content))


def _fitting(picture: Picture, row: list[Element], at: Sequence[int]) -> list[Element]:
    """Returns as many of the elements nearest to `at` as fit on one line."""

    def width(item: Element) -> int:
        label = str(place(picture, item.position)[1])
        return max(25, 7 * max(len(item.text), len(item.token or "")) + 14, 6 * len(label) + 9)

    column, row = place(picture, at)[1], row.copy()
    while len(row) > 1 and sum(map(width, row)) > _STRIP_WIDTH:
        first, last = (place(picture, item.position)[1] for item in (row[0], row[-1]))
        row.pop(0 if column - first > last - column else -1)
    return row


def _cell(tag: str, item: Element, at: Sequence[int], style: str = "") -> str:
    content = escape(item.text)
    if item.token is not None:
        content = escape(_token(item.token)) + element("div", _INDEX, content)
    if item.bad:
        content = f"<b>{content}</b>"  # for readers that drop every style
    look = _CURRENT_LOOK if item.position == list(at) else _BAD_LOOK if item.bad else _GOOD_LOOK
    style = f"padding:3px 5px;border-radius:3px;{style}{look}"
    return element(tag, style, content, f'title="{position(item.position)}"')


def _token(text: str) -> str:
    """Makes a token's white space visible, since it would otherwise leave the cell blank."""
    text = text.replace("\t", r"\t")
    return one_line(text if text.strip() else text.replace(" ", "\N{OPEN BOX}"), 40) or " "


def _strip(picture: Picture, row: list[Element], at: Sequence[int]) -> str:
    cells = ""
    for item in row:
        label = element("div", f"{_INDEX};padding:0 3px", str(place(picture, item.position)[1]))
        cells += element("div", "margin:0 3px 3px 0;min-width:22px", label + _cell("div", item, at))
    return element("div", "display:flex;flex-wrap:wrap", cells)


def _grid(picture: Picture, rows: list[list[Element]], at: Sequence[int]) -> str:
    def index(label: int | str) -> str:
        return element("th", f"{_INDEX};padding:0 4px;border:none;text-align:center", str(label))

    lines = [index("") + "".join(index(place(picture, item.position)[1]) for item in rows[0])]
    for row in filter(None, rows):
        cells = "".join(_cell("td", item, at, "text-align:center;border:none;white-space:pre;") for item in row)
        lines.append(index(place(picture, row[0].position)[0]) + cells)
    style = f"{TABLE};border-collapse:separate;border-spacing:2px;direction:ltr;margin-right:auto"
    return element("table", style, "".join(element("tr", ROW, line) for line in lines))


def _histogram(bars: list[Bar]) -> str:
    counts = [bar.count for bar in bars if bar.count > 0]
    if len(bars) < 2 or not counts:  # one bar says nothing that the report has not
        return ""
    most = max(counts)
    logarithmic = most > 50 * min(counts)

    def height(count: int) -> int:
        if count <= 0:
            return 0
        share = math.log(count) / math.log(most) if logarithmic else count / most
        return max(_LEAST_BAR_HEIGHT, round(_BAR_HEIGHT * share))

    groups = itertools.groupby(bars, lambda bar: (bar.state, bar.low in ("nan", "inf", "-inf") and bar.low))
    content = "".join(_bar_group(list(group), height) for _, group in groups)
    caption = "How often each value occurs (log scale)" if logarithmic else "How often each value occurs"
    return _panel(caption, element("div", f"display:flex;flex-wrap:wrap;{SMALL}", content))


def _bar_group(bars: list[Bar], height: Callable[[int], int]) -> str:
    state, total = bars[0].state, sum(bar.count for bar in bars)
    colour = {"valid": BLUE, "bad": RED}.get(state, GREY)
    width = max(3, min(14, (60 if state == "bad" else 140) // len(bars)))
    look = f"width:{width}px;margin:0 1px 1px 0;{tint(colour, 0.95 if state == 'bad' else 0.65)}"
    columns = ""
    for bar in bars:
        title = f'title="{escape(_span(bar.low, bar.high))}: {counted(bar.count, "element")}"'
        columns += element("div", f"height:{height(bar.count)}px;{look}", "", title)
    layout = f"display:flex;align-items:flex-end;justify-content:center;height:{_BAR_HEIGHT}px"
    label = f"<div>{escape(_span(bars[0].low, bars[-1].high))}</div>"
    count = element("div", "font-weight:bold" if state == "bad" else QUIET, escape(f"{total:,} {one_line(state, 12)}"))
    rule = f"2px solid rgba({colour},0.8)"
    axis = element("div", f"border-top:{rule};padding-top:2px;white-space:nowrap", label + count)
    return element("div", "margin-right:12px;text-align:center", element("div", layout, columns) + axis)


def _span(low: str, high: str) -> str:
    return number(low) if low == high else f"{number(low)} to {number(high)}"
