"""Tells large host data at a glance, without walking it or running its code."""

import array
import collections
import itertools
import sys
import types
from typing import Any

import torch

from .peek import attributes, is_a

LARGE = 2**20  # bytes
_OBJECT = 200  # what one object costs to walk, counted in bytes that could be copied in that time
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_HOLDS_GPU_DATA = -(2**80)


def is_large(value: object) -> bool:
    """Says whether saving a value should wait until a failure. Anything seen to hold GPU data cannot wait."""
    return weight(value) > LARGE


def weight(value: Any, depth: int = 3) -> int:
    """Estimates a size in bytes from a few elements. Torch functions must be disabled."""
    kind = type(value)
    if kind in (int, float, bool, type(None)):
        return _OBJECT // 2
    if kind in (str, bytes, bytearray, array.array):
        return _OBJECT // 2 + len(value) * getattr(value, "itemsize", 1)
    if issubclass(kind, torch.Tensor):
        base: Any = torch.Tensor
        on_gpu = base.is_cuda.__get__(value)
        return _HOLDS_GPU_DATA if on_gpu else int(10 * _OBJECT + base.numel(value) * base.element_size(value))
    if issubclass(kind, torch.nn.Module):
        return _HOLDS_GPU_DATA
    if container := next((each for each in CONTAINERS if issubclass(kind, each)), None):
        return _container_weight(value, container, depth)
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        return int(_OBJECT + (value.size * _OBJECT if value.dtype.hasobject else value.nbytes))
    if 0 < depth < 3 and not is_a(value, type, types.FunctionType, types.ModuleType):  # a record or a graph, say
        return 10 * _OBJECT + weight(attributes(value), depth)
    return _OBJECT


def _container_weight(value: Any, base: Any, depth: int) -> int:
    length: int = base.__len__(value)
    if not length or not depth:
        return _OBJECT + length * _OBJECT
    if base in (list, tuple):
        sample = [base.__getitem__(value, n) for n in range(0, length, max(1, length // 4))]
        sample.append(base.__getitem__(value, -1))
    else:
        elements = dict.values(value) if base is dict else base.__iter__(value)
        sample = list(itertools.islice(elements, 128 if depth == 3 else 16))
    weights = [weight(each, depth - 1) for each in sample]
    # A large element is left out by itself, and then costs its container little.
    return _OBJECT + length * sum(10 * _OBJECT if each > LARGE else each for each in weights) // len(sample)
