"""What to do when no cause fits: the quantities that disagree, where each was set, and how to learn more."""

from __future__ import annotations

import ast

from ...report.render.words import number
from ...report.usual_causes import usual_causes
from .facts import Facts
from .phrases import how_many, some, the_size

LISTING_CAUSES = ("stray_samples", "sequence_too_long")  # their advice names samples, of which a scan finds more
_COUNTED_CAUSES = {  # those that a count of the whole dataset settles
    *("undecided", "labels_one_based", "ids_not_contiguous", "too_few_outputs", "table_too_small", "ignore_index")
}
_SCAN = '"Find all bad samples" (`%cudadoc scan`)'
_MAX_PLACES = 3


def disagreement(facts: Facts) -> str:
    """Says which quantities disagree. That follows from the evidence alone, and guesses at nothing."""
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
    if places := _places(facts):
        text += f" It comes by way of {'; '.join(places)}."
    if facts.prevalence.complete and facts.prevalence.amount == "many":
        text += f" {how_many(facts)} are affected, which is too many to be mistakes."
    return f"{text} {usual_causes(facts.role)}".strip()


def further_evidence(facts: Facts, is_settled: bool) -> list[str]:
    """Names the buttons that would tell more, and that have not been used yet."""
    report, steps = facts.report, []
    is_listing = any(advice.cause in LISTING_CAUSES for advice in report.advice)
    is_from_samples = facts.origin.made_by not in ("collator", "loop", "model") or facts.origin.length_limit
    # A notebook offers the scan after the first advice is written, wherever the dataset is known.
    will_be_offered = bool(facts.origin.dataset_size) and facts.finding.site.cell is not None
    can_scan = report.scan.state == "not_run" if report.scan else will_be_offered
    if can_scan and is_from_samples and not facts.is_non_finite and not facts.origin.changes_when_read:
        is_counted = all(each.cause in _COUNTED_CAUSES for each in report.advice[:1])
        if is_listing and facts.origin.samples and not (is_settled and facts.prevalence.complete):
            steps.append(f"{_SCAN} shows whether there are more.")
        elif is_counted and not is_settled and not facts.prevalence.whole:
            steps.append(f"{_SCAN} counts the values in the whole dataset, which settles it.")
    can_replay = report.replay.state == "not_run" and not report.replay.detail and report.context != "ended"
    if can_replay and facts.is_non_finite and not is_settled:
        steps.append("A replay on CPU (`%cudadoc replay`) finds the operation that made the first NaN or inf.")
    return steps


def _places(facts: Facts) -> list[str]:
    """Lists the lines that compute the value, nearest first."""
    failing = facts.call and facts.call.statement
    hops = (hop for hop in facts.flow if hop.statement is not failing and not isinstance(hop.node, ast.Name))
    made_at = [facts.origin.made_at.where] if facts.origin.made_at else []
    return made_at or list(dict.fromkeys(hop.statement.where for hop in hops))[:_MAX_PLACES]
