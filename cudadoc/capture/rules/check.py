"""What a rule says about one call: which argument must lie in which range."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...report.finding import Valid, ValidKind
from .. import runtime

INDEX_KINDS = ("index", "token", "label")
TOTAL_KINDS = ("total", "mask_total")
MEASURED_KINDS = ("step", "row_total", "row_sum", *TOTAL_KINDS)  # they limit a quantity made from the elements
_NAMES = {"index": ("index", "input"), "token": ("input", "weight"), "label": ("target", "input")}
_INTEGERS = {torch.int64, torch.int32, torch.uint8}


class Check(NamedTuple):
    """One argument of a call, and its valid range. `kind`, `low`, `high` and `ignore` are as in `report.Valid`."""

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


class Bounds(NamedTuple):
    """The commonest rule as data, which the check in C++ reads too. Fields that end in `_at` are argument positions.

    With n the size of the table's dimension, each index must lie in 0 to n - 1, or equal the ignored value. A table
    of no dimensions has size 1. An index outside may be fine if no kernel reads it: only `Rule.checks` knows that.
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


def checks_within(bounds: Bounds, is_read: Callable[..., object] | None = None) -> Callable[..., list[Check]]:
    """Makes a rule's `checks`. `is_read` takes the operator's arguments, and says whether a kernel reads the index."""
    kind, index_at, table_at, fixed_dim, dim_at, wraps, ignore_at, _ = bounds
    name, table_name = _NAMES[kind]

    def checks(*arguments: Any, **_: Any) -> list[Check]:
        index, table = arguments[index_at], arguments[table_at]
        dim = fixed_dim if dim_at is None else arguments[dim_at]
        shape = table.shape
        rank = len(shape)
        if not is_integer(index) or not -(rank or 1) <= dim < (rank or 1) or (is_read and not is_read(*arguments)):
            return []
        size, axis = (shape[dim], dim % rank) if rank else (1, None)
        ignore = None if ignore_at is None else arguments[ignore_at]
        return [Check(index, table, kind, name, table_name, -size if wraps else 0, size - 1, axis, ignore)]

    return checks


def bounded(call: str, bounds: Bounds, is_read: Callable[..., object] | None = None, unchecked: bool = False) -> Rule:
    return Rule(call, checks_within(bounds, is_read), unchecked, bounds)


def allows(limits: Check | Valid, value: Any) -> Any:
    """Says whether a number keeps the rule, or which elements of a tensor do. NaN lies in no range."""
    if limits.kind == "assertion":
        return value != 0
    if limits.kind == "row_total":  # NaN is for the check of the weights to find
        return (value > 0) | (value != value)
    good = value == value if limits.low is None else value >= limits.low
    if limits.high is not None:
        good &= value <= limits.high
    if limits.kind in ("weight", "finite"):
        good &= abs(value) != math.inf
    if limits.ignore is not None:
        good |= value == limits.ignore
    return good


def is_bad(values: Tensor, limits: Check | Valid) -> Tensor:
    """Returns a flag for each value that says whether it breaks the rule."""
    if not values.is_floating_point():
        values = values.long()  # a bound above 255 would wrap around in a comparison with uint8
    good: Tensor = allows(limits, values)
    return ~good


def is_integer(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _INTEGERS and tensor.numel() > 0


def is_real(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel() > 0


def is_captured(tensor: Tensor) -> bool:
    """Says whether work on this tensor would go into a CUDA graph. A rule that launches anything must ask first."""
    return tensor.is_cuda and runtime.is_capturing(tensor.get_device())


def device_of(checks: list[Check]) -> int:
    """Returns the number of the GPU on which the call with these checks runs."""
    on_gpu = (tensor for check in checks for tensor in check[:2] if tensor is not None and tensor.is_cuda)
    tensor = next(on_gpu, None)
    return torch.cuda.current_device() if tensor is None else tensor.get_device()


def as_uploaded(check: Check, target: Tensor) -> Check:
    """Moves a pinned argument to `target`'s GPU, as the operator will.

    A queued copy may still be filling it. So it is read as the operator reads it: by an upload on the stream.
    """
    tensor = check.tensor
    if tensor.is_cuda or not target.is_cuda or not tensor.is_pinned() or is_captured(target):
        return check
    return check._replace(tensor=tensor.to(target.device, non_blocking=True), made_from=tensor)


def family(rule: Rule, *operators: str) -> dict[str, Rule]:
    """Returns the entries of the table that give these operators one rule."""
    return dict.fromkeys(operators, rule)
