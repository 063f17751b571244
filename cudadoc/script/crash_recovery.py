"""Reports for a process that died before it could, from the recorder's ring. Rings outlive a process on Linux only.

Something stands by to do this at once: the supervisor of `cudadoc run`, or the helper process of `watch`. In case that
is killed too, it leaves a ticket, from which `cudadoc show` does the same later.
"""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import NoReturn

from ..report import Error
from ..report.codec import decode, encode
from ..support import children, home, interrupts
from . import store
from .store import Process

_TICKETS = "running"
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGXCPU")
_PROBE_SECONDS = 0.1  # a scheduler signals a job's processes one after another
# The helper's program. It imports nothing until its parent has gone.
_HELPER = """\
import os, sys, time
parent, process, *sys.path = sys.argv[1:]
while os.getppid() == int(parent):
    time.sleep(0.2)
from cudadoc.script import crash_recovery
crash_recovery.take_over(process)
"""


def _recover(process: Process, quiet: bool = False) -> bool:
    """Reports the failure in a dead process's ring, and returns whether there was one."""
    if not any(Path("/dev/shm").glob(f"cudadoc-*-{process.key}-*")):  # importing torch takes seconds
        return False
    with store.telling_of_faults("could not read what was recorded"):
        from ..explain import diagnose

        if diagnosis := diagnose.recovered(process.key):
            with interrupts.deferred() as deferral:
                store.publish(process, diagnose.complete(diagnosis, {}, deferral), quiet=quiet)
            return True
    return False


@contextlib.contextmanager
def _ticket(process: Process, holder: int) -> Iterator[None]:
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
                _recover(process, quiet=True)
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
                stack.enter_context(_ticket(process, helper.pid))
        yield


def take_over(encoded: str) -> None:
    """Reports from the helper process, once its parent has gone."""
    process = decode(Process, json.loads(encoded))
    with _ticket(process, os.getpid()):
        _recover(process)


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


def fork_supervisor(process: Process) -> None:
    """Forks, and returns only in the child, which runs the script. Where it cannot fork, the script runs alone.

    The parent passes signals on, reports an abort before the command returns, and ends as the script did.
    """
    if sys.platform != "linux" or signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        return
    awaited = {signal.SIGCHLD, *(getattr(signal, name) for name in _PASSED_ON)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)  # for good in the supervisor: no report is cut short
    probe = _SignalProbe(process.pid)  # first, or it could miss a signal that the script gets
    try:
        script = os.fork()
    except OSError:
        probe.dismiss()
    else:
        if script:
            process.pid = script
            _supervise(process, probe, awaited)
        children.end_with(process.pid)
    probe.channel.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(process: Process, probe: "_SignalProbe", awaited: set[int]) -> NoReturn:
    with _ticket(process, os.getpid()):
        while True:
            number = signal.sigwait(awaited)
            ended, status = os.waitpid(process.pid, os.WNOHANG)
            if ended:
                break
            if number != signal.SIGCHLD and not (probe.saw(number) and os.getpgid(process.pid) == os.getpgrp()):
                os.kill(process.pid, number)
        probe.dismiss()
        status = os.waitstatus_to_exitcode(status)
        if _recover(process):
            status = status or 1
        elif status and process.rank is not None and not store.has_reported(process):
            ending = children.how_it_ended(status)
            error = Error(ending.rpartition(" by ")[2] if status < 0 else "SystemExit", f"The process {ending}")
            was_stopped = -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
            store.note_ending(process, error, store.STOPPED if was_stopped else store.ERROR)
    children.forbid_core_file()  # or this process's core dump would replace the script's
    children.end_like(status)


class _SignalProbe:
    """An idle child of the supervisor, which can be asked whether a signal has reached it too.

    Ctrl-C, torchrun and Slurm signal every process of a job, and passing those signals on would deliver them twice.
    """

    def __init__(self, supervisor: int) -> None:
        self.channel, theirs = socket.socketpair()
        self._pid = None
        with theirs, contextlib.suppress(OSError):  # without a probe, every signal is passed on
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    children.end_with(supervisor)
                    while numbers := theirs.recv(1):
                        theirs.send(b"y" if signal.sigtimedwait(numbers, _PROBE_SECONDS) else b"n")
                finally:
                    os._exit(0)

    def saw(self, number: int) -> bool:
        try:
            self.channel.send(bytes([number]))
            return self.channel.recv(1) == b"y"
        except OSError:
            return False

    def dismiss(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
