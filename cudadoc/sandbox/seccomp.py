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

from . import calls
from .calls import Call

# From linux/prctl.h, linux/seccomp.h, linux/filter.h and linux/audit.h.
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_SET_MODE_FILTER, _MODE_FILTER, _NEW_LISTENER = 1, 2, 8
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _ASK_LISTENER, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SECCOMP, _SOCKET, _EXECUTES = Call(317, 277, ""), Call(41, 198, ""), (Call(59, 221, ""), Call(322, 281, ""))
_WRITING, _NAMELESS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o20000000  # the latter marks O_TMPFILE

Step = tuple[int, int, int, int]  # an operation, how many steps to skip if its test holds and if it fails, and a value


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
    """Whether this is a Linux whose system calls cudadoc knows."""
    return sys.platform == "linux" and os.uname().machine in _ARCHITECTURES


def number(call: Call) -> int | None:
    """The call's number on this machine, if it has one."""
    return call.x86_64 if os.uname().machine == "x86_64" else call.aarch64


def listen(chosen: Iterable[Call]) -> int:
    """Makes these calls, where they could change a file, wait for an answer on the descriptor that this returns."""
    return _install(_rules(chosen, _ASK_LISTENER), listening=True)


def complete_landlock() -> None:
    """Covers what Landlock does not. Changes to metadata are skipped, not failed, since scratch needs them too."""
    _install(
        _rules(calls.METADATA.values(), _FAIL_WITH) + _rules([calls.CONTENTS["truncate"]], _FAIL_WITH | errno.EACCES)
    )


def forbid_outside(allow: Collection[str]) -> None:
    """Forbids internet sockets and exec, unless they are allowed."""
    steps = [] if "programs" in allow else _rules(_EXECUTES, _FAIL_WITH | errno.EPERM)
    if "network" not in allow:
        local = [(_IF_EQUAL, 2, 0, socket.AF_UNIX), (_IF_EQUAL, 1, 0, socket.AF_NETLINK)]  # it lists the interfaces
        # This error is rare enough to be recognised in a library's message.
        steps += _rule(_SOCKET, [(_LOAD, 0, 0, _ARGUMENTS), *local], _FAIL_WITH | errno.ENETDOWN)
    _install(steps)


def _rules(chosen: Iterable[Call], action: int) -> list[Step]:
    """The steps that take `action` on these calls, except where their arguments show that they only read."""
    steps = []
    for call in chosen:
        tests: list[Step] = []
        for position, word in enumerate(call.arguments.split()):
            load = (_LOAD, 0, 0, _ARGUMENTS + 8 * position)
            if word == "open_flags":
                tests = [load, (_IF_ANY_BIT, 2, 0, _NAMELESS), (_IF_ANY_BIT, 0, 1, _WRITING)]
            elif word == "request":
                *others, last = calls.CHANGING_REQUESTS
                matches = [(_IF_EQUAL, len(others) - index, 0, request) for index, request in enumerate(others)]
                tests = [load, *matches, (_IF_EQUAL, 0, 1, last)]
        steps += _rule(call, tests, action)
    return steps


def _rule(call: Call, tests: list[Step], action: int) -> list[Step]:
    """The tests lead on to `action`, or skip it to allow the call."""
    body = [*tests, (_RETURN, 0, 0, action), (_RETURN, 0, 0, _ALLOW)]
    return [] if (own := number(call)) is None else [(_IF_EQUAL, 0, len(body), own), *body]


def _install(rules: list[Step], listening: bool = False) -> int:
    unknown = _FAIL_WITH | errno.ENOSYS
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, 2, _ARCHITECTURES[os.uname().machine]),  # a 32-bit program has other numbers
        (_LOAD, 0, 0, _NUMBER),
        (_IF_ABOVE, 0, 1, calls.NEWEST),
        (_RETURN, 0, 0, unknown),
        *_rules(calls.OPAQUE.values(), unknown),
        *rules,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if listening:
        return libc("syscall", number(_SECCOMP), _SET_MODE_FILTER, _NEW_LISTENER, program)
    return libc("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)
