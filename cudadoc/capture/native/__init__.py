"""An optional check in C++, which lets good calls through without entering Python. This decides when it is used.

`CUDADOC_NATIVE=0` turns it off. `CUDADOC_NATIVE=now` builds it at once and waits, as tests and benchmarks need.
"""

import os
import sys
import threading

import torch

from ...support import faults, home, interrupts, memory
from ..runs import RunKey
from . import build
from .library import NativeLibrary, SharedCounts, load

CONSIDER_EVERY = 509  # checks. It is prime, so that a training loop does not always reach it in backward
# In Python they take about two seconds. Their measured time would include the GPU's work, which C++ waits for too.
_WORTH_CHECKS = 20_000
_SPARE_BYTES = 2 * 10**9  # twice what the compiler and the trial take
_NOT_NEEDED = "has not been built, as they have cost little"


class FastPath:
    """Builds and loads the check when that pays, and has it in use while protection is on."""

    def __init__(self) -> None:
        self.in_use = False
        self._allowed, self._protecting, self._gave_up = True, False, False
        self._status = _NOT_NEEDED  # why it is not in use, as the end of a sentence
        self._build: build.NativeBuild | None = None
        self._library: NativeLibrary | None = None
        self._process = os.getpid()

    @property
    def allowed(self) -> bool:
        return self._allowed and os.environ.get("CUDADOC_NATIVE") != "0"

    @allowed.setter
    def allowed(self, allowed: bool) -> None:
        self._allowed = allowed
        self.switch(self._protecting)

    @property
    def counts(self) -> SharedCounts:
        """Counts the calls that it has let through in this process, with their waits and time."""
        return self._library.shared if self._library else SharedCounts()

    def switch(self, protecting: bool) -> None:
        """Follows protection on or off. The Python kernels must be registered before it is first on."""
        self._protecting = protecting
        if protecting and self.allowed:
            self.consider(0)
        elif self.in_use and self._library:
            self.in_use = False
            self._library.use(False)
        if self._build and not self.allowed:
            with faults.may_fail("stopping the native build"):
                self._build.stop()
            self._build, self._status = None, _NOT_NEEDED

    def consider(self, checks: int) -> None:
        """Takes the next step towards using the check. Python has made this many checks so far.

        The dispatcher's tables are not safe to change while another thread runs an operator, so nothing is
        registered from a loader's thread or from autograd's.
        """
        if self.in_use or self._gave_up or not (self._protecting and self.allowed):
            return
        if threading.current_thread() is not threading.main_thread() or os.getpid() != self._process:
            return
        try:
            if library := self._library or self._obtain(checks):
                library.use(True)
                self.in_use = True
        except Exception as error:  # such as a full disk, or a library that does not load. The Python path goes on
            faults.note("the native check", error)
            reason = str(error).partition("\n")[0]
            self._status, self._gave_up = f"is unavailable ({reason})", True

    def runs(self, key: RunKey) -> int:
        return self._library.runs(key) if self._library else 0

    def forget_runs(self) -> None:
        if self._library and os.getpid() == self._process:  # a fork may have copied its lock while it was held
            self._library.forget_runs()

    def describe(self) -> str:
        if self.in_use:
            return "Checks take the native path."
        return f"Checks take the Python path. The native one {self._status if self.allowed else 'is turned off'}."

    def _obtain(self, checks: int) -> NativeLibrary | None:
        """Loads the library if it has been built, or starts a build that would pay. Raises if there can be none."""
        if sys.platform != "linux" or not torch.version.cuda or torch.__version__ < "2.9":
            raise RuntimeError("it needs Linux, and a CUDA build of torch 2.9 or later")
        path, now = build.library_path(), os.environ.get("CUDADOC_NATIVE") == "now"
        if not self._build and not path.exists() and not build.has_failed_lately(path):
            if checks < _WORTH_CHECKS and not now:
                return None
            if not build.compiler():
                raise RuntimeError("no C++ compiler was found")
            if memory.available() < _SPARE_BYTES:
                self._status = "will be built when there is memory to spare"
                return None
            self._build, self._status = build.NativeBuild(path, awaited=now), "is being built in the background"
        if self._build and not self._build.has_ended(wait=now):
            return None
        self._build = None
        if not path.exists():
            failed = build.has_failed_lately(path)
            raise RuntimeError(f"building it failed: see {build.failure_path(path)}" if failed else "it was stopped")
        home.require_own(path.stat(), path)
        with interrupts.deferred():
            self._library, self._status = load(path), "is only for protection"
        self._library.forget_runs()
        return self._library
