"""Everything known about one failure. None of it outlives `enrich`.

Causes rest on four facts: who made the value (`suspects`), how widespread it is (`prevalence`), what the user declared
(`classes`, `vocabulary`, `splits`) and what role it has (`role`). The modules here work them out from `BasicFacts`.
"""

from functools import cached_property

from ....program.objects import peek
from ....report.usual_causes import Role
from .basic import BasicFacts
from .columns import Column, ColumnSearch, Prevalence, measure_prevalence
from .declared import Classes, Vocabulary, declared_classes, find_vocabularies, marker_declaration, vocabulary_of
from .limit import find_size
from .non_finite import NonFinite
from .role import CLASS_ROLES, find_role
from .suspects import OperationKind, SuspectOperation, find_suspects


class Facts(BasicFacts):
    non_finite = cached_property(NonFinite)
    size = cached_property(find_size)
    suspects = cached_property(find_suspects)
    vocabularies = cached_property(find_vocabularies)

    def suspect(self, *kinds: OperationKind) -> SuspectOperation | None:
        """Returns the nearest operation of one of these kinds that accounts for the bad value."""
        return next((each for each in self.suspects if each.kind in kinds), None)

    @cached_property
    def column(self) -> Column | None:
        """Returns the stored data that the bad argument is a batch of."""
        is_changed = self.origin.made_by == "collator" or self.origin.conversion or self.is_data_changed
        return ColumnSearch(self, self.role).behind_batch() if self.numbers and not is_changed else None

    @cached_property
    def splits(self) -> list[Column]:
        return ColumnSearch(self, self.role).other_splits(self.column) if self.column else []

    @cached_property
    def prevalence(self) -> Prevalence:
        return measure_prevalence(self, self.role, self.column)

    @property
    def values_in_all_splits(self) -> list[int]:
        stored = {value for each in self.splits for value in each.counts if value != self.ignored}
        return sorted({*self.prevalence.counts, *stored})

    @cached_property
    def classes(self) -> list[Classes]:
        return declared_classes(self, None if self.role == "ctc_target" else self.size) if self.is_class else []

    def marker_declaration(self, value: int) -> str | None:
        return marker_declaration(self, value, self.classes, self.is_class)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return vocabulary_of(self, self.vocabularies, self.size) if self.kind in ("token", "label") else None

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
