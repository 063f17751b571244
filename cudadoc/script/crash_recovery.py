"""Reports for a process that died before it could, from the recorder's ring. Rings outlive a process on Linux only.

Something stands by to do this at once: the supervisor of `cudadoc run`, or the helper process of `watch`. In case that
is killed too, it leaves a ticket, from which `cudadoc show` does the same later.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..report.codec import decode, encode
from ..support import faults, home, interrupts
from . import store
from .job import Process

_TICKETS = "running"
# It imports nothing until its parent has gone.
_HELPER = """\
import os, sys, time
parent, process, *sys.path = sys.argv[1:]
while os.getppid() == int(parent):
    time.sleep(0.2)
from cudadoc.script import crash_recovery
crash_recovery.take_over(process)
"""


def recover(process: Process, quiet: bool = False) -> bool:
    """Returns whether the ring held a failure."""
    if not any(Path("/dev/shm").glob(f"cudadoc-*-{process.key}-*")):  # importing torch takes seconds
        return False
    try:
        from ..explain import diagnose

        if diagnosis := diagnose.recovered(process.key):
            with interrupts.deferred() as deferral:
                report = diagnose.complete(diagnosis, {}, deferral)
                process.device = report.finding.device if report.finding else None
                store.publish(process, report, quiet=quiet)
    except Exception as problem:
        faults.record("reading what was recorded", problem)
        store.write(f"cudadoc could not read what was recorded: {type(problem).__name__}: {problem}", sys.stderr)
        return False
    return diagnosis is not None


@contextlib.contextmanager
def ticket(process: Process, holder: int) -> Iterator[None]:
    """`holder` is the pid of whatever stands by."""
    path = _ticket_path(process, holder)
    with contextlib.suppress(OSError):  # a read-only home must not stop the script
        home.private_folder(_TICKETS)
        with home.replacing(path) as file:
            file.write(json.dumps(encode(process)).encode())
    writer = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == writer:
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
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and not getattr(sys, "frozen", False):
            command = [
                sys.executable,
                "-c",
                _HELPER,
                str(process.pid),
                json.dumps(encode(process)),
                *map(str, sys.path),
            ]
            with contextlib.suppress(OSError):
                # In its own session, so that Ctrl-C and a launcher's signals pass it by.
                nothing = subprocess.DEVNULL
                helper = subprocess.Popen(command, stdin=nothing, stdout=nothing, start_new_session=True)
                stack.callback(_dismiss, helper, process.pid)
                stack.enter_context(ticket(process, helper.pid))
        yield


def take_over(encoded: str) -> None:
    process = decode(Process, json.loads(encoded))
    recover(process)
    _ticket_path(process, os.getpid()).unlink(missing_ok=True)


def _dismiss(helper: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # a fork can leave the block too
        helper.kill()
        helper.wait()


def _ticket_path(process: Process, holder: int) -> Path:
    return home.root() / _TICKETS / f"{process.key}-{holder}.json"


def _is_running(pid: int) -> bool:
    import psutil  # not before the script runs, which may bring its own

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
