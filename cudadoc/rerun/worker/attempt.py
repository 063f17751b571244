"""One attempt, inside the worker: loads the snapshot, runs the cells, and says how that ended."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from wrapt import when_imported

from ...capture import errors
from ...explain.samples import scan
from ...program.objects.peek import is_a
from ...program.objects.walk import contents
from ...program.source import frames
from ...program.source.cell import Cell
from ...sandbox import Sandbox
from ...snapshot import randomness
from ...snapshot.archive import Archive
from ...snapshot.loading import Loader
from ...snapshot.missing import Inert, Missing, reason_for
from ...support import faults, memory, torch_internals
from ..job import LOADERS, LOCAL, SETTING_VALUES, CellTarget, Job, Message, Outcome, StepTarget, raised
from . import cpu_cuda, user_code
from .checker import ReplayChecker
from .cpu_cuda import marks, redirect
from .tracing.builder import OriginBuilder

_MAX_REFUSALS = 3
_MAX_WALKED = 200_000


class Attempt:
    """Does one job, and sends its outcome."""

    def __init__(
        self, job: Job, scratch: Path, send: Callable[[Message], None], containment: Sandbox, namespace: dict[str, Any]
    ) -> None:
        self._job, self._scratch, self._send = job, scratch, send
        self._containment, self._namespace = containment, namespace
        self._loader: Loader | None = None
        self._loaded: dict[str, Any] = {}
        self._earlier_errors: list[str] = []

    def run(self) -> None:
        job = self._job
        assert isinstance(job.target, CellTarget | StepTarget | None)
        threading.Thread(target=self._tell_progress, daemon=True).start()
        self._prepare()
        if job.target is None:
            return self._finish(self._scan())
        self._builder = OriginBuilder(self._namespace, self._scratch, job.traced)
        self._checker = ReplayChecker(job, self._builder, self._finish)
        if isinstance(job.target, StepTarget):
            return self._finish(self._replay_step(job.target))
        return self._finish(self._replay_cell(job.target))

    def _prepare(self) -> None:
        """Makes this process like the notebook's, and loads the variables."""
        user_code.install(self._namespace)
        cpu_cuda.install(self._job.gpus)
        for statement in self._job.imports:
            _run_quietly(statement, {})
        values = self._load()
        for setting in self._job.settings:  # a package that the replay never imports needs none
            when_imported(setting.package)(functools.partial(_run_quietly, setting.code, values))

    def _load(self) -> dict[str, Any]:
        """Reads the saved variables afresh. Returns the values that the settings read."""
        if not self._job.archives:
            return {}
        self._loader = Loader([Archive(Path(path)) for path in self._job.archives], self._namespace, marks.mark)
        self._loader.register_cells(counts=True)
        reached = self._loader.variables("reached")
        self._loaded = self._loader.variables("extra") | reached
        return values if type(values := self._loaded.pop(SETTING_VALUES, None)) is dict else {}

    def _replay_step(self, target: StepTarget) -> Outcome:
        """Tries each way to run the step. The checker ends the process at the one that fails as the GPU did."""
        outcomes = []
        for number, run in enumerate(user_code.step_tries(target, self._namespace)):
            if number:
                self._load()  # the last try may have changed the variables
            Missing.used.clear()
            names = {name: value for name, value in self._loaded.items() if name.isidentifier()}
            self._namespace.update(names)
            self._builder.start_from({name: names[name] for name in names if name not in target.changed_in_cell})
            randomness.apply(target.random_state, redirect.generator)
            with self._builder.tracing():
                outcomes.append(self._check(functools.partial(run, self._loaded)))
        return min(outcomes, key=lambda outcome: outcome.unexplained)

    def _replay_cell(self, target: CellTarget) -> Outcome:
        """Runs the earlier cells, and then the failing one. The checker ends the process at the bad call."""
        has_state = bool(self._job.archives)
        self._checker.in_failing_cell = not has_state  # nothing then says which of the cells launched the bad call
        with contextlib.nullcontext() if has_state else self._builder.tracing():
            for cell in target.earlier:
                self._run_earlier(cell)
        if has_state:
            self._loaded |= {name: self._namespace[name] for name in target.rebuilt if name in self._namespace}
            self._namespace.update(dict.fromkeys(target.cell.usage.deletes) | self._loaded)
            self._builder.start_from(self._loaded)
        with self._builder.tracing():
            return self._check(functools.partial(user_code.run_cell, target.cell, self._namespace))

    def _check(self, code: Callable[[], None]) -> Outcome:
        """Runs the failing step or cell under the checker. It returns only if the failure did not come back."""
        cpu_cuda.set_switches(self._job.switches)
        self._checker.begin()
        try:
            code()
        except BaseException as error:
            faults.note("the replayed code", error)
            return self._failed(error)
        return Outcome("not_reproduced", lacking=self._lacked() or self._detached())

    def _run_earlier(self, cell: Cell) -> None:
        try:
            user_code.run_cell(cell, self._namespace)
        except BaseException as error:  # it may well have failed in the notebook too
            faults.note("an earlier cell", error)
            if not cell.failed:
                reason = self._containment.explain(error) or f"{faults.summary(error)}."
                self._earlier_errors.append(f"In [{cell.count}] raised {reason}")

    def _scan(self) -> Outcome:
        assert self._job.expected
        self._namespace.update(self._loaded)
        try:
            for found in scan.scan(self._namespace[LOADERS], self._job.expected):
                self._send(Message(scan=found))
        except Exception as error:
            faults.note("the scan", error)
            return self._failed(error)
        return Outcome("not_reproduced")

    def _failed(self, error: BaseException) -> Outcome:
        """Explains an exception other than the failure, and names the variables whose lack may have caused it."""
        site = frames.traceback_site(error.__traceback__)
        where = f" at {site.where}" if site else ""
        if refused := self._containment.explain(error):
            return Outcome("failed", f"It was stopped{where}. {refused}")
        if errors.is_stop(error):
            return Outcome("failed", f"It met another bad value first{where}.")
        if lacking := self._lacked():
            detail = f"It lacked {listed(lacking)}, which held {reason_for(Missing.used[0])}."
        else:
            name = getattr(error, "name", None) if isinstance(error, NameError) else None
            lacking = [name] if name else self._holding(lambda part: type(part) is Missing) + self._detached()
            detail = raised("It", error)
            if missing := [name for name in lacking if type(self._loaded.get(name)) is Missing]:
                detail += f" It lacked {listed(missing)}, which could not be saved."
        return Outcome("failed", " ".join([detail, *self._earlier_errors]), lacking=lacking, unexplained=not lacking)

    def _lacked(self) -> list[str]:
        """Lists the variables with a placeholder that the cell tried to use."""
        return self._holding_any(Missing.used)

    def _detached(self) -> list[str]:
        """Lists the variables whose autograd graph was left behind, if the cell ran a backward pass."""
        return self._holding_any(self._loader.detached) if self._loader and redirect.ran_backward else []

    def _holding_any(self, parts: Iterable[object]) -> list[str]:
        wanted = set(map(id, parts))
        return self._holding(lambda part: id(part) in wanted) if wanted else []

    def _holding(self, test: Callable[[object], bool]) -> list[str]:
        return [name for name in self._loaded if any(map(test, self._parts(name)))]

    def _parts(self, name: str) -> list[object]:
        with torch_internals.DisableTorchFunction():
            return list(contents(self._loaded.get(name), self._namespace, _MAX_WALKED))

    def _finish(self, outcome: Outcome) -> None:
        """Adds the ways in which the replay differed from the notebook, sends the outcome, and so ends the process."""
        # What shares parameters with a variable is rebuilt with it, or an optimizer would train the old ones.
        parameters = (part for name in outcome.lacking for part in self._parts(name) if is_a(part, torch.nn.Parameter))
        outcome.drew, outcome.lacking = redirect.drew, sorted({*outcome.lacking, *self._holding_any(parameters)})
        outcome.containment, loader, notes = self._containment.level, self._loader, outcome.approximate
        if loader and loader.stand_ins:
            names, sizes = zip(*loader.stand_ins.values(), strict=True)
            notes.append(f"Zeros stood in for {memory.amount(sum(sizes))} of {listed(names)}, which was not copied.")
        if loader and loader.taken_late and not isinstance(self._job.target, StepTarget):
            notes.append(f"The large host data in {listed(loader.taken_late)} was taken after the cell had begun.")
        if outcome.state != "failed":
            if any(type(each) is not Inert for each in Missing.used):
                notes.append(f"It went on without {listed(self._lacked())}, which could not be saved.")
            notes += self._earlier_errors
        refused = [each.what for each in self._containment.refusals]
        if refused and outcome.state == "not_reproduced":
            notes.append(f"It went on without {listed(refused[:_MAX_REFUSALS])}, which a replay may not use.")
        self._send(Message(outcome=outcome))

    def _tell_progress(self) -> None:
        """Sends the line that is running, and how often the failing call has run, twice a second."""
        expected = self._job.expected if isinstance(self._job.target, CellTarget) else None
        while True:
            frame = frames.user_frame(sys._current_frames().get(threading.main_thread().ident or 0))
            text = "loading the variables" if frame is None else frames.site_of(frame).where
            del frame
            if expected and expected.runs and hasattr(self, "_checker") and (runs := self._checker.expected_runs):
                text += f", run {runs:,} of {expected.runs + 1:,}"
            self._send(Message(text))
            time.sleep(0.5)


def _run_quietly(code: str, names: dict[str, Any], _package: object = None) -> None:
    try:
        exec(code, dict(names))
    except (Exception, SystemExit) as error:  # it may have failed in the notebook too
        faults.note("an import or setting of the notebook", error)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name.removeprefix(LOCAL)}`" for name in dict.fromkeys(names))
