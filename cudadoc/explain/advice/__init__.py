"""From a finding to the setting behind its limit, a likely cause and a fix.

`facts` gathers what is known, `causes` judges it and `fixes` writes the lines to paste. All this runs among objects
that it must not disturb: it runs none of the user's code, reads a GPU tensor's values only while the GPU is alive,
and gives every search a budget.
"""

from __future__ import annotations

import typing
from collections.abc import Mapping, Sequence
from types import FrameType

from ...capture.evidence.picture import name_tokens
from ...capture.evidence.verdict import Evidence
from ...report import Advice, Error, Finding, Report
from ...report.advice import Certainty
from ...support import faults
from .causes import causes_for
from .facts import Facts
from .facts.limit import find_limit, mark_lookup, tables_of_size
from .next_step import LISTING_CAUSES, disagreement, further_evidence
from .proposal import to_advice

__all__ = ["add_limit", "enrich", "tables_of_size"]

_RANKS = {certainty: rank for rank, certainty in enumerate(typing.get_args(Certainty))}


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
        advice = _first_answer(facts)
        if not _is_worse(advice, report.advice, facts):
            report.advice = advice
        is_settled = bool(report.advice) and report.advice[0].certainty == "shown"
        with faults.optional("the next step"):
            report.suggestions = [] if report.advice else [disagreement(facts)]
            report.suggestions += further_evidence(facts, is_settled)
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


def _first_answer(facts: Facts) -> list[Advice]:
    """Asks the causes in turn. A fault ends the search, since a cause counts on the earlier ones being ruled out."""
    with faults.optional("the advice"):
        return to_advice(facts, next(filter(None, (cause(facts) for cause in causes_for(facts))), []))
    return []


def _is_worse(new: list[Advice], old: list[Advice], facts: Facts) -> bool:
    """Says whether the old advice should stay.

    Later calls lack the frames, and the user's variables may have changed, so only new evidence may overrule it.
    """
    if not old:
        return False
    if new and new[0].cause == old[0].cause:
        gains = [_RANKS.get(each[0].certainty, 0) + any(part.fix for part in each) for each in (old, new)]
        lists_more_samples = facts.scan and old[0].cause in LISTING_CAUSES
        return gains[1] < gains[0] if lists_more_samples else gains[1] <= gains[0]
    knows_more = (facts.scan and facts.prevalence.complete) or facts.origin.first_non_finite is not None
    if knows_more and old[0].certainty != "shown":
        return not new and facts.role not in ("label", "mask", "category") and not facts.is_non_finite
    if not new or (old[0].certainty == "shown" and not knows_more):
        return True
    return _RANKS.get(new[0].certainty, 0) < _RANKS.get(old[0].certainty, 0)
