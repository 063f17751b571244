"""Sets up cudadoc's own child processes, so that none outlives its purpose or costs the kernel its memory."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def detach_fork() -> None:
    """Takes a new fork out of its parent's process group and event loop, and keeps it from leaving a core file.

    It also stops the garbage collector, which would finalise the parent's objects, and drops the program's signal
    handlers, which may save a checkpoint.
    """
    gc.disable()
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    forbid_core_file()
    faulthandler.disable()


def forbid_core_file() -> None:
    """Keeps this process and its descendants from writing a core file when they crash."""
    import resource  # Windows has none

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def end_with(parent: int) -> None:
    """Has Linux kill this process when `parent` dies, even if it is stuck in C. A fork does not inherit this."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def end_after(seconds: float) -> None:
    """Has the system end this process after this long."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(min(seconds, 2**30)))


def end_like(status: int) -> NoReturn:
    """Ends this process as its child ended: with that exit status, or by that signal if the status is negative."""
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # a container's first process survives its own signal


def make_expendable() -> None:
    """Has Linux end this process before any other when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def how_it_ended(status: int) -> str:
    """Words an exit status, which is negative for a signal, as in "was ended by SIGKILL"."""
    if status >= 0:
        return f"exited with status {status}"
    return "was ended by " + next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
