"""Lines that leave a few bad samples out, and lines that show how the values are spread."""

from __future__ import annotations

import ast

from torch.utils.data import Subset

from ....program.adapters import datasets
from ....program.objects import peek
from ..facts import Facts
from ..facts.nodes import argument, bare, called
from .edits import Edit, after, before, operand, replace, unused_name
from .paste import first_pasteable
from .recode import last_change

_MAX_LISTED = 50


def known_bad_samples(facts: Facts) -> list[int]:
    """As many as are known, by their index in the dataset."""
    scan, origin, rows = facts.report.scan, facts.origin, facts.prevalence.rows
    if scan and scan.offenders:
        return sorted({*origin.samples, *(offender.index for offender in scan.offenders)})
    is_aligned = facts.column and facts.column.numbers.row_count == origin.dataset_size
    return rows if is_aligned and origin.samples and set(origin.samples) <= set(rows) else origin.samples


def left_out(facts: Facts, samples: list[int]) -> list[Edit]:
    return first_pasteable(facts, _from_table(facts), _from_loader(facts, samples))


def _from_table(facts: Facts) -> list[Edit]:
    """By value, and so before any split and whatever the order."""
    column = facts.column
    if (
        not column
        or not column.statement
        or column.numbers.lengths is not None
        or not (place := last_change(facts, column))
    ):
        return []
    table, last = column.holder, facts.bound - 1
    if facts.finding.valid.ignore in column.counts:
        return []
    if column.container == "frame":
        return [after(place, f"{table} = {table}[{column.path}.between(0, {last})].reset_index(drop=True)")]
    if column.container == "arrow":
        return [after(place, f"{table} = {table}.filter(lambda row: 0 <= row[{column.key!r}] <= {last})")]
    return []


def _from_loader(facts: Facts, samples: list[int]) -> list[Edit]:
    if not 0 < len(samples) <= _MAX_LISTED:
        return []
    bad = "{" + ", ".join(map(str, samples)) + "}"
    made = facts.flow if facts.origin.length_limit is None else []
    loaders = [(hop.statement, hop.node) for hop in made if isinstance(hop.node, ast.Call)]
    if facts.origin.loader and (definition := facts.bindings.definition(facts.origin.loader)):
        loaders += [(statement, call) for statement, call in facts.bindings.calls if statement is definition]
    for statement, call in loaders:
        given = argument(call, 0, "dataset") if called(call) == "DataLoader" else argument(call, None, "train_dataset")
        if given is None:
            continue
        if argument(call, None, "sampler", "batch_sampler") or "Concat" in ast.unparse(given):
            return []  # their indices would no longer fit
        dataset, code, setup = facts.bindings.value(given, statement), statement.code(given), ""
        if not isinstance(given, (ast.Name, ast.Attribute, ast.Subscript)):
            if "Subset" in code or "split" in code:
                return []
            setup, code = f"{(name := unused_name(facts, 'all_samples'))} = {code}\n", name
        kept = f"[i for i in range(len({code})) if i not in {bad}]"
        if type(dataset) is Subset and not peek.is_a(peek.attribute(dataset, "dataset"), Subset):
            smaller = f"torch.utils.data.Subset({code}.dataset, [i for i in {code}.indices if int(i) not in {bad}])"
        elif peek.inherits(dataset, "torch", "Subset", "ConcatDataset") or (dataset is None and not setup):
            return []
        elif datasets.is_arrow_dataset(dataset):
            smaller = f"{code}.select({kept})"
        else:
            smaller = f"torch.utils.data.Subset({code}, {kept})"
        edit = replace(statement, {given: smaller})
        return [edit._replace(code=setup + edit.code)]
    return []


def count_values(facts: Facts) -> list[Edit]:
    """Prints how often each value occurs: in the whole loader if it can be named, and otherwise in each batch."""
    origin, options = facts.origin, []
    if origin.loader and origin.batch_field is not None and facts.report.context == "alive":
        values = f"torch.cat([batch{origin.batch_field}.flatten() for batch in {origin.loader}])"
        options.append([Edit(f"print({values}.unique(return_counts=True))")])
    if (hop := facts.passed) and isinstance(hop.node, ast.expr):
        item = f'["{hop.keys[0]}"]' if hop.keys else ""
        options.append(
            [before(hop.statement, f"print({operand(hop.statement, bare(hop.node))}{item}.unique(return_counts=True))")]
        )
    return first_pasteable(facts, *options)
