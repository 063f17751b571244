"""What a cause answers with, and how that becomes the report's advice."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...report import Advice
from ...report.advice import Certainty, Purpose
from .facts import Facts
from .fixes.edits import Edit
from .fixes.paste import pasteable


@dataclass
class Proposal:
    cause: str
    text: str  # whole sentences, which must stand without the edits
    edits: list[Edit] = field(default_factory=list)
    certainty: Certainty = "likely"
    purpose: Purpose = "fix"


def to_advice(facts: Facts, proposals: list[Proposal]) -> list[Advice]:
    """Makes one item for each place to paste at. A check that has no line is left out, unless it comes first."""
    advice = []
    for proposal in proposals:
        cause, certainty, purpose = proposal.cause, proposals[0].certainty, proposal.purpose
        edits = pasteable(facts, proposal.edits)
        if not edits and (purpose != "check" or proposal is proposals[0]):
            advice.append(Advice(cause, proposal.text, None, certainty, purpose))
        for number, edit in enumerate(edits):
            place = _place(edit)
            text = f"And {place}" if number else f"{proposal.text} {place[0].upper()}{place[1:]}"
            site = edit.statement.site if edit.statement else None
            advice.append(Advice(cause, text, edit.code, certainty, purpose, edit.placement, site, edit.last_line))
    return advice


def _place(edit: Edit) -> str:
    if edit.statement is None:
        return "run:"
    place, first, last = edit.statement.document.place, edit.statement.line, edit.last_line
    if edit.placement == "after":
        return f"after {place}, line {last}, add:"
    if edit.placement == "before":
        return f"before {place}, line {first}, add:"
    return f"in place of {place}, {f'line {first}' if first == last else f'lines {first} to {last}'}:"
