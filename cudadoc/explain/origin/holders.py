"""Tells which of the user's variables hold the bad value, or could."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ...program.adapters import adapt, datasets, transformers
from ...program.objects.walk import children
from ...report import Finding
from ...support import torch_internals
from ..stored_numbers import MAX_LIST, NumberReader, is_array, is_data, table_columns


class Holders:
    def __init__(self, finding: Finding, variables: Mapping[str, Any]) -> None:
        self.bad = [float(value) for value in finding.bad_values]
        self._is_label = finding.valid.kind == "label"
        self._variables, self._reader = variables, NumberReader(gpu_alive=False)
        self.holds = functools.cache(lambda name: self._reader.holds(variables.get(name), self.bad))

    def among(self, names: set[str]) -> set[str]:
        """Returns the names that could have supplied the value: all data, unless some is seen to hold the value."""
        variables = self._variables
        data = {name for name in names if name not in variables or is_data(variables[name])}
        if self._is_label:
            data = {name for name in data if not transformers.is_tokenizer(variables.get(name))}
        holding = set(filter(self.holds, data))
        return holding | {name for name in data if _is_opaque(variables.get(name))} if holding else data

    def part_lacks_value(self, name: str, item: str) -> bool:
        """Says whether a variable has this column, key or attribute, and the bad value is not in it."""
        value = self._variables.get(name)
        if item in adapt(value).column_names():
            return not self._reader.holds(table_columns(value, [item]), self.bad)
        parts = [part for step, part in children(value, MAX_LIST) if step in (f"[{item!r}]", f".{item}")]
        return any(not _is_opaque(part) and not self._reader.holds(part, self.bad) for part in parts)

    def sharing_storage(self, name: str) -> set[str]:
        """Returns the variables that are views of the same memory as this one."""
        spans = {other: span for other, value in list(self._variables.items()) if (span := _memory_of(value))}
        start, end = spans.get(name, (0, 0))
        return {other for other, span in spans.items() if span[0] < end and start < span[1] and other[0] != "_"}


def _is_opaque(value: Any) -> bool:
    """Says whether a value is data that is not looked into from here."""
    return bool(value.is_cuda) if type(value) is torch.Tensor else datasets.is_dataset_or_splits(value)


def _memory_of(value: Any) -> tuple[int, int] | None:
    if type(value) is torch.Tensor and torch_internals.has_storage(value) and not value.is_meta:
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if is_array(value):
        return (start := value.__array_interface__["data"][0]), start + value.nbytes
    return None
