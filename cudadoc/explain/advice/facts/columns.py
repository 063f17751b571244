"""Finds the stored column that a batch was taken from. A batch alone cannot show that a value is rare or absent."""

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from ....program.adapters import adapt, pandas, torchvision
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.flow import Flow, Hop, ItemKey, ItemPath, TableColumn
from ....program.source.nodes import base_name, variable_of
from ....report.usual_causes import Role
from ...stored_numbers import MAX_LIST, Numbers, is_array, table_columns
from .. import thresholds
from .basic import BasicFacts
from .role import CLASS_ROLES

_MAX_CANDIDATES = 24
_MAX_COLUMNS = 200  # of a table in which the code picks none

Container = Literal["tensor", "array", "series", "frame", "list", "records", "arrow", "other"]


@dataclasses.dataclass(eq=False)
class Column:
    holder: str  # an expression for the object that holds it
    key: ItemKey | None  # the column within that
    container: Container
    value: Any
    numbers: Numbers
    statement: Statement | None = None  # one that reads it by its global name on the way to the failure

    @property
    def path(self) -> str:
        if type(self.value) is list and self.key is not None:
            return f"[row[{self.key!r}] for row in {self.holder}]"
        if isinstance(self.key, TableColumn):
            return f"{self.holder}[{':' if self.numbers.values.dim() == 1 else '...'}, {self.key.number}]"
        return self.holder if self.key is None else f"{self.holder}[{self.key!r}]"

    @property
    def variable(self) -> str:
        return variable_of(self.holder)

    @property
    def counts(self) -> dict[int, int]:
        return self.numbers.counts


