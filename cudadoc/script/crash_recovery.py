"""Reports for a process that died before it could, from the recorder's ring. Rings outlive a process on Linux only.

Something stands by to do this at once: the supervisor of `cudadoc run`, or the helper process of `watch`. In case that
is killed too, it leaves a ticket, from which `cudadoc show` does the same later.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, Popen

from ..report.codec import decode, encode
from ..support import home, interrupts
from . import store
from .store import Process

_TICKETS = "running"
# The helper's program. It imports nothing until its parent has gone.
_HELPER = """\
import os, sys, time
parent, process, *sys.path = sys.argv[1:]
while os.getppid() == int(parent):
    time.sleep(0.2)
from cudadoc.script import crash_recovery
crash_recovery.take_over(process)
"""


def recover(process: Process, quiet: bool = False) -> bool:
    """Reports the failure in a dead process's ring, and returns whether there was one."""
    if not any(Path("/dev/shm").glob(f"cudadoc-*-{process.key}-*")):  # importing torch takes seconds
        return False
    with store.telling_of_faults("reading what was recorded", "could not read what was recorded"):
        from ..explain import diagnose

        if diagnosis := diagnose.recovered(process.key):
            with interrupts.deferred() as deferral:
                report = diagnose.complete(diagnosis, {}, deferral)
                process.device = report.finding.device if report.finding else None
                store.publish(process, report, quiet=quiet)
            return True
    return False


@contextlib.contextmanager
def ticket(process: Process, holder: int) -> Iterator[None]:
    """Keeps a ticket for `process` during the block. `holder` is the pid of whatever stands by."""
    path = home.root() / _TICKETS / f"{process.key}-{holder}.json"
    with contextlib.suppress(OSError):  # a read-only home must not stop the script
        home.private_folder(_TICKETS)
        with home.replacing(path) as file:
            file.write(json.dumps(encode(process)).encode())
    try:
        yield
    finally:
        if os.getpid() in (process.pid, holder):  # a fork can leave the block too
            with contextlib.suppress(OSError):
                path.unlink()


def recover_abandoned() -> None:
    """Saves a report for each failed process on this host that nothing stands by for any more."""
    if sys.platform != "linux":
        return
    for path in (home.root() / _TICKETS).glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            home.require_own(path.stat(), path)
            process = decode(Process, json.loads(path.read_bytes()))
            pids = process.pid, int(path.stem.rpartition("-")[2])
            if process.host == socket.gethostname() and not any(map(_is_running, pids)):
                recover(process, quiet=True)
                path.unlink()


@contextlib.contextmanager
def helper_standing_by(process: Process) -> Iterator[None]:
    """Keeps a helper process during the block, which reports if this process dies."""
    command = [sys.executable, "-c", _HELPER, str(process.pid), json.dumps(encode(process)), *map(str, sys.path)]
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and not getattr(sys, "frozen", False):
            with contextlib.suppress(OSError):
                # In its own session, so that Ctrl-C and a launcher's signals pass it by.
                helper = Popen(command, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True)
                stack.callback(_dismiss, helper, process.pid)
                stack.enter_context(ticket(process, helper.pid))
        yield


def take_over(encoded: str) -> None:
    """Reports from the helper process, once its parent has gone."""
    process = decode(Process, json.loads(encoded))
    with ticket(process, os.getpid()):
        recover(process)


def _dismiss(helper: Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # a fork can leave the block too
        helper.kill()
        helper.wait()


def _is_running(pid: int) -> bool:
    import psutil  # not before the script runs, which may bring its own

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
