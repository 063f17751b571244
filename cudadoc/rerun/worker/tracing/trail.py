"""The history of a storage's values, in constant space.

A value out of range is too low, too high or not finite. So each storage keeps three trails and no more: that of its
lowest value, of its highest, and of its NaN or inf.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ....support import torch_internals

MAX_STEPS = 8
_MAX_OPERATORS = 16


class CodePlace(NamedTuple):
    code: CodeType
    instruction: int
    line: int


class Seen(NamedTuple):
    """One operator's part in a trail."""

    place: CodePlace | None
    operator: str
    role: Literal["made", "changed", "written", "carried"]
    dtype: torch.dtype
    run: int | None
    module: Any = None
    before: Extent | None = None  # of the values that it changed


@dataclass
class Root:
    """Data that the tracer did not see being made."""

    variables: list[str] = field(default_factory=list)  # that held it when the cell began, the most direct first
    exact: bool = True  # they held this very value
    seen_made: bool = False  # it is a batch's field that the tracer saw a dataset's own code make
    in_batch: bool = False


class Trail(NamedTuple):
    steps: tuple[Seen, ...] = ()
    root: Root | None = None
    changed: bool = False  # since the root
    first_non_finite: Seen | None = None
    operators: tuple[str, ...] = ()
    from_non_finite: bool = False  # these are integers that were computed from a NaN or inf

    def then(self, seen: Seen) -> Trail:
        """Adds an operator. One step stands for each line: its last operator that did more than carry the value."""
        steps, carried = self.steps, seen.role == "carried"
        last = steps[-1].place if steps else None
        if last and seen.place and (last.code, last.line) == (seen.place.code, seen.place.line):
            earlier = steps[-1]
            before = earlier.before if earlier.role in ("made", "changed") else seen.before
            steps = steps if carried else (*steps[:-1], seen._replace(before=before))
        elif seen.place:
            steps = (*steps, seen) if len(steps) < MAX_STEPS else (*steps[:4], *steps[5:], seen)
        operators = (*self.operators[-_MAX_OPERATORS + 1 :], seen.operator)
        return self._replace(steps=steps, changed=self.changed or seen.role == "changed", operators=operators)


class Extent(NamedTuple):
    low: float = 0
    high: float = 0  # both are NaN if any value is

    @property
    def has_nan(self) -> bool:
        return self.high != self.high

    @property
    def finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf


@dataclass(slots=True)
class StorageHistory:
    extent: Extent
    low: Trail
    high: Trail
    non_finite: Trail
    written: int = 0  # the number of the last operator that wrote to the storage in place


def extent_of(tensor: Tensor) -> Extent:
    if tensor.dtype == torch.bool or not tensor.numel() or hasattr(tensor.untyped_storage(), "_cudadoc_zeros"):
        return Extent(0, int(tensor.dtype == torch.bool))
    try:
        low, high = torch.aminmax(tensor.detach())
        return Extent(low.item(), high.item())
    except (RuntimeError, TypeError):  # complex numbers, 8-bit floats and the like
        return Extent()


def is_traceable(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not torch_internals.no_torch_dispatch:
        return False
    return bool(value.is_cpu and not value.is_nested and torch_internals.has_storage(value))


def history_of(tensor: Tensor) -> StorageHistory:
    """Returns the history of a tensor's storage. If no operator has written it, the trails start at its root."""
    storage: Any = tensor.untyped_storage()
    if (history := getattr(storage, "_cudadoc_history", None)) is None:
        trail = Trail(root=root_of(tensor))
        history = StorageHistory(extent_of(tensor), trail, trail, trail)
        if is_whole(tensor):
            storage._cudadoc_history = history
    return history


def set_history(tensor: Tensor, history: StorageHistory) -> None:
    tensor.untyped_storage()._cudadoc_history = history  # type: ignore[attr-defined]


def root_of(tensor: Tensor) -> Root:
    root: Root = vars(tensor.untyped_storage()).setdefault("_cudadoc_root", Root())
    return root


def is_whole(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
