"""Tells which of the user's variables hold the bad value, or could."""

from __future__ import annotations

import collections
import functools
import math
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from ...program.adapters import adapt, datasets, pandas, transformers
from ...program.objects.peek import class_name, is_a
from ...program.objects.sizes import CONTAINERS
from ...program.objects.walk import children
from ...report import Finding
from ...support import torch_internals

_NOT_DATA = (int, float, str, type(None), types.ModuleType, torch.device, torch.dtype, torch.Generator)
_MACHINERY = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_MAX_LOOKED_AT = 200_000
_MAX_DEPTH = 5
_MAX_ELEMENTS = 10**8


class Holders:
    def __init__(self, finding: Finding, variables: Mapping[str, Any]) -> None:
        self._bad = [float(value) for value in finding.bad_values]
        self._of_tokens = finding.valid.kind != "label"
        self._variables = variables
        self.holds = functools.cache(lambda name: self._is_in(variables.get(name)))

    def is_bad_number(self, number: float | None) -> bool:
        return number in self._bad

    def among(self, names: set[str]) -> set[str]:
        """Those that could have supplied the value: all the data, unless some of it is seen to hold the value."""
        data = {name for name in names if name not in self._variables or _is_data(self._variables[name])}
        known = {name: self._variables[name] for name in data & self._variables.keys()}
        if not self._of_tokens:
            data -= {name for name, value in known.items() if transformers.is_tokenizer(value)}
        holding = {name for name in data & known.keys() if self.holds(name)}
        return holding | {name for name in data & known.keys() if _is_opaque(known[name])} if holding else data

    def keys_of(self, name: str, keys: set[str]) -> dict[str, bool]:
        """Those of the keys that are columns, keys or attributes of this variable, and whether each holds the value."""
        value = self._variables.get(name)
        if pandas.is_table(value):
            return {key: self._is_in(adapt(value).column(key)) for key in adapt(value).column_names() if key in keys}
        parts = dict(children(value, _MAX_LOOKED_AT))
        found = {key: parts[step] for key in keys for step in (f"[{key!r}]", f".{key}") if step in parts}
        return {key: _is_opaque(part) or self._is_in(part) for key, part in found.items()}

    def sharing_storage(self, name: str) -> set[str]:
        """The other variables that are views of the same memory."""
        spans = {other: span for other, value in list(self._variables.items()) if (span := _memory_of(value))}
        start, end = spans.get(name, (0, 0))
        return {other for other, span in spans.items() if span[0] < end and start < span[1] and other[0] != "_"}

    def _is_in(self, value: Any) -> bool:
        """Whether a bad value is among the numbers in it that the host can read."""
        waiting = collections.deque([(value, 0)])
        numpy = sys.modules.get("numpy")
        for _ in range(_MAX_LOOKED_AT):
            if not waiting:
                break
            part, depth = waiting.popleft()
            if type(part) in (int, float):
                found = part in self._bad
            elif is_a(part, torch.Tensor):
                found = part.is_cpu and part.layout == torch.strided and not part.is_nested and self._is_in_array(part)
            elif numpy and is_a(part, numpy.ndarray):
                found = (array := numpy.asarray(part)).dtype.kind in "iuf" and self._is_in_array(array)
            elif pandas.is_table(part):
                found = any(self._is_in(adapt(part).column(name)) for name in adapt(part).column_names())
            else:
                found = False
                if depth < _MAX_DEPTH and len(waiting) < _MAX_LOOKED_AT:
                    waiting.extend((inner, depth + 1) for inner in _data_in(part))
            if found:
                return True
        return False

    def _is_in_array(self, array: Any) -> bool:
        if math.prod(array.shape) > _MAX_ELEMENTS or getattr(array, "is_quantized", False):
            return False
        return any(bool((array != array if math.isnan(bad) else array == bad).any()) for bad in self._bad[:2])


def _data_in(value: Any) -> list[Any]:
    """A number held directly by an object is a setting, not data."""
    parts = [part for _, part in children(value, _MAX_LOOKED_AT)] if _is_data(value) else []
    return parts if is_a(value, *CONTAINERS) else [part for part in parts if type(part) not in (int, float)]


def _is_data(value: object) -> bool:
    return not is_a(value, *_NOT_DATA, *_MACHINERY, *_CODE) and not class_name(value).endswith(("Config", "Arguments"))


def _is_opaque(value: Any) -> bool:
    """Data that cannot be looked into from here."""
    return bool(value.is_cuda) if type(value) is torch.Tensor else datasets.is_dataset_or_splits(value)


def _memory_of(value: Any) -> tuple[int, int] | None:
    numpy = sys.modules.get("numpy")
    if type(value) is torch.Tensor and torch_internals.has_storage(value) and not value.is_meta:
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if numpy and type(value) is numpy.ndarray:
        return (start := value.__array_interface__["data"][0]), start + value.nbytes
    return None
