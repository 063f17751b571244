"""Asks Linux to refuse what native code might do past the patches: Landlock for files, seccomp for sockets and exec.

Both need no privileges, last for good, and pass to forks. They bind only the calling thread and those it starts.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Collection

from . import real
from .overlay import HARMLESS_DEVICES

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38

# From linux/landlock.h. The calls have the same numbers on every architecture that runs PyTorch.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_WRITES_BY_VERSION = {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: 1 << 13, 3: 1 << 14}  # 2: moving, 3: truncating
_CONNECT_TO_UNIX_PATH = 1 << 16  # version 9
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2  # version 6

# From linux/seccomp.h and linux/filter.h.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
# The architecture's audit code, and its numbers for socket, execve and execveat.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 59, 322), "aarch64": (0xC00000B7, 198, 221, 281)}


def _libc(function: str, *arguments: int | bytes | None) -> int:
    converted = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return int(getattr(ctypes.CDLL(None), function)(*converted))


def landlock_version() -> int:
    """The kernel's Landlock ABI version, or 0."""
    return max(_libc("syscall", _CREATE_RULESET, None, 0, 1), 0) if sys.platform == "linux" else 0


def apply_landlock(folders: Collection[str]) -> bool:
    """Forbids writing outside scratch and shared memory, and signalling outsiders. Returns whether it took hold."""
    if not (version := landlock_version()):
        return False
    rights = sum(bits for since, bits in _WRITES_BY_VERSION.items() if version >= since)
    scopes = _SCOPE_SIGNALS
    attributes = struct.pack("QQQ", rights, 0, scopes if version >= 6 else 0)
    if (ruleset := _libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)) < 0:
        return False

    def permit(path: str, granted: int) -> bool:
        try:
            descriptor = real.open(path, os.O_PATH)
        except OSError:
            return False
        added = _libc("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", granted, descriptor), 0) == 0
        os.close(descriptor)
        return added

    try:
        permit("/dev/shm", rights)
        for device in HARMLESS_DEVICES:
            permit(device, _WRITE_FILE)
        permitted = all(permit(folder, rights) for folder in folders)
        return permitted and _drop_privileges() and _libc("syscall", _RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def apply_seccomp(allow: Collection[str]) -> bool:
    """Forbids internet sockets and exec, unless they are allowed. Returns whether it took hold."""
    if sys.platform != "linux" or os.uname().machine not in _SYSTEM_CALLS:
        return False
    architecture, make_socket, *executes = _SYSTEM_CALLS[os.uname().machine]
    # Each step is an operation, how many steps to skip if a comparison holds and if it fails, and a value.
    allow_it = (_RETURN, 0, 0, _ALLOW)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_JUMP_IF_EQUAL, 1, 0, architecture), allow_it, (_LOAD, 0, 0, _CALL)]
    if "programs" not in allow:
        for execute in executes:
            steps += [(_JUMP_IF_EQUAL, 0, 1, execute), (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)]
    if "network" not in allow:
        steps += [
            (_JUMP_IF_EQUAL, 0, 4, make_socket),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_JUMP_IF_EQUAL, 2, 0, socket.AF_UNIX),
            (_JUMP_IF_EQUAL, 1, 0, socket.AF_NETLINK),  # lists this machine's interfaces
            (_RETURN, 0, 0, _FAIL_WITH | errno.ENETDOWN),  # rare enough to be recognised in a library's message
        ]
    steps.append(allow_it)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return _drop_privileges() and _libc("prctl", _PR_SET_SECCOMP, 2, program, 0, 0) == 0


def _drop_privileges() -> bool:
    return _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
