"""What a replay or a scan means for a report. Each function returns a new report, and changes nothing it is given."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from ..report import Finding, Replay, Report, Scan, Site
from ..report.replay import ReplayState
from .job import Ending, Outcome

_STATES: dict[Ending, ReplayState] = {
    "violation": "reproduced",
    "passed": "not_reproduced",
    "declined": "not_run",
    "timed_out": "timed_out",
    "cancelled": "cancelled",
}
_WHOLE_EVIDENCE = ("bad_count", "bad_values", "bad_positions", "position_values", "spread", "picture")
_SHOWN_VALUES = 5


@dataclass(frozen=True)
class ReplayResult:
    outcome: Outcome
    seconds: float | None = None
    start: Literal["cell", "step"] | None = None
    cells: list[int] = field(default_factory=list)  # the earlier ones that ran first
    values: Tensor | None = None  # the bad argument, unless it is very large


def with_replay(report: Report, result: ReplayResult, outdated_notes: Collection[str] = ()) -> Report:
    """All but the origin. Where the kernel's evidence and the replay's differ, the kernel's stands.

    `outdated_notes` are those that explain why there is no finding. They go when the replay brings one.
    """
    report, outcome = copy.deepcopy(report), copy.deepcopy(result.outcome)
    if outcome.kind == "cancelled" and report.replay.state in ("reproduced", "not_reproduced"):
        return report
    state = _STATES.get(outcome.kind, "failed")
    replay = Replay(state, outcome.detail, result.seconds, outcome.approximate, list(result.cells))
    report.replay, replay.start, replay.containment = replay, result.start, outcome.containment
    known, replayed = report.finding, outcome.finding
    if outcome.kind == "passed":
        replay.detail = f"The cell ran to its end. {_why_it_passed(known, outcome)}"
    if replayed is None:
        return report
    met = ", ".join(map(str, replayed.bad_values[:_SHOWN_VALUES]))
    if known is None or known.evidence == "replayed":
        replayed.approximate = bool(outcome.approximate)
        report.finding, report.suggestions = replayed, []
        report.notes = [note for note in report.notes if note not in outdated_notes]
    elif not is_same_call(known, outcome):
        replay.state = "not_reproduced"
        replay.detail = f"It stopped at another call instead: {replayed.call} got {met} at {replayed.site.where}."
    else:
        if not _is_same_run(known, replayed, result):
            runs = None if result.start == "step" else replayed.runs
            run = "" if runs is None else f" on run {runs + 1:,} of that operator"
            replay.detail = " ".join(filter(None, [f"It met {met}{run}. The GPU's values are shown.", replay.detail]))
        elif known.bad_count is None and outcome.exact:  # only the extremes were recorded
            for name in _WHOLE_EVIDENCE:
                setattr(known, name, getattr(replayed, name))
        if _was_seen_outside(known, outcome):
            known.site, known.call, known.frames = replayed.site, replayed.call, replayed.frames
        if replayed.limit and (known.limit is None or known.limit.inferred):
            known.limit = replayed.limit
    return report


def with_scan(report: Report, scan: Scan) -> Report:
    """A scan that did not finish leaves the result of one that did."""
    earlier = report.scan
    if scan.state == "done" or earlier is None or earlier.state != "done":
        return copy.deepcopy(replace(report, scan=scan))
    if scan.state == "cancelled":
        return copy.deepcopy(report)
    note = f"A later scan did not finish. {scan.detail or ''}".strip()
    return copy.deepcopy(replace(report, notes=list(dict.fromkeys([*report.notes, note]))))


def is_same_call(known: Finding, outcome: Outcome) -> bool:
    """A compiler takes a call apart into others, so a shared bad value and bound can speak for the call and line."""
    if (replayed := outcome.finding) is None:
        return False
    same_line = _is_same_line(known.site, replayed.site)
    if same_line and known.call == replayed.call:
        return True
    near = same_line or _was_seen_outside(known, outcome)
    return near and known.bound == replayed.bound and _share_a_value(known, replayed)


def _is_same_line(one: Site, other: Site) -> bool:
    return (one.code, one.line) == (other.code, other.line)


def _was_seen_outside(known: Finding, outcome: Outcome) -> bool:
    """A call that compiled code makes may be seen only at the compiled function's first line, or at its caller."""
    if outcome.finding is None or _is_same_line(known.site, outcome.finding.site):
        return False
    return known.site.code.startswith(("def ", "@")) or any(_is_same_line(known.site, each) for each in outcome.callers)


def _is_same_run(known: Finding, replayed: Finding, result: ReplayResult) -> bool:
    compiled = known.op != replayed.op or _was_seen_outside(known, result.outcome)
    if (
        result.start == "cell"
        and not compiled
        and replayed.runs is not None
        and known.runs not in (None, replayed.runs)
    ):
        return False
    return _share_a_value(known, replayed) if known.bad_count is None else known.bad_values == replayed.bad_values


def _share_a_value(known: Finding, replayed: Finding) -> bool:
    """The list of values is cut short, so the largest may be only in the spread."""
    return bool(set(known.bad_values) & {*replayed.bad_values, replayed.spread.maximum})


def _why_it_passed(known: Finding | None, outcome: Outcome) -> str:
    if outcome.drew:
        return "It drew other random numbers than the GPU did."
    if outcome.approximate:
        return "It did not have all that the cell had."
    if known is None:
        return "A replay runs no custom GPU kernel, and the CPU rounds differently."
    if "float" in known.tensors[0].dtype:
        return "The CPU rounds differently, or a file that the cell reads may have changed."
    return "A file that the cell reads may have changed, or the value may depend on timing or on the GPU's arithmetic."
