"""What happens at a checked call: nothing, a copy for later, or a wait and perhaps a stop."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..support import faults, torch_internals
from . import batching, context, intercept, orphans, runtime, static_cache
from .callers import Callers, pack
from .evidence.verdict import CallSite
from .evidence.violation import first_violation
from .intercept import OnError, Stop
from .layout import device_of
from .recorder import Recorder
from .rehearsal import refusal
from .rules import Check, Rule, gpu
from .runs import Runs
from .stops import Stops

_IN_CAPTURE = "in a CUDA graph capture"
_sync_debug_mode = torch_internals.sync_debug_mode or (
    lambda: torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()  # which would start CUDA
)


def why_not_wait() -> str | None:
    """A wait can deadlock with another rank's collective, and sync debug mode would report it as the user's."""
    if context.has_other_ranks():
        return "in a process group"
    if _sync_debug_mode():
        return "under set_sync_debug_mode"
    return None


@dataclass(slots=True)
class Cost:
    """What the checks in Python have cost this process."""

    checks: int = 0
    waits: int = 0
    seconds: float = 0  # a wait includes the time that the GPU spent on the user's own work


class Off:
    """Every mode has these members."""

    devices: frozenset[str] = frozenset()  # the calls on which it checks

    def waits(self, device: int) -> bool:
        """Whether a call on this GPU would now be judged at once."""
        return False

    def check(
        self, operator: str, rule: Rule, checks: list[Check], runs: int | None, where: CallSite | None
    ) -> OnError:
        """May raise `Stop`. Without `where`, the call's line is looked up in the stack when it is needed."""
        return None

    def describe(self) -> list[str]:
        return ["cudadoc is watching, with protection and the recorder off."]


class Recording(Off):
    """Copies each checked argument aside. It never waits, and stops nothing."""

    devices = frozenset(["cuda"])

    def __init__(self, key: str) -> None:
        self.recorder: Recorder | None = None
        self.refused: str | None = None  # why there can be no recorder
        self.starting = threading.Lock()
        self._key, self._stopped = key, False
        self.callers = Callers()

    def check(
        self, operator: str, rule: Rule, checks: list[Check], runs: int | None, where: CallSite | None
    ) -> OnError:
        recorder = self.recorder or self._start(device_of(checks))
        if recorder is None:
            return None
        operator, rule, checks = batching.as_written(operator, rule, checks)
        record, checks = (pack(where), checks) if where else self.callers.find(operator, rule, checks)
        return recorder.record(rule, checks, record, runs)

    def describe(self) -> list[str]:
        return [f"cudadoc is watching, with the recorder {'off' if self.refused else 'on'}. Protection is off."]

    def stop(self) -> None:
        """A thread that is already in `check` starts no recorder after this, and queues no copy."""
        with self.starting:
            self._stopped = True
        if self.recorder:
            self.recorder.stop()

    def _start(self, device: int) -> Recorder | None:
        with self.starting:
            if not (self.recorder or self.refused or self._stopped or runtime.is_capturing(device)):
                try:
                    orphans.sweep()
                    self.recorder = Recorder(self._key, device)
                except (RuntimeError, OSError) as error:
                    faults.note("starting the recorder", error)
                    self.refused = str(error).partition("\n")[0]
        return self.recorder


