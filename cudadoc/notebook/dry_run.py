"""`%%cudadebug --dry-run`: shows the report, and keeps it up to date until the dry run has ended."""

import contextlib
import math
import threading
from dataclasses import replace
from typing import Any

from ..program.source import history
from ..program.source.cell import Cell
from ..report import DryRun, Report, latest
from ..rerun.dry_run import DryRunner, summary
from ..rerun.inputs import ReplayInputs
from ..rerun.process import Request
from ..snapshot import randomness
from ..support import interrupts, memory, torch_internals
from .options import CudaDoc
from .state import NotebookState
from .view import ReportView


def dry_run(shell: Any, options: CudaDoc, state: NotebookState, body: str) -> None:
    """Checks the data of a cell without running it in the kernel. An interrupt is raised once the report says so."""
    typed = history.runs[-1] if history.runs and "--dry-run" in history.runs[-1].debug_flags else None
    cell = replace(typed, text=typed.text.replace("--dry-run", "", 1)) if typed else Cell(body, is_typed=False)
    cell.random_state, stop = randomness.capture(), threading.Event()
    view = ReportView(shell, summary(DryRun(), "running"), on_replay=None, on_scan=None, on_stop=stop.set)

    def publish(report: Report) -> None:
        with interrupts.deferred():
            latest.report = report
            view.update(report)

    with interrupts.deferred() as deferral, torch_internals.DisableTorchFunction(), contextlib.ExitStack() as stack:
        view.show()
        stack.callback(view.idle)
        # The advice reads the cell as if it had run. Afterwards it is again one that made nothing.
        stack.callback(history.runs.__setitem__, slice(None), list(history.runs))
        history.runs[:] = [*(each for each in history.runs if each is not typed), cell]
        inputs = ReplayInputs(cell, history.before(cell), shell.user_ns, state.take_for_scan)
        stack.callback(inputs.close)
        most_bytes = None if options.replay_mb is None else options.replay_mb * memory.MB
        terms = math.inf, most_bytes, list(options.replay_allow), False, stop, deferral
        request = Request(summary(DryRun(), "running"), *terms, publish, view.busy)
        DryRunner(inputs, request, options.replay_seconds).run()
