"""A snapshot on its way to disk, and then on it: what a failure hands to a replay and leaves for a restore."""

import contextlib
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from ..program.objects.peek import is_a
from ..program.source import history
from ..sandbox import forked, handles
from ..support import children, faults, home, interrupts, memory
from . import imports, quiet, state_files
from .archive import Archive, OverLimit, StateError, Stopped, Writer
from .late import LateWriter
from .loading import Loader
from .mirror import Mirror
from .plan import RestorePlan
from .references import CopyPriority, Snapshot, Stored
from .state_files import NotebookIdentity

# At the failure, late data is saved only as far as that is quick. A replay has the rest written when it needs it.
_LATE_BYTES, _LATE_SECONDS = 500 * memory.MB, 5
_TRIAL_SECONDS, _WRITER_SECONDS = 30, 1800
_FIRST_LATE_KEY, _FIRST_KEY_OF_REST = 10**9, 2 * 10**9


class Keeping(NamedTuple):
    """How a failure's state is kept for a restore."""

    notebook: NotebookIdentity
    limit: float  # bytes, for the state of all notebooks
    gpu_is_lost: bool
    facts: dict[str, Any]  # for the index


class SavedState:
    """Writes a snapshot. `variables` gives their values at the moment of the call.

    Where there is a fork, it does the writing, from the kernel's memory as it is now, and outlives a restart.
    Elsewhere `catch_up` or the first `wait` does it, and nothing may change the variables until then.
    `keeping` says how it is kept for a restore. Otherwise it lies in scratch, and borrows what the `lender` has too.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        variables: Callable[[], dict[str, Any]],
        mirror: Mirror,
        keeping: Keeping | None = None,
        lender: "SavedState | None" = None,
    ) -> None:
        self._snapshot, self._variables, self._keeping = snapshot, variables, keeping
        self._lender: Path | None = lender._path if lender and not lender._not_kept else None
        self.folder, self.switches = snapshot.folder, snapshot.switches
        reached = [each for each in snapshot.storages.values() if each.reached]
        # Weights that are only read stay in the file, but Windows counts all of a copy-on-write mapping as memory.
        counted = [each for each in reached if each.priority == CopyPriority.TRAINED or sys.platform == "win32"]
        self.trained_bytes = sum(each.size for each in counted)
        self.reached_bytes = sum(each.size for each in reached)
        self._scratch = state_files.Scratch()  # for a replay's second file, and for state that is not kept
        self._not_kept: str | None = None
        try:
            self._file = state_files.begin(keeping.notebook.new_path() if keeping else self._scratch.folder / "state")
        except OSError as error:  # a replay can still be had
            self._file, self._not_kept = state_files.begin(self._scratch.folder / "state"), _not_saved(error)
        self._path: Path = Path(self._file.name).with_suffix(".state")
        self._rest: Path | None = None
        self._not_written: str | None = _not_saved("the process that wrote them was ended")  # until it says otherwise
        self.restorable: list[str] = []  # if the GPU is lost, the models and optimizers that a restore brings back
        self._receiver: Connection | None = None  # of the fork's result, until that has come
        self._starter = 0  # the child that starts the fork and then ends
        self._lock = threading.Lock()
        if forked.AVAILABLE:
            with interrupts.deferred():
                self._fork(mirror, bool(keeping and keeping.gpu_is_lost))

    def catch_up(self) -> None:
        """Writes the file now, unless a fork does. From then on, a restart does not end the writing."""
        with interrupts.deferred(), self._lock, faults.optional("saving the variables"):
            if not self._file.closed:
                with self._file:
                    self._write(lambda: None)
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
                    self._not_written, self.restorable, met = pickle.loads(receiver.recv_bytes())
                    for fault in met:
                        faults.add(fault)
        with self._lock:
            return self._file.closed and not self._receiver

    @property
    def problem(self) -> str | None:
        """A sentence that says why nothing is saved for a restore, if that is so."""
        return self._not_kept or self._not_written

    def archives(self, deadline: float, stop: threading.Event, extra: Mapping[str, object]) -> list[str]:
        """Gives a replay's files: the state, and the late data that it lacks, with `extra` as it is now.

        Raises StateError or Stopped.
        """
        if self._keeping and not self._keeping.facts["is failing cell"]:
            raise StateError("The variables were not copied before the cell.")
        while not self.wait(0.05):
            if stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise StateError("The snapshot is still being written to disk.")
        if self._not_written:
            raise StateError("The snapshot could not be written to disk.")
        first, self._rest = Archive(self._path, read_only=True), self._scratch.folder / "rest"
        written = first.index["blobs"]
        lacking = [each for each in self._snapshot.late_data() if each.reached and each.blob not in written]
        room = state_files.room(self._rest.parent)
        if (needed := sum(each.size for each in lacking if isinstance(each, Stored))) > room:
            raise StateError(f"It needs {memory.amount(needed)} of disk, and {memory.amount(room)} is free.")
        try:
            with home.replacing(self._rest) as file:
                writer = Writer(file, room, stop, [first, *self._lenders()])
                unsaved = dict.fromkeys(extra, "something that cannot be saved")
                writer.tables.streams["extra"] = {"names": [], "skipped": unsaved}  # unless the late writer lists them
                late = LateWriter(self._snapshot, self._variables(), _FIRST_KEY_OF_REST, deadline, written)
                late.write(writer, lacking, extra)
                writer.finish({})
        except OSError as error:
            raise StateError(f"The data for it could not be written to disk: {error.strerror or error}.") from None
        return [str(self._path), str(self._rest)]

    def remove_rest(self) -> None:
        """Deletes what `archives` wrote. Call it when the replay or the scan has ended."""
        if self._rest:
            with contextlib.suppress(OSError):  # there is none, or Windows has it mapped
                self._rest.unlink()

    def close(self) -> None:
        """Deletes the scratch files. State that is kept for a restore is still written."""
        self._scratch.close()

    def _fork(self, mirror: Mirror, gpu_is_lost: bool) -> None:
        (receiver, sender), (reader, reading) = Pipe(duplex=False), Pipe(duplex=False)
        with sender, reading:
            try:
                self._starter = forked.fork()
            except OSError as error:  # there is no memory for it
                faults.note("forking", error)
                return
            if not self._starter:
                self._be_writer(mirror, gpu_is_lost, sender, reading)
        self._receiver = receiver
        self._file.close()
        mirror.readers.append(reader)
        if gpu_is_lost:
            mirror.clear()  # the writer has its own view of the copies, and a replay can use the memory

    def _be_writer(self, mirror: Mirror, gpu_is_lost: bool, sender: Connection, reading: Connection) -> NoReturn:
        """Leaves the kernel's process group and its sockets, forks again so that nobody need wait, and writes.

        Nothing confines this process, so it must leave all of the user's code to children that are contained.
        """

        def let_go() -> None:
            mirror.discard_pages()
            reading.close()

        try:
            met: list[str] = []
            faults.forward = met.append
            with faults.optional("saving the variables"):
                children.detach_fork()
                if not gpu_is_lost:  # otherwise it has the only copy of the weights
                    children.make_expendable()
                handles.detach_descriptors([sender.fileno(), reading.fileno(), self._file.fileno()])
                if forked.fork():
                    os._exit(0)
                children.end_after(_WRITER_SECONDS)
                self._write(let_go)
            sender.send_bytes(pickle.dumps((self._not_written, self.restorable, met)))
        finally:
            os._exit(0)

    def _lenders(self) -> list[Archive]:
        """Opens the lender's file, if there is one, once it is written."""
        if self._lender:
            state_files.wait_for(self._lender)
            with contextlib.suppress(StateError):  # it could not be written, or has been pruned
                return [Archive(self._lender, read_only=True)]
        return []

    def _write(self, let_go: Callable[[], None]) -> None:
        """Writes the file. It calls `let_go` after it has read the mirror's copies."""
        keeping = None if self._not_kept else self._keeping
        limit = min(state_files.room(self._path.parent), keeping.limit if keeping else math.inf)
        try:
            write_copies(self._snapshot, writer := Writer(self._file, lenders=self._lenders()), limit)
            let_go()
            finish(self._snapshot, self._variables(), writer, keeping.facts if keeping else {})
            state_files.complete(self._file, self._path)
        except OSError as error:
            state_files.abandon(self._file)
            self._not_written = _not_saved(error)
            return
        self._not_written = None
        if keeping:
            state_files.prune(self._path, keeping.limit)
            if keeping.gpu_is_lost and forked.can_contain():  # loading runs the user's code
                self.restorable = forked.results(lambda: _restorable(self._snapshot, self._path), _TRIAL_SECONDS)


