"""Reads a picture: which elements surround a position, and which slice holds it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .. import Finding
from ..picture import BAD_MARK, Picture, Plane, Window
from .words import number, position

_PER_SLICE = 10


class Element(NamedTuple):
    position: list[int]
    row: int  # within its slice
    column: int
    text: str
    bad: bool
    token: str | None


def place(picture: Picture, at: Sequence[int]) -> tuple[int, int]:
    """Returns the row and the column of a position within its slice."""
    row, column = [0, 0, *(at[dim] for dim in picture.axes if 0 <= dim < len(at))][-2:]
    return row, column


def slice_name(picture: Picture, at: Sequence[int]) -> str:
    """Names the slice that holds a position, as in "[2, :, :]"."""
    return position([":" if dim in picture.axes else index for dim, index in enumerate(at)])


def plane_at(picture: Picture, at: Sequence[int]) -> Plane | None:
    name = slice_name(picture, at)
    return next((plane for plane in picture.planes if slice_name(picture, plane.corner) == name), None)


def around(picture: Picture, at: Sequence[int]) -> list[list[Element]]:
    """Returns the rows of elements around a bad position, or no rows if they were not kept."""
    row, column = place(picture, at)
    off_centre = []
    for window in picture.windows:
        top, left = place(picture, window.corner)
        height, width = len(window.rows), len(window.rows[0].split()) if window.rows else 0
        is_in_slice = slice_name(picture, window.corner) == slice_name(picture, at)
        if is_in_slice and 0 <= row - top < height and 0 <= column - left < width:
            off_centre.append((abs(row - top - height // 2) + abs(column - left - width // 2), window))
    return _rows(picture, min(off_centre, key=lambda pair: pair[0])[1]) if off_centre else []


def bad_elements(finding: Finding) -> list[tuple[list[int], str]]:
    """Lists the positions and values to step through. Of more than a report keeps, it takes a few of each slice."""
    picture, values = finding.picture or Picture(), itertools.chain(finding.position_values, itertools.repeat(""))
    found = {tuple(at): number(value) for at, value in zip(finding.bad_positions, values, strict=False)}
    if picture.bad_planes < 2 or (finding.bad_count or 0) <= len(found):
        return [(list(at), value) for at, value in found.items()]
    shown = (each for window in picture.windows for row in _rows(picture, window) for each in row)
    found = {tuple(each.position): each.text for each in shown if each.bad} | found
    slices = itertools.groupby(sorted(found), lambda at: slice_name(picture, at))
    return [(list(at), found[at]) for _, within in slices for at in itertools.islice(within, _PER_SLICE)]


def _rows(picture: Picture, window: Window) -> list[list[Element]]:
    rows = enumerate(line.split() for line in window.rows if line.strip())
    return [[_element(picture, window, (down, n), cell) for n, cell in enumerate(cells)] for down, cells in rows]


def _element(picture: Picture, window: Window, offset: tuple[int, int], cell: str) -> Element:
    moves = dict(zip(reversed(picture.axes), reversed(offset), strict=False))
    value = cell.removeprefix(BAD_MARK)
    at = [index + moves.get(dim, 0) for dim, index in enumerate(window.corner)]
    return Element(at, *place(picture, at), number(value), value != cell, picture.tokens.get(value))
