"""Judges a check by a probe of it: a small argument whole, or the extremes of a large one.

Probes are taken of every healthy call, on a GPU that may be full. One never waits, and takes at most 16 MB of scratch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...report import Error, Finding, Site, Valid
from ...report.finding import ValidKind
from ..rules.check import MEASURED_KINDS, TOTAL_KINDS, Check, allows, is_bad
from .elements import unravel

WHOLE_BYTES = 128 * 1024
_SCRATCH_BYTES = 14 * 2**20
_FEW = 32  # up to here, Python finds the ends faster than an operator does
DTYPE_NAMES = {dtype: str(dtype)[6:] for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

# Where a piece lies in its argument: the piece's dimensions in memory order, their sizes, and the dimension and index
# at which it starts. Plain tuples, as the recorder stores them.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int, int]


class CheckFacts(NamedTuple):
    """A Check without its tensors. As a plain tuple, it is what the recorder stores."""

    kind: ValidKind
    name: str
    other_name: str
    low: int | float | None
    high: int | float | None
    dim: int | None
    ignore: int | None
    message: str | None
    shape: tuple[int, ...]
    dtype: str
    other: tuple[tuple[int, ...], str, int | None] | None  # shape, dtype and address

    @property
    def valid(self) -> Valid:
        return Valid(self.kind, self.low, self.high, self.ignore)


class CallSite(NamedTuple):
    """Who made a call. The fields are those of `report.Finding`."""

    op: str
    call: str
    site: Site
    frames: Sequence[Site] = ()
    backward: str | None = None
    unchecked: bool = False


@dataclass
class Evidence:
    """A finding, with what only the failed process can use. It holds nothing on the GPU."""

    finding: Finding
    values: Tensor | None = None  # the checked argument on the CPU, if it was seen whole
    limit_address: int | None = None  # `data_ptr()` of the argument that set the limit
    error: Error | None = None  # what the call raised, if it was stopped


def facts_of(check: Check) -> tuple[Any, ...]:
    """Returns the fields of the check's CheckFacts."""
    tensor, other, kind, name, other_name, low, high, dim, ignore, message, _, _ = check
    limit = None if other is None else ((*other.shape,), DTYPE_NAMES[other.dtype], other.data_ptr())
    return kind, name, other_name, low, high, dim, ignore, message, (*tensor.shape,), DTYPE_NAMES[tensor.dtype], limit


def passes(check: Check | Valid, shape: tuple[int, ...], parts: list[Tensor], extremes: bool) -> bool:
    """Says whether a probe's parts, which are on the CPU, keep the rule."""
    if extremes:
        return all(allows(check, value.item()) for value in parts[::2])
    return passes_whole(check, shape, parts[0], ends_of(parts[0]))


def ends_of(values: Tensor) -> tuple[float, float]:
    """Returns the lowest and highest element of a CPU tensor. NaN counts as both."""
    if values.numel() <= _FEW and values.dim() == 1 and not values.is_floating_point():
        listed = values.tolist()
        return min(listed), max(listed)
    lowest, highest = torch.aminmax(values)
    return lowest.item(), highest.item()


def passes_whole(check: Check | Valid, shape: tuple[int, ...], values: Tensor, ends: tuple[float, float]) -> bool:
    """Says whether the compacted argument, on the CPU, keeps the rule. Its `ends` settle nearly every good call."""
    kind, (lowest, highest) = check.kind, ends
    if kind not in MEASURED_KINDS:
        if check.ignore not in ends:
            return bool(allows(check, lowest) and allows(check, highest))
    elif kind != "row_total":
        values = measure(values.expand(shape), kind)
    elif lowest > 0 or (highest > 0 and values.numel() == values.shape[-1]):
        return True
    else:
        values = measure(values, kind)
    return not is_bad(values, check).any().item()


def compact(tensor: Tensor) -> Tensor:
    """Returns the tensor with each expanded dimension cut down to one element."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides)


def measure(tensor: Tensor, kind: str) -> Tensor:
    """Returns the quantity that a check of this kind limits. See `report.Valid`."""
    if kind == "step":
        return tensor.diff(prepend=tensor[..., :1])
    if kind == "row_total":
        return tensor.amax(-1)
    if kind == "row_sum":
        return tensor.sum(-1)
    if kind in TOTAL_KINDS:
        unique = compact(tensor)
        sums = [piece.sum() for piece, _, _ in pieces(unique, _SCRATCH_BYTES // 8)]  # summing widens to int64 first
        return torch.stack(sums).sum() * (tensor.numel() // unique.numel())
    return tensor


def probe(check: Check) -> tuple[list[Tensor], list[Geometry] | None]:
    """Returns ([the compacted argument], None), or a value and a flat position for each of several geometries."""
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
    """Turns a flat position within a piece into a position in the argument."""
    order, sizes, dim, start = geometry
    result = [index for _, index in sorted(zip(order, unravel(flat, sizes), strict=True))]
    if start:
        result[dim] += start
    return result


def _extremes(flat: Tensor, check: Check, ignore: int | None) -> list[Tensor]:
    """Returns the lowest and highest value, each with its position. NaN counts as both."""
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
    """Says whether flattening gives a view."""
    dims = [(size, stride) for size, stride in zip(ordered.shape, ordered.stride(), strict=True) if size > 1]
    return all(dims[n][1] == math.prod(dims[n + 1]) for n in range(len(dims) - 1))


def pieces(tensor: Tensor, most: int) -> Iterator[tuple[Tensor, int, int]]:
    """Yields slices of about `most` elements, each with the dimension and index where it starts."""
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
