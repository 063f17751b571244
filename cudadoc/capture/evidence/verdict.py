"""Judges values that have reached the host, and names what a finding is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...report.finding import Finding, ValidKind
from ...report.site import Site
from ..rules.check import Check, allows, is_bad
from .probe import MEASURED_KINDS, measure

_FEW = 32  # up to here, Python finds the ends faster than an operator does
DTYPE_NAMES = {dtype: str(dtype)[6:] for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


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


def facts_of(check: Check) -> tuple[Any, ...]:
    tensor, other, kind, name, other_name, low, high, dim, ignore, message, _, _ = check
    limit = None if other is None else ((*other.shape,), DTYPE_NAMES[other.dtype], other.data_ptr())
    return kind, name, other_name, low, high, dim, ignore, message, (*tensor.shape,), DTYPE_NAMES[tensor.dtype], limit


def passes(check: Check | CheckFacts, shape: tuple[int, ...], parts: list[Tensor], extremes: bool) -> bool:
    """The quick verdict on a probe's parts, which are on the CPU."""
    if extremes:
        return all(allows(check, value.item()) for value in parts[::2])
    return passes_whole(check, shape, parts[0], ends_of(parts[0]))


def ends_of(values: Tensor) -> tuple[float, float]:
    """The lowest and highest element of a CPU tensor. NaN counts as both."""
    if values.numel() <= _FEW and values.dim() == 1 and not values.is_floating_point():
        listed = values.tolist()
        return min(listed), max(listed)
    lowest, highest = torch.aminmax(values)
    return lowest.item(), highest.item()


def passes_whole(check: Check | CheckFacts, shape: tuple[int, ...], values: Tensor, ends: tuple[float, float]) -> bool:
    """`values` is the compacted argument on the CPU. Its `ends` settle nearly every good call."""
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
