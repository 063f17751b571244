"""Finds the user's line behind an operator call. The work is done once for each distinct chain of frames."""

from __future__ import annotations

import dataclasses
import marshal
import sys
import threading
from types import CodeType, FrameType
from typing import Any

import torch

from ..report import Finding, Site
from ..rules import Check, Rule
from ..source import frames

_FUNCTIONAL = torch.nn.functional.cross_entropy.__code__.co_filename
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_RESHAPES = {"cross_entropy", "nll_loss", "embedding_bag"}
_MAX_CALLERS = 4096
_MAX_FRAMES = 12


@dataclasses.dataclass
class Caller:
    record: bytes  # the operator, the call and the lines, in the form that the recorder stores
    reshaping_depth: int | None  # how far above the first outside frame the arguments are still as the user passed them
    runs: int = 0


class Callers:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Caller] = {}
        self._kinds: dict[int, tuple[bool, CodeType]] = {}  # id(code) -> is it the user's, and the code to keep that id

    def forget(self) -> None:
        """Starts counting runs afresh."""
        self._known, self._kinds = {}, {}

    def current(self, operator: str, rule: Rule, checks: list[Check]) -> tuple[Caller, int, list[Check]]:
        """The caller, how often it has run before, and the checks on the arguments as the user shaped them."""
        start: FrameType | None = sys._getframe(1)
        while start is not None and frames.is_own(start.f_code):
            start = start.f_back
        node = torch._C._current_autograd_node()
        node_name = None if node is None else node.name()
        key: list[Any] = [operator, node_name]
        user = self._walk(start, key)
        if user is None and node is not None:  # the GPU's autograd thread has none of the user's frames
            user = self._walk(_waiting_for_backward(), key)
        caller = self._known.get(known_as := tuple(key))
        if caller is None:
            if len(self._known) >= _MAX_CALLERS:
                self.forget()
            caller = self._known[known_as] = _describe(operator, rule, node_name, start, user)
        caller.runs += 1
        if caller.reshaping_depth is not None and start is not None:
            checks = _as_passed(checks, start, caller.reshaping_depth)
        return caller, caller.runs - 1, checks

    def _walk(self, frame: FrameType | None, key: list[Any]) -> FrameType | None:
        kinds = self._kinds
        while frame is not None:
            code = id(frame.f_code)
            key += code, frame.f_lasti
            kind = kinds.get(code)
            if kind is None:
                kind = kinds[code] = frames.is_users(frame), frame.f_code
            if kind[0]:
                return frame
            frame = frame.f_back
        return None


def attribute(finding: Finding, record: bytes, runs: int) -> None:
    """Fills in who made the call."""
    finding.op, finding.call, finding.unchecked, finding.backward, site, library = marshal.loads(record)
    finding.site, finding.frames, finding.runs = Site(*site), [Site(*frame) for frame in library], runs


def _waiting_for_backward() -> FrameType | None:
    me = threading.get_ident()
    waiting = [
        frame
        for thread, frame in sys._current_frames().items()
        if frame.f_code is _ENGINE and thread != me and frames.user_frame(frame)
    ]
    return waiting[0] if len(waiting) == 1 else None  # with several, any choice would be a guess


def _describe(operator: str, rule: Rule, node: str | None, start: FrameType | None, user: FrameType | None) -> Caller:
    between, frame = [], start
    while frame is not None and frame is not user:
        between.append(frame)
        frame = frame.f_back
    if user is not None:
        site = frames.site_of(user)
    else:  # a library's own thread, as in DataParallel
        site = frames.site_of(between[0]) if between else Site("", 0)
    call, depth = rule.call, None
    if between and between[0].f_code.co_filename == _FUNCTIONAL:
        call = between[0].f_code.co_name
        if call in _RESHAPES and operator != "aten::nll_loss_forward":
            depth = int(call == "embedding_bag")  # which rebinds its argument, so look at nn.EmbeddingBag's
    elif call == "gather" and "take_along_dim" in (frames.site_of(between[0]) if between else site).code:
        call = "take_along_dim"
    shown = [each for each in between if not _is_plumbing(each.f_code)][:_MAX_FRAMES]
    library = [dataclasses.astuple(frames.site_of(each)) for each in reversed(shown)]
    record = (operator.partition(".")[0], call, rule.unchecked, node, dataclasses.astuple(site), library)
    return Caller(marshal.dumps(record), depth)


def _is_plumbing(code: CodeType) -> bool:
    return frames.is_own(code) or code.co_name in ("_call_impl", "_wrapped_call_impl", "__call__", "decorate_context")


def _as_passed(checks: list[Check], frame: FrameType, depth: int) -> list[Check]:
    """The losses reshape a target to three dimensions, and embedding_bag flattens its input."""
    first = checks[0]
    if depth:
        if frame.f_back is None or frame.f_back.f_code is not torch.nn.EmbeddingBag.forward.__code__:
            return checks
        frame = frame.f_back
    elif first.tensor.dim() != 3 or first.tensor.shape[1] != 1:
        return checks
    variables = frame.f_locals
    passed = variables.get(first.name)
    if not isinstance(passed, torch.Tensor) or passed.numel() != first.tensor.numel():
        return checks
    other = first.other
    if not depth and other is not None and variables["input"].numel() == other.numel():
        other = other.reshape(variables["input"].shape)
    return [first._replace(tensor=first.tensor.reshape(passed.shape), other=other), *checks[1:]]
