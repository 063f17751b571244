"""The kernel's side of a replay: which workers to start, in which order, and what their outcomes add to the report."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..program.source.bindings import Bindings
from ..program.source.cell import Cell
from ..program.source.history import since_reset
from ..program.source.slicing import Effects, Program, backward_slice
from ..report import Finding, Replay, Report
from ..snapshot import StateError
from ..support import faults
from . import merge, process
from .inputs import ReplayInputs
from .job import CellTarget, Job, Message, Outcome, StepTarget
from .process import Declined, Request
from .settings import imports_of

_SHORT_CELL_SECONDS = 10  # tracing is slow, so a longer cell is traced only once it is known to fail again
_FOLLOW_UP_SECONDS = 60  # for the top of the cell, when the step has failed again already
_NAN_FROM_TOP_SECONDS = 30
_LOOKED_BACK = 3  # cells before the one that showed the error, when nothing says which of them launched the bad call
_MAX_REBUILDS = 3
_ASK = "Press Replay on CPU, or run `%cudadoc replay`, to give it more time."
_SEEDS = re.compile(r"\b(manual_seed|seed|set_seed|seed_everything|set_default_\w+)\(")
_TRAINS = re.compile(r"\.(backward|step)\(")


def replay(inputs: ReplayInputs, request: Request) -> None:
    """Replays the failure, and publishes a report for each result. A result stands if a later run is cut short."""
    report = before = request.report

    def run() -> None:
        nonlocal report
        for outcome in _Replayer(inputs, request).outcomes():
            report = _with_outcome(before, outcome, inputs)
            request.publish(report)

    request.publish(replace(before, replay=Replay("running")))
    if (ending := request.attempt(run)) and report is before:
        report = merge.with_replay(before, ending)
    request.publish(report)


def _with_outcome(before: Report, outcome: Outcome, inputs: ReplayInputs) -> Report:
    """Returns a new report with the outcome, its trail, and the advice that follows."""
    report = merge.with_replay(before, outcome, inputs.notes_on_no_finding)
    if outcome.finding and report.finding and report.replay.state == "reproduced":
        with faults.optional("the origin"):
            merge.add_origin(report.finding, outcome, Bindings([*inputs.history, inputs.cell], inputs.namespace))
        if outcome.finding.bad_positions == report.finding.bad_positions and not report.replay.detail:
            inputs.advisor.values = outcome.values
        report = inputs.offer_scan(report)
        inputs.revise_advice(report)
    elif report.finding and report.finding.is_nan_stop:  # which no longer suggests a replay
        inputs.revise_advice(report)
    return report


class _Replayer:
    """Runs the failing step, and then the cell from its top if the step did not fail again or left the trail open."""

    _last_job: Job

    def __init__(self, inputs: ReplayInputs, request: Request) -> None:
        self._inputs, self._request, self._expected = inputs, request, request.report.finding

    def outcomes(self) -> Iterator[Outcome]:
        """Yields a result as soon as there is one. A second, with a fuller trail, replaces it."""
        inputs, request = self._inputs, self._request
        if not inputs.cell.text:
            raise Declined("The cell ran in a process that is gone.")
        is_short = inputs.before_cell is not None and inputs.cell_seconds <= _SHORT_CELL_SECONDS
        if self._expected and self._expected.is_nan_stop:
            yield self._to_nan(is_short)
            return
        if first := self._from_step():
            yield first
            if is_short and self._expected and _leaves_trail_open(first):
                request.seconds = min(request.seconds, request.elapsed + _FOLLOW_UP_SECONDS)
                if merge.is_same_run(self._expected, fuller := self._from_top(traced=True)):
                    yield fuller
            return
        yield (first := self._from_top(traced=is_short))
        if not is_short and first.finding and merge.is_same_call(found := self._expected or first.finding, first):
            traced = replace(self._last_job, expected=found, traced=True)
            fuller = self._run(traced, "Tracing where the value came from")
            unfinished = replace(first, detail="A second, slower run to trace the value did not finish.")
            yield fuller if merge.is_same_call(found, fuller) else unfinished

    def _to_nan(self, is_short: bool) -> Outcome:
        """Traces the step that made a NaN. If that does not make it again, a short cell is traced from its top."""
        step, request = self._from_step(may_pass=True), self._request
        if step and (step.state not in ("not_reproduced", "failed") or step.drew or not is_short):
            return step
        if not is_short:
            raise Declined("The failing step cannot be replayed by itself, and the cell is too long to trace.")
        request.seconds = min(request.seconds, request.elapsed + _NAN_FROM_TOP_SECONDS)
        top = self._from_top(traced=True)
        return top if top.finding or not step or top.state == "cancelled" else step

    def _from_step(self, may_pass: bool = False) -> Outcome | None:
        """Replays the failing step. Returns None if there is none, or if the top of the cell is worth a try."""
        if self._inputs.step is None:
            return None
        try:
            job = self._inputs.job(self._inputs.step, self._inputs.at_stop, self._request)
        except StateError as reason:
            faults.note("the replay of the failing step", reason)
            return None
        outcome = self._run(job, "Replaying the failing step on CPU")
        if outcome.finding and (origin := outcome.finding.origin) and origin.first_non_finite:
            origin.first_non_finite.step = None  # it was counted from the start of this step, not of the cell
        return None if outcome.state in ("not_reproduced", "failed") and not may_pass else outcome

    def _from_top(self, traced: bool) -> Outcome:
        """Replays the cell, unless nobody asked for it and it plainly cannot reach the failure in time."""
        inputs, request = self._inputs, self._request
        needed = _least_seconds(self._expected, inputs.trained_bytes)
        if request.unasked and request.elapsed + needed > request.seconds:
            detail = f"No replay was started, as it would take more than {needed:,.0f} seconds. {_ASK}"
            return Outcome("not_run", detail)
        job = replace(inputs.job(CellTarget(inputs.cell), inputs.before_cell, request), traced=traced)
        return self._from_snapshot(job) if job.archives else self._from_history(job)

    def _from_snapshot(self, job: Job) -> Outcome:
        """Runs the cell on the saved variables, and again after the cells that make those which could not be saved."""
        outcome = self._run(job, "Replaying on CPU")
        rebuilt: set[str] = set()
        for _ in range(_MAX_REBUILDS):
            if rebuilt.issuperset(outcome.lacking):
                break
            rebuilt.update(outcome.lacking)
            earlier = cells_behind(rebuilt, self._inputs.history, consumed=rebuilt)
            if not any(cell.usage.may_bind & rebuilt for cell in earlier):
                break
            target = CellTarget(self._inputs.cell, tuple(earlier), tuple(sorted(rebuilt)))
            title = f"Rebuilding {', '.join(target.rebuilt)} from earlier cells"
            outcome = self._run(replace(self._last_job, target=target), title)
        return outcome

    def _from_history(self, job: Job) -> Outcome:
        """Runs the cell after those that it depends on. If they pass, the cells just before it run too."""
        cell, history = self._inputs.cell, self._inputs.history
        needed = CellTarget(cell, tuple(_with_dependencies([cell], history)))
        outcome = self._run(replace(job, target=needed), "Replaying on CPU from the cell history")
        recent = [each for each in history if each.usage.reads][-_LOOKED_BACK:]
        wider = CellTarget(cell, tuple(_with_dependencies([*recent, cell], history)))
        if outcome.state == "not_reproduced" and wider != needed:
            return self._run(replace(self._last_job, target=wider), "Replaying the cells just before it too")
        return outcome

    def _run(self, job: Job, title: str) -> Outcome:
        """Runs a worker. Importing all that the notebook did can be slow, so it is kept for a second try."""
        self._last_job, request, progress = job, self._request, "starting Python"
        earlier = job.target.earlier if isinstance(job.target, CellTarget) else ()
        places = f" ({', '.join(cell.place for cell in earlier)})" if earlier else ""

        def on_message(message: Message) -> None:
            nonlocal progress
            progress = message.progress or progress
            request.tell(f"{title}{places}: {progress}")

        outcome = process.run(job, self._inputs.scratch.folder, request, on_message)
        if outcome.unexplained and not job.imports and (imports := imports_of(self._inputs.history)):
            return self._run(replace(job, imports=imports), f"{title}, with all of the notebook's imports")
        if outcome.state == "timed_out":
            outcome.detail = _ASK if request.unasked else process.MORE_TIME
        outcome.seconds, outcome.start = request.elapsed, "step" if isinstance(job.target, StepTarget) else "cell"
        outcome.cells = [cell.count for cell in earlier if cell.count is not None]
        return outcome


def _leaves_trail_open(outcome: Outcome) -> bool:
    """Says whether a step's bad value came from something that the cell had made or changed before that step."""
    if not (outcome.finding and (origin := outcome.finding.origin) and outcome.trail_goes_on):
        return False
    if any(isinstance(value, str) for value in outcome.finding.bad_values) and origin.first_non_finite is None:
        return True  # as with weights that already held NaN
    from_python = origin.operators[:1] == ["aten::lift_fresh"]  # no replay sees further back than that
    return not outcome.holders and not from_python


