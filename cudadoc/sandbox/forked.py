"""Runs the user's code in a short-lived fork, where it sees this process's objects and can change none of them.

A plain fork still shares file offsets, sockets and shared memory with its parent. The child gives those up, and is
then contained as a replay is. It cannot use the GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import logging
import mmap
import os
import pickle
import signal
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .. import faults, interrupts
from .containment import install

T = TypeVar("T")

AVAILABLE = sys.platform == "linux"


def results(work: Callable[[], Iterable[T]], seconds: float, keep: Collection[int] = ()) -> list[T]:
    """What `work` yielded within the time, or before it crashed. An exception that escapes it counts as a fault.

    The descriptors in `keep` stay as they are.
    """
    found: list[T] = []
    deadline = time.monotonic() + seconds
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, tempfile.TemporaryDirectory(prefix="cudadoc-fork", ignore_cleanup_errors=True) as scratch:
        try:
            child = fork()
        except OSError as error:  # there is no memory for it
            faults.note("forking", error)
            return found
        if not child:
            _be_child(work, sender, Path(scratch), seconds, keep)
        try:
            sender.close()
            with contextlib.suppress(EOFError):  # the child has ended
                while (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
                    is_fault, value = pickle.loads(receiver.recv_bytes())
                    (faults.add if is_fault else found.append)(value)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may reap children itself
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return found


def fork() -> int:
    """Without the warning about threads. `catch_warnings` would make warnings that were already shown show again."""
    filters: Any = warnings.filters
    silence = ("ignore", None, DeprecationWarning, None, 0)
    with interrupts.deferred():  # one inside the handlers of a fork would leave their locks held, such as logging's
        filters.insert(0, silence)
        try:
            return os.fork()
        finally:
            filters.remove(silence)


def _be_child(
    work: Callable[[], Iterable[object]], sender: Connection, scratch: Path, seconds: float, keep: Collection[int]
) -> NoReturn:
    try:
        faults.forward = lambda fault: sender.send_bytes(pickle.dumps((True, fault)))
        with faults.optional("a forked child"):
            gc.freeze()  # the parent's garbage must not be finalised here, nor its pages copied by a collection
            _limit(seconds)
            detach_descriptors([sender.fileno(), *keep])
            _protect_shared_memory()
            sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
            logging.disable()  # handlers hold the notebook's own streams
            install(scratch)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            for value in work():
                sender.send_bytes(pickle.dumps((False, value)))
    finally:
        os._exit(0)


def _limit(seconds: float) -> None:
    """It ends by itself if its parent dies, and a crash leaves no core file."""
    import resource

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds) + 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def detach_descriptors(keep: Collection[int]) -> None:
    """Each open file is opened again, read-only and at the same offset. Any use of a socket or a pipe fails."""
    null, unusable = os.open(os.devnull, os.O_RDWR), os.open("/", os.O_PATH)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {*keep, null, unusable}:
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:  # the listing's own
            continue
        own = null if descriptor <= 2 else unusable
        if descriptor > 2 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            with contextlib.suppress(OSError):  # it may not be readable
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own not in (null, unusable):
            os.close(own)


def _protect_shared_memory() -> None:
    """A write to a memory map or a shared tensor then ends the child, instead of reaching the parent."""
    protect = ctypes.CDLL(None).mprotect
    for line in Path("/proc/self/maps").read_bytes().splitlines():  # psutil's way takes a second in a large process
        span, permissions = line.split()[:2]
        if permissions == b"rw-s":
            start, end = (int(address, 16) for address in span.split(b"-"))
            protect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)
