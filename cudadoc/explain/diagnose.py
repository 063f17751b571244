"""Turns what the watcher saw into a Report, for notebooks and scripts alike.

The finding is proven and quick, so it comes first. The origin and the advice take time, and are added to copies.
"""

import copy
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ..capture import context, errors, pages
from ..capture.evidence.verdict import Evidence
from ..capture.stops import Found
from ..capture.watcher import Watcher
from ..program.source import frames
from ..program.source.bindings import Bindings, documents_around
from ..report import Error, Finding, Origin, Report
from ..support import faults, torch_internals
from ..support.interrupts import Deferral
from . import cpu_failure
from .advice import Advisor
from .advice.facts.limit import tables_of_size
from .origin import weights
from .origin.inference import add_inferred_steps, dataset_to_follow
from .samples import tracking
from .samples.cutting import identify_in_arrays
from .samples.identify import identify

_MAX_ERROR_TEXT = 4000


@dataclass
class Diagnosis:
    """A report with its bare finding, and what `additions` needs to add the rest."""

    report: Report
    evidence: Evidence | None = None
    stop: BaseException | None = None  # its traceback has the frames of the failing call

    @property
    def is_pytorchs_own(self) -> bool:
        """Says whether PyTorch itself refused the call, on the CPU."""
        return bool(self.evidence and self.evidence.finding.evidence == "raised")


def lost(
    watcher: Watcher | None,
    fatal: BaseException,
    raised: BaseException | None,
    variables: Mapping[str, object] = {},
    kernel_text: Callable[[], str] = str,
) -> Diagnosis:
    """Diagnoses a context that has died with `fatal`, perhaps before there was a watcher."""
    report = _new_report(error_of(raised or fatal), "lost")
    if watcher is None:
        report.notes.append("The GPU had already failed when cudadoc was loaded, so nothing was recorded.")
        return Diagnosis(report)
    if raised is not None and not context.is_fatal(raised):
        report.error.text += f"\n\nWaiting for the GPU then gave: {fatal}"[:_MAX_ERROR_TEXT]
    verdict = watcher.verdict(fatal)
    if verdict and verdict.evidence:
        report.finding = verdict.evidence.finding
        return Diagnosis(report, verdict.evidence)
    if text := kernel_text():
        from ..logs import explain_text

        explanation = explain_text(text)
        report.error.kernel_text = explanation.assertion
        report.notes += filter(None, [explanation.summary])
        with faults.optional("naming the tables that fit"):  # Inductor's text gives the size of what was indexed
            if (bound := explanation.bound) and (tables := tables_of_size(bound, variables)):
                report.notes.append(f"Tables and layers of size {bound:,} in this notebook: {', '.join(tables)}.")
    if verdict is None:
        report.notes.append("The recorder was off, so the values that the GPU received are not known.")
        return Diagnosis(report)
    if missed := watcher.recorder.missed:
        report.notes.append(f"The GPU was so far behind that {missed:,} calls went unrecorded.")
    if watcher.problem:
        report.notes.append(f"At least one call could not be checked ({watcher.problem[:300]}).")
    report.notes.append(
        "No indexing, loss or sampling call that cudadoc checked had a bad value. That leaves what it cannot see: "
        "indices computed inside torch.compile, Triton kernels, C++ extensions, replayed CUDA graphs, sparse tensors, "
        "scaled grouped matmul and the alignment of grouped matmul."
    )
    if (last := verdict.last_passed) and last.site.code:
        report.notes.append(f"The last checked call that the GPU reached was {last.call}, at {last.site.where}.")
    report.suggestions += [
        "If you use torch.compile, run the code under the guard (%%cudadebug in a notebook), which runs it eagerly "
        "and checks each call. If you use CUDA graphs, turn them off.",
        "Set CUDA_LAUNCH_BLOCKING=1 before CUDA starts, so that the traceback points at the failing kernel.",
    ]
    return Diagnosis(report)


def alive(watcher: Watcher, raised: BaseException | None) -> list[Diagnosis]:
    """Diagnoses a cell that left the GPU usable: a warning, a stop and PyTorch's own range error, if it had them."""
    found, diagnoses = watcher.stops.take(), []
    if found.warning:
        warning = Error("Warning", "A call went on with values that the GPU does not check")
        diagnoses.append(Diagnosis(_new_report(warning, "alive", found.warning.finding), found.warning))
    if diagnosis := stopped(found, raised):
        diagnoses.append(diagnosis)
        notes, escaped = diagnosis.report.notes, found.in_traceback(raised) is not None
        if found.stopped_earlier:
            notes.append("This call was stopped before this cell began, in another thread or a callback.")
        elif not escaped:
            notes.append("The error did not end the cell: something caught it, or it was in another thread.")
        if found.stop_count > 1:
            which = "the one in the traceback" if escaped else "the last of them"
            notes.append(f"{found.stop_count:,} calls were stopped. This is {which}.")
    if raised is not None and (evidence := cpu_failure.evidence(watcher, raised)):
        diagnoses.append(Diagnosis(_new_report(error_of(raised), "alive", evidence.finding), evidence, raised))
    return diagnoses


