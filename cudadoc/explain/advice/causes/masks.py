"""Segmentation masks that were treated as pictures."""

from __future__ import annotations

from .. import thresholds
from ..facts import Facts
from ..fixes import masks, recode, samples
from ..phrases import some, the_size
from ..proposal import Proposal
from .markers import ignored_by_the_loss


def blended(facts: Facts) -> list[Proposal]:
    bad, counts = facts.numbers, facts.batch_counts
    if facts.role != "mask" or bad[0] < 0 or facts.largest > 255 or bad == [255]:
        return []
    edits = masks.nearest_resize(facts)
    if counts:
        common = sorted(counts, key=counts.__getitem__)[-facts.bound - 1 :]
        between = [value for value in counts if not facts.is_valid(value) and value != 255 and value not in common]
        share = sum(counts[value] for value in between) / facts.count
        is_border = share < thresholds.BORDER_PIXELS * (2 if edits else 1)
        fits = is_border and len(between) >= (2 if edits else thresholds.BLENDED_VALUES)
    else:
        fits = bool(edits) and bad[-1] > 2 * facts.bound
    if not fits or (facts.largest < thresholds.BRIGHT and not edits):
        return []
    text = (
        f"Values such as {some(bad[:: len(bad) // 3 + 1])} in {facts.subject('the mask')} lie between its real ones, "
        "so it was probably resized like a picture, which blends the class numbers along each border"
    )
    text += "." if edits else " (saving it as a JPEG does too)."
    text += " Resize masks with nearest-neighbour sampling, and store them as PNG."
    proposals = [Proposal("mask_blended", text, edits)]
    if facts.largest == 255 and facts.ignored not in (None, 255):
        is_binary = facts.bound == 2 and counts.get(1, 0) < counts.get(255, 0) * thresholds.RARE_BESIDE_A_CLASS
        rest = "That leaves 255, which probably marks unlabelled pixels"
        proposals.append(_white_as_one(facts) if is_binary else ignored_by_the_loss(facts, 255, rest))
    return proposals


def black_and_white(facts: Facts) -> list[Proposal]:
    """Recognises a 255 that is the foreground. Ignoring it would train on the background alone, without any error."""
    if not facts.is_class or facts.numbers != [255] or facts.bound > 2 or 1 in facts.prevalence.counts:
        return []
    return [_white_as_one(facts)] if facts.role == "mask" and not facts.marker_declaration(255) else []


def _white_as_one(facts: Facts) -> Proposal:
    text = (
        f"The 255 in {facts.subject('the mask')} is probably the white of a black and white image, and ignoring it "
        "would leave only background. "
    )
    if not facts.prevalence.counts:
        text += "(If the mask also holds 1, then 255 means unlabelled: pass `ignore_index=255` instead.) "
    covers, edits = recode.recode(facts, recode.arithmetic("{x} // 255"))
    text += f"Make it class 1.{covers}"
    if facts.bound == 1:
        text += " The model then needs two outputs, or `BCEWithLogitsLoss` for its one."
    return Proposal("mask_0_255", text, edits, "shown" if facts.prevalence.whole else "likely")


def colours(facts: Facts) -> list[Proposal]:
    """Recognises a palette's grey levels or channels, by a few bright values that cover whole regions."""
    found = facts.prevalence
    values = [value for value in found.counts if value != 255 or len(found.counts) <= facts.bound]
    bright = [value for value in values if value >= facts.bound]
    if facts.role != "mask" or not bright or found.amount == "few" or min(values) < 0 or facts.numbers == [255]:
        return []
    has_small_classes = any(0 < value < facts.bound for value in values) and facts.bound < 10
    if max(bright) > 255 or max(bright) < 3 * facts.bound or len(values) > facts.bound + 1 or has_small_classes:
        return []
    text = (
        f"{facts.subject('The mask')} holds {some(found.counts)}, which are probably colours or grey levels and not "
        f"class numbers, and {the_size(facts)}. "
    )
    if edits := masks.without_conversion(facts):
        text += (
            "A palette image stores the class numbers, and `convert` replaces them by their colours. See whether the "
            'file\'s `mode` is "P"; if so, read it as it is.'
        )
        proposals = [Proposal("mask_colours", text, edits)]
        if len(values) == facts.bound:
            covers, mapped = recode.recode(facts, recode.renumber(facts, values))
            text = f"If it has no palette, map each value to a class.{covers}"
            proposals.append(Proposal("mask_colours", text, mapped, purpose="alternative"))
        return proposals
    text += "Renumber them: map each to its class, with one table for all the masks."
    if len(values) != facts.bound:
        text += " Count the values to find them all."
        return [Proposal("mask_colours", text, samples.count_values(facts), purpose="check")]
    covers, edits = recode.recode(facts, recode.renumber(facts, values))
    return [Proposal("mask_colours", text + covers, edits, "shown" if found.whole else "likely")]
