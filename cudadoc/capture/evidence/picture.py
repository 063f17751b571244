"""Reduces the checked tensor to the little that a report draws.

This runs when the CUDA context may be dead and the default device may be the GPU, so every new tensor names its device.
"""

import base64
import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from ...report import MAX_POSITIONS, Finding, Picture, Valid, plain
from ...report.picture import BAD, BAD_MARK, IGNORED, SHADES, Bar, BarState, PictureKind, Plane, Window
from ...report.render.words import number as number_text
from ...support import faults
from .elements import NON_FINITE, first_true, unravel, widen
from .verdict import ends_of

_WINDOW_SHAPES = {"strip": (1, 32), "tokens": (4, 12), "mask": (6, 9), "grid": (5, 9)}
_WINDOW_BYTES = 24_000
_PLANE_SIDE = 128
_PLANE_BYTES = 30_000
_MAX_PLANES = 16
_VALID_BARS = 32
_BAD_BARS = 6  # on each side of the valid range
_TOKEN_LENGTH = 24
_TOKEN_BYTES = 16_000


def sketch(values: Tensor, bad: Tensor, finding: Finding) -> Picture:
    """Returns the picture of a checked argument. `values` and `bad` are CPU tensors of the same shape."""
    shape = list(values.shape)
    axes = [dim for dim, size in enumerate(shape) if size > 1][-2:]
    picture = Picture(_kind([shape[dim] for dim in axes], finding.valid), shape, axes)
    if values.numel() < 2:
        return picture
    height, width = ([1] + [shape[dim] for dim in axes])[-2:]
    values, bad = values.detach().reshape(-1, height, width), bad.reshape(-1, height, width)
    picture.bars = _histogram(values.reshape(-1), bad.reshape(-1), finding.valid)
    holds_bad = _any(bad.flatten(1), 1)
    picture.bad_planes = int(holds_bad.count_nonzero())
    firsts = [n * height * width + first_true(bad[n], 1)[0] for n in first_true(holds_bad, _MAX_PLANES)]
    picture.windows = _windows(values, bad, firsts + first_true(bad, MAX_POSITIONS), picture)
    room = _PLANE_BYTES
    for number in (first_true(holds_bad, _MAX_PLANES) + first_true(~holds_bad, _MAX_PLANES))[:_MAX_PLANES]:
        plane = _plane(values[number], bad[number], finding.valid, unravel(number * height * width, shape))
        if (room := room - len(plane.cells)) < 0:
            break
        picture.planes.append(plane)
    return picture


def name_tokens(picture: Picture, text_of: Callable[[int], str | None]) -> None:
    """Adds the text of each id that the picture shows. `text_of` may raise for an id that it does not know."""
    shown = (cell.removeprefix(BAD_MARK) for window in picture.windows for row in window.rows for cell in row.split())
    room = _TOKEN_BYTES
    for number in dict.fromkeys(shown):
        text = None
        with faults.may_fail("the text of a token"):  # tokenizers raise anything from KeyError to OverflowError
            text = text_of(int(number))
        if isinstance(text, str):
            text = text if len(text) <= _TOKEN_LENGTH else text[: _TOKEN_LENGTH - 1] + "…"
            if (room := room - len(number) - len(ascii(text)) - 12) < 0:
                break
            picture.tokens[number] = text


def _kind(sizes: list[int], valid: Valid) -> PictureKind:
    if valid.kind == "token":
        return "tokens"
    if len(sizes) < 2:
        return "strip"
    is_image = min(sizes) >= 8 and max(sizes) <= 8 * min(sizes)
    return "mask" if is_image and valid.kind in ("label", "probability") else "grid"


def _any(flags: Tensor, dim: int) -> Tensor:
    return flags.view(torch.uint8).amax(dim).bool()  # several times faster than any()


