"""The offer to resume one failure's cell: whether it stands, when it lapses, and what came of it."""

import ast
import sys
from collections.abc import Callable
from typing import Any

from ...capture import errors
from ...capture.stops import Stops
from ...explain.advice import Advisor
from ...program.source import history
from ...program.source.cell import Cell
from ...program.source.nodes import assignments
from ...report import Report, Resume
from ...support import value_stack
from . import batch_loop
from .held import Refusal
from .places import places_of
from .stopped_cell import NOT_SKIPPED, StoppedCell, release_frames
from .tally import Tally, TooEarlyToTell, require_rare


class ResumeOffer:
    """Holds the stopped cell for as long as it may go on. Make it as that cell ends, once its samples are known."""

    def __init__(self, stop: BaseException, cell: Cell, advisor: Advisor) -> None:
        self.cell, self._advisor, self._stop_id, self._tally = cell, advisor, id(stop), Tally()
        self._stopped: StoppedCell | None = None
        self._settled: Resume | None = None  # once nothing is held
        self._change: str | None = None  # by another cell, which one more may undo
        try:
            if reason := vars(stop).pop(NOT_SKIPPED, None):
                raise Refusal(reason)
            if not errors.is_stop(stop):
                raise Refusal(f"the program or a library turned the stop into another error, {type(stop).__name__}")
            if isinstance(stop, errors.NonFiniteError):
                raise Refusal("a step that gives NaN or inf is not skipped, since the code or the weights may cause it")
            if loop := batch_loop.find(places_of(stop, cell)):
                if not value_stack.is_supported():
                    raise Refusal("cudadoc cannot read the state of a loop on this version of Python")
                self._stopped = StoppedCell(stop, cell, loop, self._tally)
        except Refusal as refusal:
            self._settled = Resume("refused", str(refusal))

    def status(self, report: Report) -> Resume | None:
        """Returns what the report is to say. None if the cell was in no loop."""
        if (stopped := self._stopped) is None:
            return self._settled
        try:
            self._tally.expected_share = require_rare(report, self._advisor.prevalence, stopped.batch)
        except TooEarlyToTell as refusal:
            return Resume("refused", str(refusal))
        except Refusal as refusal:
            return self.withdraw(str(refusal))
        return Resume("refused", self._change) if self._change else Resume("offered")

    def withdraw(self, reason: str) -> Resume | None:
        """Lets go of the workers, the batch and all else that is still held."""
        if self._stopped:
            self._stopped, self._settled = None, Resume("refused", reason)
        return self._settled

    def before_cell(self, cell: Cell) -> None:
        """Lets go before a new run of the cell, or one that drops what it needs and may go on to free memory."""
        if self._stopped is None:
            return
        state, assigned = self._stopped.state, (pair for node in cell.tree.body for pair in assignments(node))
        emptied = {ast.unparse(target) for target, value in assigned if ast.unparse(value) == "None"}
        if history.is_run_of(self.cell, cell):
            self.withdraw("the cell has been run again")
        elif names := (cell.usage.deletes & state.needed_variables()) | (emptied & state.model_variables().keys()):
            self.withdraw(f"`{min(names)}` has been deleted since the stop")

    def look_for_changes(self) -> None:
        """Notes what other cells have changed. Call it on the main thread."""
        if (stopped := self._stopped) is None:
            return
        stopped.state.forget_deleted()
        try:
            stopped.state.check(stopped.gradients.trains and not stopped.gradients.are_cleared_first)
            self._change = None
        except Refusal as refusal:
            self._change = str(refusal)
            if stopped.state.is_abandoned():
                self.withdraw(self._change)

    def run(self, report: Report, stops: Stops, namespace: dict[str, Any], on_start: Callable[[], None]) -> object:
        """Runs the rest of an offered cell, and returns the value of its last line. Raises what the cell raises."""
        __tracebackhide__ = True
        stopped = self._stopped
        assert stopped
        try:
            self._stopped, self._settled = None, Resume("running")
            on_start()
            if id(stop := getattr(sys, "last_value", None)) == self._stop_id and stop:
                release_frames(stop)
            value = stopped.run(report, stops, namespace)
        except BaseException as error:
            cause = error.__context__ if isinstance(error, SystemExit) else error  # Lightning exits at an interrupt
            how = "was interrupted" if isinstance(cause, KeyboardInterrupt) else f"ended in {type(error).__name__}"
            self._settled = Resume("ended", vars(error).get(NOT_SKIPPED) or f"it {how}", self._tally.skipped)
            raise
        self._settled = Resume("done", None, self._tally.skipped)
        return value
