"""Draws the checked tensor as HTML: the neighbours of a bad element, images of slices, and a histogram."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from .. import Finding
from ..picture import Bar, Picture, Plane
from .image import draw
from .neighbours import Element, around, place, plane_at, slice_name
from .safe import escape, one_line
from .style import BLUE, GREY, MONO, NO_MATH, QUIET, RED, ROW, SMALL, TABLE, element, tint
from .words import counted, number, position

_STRIP_WIDTH = 720  # in pixels, roughly
_GOOD = tint(GREY, 0.1)
# A border, since an underline would hide the underscores of a token.
_BAD = f"{tint(RED, 0.26)};font-weight:bold;border-bottom:2px solid rgb({RED})"
_CURRENT = f"{_BAD};outline:2px solid rgb({RED})"
_INDEX = "font-size:10px;opacity:0.6;font-weight:normal"
_BAR_HEIGHT = 56
_LEAST_BAR_HEIGHT = 5  # so that one element in a million shows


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
    image = draw(plane, width, height, cursor)
    if image is None:
        return ""
    uri, width = image
    whole = math.prod(picture.shape) == rows * columns
    name = f"All of {_name(finding)}" if whole else _name(finding) + slice_name(picture, plane.corner)
    caption = f"{name}: {plane.bad_count:,} bad" if plane.bad_count else f"{name}: all valid"
    style = "max-width:100%;height:auto;margin:0;display:block;background:transparent"
    return _panel(caption, f'<img src="{uri}" alt="{escape(caption)}" width="{width}" style="{style}">')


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
    look = _CURRENT if item.position == list(at) else _BAD if item.bad else _GOOD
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