class ColumnSearch:
    def __init__(self, facts: BasicFacts, role: Role) -> None:
        self._facts, self._bindings, self._role = facts, facts.bindings, role

    def behind_batch(self) -> Column | None:
        """Returns the largest, and then earliest, column on the value's way that holds all the batch's values."""
        facts, fitting = self._facts, list(filter(self._holds_batch, self._on_the_way()))
        if fitting and self._role in CLASS_ROLES and facts.is_filtered:  # further back lie classes that are left out
            drawn = fitting[0].counts if len(fitting) > 1 else facts.batch_counts
            fitting = [each for each in fitting if _could_give(each, drawn)]
        if fitting and self._role == "label":
            fitting = [each for each in fitting if self._is_numbered_as(each, fitting[0])]
        if self._role == "category":  # a table may hold other features beside the argument
            dims = len(facts.shape)
            fitting = [each for each in fitting if each.key is not None or each.numbers.values.dim() <= dims]
        return max(reversed(fitting), key=lambda each: each.numbers.values.numel(), default=None)

    def _is_numbered_as(self, column: Column, nearest: Column) -> bool:
        """Says whether a column has the labels as the call gets them, and not before an encoder, or a text's tokens."""
        facts = self._facts
        if column.numbers.values.numel() > column.numbers.row_count:
            may_be_swapped = not facts.origin.link and any(hop.stage == "collator" for hop in facts.flow)
            return not may_be_swapped or _could_give(column, facts.batch_counts)
        if facts.namespace.of_type(ConcatDataset):  # the column may be one part, and numbered in its own way
            return True
        scanned = (int(value) for split in facts.scanned[:1] for value in split.counts if value.isdecimal())
        return column.counts.keys() >= {*nearest.counts, *facts.batch_counts, *scanned} - {facts.ignored}

    def like(self, column: Column, path: str, value: Any) -> Column | None:
        """Returns the column that lies in another holder where this one lies in its own, or else is all of it."""
        key = column.key if type(value) is type(column.value) else None
        container, parts = self._parts(value, () if key is None else (key,))
        numbers = self._facts.reader.numbers(parts.get(key))
        container = "other" if column.container == "other" else container
        return Column(path, key, container, value, numbers) if numbers else None

    def _on_the_way(self) -> Iterator[Column]:
        seen: set[tuple[int, ItemPath]] = set()
        before_a_shift = Flow(self._bindings).behind(*filter(self._facts.shift_at, self._facts.flow))
        for hop in (each for each in self._facts.flow if each not in before_a_shift):
            node = hop.node
            if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) or not self._is_stored(hop):
                continue
            value = self._bindings.value(node, hop.statement)
            if value is None or (id(value), hop.keys) in seen or len(seen) == _MAX_CANDIDATES:
                continue
            seen.add((id(value), hop.keys))
            is_global = hop.statement.function_owning(base_name(node)) is None
            is_fixed = is_global and sum(type(each) is ast.Name for each in ast.walk(node)) == 1  # not `parts[phase]`
            path = (None if is_fixed else self._facts.namespace.path_of(value)) or ast.unparse(node)
            for column in self._columns(path, value, hop.keys):
                column.statement = hop.statement if is_global else None
                yield column

    def _is_stored(self, hop: Hop) -> bool:
        """Says whether a hop's variable outlives a step of the loop, and still holds what it held at the hop."""
        name, bindings = base_name(hop.node), self._bindings
        if hop.statement.function_owning(name):
            return hop.stage == "data" or (name == "self" and hop.stage == "transform")
        definition = bindings.last_new_values(name, hop.statement)
        if definition is None:
            return True
        now = next((each for each in self._facts.running if not each.definition), None)
        is_current = hop.statement.definition is not None or definition is bindings.last_new_values(name, now)
        return is_current and not definition.is_in_loop and not definition.calls("next")

    def _columns(self, path: str, value: Any, keys: ItemPath) -> list[Column]:
        """Returns the one column that the keys lead to within a value, or that alone could be the argument."""
        names = [key for key in keys if type(key) is str]
        if splits := adapt(value).splits():
            split = names[0] if len(names) > 1 else next(iter(splits))
            return self._columns(f"{path}[{split!r}]", splits.get(split), keys[-1:])
        # The container is "other", since assigning to a dataset's copy need not change its samples.
        if inner := self._within_dataset(path, value, keys):
            return [dataclasses.replace(column, container="other") for each in inner for column in self._columns(*each)]
        container, parts = self._parts(value, keys)
        read = {key: self._facts.reader.numbers(part) for key, part in parts.items()}
        found = [Column(path, key, container, value, numbers) for key, numbers in read.items() if numbers]
        if len(found) > 1:
            found = list(filter(self._holds_batch, found))
        if len(found) > 1:
            found = [each for each in found if max(each.counts) == self._facts.largest]
        return found if len(found) == 1 else []

    def _within_dataset(self, path: str, value: Any, keys: ItemPath) -> list[tuple[str, Any, Any]]:
        """Lists the paths, values and keys that lead further into one of torch's loaders or datasets."""
        if peek.is_a(value, DataLoader):
            return [(f"{path}.dataset", peek.attribute(value, "dataset"), self._facts.in_sample or keys)]
        if type(value) is TensorDataset and keys and type(keys[0]) is int and keys[0] < len(value.tensors):
            return [(f"{path}.tensors[{keys[0]}]", value.tensors[keys[0]], keys[1:])]
        names = torchvision.LABEL_LISTS if self._role in CLASS_ROLES and torchvision.is_labelled_dataset(value) else ()
        return [(f"{path}.{name}", peek.attribute(value, name), ()) for name in names]

    def _parts(self, value: Any, keys: ItemPath) -> tuple[Container, dict[Any, Any]]:
        """Returns the kind of a container, and its parts that the keys may lead to, each under its own key."""
        name = next((key for key in reversed(keys) if type(key) is str), None)
        if pandas.is_series(value):
            return "series", {None: value}
        if pandas.is_table(value):
            return "frame", table_columns(value, None if not name and value.shape[1] <= _MAX_COLUMNS else [name])
        if adapt(value).is_table:  # a Trainer's collator renames `label` to `labels`
            return "arrow", table_columns(value, ["labels", "label"] if name == "labels" else [name])
        if type(value) is list:
            if keys and 0 < len(value) <= MAX_LIST and type(value[0]) in (dict, tuple):
                return "records", {keys[0]: [peek.item(row, keys[0]) for row in value]}
            return "list", {None: value}
        if not self._facts.reader.is_readable(value):
            return "other", {}
        container: Container = "array" if is_array(value) else "tensor"
        chosen = next((key for key in keys if isinstance(key, TableColumn)), None)
        if chosen is None or value.ndim < 2:
            return container, {None: value}
        width = value.shape[-1]
        numbers = [n for n in range(width)[:_MAX_CANDIDATES] if chosen.number in (None, n, n - width)]
        return container, {TableColumn(n): value[..., n] for n in numbers}

    def _holds_batch(self, column: Column) -> bool:
        """Says whether a column has the batch's values. A collator or library may add 0 as padding, or self-loops."""
        batch = set(self._facts.batch_counts) - {0} if self._role != "node" else set()
        return column.counts.keys() >= {*self._facts.finding.bad_values, *batch}


def _could_give(column: Column, drawn: dict[int, int]) -> bool:
    """Says whether random draws from a column could keep to the values that were drawn."""
    draws = sum(drawn.values())
    share = sum(count for value, count in column.counts.items() if value in drawn) / sum(column.counts.values())
    is_nearly_all_distinct = 2 * len(drawn) > draws > 0  # too few draws to miss anything
    return is_nearly_all_distinct or share >= thresholds.FILLED or (draws > 0 and share**draws > thresholds.CHANCE)