def _least_seconds(finding: Finding | None, trained_bytes: int) -> float:
    """Estimates the time from the top of the cell to the failure. It flatters the CPU, so few are ruled out."""
    start_up, per_call, bytes_per_second = 2, 100e-6, 2e9
    runs = (finding.runs or 0) if finding else 0
    return start_up + runs * (per_call + trained_bytes / bytes_per_second)


def cells_behind(names: Collection[str], history: list[Cell], consumed: Collection[str] = ()) -> list[Cell]:
    """Lists the cells that made the names, oldest first. Reading a name in `consumed`, like a generator, changes it."""
    cells = [cell for cell in since_reset(history) if cell.tree.body]
    program = Program(cells)

    def effects(cell: Cell) -> Effects:
        found = program.cell_effects(cell)
        if _TRAINS.search(cell.text):
            found.changes |= cell.usage.reads - program.definitions.keys() - program.imported
        found.changes |= program.with_globals(cell.usage.reads) & set(consumed)
        found.always = cell.random_state is None and bool(_SEEDS.search(cell.text))
        return found

    wanted = program.with_globals(names) | {"*"}  # `from fastai.vision.all import *` may bind any name
    return [cell for cell, _ in backward_slice(wanted, cells, effects)][::-1]


def _with_dependencies(targets: list[Cell], history: list[Cell]) -> list[Cell]:
    """Lists the cells of `history` that are among the targets, or that a target needs."""
    wanted = set(map(id, targets))
    for target in targets:
        end = next((n for n, cell in enumerate(history) if cell is target), len(history))
        wanted.update(map(id, cells_behind(target.usage.reads, history[:end])))
    return [cell for cell in history if id(cell) in wanted]
