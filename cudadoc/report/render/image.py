"""Draws one slice of a tensor as a PNG, the only kind of image that every front end keeps."""

from __future__ import annotations

import base64
import io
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
