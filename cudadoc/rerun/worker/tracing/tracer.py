"""Sees every operator in the replay, and keeps the history of each storage that it writes."""

from __future__ import annotations

import collections
import inspect
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor

from ....program.source import frames
from ....support import torch_internals
from ....support.torch_internals import TorchDispatchMode
from ..cpu_cuda import precision
from .flow import Operator, OperatorInput, operator_of, result_history
from .trail import CodePlace, Extent, Seen, StorageHistory, extent_of, history_of, is_traceable, is_whole, set_history

_MAX_NODES = 100_000
_MAX_REREAD = 2**22  # bytes of a storage that are read again after a write to part of it


class OperatorTracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.stopped = False
        self.nodes: dict[int, tuple[CodePlace, int]] = {}  # an autograd node's number -> its line, and `count` then
        self._runs: collections.Counter[CodePlace] = collections.Counter()

    def trace(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = getattr(func, "_op", func)  # going round the Python wrapper keeps it out of the reported frames
        if self.stopped or not isinstance(func, torch_internals.OpOverload):
            return run(*args, **kwargs)
        operator = operator_of(func)
        self.count += 1
        with torch_internals.DisableTorchFunction():
            frame, runs = self._caller()
            self._note_node(frame)
            if operator.is_view or operator.name == "aten::_local_scalar_dense":
                return run(*args, **kwargs)
            written = [args[n] if n < len(args) else kwargs.get(name) for n, name in operator.writes]
            inputs = self._inputs(operator, args, kwargs) if written else None
            before = {id(tensor): history_of(tensor) for tensor in _tensors(written)}
            result = run(*args, **kwargs)
            for number, tensor in enumerate(_tensors(written or [result])):
                if inputs is None or operator.name.startswith("aten::_foreach_"):
                    inputs = self._inputs(operator, args, kwargs, number)
                history = _history_after(operator, frame, runs, tensor, inputs, args)
                if earlier := before.get(id(tensor)):
                    history = history if is_whole(tensor) else _merged(earlier, history, tensor)
                    history.written = self.count
                set_history(tensor, history)
            return result

    def _caller(self) -> tuple[FrameType | None, int | None]:
        """Returns the user's frame, and how often it had already made the call that it is in."""
        called, libraries = sys._getframe(1), frames.library_files
        while (frame := called.f_back) is not None:
            if frame.f_code.co_filename not in libraries and frames.is_users(frame):
                break
            called = frame
        if frame is None or called.f_code.co_flags & inspect.CO_GENERATOR:  # one frame then serves many calls
            return frame, None
        place = CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno)
        if called.f_trace_lines:  # marks the frame as counted, without keeping it and its tensors alive
            called.f_trace_lines = False
            self._runs[place] += 1
        return frame, self._runs[place] - 1

    def _inputs(self, operator: Operator, args: Any, kwargs: Any, number: int = 0) -> list[OperatorInput]:
        if operator.name == "aten::lift_fresh" or operator.uninitialised:
            return []
        if operator.name.startswith("aten::_foreach_"):
            args = [each[number] if type(each) is list and number < len(each) else each for each in args]
        values = [*args, *(value for name, value in kwargs.items() if name != "out")]
        if operator.name in ("aten::copy_", "aten::fill_", "aten::zero_") or operator.name.endswith("_like"):
            values[0] = None
        found = [(position, tensor) for position, value in enumerate(values) for tensor in _tensors([value])]
        return [
            OperatorInput(n, 0 if each.dtype == torch.bool else each.numel(), history_of(each)) for n, each in found
        ]

    def _note_node(self, frame: FrameType | None) -> None:
        """Notes the line of the newest autograd node, which is numbered just before its first operator runs."""
        number = torch_internals.autograd_sequence_number() - 1
        if frame is not None and number not in self.nodes:
            if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):  # a custom Function's
                frame = frames.user_frame(frame.f_back) or frame
            self.nodes[number] = CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno), self.count
            self.nodes.pop(number - _MAX_NODES, None)


# Set here, since a method of this name in the class body would be wrapped by code that imports all of Dynamo.
OperatorTracer.__torch_dispatch__ = OperatorTracer.trace  # type: ignore[method-assign, assignment]


def _history_after(
    operator: Operator, frame: FrameType | None, run: int | None, tensor: Tensor, inputs: list[OperatorInput], args: Any
) -> StorageHistory:
    """Returns the history of the values that an operator has just put into `tensor`."""
    role: Literal["written", "made"] = "written" if operator.writes else "made"
    if rounded := getattr(precision.rounding, "product", None):  # on the GPU, the product itself does the rounding
        operator = Operator(f"aten::{rounded}", False, (), (), False, False)
    place = None if frame is None else CodePlace(frame.f_code, frame.f_lasti, frame.f_lineno)
    extent = Extent() if operator.uninitialised else extent_of(tensor)
    seen = Seen(place, operator.name, role, tensor.dtype, run, _running_module(frame if extent.finite else None))
    has_non_finite_scalar = not extent.finite and any(type(each) is float and not math.isfinite(each) for each in args)
    return result_history(operator, seen, inputs, extent, has_non_finite_scalar)


def _merged(before: StorageHistory, part: StorageHistory, view: Tensor) -> StorageHistory:
    """Returns a storage's history after a write to part of it."""
    storage = view.untyped_storage()
    if storage.nbytes() <= _MAX_REREAD:
        extent = extent_of(view.new_empty(0).set_(storage))
    elif part.extent.has_nan:
        extent = part.extent
    else:
        extent = Extent(min(before.extent.low, part.extent.low), max(before.extent.high, part.extent.high))
    low = part.low if part.extent.low <= extent.low else before.low
    high = part.high if part.extent.high >= extent.high else before.high
    return StorageHistory(extent, low, high, before.non_finite if part.extent.finite else part.non_finite)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (list, tuple):
            yield from filter(is_traceable, value)
        elif is_traceable(value):
            yield value


def _running_module(last: FrameType | None) -> torch.nn.Module | None:
    """Returns the innermost module whose `forward` is running, looking no further out than the `last` frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            return module
        frame = None if frame is last else frame.f_back
    return None
