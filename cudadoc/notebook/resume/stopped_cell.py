"""A cell that a stop has ended, and the run of its rest, in which later stops are skipped in the same way."""

import copy
import traceback
from collections.abc import Callable
from typing import Any

from ...capture import errors
from ...capture.stops import Stops
from ...explain import diagnose
from ...explain.advice.facts.prevalence import Prevalence
from ...program.adapters import adapt
from ...program.source.cell import Cell
from ...report import Report, Skipped
from ...report.render.words import listed
from ...support import faults, interrupts, torch_internals, value_stack
from . import batch_loop, tally
from .batch_loop import BatchLoop
from .held import Refusal
from .places import is_progress_bar, places_of, wrapped
from .rest import Rest
from .since import StateAtStop

_NOT_SKIPPED = "_cudadoc_not_skipped"  # the attribute of a stop that says why a resume let it end the cell


def hold(stop: BaseException, cell: Cell) -> "StoppedCell | None":
    """Takes what it needs to go on with the cell that has just ended. None if it was in no loop. Raises Refusal."""
    if reason := vars(stop).pop(_NOT_SKIPPED, None):
        raise Refusal(reason)
    loop = batch_loop.find(places_of(stop, cell))
    if loop and not value_stack.is_supported():
        raise Refusal("cudadoc cannot read the state of a loop on this version of Python")
    return StoppedCell(stop, cell, loop) if loop else None


class StoppedCell:
    """A cell that can go on. It holds the loops' iterators and the variables of their frames, until it runs."""

    def __init__(self, stop: BaseException, cell: Cell, loop: BatchLoop) -> None:
        self.cell, self._where, self._gradients = cell, loop.where, batch_loop.gradients_of(loop)
        self._rest: Rest | None = Rest(loop, type(stop))
        self.state = StateAtStop(cell, loop.places)
        _require_no_half_gradients(self._gradients, self.state.weights)
        self._tally, self._batch = tally.Tally(), tally.failing_batch()
        self.why_not_skipped: str | None = None  # the later stop that ended its rest
        blocks = (part for place in loop.places for block in place.blocks for part in wrapped(block))
        self._shown = list({id(each): each for each in (*blocks, *self.state.objects)}.values())

    @property
    def skipped(self) -> list[Skipped]:
        return copy.deepcopy(self._tally.skipped)

    def require_rare(self, report: Report, prevalence: Prevalence | None) -> None:
        tally.require_rare(report, prevalence, self._batch)

    def require_unchanged(self) -> None:
        self.state.check(self._gradients.trains and not self._gradients.are_cleared_first)

    def run(self, report: Report, stops: Stops, namespace: dict[str, Any]) -> object:
        """Runs the cell to its end, and returns the value of its last line. Raises what the cell raises."""
        __tracebackhide__ = True
        assert self._rest and report.finding
        rest, self._rest = self._rest, None
        finding = copy.copy(report.finding)
        finding.runs = 0  # each cell counts afresh
        self._tally.add(self._where, self._gradients.trains, finding, self._batch)
        if names := self.state.put_back():
            print(f"cudadoc: the stopped cell goes on with its own {listed(names)}, which another cell had set.")
        with faults.may_fail("showing the progress bars"):
            _show_progress(self._shown)
        models = self.state.models
        del self.state, self._shown
        while True:
            try:
                return rest.run()
            except Exception as error:
                if not (following := self._after(error, stops, namespace, models)):
                    raise
                release_frames(error)
                rest = following

    def _after(self, error: Exception, stops: Stops, namespace: dict[str, Any], models: list[Any]) -> Rest | None:
        """Counts a later stop, and returns the rest after it. None if the error is to end the cell."""
        rest, found = None, stops.found.in_traceback(error)
        if not (found and errors.is_stop(error)):
            return None
        try:
            with interrupts.deferred(), faults.optional("skipping a batch"), torch_internals.DisableTorchFunction():
                try:
                    if loop := batch_loop.find(places_of(error, self.cell)):
                        following, gradients = Rest(loop, type(error)), batch_loop.gradients_of(loop)
                        _require_no_half_gradients(
                            gradients, lambda: [it for each in models for it in each.parameters()]
                        )
                        finding = diagnose.with_samples(found[1], found[0], namespace)
                        self._tally.add(loop.where, gradients.trains, finding, tally.failing_batch())
                        stops.found.forget_last()
                        rest = following
                except Refusal as refusal:
                    self.why_not_skipped = vars(error)[_NOT_SKIPPED] = str(refusal)
        except KeyboardInterrupt:
            if rest is None:
                raise
            rest.interrupt()
        return rest


def release_frames(stop: BaseException) -> None:
    """Frees the failing step's activations, which its traceback keeps."""
    traceback.clear_frames(stop.__traceback__)
    for frame, _ in traceback.walk_tb(stop.__traceback__):
        frame.f_locals  # noqa: B018  # before Python 3.13, a frame has a copy of its variables, which this empties


def _require_no_half_gradients(gradients: batch_loop.Gradients, weights: Callable[[], list[Any]]) -> None:
    is_open = gradients.has_added and not gradients.are_cleared_first
    if is_open and any(each.grad is not None and each.grad.any() for each in weights()):
        raise Refusal("the stopped batch has already added to the gradients, and the next step would apply them")


def _show_progress(objects: list[Any]) -> None:
    """Shows the stopped cell's progress bars in the running one too."""
    from IPython.display import display

    for each in objects:
        adapt(each).show_progress_again()
        if is_progress_bar(each) and hasattr(each, "last_print_t") and (each.total is None or each.n < each.total):
            each.unpause()
            if hasattr(each, "container"):
                display(each.container)
