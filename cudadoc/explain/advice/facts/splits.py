"""Finds the other splits of a stored column, by where they came from and what they hold, and never by their names."""

import ast
from typing import Any

from ....program.adapters import adapt, pandas
from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.flow import Flow, Hop
from ....program.source.nodes import assignments, last_name, outline, variable_of
from ...stored_numbers import is_array, is_data
from .. import thresholds
from .basic import BasicFacts
from .columns import Column, ColumnSearch

_MAX_COMPARED = 40

_Binding = tuple[str, Statement | None]  # a variable, and the statement that gave it the value in question


class Splits:
    """A column's `relatives`: its other splits, and the whole that they were cut from or the parts cut from it."""

    def __init__(self, facts: BasicFacts, search: ColumnSearch, column: Column | None) -> None:
        self._facts, self._column = facts, column
        self._ancestors: dict[str, set[_Binding]] = {}
        self.relatives: list[Column] = []
        self.look_alikes: list[Column] = []  # they hold the same values, and nothing else links them
        if column is None:
            return
        held = [(path, value) for path, value in facts.namespace.data if value is not column.value]
        alike = [pair for pair in held if _are_alike(pair[1], column.value)]
        of_other_types = (pair for pair in held if pair[0].isidentifier() and type(pair[1]) is not type(column.value))
        alike += [pair for pair in of_other_types if _is_flat(pair[1]) and (_length(pair[1]) or 0) > len(column.counts)]
        stored = (search.like(column, *pair) for pair in alike[:_MAX_COMPARED] if self._is_stored(pair[0], column))
        others = list(filter(None, stored))
        ties = {each: self._tie(column, each) for each in others if self._is_relative(column, each)}
        for other in others:
            # Of equally long columns, one that is tied less closely is another field of that split.
            rivals = (tie for each, tie in ties.items() if each.numbers.row_count == other.numbers.row_count)
            if other in ties and ties[other] == max(rivals):
                self.relatives.append(other)
            elif other.counts.keys() == column.counts.keys() and self._is_apart(column, other):
                self.look_alikes.append(other)

    @property
    def family(self) -> list[Column]:
        return [self._column, *self.relatives] if self._column else []

    @property
    def roots(self) -> list[Column]:
        """Lists the columns from which all the others are made."""
        return [each for each in self.family if not any(self._is_made_from(each, other) for other in self.family)]

    @property
    def leaves(self) -> list[Column]:
        """Lists the columns from which no other is made. Changing these deals no split anew."""
        return [each for each in self.family if not any(self._is_made_from(other, each) for other in self.family)]

    def row_mates(self, column: Column) -> list[tuple[str, Any]]:
        """Lists the variables that hold an array or a list with one entry for each of the column's samples."""
        facts, size = self._facts, column.numbers.row_count
        held = (each for each in facts.namespace.data if type(each[1]) is list or facts.reader.is_readable(each[1]))
        return [(path, value) for path, value in held if path.isidentifier() and peek.length(value) == size]

    def loaded_beside(self, column: Column) -> list[str]:
        """Names the row mates that are not made from any split, and so would not lose the rows that a split loses."""
        tables = {(each.variable, self._definition(each.variable)) for each in self.leaves}
        return [path for path, _ in self.row_mates(column) if not tables & self._ancestors_of(path)]

    def _is_stored(self, path: str, column: Column) -> bool:
        """Says whether a path leads to data that outlives a step, and not to the batch that a loop left behind."""
        if variable_of(path) not in self._facts.variables:  # a function's, which counts only beside another such
            is_on_the_way = any(last_name(hop.node) == path for hop in self._facts.flow)
            return path.isidentifier() and not is_on_the_way and column.variable not in self._facts.variables
        made = self._definition(variable_of(path))
        return made is None or not (made.is_in_loop or made.calls("next"))

    def _tie(self, column: Column, other: Column) -> int:
        """Grades a relative: 2 if it has the column's key or takes its values the same way, 1 if only its type."""
        if other.key is not None or not other.holder.isidentifier() or self._way(column) & self._way(other):
            return 2
        return int(type(other.value) is type(column.value))

    def _way(self, column: Column) -> set[object]:
        """Returns the expressions and the variables that a column's own values come through."""
        flow, name, made = Flow(self._facts.bindings), column.variable, self._definition(column.variable)
        hops = flow.behind(*flow.written(made, name, (), "data")) if made else []
        steps = ((hop.node, hop.keys) for hop in hops if not isinstance(hop.node, ast.Constant))
        return {name, *filter(None, map(self._data_at, hops)), *steps}

    def _data_at(self, hop: Hop) -> str | None:
        """Returns the global with data that a hop reads, if it reads one."""
        name = hop.node.id if isinstance(hop.node, ast.Name) else ""
        value = self._facts.variables.get(name)
        is_random = peek.inherits(value, "numpy", "Generator", "RandomState")
        return name if is_data(value) and not is_random and not hop.statement.function_owning(name) else None

    def _is_apart(self, column: Column, other: Column) -> bool:
        """Says whether a column describes other samples, and would not follow a change of this one."""
        shares_a_source = self._ancestors_of(column.variable) & self._ancestors_of(other.variable)
        return not (self._is_other_field(column, other) or (shares_a_source and other.key != column.key))

    def _is_relative(self, column: Column, other: Column) -> bool:
        if other.variable not in self._facts.variables or other.key != column.key:
            return False
        if type(column.key) is str:  # the tables have the same columns
            return True
        own, others = self._ancestors_of(column.variable), self._ancestors_of(other.variable)
        shared = len(other.counts.keys() & column.counts.keys()) / len(other.counts)
        fills_the_range = list(other.counts) == list(range(self._facts.bound))
        if self._is_other_field(column, other) or not (shared >= thresholds.SHARED_VALUES or fills_the_range):
            return False
        if column.container == other.container == "records":  # tuples with the same fields, as tables have columns
            return list(map(type, column.value[0])) == list(map(type, other.value[0]))
        if column.holder != column.variable:  # it is an attribute or an item
            same_place = other.holder.removeprefix(other.variable) == column.holder.removeprefix(column.variable)
            holders = (self._facts.variables.get(each.variable) for each in (column, other))
            return other.variable == column.variable or (same_place and len(set(map(type, holders))) == 1)
        first, second = (self._definition(each.variable) for each in (column, other))
        if own & others or (second is not None and (column.variable, second) in own):  # or one statement made both
            return True
        if inputs := self._companions(column):
            return bool(inputs & self._companions(other))
        return bool(first and second and outline(first.node) == outline(second.node))

    def _is_other_field(self, column: Column, other: Column) -> bool:
        """Says whether two columns describe the same samples: they are equally long, and not made as two splits."""
        made, other_made = self._definition(column.variable), self._definition(other.variable)
        by_one_call = made and made is other_made and self._way(column) & self._way(other)
        inputs = [kind for _, value in self.row_mates(column) if (kind := _kind_of(value)) != _kind_of(column.value)]
        is_made_alike = made and other_made and outline(made.node) == outline(other_made.node)
        has_own_inputs = is_made_alike and len(set(inputs)) < len(inputs)
        return column.numbers.row_count == other.numbers.row_count and not (by_one_call or has_own_inputs)

    def _companions(self, column: Column) -> set[object]:
        """Returns the kinds of the other data with one entry for each of the column's samples, such as its inputs."""
        size, held = column.numbers.row_count, self._facts.namespace.data
        return {_kind_of(value) for _, value in held if _length(value) == size} - {_kind_of(column.value)}

    def _is_made_from(self, column: Column, source: Column) -> bool:
        binding = source.variable, self._definition(source.variable)
        return column.variable != source.variable and binding in self._ancestors_of(column.variable)

    def _definition(self, variable: str) -> Statement | None:
        return self._facts.bindings.last_new_values(variable)

    def _ancestors_of(self, variable: str) -> set[_Binding]:
        """Returns a variable, and those with data that it is made from, each as it was at the time."""
        if variable not in self._ancestors:
            facts, definition = self._facts, self._definition(variable)
            found = self._ancestors[variable] = {(variable, definition)}
            pairs = assignments(definition.node) if definition else []
            own = [pair for pair in pairs if ast.unparse(pair[0]) == variable] or pairs
            for hop in facts.inputs_of(*(Hop(definition, node) for _, node in own if definition)):
                if name := self._data_at(hop):
                    found.add((name, facts.bindings.last_new_values(name, hop.statement)))
        return self._ancestors[variable]


