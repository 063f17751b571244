"""The part of the checked tensor that a report draws. Its size does not depend on the tensor's.

Elements are kept as text: a notebook file spends a line on each item of a list, and JavaScript rounds large integers.
"""

from dataclasses import dataclass, field
from typing import Literal

PictureKind = Literal["strip", "tokens", "mask", "grid"]
BarState = Literal["valid", "ignored", "bad"]

BAD_MARK = "!"  # comes before each bad element of a Window

# The cells of a Plane: 0 to SHADES - 1 stand for valid values.
SHADES = 12
IGNORED = SHADES
BAD = SHADES + 1


@dataclass
class Window:
    """The elements around one or more bad ones."""

    corner: list[int]  # the position of its first element
    rows: list[str]  # elements separated by spaces


@dataclass
class Plane:
    """One slice as an image. Where a cell covers several elements, it is bad if any of them is."""

    corner: list[int]  # the position of its first element
    bad_count: int
    height: int
    width: int
    cells: str  # a byte for each cell, row by row, compressed with zlib, in base64


@dataclass
class Bar:
    """How many elements lie from `low` to `high`."""

    low: str
    high: str
    count: int
    state: BarState = "valid"


@dataclass
class Picture:
    kind: PictureKind = "strip"
    shape: list[int] = field(default_factory=list)
    axes: list[int] = field(default_factory=list)  # the dimensions drawn: down and across, or only across
    windows: list[Window] = field(default_factory=list)  # around the first bad positions
    planes: list[Plane] = field(default_factory=list)  # some of the slices, those with bad elements first
    bad_planes: int = 0  # how many slices of the whole tensor hold a bad element
    bars: list[Bar] = field(default_factory=list)  # the histogram, from left to right
    tokens: dict[str, str] = field(default_factory=dict)  # id -> text, for the ids in `windows`
