"""Whether a statement such as `masks[57] = 255` ran, and whether it wrote into the rows of the bad samples."""

import ast
import math
from collections.abc import Collection, Sequence
from typing import Any

from ...program.adapters import pandas
from ...program.objects import peek
from ...program.objects.walk import children
from ...program.source.bindings import Bindings
from ...program.source.document import Statement
from ...program.source.nodes import first_index, item_name
from ...report import Origin
from ..samples.targets import denoted
from ..stored_numbers import NumberReader, table_columns

_MAX_ELEMENTS = 20_000_000
_MAX_LIST = 20_000
_MAX_PARTS = 20  # of a dataset, and of each of those
_MAX_COMPARED = 100  # samples, and rows for each


def could_reach(statement: Statement, rows: Collection[int], bindings: Bindings) -> bool:
    """Returns False only if the statement's subscript target provably misses all these rows of its variable."""
    written = _written(statement, bindings)[1]
    return written is None or any(row in written for row in rows)


def reaches(statement: Statement, origin: Origin, bad: list[float], bindings: Bindings) -> bool | None:
    """Says whether a statement ran and wrote into the row of a bad sample. None if that cannot be told."""
    branches = zip(statement.ancestors, statement.ancestors[1:], strict=False)
    tests = [
        (_known(up.node.test, up, bindings), each.node in up.node.body)
        for each, up in branches
        if isinstance(up.node, ast.If)
    ]
    if any(type(test) in (bool, int) and bool(test) != is_taken for test, is_taken in tests):
        return False
    stored, written = _written(statement, bindings)
    if written is None:
        return None
    choices = _rows_of_samples(stored, origin, bad, bindings)
    if not any(row in written for rows in choices for row in rows):
        return False
    has_run = all(type(test) in (bool, int) for test, _ in tests)
    return (has_run and any(all(row in written for row in rows) for rows in choices)) or None


def _known(node: ast.expr | None, at: Statement, bindings: Bindings) -> Any:
    """Returns the value that an expression had at a statement, or None if one of its names may have changed."""
    for name in (each.id for each in ast.walk(node or ast.Pass()) if isinstance(each, ast.Name)):
        then, now = (next(bindings.program.writers(name, place), None) for place in (at, None))
        if at.definition or then is not now or (now and now.is_in_loop):
            return None
    match node:
        case ast.List(parts):
            return [_known(part, at, bindings) for part in parts]
        case ast.Slice(start, stop, step):
            ends = [_known(part, at, bindings) for part in (start, stop, step)]
            is_known = all(type(end) is int or not part for end, part in zip(ends, (start, stop, step), strict=True))
            return slice(*ends) if is_known else None
    return bindings.value(node, at)


def _written(statement: Statement, bindings: Bindings) -> tuple[Any, Collection[int] | None]:
    """Returns the array, list or column that a statement writes into, and the rows if they are known."""
    node = statement.node
    target = (
        node.targets[0] if isinstance(node, ast.Assign) and len(node.targets) == 1 else getattr(node, "target", None)
    )
    found: tuple[Any, Any] = (None, None)
    while isinstance(target, (ast.Subscript, ast.Attribute)):  # `records[99]["label"]` writes into row 99
        if isinstance(target, ast.Subscript):
            stored, rows = _stored(target, statement, bindings), _known(first_index(target), statement, bindings)
            is_by_label = getattr(target.value, "attr", "") == "loc"  # such a slice includes its end
            found = found if stored is None else (stored, None if is_by_label and type(rows) is slice else rows)
        target = target.value
    stored, rows = found
    name, every = getattr(target, "id", ""), range(peek.length(stored) or 0)
    if not every or bindings.definition(name, statement) is not bindings.definition(name):
        return None, None  # the variable holds another object by now
    if rows is ... or type(rows) is slice:
        return stored, every if rows is ... else every[rows]
    rows = rows if type(rows) in (list, range) else [rows]
    return stored, {row % len(every) for row in rows} if all(type(row) is int for row in rows) else None


def _stored(target: ast.Subscript, at: Statement, bindings: Bindings) -> Any:
    """Returns the array or list whose rows a subscript numbers, or the column of a table whose labels are positions."""
    match target.value:
        case ast.Attribute(owner, "loc" | "at") if pandas.is_table(table := bindings.value(owner, at)):
            index = table.index
            is_numbered = peek.class_name(index) == "RangeIndex" and (index.start, index.step) == (0, 1)
            return table_columns(table, [item_name(target)]).get(item_name(target)) if is_numbered else None
    value = bindings.value(target.value, at)
    is_array = peek.class_name(value) in ("Tensor", "ndarray") and peek.length(value)
    return value if is_array or type(value) is list else None


def _rows_of_samples(stored: Any, origin: Origin, bad: list[float], bindings: Bindings) -> list[Sequence[int]]:
    """Lists, for each bad sample, the rows of a variable that it may have come from, judging by their values."""
    sums, holding = _summary(stored, bad)
    parts = [part for _, part in children(denoted(origin.dataset, bindings.variables), _MAX_PARTS)]
    parts += [inner for part in parts if type(part) in (tuple, dict) for _, inner in children(part, _MAX_PARTS)]
    for part in (each for each in parts if holding and peek.length(each) == origin.dataset_size):
        own_sums, own_holding = _summary(part, bad)
        if own_sums and origin.samples and set(origin.samples) <= set(own_holding):
            return [_rows_like(sample, own_sums, sums, holding) for sample in origin.samples[:_MAX_COMPARED]]
    return [holding or range(len(stored))]


def _rows_like(sample: int, own_sums: list[float], sums: list[float], holding: list[int]) -> list[int]:
    """Keeps the rows that equal a sample. If the dataset is a slice of the variable, their neighbours agree too."""
    equal = [row for row in holding if sums[row : row + 1] == [own_sums[sample]]]
    starts = (row - sample for row in equal if row >= sample and len(equal) <= _MAX_COMPARED)
    return [start + sample for start in starts if sums[start : start + len(own_sums)] == own_sums] or equal or holding


def _summary(value: Any, bad: Sequence[float]) -> tuple[list[float], list[int]]:
    """Returns the sum of each row, where rows are numbers, and the rows that hold a bad value."""
    reader = NumberReader(gpu_alive=False)
    if type(value) is list and len(value) <= _MAX_LIST:
        sums = value if all(map(peek.is_number, value)) else []
        return sums, [n for n, row in enumerate(value) if reader.holds(row, bad)]
    if not bad or not reader.is_readable(value) or not peek.length(value) or math.prod(value.shape) > _MAX_ELEMENTS:
        return [], []
    rows = value.reshape(len(value), -1)
    marks = sum((rows != rows if math.isnan(each) else rows == each).any(1) for each in bad)
    return rows.sum(1).tolist(), [n for n, count in enumerate(marks.tolist()) if count]  # type: ignore[union-attr]
