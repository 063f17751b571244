"""Protection, the recorder and the guard behind one switch, for notebooks and scripts alike."""

import atexit
import os
import weakref

import torch

from ..report.render.words import counted
from ..support import faults, torch_internals
from . import compiled, context, pages, pinned, ring, runtime
from .intercept import Interceptor
from .modes import Checker
from .non_finite import NonFiniteTrigger
from .recorder import Recorder

_live: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_DEVICES = {"off": [], "recorder": ["cuda"], "protection": ["cuda"], "guard": ["cuda", "cpu"]}


class Watcher(Checker):
    """The checker of this process, hooked into PyTorch until it is closed.

    `key` names the notebook or script, so that `pages.sweep` finds this process's ring if it dies.
    """

    def __init__(self, key: str, record: bool = True, guard: bool = False, protect: bool = False) -> None:
        super().__init__(key)
        self.key = key
        self.record, self.guard, self.protect = record, guard, protect  # what was asked for: change it with `switch`
        self.unsupported: str | None = None  # why operators cannot be intercepted on this torch
        self.forked = False
        self._interceptor: Interceptor | None = None
        self._trigger: NonFiniteTrigger | None = None
        self._pinned: pinned.CatchAllSetting | pinned.PinnedHolder | None = None
        with faults.may_fail("protecting pinned memory"):  # it needs private names of torch's
            self._pinned = pinned.prevent_aborts()
        runtime.enlarge_stderr_pipe()
        self.switch(record, guard)
        _live.add(self)

    @staticmethod
    def active() -> "Watcher | None":
        """Returns this process's watcher, if it has one. A second would take the intercepted calls away from it."""
        return next(iter(_live), None)

    def switch(self, record: bool, guard: bool, protect: bool | None = None) -> None:
        """Sets the mode. The guard comes first. Protection needs `record`, and stays as it was if it is not given."""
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
        if self._interceptor:
            self.mode = "guard" if guard else "protection" if self.protect else "recorder"
        else:
            self.mode = "off"
        self.devices = frozenset(_DEVICES[self.mode])
        with faults.optional("switching the native check"):
            self.native.switch(self.mode == "protection")
        compiled.watch(None if self.mode == "off" else self, eager=self.mode == "guard")

    def stop_at_nan(self, wanted: bool) -> None:
        """Installs or removes the check of each backward pass. Without it, nothing of that check is in PyTorch."""
        if wanted and not self._trigger:
            self._trigger = NonFiniteTrigger(self.stops)
        elif self._trigger and not wanted:
            self._trigger.close()
            self._trigger = None

    def begin(self) -> None:
        """Starts the counts afresh, as a cell or script begins."""
        self.runs.forget()
        self.recorder.callers.forget()
        self.stops.found.stopped_earlier = True
        self.native.forget_runs()
        self.native.consider(self.cost.checks)

    def all_well(self) -> None:
        """Notes that the GPU has finished everything so far without failing."""
        if self._interceptor:
            self._interceptor.last_problem = None
        self.reported()
        if self._pinned:
            self._pinned.tidy()

    def reported(self) -> None:
        """Notes that nothing recorded so far needs to outlive this process."""
        self.recorder.clear()

    def verdict(self, error: BaseException) -> ring.Verdict | None:
        """Returns what is known about the error that killed the context, or None if no call was being checked."""
        asserted = "assert" in str(error).partition("\n")[0]
        with torch_internals.DisableTorchFunction():
            verdict = ring.judge(self.recorder.pages.memory if self.recorder.pages else b"", not asserted)
        if not verdict.evidence and not asserted and self.stops.found.warning:
            verdict = ring.Verdict(self.stops.found.warning)
        return verdict if verdict.evidence or self.recording else None

    @property
    def recording(self) -> bool:
        """Says whether a bad value in a GPU call would now be seen, in whatever mode."""
        return self.mode != "off" and not (self.mode == "recorder" and self.recorder.refused)

    @property
    def problem(self) -> str | None:
        """Says why a call went unchecked since the GPU was last known to be well, as when it was too full."""
        return self._interceptor.last_problem if self._interceptor else None

    @property
    def limitations(self) -> list[str]:
        """Returns a sentence for each part that does not work fully on this machine."""
        found = []
        if self.unsupported:
            found.append(f"Operators cannot be intercepted on torch {torch.__version__} ({self.unsupported}).")
        if refused := self.recorder.refused:
            found.append(f"The recorder is off, as it could get no memory that the GPU can write ({refused}).")
        if limitation := self.recorder.pages and self.recorder.pages.limitation:
            found.append(f"The recorder works, but its evidence would not survive an abort: {limitation}.")
        return found

    def describe(self) -> list[str]:
        """Returns the lines for `%cudadoc`."""
        lines = self.describe_mode()
        if self.record and not self.guard and not torch.backends.cuda.is_built():
            lines = ["cudadoc is watching, but this torch has no CUDA, so there are no GPU calls to check."]
        in_native = self.native.counts
        if checks := self.cost.checks + in_native.checks:
            waits, seconds = self.cost.waits + in_native.waits, self.cost.seconds + in_native.nanoseconds / 1e9
            share = f" ({in_native.checks:,} native)" if in_native.checks else ""
            busy = ", which includes waiting for the GPU to finish your own work" if waits else ""
            lines.append(f"{counted(checks, 'check')}{share} and {counted(waits, 'wait')} took {seconds:.2f} s{busy}.")
        return lines + self.limitations

    def close(self, exiting: bool = False) -> None:
        """Stops watching, and frees all that is safe to free."""
        _live.discard(self)
        self.switch(record=False, guard=False)
        self.stop_at_nan(False)
        self.native.allowed = False  # which ends a build
        self.recorder.stop()
        may_be_lost = exiting or context.failure() is not None  # which also waits for the copies still on their way
        if self._pinned:
            self._pinned.remove(may_be_lost)
        self._pinned = None
        self.recorder.close(may_be_lost)


@atexit.register
def _close_all() -> None:
    for watcher in list(_live):
        watcher.close(exiting=True)


def _after_fork_in_parent() -> None:
    for watcher in _live:
        watcher.forked = True


def _after_fork_in_child() -> None:
    """Gives the child a recorder of its own, for when it starts CUDA itself, as accelerate's do.

    It does not protect: the parent can read the child's ring, but would never see what a stop had found.
    """
    for watcher in _live:
        pages.keep_forever(watcher.recorder)
        watcher.recorder = Recorder(watcher.key)
        watcher.switch(watcher.record, watcher.guard, protect=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
