"""Finds the whole column behind a batch, the same column in the other splits, and how widespread the bad value is.

A batch alone cannot show that a value never occurs, or how rare it is. In a few samples a bad value is a fault of the
data; in many it is an encoding.
"""

import ast
import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.utils.data import DataLoader, TensorDataset

from ....capture.rules.check import is_bad
from ....program.adapters import adapt, pandas
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.flow import Hop, ItemKey, TableColumn
from ....program.source.nodes import base_name, variable_of
from ....report.usual_causes import Role
from ...census import MAX_BAD_ROWS, Census
from ...stored_numbers import MAX_LIST, Numbers, is_array, table_columns
from .. import thresholds
from .basic import BasicFacts
from .names import without_split
from .role import CLASS_ROLES

_MAX_CANDIDATES = 24
_MAX_COLUMNS = 200  # of a table in which the code picks none
_MAX_SPLITS = 6

Container = Literal["tensor", "array", "series", "frame", "list", "records", "arrow", "other"]
Amount = Literal["few", "many", "unknown"]


@dataclasses.dataclass
class Column:
    holder: str  # an expression for the object that holds it
    key: ItemKey | None  # the column within that
    container: Container
    value: Any
    numbers: Numbers
    statement: Statement | None = None  # one that reads it on the way to the failure, if it is a global variable

    @property
    def path(self) -> str:
        if self.container == "records":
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
        if self._role == "category":  # a table may hold other features beside the argument
            dims = len(facts.shape)
            fitting = [each for each in fitting if each.key is not None or each.numbers.values.dim() <= dims]
        return max(reversed(fitting), key=lambda each: each.numbers.values.numel(), default=None)

    def other_splits(self, column: Column) -> list[Column]:
        """Lists the columns that are named like this one, and are not made from it."""
        found: list[Column] = []
        for path, value in self._facts.namespace.data:
            is_twin = without_split(path) == without_split(column.holder)
            is_same_field = type(column.key) is str and path.isidentifier() and type(value) is type(column.value)
            if (is_twin or is_same_field) and path != column.holder and len(found) < _MAX_SPLITS:
                found += self._columns(path, value, () if column.key is None else (column.key,))
        found = [each for each in found if each.key == column.key and each.variable in self._facts.variables]
        sources = {each.holder: self._made_from(each.variable) for each in [column, *found]}
        found = [each for each in found if not sources[each.holder] & sources.keys()]
        return [each for each in found if each.holder not in sources[column.holder]]

    def _made_from(self, variable: str) -> set[str]:
        definition = self._bindings.definition(variable)
        value = getattr(definition and definition.node, "value", None)
        hops = self._facts.inputs_of(Hop(definition, value)) if definition and value else []
        return {hop.node.id for hop in hops if isinstance(hop.node, ast.Name)} - {variable}

    def _on_the_way(self) -> Iterator[Column]:
        seen: set[tuple[int, tuple[ItemKey, ...]]] = set()
        for hop in self._facts.flow:
            node = hop.node
            if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) or not self._is_stored(hop):
                continue
            value = self._bindings.value(node, hop.statement)
            if value is None or (id(value), hop.keys) in seen or len(seen) == _MAX_CANDIDATES:
                continue
            seen.add((id(value), hop.keys))
            is_global = hop.statement.function_owning(base_name(node)) is None
            path = ast.unparse(node) if is_global else self._facts.namespace.path_of(value) or ast.unparse(node)
            for column in self._columns(path, value, hop.keys):
                column.statement = hop.statement if is_global else None
                yield column

    def _is_stored(self, hop: Hop) -> bool:
        """Says whether a hop's variable outlives a step of the loop, and still holds what it held at the hop."""
        name, bindings, call = base_name(hop.node), self._bindings, self._facts.call
        if hop.statement.function_owning(name):
            return hop.stage == "data" or (name == "self" and hop.stage == "transform")
        definition = bindings.definition(name, hop.statement)
        if definition is None:
            return True
        running = [*bindings.running[:1], *([call.statement] if call else [])]
        now = next((each for each in running if not each.definition), None)
        is_current = hop.statement.definition is not None or definition is bindings.definition(name, now)
        return is_current and not definition.is_in_loop and not definition.calls("next")

    def _columns(self, path: str, value: Any, keys: tuple[ItemKey, ...]) -> list[Column]:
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

    def _within_dataset(self, path: str, value: Any, keys: tuple[ItemKey, ...]) -> list[tuple[str, Any, Any]]:
        """Lists the paths, values and keys that lead further into one of torch's loaders or datasets."""
        if peek.is_a(value, DataLoader):
            return [(f"{path}.dataset", peek.attribute(value, "dataset"), keys)]
        if type(value) is TensorDataset and keys and type(keys[0]) is int and keys[0] < len(value.tensors):
            return [(f"{path}.tensors[{keys[0]}]", value.tensors[keys[0]], keys[1:])]
        has_labels = self._role in CLASS_ROLES and peek.package_of(type(value)) == "torchvision"
        return [(f"{path}.{name}", peek.attribute(value, name), ()) for name in ("targets", "labels") if has_labels]

    def _parts(self, value: Any, keys: tuple[ItemKey, ...]) -> tuple[Container, dict[Any, Any]]:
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
        return column.counts.keys() >= {*self._facts.numbers, *batch}


def _could_give(column: Column, drawn: dict[int, int]) -> bool:
    """Says whether random draws from a column could keep to the values that were drawn."""
    draws = sum(drawn.values())
    share = sum(count for value, count in column.counts.items() if value in drawn) / sum(column.counts.values())
    is_nearly_all_distinct = 2 * len(drawn) > draws > 0  # too few draws to miss anything
    return is_nearly_all_distinct or share >= thresholds.FILLED or (draws > 0 and share**draws > thresholds.CHANCE)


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
