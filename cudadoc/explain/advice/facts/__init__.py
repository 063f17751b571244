"""Everything known about one failure. None of it outlives one round of advice.

The rules rest on four facts: who made the value (`suspects`), how widespread it is in each split (`prevalence`,
`other_splits`), what the user declared (`classes`, `vocabulary`) and what role it has (`role`). The modules here work
them out from `BasicFacts`.
"""

from functools import cached_property

from ....program.objects import peek
from ....program.vocabularies import Classes, Vocabulary
from ....report.usual_causes import Role
from . import prevalence
from .basic import BasicFacts
from .columns import Column, ColumnSearch
from .declared import declared_classes, find_vocabularies, vocabulary_of
from .limit import Size, find_sizes
from .non_finite import NonFinite
from .prevalence import Prevalence
from .role import CLASS_ROLES, find_role
from .splits import Splits
from .suspects import WRITING, OperationKind, Suspect, find_suspects


class Facts(BasicFacts):
    non_finite = cached_property(NonFinite)
    sizes = cached_property(find_sizes)
    suspects = cached_property(find_suspects)

    @property
    def size(self) -> Size | None:
        return next(iter(self.sizes), None)

    def suspect(self, *kinds: OperationKind) -> Suspect | None:
        """Returns the nearest operation of one of these kinds that accounts for the bad value."""
        return next((each for each in self.suspects if each.kind in kinds), None)

    @property
    def writer(self) -> Suspect | None:
        """Returns the nearest operation that puts the bad value itself among the others."""
        return self.suspect(*WRITING)

    @property
    def is_non_finite(self) -> bool:
        """Says whether the fault is a NaN or inf, or may be one that was cast to an integer and that no line writes."""
        is_cast = self.origin.from_non_finite or (self.may_be_cast_nan and not self.writer)
        return is_cast or any(isinstance(value, str) for value in self.finding.bad_values)

    @cached_property
    def column(self) -> Column | None:
        """Returns the stored data that the bad argument is a batch of."""
        is_changed = self.origin.made_by == "collator" or self.origin.conversion or self.is_data_changed
        is_number = self.numbers or self.is_binary_label
        return ColumnSearch(self, self.role).behind_batch() if is_number and not is_changed else None

    @cached_property
    def splits(self) -> Splits:
        return Splits(self, ColumnSearch(self, self.role), self.column)

    @cached_property
    def prevalence(self) -> Prevalence:
        return prevalence.measure_prevalence(self, self.role, self.column)

    @cached_property
    def other_splits(self) -> list[Prevalence]:
        """Lists the counts of the other splits, stored or scanned, that the failing one was not cut from."""
        stored = [prevalence.of_column(self, each) for each in self.splits.roots if each is not self.column]
        return stored + [prevalence.of_scanned(self, each) for each in self.scanned[1:]]

    @cached_property
    def classes(self) -> list[Classes]:
        return declared_classes(self, None if self.role == "ctc_target" else self.size) if self.is_class else []

    @cached_property
    def vocabularies(self) -> list[Vocabulary]:
        return find_vocabularies(self, self.size)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return vocabulary_of(self, self.vocabularies) if self.kind in ("token", "label") else None

    @property
    def reserves_zero(self) -> bool:
        """Says whether 0 is set aside for padding, so that it cannot become a class."""
        return self.ignored == 0 or peek.integer(self.table, "padding_idx") == 0

    @cached_property
    def role(self) -> Role:
        return find_role(self, has_vocabulary=self.kind == "token" and self.vocabulary is not None)

    @property
    def is_class(self) -> bool:
        return self.role in CLASS_ROLES

    @property
    def is_binary_label(self) -> bool:
        """Says whether a float target may be two classes that are numbered 1 and 2, or -1 and 1."""
        return self.role == "binary_target" and self.finding.bad_values in ([2], [-1])
