"""Finds the whole column of labels or ids behind a batch, and the same column in the other splits.

A batch alone cannot show that a value never occurs, or how rare it is.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ....program.adapters import adapt, datasets, pandas
from ....program.objects import peek
from ....program.source.document import Statement
from ...stored_numbers import MAX_ELEMENTS, MAX_LIST, Numbers, is_array, whole_counts
from .. import thresholds
from .flow import Flow, Hop, Key, TableColumn
from .nodes import base_name, without_split, words

if TYPE_CHECKING:
    from . import Facts

LABEL_WORDS = words("y|yb|ys|labels?|lbls?|targets?|class|classes|masks?|tags?|gt|seg")
_MAX_CANDIDATES = 24
_MAX_COLUMNS = 200
_MAX_SPLITS = 6

Container = Literal["tensor", "array", "series", "frame", "list", "records", "arrow", "other"]


@dataclass
class Column:
    holder: str  # an expression for the object that holds it
    key: Key | None  # the column within that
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
        return base_name(ast.parse(self.holder, mode="eval").body)

    @cached_property
    def counts(self) -> dict[int, int]:
        return whole_counts(self.numbers.values)


def find_column(facts: Facts) -> Column | None:
    """The largest stored column on the value's way that holds all the batch's values, and of those the earliest."""
    on_the_way = list(_on_the_way(facts))
    fitting = [column for column in on_the_way if _holds_batch(facts, column)]
    if fitting and facts.is_class and facts.is_filtered:  # further back lie classes that never reach the model
        drawn = fitting[0].counts if len(fitting) > 1 else facts.batch_counts
        fitting = [column for column in fitting if _could_give(column, drawn)]
    if facts.role == "category":  # a table may hold other features beside the argument
        is_table = [
            each.key is None and each.numbers.values.dim() > len(facts.finding.tensors[0].shape) for each in fitting
        ]
        fitting = [each for each, unsure in zip(fitting, is_table, strict=True) if not unsure]
    if not on_the_way:
        fitting = [
            column
            for column in _by_name(facts)
            if _holds_batch(facts, column) and _could_give(column, facts.batch_counts)
        ]
        fitting = fitting if len({tuple(column.counts) for column in fitting}) == 1 else []
    return max(reversed(fitting), key=lambda column: column.numbers.values.numel(), default=None)


def other_splits(facts: Facts, column: Column) -> list[Column]:
    """The columns that are named like this one, and are not made from it."""
    found: list[Column] = []
    for path, value in [*facts.namespace.tensors, *facts.namespace.others]:
        is_twin = path != column.holder and without_split(path) == without_split(column.holder)
        is_same_field = type(column.key) is str and path.isidentifier() and type(value) is type(column.value)
        if (is_twin or (is_same_field and path != column.holder)) and len(found) < _MAX_SPLITS:
            found += _columns(facts, path, value, (column.key,) if column.key is not None else ())
    found = [each for each in found if each.key == column.key and each.variable in facts.scope.variables]
    sources = {each.holder: _made_from(facts, each) for each in [column, *found]}
    return [
        each
        for each in found
        if not sources[each.holder] & sources.keys() and each.holder not in sources[column.holder]
    ]


def _made_from(facts: Facts, column: Column) -> set[str]:
    definition = facts.bindings.definition(column.variable)
    value = getattr(definition and definition.node, "value", None)
    if not definition or not value:
        return set()
    hops = Flow(facts.bindings, wide=True).behind(Hop(definition, value))
    return {hop.node.id for hop in hops if isinstance(hop.node, ast.Name)} - {column.variable}


def _on_the_way(facts: Facts) -> Iterator[Column]:
    seen: set[tuple[int, tuple[Key, ...]]] = set()
    for hop in facts.flow:
        node = hop.node
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) or not _is_stored(facts, hop):
            continue
        value = facts.bindings.value(node, hop.statement)
        if value is None or (id(value), hop.keys) in seen or len(seen) == _MAX_CANDIDATES:
            continue
        seen.add((id(value), hop.keys))
        is_global = facts.scope.owner(base_name(node), hop.statement) is None
        path = ast.unparse(node) if is_global else facts.namespace.path_of(value) or ast.unparse(node)
        for column in _columns(facts, path, value, hop.keys):
            column.statement = hop.statement if is_global else None
            yield column


def _is_stored(facts: Facts, hop: Hop) -> bool:
    """Whether it outlives a step of the loop."""
    name = base_name(hop.node)
    if facts.scope.owner(name, hop.statement):
        return hop.stage == "data" or (name == "self" and hop.stage == "transform")
    definition = facts.bindings.definition(name, hop.statement)
    if definition is None:
        return True
    is_a_batch = isinstance(value := getattr(definition.node, "value", None), ast.Call) and "next(" in ast.unparse(
        value
    )
    return not is_a_batch and not facts.is_in_loop(definition) and facts.is_current(name, hop.statement)


def _by_name(facts: Facts) -> Iterator[Column]:
    if not facts.is_class:
        return
    looked = 0
    for path, value in [*facts.namespace.tensors, *facts.namespace.others]:
        keys = _column_names(value) if _is_frame(value) else []
        keys += ["label", "labels"] if datasets.is_arrow_dataset(value) else []
        options: list[tuple[Key, ...]] = [(key,) for key in keys if LABEL_WORDS.search(key)]
        for option in options or ([()] if LABEL_WORDS.search(path.rpartition(".")[2]) else []):
            if (looked := looked + 1) <= _MAX_CANDIDATES:
                columns = _columns(facts, path, value, option)
                yield from (each for each in columns if each.numbers.values.numel() > facts.count)


def _columns(facts: Facts, path: str, value: Any, keys: tuple[Key, ...]) -> Iterator[Column]:
    """What `keys` lead to within a value. Of a table with no key, every column that could be the argument."""
    names = [key for key in keys if type(key) is str]
    key: Key | None = names[-1] if names else None
    container: Container
    options: list[tuple[Key | None, Any]]
    if splits := adapt(value).splits():
        for split, part in list(splits.items())[:1] if len(names) < 2 else [(names[0], splits.get(names[0]))]:
            yield from _columns(facts, f"{path}[{split!r}]", part, keys[-1:])
        return
    if _is_frame(value):
        container, present = "frame", _column_names(value)
        options = [(name, value[name]) for name in ([key] if key in present else [] if key else present)]
    elif datasets.is_arrow_dataset(value):
        wanted = ["labels", "label"] if key == "labels" else [key] if isinstance(key, str) else []
        container, options = "arrow", [(n, adapt(value).column(n)) for n in wanted if len(value) <= MAX_ELEMENTS]
    elif type(value) is list and 0 < len(value) <= MAX_LIST and type(value[0]) in (dict, tuple) and keys:
        container, options = "records", [(keys[0], [_field(row, keys[0]) for row in value])]
    elif peek.is_a(value, Tensor) or is_array(value):
        container = "array" if is_array(value) else "tensor"
        options = _table_columns(facts, value, keys)
    elif pandas.is_series(value) or type(value) is list:
        container, options = "list" if type(value) is list else "series", [(None, value)]
    elif peek.is_a(value, DataLoader):
        yield from _read_only(_columns(facts, f"{path}.dataset", peek.attribute(value, "dataset"), keys))
        return
    elif type(value) is TensorDataset and keys and type(keys[0]) is int and keys[0] < len(value.tensors):
        yield from _read_only(_columns(facts, f"{path}.tensors[{keys[0]}]", value.tensors[keys[0]], keys[1:]))
        return
    else:
        for name in ("targets", "labels") if facts.is_class and peek.package_of(type(value)) == "torchvision" else ():
            yield from _read_only(_columns(facts, f"{path}.{name}", peek.attribute(value, name), ()))
        return
    found = [Column(path, key, container, value, n) for key, data in options if (n := facts.reader.numbers(data))]
    if len(found) > 1:
        found = [each for each in found if _holds_batch(facts, each)]
    if len(found) > 1:
        found = [each for each in found if max(each.counts) == facts.largest]
    yield from found if len(found) == 1 else ()


def _read_only(columns: Iterator[Column]) -> Iterator[Column]:
    """Assigning to a dataset's own copy of its labels need not change what it gives."""
    return (dataclasses.replace(column, container="other") for column in columns)


