"""Reads the numbers in the user's tensors, arrays and lists, within a budget."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..program.adapters import adapt, pandas
from ..program.objects import peek
from .census import tally

MAX_ELEMENTS = 2_000_000  # of one column
MAX_LIST = 200_000
_BUDGET = 6_000_000  # elements, for one report
_LIST_COST = 10  # how much slower a list is to read than an array
_MAX_CHECKED = 2**26  # elements of a host array that are searched for NaN


class Numbers(NamedTuple):
    values: Tensor  # whole numbers on the CPU, with a row for each sample unless `lengths` is given
    lengths: Tensor | None = None  # of rows that differ in length, and that `values` holds end to end

    @property
    def row_count(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def rows_where(self, chosen: Tensor) -> Tensor:
        if self.lengths is None:
            return chosen.reshape(len(chosen), -1).any(1).nonzero()[:, 0]
        rows: Tensor = torch.bucketize(chosen.nonzero()[:, 0], self.lengths.cumsum(0), right=True).unique()
        return rows


class Reader:
    def __init__(self, gpu_alive: bool) -> None:
        self._gpu_alive, self._room = gpu_alive, _BUDGET

    def is_readable(self, value: Any) -> bool:
        """Whether it is an ordinary tensor in memory that can be reached."""
        if not peek.is_a(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        is_plain = value.layout == torch.strided and not value.is_nested and not value.is_complex()
        return bool(is_plain and (value.is_cpu or (value.is_cuda and self._gpu_alive)) and value.numel())

    def numbers(self, value: Any) -> Numbers | None:
        """None unless it holds whole numbers only."""
        if pandas.is_series(value):
            value = (series := adapt(value)).column(series.column_names()[0])
        if type(value) in (list, tuple):
            return self._from_list(value)
        if is_array(value) and value.ndim and self._spend(value.size):
            tensor = torch.from_numpy(value.astype("float64" if value.dtype.kind == "f" else "int64", order="C"))
        elif self.is_readable(value) and value.dim() and value.dtype != torch.bool and self._spend(value.numel()):
            tensor = Tensor.detach(value).cpu()
        else:
            return None
        return whole_numbers(tensor)

    def has_non_finite(self, value: Any) -> bool | None:
        """Whether it holds NaN or +inf. None where that cannot be read. -inf alone is how scores are masked."""
        if is_array(value) and value.dtype.kind == "f" and 0 < value.size <= _MAX_CHECKED:
            return not float(value.max()) < float("inf")
        if self.is_readable(value) and value.is_floating_point() and value.element_size() > 1:
            return not Tensor.detach(value).max().item() < float("inf")  # takes no memory, unlike isfinite()
        return None

    def _from_list(self, items: Any) -> Numbers | None:
        lengths = None
        if items and len(items) <= MAX_LIST and set(map(type, items)) == {list}:
            lengths = [len(row) for row in items]
            items = list(itertools.chain.from_iterable(items)) if sum(lengths) <= MAX_LIST else []
        if not 0 < len(items) <= MAX_LIST or not self._spend(len(items) * _LIST_COST):
            return None
        if not all(kind is int or _is_numpy_integer(kind) for kind in set(map(type, items))):
            return None
        if not -(2**63) <= min(items) <= max(items) < 2**63:
            return None
        return Numbers(torch.tensor(list(map(int, items))), torch.tensor(lengths) if lengths else None)

    def _spend(self, elements: int) -> bool:
        if not 0 < elements <= min(MAX_ELEMENTS, self._room):
            return False
        self._room -= elements
        return True


def whole_numbers(tensor: Tensor) -> Numbers | None:
    if tensor.is_floating_point() and not (tensor.isfinite().all() and tensor.equal(tensor.round())):
        return None
    return Numbers(tensor.long())


def is_array(value: Any) -> bool:
    is_numpy = peek.package_of(type(value)) == "numpy" and peek.class_name(value) == "ndarray"
    return bool(is_numpy and value.dtype.kind in "iuf")


def whole_counts(values: Tensor) -> dict[int, int]:
    """Counts how often each value occurs in a tensor of integers, from the lowest."""
    return {int(value): count for value, count in tally(values).items()}


def _is_numpy_integer(kind: type) -> bool:
    return peek.package_of(kind) == "numpy" and "int" in kind.__name__
