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
import re
import signal
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..support import children, faults
from . import refusals, seccomp
from .overlay import HARMLESS_DEVICES, MAX_LINKS, os_error
from .seccomp import libc

# From linux/fcntl.h, linux/limits.h, linux/prctl.h and linux/seccomp.h.
_AT_CWD, _AT_NO_FOLLOW, _AT_FOLLOW = -100, 0x100, 0x400
_MAX_PATH = 4096
_PR_SET_DUMPABLE = 4
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("QI4xi12x6Q")  # its id, the thread, the call's number, and its arguments
_ANSWER = struct.Struct("Q8xiI")  # the request's id, a negative error number, and flags
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_MAKING = ("new", "target", "written")
_OF_A_PROCESS = re.compile(r"/proc/\d+/")  # its name and its settings, and its descriptors that are no files
_PROBED = re.compile(r"/(dev(?!/shm/)|proc|sys|var/cache|var/lib/libuuid)/")  # libraries try these, and do without


@functools.cache
def is_possible() -> bool:
    """Says whether a supervisor can work here. A filter binds only its thread, so a new thread tries an empty one."""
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


def start(scratch: str) -> None:
    """Forks, and returns in the child, which can change files only in scratch. Raises OSError if it fails."""
    supervisor = os.getpid()
    libc("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # a process that has changed its user hides its memory
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the child's status is lost
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if child := _fork():
            try:
                theirs.close()
                _CallSupervisor(scratch).run(child, ours)
            finally:
                os._exit(1)
        children.end_with(supervisor)
        _restart_interrupted_calls()
        with open(seccomp.listen(seccomp.CHANGING.values()), "rb", buffering=0) as listener:
            socket.send_fds(theirs, [b"listener"], [listener.fileno()])


def _fork() -> int:
    """Forks without running any of Python's fork handlers, which are the user's code and reseed `random`.

    They run only if an earlier one has started a thread, as the interpreter's own locks then need resetting.
    """
    if threading.active_count() > 1:
        return os.fork()
    if (child := int(ctypes.PyDLL(None, use_errno=True).fork())) < 0:
        raise os_error(ctypes.get_errno())
    return child


def _restart_interrupted_calls() -> None:
    """Makes a call that waits for the supervisor start again after a signal. Nobody expects EINTR of `mkdir`."""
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


class _CallSupervisor:
    """Lets calls change what is in scratch, and the shared memory that they made."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._arguments = {call.number: call.arguments.split() for call in seccomp.CHANGING.values()}
        self._shared_folder = os.path.realpath("/dev/shm")
        self._shared: frozenset[str] = frozenset()  # what the supervised processes have made there

    def run(self, child: int, channel: socket.socket) -> NoReturn:
        gc.disable()  # the garbage is the child's to finalise
        for number in _handled_signals():
            signal.signal(number, signal.SIG_DFL)
        for listener in socket.recv_fds(channel, 16, 1)[1]:  # there is none if the child's filter failed
            os.closerange(3, listener)  # a pipe or a lock must end when the child closes it
            os.closerange(listener + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            threading.Thread(target=self._serve, args=[listener], daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        for path in self._shared:
            with contextlib.suppress(OSError):  # the call that was to make it may have failed
                (os.rmdir if os.path.isdir(path) else os.unlink)(path)
        children.end_like(status)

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
            shared = self._judge(thread, self._arguments[number], values)
        except (OSError, OverflowError) as error:  # the latter comes from a wild pointer
            answer = _ANSWER.pack(identity, -(getattr(error, "errno", None) or errno.EFAULT), 0)
        self._shared |= shared
        libc("ioctl", listener, _SEND, answer)
        self._shared = shared  # only now, since a call that a signal interrupted comes again

    def _judge(self, thread: int, words: list[str], values: Sequence[int]) -> frozenset[str]:
        """Raises the call's OSError if it may not go on. Returns the files that will be theirs in /dev/shm after it."""
        shared, opens = self._shared, "open_flags" in words or "written" in words
        for use, path, follow in _paths(thread, words, values):
            place = _resolve(thread, path, follow)
            if (place + "/").startswith(self._scratch + "/") or _OF_A_PROCESS.match(place):
                continue
            exists = os.path.lexists(place)
            if opens and exists and place in HARMLESS_DEVICES:
                continue
            if place in shared or (use in _MAKING and not exists and os.path.dirname(place) == self._shared_folder):
                shared = shared - {place} if use == "gone" else shared | {place}
            elif use == "new" if exists else use not in _MAKING:  # it would change nothing, and its caller may know
                raise os_error(errno.EEXIST if exists else errno.ENOENT)
            else:
                if not _PROBED.match(place):
                    refusals.record(self._scratch, refusals.WRITE, place)
                raise os_error(errno.EACCES)
        return shared


def _paths(thread: int, words: list[str], values: Sequence[int]) -> Iterator[tuple[str, str, bool]]:
    """Yields each path of a call: what is done to it, its absolute form, and whether a final link is followed."""
    named = dict(zip(words, values, strict=False))
    start = "/proc/self/cwd"
    for use, value in zip(words, values, strict=False):
        descriptor = ctypes.c_int(value).value
        if use == "at":
            start = "/proc/self/cwd" if descriptor == _AT_CWD else f"/proc/self/fd/{descriptor}"
        elif use == "descriptor":
            yield "file", f"/proc/self/fd/{descriptor}", True
        elif use == "address":
            address = _read(thread, value, min(named["length"], _MAX_PATH))
            if address[:2] == struct.pack("H", socket.AF_UNIX) and (path := _text(address[2:])):
                yield "new", os.path.join(start, path), False
        elif use in (*_MAKING, "gone", "entry", "file"):
            if (flags := named.get("open_flags", 0)) & os.O_CREAT:
                use = "new" if flags & os.O_EXCL else "written"
            flags = named.get("at_flags", 0)
            follow = not flags & _AT_NO_FOLLOW if use in ("file", "written") else use == "entry" and flags & _AT_FOLLOW
            path = _text(_read(thread, value, _MAX_PATH)) if value else ""  # with none, the call is about `start`
            yield use, os.path.join(start, path), bool(follow)


def _read(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _text(memory: bytes) -> str:
    return os.fsdecode(memory.partition(b"\0")[0])


def _resolve(thread: int, path: str, follow: bool) -> str:
    """Resolves a path as `os.path.realpath` does, but /proc/self is the caller's, and an unreadable link raises."""
    place, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        place = os.path.normpath(os.path.join(place, pending.pop()))
        if place in ("/proc/self", "/proc/thread-self"):
            place = f"/proc/{thread}" if place == "/proc/self" else f"/proc/{thread}/task/{thread}"
        if not (pending or follow):
            break
        try:
            target = os.readlink(place)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):  # it is no link
                continue
            raise
        is_deleted = target.endswith(" (deleted)")
        if _OF_A_PROCESS.match(place) and not any(pending) and is_deleted and not os.stat(place).st_nlink:
            break  # an open file that is in no folder, as a temporary file or a memfd is
        if (links := links + 1) > MAX_LINKS:
            raise os_error(errno.ELOOP)
        place = "/" if target.startswith("/") else os.path.dirname(place)
        pending += target.split("/")[::-1]
    return place
