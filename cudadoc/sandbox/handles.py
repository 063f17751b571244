"""Makes the open files, memory maps and connections that a fork inherits its own.

A plain fork shares file offsets, sockets and shared memory with its parent. Afterwards, open h5py, lmdb and sqlite
handles still work, and nothing done through them reaches the parent or a real file.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import shutil
import stat
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAX_COPIED_MAP = 2**20
_FIRST_THREAD = threading.main_thread().ident  # in a fork, `main_thread` is the one that forked
_SHARED_MEMORY = ("/dev/zero", "/dev/shm/", "/SYSV", "/memfd:")  # as against a device's memory


class _OpenFile(NamedTuple):
    """A regular file, as both /proc/self/fd and /proc/self/maps name it."""

    path: str
    inode: int


def detach(keep: Collection[int], scratch: Path, copied_bytes: int) -> None:
    """Detaches descriptors and maps. The smallest files that are open for update are copied, so they stay writable.

    Even a reader writes to lmdb's lock file and to the index of sqlite's log, and h5py empties its cache as it reads.
    """
    files = {
        descriptor: _OpenFile(os.readlink(f"/proc/self/fd/{descriptor}"), status.st_ino)
        for descriptor, status in _descriptors({0, 1, 2, *keep})
        if stat.S_ISREG(status.st_mode)
    }
    updated = {file: descriptor for descriptor, file in files.items() if _access(descriptor) == os.O_RDWR}
    copies: dict[_OpenFile, Path] = {}
    for size, file in sorted((os.fstat(descriptor).st_size, file) for file, descriptor in updated.items()):
        if (copied_bytes := copied_bytes - size) >= 0:
            with contextlib.suppress(OSError):  # the disk may be full
                copies[file] = shutil.copyfile(f"/proc/self/fd/{updated[file]}", scratch / f"open-{len(copies)}")
    _detach_maps(copies, updated)
    detach_descriptors(keep, {descriptor: copies[file] for descriptor, file in files.items() if file in copies})


def detach_descriptors(keep: Collection[int], copies: Mapping[int, Path] | None = None) -> None:
    """Opens each file again at the same offset: its copy, or else read-only. Any use of a socket or a pipe fails."""
    null, unusable = os.open(os.devnull, os.O_RDWR), os.open("/", os.O_PATH)
    for descriptor, status in _descriptors({*keep, null, unusable}):
        own, is_file = null if descriptor <= 2 else unusable, stat.S_ISREG(status.st_mode)
        copy = (copies or {}).get(descriptor)
        if is_file and not copy and _access(descriptor) == os.O_WRONLY:  # such as a log
            own = null
        elif descriptor > 2 and (is_file or stat.S_ISDIR(status.st_mode)):
            with contextlib.suppress(OSError):  # it may not be readable
                own = os.open(copy, os.O_RDWR) if copy else os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own not in (null, unusable):
            os.close(own)


def take_over_connections(threads: Collection[int]) -> None:
    """Gives this thread the sqlite connections of the parent's `threads`.

    A connection refuses every thread but the one that made it, so that thread's number is overwritten in its memory.
    The number is searched for, since its place differs between versions of Python.
    """
    sqlite = sys.modules.get("_sqlite3")
    if sqlite is None or threading.get_ident() == _FIRST_THREAD:
        return
    kinds, count = [sqlite.Connection], sqlite.Connection.__basicsize__ // ctypes.sizeof(ctypes.c_ulong)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    for connection in (each for each in gc.get_referrers(*kinds) if type(each) in kinds):
        words = (ctypes.c_ulong * count).from_address(id(connection))
        words[:] = [threading.get_ident() if word in threads else word for word in words]


def take_over_environments(parent: int, scratch: Path) -> None:
    """Gives this process its parent's lmdb environments.

    py-lmdb frees a reader's slot only in the process that made the environment, so that process's number is
    overwritten. A new environment shows where the number is kept.
    """
    if not (make := getattr(sys.modules.get("lmdb"), "Environment", None)):
        return
    held = gc.get_referents(*gc.get_objects())  # the collector tracks no environment, nor a dict that holds only one
    held += gc.get_referents(*(each for each in held if type(each) is dict and not gc.is_tracked(each)))
    with make(str(scratch / "lmdb"), map_size=2**16) as new:
        kind = type(new)  # `make` is the sandbox's stand-in
        layout = ctypes.c_int * (kind.__basicsize__ // ctypes.sizeof(ctypes.c_int))
        places = [place for place, word in enumerate(layout.from_address(id(new))) if word == os.getpid()]
    for words in (layout.from_address(id(each)) for each in held if type(each) is kind):
        for place in (place for place in places if words[place] == parent):
            words[place] = os.getpid()


def _descriptors(keep: Collection[int]) -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - set(keep):
        with contextlib.suppress(OSError):  # the listing's own is closed
            yield descriptor, os.fstat(descriptor)


def _access(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _detach_maps(copies: Mapping[_OpenFile, Path], descriptors: Mapping[_OpenFile, int]) -> None:
    """Maps each shared map again, from its file's copy or privately. If that cannot be done, makes it read-only."""
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype, libc.mprotect.argtypes = ctypes.c_ssize_t, libc.mmap.argtypes[:3]
    for line in Path("/proc/self/maps").read_bytes().splitlines():  # psutil's way takes a second in a large process
        span, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        if permissions not in (b"rw-s", b"r--s"):
            continue
        start, end = (int(address, 16) for address in span.split(b"-"))
        file, size = _OpenFile(os.fsdecode(b"".join(path)), int(inode)), end - start
        if permissions == b"r--s" and file not in copies:
            continue
        libc.mprotect(start, size, mmap.PROT_READ)
        rights, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE | _MAP_FIXED
        source = f"/proc/self/fd/{descriptors[file]}" if file in descriptors else file.path
        with contextlib.suppress(OSError):  # it may not be readable
            if file in copies:
                with open(copies[file], "r+b") as copy:
                    libc.mmap(start, size, rights, mmap.MAP_SHARED | _MAP_FIXED, copy.fileno(), int(offset, 16))
            elif os.path.isfile(source):
                with open(source, "rb") as original:
                    libc.mmap(start, size, rights, private, original.fileno(), int(offset, 16))
            elif size <= _MAX_COPIED_MAP and file.path.startswith(_SHARED_MEMORY):  # such as a lock of multiprocessing
                with open("/proc/self/mem", "rb", buffering=0) as own_memory:
                    content = os.pread(own_memory.fileno(), size, start)
                if libc.mmap(start, size, rights, private | mmap.MAP_ANONYMOUS, -1, 0) == start:
                    ctypes.memmove(start, content, len(content))