def write_copies(snapshot: Snapshot, writer: Writer, limit: float) -> None:
    """Writes the pickles, and as much of the copied memory as fits in `limit` bytes."""
    writer.add("reached", snapshot.data)
    writer.limit, storages = limit, snapshot.storages.values()
    for stored in sorted(storages, key=lambda it: (it.priority > CopyPriority.TRAINED, not it.reached, it.priority)):
        if (data := stored.copied()) is not None:
            with contextlib.suppress(OverLimit):
                writer.add(stored.blob, data)


def finish(snapshot: Snapshot, variables: Mapping[str, Any], writer: Writer, facts: dict[str, Any]) -> None:
    """Follows `write_copies` with the late data, and with the index, which also gets `facts`."""
    writer.limit = min(writer.limit, writer.size + _LATE_BYTES)
    late = LateWriter(snapshot, variables, _FIRST_LATE_KEY, time.monotonic() + _LATE_SECONDS, ())
    late.write(writer, snapshot.late_data(), {})
    writer.tables.streams.update(snapshot.streams)
    writer.tables.add_storages(snapshot.storages.values())
    writer.tables.tensors.update(snapshot.tensors)
    index = {
        "python": sys.implementation.cache_tag,
        "cells": {name: [cell.text, cell.count, cell.id] for name, cell in list(history.by_filename.items())},
        "modules": imports.locations(),
        "late": {late.key: late.variable for late in snapshot.late.values()},
        "within": _within(snapshot.storages.values()),
        "next hook": torch.utils.hooks.RemovableHandle.next_id,
    }
    own = {name: getattr(snapshot, name) for name in ("time", "folder", "submodules", "unsteady", "torn")}
    writer.finish(facts | index | own)


