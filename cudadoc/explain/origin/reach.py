"""Whether a statement such as `masks[57] = 255` ran, and whether it wrote into the rows of the bad samples."""

import ast
import math
from collections.abc import Collection
from typing import Any

from ...program.adapters import pandas
from ...program.objects import peek
from ...program.source.bindings import Bindings
from ...program.source.document import Statement
from ...program.source.nodes import first_index, item_name, written_target
from ...report import Origin
from ..stored_numbers import NumberReader, table_columns

_MAX_ELEMENTS = 20_000_000
_MAX_LIST = 20_000
_RARE = 0.05  # of all rows; where fewer hold a bad value, they do not lie at the samples' numbers by chance


def could_reach(statement: Statement, rows: Collection[int], bindings: Bindings) -> bool:
    """Returns False only if the statement's subscript target provably misses all these rows of its variable."""
    written = _written(statement, bindings)[1]
    return written is None or any(row in written for row in rows)


def reaches(statement: Statement, origin: Origin, bad: list[float], bindings: Bindings) -> bool | None:
    """Says whether a statement ran and wrote into the row of a bad sample. None if that cannot be told."""
    branches = [(each, up) for each in statement.ancestors if (up := each.parent) and isinstance(up.node, ast.If)]
    tests = [(_known(up.node.test, up, bindings), each.node in up.node.body) for each, up in branches]  # type: ignore[attr-defined]
    if any(type(test) in (bool, int) and bool(test) != is_taken for test, is_taken in tests):
        return False
    stored, written = _written(statement, bindings)
    if written is None:
        return None
    holding, size = _rows_holding(stored, bad), origin.dataset_size or 0
    # The dataset may be all of the variable, its start or its end.
    starts = {0, len(stored) - size} if len(stored) == size or len(holding) <= _RARE * len(stored) else set()
    placings = [rows for n in starts if (rows := {n + each for each in origin.samples}) and rows <= holding]
    if placings:
        is_sure = is_possible = all(any(row in written for row in rows) for rows in placings)
    else:
        is_reached = [row in written for row in holding or range(len(stored))]
        is_sure, is_possible = all(is_reached), any(is_reached)
    return True if is_sure and all(type(test) in (bool, int) for test, _ in tests) else None if is_possible else False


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
    target = written_target(statement.node)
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


def _rows_holding(value: Any, bad: list[float]) -> set[int]:
    reader = NumberReader(gpu_alive=False)
    if type(value) is list and len(value) <= _MAX_LIST:
        return {n for n, row in enumerate(value) if reader.holds(row, bad)}
    if not bad or not reader.is_readable(value) or math.prod(value.shape) > _MAX_ELEMENTS:
        return set()
    rows = value.reshape(len(value), -1)
    marks = sum((rows != rows if math.isnan(each) else rows == each).any(1) for each in bad)
    return {n for n, count in enumerate(marks.tolist()) if count}  # type: ignore[union-attr]
