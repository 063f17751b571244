"""The memory behind the recorder's ring: host pages that the GPU can write to without the host waiting.

They are the process's own pages, registered with CUDA, so they stay readable whatever the driver does and are never
freed through PyTorch's allocator. Backed by a file in shared memory, they outlive an abort. The owner locks that
whole file, so one whose first byte is free is a dead process's, which `sweep` reads and tidies.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import time
from pathlib import Path

import torch

from ..support import faults, home, torch_internals
from . import ring, runtime
from .evidence.verdict import Evidence

if sys.platform != "win32":
    import fcntl

SHARED_MEMORY = Path("/dev/shm")
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_DEVICE_TO_HOST = 2
_MOST_KEPT = 16
_KEPT_SECONDS = 7 * 24 * 3600
_current_device = torch_internals.current_device or torch.cuda.current_device


class Pages:
    def __init__(self, key: str, device: int) -> None:
        """Maps and registers the memory. Only `device` is touched: a call on any other would create a context there."""
        self._device = device
        self.path: Path | None = None
        self.limitation: str | None = None  # why the pages would not outlive an abort
        self._descriptor: int | None = None
        self._cuda = runtime.library()
        try:
            mapping = self._map_shared(key)
        except OSError as error:
            self._unlink()
            mapping = mmap.mmap(-1, ring.SIZE)
            self.limitation = f"shared memory is not available ({error.strerror})"
        self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        try:
            with torch.cuda.device(device):
                self._register()
        except BaseException:
            self._unlink()
            raise
        self.address = self._bytes.data_ptr()
        self.memory = memoryview((ctypes.c_char * ring.SIZE).from_address(self.address)).cast("B")
        ring.HEADER.pack_into(self.memory, 0, ring.MAGIC, 0)

    def queue_copy(self, part: torch.Tensor, size: int, offset: int, device: int, stream: int) -> None:
        """Queues a copy of the first `size` bytes of a GPU tensor to this offset, on the device's current stream.

        Where the CUDA runtime's functions are at hand, it makes the call of `Tensor.copy_` in a third of the time.
        """
        if self._cuda and device == _current_device():  # the default stream is the current device's
            if not self._cuda.cudaMemcpyAsync(self.address + offset, part.data_ptr(), size, _DEVICE_TO_HOST, stream):
                return
            self._cuda.cudaGetLastError()  # or the user's next operator would report it
        with torch.inference_mode():
            flat = part.as_strided((size // part.itemsize,), (1,))
            self._bytes[offset : offset + size].view(part.dtype).copy_(flat, non_blocking=True)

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
        self._registered = int(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), ring.SIZE, _PORTABLE)) == 0
        if not self._registered:
            _consume_last_error()
            self._unlink()
            self._bytes = torch.empty(ring.SIZE, dtype=torch.uint8, device="cpu", pin_memory=True).zero_()
            self.limitation = "CUDA refused to register host memory, so pinned memory is used"

    def touch(self) -> None:
        """Updates the file's time, which dates a failure. Writes through the mapping do not move it."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)

    def close(self, unregister: bool) -> None:
        self._unlink()
        if unregister and self._registered:
            with torch.cuda.device(self._device):
                if int(torch.cuda.cudart().cudaHostUnregister(self.address)):
                    _consume_last_error()
                    keep_forever(self)

    def _unlink(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self.path = self._descriptor = None


def keep_forever(value: object) -> None:
    """Keeps a value alive, through interpreter shutdown too. Freeing pinned memory after a failure aborts."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _consume_last_error() -> None:
    """Makes a launch, to take the error that a refused runtime call leaves for the next launch to report."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")


def prefix() -> str:
    """Returns how the names of this user's ring files start."""
    return f"cudadoc-{os.getuid()}-"


def sweep(key: str | None = None) -> tuple[float, Evidence] | None:
    """Tidies dead processes' rings. Returns the time and evidence of the newest failure whose key starts with `key`.

    The rings with that key are deleted, as are those that prove nothing. Any other is cut down to the entry with the
    evidence, and left to its own notebook or script for a week.
    """
    found, kept = None, 0
    for modified, path in _others_rings():
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            status = os.fstat(file.fileno())
            home.require_own(status, path)
            if not status.st_size and time.time() - modified < 60:
                continue  # its owner is about to lock it
            is_wanted = key is not None and path.name.startswith(prefix() + key)
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 0)  # fails while its owner lives
            # Readers take turns by the second byte. Whoever wants the ring waits, as it may not look again.
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if is_wanted else fcntl.LOCK_NB), 1, 1)
            evidence, excerpt = None, b""
            with faults.may_fail("reading a ring that may be damaged"), torch_internals.DisableTorchFunction():
                evidence, _, excerpt = ring.judge(file.read())
            if evidence and is_wanted:
                path.unlink()  # first, so that only one of two readers gives it out
                found = found or (modified, evidence)
            elif evidence and kept < _MOST_KEPT and time.time() - modified < _KEPT_SECONDS:
                kept += 1
                file.seek(0)
                file.truncate(file.write(excerpt))
                os.utime(file.fileno(), (modified, modified))
            else:
                path.unlink()
    return found


def _others_rings() -> list[tuple[float, Path]]:
    """Lists this user's rings, newest first, except this process's own: closing that file would drop its lock."""
    found = []
    for path in SHARED_MEMORY.glob(prefix() + "*") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            maybe_own = f"-{os.getpid()}-" in path.name  # in a container, a dead process may have had the same id
            if not maybe_own or path.name not in Path("/proc/self/maps").read_text(errors="replace"):
                found.append((path.lstat().st_mtime, path))
    return sorted(found, reverse=True)
