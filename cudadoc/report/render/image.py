"""Draws one slice of a tensor as a PNG, the only kind of image that every front end keeps."""

from __future__ import annotations

import base64
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..picture import BAD, SHADES, Plane

_HATCH, _RING, _CURSOR = BAD + 1, BAD + 2, BAD + 3
_PALETTE = [
    *((84, 132, 196, 40 + shade * 160 // (SHADES - 1)) for shade in range(SHADES)),
    (128, 128, 128, 12),  # ignored
    (235, 45, 40, 255),  # bad
    (255, 205, 200, 255),  # stripes across the bad cells, which set them apart without colour
    (235, 45, 40, 255),
    (255, 176, 0, 255),
]
_TO_CELLS = bytes(min(byte, BAD) for byte in range(256))
_TO_HATCH = bytes(_HATCH if byte == BAD else byte for byte in range(256))
_MAX_SIDE = 512
_MAX_RINGS = 24
_MARGIN = 5  # room for a ring around a cell at the edge
_CLEAR = len(_PALETTE)
_TRUE_COLOUR, _INDEXED = 2, 3  # PNG's colour types
_SIGNATURES = {"iVBORw0KGgo": "png", "/9j/": "jpeg"}  # in base64


class Image(NamedTuple):
    uri: str
    width: int


def draw(plane: Plane, width: int, height: int, cursor: tuple[int, int] | None = None) -> Image | None:
    """About `width` by `height` pixels, with a frame around the cell at `cursor`. None if the plane is damaged."""
    if not (0 < plane.width <= _MAX_SIDE and 0 < plane.height <= _MAX_SIDE):
        return None
    try:
        cells = zlib.decompressobj().decompress(base64.b64decode(plane.cells), plane.width * plane.height)
    except (ValueError, zlib.error):
        return None
    if len(cells) != plane.width * plane.height:
        return None
    cells = cells.translate(_TO_CELLS)
    # Enlarged here, because the style that asks for sharp pixels does not survive in untrusted notebooks.
    across, down = max(1, round(width / plane.width)), max(1, round(height / plane.height))
    rows = _enlarge(cells, plane.width, across, down)
    if min(across, down) < 8 and cells.count(BAD) <= _MAX_RINGS:
        for top, left, tall, wide in _clusters(cells, plane.width):
            _frame(rows, left * across, top * down, wide * across, tall * down, _RING)
    if cursor and cursor[0] < plane.height and cursor[1] < plane.width and min(cursor) >= 0:
        _frame(rows, cursor[1] * across, cursor[0] * down, across, down, _CURSOR)
    palette = [*_PALETTE, (0, 0, 0, 0)]
    colours = {
        b"PLTE": bytes(channel for colour in palette for channel in colour[:3]),
        b"tRNS": bytes(colour[3] for colour in palette),
    }
    return Image("data:image/png;base64," + _png(rows, len(rows[0]), _INDEXED, colours), len(rows[0]))


def data_uri(data: str) -> str | None:
    """For a PNG or JPEG file in base64. None for anything else, since a stored report may hold any text."""
    kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
    return f"data:image/{kind};base64,{data}" if kind and re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", data) else None


def png(rows: Sequence[bytes], width: int) -> str:
    """Rows of red, green and blue bytes as a PNG file in base64."""
    return _png(rows, width, _TRUE_COLOUR, {})


def _enlarge(cells: bytes, width: int, across: int, down: int) -> list[bytearray]:
    blank = bytes([_CLEAR]) * (width * across + 2 * _MARGIN)
    rows = [bytearray(blank) for _ in range(_MARGIN)]
    for start in range(0, len(cells), width):
        line = bytearray(blank)
        for offset in range(across):
            line[_MARGIN + offset : -_MARGIN : across] = cells[start : start + width]
        rows += [line.copy() for _ in range(down)]
    if cells.count(BAD) > _MAX_RINGS or min(across, down) >= 8:
        for y, row in enumerate(rows):
            row[-y % 6 :: 6] = row[-y % 6 :: 6].translate(_TO_HATCH)
    return rows + [bytearray(blank) for _ in range(_MARGIN)]


def _clusters(cells: bytes, width: int) -> Iterator[tuple[int, int, int, int]]:
    """The top, left, height and width of each group of bad cells that touch."""
    left_over = [divmod(index, width) for index, cell in enumerate(cells) if cell == BAD]
    while left_over:
        group = [left_over.pop()]
        for y, x in group:  # it grows meanwhile
            group += [(v, u) for v, u in left_over if max(abs(y - v), abs(x - u)) <= 1]
            left_over = [cell for cell in left_over if cell not in group]
        rows, columns = zip(*group, strict=True)
        yield min(rows), min(columns), max(rows) - min(rows) + 1, max(columns) - min(columns) + 1


def _frame(rows: list[bytearray], x: int, y: int, width: int, height: int, colour: int) -> None:
    width, height = width + 2 * _MARGIN, height + 2 * _MARGIN
    for number, row in enumerate(rows[y : y + height]):
        if 2 <= number < height - 2:
            row[x : x + 2] = row[x + width - 2 : x + width] = bytes([colour]) * 2
        else:
            row[x : x + width] = bytes([colour]) * width


def _png(rows: Sequence[bytes | bytearray], width: int, colour_type: int, colours: dict[bytes, bytes]) -> str:
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, len(rows), 8, colour_type, 0, 0, 0),
        **colours,
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows), 4),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return base64.b64encode(file).decode()
