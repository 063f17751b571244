"""What a rule says about one call: which argument must lie in which range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...report.finding import Valid, ValidKind

INDEX_KINDS = ("index", "token", "label")
_INTEGERS = {torch.int64, torch.int32, torch.uint8}


class Check(NamedTuple):
    """`kind`, `low`, `high` and `ignore` are as in `report.Valid`."""

    tensor: Tensor
    other: Tensor | None  # the argument that sets the limit, or that is worth showing beside it
    kind: ValidKind
    name: str
    other_name: str
    low: int | float | None
    high: int | float | None
    dim: int | None = None  # of `other`, where its size is the bound
    ignore: int | None = None
    message: str | None = None
    reported_low: int | None = None  # the documented limit, where `low` was widened to what a kernel tolerates
    made_from: Tensor | None = None  # the operator's argument, where the rule made `tensor` of it

    @property
    def argument(self) -> Tensor:
        return self.tensor if self.made_from is None else self.made_from

    @property
    def valid(self) -> Valid:
        return Valid(self.kind, self.low, self.high, self.ignore)


class Bounds(NamedTuple):
    """A rule as data. Fields that end in `_at` are positions among the operator's arguments.

    With n the size of the table's dimension, each index must lie in 0 to n - 1, or equal the ignored value. A table
    of no dimensions has size 1.
    """

    kind: ValidKind
    index_at: int
    table_at: int
    dim: int = 0  # it counts from the end if negative
    dim_at: int | None = None  # if given, this argument names the dimension instead
    wraps: bool = False  # -n to -1 are valid too
    ignore_at: int | None = None
    # As in x[i, :, j]: the index argument is a list, in which None skips a dimension, a bool or uint8 mask skips
    # as many as it has, and any other tensor indexes the next.
    one_per_dim: bool = False


class Rule(NamedTuple):
    call: str  # what users call the operator
    checks: Callable[..., list[Check]]  # takes the operator's own arguments
    unchecked: bool = False  # the GPU does not assert: it reads or writes out of bounds
    bounds: Bounds | None = None  # the same rule as data, for the commonest operators


class ValidRange(Protocol):
    """A `Check`, or the `Valid` of its finding."""

    @property
    def kind(self) -> str: ...
    @property
    def low(self) -> int | float | None: ...
    @property
    def high(self) -> int | float | None: ...
    @property
    def ignore(self) -> int | None: ...


def allows(limits: ValidRange, value: Any) -> Any:
    """Whether a number keeps the rule, or which elements of a tensor do. NaN lies in no range."""
    if limits.kind == "assertion":
        return value != 0
    if limits.kind == "row_total":  # NaN is for the check of the weights to find
        return (value > 0) | (value != value)
    good = value == value if limits.low is None else value >= limits.low
    if limits.high is not None:
        good &= value <= limits.high
    if limits.kind == "weight":
        good &= value != math.inf
    if limits.ignore is not None:
        good |= value == limits.ignore
    return good


def is_bad(values: Tensor, limits: ValidRange) -> Tensor:
    """Which of these values break the rule."""
    if not values.is_floating_point():
        values = values.long()  # a bound above 255 would wrap around in a comparison with uint8
    good: Tensor = allows(limits, values)
    return ~good


def is_integer(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _INTEGERS and tensor.numel() > 0


def is_real(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel() > 0


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor would go into a CUDA graph. A rule that launches anything must ask first."""
    on_side_stream = tensor.is_cuda and torch.cuda.current_stream(tensor.device).cuda_stream != 0
    return on_side_stream and torch.cuda.is_current_stream_capturing()


def as_uploaded(check: Check, target: Tensor) -> Check:
    """For an argument that may be on the host, which the operator then uploads to `target`'s device.

    A queued copy may still be filling a pinned one. So it is read as the operator reads it: by an upload on the stream.
    """
    tensor = check.tensor
    if tensor.is_cuda or not target.is_cuda or not tensor.is_pinned() or is_captured(target):
        return check
    return check._replace(tensor=tensor.to(target.device, non_blocking=True), made_from=tensor)


def family(rule: Rule, *operators: str) -> dict[str, Rule]:
    return dict.fromkeys(operators, rule)