def _within(storages: Iterable[Stored]) -> dict[int, list[int]]:
    """Finds memory that lies inside other memory, as from `torch.from_numpy`, with the other's key and the offset."""
    found = {}
    outer = None
    filled = (stored for stored in storages if stored.size)
    for stored in sorted(filled, key=lambda stored: (stored.device, stored.address, -stored.size)):
        if outer and outer.device == stored.device and stored.address + stored.size <= outer.address + outer.size:
            found[stored.key] = [outer.key, stored.address - outer.address]
        else:
            outer = stored
    return found


def _restorable(snapshot: Snapshot, path: Path) -> list[str]:
    """Loads the file as a restore does, and names the models and optimizers that came back."""
    holders = {each.variable for each in snapshot.storages.values() if each.priority != CopyPriority.INPUT}
    with quiet.unnoticed(uses_gpu=False):
        restored = RestorePlan(Loader([Archive(path)], snapshot.namespace, trial=True), existing=()).restored
    names = [name for name, value in restored.items() if name in holders or is_a(value, torch.optim.Optimizer)]
    return sorted(names, key=lambda name: not is_a(restored[name], torch.nn.Module))


def _not_saved(cause: OSError | str) -> str:
    return f"The variables could not be saved for `%cudadoc restore`: {getattr(cause, 'strerror', None) or cause}."
