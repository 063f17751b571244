"""Does a piece of cudadoc's own work in a forked process, which sees this one frozen and outlives its restart."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import BinaryIO, Generic, NoReturn, TypeVar

from .. import sandbox
from ..sandbox import forked
from ..support import children, faults, interrupts
from . import state_files
from .mirror import Mirror

T = TypeVar("T")
_MAX_SECONDS = 1800


class Background(Generic[T]):
    """Has `work` write `file`. Where there is no fork, the work is left for `catch_up`.

    `work` must call its argument once it has read the mirror's copies, and before it runs any of the user's code.
    An `expendable` process goes before the kernel when memory runs out.
    """

    def __init__(
        self, work: Callable[[Callable[[], None]], T], file: BinaryIO, mirror: Mirror, expendable: bool
    ) -> None:
        self.result: T | None = None  # stays None if the work was cut short
        self._work: Callable[[Callable[[], None]], T] | None = work
        self._file, self._mirror = file, mirror
        self._receiver: Connection | None = None
        self.group = self._starter = 0  # the fork's process group, and the child that starts it and then ends
        self._lock = threading.Lock()
        if forked.AVAILABLE:
            with interrupts.deferred():
                self._start(expendable)

    def catch_up(self) -> None:
        """Does the work here, or waits until the fork that has it no longer depends on this process."""
        with interrupts.deferred(), self._lock, faults.optional("saving the variables"):
            if work := self._work:
                self._work = None
                with self._file:
                    self.result = work(lambda: None)
            if self._starter:
                with contextlib.suppress(ChildProcessError):  # the program may reap children itself
                    os.waitpid(self._starter, 0)
                self._starter = 0

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. Any wait above zero catches up."""
        if seconds > 0:
            self.catch_up()
        if (receiver := self._receiver) and receiver.poll(max(0, seconds)):
            with interrupts.deferred(), self._lock, contextlib.suppress(EOFError):
                if self._receiver:
                    self._receiver = None
                    self.result, met = pickle.loads(receiver.recv_bytes())
                    for fault in met:
                        faults.add(fault)
        with self._lock:
            return not (self._work or self._receiver)

    def cancel(self) -> None:
        self._work = None
        self._file.close()
        self.catch_up()
        if not self.wait(0):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)
            self.wait(5)

    def _start(self, expendable: bool) -> None:
        (receiver, sender), (reader, reading) = Pipe(duplex=False), Pipe(duplex=False)
        with sender, reading:
            try:
                self.group = self._starter = forked.fork()
            except OSError as error:  # there is no memory for it
                faults.note("forking", error)
                return
            if not self.group:
                self._be_child(sender, reading, expendable)
        self._work, self._receiver = None, receiver
        self._mirror.readers.append(reader)
        self._file.close()

    def _be_child(self, sender: Connection, reading: Connection, expendable: bool) -> NoReturn:
        """Leaves the kernel's process group and its sockets, then forks again so that nobody need wait for it."""

        def let_go() -> None:
            self._mirror.discard_pages()
            reading.close()
            sandbox.confine(scratch.folder, Path(self._file.name).parent)

        try:
            met: list[str] = []
            faults.forward, result, scratch = met.append, None, state_files.Scratch()
            with faults.optional("saving the variables"):
                children.detach_fork()
                if expendable:
                    children.make_expendable()
                forked.detach_descriptors([sender.fileno(), reading.fileno(), self._file.fileno()])
                if forked.fork():
                    os._exit(0)
                children.end_after(_MAX_SECONDS)
                assert self._work
                result = self._work(let_go)
            sender.send_bytes(pickle.dumps((result, met)))
        finally:
            os._exit(0)
