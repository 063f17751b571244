"""What a replay or a scan of one failure needs, kept on disk until it is asked for."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..capture.errors import NonFiniteError
from ..explain.advice import Advisor
from ..explain.samples import scan, tracking
from ..explain.samples.source import named, outermost_beneath_subsets
from ..program.source.cell import Cell
from ..program.source.slicing import Program
from ..report import Report, Scan
from ..snapshot import SavedState, randomness, state_files
from ..support import faults, memory
from . import step
from .job import SETTING_VALUES, CellTarget, DryTarget, FixTarget, Job, StepTarget
from .process import Declined, Request
from .settings import Settings, present_switches

SaveValues = Callable[[Mapping[str, object]], SavedState | None]  # saves them as they are now; the GPU must be usable
_Target = CellTarget | StepTarget | FixTarget | DryTarget
_IDLE_WORKER = 300 * memory.MB  # Python and torch, apart from the libraries that it shares with the kernel
_TYPICAL_GPU = {"name": "GPU", "total_memory": 2**34, "major": 7, "minor": 5, "multi_processor_count": 40}


class ReplayInputs:
    """The failing cell, the cells before it, and the saved state. `cell` is empty if its process is gone."""

    def __init__(self, cell: Cell, history: list[Cell], namespace: dict[str, Any], save_for_scan: SaveValues) -> None:
        self.cell, self.history, self.namespace, self.save_for_scan = cell, history, namespace, save_for_scan
        self.before_cell: SavedState | None = None  # none when cudadoc was loaded after the failure
        self.cell_seconds = 0.0
        self.at_stop: SavedState | None = None
        self.for_trials: SavedState | None = None  # until `tidy`
        self.step: StepTarget | None = None
        self.loaders: list[tracking.Epoch] = []  # those of the failing cell, the likeliest first
        self.advisor = Advisor(cell if cell.text else None)
        self.notes_on_no_finding: list[str] = []  # they leave the report when a replay brings a finding
        self.scratch = state_files.Scratch()
        self._switches = present_switches()
        self._setting_values: dict[str, object] = {}  # as at the failure, since the user may change them before a click

    def close(self) -> None:
        """Deletes the saved state and the scratch folder."""
        for each in filter(None, [self.before_cell, self.at_stop, self.for_trials, self.scratch]):
            each.close()

    def tidy(self) -> None:
        """Deletes the files that were written for one replay or scan."""
        for saved in filter(None, [self.before_cell, self.at_stop]):
            saved.remove_rest()
        self.keep_for_trials({})

    def keep_for_trials(self, roots: Mapping[str, object]) -> None:
        """Saves these values as they are now, in place of those that were saved for trials before."""
        if self.for_trials:
            self.for_trials.close()
        self.for_trials = self.save_for_scan(roots) if roots else None

    def keep(self, before_cell: SavedState | None, seconds: float) -> None:
        """Keeps what a replay from the top of the cell needs."""
        self.before_cell, self.cell_seconds = before_cell, seconds
        with faults.optional("noting the settings"):
            self._setting_values = Settings([*self.history, self.cell], self.namespace).plain_values

    def keep_step(self, stop: BaseException, save: SaveValues) -> None:
        """Saves what the step that raised `stop` needs. The frames of its traceback still hold that."""
        reader, batches, known = None, [], False
        for epoch in self.loaders[:1]:
            if (source := epoch.source(self.namespace)) and source.collate and source.loader_is_torchs:
                known = bool(epoch.failing)
                batches = [epoch.failing] if epoch.failing else epoch.batches[::-1]
                reader = source._replace(loader=None) if batches else None
        program = Program([*self.history, self.cell])
        if found := step.find(stop.__traceback__, reader, self.namespace, program):
            if reader and isinstance(stop, NonFiniteError):  # its replay names the samples, and so needs this name
                name, dataset = named(outermost_beneath_subsets(reader.dataset), self.namespace)
                found.roots.update({name: dataset} if name and name.isidentifier() else {})
            self.at_stop = save(found.roots)
            changed = frozenset(self.cell.usage.may_bind | program.cell_effects(self.cell).changes)
            self.step = StepTarget(found.code, randomness.capture(), changed, batches, known) if self.at_stop else None

    @property
    def trained_bytes(self) -> int:
        """The size of the weights and optimizer state that the cell changes at each step."""
        trains = any(word in self.cell.text for word in ("step(", "train", "fit("))
        return self.before_cell.trained_bytes if self.before_cell and trains else 0

    def job(self, target: _Target | None, saved: SavedState | None, request: Request, **extra: object) -> Job:
        """Writes the rest of `saved` and the `extra` values, and returns the job that reads them.

        Raises Declined, StateError or Stopped. Only weights that train take memory: the others stay in the file.
        """
        _require_memory(0 if isinstance(target, StepTarget | None) else self.trained_bytes, request.memory)
        settings = Settings(self.history if saved is self.before_cell else [*self.history, self.cell], self.namespace)
        found = settings.found + self._switches
        job = Job(target, request.report.finding, os.getcwd(), list(sys.path), found, _gpus(), request.allow)
        if saved is None:
            return job
        values = {SETTING_VALUES: settings.values | self._setting_values} if settings.values else {}
        archives = saved.archives(request.deadline, request.stop, extra | values)
        return replace(job, folder=saved.folder, switches=saved.switches, archives=archives)

    def offer_scan(self, report: Report) -> Report:
        """Returns the report with the offer of a scan, if one can find the samples with its bad value."""
        if report.scan is None and scan.is_possible(report.finding, self.loaders):
            return replace(report, scan=Scan())
        return report

    def revise_advice(self, report: Report) -> None:
        """Works the advice out again, in a report that has not been published yet."""
        self.advisor.advise(report, self.namespace)


def _require_memory(changed_bytes: int, limit: float | None) -> None:
    """Raises Declined if a worker that changes this much of its state would not fit."""
    needed, room = _IDLE_WORKER + changed_bytes, max(0, memory.available() - memory.RESERVE)
    if needed > (room if limit is None else min(room, limit)):
        have = f"{memory.amount(room)} is available"
        have = have if limit is None or room < limit else f"`CudaDoc.replay_mb` allows {memory.amount(limit)}"
        raise Declined(f"It was not started: it needs at least {memory.amount(needed)} of memory, and {have}.")


def _gpus() -> list[dict[str, Any]]:
    """Returns each GPU's properties. Some are read from the driver each time, which a dead context refuses."""
    if not torch.cuda.is_initialized():  # asking for them would start CUDA
        return [_TYPICAL_GPU] * torch.cuda.device_count()
    known = dict(_TYPICAL_GPU)
    with contextlib.suppress(RuntimeError):
        properties = torch.cuda.get_device_properties(0)
        for name in (name for name in dir(properties) if not name.startswith("_")):
            known.setdefault(name, 0)
            with contextlib.suppress(RuntimeError):
                known[name] = getattr(properties, name)
    plain = {name: value for name, value in known.items() if type(value) in (int, bool, str)}
    return [plain] * torch.cuda.device_count()
