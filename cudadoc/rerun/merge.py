"""What a replay or a scan means for a report. Each function returns a new report, and changes nothing it is given."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import fields, replace

from ..report import Finding, Replay, Report, Scan, Site
from .job import Outcome

_WHOLE_EVIDENCE = ("bad_count", "bad_values", "bad_positions", "position_values", "spread", "picture")
_COUNTED_BY_REPLAY = (
    "The count of bad values, their positions and the picture are the replay's. It met the values that were recorded, "
    "but it had other random numbers or other data than the GPU, so the rest may differ."
)
_SHOWN_VALUES = 5


def with_replay(report: Report, outcome: Outcome, outdated_notes: Collection[str] = ()) -> Report:
    """Adds all of an outcome but its origin. Where the kernel's evidence and the replay's differ, the kernel's stands.

    `outdated_notes` are those that explain why there is no finding. They go when the replay brings one.
    """
    report, outcome = copy.deepcopy((report, replace(outcome, values=None)))
    if outcome.state == "cancelled" and report.replay.state in ("reproduced", "not_reproduced"):
        return report
    report.replay = replay = Replay(**{each.name: getattr(outcome, each.name) for each in fields(Replay)})
    known, replayed = report.finding, outcome.finding
    if outcome.state == "not_reproduced":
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
        if not (is_same_run(known, outcome) and _has_same_values(known, replayed)):
            runs = None if outcome.start == "step" else replayed.runs
            run = "" if runs is None else f" on run {runs + 1:,} of that operator"
            replay.detail = " ".join(filter(None, [f"It met {met}{run}. The GPU's values are shown.", replay.detail]))
        elif known.bad_count is None and outcome.matches_record:  # only the extremes were recorded
            for name in _WHOLE_EVIDENCE:
                setattr(known, name, getattr(replayed, name))
            if outcome.drew or outcome.approximate:
                report.notes.append(_COUNTED_BY_REPLAY)
        if _was_seen_outside(known, outcome):
            known.site, known.call, known.frames = replayed.site, replayed.call, replayed.frames
        if replayed.limit and (known.limit is None or known.limit.inferred):
            known.limit = replayed.limit
    return report


def with_scan(report: Report, scan: Scan) -> Report:
    """Adds a scan's result. A scan that did not finish leaves the result of one that did."""
    earlier = report.scan
    if scan.state == "done" or earlier is None or earlier.state != "done":
        return copy.deepcopy(replace(report, scan=scan))
    if scan.state == "cancelled":
        return copy.deepcopy(report)
    note = f"A later scan did not finish. {scan.detail or ''}".strip()
    return copy.deepcopy(replace(report, notes=list(dict.fromkeys([*report.notes, note]))))


def is_same_call(known: Finding, outcome: Outcome) -> bool:
    """Says whether the replay stopped at the known call.

    A compiler takes a call apart into others, so a shared bad value and bound can speak for the call and line.
    """
    if (replayed := outcome.finding) is None:
        return False
    same_line = _is_same_line(known.site, replayed.site)
    if same_line and known.call == replayed.call:
        return True
    near = same_line or _was_seen_outside(known, outcome)
    return near and known.bound == replayed.bound and _share_a_value(known, replayed)


def is_same_run(known: Finding, outcome: Outcome) -> bool:
    """Says whether it stopped at the known call, and after as many runs of it, as far as those can be compared."""
    if not (outcome.finding and is_same_call(known, outcome)):
        return False
    compiled = known.op != outcome.finding.op or _was_seen_outside(known, outcome)
    runs = {known.runs, outcome.finding.runs} - {None}
    return outcome.start == "step" or compiled or len(runs) < 2


def _is_same_line(one: Site, other: Site) -> bool:
    return (one.code, one.line) == (other.code, other.line)


def _was_seen_outside(known: Finding, outcome: Outcome) -> bool:
    """Says whether the kernel saw the call only at a compiled function's first line, or at that function's caller."""
    if outcome.finding is None or _is_same_line(known.site, outcome.finding.site):
        return False
    return known.site.code.startswith(("def ", "@")) or any(_is_same_line(known.site, each) for each in outcome.callers)


def _has_same_values(known: Finding, replayed: Finding) -> bool:
    return _share_a_value(known, replayed) if known.bad_count is None else known.bad_values == replayed.bad_values


def _share_a_value(known: Finding, replayed: Finding) -> bool:
    """Says whether a bad value is in both. The replay's list is cut short, so its largest may be only in the spread."""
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
