"""One failure in a notebook: its newest report, and the replays and scans that its buttons start.

A report is never changed once it is shown. Each result makes a new one, which takes its place everywhere at once.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .. import sandbox
from ..capture import context, errors
from ..capture.evidence.verdict import Evidence
from ..explain import diagnose
from ..explain.diagnose import Diagnosis
from ..explain.origin.merging import add_replayed
from ..explain.samples import tracking
from ..program.source import frames
from ..program.source.cell import Cell
from ..report import Replay, Report, Scan, ScanState, latest
from ..report.render.safe import one_line
from ..rerun import merge, scanning
from ..rerun.inputs import Declined, ReplayInputs
from ..rerun.job import Outcome
from ..rerun.merge import ReplayResult
from ..rerun.process import Limits
from ..rerun.replay import Replayer
from ..snapshot import SavedState, Stopped
from ..support import faults, interrupts, memory, torch_internals
from ..support.interrupts import Deferral
from . import host, stop_requests
from .options import CudaDoc
from .state import NotebookState
from .view import ReportView

_UNASKED_SECONDS = 15


class _Request(NamedTuple):
    """How a replay or a scan was started."""

    stop: threading.Event
    unasked: bool = False
    has_button: bool = False  # it runs on a thread, so the Stop button ends it rather than an interrupt


class Failure:
    def __init__(
        self, shell: Any, options: CudaDoc, state: NotebookState, report: Report, cell: Cell | None, history: list[Cell]
    ) -> None:
        self.report = report
        self._shell, self._options = shell, options
        self._inputs = ReplayInputs(cell, history, shell.user_ns, state) if cell else None
        self._notes_without_finding = list(report.notes) if report.finding is None else []
        self._values: Any = None  # the whole bad argument, once a replay has met it
        self._view: ReportView | None = None
        self._busy = threading.Lock()
        self._stop = threading.Event()  # for the work that has been asked for since the last Stop

    def show(self) -> None:
        with interrupts.deferred():
            if self._view:
                self._view.close()
            on_replay = (lambda: self._clicked(self._replay)) if self._inputs else None
            on_scan = functools.partial(self._clicked, self._scan)
            self._view = ReportView(self._shell, self.report, on_replay=on_replay, on_scan=on_scan, on_stop=self.stop)
            self._view.show()

    def keep(self, before_cell: SavedState | None, seconds: float) -> None:
        """Takes what a replay from the top of the cell will need. Call it before any other cell runs."""
        if self._inputs:
            with faults.optional("noting the settings"):
                self._inputs.keep(before_cell, seconds)

    def investigate(self, diagnosis: Diagnosis, deferral: Deferral) -> None:
        """Adds the origin and the advice to the report that is on show, and then what the buttons can do."""
        with self._busy:
            if self._view and diagnosis.evidence and tracking.recent():
                self._view.busy("Looking for the sample.", stoppable=False)
            for report in diagnose.additions(diagnosis, self._shell.user_ns, deferral):
                self._publish(report)
            if self._inputs:
                self._inputs.loaders = tracking.recent()
                replay = Replay(detail=sandbox.warning()) if self.report.replay == Replay() else self.report.replay
                self._publish(replace(self._with_scan_offered(self.report), replay=replay))
            self._idle()

    def keep_step(self, raised: BaseException | None) -> None:
        """Saves the failing step for a replay. Call it after `investigate`, which learns the step's batch."""
        if self._inputs and self.report.context == "alive" and (stop := _stop_that_ended(self._inputs.cell, raised)):
            with faults.optional("saving the failing step"):
                self._inputs.keep_step(stop)

    def wait_for_state(self, saved: SavedState, seconds: float) -> None:
        """Adds what a restore will bring back, if the state is written within the time."""
        if saved.wait(seconds):
            notes = [*self.report.notes, *filter(None, [saved.problem])]
            self._publish(replace(self.report, restorable=saved.restorable, notes=notes))

    def replay_if_it_helps(self) -> None:
        """Replays unasked, but only if the value's origin is still open, and the system will guard the user's files."""
        origin = self.report.finding.origin if self.report.finding else None
        if not (origin and (origin.samples or origin.came_with or origin.made_at)) and sandbox.is_enforced():
            self._replay(_Request(self._stop, unasked=True))

    def replay(self) -> None:
        """Replays, and waits for the result. An interrupt is raised once the report says that it was stopped."""
        self._replay(_Request(self._stop))

    def scan(self) -> None:
        """Scans the dataset, and waits for the result. An interrupt is raised as in `replay`."""
        if self.report.scan is None:
            print("cudadoc: there is nothing to scan, since no DataLoader is known to supply the bad value.")
        else:
            self._scan(_Request(self._stop))

    def stop(self) -> None:
        """Tells every replay and scan that has been asked for to end. Any thread may call it."""
        stop, self._stop = self._stop, threading.Event()
        stop.set()

    def close(self) -> None:
        self.stop()
        with self._busy:
            if self._view:
                self._view.close()
            if self._inputs:
                self._inputs.close()

    def _clicked(self, work: Callable[[_Request], None]) -> None:
        # Only a Jupyter server's own front ends are known to draw what a thread sends.
        if self._view is None or "JPY_SESSION_NAME" not in os.environ or host.in_colab():
            with contextlib.suppress(KeyboardInterrupt):  # the report says that it was stopped, and no cell is running
                work(_Request(self._stop))
            return
        request, stack = _Request(self._stop, has_button=True), contextlib.ExitStack()
        stack.enter_context(stop_requests.listening(self._shell.kernel, self._is_stop_button, self.stop))
        self._view.busy("Preparing", stoppable=True)

        def run() -> None:
            with stack:
                work(request)

        threading.Thread(target=run, name="cudadoc-replay", daemon=True).start()

    def _is_stop_button(self, widget_id: str) -> bool:
        return self._view is not None and widget_id == self._view.stop_id

    def _replay(self, request: _Request) -> None:
        with self._working() as deferral:
            before = concluded = self.report

            def run() -> None:
                nonlocal concluded
                if self._inputs is None:
                    raise Declined("The cell ran in a process that is gone.")
                began = time.monotonic()
                on_progress = functools.partial(self._tell_progress, began=began, request=request)
                for result in Replayer(
                    self._inputs, before.finding, self._limits(began, request), on_progress
                ).replays():
                    concluded = self._with_replay(before, result)
                    self._publish(concluded)

            self._publish(replace(before, replay=Replay("running")))
            if (ending := _cut_short(run, deferral)) and concluded is before:
                concluded = merge.with_replay(before, ReplayResult(ending))
            self._publish(concluded)

    def _scan(self, request: _Request) -> None:
        with self._working() as deferral:
            before, scan, began = self.report, Scan(), time.monotonic()

            def note(so_far: Scan) -> None:
                nonlocal scan
                scan, total = so_far, "" if so_far.total is None else f" of {so_far.total:,}"
                text = f"Scanning the dataset: {scan.scanned:,}{total} samples read, {scan.offender_count:,} bad"
                self._tell_progress(text, began, request)

            def run() -> None:
                assert self._inputs and before.finding
                limits = self._limits(began, request)
                note(scanning.scan(self._inputs, before.finding, before.context == "alive", limits, note))

            self._publish(replace(before, scan=Scan("running")))
            if ending := _cut_short(run, deferral):
                state: ScanState = "cancelled" if ending.kind == "cancelled" else "failed"
                scan = replace(scan, state=state, detail=ending.detail)
            report = merge.with_scan(before, scan)
            self._publish(report if ending else self._advised(report))

    @contextlib.contextmanager
    def _working(self) -> Iterator[Deferral]:
        """Runs one replay or scan at a time, and defers interrupts so that the report never stays at "running"."""
        with self._busy, torch_internals.DisableTorchFunction(), interrupts.deferred() as deferral:
            try:
                yield deferral
            finally:
                if self._inputs:
                    self._inputs.tidy()
                self._idle()

    def _limits(self, began: float, request: _Request) -> Limits:
        if request.stop.is_set():
            raise Stopped
        options = self._options
        seconds = min(options.replay_seconds, _UNASKED_SECONDS) if request.unasked else options.replay_seconds
        most_bytes = None if options.replay_mb is None else options.replay_mb * memory.MB
        self._tell_progress("Preparing", began, request)
        return Limits(began + seconds, most_bytes, list(options.replay_allow), request.unasked, request.stop)

    def _tell_progress(self, text: str, began: float, request: _Request) -> None:
        if self._view:
            self._view.busy(f"{text} ({time.monotonic() - began:.0f} s)", request.has_button)

    def _with_replay(self, before: Report, result: ReplayResult) -> Report:
        """The new report is nobody else's yet, so the origin and the advice can be added in place."""
        report, outcome = merge.with_replay(before, result, self._notes_without_finding), result.outcome
        if not (outcome.finding and report.finding and self._inputs and report.replay.state == "reproduced"):
            return report
        with faults.optional("the origin"):
            cells, goes_on = [*self._inputs.history, self._inputs.cell], outcome.from_data or not outcome.traced
            add_replayed(report.finding, outcome.finding.origin, outcome.holders, goes_on, cells, self._shell.user_ns)
        if outcome.finding.bad_positions == report.finding.bad_positions and not report.replay.detail:
            self._values = result.values
        return self._advised(self._with_scan_offered(report))

    def _with_scan_offered(self, report: Report) -> Report:
        if report.scan is None and self._inputs and self._inputs.can_scan(report.finding):
            return replace(report, scan=Scan())
        return report

    def _advised(self, report: Report) -> Report:
        if report.finding:
            diagnose.add_advice(report, Evidence(report.finding, self._values), self._shell.user_ns)
        return report

    def _publish(self, report: Report) -> None:
        with interrupts.deferred():
            is_new = report != self.report
            if latest.report is self.report:
                latest.report = report
            self.report = report
            if self._view and is_new:
                with faults.optional("updating the report"):
                    self._view.update(report)

    def _idle(self) -> None:
        if self._view:
            with faults.optional("updating the buttons"):
                self._view.idle()


def _stop_that_ended(cell: Cell, raised: BaseException | None) -> BaseException | None:
    """IPython 7's `%%time` shows the exception itself, and raises nothing."""
    error = raised or getattr(sys, "last_value", None)
    if not any(map(errors.is_stop, context.chain(error))):
        return None
    return error if raised or ("time" in cell.magics and _began_in(cell, error)) else None


def _began_in(cell: Cell, error: Any) -> bool:
    first = next((frame for frame, _ in traceback.walk_tb(error.__traceback__) if frames.is_users(frame)), None)
    return first is not None and frames.site_of(first).cell == cell.count


def _cut_short(work: Callable[[], None], deferral: Deferral) -> Outcome | None:
    """Runs a replay or a scan, and returns what kept it from its end, if anything did."""
    try:
        return None if deferral.attempt(work) else Outcome("cancelled")
    except Stopped:
        return Outcome("cancelled")
    except Declined as reason:
        return Outcome("error", detail=str(reason))
    except Exception as error:
        faults.record("the replay", error)
        return Outcome("error", detail=one_line(f"cudadoc met a fault of its own: {error!r}", 300))
