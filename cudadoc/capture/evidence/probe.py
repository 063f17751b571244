"""Picks what to fetch from the device to judge a check: a small argument whole, or the extremes of a large one.

This runs on every healthy call, on a GPU that may be full. It never waits, and takes at most 16 MB of scratch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..rules.check import Check
from .elements import unravel

MEASURED_KINDS = ("step", "row_total", "row_sum", "total", "mask_total")  # those for which `measure` has work
WHOLE_BYTES = 128 * 1024
_SCRATCH_BYTES = 14 * 2**20

# How to turn a flat position within a piece into a position in the argument: the piece's dimensions in memory
# order, their sizes, and the dimension and index at which the piece starts. Plain tuples, as the recorder stores them.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int, int]


def compact(tensor: Tensor) -> Tensor:
    """The tensor with each expanded dimension cut down to one element."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided(
        [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)], strides
    )


def measure(tensor: Tensor, kind: str) -> Tensor:
    """The quantity that a check of this kind limits. See `report.Valid`."""
    if kind == "step":
        return tensor.diff(prepend=tensor[..., :1])
    if kind == "row_total":
        return tensor.amax(-1)
    if kind == "row_sum":
        return tensor.sum(-1)
    if kind in ("total", "mask_total"):
        unique = compact(tensor)
        sums = [piece.sum() for piece, _, _ in pieces(unique, _SCRATCH_BYTES // 8)]  # summing widens to int64 first
        return torch.stack(sums).sum() * (tensor.numel() // unique.numel())
    return tensor


def probe(check: Check) -> tuple[list[Tensor], list[Geometry] | None]:
    """Either ([the compacted argument], None), or a value and a flat position for each of several geometries."""
    tensor = check.tensor.detach() if check.tensor.requires_grad else check.tensor
    unique = compact(tensor)
    if unique.nbytes <= WHOLE_BYTES:
        return [unique], None
    if check.kind == "step" and tensor.nbytes > _SCRATCH_BYTES // 2:
        return [], []
    measured = compact(measure(tensor, check.kind))
    ignore = _ignored_outside_range(check)
    cost = (0 if ignore is None else 2) + (0 if _is_flat(_in_memory_order(measured)[0]) else measured.itemsize)
    parts: list[Tensor] = []
    geometries: list[Geometry] = []
    for piece, dim, start in pieces(measured, _SCRATCH_BYTES // cost if cost else measured.numel()):
        ordered, order = _in_memory_order(piece)
        parts += _extremes(ordered.reshape(-1), check, ignore)
        geometries += [(order, tuple(ordered.shape), dim, start)] * 2
    return parts, geometries


def position(flat: int, geometry: Geometry) -> list[int]:
    order, sizes, dim, start = geometry
    result = [index for _, index in sorted(zip(order, unravel(flat, sizes), strict=True))]
    if start:
        result[dim] += start
    return result


def _extremes(flat: Tensor, check: Check, ignore: int | None) -> list[Tensor]:
    """The lowest and highest value, each with its position. NaN counts as both."""
    if ignore is None:
        return [*flat.min(0), *flat.max(0)]
    # The ignored value would be the extreme on its side, so that side gives its first bad element instead.
    assert check.low is not None and check.high is not None
    below = ignore < check.low
    suspect = flat < check.low if below else flat > check.high
    _, first = suspect.logical_and_(flat != ignore).view(torch.uint8).max(0)
    return [flat.gather(0, first.view(1)), first, *(flat.max(0) if below else flat.min(0))]


def _ignored_outside_range(check: Check) -> int | None:
    if check.ignore is None or check.low is None or check.high is None or check.low <= check.ignore <= check.high:
        return None
    limits = torch.iinfo(check.tensor.dtype)
    return check.ignore if limits.min <= check.ignore <= limits.max else None


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.permute(order), order


def _is_flat(ordered: Tensor) -> bool:
    """Whether flattening gives a view."""
    dims = [(size, stride) for size, stride in zip(ordered.shape, ordered.stride(), strict=True) if size > 1]
    return all(dims[n][1] == math.prod(dims[n + 1]) for n in range(len(dims) - 1))


def pieces(tensor: Tensor, most: int) -> Iterator[tuple[Tensor, int, int]]:
    """Slices of about `most` elements, each with the dimension and index where it starts."""
    if tensor.numel() <= most:
        yield tensor, 0, 0
        return
    # Slicing the outermost dimension leaves a dense tensor dense, which keeps flattening free.
    order = [dim for dim in _in_memory_order(tensor)[1] if tensor.shape[dim] > 1]
    dim = order[0] if tensor.numel() // tensor.shape[order[0]] <= most else max(order, key=tensor.size)
    if dim != order[0]:
        most = min(most, _SCRATCH_BYTES // (tensor.itemsize + 2))
    step = max(1, most // (tensor.numel() // tensor.shape[dim]))
    for start in range(0, tensor.shape[dim], step):
        yield tensor.narrow(dim, start, min(step, tensor.shape[dim] - start)), dim, start
