"""The kernel's side of "Find all bad samples": a fork reads the data if it can, and a worker if it cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..explain.samples import live
from ..report import Finding, Scan
from . import process
from .inputs import ReplayInputs
from .job import Message

_AS_SAVED = "The GPU is lost, so this is the data as it was saved at the failure. Later changes may be missing."


def scan(
    inputs: ReplayInputs, finding: Finding, alive: bool, limits: process.Limits, on_progress: Callable[[Scan], None]
) -> Scan:
    """Scans the dataset behind a finding. `alive` is said of the GPU. Raises Declined and Stopped."""
    targets, found = inputs.scan_targets(finding), Scan("not_run")
    if live.can_scan_here(targets, alive):
        scans = live.scan_now(targets, finding, alive, limits.deadline, limits.stop, limits.allow, limits.memory)
        with contextlib.closing(scans):
            for found in scans:
                on_progress(found)
    if found.state == "not_run":
        found = Scan("running")

        def on_message(message: Message) -> None:
            nonlocal found
            found = message.scan or found
            on_progress(found)

        with inputs.scan_job(targets, finding, alive, limits) as job, inputs.worker_folder() as scratch:
            outcome = process.run(job, scratch, limits, on_message)
        if outcome.kind == "timed_out" or outcome.kind == "cancelled":
            found = replace(found, state=outcome.kind, detail=outcome.detail)
        elif outcome.kind != "scanned":
            found = replace(found, state="failed", detail=outcome.detail)
        elif not alive:
            found = _with_detail(found, _AS_SAVED)
    return _with_detail(found, process.MORE_TIME) if found.state == "timed_out" else found


def _with_detail(found: Scan, sentence: str) -> Scan:
    return replace(found, detail=" ".join(filter(None, [found.detail, sentence])))
