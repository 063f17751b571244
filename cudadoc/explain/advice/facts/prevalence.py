"""How widespread the bad value is. In a few samples it is a fault of the data; in many it is an encoding."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ....capture.rules.check import is_bad
from ...stored_numbers import Numbers
from .. import thresholds

if TYPE_CHECKING:
    from . import Facts

_MAX_ROWS = 1000

Amount = Literal["few", "many", "unknown"]


@dataclass
class Prevalence:
    subject: str  # what `counts` describes, for use in a sentence
    counts: dict[int, int] = field(default_factory=dict)  # of each value but the ignored one; empty if unknown
    whole: bool = False  # `counts` covers all the data, and not one batch
    affected: int = 0  # of `surveyed` samples hold a bad value
    surveyed: int = 0
    complete: bool = False  # those are all the samples
    rows: list[int] = field(default_factory=list)  # the affected ones, in the column
    amount: Amount = "unknown"


def measure_prevalence(facts: Facts) -> Prevalence:
    scan, origin, column = facts.report.scan, facts.origin, facts.column
    found = Prevalence(facts.subject("this batch"), facts.batch_counts)
    if facts.values is not None and facts.values.dim() and not facts.values.is_floating_point():
        _count_rows(facts, found, Numbers(facts.values.long()))
        found.rows = []
    if _is_a_selection_of_classes(facts):
        found.amount = "many"
        return found
    is_batch = True
    if origin.surveyed and origin.length_limit is None:
        found.affected, found.surveyed, is_batch = max(origin.affected, 1), origin.surveyed, False
        found.complete = origin.surveyed == origin.dataset_size
    if column:
        found.subject, found.whole, found.complete, is_batch = f"`{column.path}`", True, True, False
        found.counts = {value: count for value, count in column.counts.items() if value != facts.finding.valid.ignore}
        _count_rows(facts, found, column.numbers)
    if scan and facts.scanned and scan.offender_count and scan.length_limit is None:
        found.affected, found.surveyed, found.complete, is_batch = scan.offender_count, scan.scanned, True, False
        counts = {**scan.valid_counts, **scan.value_counts}
        if not column and scan.valid_counts and all(value.lstrip("-").isdecimal() for value in counts):
            counted = sorted((int(value), count) for value, count in counts.items())
            found.counts = {value: count for value, count in counted if value != facts.finding.valid.ignore}
            found.subject, found.whole = f"`{scan.dataset}`" if scan.dataset else "the dataset", True
    found.amount = _amount(facts, found, is_batch)
    return found


def _count_rows(facts: Facts, found: Prevalence, numbers: Numbers) -> None:
    rows = numbers.rows_where(is_bad(numbers.values, facts.finding.valid))
    found.affected, found.surveyed, found.rows = len(rows), numbers.row_count, rows[:_MAX_ROWS].tolist()


def _is_a_selection_of_classes(facts: Facts) -> bool:
    """A filter keeps as many classes as there are outputs. The dataset beneath it says nothing then."""
    is_full = len(facts.batch_counts) == facts.bound and facts.count >= thresholds.DRAWS_PER_CLASS * facts.bound
    return is_full and facts.role == "label" and facts.is_filtered and not facts.column


def _amount(facts: Facts, found: Prevalence, is_batch: bool) -> Amount:
    if not found.surveyed:
        return "unknown"
    share = found.affected / found.surveyed
    bad = [count for value, count in found.counts.items() if not facts.is_valid(value)]
    valid = [count for value, count in found.counts.items() if facts.is_valid(value)]
    if facts.role == "mask" and bad:
        is_stray = sum(bad) <= thresholds.STRAY_PIXELS * sum(found.counts.values())
        if (
            is_stray and (share <= thresholds.FEW_MASKS or (found.affected == 1 and not is_batch))
        ) or share <= thresholds.FEW_SAMPLES:
            return "few"
        return "unknown" if (is_batch and is_stray) or found.affected == 1 else "many"
    if is_batch:
        return (
            "many" if found.affected >= thresholds.REPEATS_OF_A_CLASS and share > thresholds.FEW_SAMPLES else "unknown"
        )
    if found.whole and bad and valid:
        is_rare = max(bad) <= thresholds.RARE_BESIDE_A_CLASS * statistics.median(valid)
        continues_a_long_tail = max(found.counts) == facts.bound + len(bad) - 1 and 2 * max(bad) >= min(valid)
        is_rare = is_rare and not continues_a_long_tail
    else:
        is_rare = share <= thresholds.RARE_BESIDE_A_CLASS / max(facts.bound, 1) or not facts.is_class
    is_lone_outlier = found.affected == 1 < found.surveyed and facts.largest > 2 * facts.bound
    if (share <= thresholds.FEW_SAMPLES and is_rare) or is_lone_outlier:
        return "few"
    return "many" if found.affected >= thresholds.REPEATS_OF_A_CLASS else "unknown"
