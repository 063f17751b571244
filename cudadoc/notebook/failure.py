"""One failure in a notebook: the stages of its report, and the buttons that start a replay or a scan.

A report is never changed once it is shown. Each result makes a new one, which takes its place everywhere at once.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .. import sandbox
from ..capture import errors
from ..capture.stops import Stops
from ..explain import diagnose
from ..explain.diagnose import Diagnosis
from ..explain.samples import tracking
from ..program.source.cell import Cell
from ..report import Replay, Report, latest
from ..report.render.blocks import Section
from ..report.render.outline import outline
from ..report.render.text import sections_text
from ..rerun.inputs import ReplayInputs
from ..rerun.process import Request
from ..rerun.replay import replay
from ..rerun.scanning import scan
from ..rerun.trials import Trials, are_short
from ..snapshot import SavedState
from ..support import faults, interrupts, memory, torch_internals
from ..support.interrupts import Deferral
from . import stop_requests
from .options import CudaDoc
from .resume.offer import ResumeOffer
from .state import NotebookState, in_colab
from .view import ReportView

_Work = Callable[[ReplayInputs, Request], None]
_UNASKED_SECONDS, _AFTER_RESUME_SECONDS = 15, 60
_SAVED = "The variables from before the cell are saved. After a restart, run `%cudadoc restore`."


class Failure:
    """Holds the newest report of a failure. `cell` is None if it ran in a process that is gone."""

    def __init__(
        self, shell: Any, options: CudaDoc, state: NotebookState, report: Report, cell: Cell | None, history: list[Cell]
    ) -> None:
        self.report = report
        self._shell, self._options, self._state, self._cell = shell, options, state, cell
        self._inputs = ReplayInputs(cell or Cell(""), history, shell.user_ns, state.take_for_scan)
        self._inputs.notes_on_no_finding = [] if report.finding else list(report.notes)
        on_replay = functools.partial(self._clicked, replay) if cell else None
        on_scan = functools.partial(self._clicked, scan)
        self._view = ReportView(shell, report, on_replay=on_replay, on_scan=on_scan, on_stop=self.stop)
        self.offer: ResumeOffer | None = None  # set once the report has its advice
        self._stale = report.stale  # kept apart, since a replay on a thread goes on from an older report
        self._busy = threading.Lock()
        self._stop = threading.Event()  # for the work that has been asked for since the last Stop
        self._listening = contextlib.ExitStack()  # for Stop, from the first work on a thread

    def show(self) -> None:
        """Shows the report in the running cell, and moves its buttons there."""
        self._view.show()

    def keep(self, before_cell: SavedState | None, seconds: float) -> None:
        """Takes what a replay from the top of the cell will need. Call it before any other cell runs."""
        self._inputs.keep(before_cell, seconds)

    def investigate(self, diagnosis: Diagnosis, deferral: Deferral, raised: BaseException | None = None) -> None:
        """Adds the origin and the advice to the report that is on show, and then what the buttons can do."""
        with self._busy:
            if diagnosis.evidence and tracking.recent():
                self._view.busy("Looking for the sample.", stoppable=False)
            for report in diagnose.additions(diagnosis, self._shell.user_ns, deferral, self._inputs.advisor):
                self._publish(report)
            if self._cell and raised and self._is_stop(raised):
                with faults.optional("holding the cell for a resume"):
                    self.offer = ResumeOffer(raised, self._cell, self._inputs.advisor)
            if self._cell:
                self._inputs.loaders = tracking.recent()
                status = Replay(detail=sandbox.warning()) if self.report.replay == Replay() else self.report.replay
                self._publish(replace(self._inputs.offer_scan(self.report), replay=status))
            self._view.idle()

    def keep_step(self, raised: BaseException | None) -> None:
        """Saves the failing step for a replay. Call it after `investigate`, which learns the step's batch."""
        is_pytorchs_own = self.report.finding and self.report.finding.evidence == "raised"
        if self._cell and raised and (is_pytorchs_own or self._is_stop(raised)):
            with faults.optional("saving the failing step"):
                self._inputs.keep_step(raised, self._state.take_at_stop)

    def wait_for_state(self, saved: SavedState, seconds: float) -> None:
        """Adds what a restore will bring back, if the state is written within the time."""
        if saved.wait(seconds):
            note = saved.problem or (None if sandbox.is_enforced() else _SAVED)  # no trial load says what comes back
            notes = [*self.report.notes, *filter(None, [note])]
            self._publish(replace(self.report, restorable=saved.restorable, notes=notes))

    @property
    def is_saved(self) -> bool:
        """Says whether the variables from before the cell are on disk, for a restore."""
        return bool((saved := self._inputs.before_cell) and saved.wait(0) and not saved.problem)

    def work_unasked(self) -> None:
        """Replays if the value's origin is still open, and tries short fixes, if the system guards the user's files."""
        if not sandbox.is_enforced():
            return
        origin = self.report.finding.origin if self.report.finding else None
        if not (origin and (origin.samples or origin.came_with or origin.made_at)):
            self._run([replay], self._stop, unasked=True)
        if self.report.replay.state != "timed_out" and are_short(self._inputs, self._options.auto_replay_seconds):
            self._start([], unasked=True)

    def trace_nan(self) -> None:
        """Replays a stop of `%%cudadebug --nan` and waits, if the system guards the user's files."""
        if sandbox.is_enforced():
            self._run([replay], self._stop)

    def replay(self) -> None:
        """Replays, tries the fixes, and waits. An interrupt is raised once the report says that it was stopped."""
        self._run([replay, Trials(self._inputs).run], self._stop)

    def scan(self) -> None:
        """Scans the dataset, and waits for the result. An interrupt is raised as in `replay`."""
        if self.report.scan is None:
            print("cudadoc: there is nothing to scan, since no DataLoader or array is known to supply the bad value.")
        else:
            self._run([scan, Trials(self._inputs).run], self._stop)

    def review_offer(self, raised: BaseException | None = None) -> None:
        """Brings the offer to resume up to date, after another cell. Call it on the main thread."""
        if self.offer:
            if isinstance(raised, torch.OutOfMemoryError):  # the model may be in no variable that the user could delete
                self.offer.withdraw("another cell ran out of GPU memory, so what was held for it has been freed")
            self.offer.look_for_changes()
            self._publish(self.report, redraw=False)

    def resume(self, stops: Stops) -> None:
        """Runs the rest of the cell, whose offer stands, and prints the account. Raises what the cell raises."""
        __tracebackhide__ = True
        assert self.offer
        try:
            value = self.offer.run(self.report, stops, self._shell.user_ns, lambda: self._publish(self.report))
            self._shell.displayhook(value)
        finally:
            self._publish(self.report)
            self.tell("resume")

    def tell_repair(self) -> None:
        """Ends the account of a resume with the line that repairs the data, which is tried first if it has not been."""
        try:
            if sandbox.is_enforced():
                self._run([Trials(self._inputs).run], self._stop, seconds=_AFTER_RESUME_SECONDS)
        finally:
            self.tell("advice", "rerun")

    def tell(self, *names: str) -> None:
        """Prints these sections of the report."""
        sections = {it.name: Section(it.name, "" if it.folded else it.title, it.blocks) for it in outline(self.report)}
        print("\n" + sections_text("", [sections[name] for name in names if name in sections]), flush=True)

    def note_stale(self, names: list[str]) -> None:
        """Lists the outdated variables in the report."""
        self._stale = names
        self._publish(self.report, redraw=False)

    def stop(self) -> None:
        """Tells every replay and scan that has been asked for to end. Any thread may call it."""
        stop, self._stop = self._stop, threading.Event()
        stop.set()

    def close(self) -> None:
        """Ends what is running, removes the buttons, and deletes the files that were kept for a replay."""
        self.stop()
        if self.offer:
            self.offer.withdraw("another failure has followed, or cudadoc was unloaded")
        with self._busy:
            self._view.close()
            self._listening.close()
            self._inputs.close()

    def _is_stop(self, raised: BaseException) -> bool:
        return self.report.context == "alive" and any(map(errors.is_stop, faults.chain(raised)))

    def _clicked(self, work: _Work) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # the report says that it was stopped, and no cell is running
            self._start([work])

    def _start(self, works: list[_Work], unasked: bool = False) -> None:
        """Runs the works and then trials, on a thread under a Jupyter server. Others may not draw what that sends."""
        stop, trials = self._stop, Trials(self._inputs)
        if "JPY_SESSION_NAME" not in os.environ or in_colab():
            return self._run([*works, trials.run], stop, unasked)
        with faults.optional("saving the variables for a trial"), torch_internals.DisableTorchFunction():
            trials.prepare(self.report)
        self._listening.close()
        self._listening.enter_context(stop_requests.listening(self._shell.kernel, self._view.is_stop_button, self.stop))
        self._view.busy("Preparing", stoppable=True)
        run = functools.partial(self._run, [*works, trials.run], stop, unasked, on_thread=True)
        threading.Thread(target=run, name="cudadoc-replay", daemon=True).start()

    def _run(
        self,
        works: list[_Work],
        stop: threading.Event,
        unasked: bool = False,
        on_thread: bool = False,
        seconds: float = math.inf,
    ) -> None:
        """Runs one work at a time, and defers interrupts so that the report never stays at "running"."""
        options = self._options
        seconds = min(options.replay_seconds, _UNASKED_SECONDS if unasked else seconds)
        most_bytes = None if options.replay_mb is None else options.replay_mb * memory.MB
        allow, progress = list(options.replay_allow), functools.partial(self._view.busy, stoppable=on_thread)
        with self._busy, torch_internals.DisableTorchFunction(), interrupts.deferred() as deferral:
            terms = seconds, most_bytes, allow, unasked, stop, deferral
            try:
                for work in works:
                    work(self._inputs, Request(self.report, *terms, self._publish, progress))
            finally:
                self._inputs.tidy()
                self._view.idle()

    def _publish(self, report: Report, redraw: bool = True) -> None:
        """Makes this the failure's report: on the page, and for `cudadoc.last_report()`."""
        with interrupts.deferred():
            if self.offer and (resume := self.offer.status(report)) != report.resume:  # a replay began with an old one
                report = replace(report, resume=resume)
            report = report if report.stale == self._stale else replace(report, stale=self._stale)
            if latest.report is self.report:
                latest.report = report
            self.report, earlier = report, self.report
            if report != earlier:
                with faults.optional("updating the report"):
                    self._view.update(report, redraw)
