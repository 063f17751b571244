"""Decides whether a waiting system call may go on, from where its paths lead for the process that made it."""

import ctypes
import errno
import os
import re
import socket
import struct
from collections.abc import Iterator, Sequence

from . import calls, refusals, seccomp
from .overlay import HARMLESS_DEVICES
from .tree import failure

_AT_CWD, _AT_NO_FOLLOW, _AT_FOLLOW = -100, 0x100, 0x400
_MAX_PATH, _MAX_LINKS = 4096, 40
_MAKING = ("new", "target", "written")
_OF_A_PROCESS = re.compile(r"/proc/\d+/")  # its name and its settings, and its descriptors that are no files
_PROBED = re.compile(r"/(dev(?!/shm/)|proc|sys|var/cache|var/lib/libuuid)/")  # libraries try these, and do without


class Judge:
    """Lets calls change what is in `folders`, the first of which is scratch, and the shared memory that they made."""

    def __init__(self, folders: list[str]) -> None:
        self._scratch = folders[0]
        self._prefixes = tuple(folder + "/" for folder in folders)
        self._calls = {seccomp.number(call): call for call in calls.CHANGING.values()}
        self._shared_folder = os.path.realpath("/dev/shm")

    def check(self, thread: int, number: int, values: Sequence[int], shared: frozenset[str]) -> frozenset[str]:
        """Raises the call's OSError if it may not go on. Returns what becomes of `shared`, their files in /dev/shm."""
        words = self._calls[number].arguments.split()
        opens = "open_flags" in words or "written" in words
        for use, path, follow in _paths(thread, words, values):
            place = _resolve(thread, path, follow)
            if (place + "/").startswith(self._prefixes) or _OF_A_PROCESS.match(place):
                continue
            exists = os.path.lexists(place)
            if opens and exists and place in HARMLESS_DEVICES:
                continue
            if place in shared or (use in _MAKING and not exists and os.path.dirname(place) == self._shared_folder):
                shared = shared - {place} if use == "gone" else shared | {place}
            elif use == "new" if exists else use not in _MAKING:  # it would change nothing, and its caller may know
                raise failure(errno.EEXIST if exists else errno.ENOENT)
            else:
                if not _PROBED.match(place):
                    refusals.record(self._scratch, refusals.WRITE, place)
                raise failure(errno.EACCES)
        return shared


def _paths(thread: int, words: list[str], values: Sequence[int]) -> Iterator[tuple[str, str, bool]]:
    """Each path of a call: what is done to it, its absolute form, and whether a link at its end is followed."""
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
    """Like `os.path.realpath`, but /proc/self is the caller's, and a link that cannot be read is an error."""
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
        if _OF_A_PROCESS.match(place) and not any(pending) and _is_nameless(place, target):
            break
        if (links := links + 1) > _MAX_LINKS:
            raise failure(errno.ELOOP)
        place = "/" if target.startswith("/") else os.path.dirname(place)
        pending += target.split("/")[::-1]
    return place


def _is_nameless(descriptor: str, target: str) -> bool:
    """Whether the open file is in no folder, as a temporary file or a memfd is."""
    return target.endswith(" (deleted)") and not os.stat(descriptor).st_nlink
