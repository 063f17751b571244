"""Follows which tensors may differ from the GPU's: those made from its random numbers, or from stand-in weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import draws, marks

_IN_PLACE = re.compile(r".*[a-z0-9]_$|__(set|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__$")


def may_differ(tensor: Tensor) -> bool:
    return hasattr(marks.holder(tensor), "_cudadoc_differs") or marks.is_stand_in(tensor)


def run(name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], ran_backward: bool) -> Any:
    """Makes one torch call, and marks what it wrote. After a backward pass, any weight may hold traces of a draw."""
    draws_before = draws.count()
    result = call(*args, **kwargs)
    if not (outputs := list(_tensors([result, args[0]] if args and _IN_PLACE.match(name) else [result]))):
        return result
    inputs = list(_tensors([*args, *kwargs.values()]))
    trained = ran_backward and draws_before > 0 and any(isinstance(each, torch.nn.Parameter) for each in inputs)
    if trained or draws.count() > draws_before or any(map(may_differ, inputs)):
        for tensor in outputs:
            marks.holder(tensor)._cudadoc_differs = True
    return result


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)) and value and (len(value) < 16 or isinstance(value[0], Tensor)):
            yield from _tensors(value)
