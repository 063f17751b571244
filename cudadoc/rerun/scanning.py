"""The kernel's side of "Find all bad samples": a fork reads the data if it can, and a worker if it cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..explain.samples import live, targets
from ..report import Scan
from . import merge, process
from .inputs import ReplayInputs
from .job import LOADERS, Message, Outcome
from .process import Declined, Request

_AS_SAVED = "The GPU is lost, so this is the data as it was saved at the failure. Later changes may be missing."


def scan(inputs: ReplayInputs, request: Request) -> None:
    """Scans the dataset behind the report's finding, and publishes the result, or as much of it as there is."""
    before, found = request.report, Scan()
    finding, alive = before.finding, before.context == "alive"

    def note(so_far: Scan | None) -> None:
        nonlocal found
        found = so_far or found
        total = "" if found.total is None else f" of {found.total:,}"
        request.tell(f"Scanning the dataset: {found.scanned:,}{total} samples read, {found.offender_count:,} bad")

    def run() -> None:
        if not (finding and (datasets := targets.sources(inputs.loaders, inputs.namespace, finding.origin))):
            raise Declined("The DataLoader no longer exists.")
        if live.can_scan_here(datasets, alive):
            scans = live.scan_now(
                datasets, finding, alive, request.deadline, request.stop, request.allow, request.memory
            )
            with contextlib.closing(scans):
                for so_far in scans:
                    note(so_far)
        if found.state == "not_run":
            outcome = _in_worker({LOADERS: datasets}, inputs, request, lambda told: note(told.scan))
            if outcome.state != "not_reproduced":  # which says that it ran to its end
                note(_cut_short(found, outcome))
            elif not alive:
                note(_with_detail(found, _AS_SAVED))

    request.publish(replace(before, scan=Scan("running")))
    if ending := request.attempt(run):
        found = _cut_short(found, ending)
    report = merge.with_scan(before, _with_detail(found, process.MORE_TIME) if found.state == "timed_out" else found)
    if not ending:
        inputs.revise_advice(report)
    request.publish(report)


def _in_worker(
    roots: dict[str, object], inputs: ReplayInputs, request: Request, on_message: Callable[[Message], None]
) -> Outcome:
    """Saves the datasets, and has a worker read them. A lost GPU leaves only the state from before the cell."""
    alive = request.report.context == "alive"
    saved = inputs.save_for_scan(roots) if alive else inputs.before_cell
    if saved is None:
        raise Declined("This dataset can be scanned only from a copy of the variables, and none was made.")
    with contextlib.closing(saved) if alive else contextlib.nullcontext():
        job = inputs.job(None, saved, request, **({} if alive else roots))
        return process.run(job, inputs.scratch.folder, request, on_message)


def _cut_short(found: Scan, ending: Outcome) -> Scan:
    if ending.state == "cancelled" or ending.state == "timed_out":
        return replace(found, state=ending.state, detail=ending.detail)
    return replace(found, state="failed", detail=ending.detail)


def _with_detail(found: Scan, sentence: str) -> Scan:
    return replace(found, detail=" ".join(filter(None, [found.detail, sentence])))
