"""Reads the numbers in the user's tensors, arrays, lists and tables, within a budget."""

import itertools
import math
import types
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from ..program.adapters import adapt, pandas
from ..program.objects import peek
from ..program.objects.sizes import CONTAINERS
from ..program.objects.walk import Held, children, nearest_first
from .census import tally

MAX_LIST = 200_000
_MAX_ELEMENTS = 2_000_000  # of one column
_MAX_COLUMNS = 2000
_BUDGET = 6_000_000  # elements, for one report
_LIST_COST = 10  # how much slower a list is to read than an array
_MAX_SEARCHED = 10**8  # elements of an array that is searched for one value
_MAX_DEPTH = 5
_NOT_DATA = (
    *(int, float, str, type(None), type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType),
    *(torch.device, torch.dtype, torch.Generator, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler),
)


@dataclass
class Numbers:
    values: Tensor  # whole numbers on the CPU, with a row for each sample unless `lengths` is given
    lengths: Tensor | None = None  # of rows that differ in length, and that `values` holds end to end

    @cached_property
    def counts(self) -> dict[int, int]:
        return cast("dict[int, int]", tally(self.values))

    @property
    def row_count(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def rows_where(self, chosen: Tensor) -> Tensor:
        """Returns the positions of the rows in which the mask `chosen` marks some value."""
        if self.lengths is None:
            return chosen.reshape(len(chosen), -1).any(1).nonzero()[:, 0]
        rows: Tensor = torch.bucketize(chosen.nonzero()[:, 0], self.lengths.cumsum(0), right=True).unique()
        return rows


class NumberReader:
    def __init__(self, gpu_alive: bool) -> None:
        self._gpu_alive, self._room = gpu_alive, _BUDGET

    def is_readable(self, value: Any) -> bool:
        """Says whether a value is an ordinary tensor or array of numbers, in memory that can be reached."""
        if is_array(value):
            return bool(value.size)
        if not peek.is_a(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        is_plain = value.layout == torch.strided and not (value.is_nested or value.is_complex() or value.is_quantized)
        return bool(is_plain and (value.is_cpu or (value.is_cuda and self._gpu_alive)) and value.numel())

    def numbers(self, value: Any) -> Numbers | None:
        """Copies a value's numbers to the CPU. Returns None unless they are all whole, and fit the budget."""
        if pandas.is_series(value):
            value = next(iter(table_columns(value).values()), None)
        if type(value) in (list, tuple):
            return self._from_list(value)
        if not self.is_readable(value) or not value.ndim or not self._spend(math.prod(value.shape)):
            return None
        if is_array(value):
            value = torch.from_numpy(value.astype("float64" if value.dtype.kind == "f" else "int64", order="C"))
        tensor = Tensor.detach(value).cpu()
        is_whole = not tensor.is_floating_point() or (tensor.isfinite().all() and tensor.equal(tensor.round()))
        return Numbers(tensor.long()) if is_whole and tensor.dtype != torch.bool else None

    def has_non_finite(self, value: Any) -> bool | None:
        """Says whether a value holds NaN or +inf, or None if it cannot be read. -inf alone is how scores are masked."""
        if not self.is_readable(value):
            return None
        if is_array(value):
            return not float(value.max()) < math.inf if value.size <= _MAX_SEARCHED else None
        if value.is_floating_point() and value.element_size() > 1:
            return not Tensor.detach(value).max().item() < math.inf  # takes no memory, unlike isfinite()
        return None

    def holds(self, value: Any, wanted: Collection[float]) -> bool:
        """Says whether one of the wanted numbers is stored anywhere within a value."""
        for _, part, _ in nearest_first([("", value)], _stored_in, MAX_LIST, _MAX_DEPTH):
            elements = (each for _, each in children(part, MAX_LIST)) if peek.is_a(part, *CONTAINERS) else ()
            if self.is_readable(part) and math.prod(part.shape) <= _MAX_SEARCHED:
                marks = (part != part if math.isnan(each) else part == each for each in itertools.islice(wanted, 2))
                if any(each.any() for each in marks):
                    return True
            # A number that another object than a container holds directly is a setting.
            elif any(peek.is_number(each) and each in wanted for each in (part, *elements)):
                return True
        return False

    def _from_list(self, items: Any) -> Numbers | None:
        lengths = None
        if items and len(items) <= MAX_LIST and set(map(type, items)) == {list}:
            lengths = [len(row) for row in items]
            items = list(itertools.chain.from_iterable(items)) if sum(lengths) <= MAX_LIST else []
        if not 0 < len(items) <= MAX_LIST or not self._spend(len(items) * _LIST_COST):
            return None
        if not all(map(_is_integer, set(map(type, items)))) or not -(2**63) <= min(items) <= max(items) < 2**63:
            return None
        return Numbers(torch.tensor(list(map(int, items))), torch.tensor(lengths) if lengths else None)

    def _spend(self, elements: int) -> bool:
        if not 0 < elements <= min(_MAX_ELEMENTS, self._room):
            return False
        self._room -= elements
        return True


def table_columns(value: Any, names: Collection[object] | None = None) -> dict[Any, Any]:
    """Returns the columns of numbers in any library's table: those with these names, or else all."""
    table = adapt(value)
    if not table.is_table or len(value) > _MAX_ELEMENTS:
        return {}
    chosen = [name for name in table.column_names() if names is None or name in names][:_MAX_COLUMNS]
    return {name: column for name in chosen if (column := table.column(name)) is not None}


def is_array(value: Any) -> bool:
    """Says whether a value is a NumPy array of numbers."""
    is_numpy = peek.package_of(type(value)) == "numpy" and peek.class_name(value) in ("ndarray", "memmap")
    return is_numpy and value.dtype.kind in "iuf"


def is_data(value: object) -> bool:
    """Says whether a value could store samples, as against code, a model or a setting."""
    return not peek.is_a(value, *_NOT_DATA) and not peek.class_name(value).endswith(("Config", "Arguments"))


def _stored_in(value: Any) -> list[Held]:
    if pandas.is_table(value):
        return [("", column) for column in table_columns(value).values()]
    return children(value, MAX_LIST) if is_data(value) else []


def _is_integer(kind: type) -> bool:
    return kind is int or (peek.package_of(kind) == "numpy" and "int" in kind.__name__)
