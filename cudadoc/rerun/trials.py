"""The kernel's side of trying fixes: saves the variables that they need, starts workers, and records each trial."""

import ast
import copy
from dataclasses import replace

import torch

from ..explain.fix import ASK_TO_TRY, Fix, Trial
from ..explain.samples.targets import splits
from ..explain.samples.tracking import source_of
from ..program.objects.peek import attribute, is_a
from ..program.source import history
from ..program.source.cell import Cell
from ..program.source.usage import usage
from ..report import Finding, Report
from ..snapshot import randomness
from ..support import memory
from . import process
from .inputs import ReplayInputs
from .job import SPLITS, STEPPED, FixTarget, Message, Outcome
from .process import Declined, Request
from .scanning import scan
from .settings import imports_of

_SCAN_SECONDS, _UNASKED_SCAN_SECONDS = 30, 3
_UNASKED_BYTES = 200 * memory.MB
_IN_DOUBT = Trial("not_run", "cudadoc met a fault of its own, which may have hidden a problem. `%cudadoc` shows it.")


def are_short(inputs: ReplayInputs, seconds: float) -> bool:
    """Says whether the state is small, and there is a fix to find or to try, whose cells took no longer than this."""
    advisor, saved = inputs.advisor, inputs.before_cell or inputs.at_stop
    if saved is None or saved.reached_bytes > _UNASKED_BYTES:
        return False
    durations = [sum(cell.seconds for cell in fixes[0].cells) for fixes in advisor.untried()]
    return durations[0] <= seconds if durations else advisor.wants_scan


