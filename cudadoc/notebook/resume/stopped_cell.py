"""A cell that a stop has ended, and the run of its rest, in which later stops are skipped in the same way."""

import dataclasses
import traceback
from typing import Any

from torch import Tensor, nn

from ...capture import errors
from ...capture.stops import Stops
from ...explain import diagnose
from ...program.adapters import adapt
from ...program.namespace import Layer
from ...program.objects import peek
from ...program.source.cell import Cell
from ...report import Report
from ...support import faults, interrupts, torch_internals
from . import batch_loop
from .held import Refusal
from .places import is_progress_bar, places_of, wrapped
from .rest import Rest
from .since import StateAtStop, objects_in_use
from .stopped_pass import Gradients, StoppedPass
from .tally import Tally, failing_batch

NOT_SKIPPED = "_cudadoc_not_skipped"  # the attribute of a stop that says why a resume let it end the cell


class StoppedCell:
    """A cell that can go on. It holds the loops' iterators and the variables of their frames, until it runs."""

    def __init__(self, stop: BaseException, cell: Cell, loop: StoppedPass, tally: Tally) -> None:
        self._cell, self._where, self.gradients = cell, loop.where, loop.gradients
        self._rest: Rest | None = Rest(loop, type(stop))
        self.state = StateAtStop(cell, loop.places)
        _require_no_harm(self.gradients, self.state.models)
        self._tally, self.batch = tally, failing_batch()
        blocks = (part for place in loop.places for block in place.blocks for part in wrapped(block))
        self._shown = list({id(each): each for each in (*blocks, *self.state.objects)}.values())

    def run(self, report: Report, stops: Stops, namespace: dict[str, Any]) -> object:
        """Runs the cell to its end, and returns the value of its last line. Raises what the cell raises."""
        __tracebackhide__ = True
        assert self._rest and report.finding
        rest, self._rest = self._rest, None
        finding = dataclasses.replace(report.finding, runs=0)  # each cell counts afresh
        self._tally.add(self._where, self.gradients.trains, finding, self.batch)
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
                    if loop := batch_loop.find(places_of(error, self._cell)):
                        following, gradients = Rest(loop, type(error)), loop.gradients
                        _require_no_harm(gradients, objects_in_use(self._cell, loop.places)[1].models)
                        finding = diagnose.with_samples(found[1], found[0], namespace)
                        self._tally.add(loop.where, gradients.trains, finding, failing_batch())
                        stops.found.forget_last()
                        rest = following
                except Refusal as refusal:
                    vars(error)[NOT_SKIPPED] = str(refusal)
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


def _require_no_harm(gradients: Gradients, models: list[Layer]) -> None:
    """Raises Refusal if the stopped batch has left something in the models that would spoil their training."""
    if gradients.has_added and not gradients.are_cleared_first:
        found = (each.grad for model in models for each in nn.Module.parameters(model.module))
        if any(each is not None and each.any() for each in found):
            raise Refusal("the stopped batch has already added to the gradients, and the next step would apply them")
    means = (peek.attribute(each, "running_mean") for model in models for each in nn.Module.modules(model.module))
    if any(type(each) is Tensor and not each.isfinite().all() for each in means):
        raise Refusal("a layer's running statistics hold NaN or inf, so the model would give NaN in eval mode")


def _show_progress(objects: list[Any]) -> None:
    """Shows the stopped cell's progress bars in the running one too."""
    from IPython.display import display

    for bar in (each for value in objects for each in (value, *adapt(value).show_progress_again())):
        if is_progress_bar(bar) and hasattr(bar, "last_print_t") and (bar.total is None or bar.n < bar.total):
            bar.unpause()
            if hasattr(bar, "container"):
                display(bar.container)
