"""The checked tensor as HTML: the neighbours of a bad element, images of slices, and a histogram."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import Finding
from ..picture import Picture, Plane
from .histogram import histogram
from .image import draw
from .neighbours import Element, around, place, plane_at, slice_name
from .safe import escape, one_line
from .style import GREY, MONO, NO_MATH, QUIET, RED, ROW, SMALL, TABLE, element, panel, tint
from .words import position

_STRIP_WIDTH = 720  # in pixels, roughly
_GOOD = tint(GREY, 0.1)
# A border, since an underline would hide the underscores of a token.
_BAD = f"{tint(RED, 0.26)};font-weight:bold;border-bottom:2px solid rgb({RED})"
_CURRENT = f"{_BAD};outline:2px solid rgb({RED})"
_INDEX = "font-size:10px;opacity:0.6;font-weight:normal"


def figure(finding: Finding) -> str:
    """What the report itself shows, with no kernel behind it."""
    picture = finding.picture
    if picture is None:
        return ""
    at = finding.bad_positions[0] if finding.bad_positions else []
    plane = plane_at(picture, at) if _needs_image(picture, at) else None
    panels = [_image(finding, picture, plane) if plane else "", _neighbours(finding, picture, at)]
    return _panels([*(panels if picture.kind == "mask" else panels[::-1]), histogram(picture.bars)])


def explored(finding: Finding, at: Sequence[int] | None, plane: Plane | None = None) -> str:
    """What the widget shows: one bad position in its slice, or else a slice alone."""
    picture = finding.picture
    if picture is None:
        return ""
    if at is None:
        panels = [_image(finding, picture, plane)] if plane else []
    else:
        plane = plane_at(picture, at) if _needs_image(picture, at) else None
        missing = element("div", QUIET, "The report is too small to hold the neighbours of this one.")
        panels = [_image(finding, picture, plane, at) if plane else "", _neighbours(finding, picture, at) or missing]
    content = _panels(panels if picture.kind == "mask" else panels[::-1])
    # The grid keeps a wide table from stretching the widgets around it.
    style = "display:grid;grid-template-columns:minmax(0,1fr);line-height:1.4;color:inherit"
    return element("div", style, content, f'class="cudadoc-explored {NO_MATH}"')


def _panels(panels: list[str]) -> str:
    return element("div", "display:flex;flex-wrap:wrap;align-items:flex-start", "".join(panels))


def _name(finding: Finding) -> str:
    name = one_line(finding.tensors[0].name, 60) if finding.tensors else "values"
    return {"step": f"steps in {name}", "row_total": f"largest of {name}"}.get(finding.valid.kind, name)


def _sizes(picture: Picture) -> tuple[int, int]:
    height, width = place(picture, picture.shape)
    return max(1, height), max(1, width)


def _needs_image(picture: Picture, at: Sequence[int]) -> bool:
    """Whether the neighbours leave out a part of the slice."""
    return picture.kind == "mask" or sum(map(len, _shown(picture, at))) < math.prod(_sizes(picture))


def _shown(picture: Picture, at: Sequence[int]) -> list[list[Element]]:
    rows = around(picture, at)
    return [_fitting(picture, rows[0], at)] if len(rows) == 1 else rows


def _image(finding: Finding, picture: Picture, plane: Plane, at: Sequence[int] | None = None) -> str:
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
    whole = math.prod(picture.shape) == rows * columns
    name = f"All of {_name(finding)}" if whole else _name(finding) + slice_name(picture, plane.corner)
    caption = f"{name}: {plane.bad_count:,} bad" if plane.bad_count else f"{name}: all valid"
    style = "max-width:100%;height:auto;margin:0;display:block;background:transparent"
    return panel(caption, f'<img src="{image.uri}" alt="{escape(caption)}" width="{image.width}" style="{style}">')


def _neighbours(finding: Finding, picture: Picture, at: Sequence[int]) -> str:
    rows = _shown(picture, at)
    if not rows:
        return ""
    content = _strip(picture, rows[0], at) if len(rows) == 1 else _grid(picture, rows, at)
    whole = sum(map(len, rows)) == math.prod(picture.shape)
    caption = f"All of {_name(finding)}" if whole else f"Around {_name(finding)}{position(at)}"
    # Where a grid is too wide, it starts scrolled to the end that is nearer to the bad element.
    columns = [place(picture, item.position)[1] for item in rows[0]]
    from_right = len(rows) > 1 and place(picture, at)[1] > sum(columns) / max(1, len(columns))
    style = f"{MONO};{SMALL};text-align:center;white-space:pre;padding:2px;overflow-x:auto"
    return panel(caption, element("div", f"{style};direction:rtl" if from_right else style, content))


def _fitting(picture: Picture, row: list[Element], at: Sequence[int]) -> list[Element]:
    """As many of the nearest as fit on one line."""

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
    return element(
        tag, f"padding:3px 5px;border-radius:3px;{style}{look}", content, f'title="{position(item.position)}"'
    )


def _token(text: str) -> str:
    """A token of nothing but white space would leave its cell blank."""
    text = text.replace("\t", r"\t")
    return one_line(text if text.strip() else text.replace(" ", "\N{OPEN BOX}"), 40) or " "


def _strip(picture: Picture, row: list[Element], at: Sequence[int]) -> str:
    cells = [
        element(
            "div",
            "margin:0 3px 3px 0;min-width:22px",
            element("div", f"{_INDEX};padding:0 3px", str(place(picture, item.position)[1])) + _cell("div", item, at),
        )
        for item in row
    ]
    return element("div", "display:flex;flex-wrap:wrap", "".join(cells))


def _grid(picture: Picture, rows: list[list[Element]], at: Sequence[int]) -> str:
    def index(label: int | str) -> str:
        return element("th", f"{_INDEX};padding:0 4px;border:none;text-align:center", str(label))

    lines = [index("") + "".join(index(place(picture, item.position)[1]) for item in rows[0])]
    for row in filter(None, rows):
        cells = "".join(_cell("td", item, at, "text-align:center;border:none;white-space:pre;") for item in row)
        lines.append(index(place(picture, row[0].position)[0]) + cells)
    style = f"{TABLE};border-collapse:separate;border-spacing:2px;direction:ltr;margin-right:auto"
    return element("table", style, "".join(element("tr", ROW, line) for line in lines))
