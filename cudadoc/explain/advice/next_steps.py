"""What a report suggests beside its advice, or in place of it: what is known, and the buttons that would tell more."""

from ...report.render.words import number
from ...report.usual_causes import usual_causes
from .facts import Facts
from .hypothesis import Hypothesis
from .phrases import how_many, route, some, the_size


def disagreement(facts: Facts) -> str:
    """Says which quantities disagree, for when no cause fits. That follows from the evidence alone."""
    finding = facts.finding
    subject = facts.subject(f"The argument `{finding.tensors[0].name}`")
    holds = f"{subject} holds {some(map(number, finding.bad_values))}"
    if facts.kind == "assertion":
        text = "The program's own assertion is false. Print the values in its condition just before it."
    elif facts.is_non_finite and facts.numbers and not facts.origin.from_non_finite:
        text = f"{holds}, an end of its integer type. A cast of NaN gives that, and some programs use it as a mark."
    elif facts.is_non_finite:
        text = f"{holds}. Find where the first NaN or inf appears; replacing it here would hide that."
    elif finding.bound is not None:
        text = f"{holds}, but {the_size(facts)}."
    else:
        text = f"The fault is in how {facts.subject('that argument')} is computed."
    text += route(facts)
    if facts.prevalence.complete and facts.prevalence.amount == "many":
        text += f" {how_many(facts)} are affected, which is too many to be mistakes."
    return f"{text} {usual_causes(facts.role)}".strip()


def wants_scan(facts: Facts, hypotheses: list[Hypothesis]) -> bool:
    """Says whether a count of all the samples could settle the cause or complete the fix, and has not been made."""
    scan, origin = facts.report.scan, facts.origin
    is_from_samples = origin.made_by not in ("collator", "loop", "model") or origin.length_limit or origin.conversion
    can_scan = scan.state == "not_run" if scan else bool(origin.link) and facts.finding.site.cell is not None
    is_open = any(each.needs_count for each in hypotheses[:1]) or not (hypotheses or facts.prevalence.whole)
    return bool(can_scan and is_from_samples and is_open and not facts.is_non_finite and not origin.changes_when_read)


def further_evidence(facts: Facts, hypotheses: list[Hypothesis]) -> list[str]:
    """Names the buttons that would tell more, and that have not been used yet."""
    report, steps = facts.report, []
    if wants_scan(facts, hypotheses):
        steps.append('"Find all bad samples" (`%cudadoc scan`) counts the values in all the data, which settles it.')
    can_replay = report.replay.state == "not_run" and not report.replay.detail and report.context != "ended"
    if can_replay and facts.is_non_finite and not any(each.certainty == "shown" for each in hypotheses):
        steps.append("A replay on CPU (`%cudadoc replay`) finds the operation that made the first NaN or inf.")
    return steps
