"""The memory behind the recorder's ring: host pages that the GPU can write to without the host waiting.

They are the process's own pages, registered with CUDA, so they stay readable whatever the driver does and are never
freed through PyTorch's allocator. Backed by a file in shared memory, they outlive an abort. The owner locks that
file, so an unlocked one is a dead process's.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import home
from . import ring

if sys.platform != "win32":
    import fcntl

SHARED_MEMORY = Path("/dev/shm")
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_KEPT_ORPHANS = 4
_ORPHAN_SECONDS = 24 * 3600


class Pages:
    def __init__(self, key: str) -> None:
        self.path: Path | None = None
        self.limitation: str | None = None
        self._descriptor: int | None = None
        self._registered = False
        try:
            mapping = self._map_shared(key)
        except OSError as error:
            self._unlink()
            mapping = mmap.mmap(-1, ring.SIZE)
            self.limitation = f"shared memory is not available ({error.strerror})"
        self.bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        try:
            self._register()
        except BaseException:
            self._unlink()
            raise
        self.memory = memoryview((ctypes.c_char * ring.SIZE).from_address(self.bytes.data_ptr())).cast("B")

    def _map_shared(self, key: str) -> mmap.mmap:
        if sys.platform != "linux":
            raise OSError(0, "it is used on Linux only")
        path = SHARED_MEMORY / f"{_prefix()}{key}-{os.getpid()}-{os.urandom(4).hex()}"
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.path = path
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # unlike flock, not inherited by DataLoader workers
        os.posix_fallocate(self._descriptor, 0, ring.SIZE)  # or a full /dev/shm would raise SIGBUS later
        return mmap.mmap(self._descriptor, ring.SIZE)

    def _register(self) -> None:
        runtime = torch.cuda.cudart()
        self._registered = int(runtime.cudaHostRegister(self.bytes.data_ptr(), ring.SIZE, _PORTABLE)) == 0
        if not self._registered:
            _consume_last_error()
            self._unlink()
            self.bytes = torch.empty(ring.SIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.limitation = "CUDA refused to register host memory, so pinned memory is used"

    def close(self, unregister: bool) -> None:
        self._unlink()
        if unregister and self._registered and int(torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())):
            _consume_last_error()
            keep_forever(self)

    def _unlink(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self.path = self._descriptor = None


def keep_forever(value: object) -> None:
    """Through interpreter shutdown too. Freeing pinned memory after a failure aborts the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _consume_last_error() -> None:
    """A refused runtime call leaves its error for the next launch to report. This is that launch."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")


def _prefix() -> str:
    return f"cudadoc-{os.getuid()}-"


def orphans(key: str) -> Iterator[tuple[float, bytes]]:
    """Yields the time and contents of dead processes' rings, newest first, and deletes them.

    Those whose key starts differently are left to their own notebook or script, but only a few, and only for a day.
    """
    if sys.platform != "linux":
        return
    found = []
    for path in SHARED_MEMORY.glob(_prefix() + "*"):
        with contextlib.suppress(OSError):
            if f"-{os.getpid()}-" not in path.name or not _is_open_here(path):  # closing it would drop our own lock
                found.append((path.lstat().st_mtime, path))
    kept = 0
    for modified, path in sorted(found, reverse=True):
        contents = None
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            status = os.fstat(file.fileno())
            home.require_own(status, path)
            if status.st_size < ring.SIZE and time.time() - modified < 60:
                continue  # it is being created
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            suspect = status.st_size == ring.SIZE and ring.has_suspects(file.read(ring.HEADER.size))
            if suspect and path.name.startswith(_prefix() + key):
                file.seek(0)
                contents = file.read()
            elif suspect and kept < _KEPT_ORPHANS and time.time() - modified < _ORPHAN_SECONDS:
                kept += 1
                continue
            path.unlink()
        if contents:
            yield modified, contents


def _is_open_here(path: Path) -> bool:
    return path.name in Path("/proc/self/maps").read_text(errors="replace")
