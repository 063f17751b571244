"""One short statement over the facts for each cause. It answers with nothing unless they bear it out."""

from collections.abc import Callable

from ..facts import Facts
from ..proposal import Proposal
from . import computed, data, lookups, markers, non_finite, probabilities, sizes, tokens

CauseTest = Callable[[Facts], list[Proposal]]

# Within each list, the first that answers is the one heard.
_NON_FINITE: list[CauseTest] = [
    non_finite.tiny_temperature,
    non_finite.fully_masked_softmax,
    non_finite.in_the_inputs,
    non_finite.float16_overflow,
    non_finite.in_the_weights,
    non_finite.from_arithmetic,
]
_OUT_OF_RANGE_NUMBERS: list[CauseTest] = [
    probabilities.logits,
    probabilities.spoiled_probability,
    probabilities.targets,
    probabilities.negative_weights,
    probabilities.no_weight,
    probabilities.negative_scale,
]
_INDICES: list[CauseTest] = [
    # The role alone says what the value is.
    lookups.changed_before_backward,
    tokens.image_tokens,
    tokens.cache_full,
    tokens.too_long,
    tokens.token_types,
    lookups.split_by_data_parallel,
    # The user's declarations disagree with the model.
    data.hidden_class,
    data.other_classes,
    sizes.set_without_effect,
    sizes.swapped_arguments,
    tokens.outside_vocabulary,
    tokens.special_id,
    markers.placeholder,
    # Code made the value, so the fix is on that line and the data is not to blame.
    lookups.indexed_twice,
    lookups.numbers_the_whole_dataset,
    computed.never_filled,
    computed.wrapped_around,
    lookups.wrong_dimension,
    lookups.swapped_coordinates,
    computed.drawn_too_high,
    computed.rounded_up,
    computed.last_bucket,
    lookups.length_as_position,
    computed.shifted,
    # The value is a mark or a colour, and not a class.
    markers.blended,
    markers.black_and_white,
    markers.colours,
    data.signed,
    data.unlabelled,
    data.from_minus_one,
    markers.not_ignored,
    computed.written_constant,
    computed.made_after_loading,
    # The data holds the value.
    sizes.no_blank,
    sizes.no_background,
    data.encoded_apart,
    lookups.one_based_edges,
    sizes.by_largest_value,
    data.one_based,
    data.not_contiguous,
    data.stray,
    sizes.not_classes,
    sizes.head_not_used,
    sizes.too_few_outputs,
    sizes.table_too_small,
    data.undecided,
    lookups.found_in_another_tensor,
]


def causes_for(facts: Facts) -> list[CauseTest]:
    if facts.is_data_changed:
        return [computed.changed_by_reading]
    if facts.is_non_finite:
        return _NON_FINITE
    is_index = facts.finding.bound is not None or facts.role == "image_slots"
    return _INDICES if is_index and facts.numbers else _OUT_OF_RANGE_NUMBERS
