"""Reduces the checked tensor to the little that a report draws.

This runs when the CUDA context may be dead and the default device may be the GPU, so every new tensor names its device.
"""

from __future__ import annotations

import base64
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...report import MAX_POSITIONS, Finding, Picture, Valid, plain
from ...report.picture import BAD, BAD_MARK, IGNORED, SHADES, Bar, BarState, PictureKind, Plane, Window
from ...report.render.words import number as number_text
from ...support import faults
from .elements import chunks, first_true, unravel, widen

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
    """`values` and `bad` are CPU tensors of the same shape."""
    shape = list(values.shape)
    axes = [dim for dim, size in enumerate(shape) if size > 1][-2:]
    picture = Picture(_kind([shape[dim] for dim in axes], finding.valid), shape, axes)
    if values.numel() < 2:
        return picture
    height, width = ([1] + [shape[dim] for dim in axes])[-2:]
    values, bad = values.detach().reshape(-1, height, width), bad.reshape(-1, height, width)
    picture.windows = _windows(values, bad, picture)
    picture.bars = _histogram(values.reshape(-1), bad.reshape(-1), finding.valid)
    holds_bad = _any(bad.flatten(1), 1)
    picture.bad_planes = int(holds_bad.count_nonzero())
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
        try:
            text = text_of(int(number))
        except Exception as error:  # tokenizers raise anything from KeyError to OverflowError
            faults.note("the text of a token", error)
            continue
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


def _windows(values: Tensor, bad: Tensor, picture: Picture) -> list[Window]:
    _, height, width = values.shape
    rows, columns = _WINDOW_SHAPES[picture.kind]
    if height == 1 and picture.kind == "tokens":
        columns *= 2
    windows: list[Window] = []
    covered: list[tuple[int, range, range]] = []
    room = _WINDOW_BYTES
    for flat in first_true(bad.reshape(-1), MAX_POSITIONS):
        number, row, column = unravel(flat, list(values.shape))
        if any(number == seen and row in down and column in across for seen, down, across in covered):
            continue
        top, left = max(0, min(row - rows // 2, height - rows)), max(0, min(column - columns // 2, width - columns))
        part = number, slice(top, top + rows), slice(left, left + columns)
        lines = [
            " ".join(
                (BAD_MARK if flag else "") + number_text(plain(value)) for value, flag in zip(line, flags, strict=True)
            )
            for line, flags in zip(values[part].tolist(), bad[part].tolist(), strict=True)
        ]
        if (room := room - sum(len(line) + 12 for line in lines) - 16 * len(picture.shape) - 60) < 0:
            break
        windows.append(Window(unravel((number * height + top) * width + left, picture.shape), lines))
        covered.append((number, _inside(top, rows, height), _inside(left, columns, width)))
    return windows


def _inside(start: int, length: int, size: int) -> range:
    """The indices whose neighbours on both sides are in the window too."""
    return range(start + (start > 0), start + length - (start + length < size))


def _plane(values: Tensor, bad: Tensor, valid: Valid, corner: list[int]) -> Plane:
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


@dataclass
class _Group:
    """The finite values on one stretch of the axis: below the valid range, within it, or above it."""

    state: BarState
    low: float = math.inf
    high: float = -math.inf
    distinct: set[float] | None = field(default_factory=set)  # None when there are too many for a bar each
    bars: list[Bar] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)

    def measure(self, values: Tensor) -> None:
        if len(values):
            self.low, self.high = min(self.low, values.min().item()), max(self.high, values.max().item())
        while self.distinct is not None and len(values):
            self.distinct.add(first := values[0].item())
            values = values.masked_select(values != first)
            if len(self.distinct) > _BAD_BARS:
                self.distinct = None

    def divide(self, limit: int) -> None:
        if self.distinct is not None or self.low >= self.high:
            self.starts = ends = sorted(self.distinct or ([self.low] if self.low == self.high else []))
        elif isinstance(self.low, int) and isinstance(self.high, int):
            self.starts = list(range(self.low, self.high + 1, (self.high - self.low) // limit + 1))
            ends = [start - 1 for start in self.starts[1:]] + [self.high]
        else:
            self.starts = sorted({self.low * (1 - n / limit) + self.high * (n / limit) for n in range(limit)})
            ends = [*self.starts[1:], self.high]
        self.bars = [
            Bar(number_text(low), number_text(high), 0, self.state) for low, high in zip(self.starts, ends, strict=True)
        ]

    def count(self, values: Tensor) -> None:
        if len(values):
            edges = torch.tensor(self.starts[1:], dtype=values.dtype, device="cpu")
            counts = torch.bucketize(values, edges, right=True).bincount(minlength=len(self.bars))
            for bar, count in zip(self.bars, counts.tolist(), strict=True):
                bar.count += count


def _histogram(values: Tensor, bad: Tensor, valid: Valid) -> list[Bar]:
    """The valid range and the values on either side each have a scale of their own, or one outlier would hide all."""
    groups = [_Group("bad"), _Group("ignored"), _Group("valid", distinct=None), _Group("bad")]
    special = {"-inf": Bar("-inf", "-inf", 0), "inf": Bar("inf", "inf", 0), "nan": Bar("nan", "nan", 0)}

    def parts(tally: bool) -> Iterator[tuple[_Group, Tensor]]:
        for chunk, flags in zip(map(widen, chunks(values)), chunks(bad), strict=True):
            if chunk.is_floating_point() and not (finite := chunk.isfinite()).all():
                for bar, found in zip(
                    special.values(), (chunk.isneginf(), chunk.isposinf(), chunk.isnan()), strict=True
                ):
                    bar.count += int(found.count_nonzero()) if tally else 0
                    bar.state = "bad" if (found & flags).any() else bar.state
                chunk, flags = chunk.masked_select(finite), flags.masked_select(finite)
            yield from zip(groups, _split(chunk, flags, valid), strict=True)

    for group, part in parts(tally=True):
        group.measure(part)
    below, ignored, inside, above = groups
    if valid.low is not None and valid.high is not None and valid.low <= valid.high:
        whole = float if values.is_floating_point() else int
        # Negative indices are valid, but they would leave half of the histogram empty where nobody uses them.
        low = 0 if valid.low < 0 <= min(inside.low, valid.high) else valid.low
        inside.low, inside.high = whole(low), whole(valid.high)
    valid_bars = min(_VALID_BARS, max(8, len(values) // 4)) if values.is_floating_point() else _VALID_BARS
    for group in groups:
        group.divide(valid_bars if group is inside else _BAD_BARS)
    for group, part in parts(tally=False):
        group.count(part)
    middle = [inside.bars, ignored.bars] if ignored.low > inside.low else [ignored.bars, inside.bars]
    bars = itertools.chain([special["-inf"]], below.bars, *middle, above.bars, [special["inf"], special["nan"]])
    return [bar for bar in bars if bar.count or bar.low not in special]


def _split(values: Tensor, bad: Tensor, valid: Valid) -> list[Tensor]:
    """Those below the range, the ignored ones, the valid ones, and those above."""
    wrong = values.masked_select(bad) if bad.any() else values[:0]
    right = values.masked_select(~bad) if len(wrong) else values
    below = wrong <= (valid.low or 0)
    ignored = right[:0]
    if valid.ignore is not None and (found := right == valid.ignore).any():
        ignored, right = right.masked_select(found), right.masked_select(~found)
    return [wrong.masked_select(below), ignored, right, wrong.masked_select(~below)]
