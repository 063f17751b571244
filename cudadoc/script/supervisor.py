"""Gives the script a parent on Linux that outlives it, so that an abort is reported before the command returns.

It passes signals on, and ends as the script did. Ctrl-C, torchrun and Slurm signal every process of a job, and passing
those on would deliver them twice. So a third, idle process is a probe: what reached it too is not passed on.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from typing import NoReturn

from ..report import Error
from ..support import children
from . import crash_recovery, store
from .store import Process

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGXCPU")
_PROBE_SECONDS = 0.1  # a scheduler signals a job's processes one after another


def start(process: Process) -> None:
    """Forks, and returns only in the child, which runs the script. Where it cannot fork, the script runs alone."""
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


def _supervise(process: Process, probe: _SignalProbe, awaited: set[int]) -> NoReturn:
    import resource

    with crash_recovery.ticket(process, os.getpid()):
        while True:
            number = signal.sigwait(awaited)
            ended, status = os.waitpid(process.pid, os.WNOHANG)
            if ended:
                break
            if number != signal.SIGCHLD and not (probe.saw(number) and os.getpgid(process.pid) == os.getpgrp()):
                os.kill(process.pid, number)
        probe.dismiss()
        status = os.waitstatus_to_exitcode(status)
        if crash_recovery.recover(process):
            status = status or 1
        elif status and process.rank is not None and not store.has_reported(process):
            _note_ending(process, status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this process's core dump would replace the script's
    children.end_like(status)


def _note_ending(process: Process, status: int) -> None:
    if status < 0:
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        error = Error(name, f"The process was ended by {name}")
    else:
        error = Error("SystemExit", f"The process exited with status {status}")
    was_stopped = -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    store.note_ending(process, error, store.STOPPED if was_stopped else store.ERROR)


class _SignalProbe:
    """An idle child of the supervisor, which can be asked whether a signal has reached it too."""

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