def _are_alike(first: Any, second: Any) -> bool:
    """Says whether two holders could be splits of one dataset: tables with the same columns, or like arrays."""
    if type(first) is not type(second):
        return False
    names, others = set(adapt(first).column_names()), set(adapt(second).column_names())
    if len(names | others) > 1:
        return len(names & others) > max(1, thresholds.SHARED_COLUMNS * len(names | others))
    return _kind_of(first) == _kind_of(second) or (_is_flat(first) and _is_flat(second))


def _is_flat(value: Any) -> bool:
    """Says whether a value may hold one number for each sample. One split may be made a tensor, and another not."""
    if type(value) is list:
        return bool(value) and peek.is_number(value[0])
    shape = list(value.shape) if is_array(value) else peek.shape(value)
    return pandas.is_series(value) or bool(shape and shape[1:] in ([], [1]))


def _kind_of(value: Any) -> object:
    """Returns what all splits of one kind of data share: the shape of a sample, a table's columns or an item's type."""
    if adapt(value).is_table:
        return tuple(adapt(value).column_names())
    if type(value) is list:
        return type(value[0]) if value else None
    return tuple((peek.shape(value) or value.shape)[1:]) if _length(value) and hasattr(type(value), "shape") else ()


def _length(value: Any) -> int | None:
    return len(value) if adapt(value).is_table else peek.length(value)
