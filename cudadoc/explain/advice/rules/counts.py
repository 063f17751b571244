"""The rules over counts of stored values. Each is a pure function of a `Case`, and every reading that fits is kept."""

from dataclasses import dataclass, field
from typing import Literal

from ....report.advice import Certainty
from ....report.usual_causes import Role
from .. import thresholds
from ..facts.prevalence import Prevalence
from ..facts.role import CLASS_ROLES

SizeSource = Literal["constant", "largest", "distinct", "computed"]
USUAL_MARKS = (-1, -100, 255)


@dataclass(frozen=True)
class Case:
    """Plain numbers: no names, no source and no tensors."""

    role: Role
    bound: int
    bad: list[int]  # the bad values of the failing batch, in order
    lowest: int  # of the failing batch
    largest: int
    elements: int
    distinct: int | None
    own: Prevalence  # the failing split, or else the batch
    others: list[Prevalence] = field(default_factory=list)
    first: int = 0  # the lowest number of a real class: 1 where 0 is padding, the blank or the background
    is_table: bool = False  # the bound is an embedding's number of rows
    is_pretrained: bool = False
    size_source: SizeSource = "constant"  # how the code works the bound out from the data
    named: list[range] = field(default_factory=list)  # the numbers in each list of class names
    may_be_named: bool = False  # a list that the code does not use would name each label, and a 0 that never occurs
    is_marked: bool = False  # the code writes, pads with or ignores the one bad value
    dataset_size: int | None = None

    @property
    def is_class(self) -> bool:
        return self.role in CLASS_ROLES

    @property
    def own_values(self) -> list[int]:
        seen = {*self.own.counts, *self.bad, self.largest, *([] if self.own.counts else [self.lowest])}
        return sorted(seen - set(range(self.first)))

    @property
    def values(self) -> list[int]:
        """Lists the values of all splits."""
        others = {value for other in self.others for value in other.counts if value >= self.first or value < 0}
        return sorted({*self.own_values, *others})

    @property
    def needed(self) -> int:
        """Returns the size that would hold every value known."""
        return max([*self.values, *(each.highest or 0 for each in (self.own, *self.others))]) + 1

    @property
    def is_well_sampled(self) -> bool:
        """Says whether a class that is absent is surely no chance."""
        if self.own.whole:
            return sum(self.own.counts.values()) >= self.bound
        return self.role != "mask" and self.elements >= thresholds.DRAWS_PER_CLASS * self.bound

    @property
    def names_the_values(self) -> bool:
        return any(self.bad[0] in numbers and self.needed - 1 in numbers for numbers in self.named)


def shifted(case: Case) -> Certainty | None:
    """The values are one too high or one too low throughout."""
    values, own, bound = case.own_values, case.own, case.bound
    if case.bad == [-1]:
        if not case.is_class or case.is_marked or own.amount == "few" or case.needed >= bound or len(values) == 1:
            return None
        if values != list(range(-1, bound - 1)):
            return None if own.whole or case.is_well_sampled else "open"
        return "shown" if own.whole else "likely" if case.is_well_sampled else "open"
    if values[-1] != bound or values[0] <= case.first or bound < 2 or any(len(each) > bound for each in case.named):
        return None
    if range(1, bound + 1) in case.named:
        return "shown"
    if case.may_be_named:
        return "open"
    is_dense = len(values) >= thresholds.FILLED * (bound - case.first) or values[0] == case.first + 1
    if own.whole and case.is_well_sampled:
        return "shown" if is_dense else None
    if case.is_well_sampled and values[0] == case.first + 1:
        return "likely"
    return "open" if case.role != "index" and case.distinct != 1 else None


def gaps(case: Case) -> Certainty | None:
    """There are no more different values than there is room for, but they are not consecutive."""
    values, own, room = case.values, case.own, case.bound - case.first
    if case.role in ("token", "timestep") or room < 2 or not own.counts or case.names_the_values:
        return None
    if values[0] < 0:
        return ("shown" if own.whole else "likely") if values == [-1, 1] and room == 2 and not case.is_marked else None
    is_shift = values[-1] == case.bound and values[0] > case.first
    is_void = values[-1] == 255 and values[-2:-1] < [case.bound] and (room > 2 or values[0] > 0)
    if len(values) > room or is_shift or is_void or (own.amount == "few" and case.role == "mask"):
        return None
    is_repeated = sum(own.counts.values()) >= thresholds.DRAWS_PER_CLASS * len(values)
    if len(values) == room and (own.whole or is_repeated):
        return "shown" if own.whole else "likely"
    bad = [value for value in values if value >= case.bound]
    is_far = len(bad) > 1 and values[-1] >= thresholds.FAR_APART * case.bound and own.amount == "many"
    is_raw = (is_far and (is_repeated or not case.is_class)) or (case.size_source == "distinct" and len(bad) > 1)
    return "likely" if is_raw and not splits_differ(case) else None


