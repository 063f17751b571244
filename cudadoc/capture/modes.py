"""What each mode does at a checked call: it copies the argument for later, or waits and perhaps stops the call."""

import collections
import contextlib
from time import perf_counter
from typing import Literal

import torch

from ..report.render.words import counted
from ..support import faults, torch_internals
from . import batching, context, intercept, runtime, static_cache
from .evidence.violation import first_violation
from .intercept import OnError, Stop
from .native import CONSIDER_EVERY, FastPath
from .recorder import Recorder
from .rehearsal import refusal
from .rules import Check, Rule, gpu
from .rules.check import device_of
from .runs import Cost, Runs, key_of
from .stops import Stops

_IN_CAPTURE = "in a CUDA graph capture"
_sync_debug_mode = torch_internals.sync_debug_mode or (
    lambda: torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()  # which would start CUDA
)


class Checker:
    """Counts each call that it is shown, and records or judges the call as `mode` says."""

    def __init__(self, key: str) -> None:
        self.mode: Literal["off", "recorder", "protection", "guard"] = "off"
        self.devices: frozenset[str] = frozenset()  # the types of device whose calls it wants to be shown
        self.runs, self.stops, self.cost = Runs(), Stops(), Cost()
        self.recorder, self.native = Recorder(key), FastPath()
        self._unprotected: collections.Counter[str] = collections.Counter()  # a reason -> the number of calls
        self._cache_positions = static_cache.CachePositions(self.cost)

    def before(self, operator: str, rule: Rule, checks: list[Check]) -> OnError:
        """Checks a call that is about to be launched. See `intercept.Observer`."""
        cost, began, on_error = self.cost, perf_counter(), None
        cost.checks += 1
        runs = self.runs.count(key_of(operator, checks[0]))
        if self.mode == "protection":
            on_error = self._protect(operator, rule, checks, runs)
        elif self.mode == "recorder":
            on_error = self.recorder.record(operator, rule, checks, runs)
        elif self.mode == "guard":
            self._guard(operator, rule, checks, runs)
        cost.seconds += perf_counter() - began
        if not cost.checks % CONSIDER_EVERY:
            self.native.consider(cost.checks)
        return on_error

    def waits(self, device: int) -> bool:
        """Says whether a call on this GPU would now be judged at once."""
        judges = self.mode == "guard" or (self.mode == "protection" and not _why_not_wait())
        return judges and not runtime.is_capturing(device)

    def describe_mode(self) -> list[str]:
        """Returns the lines of `%cudadoc` that say what the mode does."""
        if self.mode == "off":
            return ["cudadoc is watching, with protection and the recorder off."]
        if self.mode == "guard":
            return ["cudadoc is guarding: it checks each risky call before it is launched."]
        if self.mode == "recorder":
            state = "off" if self.recorder.refused else "on"
            return [f"cudadoc is watching, with the recorder {state}. Protection is off."]
        if reason := _why_not_wait():
            lines = [f"cudadoc is watching, with the recorder on. Protection cannot wait for the GPU {reason}."]
        else:
            lines = ["cudadoc is watching, with protection on: it stops a call that would kill the GPU."]
        for reason, count in self._unprotected.items():
            instead = "went unchecked" if reason == _IN_CAPTURE else "went to the recorder instead"
            lines.append(f"{counted(count, 'call')} {reason} could not be protected, and {instead}.")
        return [*lines, self.native.describe()]

    def _protect(self, operator: str, rule: Rule, checks: list[Check], runs: int | None) -> OnError:
        """Waits for the call's values and judges them. Where it may not wait, it records them."""
        device = checks[0].tensor.get_device()  # -1 for an index on the host
        capturing = runtime.is_capturing(device if device >= 0 else device_of(checks))
        if reason := _IN_CAPTURE if capturing else _why_not_wait():
            self._unprotected[reason] += 1
            return self.recorder.record(operator, rule, checks, runs)
        if rule.unchecked and self.stops.found.warning and not gpu.asserts(operator, rule, checks[0]):
            return None  # one warning is enough for a cell
        if operator == static_cache.WRITE and self._cache_positions.are_valid(checks[0]):
            return None
        self.cost.waits += device >= 0
        bad = first_violation(checks)
        return None if bad is None else self._stop_or_warn(operator, rule, checks, bad, runs)

    def _stop_or_warn(self, operator: str, rule: Rule, checks: list[Check], bad: Check, runs: int | None) -> OnError:
        """Stops a call that has broken its rule, unless the GPU is proven to survive it."""
        fatal, refused = True, None
        with faults.optional("judging a bad call"):
            runs = self._with_native_runs(runs, operator, checks[0])
            call = intercept.current_call()
            enforced = gpu.as_enforced(operator, checks, call.args, call.kwargs) if call else checks
            enforced = sorted(enforced, key=lambda check: not gpu.asserts(operator, rule, check))
            worst = bad if len(checks) == len(enforced) == 1 and enforced[0] is bad else first_violation(enforced)
            if worst is None:
                return None
            bad, fatal = worst, gpu.asserts(operator, rule, worst)
            refused = refusal(call, checks) if call and fatal else None
            operator, rule, bad = batching.violation_as_written(operator, rule, bad)
        rule = rule._replace(unchecked=not fatal)
        if fatal:
            raise Stop(refused or self.stops.add_stop(operator, rule, bad, "protected", runs))
        return self.stops.add_warning(operator, rule, bad, runs)

    def _guard(self, operator: str, rule: Rule, checks: list[Check], runs: int | None) -> None:
        """Waits for the call's values, on the CPU too, and stops all that PyTorch's documented ranges forbid."""
        on_gpu = any(check.tensor.is_cuda for check in checks)
        if on_gpu and runtime.is_capturing(device_of(checks)):
            return
        self.cost.waits += on_gpu
        with context.sync_debug_mode_off() if on_gpu else contextlib.nullcontext():
            written, rule, own_checks = batching.as_written(operator, rule, checks)
            if bad := first_violation(own_checks):
                with faults.optional("counting the runs"):
                    runs = self._with_native_runs(runs, operator, checks[0])
                raise Stop(self.stops.add_stop(written, rule, bad, "guarded", runs))

    def _with_native_runs(self, runs: int | None, operator: str, check: Check) -> int | None:
        """Adds the calls that the check in C++ let through, which Python never saw."""
        return None if runs is None else runs + self.native.runs(key_of(operator, check))


def _why_not_wait() -> str | None:
    """Returns the reason why protection may not wait for the GPU now, if there is one."""
    if context.has_other_ranks():  # a wait can deadlock with another rank's collective
        return "in a process group"
    if _sync_debug_mode():  # it would report the wait as the user's
        return "under set_sync_debug_mode"
    return None
