"""Protection, the recorder and the guard behind one switch, for notebooks and scripts alike."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from time import perf_counter

import torch

from ..report.render.words import counted
from ..support import faults, torch_internals
from . import compiled, context, modes, native, orphans, pages, pinned, ring, runtime
from .evidence.verdict import CallSite, Evidence
from .intercept import Interceptor, OnError
from .rules import Check, Rule
from .runs import Runs, key_of
from .stops import Stops

_live: weakref.WeakSet[Watcher] = weakref.WeakSet()
_OFF = modes.Off()


class Watcher:
    """`key` names the notebook or script, so that `recover` finds this process's ring if it dies."""

    def __init__(self, key: str, record: bool = True, guard: bool = False, protect: bool = False) -> None:
        self.key = key
        self.record = self.guard = self.protect = False  # what was asked for: set them through `switch`
        self.mode = _OFF
        self.devices = self.mode.devices
        self.runs, self.stops, self.cost = Runs(), Stops(), modes.Cost()
        self.on_stop = self.stops.on_stop
        self.native = native.FastPath()
        self.runs.elsewhere = self.native.runs
        self.unsupported: str | None = None  # why operators cannot be intercepted on this torch
        self.forked = False
        self._recording = modes.Recording(key)
        self._protection = modes.Protection(self.stops, self.runs, self.cost, self._recording)
        self._guard = modes.Guard(self.stops, self.runs, self.cost)
        self._interceptor: Interceptor | None = None
        self._pinned: pinned.CatchAllSetting | pinned.Holder | None = None
        with faults.may_fail("protecting pinned memory"):  # it needs private names of torch's
            self._pinned = pinned.prevent_aborts()
        runtime.enlarge_stderr_pipe()
        self.switch(record, guard, protect)
        _live.add(self)

    @staticmethod
    def active() -> Watcher | None:
        """The one that this process already has. A second would take the intercepted calls away from it."""
        return next(iter(_live), None)

    def switch(self, record: bool, guard: bool, protect: bool | None = None) -> None:
        """The guard comes first. Protection needs `record`, and stays as it was if it is not given."""
        self.record, self.guard = record, guard
        self.protect = self.protect if protect is None else protect
        wanted = guard or (record and torch.backends.cuda.is_built())
        if wanted and not self._interceptor and not self.unsupported:
            try:
                self._interceptor = Interceptor(self)
            except Exception as error:
                faults.note("intercepting operators", error)
                self.unsupported = f"{type(error).__name__}: {error}"
        elif self._interceptor and not wanted:
            self._interceptor.remove()
            self._interceptor = None
        mode = self._guard if guard else self._protection if self.protect else self._recording
        self.mode = mode if self._interceptor else _OFF
        self.devices = self.mode.devices
        with faults.optional("switching the native check"):
            self.native.switch(self.mode is self._protection)
        compiled.watch(None if self.mode is _OFF else self, eager=self.mode is self._guard)

    def before(self, operator: str, rule: Rule, checks: list[Check], where: CallSite | None = None) -> OnError:
        cost, began = self.cost, perf_counter()
        cost.checks += 1
        on_error = self.mode.check(operator, rule, checks, self.runs.count(key_of(operator, checks[0])), where)
        cost.seconds += perf_counter() - began
        if not cost.checks % native.CONSIDER_EVERY:
            self.native.consider(cost.checks)
        return on_error

    def begin(self) -> None:
        """A cell or script starts."""
        self.runs.forget()
        self._recording.callers.forget()
        self.stops.found.stopped_earlier = True
        self.native.forget_runs()
        self.native.consider(self.cost.checks)

    @property
    def stopped(self) -> Evidence | None:
        """The last call that was stopped and has not been reported."""
        return self.stops.found.stopped

    def all_well(self) -> None:
        """The GPU has finished everything so far without failing."""
        if self._interceptor:
            self._interceptor.last_problem = None
        self.reported()
        if self._pinned:
            self._pinned.tidy()

    def reported(self) -> None:
        """Nothing recorded so far needs to outlive this process."""
        if recorder := self._recording.recorder:
            recorder.clear()

    def verdict(self, error: BaseException) -> ring.Verdict | None:
        """What is known about the error that killed the context, or None if no call was being checked."""
        asserted = "assert" in str(error).partition("\n")[0]
        verdict = ring.Verdict(None)
        if recorder := self._recording.recorder:
            with torch_internals.DisableTorchFunction():
                verdict = ring.judge(recorder.pages.memory, include_unchecked=not asserted)
        if not verdict.evidence and not asserted and self.stops.found.warning:
            verdict = ring.Verdict(self.stops.found.warning)
        return verdict if verdict.evidence or self.recording else None

    @property
    def recording(self) -> bool:
        """Whether a bad value in a GPU call would now be seen, in whatever mode."""
        return self.mode is not _OFF and not (self.mode is self._recording and self._recording.refused)

    @property
    def missed(self) -> int:
        """Calls that went unrecorded because the GPU was a whole ring behind."""
        return self._recording.recorder.missed if self._recording.recorder else 0

    @property
    def problem(self) -> str | None:
        """Why a call went unchecked since the GPU was last known to be well, as when it was too full for a probe."""
        return self._interceptor.last_problem if self._interceptor else None

    @property
    def limitations(self) -> list[str]:
        found = []
        if self.unsupported:
            found.append(f"Operators cannot be intercepted on torch {torch.__version__} ({self.unsupported}).")
        if refused := self._recording.refused:
            found.append(f"The recorder is off, as it could get no memory that the GPU can write ({refused}).")
        if (recorder := self._recording.recorder) and (limitation := recorder.pages.limitation):
            found.append(f"The recorder works, but its evidence would not survive an abort: {limitation}.")
        return found

    def describe(self) -> list[str]:
        """The lines for `%cudadoc`."""
        lines = self.mode.describe()
        if self.record and not self.guard and not torch.backends.cuda.is_built():
            lines = ["cudadoc is watching, but this torch has no CUDA, so there are no GPU calls to check."]
        if self.mode is self._protection:
            lines.append(self.native.describe())
        in_native = self.native.counts
        if checks := self.cost.checks + in_native.checks:
            waits, seconds = self.cost.waits + in_native.waits, self.cost.seconds + in_native.nanoseconds / 1e9
            share = f" ({in_native.checks:,} native)" if in_native.checks else ""
            busy = ", which includes waiting for the GPU to finish your own work" if waits else ""
            lines.append(f"{counted(checks, 'check')}{share} and {counted(waits, 'wait')} took {seconds:.2f} s{busy}.")
        return lines + self.limitations

    def close(self, exiting: bool = False) -> None:
        _live.discard(self)
        self.switch(record=False, guard=False)
        self.native.close()
        self._recording.stop()
        final = exiting or context.failure() is not None  # which also waits for the copies still on their way
        if self._pinned:
            self._pinned.remove(context_lost=final)
        if recorder := self._recording.recorder:
            recorder.pages.close(unregister=not final)
            if final:
                pages.keep_forever(recorder)  # its events would each print a warning as they go
        self._pinned = self._recording.recorder = None

    def _after_fork(self) -> None:
        """A child that starts CUDA itself, as accelerate's do, records into a ring of its own.

        It does not protect: the parent can read that ring, but would never see what a stop had found.
        """
        if self._recording.recorder:
            pages.keep_forever(self._recording.recorder)
        self._recording.recorder, self._recording.starting = None, threading.Lock()
        self.switch(self.record, self.guard, protect=False)


def recover(key: str) -> tuple[float, Evidence] | None:
    """The time and evidence of a failure in a process that died before it could report. It is given out once."""
    return orphans.sweep(key)


@atexit.register
def _close_all() -> None:
    for watcher in list(_live):
        watcher.close(exiting=True)


def _in_parent() -> None:
    for watcher in _live:
        watcher.forked = True


def _in_child() -> None:
    for watcher in _live:
        watcher._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
