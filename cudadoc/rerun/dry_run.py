"""The kernel's side of a dry run: one worker checks the data, a second shows the bad samples to the program."""

import ast
import copy
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import sandbox
from ..explain.advice import Advisor
from ..explain.fix import Trial
from ..program.source.bindings import Bindings
from ..report import DryRun, Error, Limit, Report, Scan, ScanState, Site, SplitCount, Valid
from ..report.origin import Link
from ..report.render.words import counted, finding_headline
from ..support import faults
from . import merge, process
from .inputs import ReplayInputs
from .job import DryTarget, Message, Outcome
from .process import Declined, Request
from .settings import imports_of
from .trials import Trials

_TRIAL_SECONDS, _REDRAW_SECONDS = 60, 5
_NOT_YET = Trial("not_run", "The dry run has not got as far as its trial.")
_OWN_FAULT = "Whatever cudadoc missed through a fault of its own. `%cudadoc` shows that fault."


class DryRunner:
    """Does one dry run, and publishes a report for each result. `stream_seconds` is the most to read one stream."""

    def __init__(self, inputs: ReplayInputs, request: Request, stream_seconds: float) -> None:
        self._inputs, self._request, self._stream_seconds = inputs, request, stream_seconds
        self._result = DryRun()
        self._examples: list[list[int]] = []
        self._found: list[tuple[Outcome, Link | None]] = []
        self._outcomes: dict[int, Outcome] = {}  # by the id of their limit
        self._imports: list[str] = []
        self._met_a_fault = False  # in a worker, where it may have hidden a call or a branch
        self._shown = 0.0  # when the result so far was last published

    def run(self) -> None:
        ending = self._request.attempt(self._check)
        if ending and ending.state == "failed":
            self._result.unjudged.append(ending.detail or "")
        if self._met_a_fault:
            self._result.unjudged.append(_OWN_FAULT)
        self._add_findings()
        self._request.publish(summary(self._result, ending.state if ending else "done"))
        if not ending and self._request.attempt(self._advise):
            self._request.publish(summary(self._result, "done"))

    def _check(self) -> None:
        inputs = self._inputs
        if not inputs.cell.tree.body:
            raise Declined("The cell has no code, or is not valid Python.")
        names = {node.id for node in ast.walk(inputs.cell.tree) if isinstance(node, ast.Name)} - {"get_ipython"}
        inputs.keep(inputs.save_for_scan({name: it for name, it in inputs.namespace.items() if name in names}), 0)
        if inputs.before_cell is None:
            raise Declined("It needs a copy of the variables, and `CudaDoc.snapshot` is off.")
        outcome = self._in_worker({}, "Running the first steps on CPU")
        if outcome.unexplained and (imports := imports_of(inputs.history)):
            self._imports = imports
            outcome = self._in_worker({}, "Running the first steps with all of the notebook's imports")
        if outcome.state == "not_run" or (outcome.state == "failed" and not outcome.containment):
            raise Declined(outcome.detail)
        if outcome.state == "failed":
            self._result.unjudged.append(f"The rest of the cell. {outcome.detail}")
        self._result.unjudged += outcome.approximate
        self._add_findings()
        self._confirm()

    def _confirm(self) -> None:
        """Runs the first steps on a bad sample of each limit. A program that copes with it has no fault there."""
        fed: dict[int, list[int]] = {}
        doubted = []
        for limit, example in zip(self._result.limits, self._examples, strict=False):
            if example and not limit.finding:
                fed.setdefault(example[0], []).append(example[1])
                doubted.append(limit)
        if not doubted:
            return
        outcome = self._in_worker(fed, "Running the bad samples on CPU")
        self._add_findings()
        for limit in doubted:
            assert limit.scan
            if limit.finding is None and outcome.state == "not_reproduced":
                self._result.limits.remove(limit)
                self._result.unjudged.append(
                    f"What `{limit.call}` gets at {limit.site.where}, beyond the first steps. Some samples would break "
                    "its limit as they are read, but when it ran on one of them, that call got no bad value."
                )
            elif limit.finding is None:
                limit.scan.detail = f"The call was not seen to get them. {outcome.detail or ''}".strip()

    def _in_worker(self, fed: dict[int, list[int]], title: str) -> Outcome:
        inputs, request = self._inputs, self._request

        def on_message(message: Message) -> None:
            nonlocal title
            self._met_a_fault |= bool(message.fault)
            if message.found:
                self._found.append((message.found, message.link))
            if message.dry_run:
                self._result, self._examples = message.dry_run, message.examples
                total = _total(message.dry_run, "running")
                of = "" if total.total is None else f" of {total.total:,}"
                title = f"Reading the data: {total.scanned:,}{of} samples, {total.offender_count:,} bad"
                if request.elapsed > self._shown + _REDRAW_SECONDS:
                    self._shown = request.elapsed
                    request.publish(summary(self._result, "running"))
            request.tell(title)

        job = inputs.job(DryTarget(inputs.cell, fed, self._stream_seconds), inputs.before_cell, request)
        return process.run(replace(job, imports=self._imports), inputs.scratch.folder, request, on_message)

    def _add_findings(self) -> None:
        """Gives each bad call that a worker has met to its limit, or else to a new one."""
        for outcome, link in self._found:
            finding = outcome.finding
            assert finding
            same = (each for each in self._result.limits if each.valid == finding.valid and _covers(each, link))
            limit = next((each for each in same if link or each.site == finding.site), None)
            if limit is None:
                self._result.limits.append(limit := Limit(finding.call, finding.site, finding.valid, link))
            if limit.finding is None:
                limit.finding, self._outcomes[id(limit)] = finding, outcome
        self._found.clear()

    def _advise(self) -> None:
        """Works out the advice for every fault, and then tries their fixes."""
        advised = [(limit, *self._advised(limit)) for limit in self._result.limits if limit.finding]
        for limit, advisor, report in advised:
            self._publisher(limit)(advisor.written(report))
        for limit, advisor, report in advised if sandbox.is_enforced() else ():
            self._inputs.advisor = advisor
            others = [each.finding for each in self._result.limits if each.finding and each is not limit]
            seconds = self._request.elapsed + _TRIAL_SECONDS
            request = replace(self._request, report=report, seconds=seconds, publish=self._publisher(limit))
            Trials(self._inputs, others).run(self._inputs, request)
            self._inputs.tidy()

    def _advised(self, limit: Limit) -> tuple[Advisor, Report]:
        inputs, outcome, finding = self._inputs, self._outcomes[id(limit)], limit.finding
        assert finding
        scan = limit.scan and replace(limit.scan, splits=sorted(limit.scan.splits, key=lambda it: not it.bad_samples))
        report = Report(Error("DryRun", ""), finding, context="alive", scan=scan)
        with faults.optional("the origin"):
            merge.add_origin(finding, outcome, Bindings([*inputs.history, inputs.cell], inputs.namespace))
        advisor = Advisor(inputs.cell)
        advisor.values = outcome.values
        runs, finding.runs = finding.runs, 0  # the kernel's model has taken none of these steps
        advisor.advise(report, inputs.namespace)
        finding.runs = None if limit.scan else runs  # a trial then looks for the bad samples, and not for that run
        for fix in (fix for fixes in advisor.untried() for fix in fixes):
            advisor.record(fix, _NOT_YET)
        return advisor, report

    def _publisher(self, limit: Limit) -> Callable[[Report], None]:
        def publish(report: Report) -> None:
            limit.advice, limit.rerun, limit.rerun_notes = report.advice, report.rerun, report.rerun_notes
            limit.suggestions = [] if report.advice else report.suggestions[:1]
            self._request.publish(summary(self._result, "done"))

        return publish


