"""The rings that dead processes have left in shared memory."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from ..support import faults, home, torch_internals
from . import pages, ring
from .evidence.verdict import Evidence

if sys.platform != "win32":
    import fcntl

_MOST_KEPT = 16
_KEPT_SECONDS = 7 * 24 * 3600


def sweep(key: str | None = None) -> tuple[float, Evidence] | None:
    """Returns the time and evidence of the newest failure whose key starts with `key`, and deletes those rings.

    A ring that proves nothing is deleted too. Any other is cut down to the entry with the evidence, and left to its
    own notebook or script for a week.
    """
    found, kept = None, 0
    for modified, path in _candidates():
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            status = os.fstat(file.fileno())
            home.require_own(status, path)
            if not status.st_size and time.time() - modified < 60:
                continue  # its owner is about to lock it
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            memory = file.read()
            evidence, _, entry = _judge(memory)
            if evidence and key is not None and path.name.startswith(pages.prefix() + key):
                path.unlink()  # first, so that only one of two readers gives it out
                found = found or (modified, evidence)
            elif entry and kept < _MOST_KEPT and time.time() - modified < _KEPT_SECONDS:
                kept += 1
                file.seek(0)
                file.truncate(file.write(ring.only(memory, entry)))
                os.utime(file.fileno(), (modified, modified))
            else:
                path.unlink()
    return found


def _candidates() -> list[tuple[float, Path]]:
    """This user's rings, newest first. Not this process's own: closing that would drop its lock."""
    found = []
    for path in pages.SHARED_MEMORY.glob(pages.prefix() + "*") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            maybe_own = f"-{os.getpid()}-" in path.name  # in a container, a dead process may have had the same id
            if not maybe_own or path.name not in Path("/proc/self/maps").read_text(errors="replace"):
                found.append((path.lstat().st_mtime, path))
    return sorted(found, reverse=True)


def _judge(memory: bytes) -> ring.Verdict:
    try:
        with torch_internals.DisableTorchFunction():
            return ring.judge(memory)
    except Exception as error:  # a damaged file proves nothing
        faults.note("reading the ring of a dead process", error)
        return ring.Verdict(None)
