"""A snapshot on its way to disk, and then on it: what a failure hands to a replay and leaves for a restore."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .. import faults, home, memory
from ..objects.peek import is_a
from ..sandbox import forked
from . import quiet, state_files
from .archive import Archive, StateError, Stopped, Writer
from .background import Background
from .loading import Loader
from .notebooks import Notebook
from .plan import RestorePlan
from .references import CopyPriority, Interest
from .saving import Saver

_TRIAL_SECONDS = 30


class Keeping(NamedTuple):
    """How state is kept for a restore."""

    notebook: Notebook
    limit: float  # bytes, for the state of all notebooks
    facts: dict[str, Any]  # for the index


@dataclasses.dataclass
class _Written:
    path: Path | None = None
    problem: str | None = None
    restorable: list[str] = dataclasses.field(default_factory=list)


class SavedState:
    """Where there is a fork, writing goes on in the background, from the kernel's memory as it is now."""

    def __init__(self, saver: Saver, keeping: Keeping | None, replayable: bool = True) -> None:
        snapshot = saver.snapshot
        self.folder, self.switches, self.loaders = snapshot.folder, snapshot.switches, snapshot.loaders
        reached = [each for each in snapshot.references.storages.values() if each.interest == Interest.REACHED]
        # Weights that are only read stay in the file, but Windows counts all of a copy-on-write mapping as memory.
        counted = [each for each in reached if each.priority == CopyPriority.TRAINED or sys.platform == "win32"]
        self.trained_bytes = sum(each.size for each in counted)
        self._saver, self._keeping, self._replayable = saver, keeping, replayable
        self._scratch = state_files.Scratch()
        self._problem: str | None = None
        with contextlib.ExitStack() as stack:
            file = None
            try:
                self._own_path: Path | None = self._scratch.folder / "state"
            except OSError as error:
                faults.note("making a scratch folder", error)
                self._own_path = None
            try:
                file = stack.enter_context(state_files.begin(keeping.notebook)) if keeping else None
            except OSError as error:
                self._problem = _not_saved(error)
            self._writing = Background(lambda: self._write(file), [file.fileno()] if file else [])

    def wait(self, seconds: float) -> bool:
        """Whether the writing has ended. Only then are `restorable` and `problem` known."""
        return self._writing.wait(seconds)

    @property
    def restorable(self) -> list[str]:
        """If the GPU is lost, the models and optimizers that a trial of the restore brought back."""
        return self._writing.result.restorable if self._writing.result else []

    @property
    def problem(self) -> str | None:
        if result := self._writing.result:
            return self._problem or result.problem
        return _not_saved("the process that wrote them was ended") if self.wait(0) else None

    def archives(self, deadline: float, stop: threading.Event, extra: Mapping[str, object]) -> list[str]:
        """Gives the files for a replay, with the values in `extra` as they are now. Raises StateError or Stopped."""
        if not self._replayable:
            raise StateError("The variables were not copied before the cell.")
        while not self.wait(0.05):
            if stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise StateError("The snapshot is still being written to disk.")
        if not (result := self._writing.result) or not result.path or not self._own_path:
            raise StateError("The snapshot could not be written to disk.")
        written = set(Archive(result.path, read_only=True).index["blobs"])
        rest, room = self._own_path.with_name("rest"), state_files.room(self._own_path.parent)
        if (needed := self._saver.late_bytes(written)) > room:
            raise StateError(f"It needs {memory.amount(needed)} of disk, and {memory.amount(room)} is free.")
        try:
            with home.replacing(rest) as file:
                self._saver.write_rest(Writer(file, room, stop), deadline, written, extra)
        except OSError as error:
            raise StateError(f"The data for it could not be written to disk: {error.strerror or error}.") from None
        return [str(result.path), str(rest)]

    def remove_rest(self) -> None:
        """Deletes what `archives` wrote. Call it when the replay or the scan has ended."""
        if self._own_path:
            self._own_path.with_name("rest").unlink(missing_ok=True)

    def cancel(self) -> None:
        self._writing.cancel()

    def close(self) -> None:
        """What is being kept for a restore is still written to its end."""
        if not self._keeping:
            self.cancel()
        self._scratch.close()

    def _write(self, file: BinaryIO | None) -> _Written:
        written = _Written()
        if file and self._keeping:
            try:
                return self._keep(file, self._keeping)
            except OSError as error:
                state_files.abandon(file)
                written.problem = _not_saved(error)
        if path := self._own_path:
            try:
                with home.replacing(path) as own:
                    self._saver.write(own, state_files.room(path.parent), {}, reached_only=True)
                written.path = path
            except OSError as error:
                faults.note("writing the snapshot", error)
        return written

    def _keep(self, file: BinaryIO, keeping: Keeping) -> _Written:
        notebook = keeping.notebook.located()
        limit = min(keeping.limit, state_files.room(Path(file.name).parent))
        self._saver.write(file, limit, keeping.facts | {"notebook": dataclasses.asdict(notebook)}, reached_only=False)
        path = state_files.complete(file, keeping.notebook)
        state_files.prune(path, keeping.limit, notebook)
        written = _Written(path)
        if self._own_path:
            with contextlib.suppress(OSError):  # another name for it, since a later failure replaces it
                os.link(path, self._own_path)
                written.path = self._own_path
        if self._saver.lost:
            trials = (
                forked.results(lambda: [self._trial(path)], _TRIAL_SECONDS) if forked.AVAILABLE else [self._trial(path)]
            )
            written.restorable = trials[0] if trials else []
        return written

    def _trial(self, path: Path) -> list[str]:
        stored = self._saver.snapshot.references.storages.values()
        holders = {each.variable for each in stored if each.priority != CopyPriority.INPUT}
        with quiet.unnoticed(uses_gpu=False):
            plan = RestorePlan(Loader([Archive(path)], self._saver.namespace, trial=True), existing=())
        main = (torch.nn.Module, torch.optim.Optimizer)
        names = [name for name, value in plan.restored.items() if name in holders or is_a(value, main[1])]
        return sorted(names, key=lambda name: not is_a(plan.restored[name], main[0]))


def _not_saved(cause: OSError | str) -> str:
    return f"The variables could not be saved for `%cudadoc restore`: {getattr(cause, 'strerror', None) or cause}."
