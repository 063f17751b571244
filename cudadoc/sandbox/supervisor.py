"""Puts a process under a supervisor, which answers each of its system calls that could change a file.

The supervisor is the parent, because Linux may let only an ancestor read a process's memory. It stands in for the
child: each ends when the other does, with the child's status. Without it, the calls that would wait for it fail.
"""

import contextlib
import ctypes
import errno
import functools
import gc
import os
import signal
import socket
import struct
import threading
from pathlib import Path
from typing import Any, NoReturn

from ..support import children, faults
from . import calls, seccomp
from .judge import Judge
from .seccomp import libc

# From linux/prctl.h and linux/seccomp.h.
_PR_SET_DUMPABLE = 4
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("QI4xi12x6Q")  # its id, the thread, the call's number, and its arguments
_ANSWER = struct.Struct("Q8xiI")  # the request's id, a negative error number, and flags
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


@functools.cache
def is_possible() -> bool:
    """Whether a supervisor can work here. A filter binds only its thread, so a passing thread tries an empty one."""
    answers = []

    def try_a_filter() -> None:
        with faults.may_fail("trying a seccomp listener"), open(seccomp.listen([]), "rb", buffering=0) as listener:
            try:
                libc("ioctl", listener.fileno(), _SEND, _ANSWER.pack(0, 0, _GO_ON))
            except FileNotFoundError:  # there is no such request. Before Linux 5.5, the answer itself is invalid
                answers.append(True)

    if _YAMA.exists() and int(_YAMA.read_text()) > 1:  # then not even a parent may read a process's memory
        return False
    (thread := threading.Thread(target=try_a_filter)).start()
    thread.join()
    return bool(answers)


def start(folders: list[str]) -> None:
    """Forks, and returns in the child, which can change files only in these folders. Raises OSError if it fails."""
    supervisor = os.getpid()
    libc("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # a process that has changed its user hides its memory
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the child's status is lost
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if child := _fork():
            try:
                theirs.close()
                _Supervisor(child, folders).run(ours)
            finally:
                os._exit(1)
        children.end_with(supervisor)
        _restart_interrupted_calls()
        with open(seccomp.listen(calls.CHANGING.values()), "rb", buffering=0) as listener:
            socket.send_fds(theirs, [b"listener"], [listener.fileno()])


def _fork() -> int:
    """Runs none of Python's fork handlers, which are the user's code and reseed `random`.

    Only where such a handler has started a thread must they run, as the interpreter's own locks then need resetting.
    """
    if threading.active_count() > 1:
        return os.fork()
    if (child := int(ctypes.PyDLL(None, use_errno=True).fork())) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return child


def _restart_interrupted_calls() -> None:
    """A signal would fail a call that waits for the supervisor with EINTR, which nobody expects of `mkdir`."""
    set_handler = signal.signal

    def set_restarting_handler(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        signal.siginterrupt(signalnum, False)
        return previous

    vars(signal)["signal"] = set_restarting_handler
    for number in _handled_signals():
        signal.siginterrupt(number, False)


def _handled_signals() -> list[int]:
    return [number for number in signal.valid_signals() if callable(signal.getsignal(number))]


class _Supervisor:
    def __init__(self, child: int, folders: list[str]) -> None:
        self._child, self._judge = child, Judge(folders)
        self._shared: frozenset[str] = frozenset()  # what the supervised processes have made in /dev/shm

    def run(self, channel: socket.socket) -> NoReturn:
        gc.disable()  # the garbage is the child's to finalise
        for number in _handled_signals():
            signal.signal(number, signal.SIG_DFL)
        for listener in socket.recv_fds(channel, 16, 1)[1]:  # there is none if the child's filter failed
            os.closerange(3, listener)  # a pipe or a lock must end when the child closes it
            os.closerange(listener + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            threading.Thread(target=self._serve, args=[listener], daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
        for path in self._shared:
            with contextlib.suppress(OSError):  # the call that was to make it may have failed
                (os.rmdir if os.path.isdir(path) else os.unlink)(path)
        if status < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status)

    def _serve(self, listener: int) -> None:
        try:
            while True:
                with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller got a signal, or has ended
                    self._answer(listener)
        finally:
            os.close(listener)  # or the calls would wait for ever

    def _answer(self, listener: int) -> None:
        request = ctypes.create_string_buffer(_REQUEST.size)
        libc("ioctl", listener, _RECEIVE, request)
        identity, thread, number, *values = _REQUEST.unpack(request)
        shared, answer = self._shared, _ANSWER.pack(identity, 0, _GO_ON)
        try:
            shared = self._judge.check(thread, number, values, shared)
        except (OSError, OverflowError) as error:  # the latter comes from a wild pointer
            answer = _ANSWER.pack(identity, -(getattr(error, "errno", None) or errno.EFAULT), 0)
        self._shared |= shared
        libc("ioctl", listener, _SEND, answer)
        self._shared = shared  # only now, since a call that a signal interrupted comes again
