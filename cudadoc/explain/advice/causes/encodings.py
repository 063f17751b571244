"""Stored labels and ids that are numbered differently from the model's outputs or rows."""

from __future__ import annotations

from ....report.advice import Certainty
from .. import thresholds
from ..facts import Facts
from ..fixes import recode, samples
from ..fixes.resize import resized
from ..phrases import capitalised, noun, some, the_size
from ..proposal import Proposal
from .markers import fills_row_ends


def signed(facts: Facts) -> list[Proposal]:
    """Recognises a -1 that is a class. Ignoring it would train on the other class alone, without any error."""
    found = facts.prevalence
    is_signed = facts.is_class and facts.bound == 2 and list(found.counts) == [-1, 1]
    if not is_signed or facts.suspect("pad", "write", "default"):
        return []
    covers, edits = recode.recode(facts, recode.arithmetic("({x} + 1) // 2"))
    text = (
        f"The only values in {found.split} are -1 and 1, which probably stand for the two classes. Make them 0 and 1."
    )
    return [Proposal("labels_signed", text + covers, edits, "shown" if found.whole else "likely")]


def unlabelled(facts: Facts) -> list[Proposal]:
    """Recognises labels that are all -1. Ignoring them would give a loss over nothing."""
    found = facts.prevalence
    if facts.role != "label" or list(found.counts) != [-1] or found.counts[-1] < thresholds.REPEATS_OF_A_CLASS:
        return []
    text = f"Every label in {found.split} is -1"
    if default := facts.suspect("default"):
        text += (
            f", the default at {default.where}, so that lookup finds none of its keys. Compare their type and spelling."
        )
    else:
        text += (
            ". That is how a split without public labels is marked, such as the test split of many benchmarks. "
            "Evaluate on a split that has labels, and give this one to the model without them."
        )
    return [Proposal("no_labels", text, [], "shown" if found.whole else "likely")]


def from_minus_one(facts: Facts) -> list[Proposal]:
    """Recognises -1, 0 and 1 for three classes. Ignoring the -1 would drop a class, without any error."""
    found, bound = facts.prevalence, facts.bound
    if not facts.is_class or list(found.counts) != list(range(-1, bound - 1)) or found.amount == "few":
        return []
    if facts.suspect("pad", "write", "default", "encode") or facts.marker_declaration(-1) or fills_row_ends(facts, -1):
        return []
    if not found.whole and facts.count < thresholds.DRAWS_PER_CLASS * bound:
        return []
    covers, edits = recode.recode(facts, recode.shift(facts, 1))
    text = (
        f"The values in {found.split} run from -1 to {bound - 2}, which is one for each of the {bound} outputs, so "
        "-1 is probably a class and not padding. Add 1. (If a cell that subtracts 1 ran twice, load them afresh "
        "instead.)"
    )
    return [Proposal("labels_shifted", text + covers, edits, "shown" if found.whole else "likely")]


def runs_from_one(facts: Facts) -> bool:
    counts = facts.prevalence.counts
    lowest = min(counts) if counts else facts.finding.spread.minimum
    return facts.numbers == [facts.bound] and max([*counts, facts.bound]) == facts.bound and lowest != 0


def one_based(facts: Facts) -> list[Proposal]:
    found, bound = facts.prevalence, facts.bound
    if not runs_from_one(facts) or bound < 2 or facts.reserves_zero or facts.role == "position":
        return []
    names = next((each for each in facts.classes if each.count == bound and 0 not in each.numbers), None)
    if any(each.count > bound for each in facts.classes) and not names:
        return []
    is_dense = len(found.counts) >= thresholds.FILLED * bound or not found.whole or 1 in found.counts
    is_large = facts.finding.spread.minimum == 1 and facts.count >= thresholds.DRAWS_PER_CLASS * bound
    is_sure = names or (found.whole and sum(found.counts.values()) >= bound) or (is_large and facts.role != "mask")
    if not is_dense or (not is_sure and (facts.role == "index" or facts.finding.spread.distinct == 1)):
        return []
    seen = f"runs from 1 to {bound}" if is_sure else f"reaches exactly {bound}"
    seen += " and holds no 0" if found.counts and not is_sure else ""
    seen += f", as `{names.path}` numbers them" if names else ""
    text = (
        f"The {noun(facts)} probably count from 1: {found.split} {seen}. PyTorch counts from 0, and {the_size(facts)}."
    )
    certainty: Certainty = "shown" if names or (is_sure and found.whole) else "likely"
    if facts.kind == "token" and (edits := resized(facts, bound + 1)):
        return [Proposal("labels_one_based", f"{text} It then needs {bound + 1:,} rows.", edits, certainty)]
    splits = [each for each in facts.splits if min(each.counts) >= 1]
    covers, edits = recode.recode(facts, recode.shift(facts, -1), splits)
    if is_sure:
        return [Proposal("labels_one_based", f"{text} Subtract 1.{covers}", edits, certainty)]
    text += f" One batch cannot show that 0 never occurs: if it does, the size must be {bound + 1} instead."
    return [
        Proposal("labels_one_based", f"{text} Count the values to see.", samples.count_values(facts), "open", "check"),
        Proposal("labels_one_based", f"If there is no 0, subtract 1.{covers}", edits),
    ]


def not_contiguous(facts: Facts) -> list[Proposal]:
    found, bound = facts.prevalence, facts.bound
    is_ordered = facts.role in ("token", "position", "timestep")
    if is_ordered or facts.is_negative or bound < 2 or not found.counts or facts.reserves_zero:
        return []
    values = facts.values_in_all_splits
    is_repeated = sum(found.counts.values()) >= thresholds.DRAWS_PER_CLASS * len(values)
    is_all = len(values) == bound and (found.whole or is_repeated)
    bad = [value for value in values if value >= bound]
    is_scattered = len(bad) > 1 and bad[-1] - bad[0] >= 2 * len(bad) and found.amount == "many"
    looks_raw = is_scattered and len(values) <= bound and (is_repeated or not facts.is_class)
    looks_raw |= bool(facts.size and facts.size.counts_distinct_values) and len(values) <= bound and len(bad) > 1
    if values[0] < 0 or not (is_all or looks_raw) or (found.amount == "few" and facts.role == "mask"):
        return []
    summary = f"{len(values):,} different {noun(facts)} that go up to {values[-1]:,}"
    listing = f"only {some(values)}" if len(values) <= 6 else summary
    text = (
        f"{capitalised(found.split)} holds {listing}, and {the_size(facts)}. That is probably "
        f"their count, while the {noun(facts)} have gaps. Renumber them from 0, with one mapping for all the data."
    )
    if not is_all and not found.whole and facts.is_class:
        text += (
            " Use the dataset's own table from ids to classes if it has one, and send the ids that it leaves out to "
            "`ignore_index`."
        )
    elif not found.whole and values[-1] < 2 * bound:
        gaps = [value for value in range(values[-1]) if value not in values]
        text += f" (This is one batch. If {some(gaps)} can occur elsewhere, the size must be {values[-1] + 1} instead.)"
    covers, edits = recode.recode(facts, recode.renumber(facts, values)) if is_all or found.whole else ("", [])
    return [Proposal("ids_not_contiguous", text + covers, edits, "shown" if found.whole and is_all else "likely")]