def mark(case: Case) -> Certainty | None:
    """One value stands for padding or a missing label."""
    own, value = case.own, case.bad[0]
    is_alone = [each for each in case.own_values if not 0 <= each < case.bound] == [value]
    if not is_alone or case.role in ("ctc_target", "box_label", "node") or (case.role == "index" and value >= 0):
        return None
    if case.is_marked:
        return "shown"
    is_byte = value == 255 and case.is_class and case.bound <= thresholds.BYTE_CLASSES
    if not (value in (-1, -100) or is_byte) or shifted(case) in ("shown", "likely") or gaps(case):
        return None
    if own.amount == "few" and value != -100:
        return "open"
    if value == -1:
        return "open" if shifted(case) else "likely"
    return "shown" if own.whole else "likely"


def strays(case: Case) -> Certainty | None:
    """A few samples hold a wrong value, in data that is otherwise right."""
    if case.own.amount != "few" or case.names_the_values or case.bad == [-100] or shifted(case) == "shown":
        return None
    has_rival = mark(case) or too_small(case) or splits_differ(case)
    return "shown" if case.own.complete and not has_rival else "likely"


def too_small(case: Case) -> Certainty | None:
    """The values are real, and the layer lacks room for them. A larger one always ends the error, so it needs proof."""
    own, values, bound, needed = case.own, case.values, case.bound, case.needed
    if case.bad[0] < 0 or not (case.is_class or case.is_table) or (case.is_table and case.is_pretrained):
        return None
    if shifted(case) in ("shown", "likely") or splits_differ(case) == "shown" or gaps(case) or not_classes(case):
        return None
    if case.size_source == "largest" and needed == bound + 1:
        return "shown"
    if case.names_the_values:
        return "likely" if own.amount == "few" else "shown"
    if own.amount == "few":
        return "open" if needed == bound + 1 and case.role != "mask" else None
    if shifted(case):
        return "open"
    if case.first and needed == bound + 1:
        return "shown" if case.first in values else "likely"
    extra = [value for value in values if value >= bound]
    is_filled = len(values) >= thresholds.FILLED * (needed - case.first) and 2 * len(extra) > needed - bound
    if (own.whole or own.highest) and own.amount == "many":
        return "shown" if is_filled else "likely" if case.is_table and len(extra) > 1 else None
    is_plausible = case.is_table and is_filled if own.whole else _is_fair_sample(case)
    return "likely" if is_plausible else None


def _is_fair_sample(case: Case) -> bool:
    """Says whether the batch could be a fair sample of all that is `needed`, and not valid values with a stray one."""
    bad, needed = case.bad, case.needed
    if case.distinct is None or (case.role == "mask" and needed > 2 * thresholds.BRIGHT):
        return False
    if len(bad) < 2 and (case.is_table or case.own.amount != "many"):
        return False
    if case.is_table and len(bad) >= thresholds.FAIR_BATCH:  # words are far from evenly used
        return True
    if case.is_table and needed > thresholds.FAR_APART * case.bound and case.elements < thresholds.FAIR_BATCH:
        return False
    expected_distinct = needed * (1 - (1 - 1 / needed) ** case.elements)
    is_varied = (len(bad) > 1 or needed <= 2 * case.bound) and case.distinct >= thresholds.FAIR * expected_distinct
    return bad == list(range(case.bound, needed)) or is_varied


def splits_differ(case: Case) -> Certainty | None:
    """A larger split fills the range exactly, and this one has more."""
    own, full = case.own, list(range(case.bound))
    is_filled = any(list(other.counts) == full and other.samples > sum(own.counts.values()) for other in case.others)
    if not is_filled or case.bad[0] < 0 or not own.whole or shifted(case) or case.role == "mask":
        return None
    return "shown" if case.size_source != "constant" else "open" if case.is_table else None


def not_classes(case: Case) -> Certainty | None:
    """The labels are row numbers or quantities. A layer that wide would run, and learn nothing."""
    counts, size = case.own.counts, case.dataset_size
    if case.role != "label" or case.named or case.own.amount != "many":
        return None
    is_quantity = case.bound == 1 and len(counts) > thresholds.MAX_CLASSES_FOR_ONE_OUTPUT
    never_repeats = set(counts.values()) == {1} and len(counts) > case.bound
    is_row_number = never_repeats and size and thresholds.FILLED * size <= case.largest < size
    return "likely" if is_quantity or is_row_number else None
