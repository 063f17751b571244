"""Judges the facts. Every rule that applies is asked, and every reading that fits is kept.

The culprit decides which rules apply. Where a library's call, the shapes or a step of the user's code account for the
value, the data is not to blame. Otherwise the value is stored, and the counts speak.
"""

import typing

from ....report.advice import Certainty
from ..facts import Facts
from ..hints import HINTS
from ..hypothesis import Hypothesis
from . import computed, nan_stop, non_finite, numbering, probabilities, shapes

_RANKS = {certainty: rank for rank, certainty in enumerate(typing.get_args(Certainty))}


def judge(facts: Facts) -> list[Hypothesis]:
    """Lists the readings, the best borne out first. If none is ahead of the others, "undecided" comes before them."""
    if facts.finding.is_nan_stop:
        return nan_stop.explain(facts)
    if facts.is_data_changed:
        return computed.changed_by_reading(facts)
    if facts.is_non_finite:
        return _ranked([each for rule in non_finite.RULES for each in rule(facts)])
    if not facts.numbers or (facts.finding.bound is None and facts.role != "image_slots"):
        return _ranked([each for rule in probabilities.RULES for each in rule(facts)])
    if found := [each for rule in (*HINTS, computed.explain, *shapes.RULES) for each in rule(facts)]:
        return _ranked(found)
    found = _ranked(numbering.explain(facts))
    if not found:
        is_label = facts.kind == "label" and facts.role in ("label", "mask") and not facts.is_negative
        return [numbering.undecided(facts, has_readings=False)] if is_label else []
    is_ahead = found[0].certainty not in ("open", *(each.certainty for each in found[1:]))
    return found if is_ahead else [numbering.undecided(facts, has_readings=True), *found]


def _ranked(found: list[Hypothesis]) -> list[Hypothesis]:
    """Orders readings by their certainty. One that is shown leaves no room for others."""
    shown = [each for each in found if each.certainty == "shown"]
    return shown or sorted(found, key=lambda each: -_RANKS[each.certainty])
