"""From a finding to the setting behind its limit, a likely cause and a fix.

`facts` gathers what is known, and `causes` judges it and writes the lines to paste, with the help of `fixes`. All this
runs none of the user's code, reads a GPU tensor's values only while the GPU is alive, and has a budget for each search.
"""

import typing
from collections.abc import Mapping, Sequence
from types import FrameType

from ...capture.evidence.picture import name_tokens
from ...capture.evidence.verdict import Evidence
from ...report import Advice, Error, Finding, Report
from ...report.advice import Certainty
from ...report.render.words import number
from ...report.usual_causes import usual_causes
from ...support import faults
from .causes import causes_for
from .facts import Facts
from .facts.limit import find_limit, mark_lookup
from .proposal import how_many, route, some, the_size, to_advice

_RANKS = {certainty: rank for rank, certainty in enumerate(typing.get_args(Certainty))}
_LISTING_CAUSES = ("stray_samples", "sequence_too_long")  # their advice names samples, of which a scan finds more
# A count of the whole dataset settles these causes.
_COUNTED = {"undecided", "labels_one_based", "ids_not_contiguous", "too_few_outputs", "table_too_small", "ignore_index"}
_SCAN = '"Find all bad samples" (`%cudadoc scan`)'


def enrich(
    report: Report, evidence: Evidence | None, variables: Mapping[str, object], frames: Sequence[FrameType] = ()
) -> None:
    """Fills in the finding's `limit`, the text of its tokens, and the report's `advice` and `suggestions`.

    `frames` are those of the failing call, outermost first. Call it again when a replay or a scan has added to the
    report: it revises the advice, and keeps what it can no longer better.
    """
    if report.finding is None or not report.finding.tensors:
        return
    facts = Facts(report, report.finding, evidence.values if evidence else None, variables, frames)
    try:
        _add_limit(facts, evidence)
        advice = []
        with faults.optional("the advice"):  # a fault ends the search: a cause counts on earlier ones being ruled out
            answers = (cause(facts) for cause in causes_for(facts))
            advice = to_advice(facts, next(filter(None, answers), []))
        if not _is_worse(advice, report.advice, facts):
            report.advice = advice
        is_settled = bool(report.advice) and report.advice[0].certainty == "shown"
        with faults.optional("the next step"):
            report.suggestions = [] if report.advice else [_disagreement(facts)]
            report.suggestions += _further_evidence(facts, is_settled)
    finally:
        facts.release()


def add_limit(finding: Finding, evidence: Evidence | None, variables: Mapping[str, object]) -> None:
    """Fills in only the finding's `limit` and the text of its tokens."""
    facts = Facts(Report(Error("", ""), finding), finding, None, variables)
    _add_limit(facts, evidence)
    facts.release()


def _add_limit(facts: Facts, evidence: Evidence | None) -> None:
    finding = facts.finding
    with faults.optional("finding the limit"):
        facts.limit = find_limit(facts, evidence.limit_address if evidence else None) or facts.limit
        source, earlier = facts.limit.source, finding.limit
        if source and (earlier is None or (earlier.inferred and not source.inferred)):
            finding.limit = source
        mark_lookup(facts)
    with faults.optional("naming the tokens"):
        if finding.picture and not finding.picture.tokens and facts.kind == "token" and facts.vocabulary:
            name_tokens(finding.picture, facts.vocabulary.text)


def _is_worse(new: list[Advice], old: list[Advice], facts: Facts) -> bool:
    """Says whether the old advice should stay.

    Later calls lack the frames, and the user's variables may have changed, so only new evidence may overrule it.
    """
    if not old:
        return False
    if new and new[0].cause == old[0].cause:
        gains = [_RANKS.get(each[0].certainty, 0) + any(part.fix for part in each) for each in (old, new)]
        lists_more_samples = facts.scan and old[0].cause in _LISTING_CAUSES
        return gains[1] < gains[0] if lists_more_samples else gains[1] <= gains[0]
    knows_more = (facts.scan and facts.prevalence.complete) or facts.origin.first_non_finite is not None
    if knows_more and old[0].certainty != "shown":
        return not new and facts.role not in ("label", "mask", "category") and not facts.is_non_finite
    if not new or (old[0].certainty == "shown" and not knows_more):
        return True
    return _RANKS.get(new[0].certainty, 0) < _RANKS.get(old[0].certainty, 0)


def _disagreement(facts: Facts) -> str:
    """Says which quantities disagree, for when no cause fits. That follows from the evidence alone."""
    finding = facts.finding
    subject = facts.subject(f"The argument `{finding.tensors[0].name}`")
    holds = f"{subject} holds {some(map(number, finding.bad_values))}"
    if facts.kind == "assertion":
        text = "The program's own assertion is false. Print the values in its condition just before it."
    elif finding.bound is not None and not facts.is_non_finite:
        text = f"{holds}, but {the_size(facts)}."
    elif facts.is_non_finite:
        text = f"{holds}. Find where the first NaN or inf appears; replacing it here would hide that."
    else:
        low, high = finding.valid.low, finding.valid.high
        ends = [f"{name} {number(end)}" for name, end in (("at least", low), ("at most", high)) if end is not None]
        is_own_value = facts.kind in ("offset", "nonnegative", "probability", "weight")
        measured = "it" if is_own_value else "what it adds up or steps to"
        text = f"{subject} gives {some(map(number, finding.bad_values))}, but {measured} must be {' and '.join(ends)}."
    text += route(facts)
    if facts.prevalence.complete and facts.prevalence.amount == "many":
        text += f" {how_many(facts)} are affected, which is too many to be mistakes."
    return f"{text} {usual_causes(facts.role)}".strip()


def _further_evidence(facts: Facts, is_settled: bool) -> list[str]:
    """Names the buttons that would tell more, and that have not been used yet."""
    report, steps = facts.report, []
    is_listing = any(advice.cause in _LISTING_CAUSES for advice in report.advice)
    is_from_samples = facts.origin.made_by not in ("collator", "loop", "model") or facts.origin.length_limit
    # A notebook offers the scan after the first advice is written, wherever the dataset is known.
    will_be_offered = bool(facts.origin.dataset_size) and facts.finding.site.cell is not None
    can_scan = report.scan.state == "not_run" if report.scan else will_be_offered
    if can_scan and is_from_samples and not facts.is_non_finite and not facts.origin.changes_when_read:
        is_counted = all(each.cause in _COUNTED for each in report.advice[:1])
        if is_listing and facts.origin.samples and not (is_settled and facts.prevalence.complete):
            steps.append(f"{_SCAN} shows whether there are more.")
        elif is_counted and not is_settled and not facts.prevalence.whole:
            steps.append(f"{_SCAN} counts the values in the whole dataset, which settles it.")
    can_replay = report.replay.state == "not_run" and not report.replay.detail and report.context != "ended"
    if can_replay and facts.is_non_finite and not is_settled:
        steps.append("A replay on CPU (`%cudadoc replay`) finds the operation that made the first NaN or inf.")
    return steps
