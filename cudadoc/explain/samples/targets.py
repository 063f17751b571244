"""Chooses the datasets that a scan reads, by what the user's variables hold now. It runs none of the user's code."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset

from ...program.adapters import datasets
from ...program.objects.peek import evaluate, is_a
from ...report import Origin
from .source import Source, named, outermost_beneath_subsets
from .tracking import Epoch, source_of

_UNNAMED = "This is the dataset that the failing cell read, for which no variable was found."


class Target(NamedTuple):
    """A dataset to scan, with the user's name for it."""

    source: Source
    name: str | None
    parts: dict[str, Any]  # the datasets in a ConcatDataset, by the user's names for them
    note: str | None = None  # what the user should know of which dataset this is


def sources(loaders: list[Epoch], variables: Mapping[str, Any], origin: Origin | None = None) -> list[Target]:
    """Lists the datasets of these loaders. The names in `origin` are followed if they have been assigned anew."""
    known = [epoch.source(variables) for epoch in loaders]
    if origin and (rebound := _rebound(known[0] if known else None, origin, variables)):
        return [_target(rebound[0], variables)._replace(note=rebound[1])]
    found: dict[int, Target] = {}
    for target in (_target(source, variables) for source in known if source):
        found.setdefault(id(target.source.dataset), target)
    return list(found.values())


def _target(source: Source, variables: Mapping[str, Any]) -> Target:
    source = source.beneath_plain_subsets()
    whole = outermost_beneath_subsets(source.dataset)
    parts = {name: part for part in _parts(whole) if (name := named(part, variables)[0])}
    portable = source._replace(loader=None) if source.loader_is_torchs else source
    name = named(whole, variables)[0]
    return Target(portable, name, parts, None if name or parts else _UNNAMED)


def _parts(whole: Any) -> list[Any]:
    return [outermost_beneath_subsets(part) for part in whole.datasets] if is_a(whole, ConcatDataset) else []


def _rebound(failing: Source | None, origin: Origin, variables: Mapping[str, Any]) -> tuple[Source, str] | None:
    """Returns what the failing cell would read if it ran again, and a sentence on it, if a name has a new meaning."""
    loader, dataset = _denoted(origin.loader, variables), _denoted(origin.dataset, variables)
    is_same_loader = failing is not None and loader is not None and loader is failing.loader
    if not is_same_loader and (source := source_of(loader)):
        return source, f"`{origin.loader}` has been assigned anew since the failure. This is the new one's dataset."
    if dataset is None or (failing and _lies_in(dataset, failing.dataset)):
        return None
    anew = f"`{origin.dataset}` has been assigned anew since the failure"
    if is_same_loader or not hasattr(type(dataset), "__getitem__"):
        return failing and (failing, f"{anew}. This is the earlier one, which the loader reads.")
    source = Source(dataset, failing.collate, failing.batched) if failing else Source(dataset, None)
    return source, f"{anew}. This is the new one."


def _denoted(name: str | None, variables: Mapping[str, Any]) -> Any:
    return evaluate(ast.parse(name, mode="eval").body, variables) if name else None


def _lies_in(dataset: Any, outer: Any) -> bool:
    """Says whether `outer` reads this dataset: through Subsets, as a part of a ConcatDataset, or as a copy."""
    whole = outermost_beneath_subsets(outer)
    is_copy = datasets.has_same_rows(dataset, whole)
    return dataset is whole or is_copy or any(_lies_in(dataset, part) for part in _parts(whole))
