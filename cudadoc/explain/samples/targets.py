"""Finds the splits of the failing cell's data, by what the user's variables hold now. It runs none of their code."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate

from ...program.adapters import adapt, datasets, transformers
from ...program.objects.peek import attributes, evaluate, is_a
from ...program.source import history
from ...program.source.cell import Cell
from ...program.source.slicing import Program
from ...report import Origin
from .fields import as_array
from .source import Source, named, outermost_beneath_subsets, reachable
from .tracking import Epoch, source_of


class Split(NamedTuple):
    """The samples that one loader draws."""

    name: str | None
    dataset: Any  # the loader's own
    drawn: Any = None  # the positions in it, if a sampler draws only some


class Target(NamedTuple):
    """A dataset to scan, with the user's name for it, and the splits that read it."""

    source: Source
    name: str | None
    parts: dict[str, Any]  # the datasets in a ConcatDataset, by the user's names for them
    splits: list[Split]
    note: str | None = None  # what the user should know of which dataset this is


def splits(
    loaders: list[Epoch], variables: Mapping[str, Any], origin: Origin | None = None, cell: Cell | None = None
) -> dict[str, Source]:
    """Returns the loaders that could be splits of the failing one's data, by the user's expressions for them.

    The failing one is first, then come those that its cell uses or names, and then others with its kind of dataset. A
    loader that no variable holds goes by its dataset's expression. The failing one is "" if that has none either.
    Where the batch was cut from an array, it returns the origin's arrays instead.
    """
    if origin and origin.arrays:
        arrays = {name: as_array(denoted(name, variables), alive=True) for name in origin.arrays}
        return {name: Source(it, default_collate, is_array=True) for name, it in arrays.items() if it is not None}
    used = _in_use(loaders, variables, origin)[0]
    if not used:
        return {}
    failing = used[0]
    in_cell = list(reachable(named_by(loaders[0].cell if loaders else cell, variables)))
    held = {id(value): (name, source) for name, value in reachable(variables) if (source := source_of(value))}
    of_trainers = {
        name + step: Source(datasets.with_columns_of(dataset, failing.dataset), failing.collate)
        for name, value in in_cell
        for step, dataset in transformers.datasets_of_trainer(value).items()
    }
    found: dict[str, Source] = {}
    for source in used:
        names = (name for name, each in of_trainers.items() if _is_same(each.dataset, source.dataset))
        name = held[id(source.loader)][0] if id(source.loader) in held else next(names, None)
        if (name := name or named(source.dataset, variables)[0]) or source is failing:
            found.setdefault(name or "", source)
    others = [held[id(value)] for _, value in in_cell if id(value) in held] + list(of_trainers.items())
    for name, source in others + [pair for pair in held.values() if _is_same_kind(pair[1].dataset, failing.dataset)]:
        found.setdefault(name, source)
    # The cell may make a loader for one of these when it gets that far, as Lightning does for a data module's.
    bare = [pair for pair in in_cell if is_a(pair[1], Dataset) and _is_same_kind(pair[1], failing.dataset)]
    wrapped = [part for _, dataset in bare for part in _layers(dataset)]
    for name, dataset in bare:
        is_read = any(dataset is part for source in found.values() for part in _layers(source.dataset))
        if not is_read and sum(part is dataset for part in wrapped) == 1 and failing.loader_is_torchs:
            found[name] = Source(dataset, failing.collate, failing.batched)
    return found


