"""Installs Linux's filters of system calls. They need no privileges, last for good, and pass to all descendants.

A filter binds only the calling thread and those that it starts.
"""

import ctypes
import errno
import functools
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterable
from typing import NamedTuple

# From linux/prctl.h, linux/seccomp.h, linux/filter.h and linux/audit.h.
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_SET_MODE_FILTER, _MODE_FILTER, _NEW_LISTENER = 1, 2, 8
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _ASK_LISTENER, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_WRITING, _NAMELESS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o20000000  # the latter marks O_TMPFILE

FilterStep = tuple[int, int, int, int]  # an operation, the steps to skip if its test holds and if it fails, and a value


class SystemCall(NamedTuple):
    """A call's numbers, and a word for each of its arguments. A word for a path says what the call does to it.

    new      is made, and must not exist      at          the folder in which the next path starts
    gone     is removed                       descriptor  the open file that is changed
    target   is made or replaced              address     a socket's, which may hold a new path
    entry    is changed, even if a link       open_flags  these decide what happens to the path before them
    file     is changed, through links        at_flags    these say whether to follow a link
    written  is made or changed, likewise     request     an ioctl's
    """

    x86_64: int
    aarch64: int | None
    arguments: str = ""

    @property
    def number(self) -> int | None:
        """The call's number on this machine, if it has one."""
        return self.x86_64 if os.uname().machine == "x86_64" else self.aarch64


# The calls that can change a file.
_CONTENTS = {
    "open": SystemCall(2, None, "file open_flags"),
    "openat": SystemCall(257, 56, "at file open_flags"),
    "creat": SystemCall(85, None, "written"),
    "truncate": SystemCall(76, 45, "file"),
    "mkdir": SystemCall(83, None, "new"),
    "mkdirat": SystemCall(258, 34, "at new"),
    "mknod": SystemCall(133, None, "new"),
    "mknodat": SystemCall(259, 33, "at new"),
    "rmdir": SystemCall(84, None, "gone"),
    "unlink": SystemCall(87, None, "gone"),
    "unlinkat": SystemCall(263, 35, "at gone"),
    "rename": SystemCall(82, None, "gone target"),
    "renameat": SystemCall(264, 38, "at gone at target"),
    "renameat2": SystemCall(316, 276, "at gone at target"),
    "link": SystemCall(86, None, "entry new"),  # a second name in scratch would make the user's file writable
    "linkat": SystemCall(265, 37, "at entry at new at_flags"),
    "symlink": SystemCall(88, None, "_ new"),
    "symlinkat": SystemCall(266, 36, "_ at new"),
    "bind": SystemCall(49, 200, "_ address length"),
}
_METADATA = {
    "chmod": SystemCall(90, None, "file"),
    "fchmod": SystemCall(91, 52, "descriptor"),
    "fchmodat": SystemCall(268, 53, "at file"),
    "fchmodat2": SystemCall(452, 452, "at file _ at_flags"),
    "chown": SystemCall(92, None, "file"),
    "fchown": SystemCall(93, 55, "descriptor"),
    "lchown": SystemCall(94, None, "entry"),
    "fchownat": SystemCall(260, 54, "at file _ _ at_flags"),
    "utime": SystemCall(132, None, "file"),
    "utimes": SystemCall(235, None, "file"),
    "futimesat": SystemCall(261, None, "at file"),
    "utimensat": SystemCall(280, 88, "at file _ at_flags"),
    "setxattr": SystemCall(188, 5, "file"),
    "lsetxattr": SystemCall(189, 6, "entry"),
    "fsetxattr": SystemCall(190, 7, "descriptor"),
    "setxattrat": SystemCall(463, 463, "at file at_flags"),
    "removexattr": SystemCall(197, 14, "file"),
    "lremovexattr": SystemCall(198, 15, "entry"),
    "fremovexattr": SystemCall(199, 16, "descriptor"),
    "removexattrat": SystemCall(466, 466, "at file at_flags"),
    "file_setattr": SystemCall(469, 469, "at file _ _ at_flags"),
    "ioctl": SystemCall(16, 29, "descriptor request"),
}
CHANGING = _CONTENTS | _METADATA
# The requests that change a file opened only for reading: its flags, attributes, version, verity and encryption.
_CHANGING_REQUESTS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
# A filter cannot tell whether these write. They fail as on an older kernel, and so does any call after _NEWEST.
OPAQUE = {
    "openat2": SystemCall(437, 437),
    "open_by_handle_at": SystemCall(304, 265),
    "io_uring_setup": SystemCall(425, 425),
    "io_uring_enter": SystemCall(426, 426),
}
_NEWEST = 469
_SECCOMP, _SOCKET = SystemCall(317, 277), SystemCall(41, 198)
_EXECUTING = (SystemCall(59, 221), SystemCall(322, 281))


