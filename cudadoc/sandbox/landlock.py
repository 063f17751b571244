"""Uses Landlock where Linux has it: for files if no supervisor can be had, and for signals and local sockets."""

import os
import struct

from . import seccomp
from .overlay import HARMLESS_DEVICES
from .patching import real
from .seccomp import libc

# From linux/landlock.h. The calls have the same numbers on every architecture that runs PyTorch.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14
_CONNECT_TO_UNIX_PATH = 1 << 16
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_WRITES_BY_VERSION = {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: _MOVE, 3: _TRUNCATE}
_LIBRARY_PREFIXES = ("sem.", "torch_", "cuda.", "nccl-", "__KMP_")  # how their names in /dev/shm begin


def version() -> int:
    """Returns the kernel's Landlock ABI version, or 0."""
    try:
        return libc("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def forbid_changes(scratch: str) -> None:
    """Forbids changing files outside scratch, or raises OSError.

    Workers need /dev/shm. Landlock can only grant all of it, so it does that only if the user keeps nothing there.
    """
    rights = sum(bits for since, bits in _WRITES_BY_VERSION.items() if version() >= since)
    granted = {scratch: rights} | dict.fromkeys(filter(os.path.exists, HARMLESS_DEVICES), _WRITE_FILE)
    if os.path.isdir("/dev/shm") and all(name.startswith(_LIBRARY_PREFIXES) for name in real.listdir("/dev/shm")):
        granted["/dev/shm"] = rights
    seccomp.complete_landlock()
    _restrict(rights, 0, granted)


def forbid_outside(scratch: str, network: bool) -> None:
    """Keeps native code from signalling outsiders, and without `network` from local servers, as far as Landlock can."""
    if version() >= 6:
        rights = _CONNECT_TO_UNIX_PATH | _MOVE if version() >= 9 and not network else 0  # moves are denied by default
        scopes = _SCOPE_SIGNALS | (0 if network else _SCOPE_ABSTRACT_SOCKETS)
        _restrict(rights, scopes, {scratch: rights} if rights else {})


def _restrict(rights: int, scopes: int, granted: dict[str, int]) -> None:
    attributes = struct.pack("QQQ", rights, 0, scopes)
    ruleset = libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path, allowed in granted.items():
        descriptor = real.open(path, os.O_PATH)
        libc("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
        os.close(descriptor)
    libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
