"""A snapshot on its way to disk, and then on it: what a failure hands to a replay and leaves for a restore."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ..program.objects.peek import is_a
from ..sandbox import forked
from ..support import home, memory
from . import quiet, state_files
from .archive import Archive, StateError, Stopped, Writer
from .background import Background
from .digest import Budget, DigestWalk
from .loading import Loader
from .notebooks import Notebook
from .plan import RestorePlan
from .references import CopyPriority, Interest
from .saving import Saver

_TRIAL_SECONDS = 30


class Keeping(NamedTuple):
    """How state is kept for a restore."""

    notebook: Notebook
    path: Path
    limit: float  # bytes, for the state of all notebooks
    facts: dict[str, Any]  # for the index


@dataclasses.dataclass
class _Written:
    problem: str | None = None
    restorable: list[str] = dataclasses.field(default_factory=list)


class SavedState:
    """Where there is a fork, writing goes on in the background, from the kernel's memory as it is now.

    Elsewhere it is done by `catch_up` or by the first `wait`, and nothing may change the variables until then.
    State that is not kept for a restore lies in scratch, and only refers to what the state at `lender` has too.
    """

    def __init__(
        self,
        saver: Saver,
        keeping: Keeping | None,
        replayable: bool = True,
        lender: Path | None = None,
        problem: str | None = None,
    ) -> None:
        snapshot = saver.snapshot
        self.folder, self.switches, self.loaders = snapshot.folder, snapshot.switches, snapshot.loaders
        reached = [each for each in snapshot.references.storages.values() if each.interest == Interest.REACHED]
        # Weights that are only read stay in the file, but Windows counts all of a copy-on-write mapping as memory.
        counted = [each for each in reached if each.priority == CopyPriority.TRAINED or sys.platform == "win32"]
        self.trained_bytes = sum(each.size for each in counted)
        self._saver, self._keeping, self._replayable, self._lender = saver, keeping, replayable, lender
        self._scratch = state_files.Scratch()
        self._path = keeping.path if keeping else self._scratch.folder / "state"
        file = state_files.begin(self._path)
        # Once the GPU is lost, the writer has the only copy of the weights, and the kernel must restart anyway.
        self._writing = Background(lambda let_go: self._write(file, let_go), file, saver.mirror, not saver.lost)
        self._problem, self.is_forked = problem, bool(self._writing.group)

    def catch_up(self) -> None:
        """Writes the file now, unless a fork does. From then on, a restart does not end the writing."""
        self._writing.catch_up()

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
        return not_saved("the process that wrote them was ended") if self.wait(0) else None

    def archives(self, deadline: float, stop: threading.Event, extra: Mapping[str, object]) -> list[str]:
        """Gives the files for a replay, with the values in `extra` as they are now. Raises StateError or Stopped."""
        if not self._replayable:
            raise StateError("The variables were not copied before the cell.")
        while not self.wait(0.05):
            if stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise StateError("The snapshot is still being written to disk.")
        if not (result := self._writing.result) or result.problem:
            raise StateError("The snapshot could not be written to disk.")
        archive = Archive(self._path, read_only=True)
        written, rest = set(archive.index["blobs"]), self._scratch.folder / "rest"
        room = state_files.room(rest.parent)
        if (needed := self._saver.late_bytes(written)) > room:
            raise StateError(f"It needs {memory.amount(needed)} of disk, and {memory.amount(room)} is free.")
        try:
            with home.replacing(rest) as file:
                self._saver.write_rest(Writer(file, room, stop, [archive, *self._lenders()]), deadline, written, extra)
        except OSError as error:
            raise StateError(f"The data for it could not be written to disk: {error.strerror or error}.") from None
        return [str(self._path), str(rest)]

    def remove_rest(self) -> None:
        """Deletes what `archives` wrote. Call it when the replay or the scan has ended."""
        self._scratch.remove("rest")

    def close(self) -> None:
        """What is being kept for a restore is still written to its end."""
        if not self._keeping:
            self._writing.cancel()
        self._scratch.close()

    def _lenders(self) -> list[Archive]:
        if self._lender:
            state_files.wait_for(self._lender)
        return [Archive(self._lender, read_only=True)] if self._lender and state_files.index_of(self._lender) else []

    def _write(self, file: BinaryIO, let_go: Callable[[], None]) -> _Written:
        keeping, limit, facts = self._keeping, float(state_files.room(self._path.parent)), {}
        if keeping:
            facts = keeping.facts | {"notebook": dataclasses.asdict(keeping.notebook.located())}
            limit = min(limit, keeping.limit)
        try:
            self._saver.write(Writer(file, limit, lenders=self._lenders()), facts, not keeping, let_go)
            state_files.complete(file, self._path)
        except OSError as error:
            state_files.abandon(file)
            return _Written(not_saved(error))
        if keeping:
            state_files.prune(self._path, keeping.limit)
        if not (keeping and self._saver.lost):
            return _Written()
        if not forked.can_contain():
            return _Written(restorable=self._plain_models())
        return _Written(restorable=next(iter(forked.results(lambda: [self._trial()], _TRIAL_SECONDS)), []))

    def _trial(self) -> list[str]:
        """Loads the file, which runs the user's code, and names the models and optimizers that came back."""
        stored = self._saver.snapshot.references.storages.values()
        holders = {each.variable for each in stored if each.priority != CopyPriority.INPUT}
        with quiet.unnoticed(uses_gpu=False):
            plan = RestorePlan(Loader([Archive(self._path)], self._saver.namespace, trial=True), existing=())
        main = (torch.nn.Module, torch.optim.Optimizer)
        names = [name for name, value in plan.restored.items() if name in holders or is_a(value, main[1])]
        return sorted(names, key=lambda name: not is_a(plan.restored[name], main[0]))

    def _plain_models(self) -> list[str]:
        """Names the models of which the file has every part, and runs none of their code to find out."""
        archive, references = Archive(self._path, read_only=True), self._saver.snapshot.references
        exact, found = set(archive.index["exact"]), []
        stored = (each for each in references.storages.values() if not each.late or each.key in exact)
        saved = {each.key for each in stored if f"storage {each.key}" in archive} - set(archive.index["torn"])
        names = state_files.variables_in(archive.index) - set(archive.index["unsteady"])
        for name, value in self._saver.variables().items():
            if name in names and is_a(value, torch.nn.Module) and id(value) in references.keys:
                with quiet.unnoticed(uses_gpu=False):
                    walked = DigestWalk(Budget(10**6)).of(value)
                rows = filter(None, (references.tensors.get(references.keys.get(part, 0)) for part in walked.seen))
                is_plain = walked.complete and not walked.opaque and references.late.keys().isdisjoint(walked.seen)
                found += [name] if is_plain and all(row[0] in saved for row in rows) else []
        return found


def not_saved(cause: OSError | str) -> str:
    return f"The variables could not be saved for `%cudadoc restore`: {getattr(cause, 'strerror', None) or cause}."
