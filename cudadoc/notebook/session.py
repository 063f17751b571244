"""The session: takes a snapshot before each cell, and looks at the GPU after it."""

import ast
import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from .. import sandbox
from ..capture import context
from ..capture.watcher import Watcher
from ..explain import diagnose
from ..explain.diagnose import Diagnosis
from ..explain.samples import tracking
from ..program.source import frames, history
from ..program.source.cell import Cell
from ..program.stale import StaleWatch
from ..report import latest
from ..report.render import reminder
from ..report.render.outline import is_warning
from ..report.render.safe import one_line
from ..support import faults, interrupts, torch_internals
from ..support.interrupts import Deferral
from . import stream_tap
from .failure import Failure
from .history import HistoryFeed
from .options import CudaDoc
from .resume import held
from .state import NotebookState

_SAVE_SECONDS, _SAVE_AFTER_INTERRUPT = 120, 1  # how long a cell waits, so that its report can say what was saved
_NO_LOOP = "It goes on only after the newest stopped call, and only if that ended a cell inside a loop over batches."


class Session:
    def __init__(self, shell: Any, options: CudaDoc) -> None:
        self._shell, self.options = shell, options
        self.failure: Failure | None = None
        self.state = NotebookState(shell, options)
        self.lost = self.guards_this_cell = False
        self._resumed: Cell | None = None  # the stopped cell whose rest the running one has taken up
        self._told_fault = self._told_unsupported = False
        self._began = 0.0
        self._history = HistoryFeed(shell)
        self._stale = StaleWatch(shell.user_ns)
        self._watcher = Watcher(self.state.key, self.options.record, self.options.guard)
        tracking.install()
        held.install()
        self.options.observe(self._switch, ["record", "guard", "protect", "native"])
        self._switch()

    def close(self) -> None:
        self.options.unobserve_all()
        if self.failure:
            self.failure.close()
        self._history.close()
        self.state.close()
        tracking.remove()
        held.remove()
        self._watcher.close()

    def describe(self) -> list[str]:
        lost = ["The GPU is lost until the kernel restarts.", *self._watcher.limitations]
        lines = [*(lost if self.lost else self._watcher.describe()), sandbox.describe(), *self.state.describe()]
        if lacking := torch_internals.lacking():
            lines.append(f"Some features are off, since torch {torch.__version__} lacks {', '.join(lacking)}.")
        return lines + [f"cudadoc met a fault of its own in {fault}" for fault in faults.recent()]

    def restore(self, names: list[str], overwrite: bool, earlier: bool) -> str:
        if self.lost:
            return "cudadoc: the GPU is still unusable. Restart the kernel, then run %load_ext cudadoc and this again."
        return self.state.restore(names, overwrite, earlier)

    def resume(self) -> None:
        """Goes on with the stopped cell, or says why not. Raises what that cell raises."""
        __tracebackhide__ = True
        failure = None if self.lost else self.failure
        with self._harmless():
            if failure:
                failure.review_offer()
        if not (failure and failure.offer and (status := failure.report.resume)):
            reason = "The GPU is lost: restart the kernel, and run %cudadoc restore." if self.lost else _NO_LOOP
            print(f"cudadoc: there is nothing to resume. {reason}")
        elif status.state == "refused":
            failure.tell("refusal", "advice", "rerun")
        elif status.state != "offered" or threading.current_thread() is not threading.main_thread():
            print("cudadoc: a stopped cell can be resumed once, from another cell.")
        else:
            self._resumed, latest.report = failure.offer.cell, failure.report
            self.guards_this_cell |= "cudadebug" in self._resumed.magics
            self._switch()
            self._watcher.stop_at_nan("--nan" in self._resumed.debug_flags)
            failure.resume(self._watcher.stops)
            self._resumed.failed, self._resumed.failed_line, self._resumed = False, None, None
            failure.tell_repair()

    def run_guarded(self, cell: str, stop_at_nan: bool) -> None:
        before, self.guards_this_cell = self.guards_this_cell, True
        self._switch()
        self._watcher.stop_at_nan(stop_at_nan)
        try:
            self._shell.run_cell(cell)
        finally:
            self.guards_this_cell = before
            self._switch()
            self._watcher.stop_at_nan(False)

    def look_back(self, in_a_cell: bool) -> None:
        """Reports what failed before cudadoc was loaded: in this kernel, or in the one that died before it."""
        with interrupts.deferred() as deferral, self._harmless():
            if fatal := context.failure():
                raised, cell = self._history.last_error()
                if not _is_from_dead_gpu(raised):
                    raised, cell = None, None
                earlier = [each for each in history.typed()[: -1 if in_a_cell else None] if each.usage.reads]
                self.lost = True
                known = latest.report  # from before %reload_ext
                found = Diagnosis(known) if known and known.context == "lost" else diagnose.lost(None, fatal, raised)
                self._report([found], cell or next(reversed(earlier), None), deferral)
                return
            if recovered := diagnose.recovered(self.state.key):
                self._report([recovered], None, deferral)
            if in_a_cell and history.typed():  # the rest of this cell may fail
                cell = self._history.running = history.typed()[-1]
                self._began, self.guards_this_cell = time.monotonic(), "cudadebug" in cell.magics
                self._switch()

    def _switch(self, _: object = None) -> None:
        self._watcher.native.allowed = self.options.native
        self._watcher.switch(self.options.record, self.options.guard or self.guards_this_cell, self.options.protect)
        if self._watcher.unsupported and not self._told_unsupported:
            self._told_unsupported = True
            print(f"cudadoc: {self._watcher.limitations[0]} It can still notice a failure.", file=sys.stderr)

    def before_cell(self, info: Any) -> None:
        if self._history.running:  # an interrupt kept IPython from saying that the last cell had ended
            self.after_cell(None)
        try:
            with interrupts.deferred() as deferral, self._harmless():
                cell = self._history.begin(info.raw_cell, getattr(info, "cell_id", None))
                self.guards_this_cell = "cudadebug" in cell.magics
                self._switch()
                self._watcher.begin()
                self._watcher.stop_at_nan("--nan" in cell.debug_flags and cell.is_python)
                if self.failure and self.failure.offer:
                    self.failure.offer.before_cell(cell)
                guarded = self.guards_this_cell or self.options.guard
                if not self.lost and not deferral.interrupted:
                    deferral.attempt(lambda: self.state.before_cell(cell, guarded))
                    deferral.attempt(lambda: self._warn_of_stale(cell))
            deferral.raise_if_interrupted()
        except KeyboardInterrupt:  # IPython would swallow it, and run the cell
            self._shell.ast_transformers.append(_Interrupt())
        self._began = time.monotonic()

    def _warn_of_stale(self, cell: Cell) -> None:
        if (warnings := self._stale.before(cell)) is not None and self.failure:
            self.failure.note_stale(list(warnings))
            sys.stderr.writelines(warnings.values())

    def after_cell(self, result: Any) -> None:
        try:
            with interrupts.deferred() as deferral:
                self._finish_cell(getattr(result, "error_in_exec", None), deferral)
            deferral.raise_if_interrupted()
        except KeyboardInterrupt as interrupt:  # IPython would swallow it, and run the cells that are queued
            if self._history.running:  # it came before it could be deferred
                self.after_cell(result)
            if result is not None and result.success:
                result.error_in_exec = interrupt.with_traceback(None)

    def _finish_cell(self, raised: BaseException | None, deferral: Deferral) -> None:
        seconds, cell, shown = time.monotonic() - self._began, self._history.running, self._history.shown_error()
        self._shell.ast_transformers[:] = [t for t in self._shell.ast_transformers if not isinstance(t, _Interrupt)]
        if self._resumed:  # what has happened is that cell's doing
            cell, seconds = self._resumed, self._resumed.seconds + seconds
        self._history.running, self._resumed, self.guards_this_cell = None, None, False
        with self._harmless():
            self._watcher.stop_at_nan(False)
            self._switch()
            if cell:
                cell.failed, cell.seconds = raised is not None, seconds
                cell.failed_line = frames.line_in(cell, raised)
            if self.failure and not self.lost:
                self.failure.review_offer(raised)
            if not self.lost:
                self._examine(cell, raised, shown, deferral)
            elif self.failure and _is_from_dead_gpu(raised):
                print(reminder(self.failure.report), file=sys.stderr)
        with self._harmless():
            tracking.release()
            held.release()
            self.state.after_cell(self.lost)

    def _examine(
        self, cell: Cell | None, raised: BaseException | None, shown: BaseException | None, deferral: Deferral
    ) -> None:
        """Reports what failed in the cell. `shown` is an error that a magic such as %run showed and did not raise."""
        error = raised or shown
        if isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if fatal := context.failure():
            self.lost = True
            diagnoses = [diagnose.lost(self._watcher, fatal, error, self._shell.user_ns, stream_tap.kernel_text)]
        else:
            self._watcher.all_well()
            diagnoses = diagnose.alive(self._watcher, error)
        offer = self.failure and self.failure.report.resume
        if len(diagnoses) == 1 and diagnoses[0].is_pytorchs_own and offer and offer.state == "offered":
            self._report_aside(diagnoses[0], deferral)
        elif diagnoses:
            # IPython shows, and then swallows, an interrupt that comes while it draws a traceback.
            deferral.interrupted |= any(isinstance(each, KeyboardInterrupt) for each in (raised, shown))
            ending = raised or (shown if cell and "time" in cell.magics else None)  # IPython 7's %%time only shows it
            failure = self._report(diagnoses, cell, deferral, ending)
            if cell and ending and not self.lost and not is_warning(failure.report):
                failure.note_stale(self._stale.note_stop(cell))
            is_short = cell is not None and cell.seconds <= self.options.auto_replay_seconds
            finding = failure.report.finding
            was_stopped = finding and finding.evidence in ("protected", "raised") and not finding.unchecked
            ended_the_cell = self.lost or (raised is not None and was_stopped)
            if finding and finding.is_nan_stop and not deferral.interrupted:
                deferral.attempt(failure.trace_nan)
            elif self.options.auto_replay and is_short and ended_the_cell and not deferral.interrupted:
                deferral.attempt(failure.work_unasked)
        elif raised is not None and self._watcher.forked and (found := diagnose.recovered(self.state.key)):
            self._report([found], None, deferral)  # from a child process, such as accelerate's notebook_launcher's

    def _report_aside(self, diagnosis: Diagnosis, deferral: Deferral) -> None:
        """Shows a report that has no buttons, so that a slip while looking into a stop does not end its offer."""
        with contextlib.closing(Failure(self._shell, self.options, self.state, diagnosis.report, None, [])) as aside:
            latest.report = aside.report
            aside.show()
            aside.investigate(diagnosis, deferral)

    def _report(
        self, diagnoses: list[Diagnosis], cell: Cell | None, deferral: Deferral, raised: BaseException | None = None
    ) -> Failure:
        """Stores the state and shows each bare finding, then adds what takes time. Returns the last failure."""
        earlier, saved = self.failure, None
        if earlier:
            earlier.stop()
        if not (is_warning(diagnoses[-1].report) or diagnoses[-1].is_pytorchs_own):
            with faults.optional("saving the variables"):
                saved = self.state.save(cell, self.lost)
        before = history.before(cell) if cell else []
        failures = [Failure(self._shell, self.options, self.state, each.report, cell, before) for each in diagnoses]
        self.failure = failure = failures[-1]
        latest.report = failure.report
        for each in failures:
            each.show()
        self._watcher.reported()
        if earlier:
            earlier.close()
        failure.keep(saved, cell.seconds if cell else 0)
        for each, diagnosis in zip(failures, diagnoses, strict=True):
            each.investigate(diagnosis, deferral, raised if each is failure else None)
        for each in failures[:-1]:
            each.close()
        deferral.attempt(lambda: failure.keep_step(raised))
        if saved and self.lost:  # while the GPU is usable, nobody has to wait for the file
            patience = _SAVE_AFTER_INTERRUPT if deferral.interrupted else _SAVE_SECONDS
            deferral.attempt(lambda: failure.wait_for_state(saved, patience))
        return failure

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """Records any fault of cudadoc's, which must neither stop the user's cell nor bury their error."""
        try:
            with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
                yield
        except Exception as fault:
            if not context.is_fatal(fault):  # the end of the cell deals with that
                faults.record("the hook", fault)
                if not self._told_fault:
                    self._told_fault = True
                    summary = one_line(faults.summary(fault))
                    print(f"cudadoc met a fault of its own, and goes on: {summary}", file=sys.stderr)


class _Interrupt(ast.NodeTransformer):
    """Replaces the code of a cell that was interrupted before it began."""

    def visit_Module(self, node: ast.Module) -> ast.Module:
        return ast.parse("raise KeyboardInterrupt")


def _is_from_dead_gpu(raised: BaseException | None) -> bool:
    return any(map(context.is_fatal, faults.chain(raised)))
