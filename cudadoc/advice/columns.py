"""Finds the whole column of labels or ids behind a batch. A batch alone cannot show that a value never occurs."""

from __future__ import annotations

import math
import re
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..report import Finding
from . import peek
from .survey import Survey

_LABELS = re.compile(r"(?i)(^|[^a-z])(y|ys|labels?|targets?|class|classes|masks?)($|[^a-z])")
_MAX_ELEMENTS = 1_200_000  # in all the columns that are read
_LIST_COST = 12  # how much slower a list is to read than an array
_SORT_COST = 20
_MAX_COLUMNS = 16
_MAX_FRAME_COLUMNS = 200
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass
class Column:
    path: str
    library: str  # torch, numpy, pandas or list
    minimum: int
    maximum: int
    distinct: int


def find_column(finding: Finding, survey: Survey, related: set[str], batches: set[str]) -> Column | None:
    """It must hold every bad value, and either be named like the argument or have as many values as the bound."""
    bad = [value for value in finding.bad_values if isinstance(value, int)]
    is_labels = finding.valid.kind == "label"
    if not bad:
        return None

    def is_named(path: str) -> bool:
        words = re.findall(r"\w+", path)
        return bool(is_labels and _LABELS.search(path)) or words[0] in related or words[-1] in related

    found: list[tuple[bool, int, Column]] = []
    room = _MAX_ELEMENTS
    candidates = [each for each in _candidates(survey) if re.split(r"\W", each[0])[0] not in batches]
    candidates.sort(key=lambda each: (not is_named(each[0]), -each[2]))
    for path, library, size, data in [each for each in candidates if each[2] <= room][:_MAX_COLUMNS]:
        if (cost := size * (_LIST_COST if library == "list" else 1)) > room:
            continue
        room -= cost
        if (values := _read(library, data)) is None:
            continue
        low, high = (int(end) for end in torch.aminmax(values))
        if low > bad[0] or high < bad[-1]:
            continue
        if high - low < _MAX_ELEMENTS:
            present = (values - low if low else values).bincount().nonzero()[:, 0] + low
        elif size * _SORT_COST <= room:
            room -= size * _SORT_COST
            present = values.unique()
        else:
            continue
        column = Column(path, library, low, high, len(present))
        if torch.isin(present.new_tensor(bad), present).all() and _fits(finding, column, size, is_named(path)):
            found.append((is_named(path) if is_labels else column.distinct == finding.bound, size, column))
    return max(found, key=lambda each: each[:2])[2] if found else None


def _fits(finding: Finding, column: Column, size: int, is_named: bool) -> bool:
    spread, elements = finding.spread, math.prod(finding.tensors[0].shape)
    if spread.minimum is not None and column.minimum > spread.minimum:
        return False
    if column.maximum < (spread.maximum or 0) or column.distinct < (spread.distinct or 0):
        return False
    if column.distinct == finding.bound:
        return is_named or size > elements or column.maximum == spread.maximum
    return is_named and size > elements and 2 * column.distinct <= size  # a list of row numbers is no column of labels


def _candidates(survey: Survey) -> Iterator[tuple[str, str, int, Any]]:
    for path, tensor in survey.tensors:
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if is_plain and tensor.dtype in _INTEGERS and tensor.numel() > 1:
            yield path, "torch", tensor.numel(), tensor
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    frames = 0
    for path, value in survey.others:
        kind = type(value)
        if kind is list and len(value) > 1 and type(value[0]) is int:
            yield path, "list", len(value), value
        elif numpy and kind is numpy.ndarray and value.dtype.kind in "iu" and value.size > 1:
            yield path, "numpy", value.size, value
        elif pandas and kind is pandas.Series and _is_integer(value.dtype) and len(value) > 1:
            yield path, "pandas", len(value), (value, None)
        elif (
            pandas and kind is pandas.DataFrame and value.shape[1] <= _MAX_FRAME_COLUMNS and (frames := frames + 1) < 7
        ):
            for name, dtype in zip(value.columns, value.dtypes, strict=True):
                if type(name) is str and _is_integer(dtype) and len(value) > 1:
                    yield f"{path}[{name!r}]", "pandas", len(value), (value, name)


def _is_integer(dtype: Any) -> bool:
    return peek.package_of(type(dtype)) == "numpy" and dtype.kind in "iu"


def _read(library: str, data: Any) -> Tensor | None:
    if library == "torch":
        return Tensor.reshape(data, -1).long()
    if library == "list":
        try:
            return torch.frombuffer(array("q", data), dtype=torch.int64) if set(map(type, data)) == {int} else None
        except OverflowError:
            return None
    if library == "pandas":
        data = (data[0] if data[1] is None else data[0][data[1]]).to_numpy()
    return torch.from_numpy(data.astype("int64", order="C").reshape(-1))
