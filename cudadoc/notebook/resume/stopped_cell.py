"""A cell that a stop has ended, and the run of its rest, in which later stops are skipped in the same way."""

import copy
import traceback
from typing import Any

from torch import Tensor, nn

from ...capture import errors
from ...capture.stops import Stops
from ...explain import diagnose
from ...explain.advice.facts.prevalence import Prevalence
from ...program.adapters import adapt
from ...program.objects import peek
from ...program.source.cell import Cell
from ...report import Report, Skipped
from ...support import faults, interrupts, torch_internals, value_stack
from . import batch_loop, tally
from .held import Refusal
from .places import is_progress_bar, places_of, wrapped
from .rest import Rest
from .since import StateAtStop
from .stopped_pass import Gradients, StoppedPass

_NOT_SKIPPED = "_cudadoc_not_skipped"  # the attribute of a stop that says why a resume let it end the cell


def hold(stop: BaseException, cell: Cell) -> "StoppedCell | None":
    """Takes what it needs to go on with the cell that has just ended. None if it was in no loop. Raises Refusal."""
    if reason := vars(stop).pop(_NOT_SKIPPED, None):
        raise Refusal(reason)
    if not errors.is_stop(stop):
        raise Refusal(f"the program or a library turned the stop into another error, {type(stop).__name__}")
    if isinstance(stop, errors.NonFiniteError):
        raise Refusal("a step that gives NaN or inf is not skipped, since its cause may lie in the code or the weights")
    loop = batch_loop.find(places_of(stop, cell))
    if loop and not value_stack.is_supported():
        raise Refusal("cudadoc cannot read the state of a loop on this version of Python")
    return StoppedCell(stop, cell, loop) if loop else None


class StoppedCell:
    """A cell that can go on. It holds the loops' iterators and the variables of their frames, until it runs."""

    def __init__(self, stop: BaseException, cell: Cell, loop: StoppedPass) -> None:
        self.cell, self._where, self._gradients = cell, loop.where, loop.gradients
        self._rest: Rest | None = Rest(loop, type(stop))
        self.state = StateAtStop(cell, loop.places)
        _require_no_harm(self._gradients, self.state.models)
        self._tally, self._batch = tally.Tally(), tally.failing_batch()
        self.why_not_skipped: str | None = None  # the later stop that ended its rest
        blocks = (part for place in loop.places for block in place.blocks for part in wrapped(block))
        self._shown = list({id(each): each for each in (*blocks, *self.state.objects)}.values())

    @property
    def skipped(self) -> list[Skipped]:
        return copy.deepcopy(self._tally.skipped)

    def require_rare(self, report: Report, prevalence: Prevalence | None) -> None:
        self._tally.expected_share = tally.require_rare(report, prevalence, self._batch)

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
        for sentence in self.state.put_back():
            print(f"cudadoc: {sentence}")
        with faults.may_fail("showing the progress bars"):
            _show_progress(self._shown)
        del self.state, self._shown
        while True:
            try:
                return rest.run()
            except Exception as error:
                if not (following := self._after(error, stops, namespace)):
                    raise
                release_frames(error)
                rest = following

    def _after(self, error: Exception, stops: Stops, namespace: dict[str, Any]) -> Rest | None:
        """Counts a later stop, and returns the rest after it. None if the error is to end the cell."""
        rest, found = None, stops.found.in_traceback(error)
        if not (found and errors.is_stop(error)) or isinstance(error, errors.NonFiniteError):
            return None
        try:
            with interrupts.deferred(), faults.optional("skipping a batch"), torch_internals.DisableTorchFunction():
                try:
                    if loop := batch_loop.find(places_of(error, self.cell)):
                        following, gradients = Rest(loop, type(error)), loop.gradients
                        _require_no_harm(gradients, StateAtStop(self.cell, loop.places).models)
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


def _require_no_harm(gradients: Gradients, models: list[nn.Module]) -> None:
    """Raises Refusal if the stopped batch has left something in the models that would spoil their training."""
    if gradients.has_added and not gradients.are_cleared_first:
        found = (each.grad for model in models for each in nn.Module.parameters(model))
        if any(each is not None and each.any() for each in found):
            raise Refusal("the stopped batch has already added to the gradients, and the next step would apply them")
    means = (peek.attribute(each, "running_mean") for model in models for each in nn.Module.modules(model))
    if any(type(each) is Tensor and not each.isfinite().all() for each in means):
        raise Refusal(
            "a normalising layer's running statistics hold NaN or inf, so the model would give NaN in eval mode"
        )


def _show_progress(objects: list[Any]) -> None:
    """Shows the stopped cell's progress bars in the running one too."""
    from IPython.display import display

    for each in objects:
        adapt(each).show_progress_again()
        if is_progress_bar(each) and hasattr(each, "last_print_t") and (each.total is None or each.n < each.total):
            each.unpause()
            if hasattr(each, "container"):
                display(each.container)