class Protection(Off):
    """Waits at each checked GPU call, and stops one that would kill the GPU. Where it may not wait, it records."""

    devices = frozenset(["cuda"])

    def __init__(self, stops: Stops, runs: Runs, cost: Cost, recording: Recording) -> None:
        self._stops, self._runs, self._cost, self._recording = stops, runs, cost, recording
        self._unprotected: collections.Counter[str] = collections.Counter()  # a reason -> the number of calls
        self._cache_positions = static_cache.Positions(cost)

    def waits(self, device: int) -> bool:
        return not (runtime.is_capturing(device) or why_not_wait())

    def check(
        self, operator: str, rule: Rule, checks: list[Check], runs: int | None, where: CallSite | None
    ) -> OnError:
        device = checks[0].tensor.get_device()  # -1 for an index on the host
        capturing = runtime.is_capturing(device if device >= 0 else device_of(checks))
        if reason := _IN_CAPTURE if capturing else why_not_wait():
            self._unprotected[reason] += 1
            return self._recording.check(operator, rule, checks, runs, where)
        if rule.unchecked and self._stops.found.warning and not gpu.asserts(operator, rule, checks[0]):
            return None  # one warning is enough for a cell
        if operator == static_cache.WRITE and self._cache_positions.are_valid(checks[0]):
            return None
        self._cost.waits += device >= 0
        bad = first_violation(checks)
        return None if bad is None else self._handle(operator, rule, checks, bad, runs, where)

    def _handle(
        self, operator: str, rule: Rule, checks: list[Check], bad: Check, runs: int | None, where: CallSite | None
    ) -> OnError:
        """The rule is broken, so the call is stopped unless the GPU is proven to survive it."""
        fatal, refused = True, None
        with faults.optional("judging a bad call"):
            runs = self._runs.with_unseen(runs, operator, checks[0])
            call = intercept.current_call()
            enforced = gpu.as_enforced(operator, checks, call.args, call.kwargs) if call else checks
            enforced = sorted(enforced, key=lambda check: not gpu.asserts(operator, rule, check))
            worst = bad if len(checks) == len(enforced) == 1 and enforced[0] is bad else first_violation(enforced)
            if worst is None:
                return None
            bad, fatal = worst, gpu.asserts(operator, rule, worst)
            refused = refusal(call, checks) if call and fatal else None
            operator, rule, bad = batching.violation_as_written(operator, rule, bad)
        if refused:
            raise Stop(refused)
        rule = rule._replace(unchecked=not fatal)
        if fatal:
            raise Stop(self._stops.add_stop(operator, rule, bad, "protected", runs, where))
        if self._stops.found.warning:
            return None
        self._stops.add_warning(operator, rule, bad, runs, where)
        return self._withdraw_warning

    def _withdraw_warning(self, error: Exception) -> None:
        """If the host refused the call, no kernel saw its values."""
        if not context.is_fatal(error):
            self._stops.found.warning = None

    def describe(self) -> list[str]:
        if reason := why_not_wait():
            lines = [f"cudadoc is watching, with the recorder on. Protection cannot wait for the GPU {reason}."]
        else:
            lines = ["cudadoc is watching, with protection on: it stops a call that would kill the GPU."]
        for reason, count in self._unprotected.items():
            instead = "went unchecked" if reason == _IN_CAPTURE else "went to the recorder instead"
            lines.append(
                f"{count:,} {'call' if count == 1 else 'calls'} {reason} could not be protected, and {instead}."
            )
        return lines


class Guard(Off):
    """Waits at each checked call, on the CPU too, and stops all that PyTorch's documented ranges forbid."""

    devices = frozenset(["cuda", "cpu"])

    def __init__(self, stops: Stops, runs: Runs, cost: Cost) -> None:
        self._stops, self._runs, self._cost = stops, runs, cost

    def waits(self, device: int) -> bool:
        return not runtime.is_capturing(device)

    def check(
        self, operator: str, rule: Rule, checks: list[Check], runs: int | None, where: CallSite | None
    ) -> OnError:
        on_gpu = any(check.tensor.is_cuda for check in checks)
        if on_gpu and not self.waits(device_of(checks)):
            return None
        self._cost.waits += on_gpu
        with _sync_debug_mode_off() if on_gpu else contextlib.nullcontext():
            written, rule, own_checks = batching.as_written(operator, rule, checks)
            if bad := first_violation(own_checks):
                with faults.optional("counting the runs"):
                    runs = self._runs.with_unseen(runs, operator, checks[0])
                raise Stop(self._stops.add_stop(written, rule, bad, "guarded", runs, where))
        return None

    def describe(self) -> list[str]:
        return ["cudadoc is guarding: it checks each risky call before it is launched."]


@contextlib.contextmanager
def _sync_debug_mode_off() -> Iterator[None]:
    """The guard was asked for, so it waits all the same. Its waits are not the ones that the user is looking for."""
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
