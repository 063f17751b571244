"""Lines that leave a few bad samples out, and lines that show how the values are spread."""

import ast

from torch.utils.data import Subset

from ....program.adapters import datasets
from ....program.objects import peek
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, bare, called
from ..facts import Facts
from .edits import Edit, after, before, first_pasteable, operand, replace, unused_name
from .recode import last_change

_MAX_LISTED = 50


def known_bad_samples(facts: Facts) -> list[int]:
    """Lists the bad samples that are known, by their index in the dataset."""
    scan, origin, rows = facts.report.scan, facts.origin, facts.prevalence.bad_rows
    if scan and scan.offenders:
        return sorted({*origin.samples, *(offender.index for offender in scan.offenders)})
    is_aligned = facts.column and facts.column.numbers.row_count == origin.dataset_size
    return rows if is_aligned and origin.samples and set(origin.samples) <= set(rows) else origin.samples


def left_out(facts: Facts, samples: list[int]) -> list[Edit]:
    return first_pasteable(facts, _from_table(facts), _from_loader(facts, samples))


def _from_table(facts: Facts) -> list[Edit]:
    """Filters the table by value, which holds before any split and whatever the order."""
    column = facts.column
    place = last_change(facts, column) if column and column.statement else None
    if not column or not place or column.numbers.lengths is not None or facts.ignored in column.counts:
        return []
    table, last = column.holder, facts.bound - 1
    if column.container == "frame":
        return [after(place, f"{table} = {table}[{column.path}.between(0, {last})].reset_index(drop=True)")]
    if column.container == "arrow":
        return [after(place, f"{table} = {table}.filter(lambda row: 0 <= row[{column.key!r}] <= {last})")]
    return []


def _from_loader(facts: Facts, samples: list[int]) -> list[Edit]:
    if not 0 < len(samples) <= _MAX_LISTED:
        return []
    bad = "{" + ", ".join(map(str, samples)) + "}"
    loaders = calls_among(facts.flow) if facts.origin.length_limit is None else []
    if facts.origin.loader and (definition := facts.bindings.definition(facts.origin.loader)):
        loaders += [(definition, call) for call in definition.calls()]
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
        values = operand(hop.statement, bare(hop.node)) + item
        options.append([before(hop.statement, f"print({values}.unique(return_counts=True))")])
    return first_pasteable(facts, *options)
