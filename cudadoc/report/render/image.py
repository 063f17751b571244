"""Draws one slice of a tensor as a PNG, the only kind of image that every front end keeps."""

from __future__ import annotations

import base64
import struct
import zlib
from collections.abc import Iterator

from ..picture import BAD, SHADES, Plane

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
_TO_HATCH = bytes(_HATCH if byte == BAD else byte for byte in range(256))
_MAX_SIDE = 512
_MAX_RINGS = 24
_MARGIN = 5  # room for a ring around a cell at the edge


def draw(plane: Plane, width: int, height: int, cursor: tuple[int, int] | None = None) -> tuple[str, int] | None:
    """Returns a data URI of about `width` by `height` pixels and its true width, or None if the plane is damaged.

    The cell at `cursor` gets a frame.
    """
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
    else:
        for y, row in enumerate(rows):
            row[-y % 6 :: 6] = row[-y % 6 :: 6].translate(_TO_HATCH)
    if cursor and cursor[0] < plane.height and cursor[1] < plane.width and min(cursor) >= 0:
        _frame(rows, cursor[1] * across, cursor[0] * down, across, down, _CURSOR)
    return "data:image/png;base64," + base64.b64encode(_png(rows)).decode(), len(rows[0])


def _enlarge(cells: bytes, width: int, across: int, down: int) -> list[bytearray]:
    blank = bytes([_CLEAR]) * (width * across + 2 * _MARGIN)
    rows = [bytearray(blank) for _ in range(_MARGIN)]
    for start in range(0, len(cells), width):
        line = bytearray(blank)
        for offset in range(across):
            line[_MARGIN + offset : -_MARGIN : across] = cells[start : start + width]
        rows += [line.copy() for _ in range(down)]
    return rows + [bytearray(blank) for _ in range(_MARGIN)]


def _clusters(cells: bytes, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields the top, left, height and width of each group of bad cells that touch."""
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


def _png(rows: list[bytearray]) -> bytes:
    """Encodes rows of indices into the palette as a PNG file."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),  # 8 bits, colour type 3 (indexed)
        b"PLTE": bytes(channel for colour in _PALETTE for channel in colour[:3]),
        b"tRNS": bytes(colour[3] for colour in _PALETTE),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows), 4),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
