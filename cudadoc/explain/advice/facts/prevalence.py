"""How widespread the bad value is. In a few samples it is a fault of the data; in many it is an encoding."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Literal

from ....capture.rules.check import is_bad
from ....report.usual_causes import Role
from ...census import MAX_BAD_ROWS, Census
from ...stored_numbers import Numbers
from .. import thresholds
from .basic import BasicFacts
from .columns import Column
from .role import CLASS_ROLES

Amount = Literal["few", "many", "unknown"]


@dataclass
class Prevalence(Census):
    """The widest census at hand, of a batch, a survey, a stored column or a scan, and what it amounts to."""

    counts: dict[int, int] = field(default_factory=dict)  # type: ignore[assignment]  # without the ignored value
    whole: bool = False  # `counts` covers all the data, and not one batch
    amount: Amount = "unknown"


def measure_prevalence(facts: BasicFacts, role: Role, column: Column | None) -> Prevalence:
    scan, origin, values = facts.scan, facts.origin, facts.values
    found = Prevalence(facts.subject("this batch"), counts=facts.batch_counts)
    if values is not None and values.dim() and not values.is_floating_point():
        found.samples, found.bad_samples = len(values), len(_bad_rows(facts, Numbers(values.long())))
    is_full = len(facts.batch_counts) == facts.bound and facts.count >= thresholds.DRAWS_PER_CLASS * facts.bound
    if is_full and role == "label" and facts.is_filtered and not column:
        found.amount = "many"  # a filter keeps as many classes as there are outputs, whatever lies beneath it
        return found
    if is_surveyed := bool(origin.surveyed) and origin.length_limit is None:
        found.size, found.samples, found.bad_samples = origin.dataset_size, origin.surveyed, max(origin.affected, 1)
    if column:
        rows, size = _bad_rows(facts, column.numbers), column.numbers.row_count
        found = Prevalence(f"`{column.path}`", size, size, len(rows), rows[:MAX_BAD_ROWS], column.counts, whole=True)
    if scan and scan.offender_count and scan.length_limit is None:
        found.size, found.samples, found.bad_samples = scan.scanned, scan.scanned, scan.offender_count
        counts = {**scan.valid_counts, **scan.value_counts}
        if not column and scan.valid_counts and all(value.lstrip("-").isdecimal() for value in counts):
            found.counts = dict(sorted((int(value), count) for value, count in counts.items()))
            found.split, found.whole = f"`{scan.dataset}`" if scan.dataset else "the dataset", True
    found.counts = {value: count for value, count in found.counts.items() if value != facts.ignored}
    if found.samples:
        found.amount = _amount(facts, role, found, is_batch=not (is_surveyed or found.complete))
    return found


def _bad_rows(facts: BasicFacts, numbers: Numbers) -> list[int]:
    return numbers.rows_where(is_bad(numbers.values, facts.finding.valid)).tolist()


def _amount(facts: BasicFacts, role: Role, found: Prevalence, is_batch: bool) -> Amount:
    share, is_one = found.bad_samples / found.samples, found.bad_samples == 1
    is_few, is_repeated = share <= thresholds.FEW_SAMPLES, found.bad_samples >= thresholds.REPEATS_OF_A_CLASS
    bad = [count for value, count in found.counts.items() if not facts.is_valid(value)]
    valid = [count for value, count in found.counts.items() if facts.is_valid(value)]
    if role == "mask" and bad:
        is_stray = sum(bad) <= thresholds.STRAY_PIXELS * sum(found.counts.values())
        if is_few or (is_stray and (share <= thresholds.FEW_MASKS or (is_one and not is_batch))):
            return "few"
        return "unknown" if (is_batch and is_stray) or is_one else "many"
    if is_batch:
        return "many" if is_repeated and not is_few else "unknown"
    if found.whole and bad and valid:
        continues_a_long_tail = max(found.counts) == facts.bound + len(bad) - 1 and 2 * max(bad) >= min(valid)
        is_rare = max(bad) <= thresholds.RARE_BESIDE_A_CLASS * statistics.median(valid) and not continues_a_long_tail
    else:
        is_rare = share <= thresholds.RARE_BESIDE_A_CLASS / max(facts.bound, 1) or role not in CLASS_ROLES
    is_lone_outlier = is_one and found.samples > 1 and facts.largest > 2 * facts.bound
    if (is_few and is_rare) or is_lone_outlier:
        return "few"
    return "many" if is_repeated else "unknown"
