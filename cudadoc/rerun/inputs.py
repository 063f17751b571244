"""What a replay or a scan of one failure needs, kept on disk until it is asked for."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import GeneratorType
from typing import Any, Protocol

import torch

from ..explain.samples import scan, targets, tracking
from ..program.source.cell import Cell
from ..program.source.slicing import Program
from ..report import Finding
from ..snapshot import SavedState, StateError, randomness, state_files
from ..support import memory
from . import step
from .job import LOADERS, SETTING_VALUES, BatchReader, CellTarget, Job, ScanTarget, StepTarget, Target
from .process import Limits
from .settings import Settings, present_switches

_GUESSED_BATCHES = 2  # accelerate and Lightning fetch one ahead
_IDLE_WORKER = 300 * memory.MB  # Python and torch, apart from the libraries that it shares with the kernel


class Saves(Protocol):
    """Saves values as they are now. The GPU must be usable."""

    def take_at_stop(self, roots: Mapping[str, object]) -> SavedState | None: ...

    def take_for_scan(self, roots: Mapping[str, object]) -> SavedState | None: ...


class Declined(Exception):
    """Its text is a sentence for the user."""


class ReplayInputs:
    def __init__(self, cell: Cell, history: list[Cell], namespace: dict[str, Any], state: Saves) -> None:
        self.cell, self.history, self._namespace, self._state = cell, history, namespace, state
        self.before_cell: SavedState | None = None  # none when cudadoc was loaded after the failure
        self.cell_seconds = 0.0
        self.step: StepTarget | None = None
        self._at_stop: SavedState | None = None
        self._scratch = state_files.Scratch()
        self._switches = present_switches()
        self._setting_values: dict[str, object] = {}  # as at the failure, since the user may change them before a click
        self.loaders: list[tracking.Epoch] = []  # those of the failing cell, the likeliest first

    def close(self) -> None:
        for each in filter(None, [self.before_cell, self._at_stop, self._scratch]):
            each.close()

    def tidy(self) -> None:
        """Deletes the files that were written for one replay or scan."""
        for saved in filter(None, [self.before_cell, self._at_stop]):
            saved.remove_rest()

    def can_scan(self, finding: Finding | None) -> bool:
        return scan.is_possible(finding, self.loaders)

    @property
    def trained_bytes(self) -> int:
        """Of the weights and optimizer state that the cell changes at each step."""
        trains = any(word in self.cell.text for word in ("step(", "train", "fit("))
        return self.before_cell.trained_bytes if self.before_cell and trains else 0

    def keep(self, before_cell: SavedState | None, seconds: float) -> None:
        self.before_cell, self.cell_seconds = before_cell, seconds
        self._setting_values = Settings([*self.history, self.cell], self._namespace).plain_values

    def keep_step(self, stop: BaseException) -> None:
        """Saves what the step that raised `stop` needs. The frames of its traceback still hold that."""
        reader, batches, known = None, [], False
        for epoch in self.loaders[:1]:
            if (source := epoch.source(self._namespace)) and source.collate and source.loader_is_torchs:
                known = bool(epoch.failing)
                batches = [epoch.failing] if epoch.failing else epoch.batches[::-1][:_GUESSED_BATCHES]
                reader = BatchReader(source.dataset, source.collate, source.batched) if batches else None
        program = Program([*self.history, self.cell])
        if found := step.find(stop.__traceback__, reader, self._namespace, program):
            self._at_stop = self._state.take_at_stop(found.roots)
            changed = frozenset(self.cell.usage.may_bind | program.cell_effects(self.cell).changes)
            self.step = StepTarget(found.code, randomness.capture(), changed, batches, known) if self._at_stop else None

    def step_job(self, expected: Finding | None, limits: Limits) -> Job:
        """Raises Declined. A step ends before its weights are updated, so they stay in the file."""
        assert self.step
        _require_memory(0, limits.memory)
        return self._job(self.step, self._at_stop, expected, limits, {})

    def reads_generator(self) -> bool:
        """A step cannot draw from a generator again, so only a run from the top sees what it did."""
        return any(type(self._namespace.get(name)) is GeneratorType for name in self.cell.usage.reads)

    def cell_job(self, expected: Finding | None, limits: Limits) -> Job:
        """Raises Declined. Weights that are only read stay in the file, but those that train take memory."""
        _require_memory(self.trained_bytes, limits.memory)
        return self._job(CellTarget(self.cell), self.before_cell, expected, limits, {})

    def scan_targets(self, finding: Finding) -> list[targets.Target]:
        """The datasets to scan, as the variables now hold them. Raises Declined."""
        if not (found := targets.sources(self.loaders, self._namespace, finding.origin)):
            raise Declined("The DataLoader no longer exists.")
        return found

    @contextlib.contextmanager
    def scan_job(self, scanned: list[targets.Target], finding: Finding, alive: bool, limits: Limits) -> Iterator[Job]:
        """Saves the datasets for a worker until the block ends. A lost GPU leaves only the state before the cell."""
        _require_memory(0, limits.memory)
        roots: dict[str, object] = {LOADERS: scanned}
        saved = self._state.take_for_scan(roots) if alive else self.before_cell
        if saved is None:
            raise Declined("This dataset can be scanned only from a copy of the variables, and none was made.")
        with contextlib.closing(saved) if alive else contextlib.nullcontext():
            yield self._job(ScanTarget(), saved, finding, limits, {} if alive else roots)

    @contextlib.contextmanager
    def worker_folder(self) -> Iterator[Path]:
        """Makes a scratch folder for one worker, and deletes it when the block ends."""
        with tempfile.TemporaryDirectory(dir=self._scratch.folder, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _job(
        self,
        target: Target,
        saved: SavedState | None,
        expected: Finding | None,
        limits: Limits,
        extra: dict[str, object],
    ) -> Job:
        cells = self.history if saved is self.before_cell else [*self.history, self.cell]
        settings = Settings(cells, self._namespace)
        job = Job(
            target,
            os.getcwd(),
            list(sys.path),
            settings=settings.found + self._switches,
            gpus=_gpus(),
            allow=limits.allow,
            expected=expected,
        )
        extra = extra | {SETTING_VALUES: settings.values | self._setting_values} if settings.values else extra
        if saved is None:
            return job
        try:
            archives = saved.archives(limits.deadline, limits.stop, extra)
        except StateError as error:
            raise Declined(str(error)) from None
        return replace(job, folder=saved.folder, switches=saved.switches, archives=archives)


def _require_memory(changed_bytes: int, limit: float | None) -> None:
    needed, room = _IDLE_WORKER + changed_bytes, max(0, memory.available() - memory.RESERVE)
    if needed > (room if limit is None else min(room, limit)):
        have = f"{memory.amount(room)} is available"
        have = have if limit is None or room < limit else f"`CudaDoc.replay_mb` allows {memory.amount(limit)}"
        raise Declined(f"It was not started: it needs at least {memory.amount(needed)} of memory, and {have}.")


def _gpus() -> list[dict[str, Any]]:
    if not torch.cuda.is_initialized():
        return []
    typical = {"name": "GPU", "total_memory": 2**34, "major": 7, "minor": 5, "multi_processor_count": 40}
    known = {}
    with contextlib.suppress(RuntimeError):
        properties = torch.cuda.get_device_properties(0)
        for name in dir(properties):
            if not name.startswith("_") and type(value := _property(properties, name)) in (int, bool, str):
                known[name] = value
    return [typical | known] * torch.cuda.device_count()


def _property(properties: object, name: str) -> object:
    """Some are read from the driver each time, which a dead context refuses."""
    try:
        return getattr(properties, name)
    except RuntimeError:
        return 0
