"""Lines that leave the bad samples out of every split, and lines that show how the values are spread."""

import ast
from typing import Any

from torch.utils.data import DataLoader, Subset

from ....program.adapters import datasets
from ....program.objects import peek
from ....program.source.bindings import CallAt
from ....program.source.document import Statement
from ....program.source.edits import Edit, after, before, merged, operand
from ....program.source.flow import Flow, calls_among
from ....program.source.nodes import argument, bare, called, constant, only_moves, variable_of
from ....report import SplitCount
from ...samples.source import outermost_beneath_subsets
from ..facts import Facts
from ..facts.columns import Column
from ..hypothesis import Remedy, remedy
from .pasting import atop_failing_cell, unused_name

_MAX_LISTED = 50


def last_change(facts: Facts, column: Column) -> Statement | None:
    """Returns the last top-level statement that sets or changes the column's variable before it is read."""
    writers = facts.bindings.program.writers(column.variable, column.statement)
    return next((each for each in writers if not each.definition and not only_moves(each.node, column.variable)), None)


def known_bad_samples(facts: Facts) -> list[int]:
    """Lists the bad samples that are known in the failing batch's dataset."""
    origin, rows = facts.origin, facts.prevalence.bad_rows
    if same := [split for split in facts.scanned if split.dataset == facts.scanned[0].dataset]:
        return sorted({index for split in (same if same[0].dataset else same[:1]) for index in split.indices})
    is_aligned = facts.column and facts.column.numbers.row_count == origin.dataset_size
    return rows if is_aligned and origin.samples and set(origin.samples) <= set(rows) else origin.samples


def left_out(facts: Facts) -> list[Remedy]:
    """Lists the ways to leave out all bad samples of all splits. None is offered while some may be unknown."""
    if facts.origin.unit != "sample":  # taking a token out of a text would join its neighbours
        return []
    splits = [split for split in facts.scanned or _splits_without_scan(facts) if split.bad_samples]
    if not all(split.bad_samples == len(split.indices) <= _MAX_LISTED for split in splits):
        splits = []
    columns = [each for each in facts.splits.leaves if not all(map(facts.is_valid, each.counts))]
    paths = [column.path for column in columns]
    found = remedy(_from_subsets(facts, splits), drops_bad_samples=True)
    found += remedy(_from_tables(facts, columns), drops_bad_samples=True, columns=paths)
    unread = len(facts.prevalence.bad_rows) - sum(split.bad_samples for split in splits) if facts.column else 0
    note = f"The data has {unread:,} more that no loader reads: leave those out too." if unread > 0 else ""
    for edits in _from_loaders(facts, splits):
        found += remedy(edits, note, drops_bad_samples=True)
    return found + remedy(_from_arrays(facts, columns), drops_bad_samples=True, columns=paths)


def _splits_without_scan(facts: Facts) -> list[SplitCount]:
    """Lists the bad samples of each loader, if all of the dataset was counted and no loader reads another."""
    known, origin, loaders = known_bad_samples(facts), facts.origin, facts.namespace.of_type(DataLoader)
    is_surveyed = origin.surveyed == origin.dataset_size and origin.affected == len(known)
    is_counted = facts.column and known == facts.prevalence.bad_rows and facts.prevalence.size == origin.dataset_size
    wholes = {id(outermost_beneath_subsets(peek.attribute(each, "dataset"))) for each in loaders.values()}
    if not facts.has_loader or not (is_surveyed or is_counted) or len(wholes) > 1:
        return []
    names: list[str | None] = [*loaders] if origin.loader else [None]
    return [SplitCount(name, origin.dataset, bad_samples=len(known), positions=known, indices=known) for name in names]


def _dataset_of(facts: Facts, split: SplitCount) -> Any:
    held = facts.stored_at(split.name) if split.name else None
    return peek.attribute(held, "dataset") if peek.is_a(held, DataLoader) else held


def _as_set(numbers: list[int]) -> str:
    return "{" + ", ".join(map(str, sorted(numbers))) + "}"


def _from_subsets(facts: Facts, splits: list[SplitCount]) -> list[Edit]:
    """Takes the samples out of each `Subset`'s own indices. That deals no split anew, and is safe to run twice."""
    lines = []
    for split in splits:
        subset = _dataset_of(facts, split)
        path = facts.namespace.path_of(subset)
        if type(subset) is not Subset or peek.is_a(subset.dataset, Subset) or not path:
            return []
        lines.append(f"{path}.indices = [i for i in {path}.indices if int(i) not in {_as_set(split.indices)}]")
    return atop_failing_cell(facts, "\n".join(lines)) if lines else []


