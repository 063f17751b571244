"""Whether few enough batches are bad to skip them, and the count of those that were."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ...explain.advice.facts.prevalence import Prevalence
from ...explain.advice.thresholds import REPEATS_OF_A_CLASS
from ...explain.samples import tracking
from ...report import Finding, Origin, Report, Skipped
from .held import Refusal

# These are choices, and were not fitted to data.
_FEW = 8  # batches may be skipped at any rate
_SHARE = 0.05  # of the batches beyond those
_EXPECTED_SHARE = 0.03  # at which a resume is offered, so that chance is unlikely to end it
_MOST_OF_AN_EPOCH = 0.3
_LATE = 20  # calls that passed before the stop, where the data has not been counted


class TooEarlyToTell(Refusal):
    """A scan may yet show that few samples are bad."""


class Batch(NamedTuple):
    """What is known of a failing batch that came from a loader."""

    epoch: int = 0  # when its epoch began, and when it was drawn, in batches of any loader
    drawn: int = 0
    size: int | None = None
    dataset: object = None  # tells one from another of the same name, as in each fold


def failing_batch() -> Batch:
    for epoch in tracking.recent()[:1]:
        return Batch(epoch.began, epoch.used, len(epoch.failing or ()) or None, epoch.dataset_identity)
    return Batch()


def require_rare(report: Report, found: Prevalence | None, batch: Batch) -> float | None:
    """Raises Refusal unless few batches are bad. Returns their share: None without a count, 0 for a part of one."""
    assert report.finding
    origin, cause = report.finding.origin or Origin(), report.advice[0].cause if report.advice else None
    if origin.non_finite_parameters:
        raise Refusal("the weights hold NaN or inf, so later batches would fail too")
    if found and found.amount == "many":
        counted = f"{found.bad_samples:,} of {found.samples:,} samples" + ("" if found.complete else " looked at")
        raise Refusal(f"the value is too widespread for a mistake ({counted}), and skipping it could hide a class")
    if cause in ("too_few_outputs", "table_too_small", "tokens_added"):
        raise Refusal("the value is one that the model should learn, and skipping would hide it")
    if cause in ("cache_full", "nan_in_weights", "schedule_too_short"):
        raise Refusal("the fault is not in the batch, so later batches would fail too")
    runs, share = report.finding.runs or 0, None
    shape = report.finding.tensors[0].shape if report.finding.tensors else []
    is_one_each = found and 0 < sum(found.counts.values()) <= found.samples  # so the argument's size is the batch's
    size = batch.size or (math.prod(shape) if is_one_each else shape[0] if origin.arrays and shape else 0)
    if found and found.complete and size:
        batches = math.ceil(found.samples / size)
        bad = batches * (1 - (1 - 1 / batches) ** found.bad_samples)
        if batches == 1:
            raise Refusal("each batch is all of the data, so each would fail")
        if bad > min(_FEW + _EXPECTED_SHARE * batches, max(1, _MOST_OF_AN_EPOCH * batches)):
            raise Refusal(f"about {bad:,.0f} of every {batches:,} batches would be lost with their good samples")
        share = bad / batches
    is_few = found and found.amount == "few" and (batch.size or runs > 1)  # with no loader, all passes may be alike
    if not is_few and max(runs, batch.drawn - batch.epoch) < _LATE:
        scan = ". `%cudadoc scan` may tell" if report.scan and report.scan.state == "not_run" else ""
        raise TooEarlyToTell(f"the stop came early, and nothing shows that few batches are bad{scan}")
    return share or (0 if is_few else None)


@dataclass
class _Loop:
    skipped: Skipped
    credit: float = _FEW  # each new bad batch takes 1, and each good one gives back a share
    done: int | None = None  # the count of batches at the last skip
    last: object = None  # that batch's bad values and their places
    past_the_last_class: int = 0  # the batches with that label
    lost: Counter[int] = field(default_factory=Counter)  # samples, by their epoch


class Tally:
    """The batches that one resume has skipped, by their loops."""

    def __init__(self) -> None:
        self.expected_share: float | None = None  # as `require_rare` gives it
        self._loops: dict[object, _Loop] = {}

    @property
    def skipped(self) -> list[Skipped]:
        return [loop.skipped for loop in self._loops.values()]

    def add(self, where: str, trains: bool, finding: Finding, batch: Batch) -> None:
        """Counts a batch that is about to be skipped. Raises Refusal if it is one too many."""
        origin = finding.origin or Origin()
        key, samples = (where, trains, batch.dataset or origin.dataset), origin.samples or origin.came_with
        loop = self._loops.setdefault(key, _Loop(Skipped(where, trains, unit=origin.unit)))
        self._charge(loop, finding, batch, is_known=bool(samples) and set(samples) <= set(loop.skipped.bad_samples))
        skipped = loop.skipped
        skipped.loader, skipped.dataset = skipped.loader or origin.loader, skipped.dataset or origin.dataset
        skipped.batches, skipped.untraced = skipped.batches + 1, skipped.untraced + (not samples)
        skipped.bad_samples = sorted({*skipped.bad_samples, *samples})
        loop.lost[batch.epoch] += batch.size or 0
        skipped.most_samples = max(loop.lost.values()) or None

    def _charge(self, loop: _Loop, finding: Finding, batch: Batch, is_known: bool) -> None:
        """Takes a batch from a loop's credit. One with known samples, as each epoch brings, is free."""
        done, bad = batch.drawn or finding.runs or 0, (finding.bad_values, finding.bad_positions)
        passed = 0 if loop.done is None else max(0, done - loop.done - 1)
        if not (passed or batch.drawn) and bad == loop.last and is_known:
            raise Refusal("the loop took the same batch again")
        is_new_epoch = passed and batch.epoch not in loop.lost
        earned = _FEW if is_new_epoch else max(_SHARE, 2 * (self.expected_share or 0)) * passed
        loop.credit, loop.done, loop.last = min(_FEW, loop.credit + earned) - (not (is_known and passed)), done, bad
        if loop.credit < 0:
            raise Refusal("more than a few batches are bad, and skipping them all could hide a whole class")
        if finding.valid.kind == "label" and finding.bound in finding.bad_values and not is_known:
            loop.past_the_last_class += 1
        if self.expected_share is None and loop.past_the_last_class >= REPEATS_OF_A_CLASS:
            raise Refusal(f"label {finding.bound} keeps coming, so it may be a class that the model lacks")