def libc(function: str, *arguments: object) -> int:
    """Calls the C library, and raises OSError if that fails."""
    converted = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    if (result := int(getattr(_library(), function)(*converted))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def is_supported() -> bool:
    """Says whether this is a Linux whose system calls cudadoc knows."""
    return sys.platform == "linux" and os.uname().machine in _ARCHITECTURES


def listen(chosen: Iterable[SystemCall]) -> int:
    """Makes these calls, where they could change a file, wait for an answer on the descriptor that this returns."""
    return _install(_rules(chosen, _ASK_LISTENER), listening=True)


def complete_landlock() -> None:
    """Forbids what Landlock cannot. Changes to metadata are skipped, not failed, since scratch needs them too."""
    skipped = _rules(_METADATA.values(), _FAIL_WITH)
    _install(skipped + _rules([_CONTENTS["truncate"]], _FAIL_WITH | errno.EACCES))


def forbid_outside(allow: Collection[str]) -> None:
    """Forbids internet sockets and exec, unless they are allowed."""
    steps = [] if "programs" in allow else _rules(_EXECUTING, _FAIL_WITH | errno.EPERM)
    if "network" not in allow:
        local = [(_IF_EQUAL, 2, 0, socket.AF_UNIX), (_IF_EQUAL, 1, 0, socket.AF_NETLINK)]  # it lists the interfaces
        # This error is rare enough to be recognised in a library's message.
        steps += _rule(_SOCKET, [(_LOAD, 0, 0, _ARGUMENTS), *local], _FAIL_WITH | errno.ENETDOWN)
    _install(steps)


def _rules(chosen: Iterable[SystemCall], action: int) -> list[FilterStep]:
    """Returns the steps that take `action` on these calls, except where their arguments show that they only read."""
    steps = []
    for call in chosen:
        tests: list[FilterStep] = []
        for position, word in enumerate(call.arguments.split()):
            load = (_LOAD, 0, 0, _ARGUMENTS + 8 * position)
            if word == "open_flags":
                tests = [load, (_IF_ANY_BIT, 2, 0, _NAMELESS), (_IF_ANY_BIT, 0, 1, _WRITING)]
            elif word == "request":
                *others, last = _CHANGING_REQUESTS
                matches = [(_IF_EQUAL, len(others) - index, 0, request) for index, request in enumerate(others)]
                tests = [load, *matches, (_IF_EQUAL, 0, 1, last)]
        steps += _rule(call, tests, action)
    return steps


def _rule(call: SystemCall, tests: list[FilterStep], action: int) -> list[FilterStep]:
    """Returns the steps for one call. Its tests lead on to `action`, or skip that to allow the call."""
    body = [*tests, (_RETURN, 0, 0, action), (_RETURN, 0, 0, _ALLOW)]
    return [] if call.number is None else [(_IF_EQUAL, 0, len(body), call.number), *body]


def _install(rules: list[FilterStep], listening: bool = False) -> int:
    unknown = _FAIL_WITH | errno.ENOSYS
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, 2, _ARCHITECTURES[os.uname().machine]),  # a 32-bit program has other numbers
        (_LOAD, 0, 0, _NUMBER),
        (_IF_ABOVE, 0, 1, _NEWEST),
        (_RETURN, 0, 0, unknown),
        *_rules(OPAQUE.values(), unknown),
        *rules,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if listening:
        return libc("syscall", _SECCOMP.number, _SET_MODE_FILTER, _NEW_LISTENER, program)
    return libc("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)
