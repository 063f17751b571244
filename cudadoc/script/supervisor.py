"""On Linux, a parent process that outlives the script, so that an abort is reported before the command returns.

It passes signals on, and ends as the script did. Ctrl-C, torchrun and Slurm signal every process of a job, and passing
those on would deliver them twice. So a third, idle process is a probe: what reached it too is not passed on.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import NoReturn

from ..support import children

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGXCPU")
_PROBE_SECONDS = 0.1  # a scheduler signals a job's processes one after another


class Supervisor:
    def __init__(self, script: int, probe: _SignalProbe) -> None:
        self.script, self._probe = script, probe

    def wait(self) -> int:
        """The script's exit status, or minus its signal. Signals stay blocked, so that no report is cut short."""
        try:
            while True:
                number = signal.sigwait(_awaited())
                pid, status = os.waitpid(self.script, os.WNOHANG)
                if pid:
                    return os.waitstatus_to_exitcode(status)
                if number != signal.SIGCHLD and not self._script_got(number):
                    os.kill(self.script, number)
        finally:
            self._probe.dismiss()

    def _script_got(self, number: int) -> bool:
        return self._probe.saw(number) and os.getpgid(self.script) == os.getpgrp()


def fork() -> Supervisor | None:
    """Returns twice. The process that gets None runs the script, alone if the system allows no supervisor."""
    if sys.platform != "linux" or signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        return None
    supervisor = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _awaited())
    probe = _SignalProbe()  # first, or it could miss a signal that the script gets
    try:
        if script := os.fork():
            return Supervisor(script, probe)
        children.end_with(supervisor)
    except OSError:
        probe.dismiss()
    probe.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return None


def end_like(status: int) -> NoReturn:
    import resource

    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this core dump would replace the script's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # a container's first process survives its own signal


class _SignalProbe:
    def __init__(self) -> None:
        supervisor = os.getpid()
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        try:
            self._pid = os.fork()
        except OSError:
            self._pid = -1
        if self._pid == 0:
            try:
                children.end_with(supervisor)
                while numbers := os.read(questions, 1):
                    os.write(answer, b"y" if signal.sigtimedwait(numbers, _PROBE_SECONDS) else b"n")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answer)

    def saw(self, number: int) -> bool:
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._answers, 1) == b"y"
        except OSError:
            return False

    def close(self) -> None:
        os.close(self._ask)
        os.close(self._answers)

    def dismiss(self) -> None:
        if self._pid > 0:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _awaited() -> set[int]:
    return {signal.SIGCHLD, *(getattr(signal, name) for name in _PASSED_ON)}
