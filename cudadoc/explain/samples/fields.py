"""The parts of a sample or a batch, each with the path that reaches it."""

import collections
import itertools
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...program.adapters import adapt, pandas
from ...program.objects.peek import inherits, is_a, package_of
from ...program.objects.walk import children
from ..stored_numbers import NumberReader

_MAX_DEPTH = 4
_MAX_PARTS = 1024
_MAX_ATTRIBUTES = 16  # an object with more is machinery, not a record
_WIDE_ENOUGH = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


def leaves(value: Any, path: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yields each innermost part with its path. The records of an inner list share one, such as `[1][*]['labels']`."""
    parts = _parts(value) if depth else []
    if not parts:
        yield path, value
    of_records = bool(path) and is_a(value, list, tuple) and all(isinstance(part, Mapping) for _, part in parts)
    for step, part in parts:
        yield from leaves(part, path + ("[*]" if of_records else step), depth - 1)


def fields(value: Any, only: str | None = None) -> dict[str, Tensor]:
    """Returns the leaves that are numbers, as plain CPU tensors. Those that share a path are joined end to end."""
    found = collections.defaultdict(list)
    for path, leaf in leaves(value):
        if only in (None, path) and (tensor := as_tensor(leaf)) is not None and tensor.numel():
            found[path].append(tensor)
    return {path: same[0] if len(same) == 1 else joined(same) for path, same in found.items()}


def joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def is_image(value: object) -> bool:
    return inherits(value, "PIL", "Image")


def as_tensor(value: Any) -> Tensor | None:
    """Converts a value to a plain CPU tensor. None unless the value holds real numbers."""
    numpy = sys.modules.get("numpy")
    if is_a(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_complex():
            return None
        tensor: Tensor = Tensor.as_subclass(Tensor.detach(value), Tensor).cpu()
        if tensor.dtype in _WIDE_ENOUGH:
            return tensor
        return tensor.float() if tensor.is_floating_point() else tensor.long()
    if numpy and (is_a(value, numpy.ndarray, numpy.generic) or is_image(value)):
        array = numpy.asarray(value)
        if array.dtype.kind not in "biuf":
            return None
        return as_tensor(torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("="), order="C")))
    if type(value) in (int, float) or _is_list_of_numbers(value):
        try:
            tensor = torch.tensor(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):  # it is ragged or mixed, or a number is too large
            return None
        return torch.tensor(value, dtype=torch.float64) if tensor.is_floating_point() else tensor.long()
    return None


def as_array(value: Any, alive: bool) -> Any:
    """Returns a tensor, array or list of numbers whose rows can be read without running the user's code, or None.

    Of a Series it returns the array. `alive` says that the GPU can still be read.
    """
    if pandas.is_series(value):
        value = adapt(value).column(adapt(value).column_names()[0])
    if type(value) is Tensor:
        return value if NumberReader(alive).is_readable(value) and value.dim() else None
    if package_of(type(value)) == "numpy" and inherits(value, "numpy", "ndarray"):
        return value if value.dtype.kind in "iuf" and value.ndim and value.size else None
    return value if _is_list_of_numbers(value) else None


def _is_list_of_numbers(value: Any) -> bool:
    """Says whether a value is a list of numbers, or of equally long such lists. Most fail at the first element."""
    if type(value) is not list or not value:
        return False
    if type(value[0]) is list:
        return _is_list_of_numbers(value[0]) and all(type(row) is list and len(row) == len(value[0]) for row in value)
    return isinstance(value[0], numbers.Real) and all(isinstance(number, numbers.Real) for number in value)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if is_a(value, Tensor, torch.nn.Module) or is_image(value) or _is_list_of_numbers(value):
        return []
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in itertools.islice(value.items(), _MAX_PARTS)]
    if is_a(value, list, tuple):
        return [(f"[{number}]", part) for number, part in enumerate(itertools.islice(value, _MAX_PARTS))]
    if (named := (adapter := adapt(value)).fields()) is not None:
        by_attribute = not adapter.is_table
        return [(f".{key}" if by_attribute and type(key) is str else f"[{key!r}]", part) for key, part in named.items()]
    if hasattr(type(value), "__getitem__"):  # a dataset, a table or an array
        return []
    own = [(step, part) for step, part in children(value, _MAX_ATTRIBUTES + 1) if not step.startswith("._")]
    return own if len(own) <= _MAX_ATTRIBUTES else []
