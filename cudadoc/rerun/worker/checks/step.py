"""Watches a trial's cells: no call may be stopped, and the failing step must be passed with a finite loss."""

import math
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from ....capture import intercept
from ....capture.evidence.violation import first_violation
from ....capture.rules import Check, Rule, gpu
from ....capture.runs import Runs, key_of
from ....explain.fix import Promise, Trial
from ....program.source import frames
from ....report import Finding
from ....support import torch_internals
from ...job import FixTarget
from ..checker import make_valid
from ..cpu_cuda import redirect
from ..dry.first_steps import FirstSteps
from .splits import SplitCheck

_MOMENT_SECONDS = 2  # the cell goes on for this long after the failing step, which may show a later failure
_PACED_RUNS = 3  # tell how long the others will take
_LOSS = re.compile(r"_loss|cross_entropy")
_OUT_OF_REACH = Trial("not_run", "On CPU, it could not reach the failing step in time.")


class StepCheck(TorchFunctionMode):
    """Sees risky calls through the interceptor, losses as a mode, and each loader's draws. `on_end` ends the trial."""

    devices = frozenset(["cpu"])
    on_end: Callable[[Trial], NoReturn]
    on_backward: Callable[[], None]
    steps: FirstSteps | None = None  # in the trial of a dry run's fix

    def __init__(self, finding: Finding, promise: Promise, splits: SplitCheck, target: FixTarget) -> None:
        self._finding, self._promise, self._splits, self._seconds = finding, promise, splits, target.seconds
        self._other_faults = {(each.op, each.valid.high) for each in target.other_faults}
        self._is_guarded = finding.is_guarded or target.dry_cell is not None
        high = finding.valid.high
        self.valid = replace(finding.valid, high=promise.new_size - 1 if promise.new_size and finding.bound else high)
        self._highs = {high, self.valid.high}
        self._has_cut = self._gave_bad_samples = self._is_due = False
        self._began = self._reached = math.inf  # when the failing cell began, and when it met the failing step
        self._runs, self._process = Runs(), os.getpid()
        self._interceptor = intercept.Interceptor(self)

    def begin(self) -> None:
        """Notes that the failing cell starts, and from now on steers its loaders."""
        self._began, iterators = time.monotonic(), torch_internals.DataLoaderIterator
        draw = iterators._next_index
        iterators._next_index = lambda iterator: self._steered(iterator, draw(iterator))

    def remove(self) -> None:
        self._interceptor.remove()
        self._began = math.inf

    @property
    def cut_a_loader(self) -> bool:
        return self._has_cut or bool(self.steps and self.steps.at_first_cut)

    def at_end_of_cell(self) -> Trial:
        if self.cut_a_loader:
            return Trial("passed", "the failing step now runs") if self._reached < math.inf else _OUT_OF_REACH
        return Trial("passed", "the failing cell now runs")

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> None:
        """Ends the trial at a call that the GPU would refuse, and counts those that may be the failing one."""
        finding, call, is_guarded = self._finding, intercept.current_call(), self._is_guarded
        if not (is_guarded or redirect.device_of_call([each.tensor for each in checks])) or not self._is_own_process:
            return
        bad = first_violation(checks)
        if bad and call and not is_guarded:
            bad = first_violation(gpu.as_enforced(operator, checks, call.args, call.kwargs))
        if bad and (operator.partition(".")[0], bad.high) in self._other_faults:
            return make_valid(bad)
        if bad and (is_guarded or finding.unchecked or gpu.asserts(operator, rule, bad)):
            self.on_end(Trial("failed", f"`{rule.call}` gets a bad value{_where()}."))
        same = [each for each in checks if each.kind == finding.valid.kind and each.high in self._highs]
        if self._began == math.inf or not (same and operator.startswith(finding.op)):
            return
        self.valid, promise = replace(self.valid, ignore=same[0].ignore), self._promise
        if promise.at_call and promise.mapping:
            allowed = {*promise.mapping.values(), *promise.skipped, same[0].ignore}
            if others := set(same[0].tensor.unique().tolist()) - allowed:
                problem = f"`{finding.call}` gets {min(others):g}, which is none of the new numbers."
                self.on_end(Trial("failed", problem))
        self._is_due = self._is_past_the_moment
        self._count(self._runs.count(key_of(operator, same[0])))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_backward = func in (torch.Tensor.backward, torch.autograd.backward)
        if is_backward:
            self.on_backward()
        result = func(*args, **kwargs or {})
        is_loss = _LOSS.search(name)
        if self._began == math.inf or not (is_backward or is_loss or self._is_due) or not self._is_own_process:
            return result
        loss = args[0] if is_backward else result if is_loss else None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and not loss.isfinite():
            self.on_end(Trial("failed", f"The loss is {loss.item()}{_where()}."))
        if is_backward:
            self._count(None)
        elif is_loss and _LOSS.search(self._finding.op):  # the fix may have chosen another loss
            self._count(self._runs.count((name, None, -1, 0)))
        if self._is_due or (is_backward and self._is_past_the_moment):
            self.on_end(Trial("passed", "the failing step now runs"))
        return result

    @property
    def _is_own_process(self) -> bool:
        return os.getpid() == self._process  # a loader's workers inherit all of this

    @property
    def _is_past_the_moment(self) -> bool:
        return time.monotonic() > self._reached + _MOMENT_SECONDS

    def _count(self, runs: int | None) -> None:
        """Notes a call that has run this often before, and gives up if the failing step is too far away."""
        now, needed = time.monotonic(), self._finding.runs
        if self._gave_bad_samples or (runs is not None and needed is not None and runs >= needed):
            self._reached = min(self._reached, now)
        elif runs and needed and not self._splits.failing:  # no loader can bring that step forward
            spent = now - self._began - _MOMENT_SECONDS
            if spent * needed / runs > self._seconds and runs >= _PACED_RUNS:
                self.on_end(_OUT_OF_REACH)

    def _steered(self, iterator: Any, drawn: Any) -> Any:
        """Puts the formerly bad samples in the failing loader's first batch, and cuts short any loader before it."""
        if self._gave_bad_samples or self._began == math.inf or type(drawn) is not list or not self._splits.failing:
            return drawn
        dataset, collate, *_ = torch_internals.loader_parts_of(iterator)
        if (positions := self._splits.formerly_bad(dataset, collate, self._promise)) is None:
            if torch_internals.batches_yielded_by(iterator) and time.monotonic() > self._began + _MOMENT_SECONDS:
                self._has_cut = True
                raise StopIteration
            return drawn
        self._gave_bad_samples = True
        first = positions[: max(1, len(drawn) // 2)]  # a batch of nothing but ignored labels would have no loss
        return [*first, *(index for index in drawn if index not in first)][: len(drawn)]


def _where() -> str:
    frame = frames.user_frame(sys._getframe())
    return f" at {frames.site_of(frame).where}" if frame else ""