def named_by(cell: Cell | None, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variables that a cell names, itself or through the user's functions."""
    names = Program(history.runs).with_globals(cell.usage.reads | cell.usage.may_bind) if cell else set()
    return {name: value for name, value in list(variables.items()) if name in names}


def _is_same(dataset: Any, other: Any) -> bool:
    return dataset is other or datasets.has_same_rows(dataset, other)


def _is_same_kind(dataset: Any, other: Any) -> bool:
    return not set(map(type, _innermost(dataset))).isdisjoint(map(type, _innermost(other)))


def _innermost(dataset: Any) -> list[Any]:
    return [part for part in _layers(dataset) if not is_a(part, Subset, ConcatDataset)]


def _layers(dataset: Any) -> Iterator[Any]:
    """Yields a dataset, and all that it reads as a Subset or a ConcatDataset."""
    yield dataset
    if is_a(dataset, Subset, ConcatDataset):
        for part in attributes(dataset).get("datasets") or [attributes(dataset).get("dataset")]:
            yield from _layers(part)


def sources(loaders: list[Epoch], variables: Mapping[str, Any], origin: Origin | None = None) -> list[Target]:
    """Lists the datasets beneath the `splits`, each once, unless the field comes from collators that differ."""
    found: dict[tuple[int, int], Target] = {}
    for name, source in splits(loaders, variables, origin).items():
        base = source.beneath_plain_subsets()
        key = id(base.dataset), id(base.collate if origin and origin.link and origin.link.collated else None)
        if source.is_array:
            found[key] = Target(source, name, {}, [])
        elif key not in found:
            found[key] = _target(base, variables, None if found else _in_use(loaders, variables, origin)[1])
        found[key].splits.append(Split(name or None, source.dataset, source.drawn))
    return list(found.values())


def of_loader(source: Source, name: str | None, variables: Mapping[str, Any]) -> Target:
    """Returns a target of one loader's own samples, and of no others that lie beneath it."""
    return _target(source, variables, None)._replace(source=source, splits=[Split(name, source.dataset)])


def _target(source: Source, variables: Mapping[str, Any], note: str | None) -> Target:
    whole = outermost_beneath_subsets(source.dataset)
    parts = {name: part for part in _innermost(whole) if part is not whole and (name := named(part, variables)[0])}
    portable = source._replace(loader=None) if source.loader_is_torchs else source
    return Target(portable, named(whole, variables)[0], parts, [], note)


def _in_use(
    loaders: list[Epoch], variables: Mapping[str, Any], origin: Origin | None
) -> tuple[list[Source], str | None]:
    """Lists the cell's loaders, the failing one first. If a name has a new meaning, it gives that, with a sentence."""
    used = [epoch.source(variables) for epoch in loaders]
    if origin and (loader := denoted(origin.loader, variables)) is not None:
        used.sort(key=lambda source: source is None or source.loader is not loader)
    if origin and (rebound := _rebound(used[0] if used else None, origin, variables)):
        return [rebound[0]], rebound[1]
    return list(filter(None, used)), None


def _rebound(failing: Source | None, origin: Origin, variables: Mapping[str, Any]) -> tuple[Source, str] | None:
    """Returns what the failing cell would read if it ran again, and a sentence on it, if a name has a new meaning."""
    loader, dataset = denoted(origin.loader, variables), denoted(origin.dataset, variables)
    is_same_loader = failing is not None and loader is not None and loader is failing.loader
    if not is_same_loader and (source := source_of(loader)):
        return source, f"`{origin.loader}` has been assigned anew since the failure. This is the new one's dataset."
    if dataset is None or (failing and any(_is_same(dataset, part) for part in _layers(failing.dataset))):
        return None
    anew = f"`{origin.dataset}` has been assigned anew since the failure"
    if is_same_loader or not hasattr(type(dataset), "__getitem__"):
        return failing and (failing, f"{anew}. This is the earlier one, which the loader reads.")
    source = Source(dataset, failing.collate, failing.batched) if failing else Source(dataset, None)
    return source, f"{anew}. This is the new one."


def denoted(name: str | None, variables: Mapping[str, Any]) -> Any:
    """Returns what one of the report's expressions stands for now. Of a table's column, that is its numbers."""
    node = ast.parse(name or "None", mode="eval").body
    if isinstance(node, ast.Subscript) and (table := adapt(evaluate(node.value, variables))).is_table:
        return table.column(evaluate(node.slice, variables))
    return evaluate(node, variables)
