"""The kernel's side of a replay: which workers to start, in which order."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ..report import Finding
from ..support import faults
from . import pace, process
from .earlier_cells import cells_behind, with_dependencies
from .inputs import Declined, ReplayInputs
from .job import VALUES, CellTarget, Job, Message, Outcome, StepTarget
from .merge import ReplayResult, is_same_call
from .settings import imports_of

_LOOKED_BACK = 3  # cells before the one that showed the error, when nothing says which of them launched the bad call
_MAX_REBUILDS = 3
_FEW_RUNS, _BRIEF_SECONDS = 3, 1  # of a cell that had hardly begun
_SHORT_RUNS, _SHORT_SECONDS = 1000, 10  # of one that is worth tracing from its top when the step leaves a gap
_FULLER_SECONDS = 60
_FINAL = ("cancelled", "timed_out", "declined")  # after these, no other way is tried
_ASK = "Press Replay on CPU, or run `%cudadoc replay`, to give it more time."


@dataclass
class Replayer:
    """For one click. It returns results, and never sees the report."""

    inputs: ReplayInputs
    expected: Finding | None
    limits: process.Limits
    on_progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self._began = time.monotonic()

    def replays(self) -> Iterator[ReplayResult]:
        """The first result comes as soon as there is one. A second, with a fuller trail, replaces it."""
        runs, has_step = (self.expected.runs if self.expected else None) or 0, self.inputs.step is not None
        # A replay from the top sees more, and is no slower if the cell had hardly begun.
        step_first = has_step and (runs > _FEW_RUNS or self.inputs.cell_seconds > _BRIEF_SECONDS)
        if runs <= _SHORT_RUNS and self.inputs.cell_seconds <= _SHORT_SECONDS and self.inputs.reads_generator():
            step_first = False
        if step_first and (result := self._from_step()):
            yield result
            if _starts_before_the_step(result.outcome) and (fuller := self._fuller(result, runs)):
                yield fuller
            return
        job, result = self._from_top()
        found = result.outcome.finding
        if found and is_same_call(self.expected or found, result.outcome):
            yield result
            if job and not result.outcome.traced:
                yield self._traced(replace(job, expected=self.expected or found), result)
        elif has_step and not step_first and result.outcome.kind not in _FINAL:
            yield self._from_step() or result
        else:
            yield result

    def _from_step(self) -> ReplayResult | None:
        """None if the failure did not come back, so that the top of the cell is worth a try."""
        try:
            job = self.inputs.step_job(self.expected, self.limits)
        except Declined as reason:
            faults.note("the replay of the failing step", reason)
            return None
        result = self._attempt(job, "Replaying the failing step on CPU")[1]
        if result.outcome.finding and (origin := result.outcome.finding.origin):
            for step in filter(None, [*origin.trail, origin.first_non_finite]):
                step.step = None  # it was counted from the start of this step, not of the cell
        return result if result.outcome.finding or result.outcome.kind in _FINAL else None

    def _fuller(self, first: ReplayResult, runs: int) -> ReplayResult | None:
        """A short cell is traced from its top, to see what happened before the step."""
        if runs > _SHORT_RUNS or self.inputs.cell_seconds > _SHORT_SECONDS or self.inputs.before_cell is None:
            return None
        self.limits = replace(self.limits, deadline=min(self.limits.deadline, time.monotonic() + _FULLER_SECONDS))
        try:
            job = self.inputs.cell_job(self.expected, self.limits)
        except Declined as reason:
            faults.note("tracing from the top of the cell", reason)
            return None
        again = self._traced(job, first)
        same_run = again.outcome.finding and self.expected and again.outcome.finding.runs == self.expected.runs
        return again if again.start == "cell" and same_run else None

    def _from_top(self) -> tuple[Job | None, ReplayResult]:
        needed = pace.least_seconds(self.expected, self.inputs.trained_bytes)
        if self.limits.unasked and needed > self.limits.deadline - time.monotonic():
            detail = f"No replay was started, as it would take more than {pace.duration(needed)}. {_ASK}"
            return None, ReplayResult(Outcome("declined", detail=detail))
        try:
            job = self.inputs.cell_job(self.expected, self.limits)
        except Declined as reason:
            return None, ReplayResult(Outcome("error", detail=str(reason)))
        return self._from_snapshot(job) if job.archives else self._from_history(job)

    def _from_snapshot(self, job: Job) -> tuple[Job, ReplayResult]:
        job, result = self._attempt(job, "Replaying on CPU")
        target = CellTarget(self.inputs.cell)
        for _ in range(_MAX_REBUILDS):
            rebuilt = tuple(sorted({*target.rebuilt, *result.outcome.lacking}))
            earlier = cells_behind(rebuilt, self.inputs.history, rebuilt) if rebuilt != target.rebuilt else []
            if not any(cell.usage.may_bind & set(rebuilt) for cell in earlier):
                break
            target = CellTarget(target.cell, tuple(earlier), rebuilt)
            title = f"Rebuilding {', '.join(rebuilt)} from earlier cells"
            job, result = self._attempt(replace(job, target=target), title)
        return job, result

    def _from_history(self, job: Job) -> tuple[Job, ReplayResult]:
        cell, history = self.inputs.cell, self.inputs.history
        needed = CellTarget(cell, tuple(with_dependencies([cell], history)))
        job, result = self._attempt(replace(job, target=needed), "Replaying on CPU from the cell history")
        recent = [each for each in history if each.usage.reads][-_LOOKED_BACK:]
        wider = CellTarget(cell, tuple(with_dependencies([*recent, cell], history)))
        if result.outcome.kind == "passed" and wider != needed:
            return self._attempt(replace(job, target=wider), "Replaying the cells just before it too")
        return job, result

    def _traced(self, job: Job, first: ReplayResult) -> ReplayResult:
        """Runs the cell again with the tracer on throughout. If that fails, the first result stands."""
        assert isinstance(job.target, CellTarget)
        job = replace(job, target=replace(job.target, trace_all=True))
        again = self._attempt(job, "Tracing where the value came from")[1]
        if job.expected and is_same_call(job.expected, again.outcome):
            return replace(again, seconds=first.seconds)
        detail = "A second, slower run to trace the value did not finish."
        return replace(first, outcome=replace(first.outcome, detail=detail))

    def _attempt(self, job: Job, title: str) -> tuple[Job, ReplayResult]:
        """Importing all that the notebook did can be slow, so it is kept for when the cell fails without it."""
        result = self._run_worker(job, title)
        if result.outcome.unexplained and not job.imports and (imports := imports_of(self.inputs.history)):
            job = replace(job, imports=imports)
            result = self._run_worker(job, f"{title}, with all of the notebook's imports")
        return job, result

    def _run_worker(self, job: Job, title: str) -> ReplayResult:
        earlier = job.target.earlier if isinstance(job.target, CellTarget) else ()
        if earlier:
            title += f" ({', '.join(cell.place for cell in earlier)})"
        progress, runs = "starting Python", (job.expected.runs if job.expected else None) or 0
        speed = pace.Pace(runs, self.limits.deadline)

        def on_message(message: Message) -> Outcome | None:
            nonlocal progress
            progress = message.progress or progress
            self.on_progress(f"{title}: {progress}")
            if message.runs and (needed := speed.hopeless(message.runs)):
                detail = f"At its pace it would take about {pace.duration(needed)} to reach the failure."
                return Outcome("timed_out", detail=detail)
            return None

        with self.inputs.worker_folder() as scratch:
            outcome = process.run(job, scratch, self.limits, on_message)
            saved = scratch / VALUES
            values = torch.load(saved, weights_only=True) if outcome.finding and saved.exists() else None
        if outcome.kind == "timed_out":
            outcome.detail = " ".join(
                filter(None, [outcome.detail, _ASK if self.limits.unasked else process.MORE_TIME])
            )
        cells = [cell.count for cell in earlier if cell.count is not None]
        start: Literal["cell", "step"] = "step" if isinstance(job.target, StepTarget) else "cell"
        return ReplayResult(outcome, time.monotonic() - self._began, start, cells, values)


def _starts_before_the_step(outcome: Outcome) -> bool:
    """Whether the value came from something that the cell itself had made or changed by then, such as NaN weights."""
    origin = outcome.finding.origin if outcome.finding else None
    if outcome.finding is None or origin is None or origin.batch_field is not None or not outcome.from_data:
        return False
    if any(isinstance(value, str) for value in outcome.finding.bad_values) and origin.first_non_finite is None:
        return True
    from_python = origin.operators[:1] == ["aten::lift_fresh"]  # no replay sees further back than that
    return not outcome.holders and not from_python