def _covers(limit: Limit, link: Link | None) -> bool:
    if limit.link is None or link is None:
        return limit.link is link
    return limit.link.path == link.path and limit.link.window in (None, link.window)


def summary(result: DryRun, state: Any) -> Report:
    """Returns a new report of a dry run. Its finding and its advice are those of the first fault."""
    result = copy.deepcopy(result)
    total = _total(result, state)
    broken = [limit for limit in result.limits if limit.is_broken]
    first = next((limit for limit in broken if limit.finding), Limit("", Site("", 0), Valid()))
    report = Report(Error("DryRun", _headline(broken, total, result)), first.finding, context="alive", time=time.time())
    report.advice, report.rerun, report.rerun_notes = first.advice, first.rerun, first.rerun_notes
    return replace(report, scan=total, dry_run=result, notes=list(filter(None, [sandbox.warning()])))


def _headline(broken: list[Limit], total: Scan, result: DryRun) -> str:
    if total.state == "running":
        return "The dry run is running"
    ending = {"cancelled": "was stopped", "failed": "could not finish"}.get(total.state)
    if len(broken) == 1 and broken[0].finding and not ending:
        return f"Dry run: {finding_headline(broken[0].finding)}"
    limits = counted(len(broken or result.limits), "limit")
    found = f"the data breaks {limits}" if broken else f"{counted(total.scanned, 'sample')} checked against {limits}"
    found = found if broken else f"{found}, and none is bad" if total.scanned else "no sample was checked"
    if ending:
        return f"The dry run {ending}. So far, {found}"
    return f"Dry run: {found}" + (". Some things were not checked" if result.unjudged and not broken else "")


def _total(result: DryRun, state: ScanState) -> Scan:
    """Adds up the limits' scans. A sample that breaks two limits is two offenders."""
    scans = [limit.scan for limit in result.limits if limit.scan]
    total = Scan(state, conclusive=state == "done" and bool(scans) and not result.unjudged)
    splits: dict[object, SplitCount] = {}
    for each in scans:
        total.offenders += [replace(offender, field_name=each.field_name) for offender in each.offenders]
        total.offender_count += each.offender_count
        total.conclusive &= each.conclusive
        keys = [(split.name, split.dataset) for split in each.splits]  # loaders with no name have the same
        for number, (split, key) in enumerate(zip(each.splits, keys, strict=True)):
            own = splits.setdefault(
                (key, keys[:number].count(key)), SplitCount(split.name, split.dataset, split.samples)
            )
            own.bad_samples += split.bad_samples
    total.splits, total.detail = list(splits.values()), " ".join(result.unjudged) or None
    total.scanned = max([sum(split.samples for split in total.splits), *(each.scanned for each in scans)])
    total.total = total.scanned if state == "done" else max((each.total or 0 for each in scans), default=0) or None
    return total