def stopped(found: Found, raised: BaseException | None) -> Diagnosis | None:
    """Diagnoses the stop that `raised` comes from, or else the last one. None if no call was stopped."""
    error, evidence = found.in_traceback(raised) or (None, found.stopped)
    if evidence is None:
        return None
    stop = error if error is not None and errors.is_stop(error) else None
    tracking.rewind_to(stop)
    assert evidence.error
    report = _new_report(error_of(stop) if stop else evidence.error, "alive", evidence.finding)
    return Diagnosis(report, evidence, stop)


def recovered(key: str) -> Diagnosis | None:
    """Diagnoses the failure that a dead process of this notebook or script could not report."""
    found = pages.sweep(key)
    if found is None:
        return None
    when, evidence = found
    error = Error("Aborted", "The process ended before it could report the error")
    return Diagnosis(replace(_new_report(error, "ended", evidence.finding), time=when, recovered=True), evidence)


def additions(
    diagnosis: Diagnosis, variables: Mapping[str, object], deferral: Deferral, advisor: Advisor
) -> Iterator[Report]:
    """Yields the report with its origin, and then with its advice too. An interrupt costs one of the two."""
    report, evidence = diagnosis.report, diagnosis.evidence
    if evidence is None:
        return

    def extended(add: Callable[[Report, Evidence], None], sought: str, skip: bool = False) -> Report:
        draft = copy.deepcopy(report)
        assert draft.finding
        of_draft = replace(evidence, finding=draft.finding)
        if not skip and deferral.attempt(lambda: add(draft, of_draft)):
            return draft
        return replace(report, notes=[*report.notes, f"The search for {sought} was interrupted."])

    def add_origin(draft: Report, of_draft: Evidence) -> None:
        with faults.optional("the origin"):
            _add_origin(of_draft, variables, diagnosis.stop, alive=draft.context == "alive")

    if not report.recovered:  # the batches that this process remembers are not those of a dead one
        # It may read a slow dataset, so it is left out for a user who has asked for the kernel back.
        yield (report := extended(add_origin, "the value's origin", skip=deferral.interrupted))
    advisor.begin(evidence, diagnosis.stop)
    yield extended(lambda draft, _: advisor.advise(draft, variables), "a fix")


def complete(diagnosis: Diagnosis, variables: Mapping[str, object], deferral: Deferral) -> Report:
    """Returns the report with all its additions, for a place that can show it only once."""
    return [diagnosis.report, *additions(diagnosis, variables, deferral, Advisor())][-1]


def with_samples(evidence: Evidence, stop: BaseException, variables: Mapping[str, object]) -> Finding:
    """Returns the finding of a stop that gets no report, with the numbers of its samples."""
    tracking.rewind_to(stop)
    with faults.optional("the samples of a skipped batch"), torch_internals.DisableTorchDispatch():
        _add_samples(evidence, variables, stop, alive=True, brief=True)
    return evidence.finding


def _add_samples(
    evidence: Evidence, variables: Mapping[str, object], stop: BaseException | None, alive: bool, brief: bool = False
) -> Origin:
    """Gives the finding an origin with the samples of a loader's batch, or else the rows of an array."""
    finding, values = evidence.finding, evidence.values
    finding.origin = identify(finding, values, variables, alive, only_numbers=brief) or Origin()
    if finding.origin == Origin() and all(epoch.lacks_value for epoch in tracking.recent()):
        stack = [frame for frame, _ in traceback.walk_tb(stop.__traceback__ if stop else None)]
        with faults.optional("the rows of an array"):
            finding.origin = identify_in_arrays(finding, values, variables, stack, alive) or Origin()
    return finding.origin


def _add_origin(evidence: Evidence, variables: Mapping[str, object], stop: BaseException | None, alive: bool) -> None:
    """Gives the finding its origin, unless nothing is known. `alive` says that the GPU can still be read."""
    finding = evidence.finding
    with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        origin = _add_samples(evidence, variables, stop, alive)
        with faults.optional("the weights"):
            weights.add_non_finite(finding, origin, variables, alive)
        with faults.optional("the inferred steps"):
            holder = dataset_to_follow(origin)
            if holder or origin.non_finite_parameters:
                bindings = Bindings(documents_around(finding.site), variables)
                weights.add_last_change(finding, origin, bindings)
                if holder:
                    add_inferred_steps(finding, origin, holder, bindings)
    if origin == Origin():
        finding.origin = None


def error_of(raised: BaseException) -> Error:
    text = type(raised).__name__
    with faults.may_fail("the text of an error"):  # it may hold a tensor, which can no longer be printed
        text = str(raised).strip()[:_MAX_ERROR_TEXT]
    return Error(type(raised).__name__, text.partition("\n")[0], text, frames.traceback_site(raised.__traceback__))


def _new_report(error: Error, state: Literal["lost", "alive", "ended"], finding: Finding | None = None) -> Report:
    rank = os.environ.get("RANK", "")
    report = Report(error, finding=finding, context=state, time=time.time())
    if rank.isdecimal():
        report.rank, report.host = int(rank), socket.gethostname()
    return report