def _windows(values: Tensor, bad: Tensor, positions: list[int], picture: Picture) -> list[Window]:
    """Returns the values around these flat positions. A position that a window already shows gets none."""
    _, height, width = values.shape
    rows, columns = _WINDOW_SHAPES[picture.kind]
    if height == 1 and picture.kind == "tokens":
        columns *= 2
    windows: list[Window] = []
    covered: list[tuple[int, range, range]] = []
    room = _WINDOW_BYTES
    for flat in positions:
        number, row, column = unravel(flat, list(values.shape))
        if any(number == seen and row in down and column in across for seen, down, across in covered):
            continue
        top, left = max(0, min(row - rows // 2, height - rows)), max(0, min(column - columns // 2, width - columns))
        part = number, slice(top, top + rows), slice(left, left + columns)
        lines = list(map(_row_text, values[part].tolist(), bad[part].tolist()))
        if (room := room - sum(len(line) + 12 for line in lines) - 16 * len(picture.shape) - 60) < 0:
            break
        windows.append(Window(unravel((number * height + top) * width + left, picture.shape), lines))
        covered.append((number, _inside(top, rows, height), _inside(left, columns, width)))
    return windows


def _row_text(values: list[float], bad: list[bool]) -> str:
    return " ".join(BAD_MARK * flag + number_text(plain(value)) for value, flag in zip(values, bad, strict=True))


def _inside(start: int, length: int, size: int) -> range:
    """Returns the indices whose neighbours on both sides are in the window too."""
    return range(start + (start > 0), start + length - (start + length < size))


def _plane(values: Tensor, bad: Tensor, valid: Valid, corner: list[int]) -> Plane:
    """Returns one slice as a small image."""
    down, across = (math.ceil(size / _PLANE_SIDE) for size in values.shape)
    sample = widen(values[::down, ::across])
    height, width = sample.shape
    padded = torch.zeros(height * down, width * across, dtype=torch.bool, device="cpu")
    padded[: bad.shape[0], : bad.shape[1]] = bad
    lit = _any(_any(padded.view(height, down, -1), 1).view(height, width, across), 2)
    ignored = torch.zeros_like(lit) if valid.ignore is None else sample == valid.ignore
    cells = _shades(sample, lit | ignored, valid).masked_fill(ignored, IGNORED).masked_fill(lit, BAD)
    packed = base64.b64encode(zlib.compress(bytes(cells.reshape(-1).tolist()))).decode()
    return Plane(corner, int(bad.count_nonzero()), height, width, packed)


def _shades(sample: Tensor, hidden: Tensor, valid: Valid) -> Tensor:
    if valid.kind == "label" and not sample.is_floating_point():
        return sample % SHADES * 5 % SHADES  # classes have no order, so neighbouring ones get distant shades
    sample = sample.double()
    shown = sample.masked_select(~hidden & sample.isfinite())
    low, high = (float(shown.min()), float(shown.max())) if len(shown) else (0.0, 0.0)
    return ((sample - low) / ((high - low) or 1) * (SHADES - 1)).nan_to_num(0).clamp(0, SHADES - 1).round().long()


def _histogram(values: Tensor, bad: Tensor, valid: Valid) -> list[Bar]:
    """Returns the bars. Each stretch of the axis has a scale of its own, or one outlier would hide all else."""
    minus_inf, inf, nan = (_non_finite_bars(values, bad, name) for name in NON_FINITE)
    finite = values.isfinite()
    wrong, right = widen(values[bad & finite]), widen(values[~bad & finite])
    is_ignored = torch.zeros_like(right, dtype=torch.bool) if valid.ignore is None else right == valid.ignore
    ignored, right = _bars(right[is_ignored], "ignored"), right[~is_ignored]
    low, high = ends_of(right) if len(right) else (math.inf, -math.inf)
    if valid.low is not None and valid.high is not None and valid.low <= valid.high:
        whole = float if values.is_floating_point() else int
        # Negative indices are valid, but they would leave half of the histogram empty where nobody uses them.
        low, high = whole(0 if valid.low < 0 <= min(low, valid.high) else valid.low), whole(valid.high)
    most = min(_VALID_BARS, max(8, len(values) // 4)) if values.is_floating_point() else _VALID_BARS
    inside = _bars(right, "valid", _bins(low, high, most))
    middle = inside + ignored if (valid.ignore or 0) > low else ignored + inside
    is_below = wrong <= (valid.low or 0)
    return minus_inf + _bars(wrong[is_below], "bad") + middle + _bars(wrong[~is_below], "bad") + inf + nan


def _bars(values: Tensor, state: BarState, bins: list[tuple[float, float]] | None = None) -> list[Bar]:
    """Counts the values in each bin. Without bins, a few distinct values get a bar each."""
    if bins is None:
        distinct = values.unique()
        is_few = len(distinct) <= _BAD_BARS
        bins = [(each, each) for each in distinct.tolist()] if is_few else _bins(*ends_of(distinct), _BAD_BARS)
    edges = torch.tensor([start for start, _ in bins[1:]], dtype=values.dtype, device="cpu")
    counts = torch.bucketize(values, edges, right=True).bincount(minlength=len(bins)).tolist()
    return [Bar(number_text(low), number_text(high), n, state) for (low, high), n in zip(bins, counts, strict=True)]


def _bins(low: float, high: float, most: int) -> list[tuple[float, float]]:
    """Divides a span into bars, and returns the two ends of each."""
    if low >= high:
        return [(low, high)] if low == high else []
    if isinstance(low, int) and isinstance(high, int):
        step = (high - low) // most + 1
        return [(start, min(start + step - 1, high)) for start in range(low, high + 1, step)]
    starts = sorted({low * (1 - n / most) + high * (n / most) for n in range(most)})
    return list(zip(starts, [*starts[1:], high], strict=True))


def _non_finite_bars(values: Tensor, bad: Tensor, name: str) -> list[Bar]:
    """Returns the one bar for "-inf", "inf" or "nan", or no bar if there is no such value."""
    if not values.is_floating_point() or not (found := NON_FINITE[name](values)).any():
        return []
    return [Bar(name, name, int(found.count_nonzero()), "bad" if found.logical_and_(bad).any() else "valid")]
