"""Judges the facts. Every rule that applies is asked, and every reading that fits is kept.

The value's sign and role decide which rules apply. Where a library's call, the shapes or a step of the user's code
account for the value, the data is not to blame. Otherwise the value is stored, and the counts speak.
"""

import typing
from collections.abc import Callable, Iterable

from ....report.advice import Certainty
from ....report.usual_causes import Role
from ..facts import Facts
from ..hints import categories, graphs, masks, pytorch, transformers
from ..hypothesis import Hypothesis, Readings
from . import computed, nan_stop, non_finite, numbering, probabilities, shapes

_Rules = dict[Callable[[Facts], Readings], tuple[Role, ...]]  # each with the roles that it applies to
_ANY: tuple[Role, ...] = typing.get_args(Role)
_TOO_HIGH: _Rules = {
    transformers.image_tokens: ("image_slots",),
    transformers.cache_full: ("cache_slot",),
    transformers.too_long: ("position",),
    transformers.token_types: ("token_type",),
    transformers.outside_vocabulary: ("token", "label"),
    transformers.special_id: ("token",),
    pytorch.changed_before_backward: _ANY,
    pytorch.split_by_data_parallel: ("node", "index"),
    graphs.edges_of_other_nodes: ("node",),
    categories.by_class_names: _ANY,
    categories.encoded_apart: _ANY,
    masks.blended: ("mask",),
    computed.explain: _ANY,
    shapes.indexed_twice: _ANY,
    shapes.wrong_dimension: _ANY,
    shapes.swapped_coordinates: ("index",),
    shapes.sized_for_a_subset: ("index", "category"),
    shapes.length_as_position: ("index",),
    shapes.set_without_effect: _ANY,
    shapes.head_not_used: ("label", "mask"),
    shapes.swapped_arguments: ("token", "category"),
}
_NEGATIVE: _Rules = {
    transformers.special_id: ("token",),
    transformers.placeholder: ("token",),
    transformers.labels_as_decoder_input: ("token", "category"),
    pytorch.padded_ctc_targets: ("ctc_target",),
    pytorch.changed_before_backward: _ANY,
    categories.missing_category: _ANY,
    computed.explain: _ANY,
}
_FRACTIONS: _Rules = {
    probabilities.predictions: ("prediction",),
    probabilities.targets: ("binary_target",),
    probabilities.sampling_weights: ("sampling_weight",),
    probabilities.negative_scale: ("scale",),
}


def judge(facts: Facts) -> list[Hypothesis]:
    """Lists the readings, the best borne out first. If none is ahead of the others, "undecided" comes before them."""
    if facts.finding.is_nan_stop:
        return nan_stop.explain(facts)
    if facts.is_data_changed:
        return [computed.changed_by_reading(facts)]
    if facts.is_non_finite:
        return _ranked(non_finite.explain(facts))
    is_index = facts.numbers and (facts.finding.bound is not None or facts.role == "image_slots")
    rules = _FRACTIONS if not is_index else _NEGATIVE if facts.is_negative else _TOO_HIGH
    found = _ranked(each for rule, roles in rules.items() if facts.role in roles for each in rule(facts))
    if found or not is_index:
        return found
    if found := _ranked(numbering.explain(facts)):
        is_ahead = found[0].certainty not in ("open", *(each.certainty for each in found[1:]))
        return found if is_ahead else [numbering.undecided(facts, has_readings=True), *found]
    is_label = facts.kind == "label" and facts.role in ("label", "mask") and not facts.is_negative
    return [numbering.undecided(facts, has_readings=False)] if is_label else []


def _ranked(readings: Iterable[Hypothesis]) -> list[Hypothesis]:
    """Orders readings by their certainty. One that is shown leaves no room for others."""
    found = sorted(readings, key=lambda each: -typing.get_args(Certainty).index(each.certainty))
    return [each for each in found if each.certainty == "shown"] or found