def _from_tables(facts: Facts, columns: list[Column]) -> list[Edit]:
    """Filters each split's table by value, after the split, unless that parts its rows from those of other data."""
    if facts.column and any(path in facts.distances for path in facts.splits.loaded_beside(facts.column)):
        return []
    lines: dict[Statement, list[str]] = {}
    for column in columns:
        table, last, place = column.holder, facts.bound - 1, last_change(facts, column)
        if not place or column.numbers.lengths is not None or facts.ignored in column.counts:
            return []
        if column.container == "frame":
            line = f"{table} = {table}[{column.path}.between(0, {last})].reset_index(drop=True)"
        elif column.container == "arrow":
            line = f"{table} = {table}.filter(lambda row: 0 <= row[{column.key!r}] <= {last})"
        else:
            return []
        lines.setdefault(place, []).append(line)
    return [after(place, "\n".join(each)) for place, each in lines.items()]


def _from_arrays(facts: Facts, columns: list[Column]) -> list[Edit]:
    """Filters labels that no loader reads, together with the arrays that have a row for each of them."""
    if facts.finding.site.function == "__getitem__":  # a dataset reads them, with arrays that the call never sees
        return []
    lines, keep = [], unused_name(facts, "keep")
    for column in columns:
        is_plain = column.container in ("tensor", "array") and column.path == column.variable
        if not is_plain or column.numbers.values.dim() > 1 or facts.ignored in column.counts or facts.has_loader:
            return []
        made = facts.bindings.definition(column.variable)
        parts = {column.variable: f"{column.variable}[{keep}]"}
        for path, value in facts.splits.row_mates(column):
            if path in facts.distances or column is not facts.column or facts.bindings.definition(path) is made:
                as_list = f"[each for each, kept in zip({path}, {keep}) if kept]"
                parts[path] = f"{path}[{keep}]" if facts.reader.is_readable(value) else as_list
        lines.append(f"{keep} = ({column.path} >= 0) & ({column.path} < {facts.bound})")
        lines.append(f"{', '.join(sorted(parts))} = {', '.join(parts[name] for name in sorted(parts))}")
    places = [place for column in columns if (place := last_change(facts, column))]
    order = facts.bindings.program.top_level
    return [after(max(places, key=order.index), "\n".join(lines))] if places else []


def _from_loaders(facts: Facts, splits: list[SplitCount]) -> list[list[Edit]]:
    """Gives each loader a dataset without the bad samples: where it is made, or made again in the failing cell."""
    changes: list[tuple[Statement, dict[ast.expr, str]]] = []
    setups, restated = [], []
    for split in splits:
        made = _maker_of(facts, split)
        if made is None:
            return []
        (statement, call), given = made
        if argument(call, None, "sampler", "batch_sampler"):  # their indices would no longer fit
            return []
        code, dataset = statement.code(given), facts.bindings.value(given, statement)
        if not facts.scanned and (peek.is_a(dataset, Subset) or peek.is_a(_dataset_of(facts, split), Subset)):
            return []  # only a scan gives positions within a Subset
        if not isinstance(given, (ast.Name, ast.Attribute, ast.Subscript)):
            name = unused_name(facts, f"all_samples_{len(changes) + 1}" if len(splits) > 1 else "all_samples")
            setups.append((statement, f"{name} = {code}"))
            code = name
        kept = f"[i for i in range(len({code})) if i not in {_as_set(split.positions)}]"
        is_table = datasets.is_arrow_dataset(dataset)
        smaller = f"{code}.select({kept})" if is_table else f"torch.utils.data.Subset({code}, {kept})"
        changes.append((statement, {given: smaller}))
        if split.name in facts.variables and not statement.definition:
            restated.append(f"{split.name} = {statement.code(call).replace(statement.code(given), smaller, 1)}")
    in_place = []
    for edit in merged(changes):
        first = [line for statement, line in setups if statement.site == edit.statement.site]
        in_place.append(edit._replace(code="\n".join([*first, edit.code])))
    again = "\n".join([*(line for _, line in setups), *restated])
    return [in_place, atop_failing_cell(facts, again) if splits and len(restated) == len(splits) else []]


def _maker_of(facts: Facts, split: SplitCount) -> tuple[CallAt, ast.expr] | None:
    """Returns the call that makes a split's loader or trainer, and its argument for that split's dataset."""
    name, calls = split.name or "", [] if split.name else calls_among(facts.flow)
    if name and (definition := facts.bindings.definition(variable := variable_of(name))):
        key = constant(getattr(ast.parse(name, mode="eval").body, "slice", None))  # in a dict of loaders
        made = Flow(facts.bindings).written(definition, variable, (key,) if type(key) is str else (), "data")
        calls = [(at, call) for at, call in calls_among(facts.inputs_of(*made)) if at is definition]
    for statement, call in calls:
        keyword = name.rpartition(".")[2]
        given = argument(call, 0, "dataset") if called(call) == "DataLoader" else argument(call, None, keyword)
        if given and not statement.repeats(call):
            return (statement, call), given
    return None


def count_values(facts: Facts) -> list[Edit]:
    """Prints how often each value occurs in each batch."""
    if not (hop := facts.passed):
        return []
    values = operand(hop.statement, bare(hop.node)) + (f'["{hop.keys[0]}"]' if hop.keys else "")
    return [before(hop.statement, f"print({values}.unique(return_counts=True))")]
