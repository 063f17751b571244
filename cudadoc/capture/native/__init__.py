"""An optional check in C++, which lets good calls through without entering Python. This decides when it is used.

`CUDADOC_NATIVE=0` turns it off. `CUDADOC_NATIVE=now` builds it at once and waits, as tests and benchmarks need.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch

from ...support import faults, home, interrupts, memory, torch_internals
from .. import context
from ..runs import Key
from . import cache
from .library import Library, Shared, load

CONSIDER_EVERY = 509  # checks. It is prime, so that a training loop does not always reach it in backward
# In Python they take about two seconds. Their measured time would include the GPU's work, which C++ waits for too.
_WORTH_CHECKS = 20_000
_SPARE_BYTES = 2 * 10**9  # twice what the compiler and the trial take

State = Literal["not needed", "short of memory", "building", "ready", "unavailable"]


class FastPath:
    def __init__(self) -> None:
        self.in_use = False
        self._allowed, self._protecting = True, False
        self._state: State = "not needed"
        self._reason = ""  # why it is unavailable
        self._builder: cache.Builder | None = None
        self._library: Library | None = None
        self._unhook: Callable[[], None] = lambda: None
        self._process = os.getpid()

    @property
    def allowed(self) -> bool:
        return self._allowed and os.environ.get("CUDADOC_NATIVE") != "0"

    @allowed.setter
    def allowed(self, allowed: bool) -> None:
        self._allowed = allowed
        self.switch(self._protecting)

    @property
    def counts(self) -> Shared:
        """For the calls that it has let through in this process."""
        return self._library.shared if self._library else Shared()

    def switch(self, protecting: bool) -> None:
        """The Python kernels must be registered before this is first on."""
        self._protecting = protecting
        if protecting and self.allowed:
            self.consider(0)
        elif self.in_use:
            self.in_use, self.counts.paused = False, True
            self._unhook()
        if not self.allowed:
            self._stop_building()

    def consider(self, checks: int) -> None:
        """Takes the next step towards using it. Python has made this many checks so far.

        The dispatcher's tables are not safe to change while another thread runs an operator, so nothing is
        registered from a loader's thread or from autograd's.
        """
        if self.in_use or self._state == "unavailable" or not (self._protecting and self.allowed):
            return
        if threading.current_thread() is not threading.main_thread() or os.getpid() != self._process:
            return
        try:
            self._advance(checks)
        except Exception as error:  # such as a full disk, or a library that does not load. The Python path goes on
            faults.note("the native check", error)
            self._give_up(str(error).partition("\n")[0])

    def close(self) -> None:
        self.switch(False)
        self._stop_building()

    def runs(self, key: Key) -> int:
        return self._library.runs(key) if self._library else 0

    def forget_runs(self) -> None:
        if self._library and os.getpid() == self._process:  # a fork may have copied its lock while it was held
            self._library.forget_runs()

    def describe(self) -> str:
        if self.in_use:
            return "Checks take the native path."
        reasons = {
            "not needed": "has not been built, as they have cost little",
            "short of memory": "will be built when there is memory to spare",
            "building": "is being built in the background",
            "ready": "is only for protection",
            "unavailable": f"is unavailable ({self._reason})",
        }
        return (
            f"Checks take the Python path. The native one {reasons[self._state] if self.allowed else 'is turned off'}."
        )

    def _advance(self, checks: int) -> None:
        if self._state != "ready":
            self._obtain(checks)
        if self._state == "ready" and self._library:
            self._unhook, self.in_use = _after_process_group_changes(self._pause_in_process_group), True
            self._pause_in_process_group()

    def _obtain(self, checks: int) -> None:
        if sys.platform != "linux" or not torch.version.cuda or torch.__version__ < "2.9":
            return self._give_up("it needs Linux, and a CUDA build of torch 2.9 or later")
        path, now = cache.library_path(), os.environ.get("CUDADOC_NATIVE") == "now"
        if not self._builder and not path.exists() and not cache.has_failed_lately(path):
            if checks < _WORTH_CHECKS and not now:
                return None
            if not cache.compiler():
                return self._give_up("no C++ compiler was found")
            if memory.available() < _SPARE_BYTES:
                self._state = "short of memory"
                return None
            self._builder, self._state = cache.Builder(path, awaited=now), "building"
        if self._builder and not self._builder.has_ended(wait=now):
            return None
        self._builder = None
        if not path.exists():
            failed = cache.has_failed_lately(path)
            return self._give_up(f"building it failed: see {cache.failure_path(path)}" if failed else "it was stopped")
        home.require_own(path.stat(), path)
        with interrupts.deferred():
            self._library, self._state = load(path), "ready"
        self._library.forget_runs()
        return None

    def _give_up(self, reason: str) -> None:
        self._state, self._reason = "unavailable", reason

    def _stop_building(self) -> None:
        if self._builder:
            with faults.may_fail("stopping the native build"):
                self._builder.stop()
            self._builder, self._state = None, "not needed"

    def _pause_in_process_group(self) -> None:
        self.counts.paused = not self.in_use or context.has_other_ranks()


def _after_process_group_changes(callback: Callable[[], None]) -> Callable[[], None]:
    """Only Python knows of the default process group. Returns the function that undoes this."""
    module: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if module is None:  # this torch was built without it
        return lambda: None
    original = vars(module)[torch_internals.SETS_PROCESS_GROUP]

    def update(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        callback()

    def undo() -> None:
        if vars(module)[torch_internals.SETS_PROCESS_GROUP] is update:
            vars(module)[torch_internals.SETS_PROCESS_GROUP] = original

    vars(module)[torch_internals.SETS_PROCESS_GROUP] = update
    return undo