class Trials:
    """Tries the advice's untried fixes once. Make it on the main thread, while no cell can change the variables."""

    def __init__(self, inputs: ReplayInputs, other_faults: list[Finding] | None = None) -> None:
        self._is_dry, self._other_faults = other_faults is not None, other_faults or []  # only a dry run gives those
        self._inputs, self._last_cell = inputs, next(reversed(history.runs), None)
        self._done: set[str] = set()
        self._names: frozenset[str] = frozenset()  # of the variables that are saved

    def prepare(self, report: Report) -> None:
        """Saves what the pending fixes need, as it is now, unless that is saved already. Raises Declined."""
        inputs, fixes = self._inputs, [fix for fixes in self._pending() for fix in fixes]
        if not (fixes and report.finding):
            return
        # A loop's variable may stand for another loader by the end of the trial.
        loops: list[ast.stmt] = [node for node in ast.walk(inputs.cell.tree) if isinstance(node, ast.For | ast.While)]
        variables = {name: value for name, value in list(inputs.namespace.items()) if name != "get_ipython"}
        unsteady = usage(loops).may_bind
        steady = {name: value for name, value in variables.items() if not (name in unsteady and source_of(value))}
        sources = splits(inputs.loaders, steady, report.finding.origin, inputs.cell)
        expressions = [*sources, *(column for fix in fixes for column in fix.promise.columns)]
        cells = [*(cell for fix in fixes for cell in fix.cells), *map(Cell, expressions)]
        names = {node.id for cell in cells for node in ast.walk(cell.tree) if isinstance(node, ast.Name)}
        if names <= self._names:
            return
        if history.runs[-1] is not self._last_cell:
            raise Declined(f"Another cell ran before the variables were copied. {ASK_TO_TRY}")
        self._sources = {name: it._replace(loader=None) if it.loader_is_torchs else it for name, it in sources.items()}
        self._random_state = randomness.capture() if report.context == "alive" else inputs.cell.random_state
        if report.context == "alive":
            optimizers = {name: value for name, value in variables.items() if is_a(value, torch.optim.Optimizer)}
            roots = {name: value for name, value in variables.items() if name in names} | optimizers
            stepped = [each for each in optimizers.values() if attribute(each, "state")]
            inputs.keep_for_trials(roots | {SPLITS: self._sources, STEPPED: stepped})
        self._names = frozenset(names)

    def run(self, inputs: ReplayInputs, request: Request) -> None:
        """Tries each reading's candidates until one passes, and publishes a report for each result."""
        if request.stop.is_set() or request.deferral.interrupted:
            return
        if inputs.advisor.wants_scan and request.report.scan and request.report.scan.state == "not_run":
            self._scan(request)
        if self._pending() and (ending := request.attempt(lambda: self._try_all(request))):
            self._give_up(ending, request)

    def _try_all(self, request: Request) -> None:
        for fix in (fix for fixes in self._pending() for fix in fixes):
            if file := next((line.site.file for line in fix.lines if line.site and line.site.file), None):
                self._record(fix, Trial("not_run", f"It changes {file}, and a trial can change only cells."), request)
        while pending := self._pending():
            self.prepare(request.report)
            count, outcome = len(self._done), self._in_worker(pending, request)
            if outcome.state != "not_reproduced" or len(self._done) == count:  # that state says that it ran to its end
                self._give_up(outcome, request)

    def _scan(self, request: Request) -> None:
        """Scans for a moment, so that the fix covers all bad samples. A scan that did not finish is left out."""
        reports: list[Report] = []
        seconds = min(request.seconds, _UNASKED_SCAN_SECONDS if request.unasked else _SCAN_SECONDS)
        scan(self._inputs, replace(request, seconds=seconds, publish=reports.append))
        if (found := reports[-1].scan) and found.state == "done":
            request.report = reports[-1]
            request.publish(request.report)
        else:
            self._inputs.revise_advice(copy.deepcopy(request.report))

    def _in_worker(self, pending: list[list[Fix]], request: Request) -> Outcome:
        inputs, report, is_alive = self._inputs, request.report, request.report.context == "alive"
        if request.stop.is_set() or request.deferral.interrupted:
            return Outcome("cancelled")
        if (saved := inputs.for_trials if is_alive else inputs.before_cell) is None or self._random_state is None:
            raise Declined("It needs a copy of the variables, and none was made.")
        counts, seconds = report.scan.splits if report.scan else [], request.seconds - request.elapsed
        dry_cell = inputs.cell if self._is_dry else None
        target = FixTarget(pending, self._names, counts, self._random_state, seconds, dry_cell, self._other_faults)
        job = inputs.job(target, saved, request, **({} if is_alive else {SPLITS: self._sources}))
        # A saved module does not bring its submodules along.
        starts = [f"import {name}." for name in self._names]
        dotted = [line for line in imports_of(inputs.history) if line.startswith(tuple(starts))]
        by_key = {fix.key: fix for fixes in pending for fix in fixes}
        met_a_fault = False

        def on_message(message: Message) -> None:
            nonlocal met_a_fault
            met_a_fault |= bool(message.fault)
            request.tell("Trying the fix on CPU")
            if message.tried and message.trial:
                is_in_doubt = met_a_fault and message.trial.state == "passed"
                self._record(by_key[message.tried], _IN_DOUBT if is_in_doubt else message.trial, request)

        return process.run(replace(job, imports=dotted), inputs.scratch.folder, request, on_message)

    def _give_up(self, ending: Outcome, request: Request) -> None:
        """Records why the pending fixes were not tried."""
        more_time = "" if self._is_dry else ASK_TO_TRY if request.unasked else process.MORE_TIME
        reasons = {"cancelled": "The trial was stopped.", "timed_out": f"The trial ran out of time. {more_time}"}
        for fix in (fix for fixes in self._pending() for fix in fixes):
            self._record(fix, Trial("not_run", reasons.get(ending.state) or ending.detail or ""), request)

    def _record(self, fix: Fix, trial: Trial, request: Request) -> None:
        self._done.add(fix.key)
        self._inputs.advisor.record(fix, trial)
        request.publish(self._inputs.advisor.written(request.report))

    def _pending(self) -> list[list[Fix]]:
        untried = self._inputs.advisor.untried()
        return list(filter(None, ([fix for fix in fixes if fix.key not in self._done] for fixes in untried)))
