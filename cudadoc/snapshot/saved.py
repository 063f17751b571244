"""A snapshot on its way to disk, and then on it: what a failure hands to a replay and leaves for a restore."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .. import sandbox
from ..sandbox import forked, handles
from ..support import children, faults, home, interrupts
from . import saving, state_files
from .archive import Archive, StateError, Stopped, Writer
from .mirror import Mirror
from .notebooks import NotebookIdentity
from .references import CopyPriority, Interest, Snapshot

_WRITER_SECONDS = 1800


class Keeping(NamedTuple):
    """How a failure's state is kept for a restore."""

    notebook: NotebookIdentity
    limit: float  # bytes, for the state of all notebooks
    gpu_is_lost: bool
    facts: dict[str, Any]  # for the index


class _Written(NamedTuple):
    problem: str | None
    restorable: list[str]


class SavedState:
    """Writes a snapshot. `variables` gives their values at the moment of the call.

    Where there is a fork, it does the writing, from the kernel's memory as it is now, and outlives a restart.
    Elsewhere `catch_up` or the first `wait` does it, and nothing may change the variables until then.
    State that is not kept for a restore lies in scratch, and only refers to what the state at `lender` has too.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        variables: Callable[[], Mapping[str, Any]],
        mirror: Mirror,
        keeping: Keeping | None = None,
        lender: Path | None = None,
    ) -> None:
        self._snapshot, self._variables, self._keeping, self._lender = snapshot, variables, keeping, lender
        self.folder, self.switches = snapshot.folder, snapshot.switches
        reached = [each for each in snapshot.storages.values() if each.interest == Interest.REACHED]
        # Weights that are only read stay in the file, but Windows counts all of a copy-on-write mapping as memory.
        counted = [each for each in reached if each.priority == CopyPriority.TRAINED or sys.platform == "win32"]
        self.trained_bytes = sum(each.size for each in counted)
        self.kept_path: Path | None = None
        self._scratch = state_files.Scratch()
        self._problem: str | None = None
        try:
            if keeping:
                self._file = state_files.begin(path := state_files.new_path(keeping.notebook))
                self.kept_path = path
        except OSError as error:  # a replay can still be had
            self._problem = _not_saved(error)
        self._path = self.kept_path or self._scratch.folder / "state"
        if not self.kept_path:
            self._file = state_files.begin(self._path)
        self._result: _Written | None = None  # stays None if the writing was cut short
        self._receiver: Connection | None = None  # of the fork's result, until that has come
        self._group = self._starter = 0  # the fork's process group, and the child that starts it and then ends
        self._lock = threading.Lock()
        if forked.AVAILABLE:
            with interrupts.deferred():
                self._fork(mirror, bool(keeping and keeping.gpu_is_lost))

    def catch_up(self) -> None:
        """Writes the file now, unless a fork does. From then on, a restart does not end the writing."""
        with interrupts.deferred(), self._lock, faults.optional("saving the variables"):
            if not self._file.closed:
                with self._file:
                    self._result = self._write(lambda: None)
            if self._starter:
                with contextlib.suppress(ChildProcessError):  # the program may reap children itself
                    os.waitpid(self._starter, 0)
                self._starter = 0

    def wait(self, seconds: float) -> bool:
        """Says whether the writing has ended within the time. Only then are `restorable` and `problem` known."""
        if seconds > 0:
            self.catch_up()
        if (receiver := self._receiver) and receiver.poll(max(0, seconds)):
            with interrupts.deferred(), self._lock, contextlib.suppress(EOFError):
                if self._receiver:
                    self._receiver = None
                    self._result, met = pickle.loads(receiver.recv_bytes())
                    for fault in met:
                        faults.add(fault)
        with self._lock:
            return self._file.closed and not self._receiver

    @property
    def restorable(self) -> list[str]:
        """If the GPU is lost, the models and optimizers that a restore will bring back."""
        return self._result.restorable if self._result else []

    @property
    def problem(self) -> str | None:
        """A sentence that says why nothing is saved for a restore, if that is so."""
        if self._result:
            return self._problem or self._result.problem
        return _not_saved("the process that wrote them was ended") if self.wait(0) else None

    def archives(self, deadline: float, stop: threading.Event, extra: Mapping[str, object]) -> list[str]:
        """Gives the files for a replay, with the values in `extra` as they are now. Raises StateError or Stopped."""
        if self._keeping and not self._keeping.facts["is failing cell"]:
            raise StateError("The variables were not copied before the cell.")
        while not self.wait(0.05):
            if stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise StateError("The snapshot is still being written to disk.")
        if not self._result or self._result.problem:
            raise StateError("The snapshot could not be written to disk.")
        archive, rest = Archive(self._path, read_only=True), self._scratch.folder / "rest"
        try:
            with home.replacing(rest) as file:
                writer = Writer(file, state_files.room(rest.parent), stop, [archive, *self._lenders()])
                saving.write_rest(self._snapshot, self._variables(), writer, archive, extra, deadline)
        except OSError as error:
            raise StateError(f"The data for it could not be written to disk: {error.strerror or error}.") from None
        return [str(self._path), str(rest)]

    def remove_rest(self) -> None:
        """Deletes what `archives` wrote. Call it when the replay or the scan has ended."""
        self._scratch.remove("rest")

    def close(self) -> None:
        """Ends the writing and deletes the scratch files. State that is kept for a restore is still written."""
        if not self.kept_path:
            with self._lock:
                self._file.close()
            self.catch_up()
            if not self.wait(0):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._group, signal.SIGKILL)
                self.wait(5)
        self._scratch.close()

    def _fork(self, mirror: Mirror, gpu_is_lost: bool) -> None:
        (receiver, sender), (reader, reading) = Pipe(duplex=False), Pipe(duplex=False)
        with sender, reading:
            try:
                self._group = self._starter = forked.fork()
            except OSError as error:  # there is no memory for it
                faults.note("forking", error)
                return
            if not self._group:
                self._be_writer(mirror, gpu_is_lost, sender, reading)
        self._receiver = receiver
        self._file.close()
        mirror.readers.append(reader)
        if gpu_is_lost:
            mirror.clear()  # the writer has its own view of the copies, and a replay can use the memory

    def _be_writer(self, mirror: Mirror, gpu_is_lost: bool, sender: Connection, reading: Connection) -> NoReturn:
        """Leaves the kernel's process group and its sockets, forks again so that nobody need wait, and writes."""

        def let_go() -> None:
            mirror.discard_pages()
            reading.close()
            sandbox.confine(scratch.folder, self._path.parent)

        try:
            met: list[str] = []
            faults.forward, scratch = met.append, state_files.Scratch()
            with faults.optional("saving the variables"):
                children.detach_fork()
                if (
                    not gpu_is_lost
                ):  # if it is, this is the only copy of the weights, and the kernel must restart anyway
                    children.make_expendable()
                handles.detach_descriptors([sender.fileno(), reading.fileno(), self._file.fileno()])
                if forked.fork():
                    os._exit(0)
                children.end_after(_WRITER_SECONDS)
                self._result = self._write(let_go)
            sender.send_bytes(pickle.dumps((self._result, met)))
        finally:
            os._exit(0)

    def _lenders(self) -> list[Archive]:
        if self._lender:
            state_files.wait_for(self._lender)
        return [Archive(self._lender, read_only=True)] if self._lender and state_files.index_of(self._lender) else []

    def _write(self, let_go: Callable[[], None]) -> _Written:
        """Writes the file. It calls `let_go` after it has read the mirror's copies, and before any user code runs."""
        keeping = self._keeping if self.kept_path else None
        limit, interest, facts = float(state_files.room(self._path.parent)), Interest.REACHED, {}
        if keeping:
            limit, interest = min(limit, keeping.limit), Interest.IDLE
            facts = keeping.facts | {"notebook": dataclasses.asdict(keeping.notebook.as_on_disk())}
        try:
            writer = Writer(self._file, limit, lenders=self._lenders())
            saving.write_copies(self._snapshot, writer, interest)
            let_go()
            saving.finish(self._snapshot, self._variables(), writer, interest, facts)
            state_files.complete(self._file, self._path)
        except OSError as error:
            state_files.abandon(self._file)
            return _Written(_not_saved(error), [])
        if keeping:
            state_files.prune(self._path, keeping.limit)
        is_promised = keeping and keeping.gpu_is_lost
        return _Written(None, saving.restorable(self._snapshot, self._variables(), self._path) if is_promised else [])


def _not_saved(cause: OSError | str) -> str:
    return f"The variables could not be saved for `%cudadoc restore`: {getattr(cause, 'strerror', None) or cause}."
