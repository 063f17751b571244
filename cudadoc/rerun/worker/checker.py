"""Checks each call in the replay, and ends the replay at the one that the GPU would refuse."""

import os
import sys
import threading
import traceback
from collections.abc import Callable

import torch

from ...capture import batching, errors, intercept
from ...capture.callers import locate
from ...capture.evidence.violation import evidence_of, first_violation
from ...capture.rehearsal import refusal
from ...capture.rules import Check, Rule, gpu
from ...capture.rules.check import is_bad
from ...capture.runs import Runs, key_of
from ...program.source import frames
from ...report import Finding, plain
from ...support import faults
from ..job import Job, Outcome, StepTarget
from ..merge import is_same_call
from .cpu_cuda import api, redirect
from .tracing.builder import OriginBuilder


class ReplayChecker:
    """Sees each risky call through the interceptor, as protection does in the kernel."""

    devices = frozenset(["cpu"])

    def __init__(self, job: Job, builder: OriginBuilder, end: Callable[[Outcome], None]) -> None:
        self.expected_runs = 0  # of the call that failed in the notebook
        self.in_failing_cell = False
        self._builder, self._end = builder, end
        self._expected, self._target = job.expected, job.target
        self._is_guarded = bool(job.expected and job.expected.is_guarded)
        self._runs, self._process = Runs(), os.getpid()
        if job.expected and job.expected.device and job.expected.evidence == "recorded":
            api.first_device = torch.device(job.expected.device)
        self._interceptor = intercept.Interceptor(self)

    def begin(self) -> None:
        """Notes that the failing cell or step starts."""
        self.in_failing_cell = True
        self._runs.forget()

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> None:
        """Counts a call. A bad one ends the replay if it is the failure, and otherwise raises as in the notebook."""
        device = redirect.device_of_call([check.tensor for check in checks])
        # A bad index on the CPU raises an ordinary exception, which a correct program may catch.
        if not (device or self._is_guarded) or os.getpid() != self._process:
            return
        replica, expected, call = api.running_device, self._expected, intercept.current_call()
        _, high, _, address = key_of(operator, checks[0])
        if device and replica:
            device, address = replica, 0  # a replica's tables are no parameters
        runs = self._runs.count((operator, high, device.index if device else -1, address))
        if runs is not None and expected and operator.startswith(expected.op) and high == expected.valid.high:
            self.expected_runs = max(self.expected_runs, runs + 1)
        if threading.current_thread() is not threading.main_thread():
            runs = None  # it depends on the order of the threads
        if self._is_guarded:
            operator, rule, checks = batching.as_written(operator, rule, checks)
        check = first_violation(checks)
        if check and not self._is_guarded and call:
            check = first_violation(gpu.as_enforced(operator, checks, call.args, call.kwargs))
        if check is None:
            return
        fatal = gpu.asserts(operator, rule, check)
        operator, rule, check = batching.violation_as_written(operator, rule, check)
        where, (check,) = locate(operator, rule, [check])
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frames.is_users(frame))
        callers = [frames.site_of(frame) for frame in stack]
        if expected and not callers and isinstance(self._target, StepTarget):
            where = where._replace(site=expected.site)  # a library's step runs without the line that began its loop
        evidence = evidence_of(check, where, "replayed", runs, device=str(device or "cpu"))
        outcome = Outcome("reproduced", finding=evidence.finding, callers=callers)
        may_be_refused = fatal and not self._is_guarded and not (expected and is_same_call(expected, outcome))
        if may_be_refused and call and (refused := refusal(call, checks)):
            raise intercept.Stop(refused)
        if self._is_the_failure(evidence.finding, outcome):
            self._builder.complete(outcome, check.tensor, evidence, expected)
            outcome.matches_record = bool(expected and _has_recorded_values(evidence.values, expected))
            self._end(outcome)
        problem = f"{where.call} got a value out of range"  # it raised in the notebook too, where the program went on
        if self._is_guarded:
            raise intercept.Stop(errors.BadValueError(problem))
        if fatal:
            raise intercept.Stop(errors.stopped_call(problem))

    def _is_the_failure(self, found: Finding, outcome: Outcome) -> bool:
        expected = self._expected
        if expected is None or not (expected.is_guarded or expected.evidence == "protected"):
            return self.in_failing_cell  # the first bad call killed the GPU
        if not (self.in_failing_cell and is_same_call(expected, outcome)):
            return False
        if not isinstance(self._target, StepTarget):
            return True
        if self._target.batches and not self._target.batch_is_known and found.bad_positions != expected.bad_positions:
            return False  # its samples would be those of another batch
        return _kinds_of_value(found) == _kinds_of_value(expected)


def make_valid(check: Check) -> None:
    """Overwrites an argument's bad values with the lowest valid one, so that the program can go on past the call."""
    with faults.may_fail("overwriting bad values"):  # an expanded tensor cannot be written
        check.tensor.data.masked_fill_(is_bad(check.tensor.data, check), max(check.low or 0, 0))


def _kinds_of_value(finding: Finding) -> set[object]:
    """Returns the bad values with all fractions as one, since rounding or dropout can change those."""
    return {float if type(value) is float and not value.is_integer() else value for value in finding.bad_values}


def _has_recorded_values(values: torch.Tensor | None, recorded: Finding) -> bool:
    """Says whether an argument of which the recorder saw only the extremes has those, in the same places."""
    if values is None or recorded.bad_count is not None or list(values.shape) != recorded.tensors[0].shape:
        return False
    pairs = zip(recorded.bad_positions, recorded.position_values, strict=False)
    return all(plain(values[tuple(position)].item()) == value for position, value in pairs)
