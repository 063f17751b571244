"""One attempt, inside the worker: loads the snapshot, runs the cells, and says how that ended."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...capture import errors
from ...explain.samples import scan
from ...program.objects.walk import contents
from ...program.source import frames
from ...program.source.cell import Cell
from ...sandbox import Sandbox
from ...snapshot import randomness
from ...snapshot.archive import Archive
from ...snapshot.loading import Loader
from ...snapshot.missing import Inert, Missing, reason_for
from ...support import faults, memory, torch_internals
from ...support.imports import when_imported
from ..job import LOADERS, LOCAL, SETTING_VALUES, CellTarget, Job, Message, Outcome, Setting, StepTarget
from . import cpu_cuda, step
from .cells import Cells
from .channel import Channel
from .checker import ReplayChecker
from .tracing.builder import OriginBuilder

_MAX_REFUSALS = 3
_MAX_WALKED = 200_000


class Attempt:
    def __init__(self, job: Job, channel: Channel, containment: Sandbox, namespace: dict[str, Any]) -> None:
        self._job, self._channel, self._containment, self._namespace = job, channel, containment, namespace
        self._cells = Cells(namespace)
        self._loader: Loader | None = None
        self._checker: ReplayChecker | None = None
        self._scanning = False
        self._loaded: dict[str, Any] = {}
        self._earlier_errors: list[str] = []

    def outcome(self) -> Outcome:
        job = self._job
        cpu_cuda.install(job.gpus)
        threading.Thread(target=self._tell_progress, daemon=True).start()
        with cpu_cuda.redirected():
            _run_quietly(job.imports, {})
            values = self._load()
            for setting in job.settings:  # a package that the replay never imports needs none
                when_imported(setting.package, functools.partial(_apply, setting, values))
            if isinstance(job.target, StepTarget):
                return self._replay_step(job.target)
            return self._replay_cell(job.target) if isinstance(job.target, CellTarget) else self._scan()

    def _load(self) -> object:
        """Reads the saved variables afresh. Returns the values that the settings read."""
        if not self._job.archives:
            return {}
        archives = [Archive(Path(path)) for path in self._job.archives]
        self._loader = Loader(archives, self._namespace, cpu_cuda.marks.mark)
        self._loader.register_cells(counts=True)
        reached = self._loader.variables("reached")
        self._loaded = self._loader.variables("extra") | reached
        return self._loaded.pop(SETTING_VALUES, {})

    def _start_checking(self, trace_all: bool) -> tuple[OriginBuilder, ReplayChecker]:
        origin_builder = OriginBuilder(self._namespace, trace_all)
        self._checker = ReplayChecker(self._job, origin_builder, self._namespace, self._channel.scratch, self._finish)
        return origin_builder, self._checker

    def _replay_step(self, target: StepTarget) -> Outcome:
        origin_builder, checker = self._start_checking(trace_all=True)
        outcomes = []
        for number, run in enumerate(step.tries(target, self._namespace)):
            if number:
                self._load()  # the last try may have changed the variables
            Missing.used.clear()
            names = {name: value for name, value in self._loaded.items() if name.isidentifier()}
            self._namespace.update(names)
            origin_builder.start_from({name: names[name] for name in names if name not in target.changed_in_cell})
            randomness.apply(target.random_state, cpu_cuda.draws.generator)
            cpu_cuda.set_switches(self._job.switches)
            checker.begin()
            try:
                with origin_builder.tracing():
                    run(self._loaded)
            except BaseException as error:
                faults.note("the replayed step", error)
                outcomes.append(self._failed(error))
            else:
                outcomes.append(Outcome("passed"))
        return min(outcomes, key=lambda outcome: outcome.unexplained)

    def _replay_cell(self, target: CellTarget) -> Outcome:
        job = self._job
        origin_builder, checker = self._start_checking(target.trace_all)
        cpu_cuda.redirect.state.follows_dependence = job.expected is not None and job.expected.bad_count is None
        with contextlib.ExitStack() as tracing:
            if not job.archives:  # nothing says which of the cells launched the bad call
                tracing.enter_context(origin_builder.tracing())
                checker.in_failing_cell = True
            for cell in target.earlier:
                self._run_earlier(cell)
            if job.archives:
                self._loaded |= {name: self._namespace[name] for name in target.rebuilt if name in self._namespace}
                self._namespace.update(dict.fromkeys(target.cell.usage.deletes) | self._loaded)
                origin_builder.start_from(self._loaded)
                tracing.enter_context(origin_builder.tracing())
            cpu_cuda.set_switches(job.switches)
            checker.begin()
            try:
                self._run(target.cell)
            except BaseException as error:
                faults.note("the replayed cell", error)
                return self._described(self._failed(error))
        return self._described(Outcome("passed", lacking=self._lacked() or self._detached()))

    def _run(self, cell: Cell) -> None:
        if cell.random_state:
            randomness.apply(cell.random_state, cpu_cuda.draws.generator)
        self._cells.run(cell)

    def _run_earlier(self, cell: Cell) -> None:
        try:
            self._run(cell)
        except BaseException as error:  # it may well have failed in the notebook too
            faults.note("an earlier cell", error)
            if not cell.failed:
                self._earlier_errors.append(
                    f"In [{cell.count}] raised {self._containment.explain(error) or _summary(error)}"
                )

    def _scan(self) -> Outcome:
        assert self._job.expected
        self._namespace.update(self._loaded)
        self._scanning = True
        try:
            for found in scan.scan(self._namespace[LOADERS], self._job.expected):
                total = "" if found.total is None else f" of {found.total:,}"
                self._channel.send(
                    Message(f"{found.scanned:,}{total} samples read, {found.offender_count:,} bad", scan=found)
                )
        except Exception as error:
            faults.note("the scan", error)
            return self._failed(error)
        return Outcome("scanned")

    def _finish(self, outcome: Outcome) -> NoReturn:
        self._channel.finish(self._described(outcome))

    def _failed(self, error: BaseException) -> Outcome:
        site = frames.traceback_site(error.__traceback__)
        where = f" at {site.where}" if site else ""
        if refused := self._containment.explain(error):
            return Outcome("error", detail=f"It was stopped{where}. {refused}")
        if errors.is_stop(error):
            return Outcome("error", detail=f"It met another bad value first{where}.")
        if lacked := self._lacked():
            detail = f"It lacked {_listed(lacked)}, which held {reason_for(Missing.used[0])}."
            return Outcome("error", detail=" ".join([detail, *self._earlier_errors]), lacking=lacked)
        name = getattr(error, "name", None) if isinstance(error, NameError) else None
        lacking = [name] if name else self._holding(lambda part: type(part) is Missing) + self._detached()
        detail = f"It raised another error{where}: {_summary(error)}"
        if missing := [name for name in lacking if type(self._loaded.get(name)) is Missing]:
            detail += f" It lacked {_listed(missing)}, which could not be saved."
        detail = " ".join([detail, *self._earlier_errors])
        return Outcome("error", detail=detail, lacking=lacking, unexplained=not lacking)

    def _lacked(self) -> list[str]:
        """The variables with a placeholder that the cell tried to use."""
        used = set(map(id, Missing.used))
        return self._holding(lambda part: id(part) in used) if used else []

    def _detached(self) -> list[str]:
        """The variables whose autograd graph was left behind, if the cell ran a backward pass."""
        detached = (
            set(map(id, self._loader.detached)) if self._loader and cpu_cuda.redirect.state.ran_backward else set()
        )
        return self._holding(lambda part: id(part) in detached) if detached else []

    def _with_sharers(self, names: list[str]) -> list[str]:
        """Rebuilding a model without its optimizer would leave that training the old parameters."""
        with torch_internals.DisableTorchFunction():
            parts = [part for name in names for part in contents(self._loaded.get(name), self._namespace, _MAX_WALKED)]
        shared = {id(part) for part in parts if issubclass(type(part), torch.nn.Parameter)}
        return sorted({*names, *self._holding(lambda part: id(part) in shared)}) if shared else names

    def _holding(self, test: Any) -> list[str]:
        with torch_internals.DisableTorchFunction():
            held = self._loaded.items()
            return [name for name, value in held if any(map(test, contents(value, self._namespace, _MAX_WALKED)))]

    def _described(self, outcome: Outcome) -> Outcome:
        outcome.drew, outcome.lacking = cpu_cuda.draws.count() > 0, self._with_sharers(outcome.lacking)
        loader, notes = self._loader, outcome.approximate
        if loader and loader.stand_ins:
            names, sizes = zip(*loader.stand_ins.values(), strict=True)
            notes.append(f"Zeros stood in for {memory.amount(sum(sizes))} of {_listed(names)}, which was not copied.")
        if loader and loader.taken_late and not isinstance(self._job.target, StepTarget):
            notes.append(f"The large host data in {_listed(loader.taken_late)} was taken after the cell had begun.")
        if any(type(each) is not Inert for each in Missing.used) and outcome.kind != "error":
            notes.append(f"It went on without {_listed(self._lacked())}, which could not be saved.")
        if outcome.kind != "error":
            notes += self._earlier_errors
        if outcome.kind == "passed" and (refused := [each.what for each in self._containment.refusals[:_MAX_REFUSALS]]):
            notes.append(f"It went on without {_listed(refused)}, which a replay may not use.")
        return outcome

    def _tell_progress(self) -> None:
        while not self._scanning:  # a scan tells its own
            frame = frames.user_frame(sys._current_frames().get(threading.main_thread().ident or 0))
            text = "loading the variables" if frame is None else frames.site_of(frame).where
            del frame
            checker, expected = self._checker, self._job.expected
            runs = checker.expected_runs if checker and isinstance(self._job.target, CellTarget) else 0
            if runs and expected and expected.runs:
                text += f", run {runs:,} of {expected.runs + 1:,}"
            elif checker and checker.checked:
                text += f", {checker.checked:,} calls checked"
            self._channel.send(Message(text, runs=runs))
            time.sleep(0.5)


def _apply(setting: Setting, values: Any, _package: object) -> None:
    _run_quietly([setting.code], dict(values) if type(values) is dict else {})


def _run_quietly(statements: list[str], names: dict[str, Any]) -> None:
    for statement in statements:
        try:
            exec(statement, names)
        except (Exception, SystemExit) as error:  # it may have failed in the notebook too
            faults.note("an import or setting of the notebook", error)


def _summary(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}".rstrip(":. ") + "."


def _listed(names: Any) -> str:
    return ", ".join(f"`{name.removeprefix(LOCAL)}`" for name in dict.fromkeys(names))
