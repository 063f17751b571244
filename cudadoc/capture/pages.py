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
from pathlib import Path

import torch

from . import ring

if sys.platform != "win32":
    import fcntl

SHARED_MEMORY = Path("/dev/shm")
_PORTABLE = 1  # cudaHostRegisterPortable: for every device


class Pages:
    def __init__(self, key: str, device: int) -> None:
        """Only `device` is touched: a call on any other would create a context there."""
        self._device = device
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
            with torch.cuda.device(device):
                self._register()
        except BaseException:
            self._unlink()
            raise
        self.memory = memoryview((ctypes.c_char * ring.SIZE).from_address(self.bytes.data_ptr())).cast("B")

    def _map_shared(self, key: str) -> mmap.mmap:
        if sys.platform != "linux":
            raise OSError(0, "it is used on Linux only")
        path = SHARED_MEMORY / f"{prefix()}{key}-{os.getpid()}-{os.urandom(4).hex()}"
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
            self.bytes = torch.empty(ring.SIZE, dtype=torch.uint8, device="cpu", pin_memory=True).zero_()
            self.limitation = "CUDA refused to register host memory, so pinned memory is used"

    def touch(self) -> None:
        """The file's time dates a failure, and writes through the mapping do not move it."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)

    def close(self, unregister: bool) -> None:
        self._unlink()
        if unregister and self._registered:
            with torch.cuda.device(self._device):
                if int(torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())):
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


def prefix() -> str:
    return f"cudadoc-{os.getuid()}-"
