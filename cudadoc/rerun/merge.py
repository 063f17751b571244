"""What a replay or a scan means for a report. A `with_` function returns a new report, and changes no argument."""

import copy
from collections.abc import Collection
from dataclasses import fields, replace

from ..explain.origin import inference, weights
from ..program.source.bindings import Bindings
from ..report import Finding, Origin, Replay, Report, Scan, Step
from ..support import faults, torch_internals
from .job import Outcome

_WHOLE_EVIDENCE = ("bad_count", "bad_values", "bad_positions", "position_values", "spread", "picture")
_TRACED = ("variable", "first_non_finite", "forward_site", "index_changed", "operators", "made_by")
_COUNTED_BY_REPLAY = (
    "The count of bad values, their positions and the picture are the replay's. It met the values that were recorded, "
    "but it had other random numbers or other data than the GPU, so the rest may differ."
)
_NAN_NOT_MET = "The value may depend on rounding, on a random draw or on what an earlier step left behind"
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
    if outcome.state == "not_reproduced" and known and known.is_nan_stop:
        why = "It drew other random numbers than the GPU did" if outcome.drew else _NAN_NOT_MET
        replay.detail = f"{why}, so no operator is named."
    elif outcome.state == "not_reproduced":
        replay.detail = f"The cell ran to its end. {_why_it_passed(known, outcome)}"
    if replayed is None:
        return report
    met = ", ".join(map(str, replayed.bad_values[:_SHOWN_VALUES]))
    if known is None or known.evidence == "replayed" or known.is_nan_stop:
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
            whose = "An earlier replay's" if _COUNTED_BY_REPLAY in report.notes else "The failing call's"
            replay.detail = f"It met {met}{run}. {whose} values are shown. {replay.detail or ''}".strip()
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


def add_origin(finding: Finding, outcome: Outcome, bindings: Bindings) -> None:
    """Gives the finding an origin that joins its own with the one that the replay traced."""
    known = finding.origin or Origin()
    traced = origin = copy.deepcopy((outcome.finding and outcome.finding.origin) or Origin())
    if (known.link or known.changes_when_read) and not _is_refuted(known, traced):
        # The known origin describes the batch that really failed, where a replay may have met another.
        origin = replace(known, **{name: getattr(traced, name) for name in _TRACED})
        origin.trail = joined_steps([step for step in known.trail if not step.inferred], traced.trail)
        if known.made_by and not (known.made_by == "sample" and traced.made_by in ("data", "transform")):
            origin.made_by = known.made_by
        origin.made_at = known.made_at or traced.made_at
    origin.non_finite_parameters = known.non_finite_parameters or traced.non_finite_parameters
    origin.from_non_finite = known.from_non_finite or traced.from_non_finite
    origin.parameters_changed_at = known.parameters_changed_at
    finding.origin = origin
    holder, goes_on = next(iter(outcome.holders), None), outcome.trail_goes_on
    if origin.samples and origin.dataset:
        followed = inference.dataset_to_follow(origin)
        holder, goes_on = holder or followed, followed is not None
    with faults.optional("the inferred steps"), torch_internals.DisableTorchFunction():
        weights.add_last_change(finding, origin, bindings)
        if goes_on:
            inference.add_inferred_steps(finding, origin, holder, bindings)


def joined_steps(in_dataset: list[Step], traced: list[Step]) -> list[Step]:
    """Joins two trails. Of two steps for one line, the traced one stays, since it has the operator."""
    first = [next((each for each in traced[::-1] if each.site.is_same_line(step.site)), step) for step in in_dataset]
    return first + [step for step in traced if not any(step.site.is_same_line(each.site) for each in in_dataset)]


def with_scan(report: Report, scan: Scan) -> Report:
    """Adds a scan's result. A scan that did not finish leaves the result of one that did."""
    earlier = report.scan
    if scan.state == "done" or earlier is None or earlier.state != "done":
        return copy.deepcopy(replace(report, scan=scan))
    report, note = copy.deepcopy(report), f"A later scan did not finish. {scan.detail or ''}".strip()
    if scan.state != "cancelled" and note not in report.notes:
        report.notes.append(note)
    return report


def is_same_call(known: Finding, outcome: Outcome) -> bool:
    """Says whether the replay stopped at the known call.

    A compiler takes a call apart into others, so a shared bad value and bound can speak for the call and line.
    """
    if (replayed := outcome.finding) is None:
        return False
    same_line = known.site.is_same_line(replayed.site)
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


def _is_refuted(known: Origin, traced: Origin) -> bool:
    """Says whether the samples only had the same values by chance, since the replay saw the value being made."""
    is_by_chance = known.link is not None and not known.link.is_certain and known.link.test == "range"
    return bool(is_by_chance and known.samples and not known.conversion and traced.made_by in ("loop", "model"))


def _was_seen_outside(known: Finding, outcome: Outcome) -> bool:
    """Says whether the kernel saw the call only at a compiled function's first line, or at that function's caller."""
    if outcome.finding is None or known.site.is_same_line(outcome.finding.site):
        return False
    return known.site.code.startswith(("def ", "@")) or any(map(known.site.is_same_line, outcome.callers))


def _has_same_values(known: Finding, replayed: Finding) -> bool:
    """Compares the bad values. Of an argument that the recorder only sampled, one in common is enough."""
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
    if known.device == "cpu":
        return "It may have drawn other random numbers, or a file that the cell reads may have changed."
    if "float" in known.tensors[0].dtype:
        return "The CPU rounds differently, or a file that the cell reads may have changed."
    return "A file that the cell reads may have changed, or the value may depend on timing or on the GPU's arithmetic."