def _table_columns(facts: Facts, value: Any, keys: tuple[Key, ...]) -> list[tuple[Key | None, Any]]:
    chosen = next((key for key in keys if isinstance(key, TableColumn)), None)
    if chosen is None or value.ndim < 2:
        return [(None, value)]
    if not (is_array(value) or facts.reader.is_readable(value)):
        return []
    numbers = range(value.shape[-1])[:_MAX_CANDIDATES]
    return [(TableColumn(n), value[..., n]) for n in numbers if chosen.number in (None, n, n - value.shape[-1])]


def _field(row: Any, key: Key) -> object:
    if type(row) is tuple:
        return row[key] if type(key) is int and key < len(row) else None
    return row.get(key) if type(row) is dict else None


def _is_frame(value: object) -> bool:
    return pandas.is_table(value) and not pandas.is_series(value)


def _column_names(frame: Any) -> list[str]:
    table = adapt(frame)
    names = table.column_names() if len(frame) <= MAX_ELEMENTS and frame.shape[1] <= _MAX_COLUMNS else []
    return [name for name in names if type(name) is str and table.column(name) is not None]


def _holds_batch(facts: Facts, column: Column) -> bool:
    """A collator or a library may add padding or self-loops, so the lowest value need not be stored."""
    batch = set(facts.batch_counts) - {0} if facts.role != "node" else set()
    return column.counts.keys() >= {*facts.numbers, *batch}


def _could_give(column: Column, drawn: dict[int, int]) -> bool:
    """Whether as many random draws from the column would keep to the values that these do, or nearly all of it does."""
    share = sum(count for value, count in column.counts.items() if value in drawn) / sum(column.counts.values())
    is_nearly_all_distinct = 2 * len(drawn) > sum(drawn.values()) > 0  # too few draws to miss anything
    return (
        is_nearly_all_distinct
        or share >= thresholds.FILLED
        or (bool(drawn) and share ** sum(drawn.values()) > thresholds.CHANCE)
    )
