"""Joins what a replay traced with what was known at once."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ...program.source.bindings import Bindings
from ...program.source.document import Document
from ...report import Finding, Origin, Step
from ...support import faults, torch_internals
from . import weights
from .inference import add_inferred_steps, dataset_to_follow, line_of

# These describe the batch that really failed, where a replay may have met another.
_OF_THE_BATCH = """samples sample_files dataset came_with shown_samples loader batch_field sample_field conversion
length_limit dataset_size surveyed affected link changes_when_read"""


def add_replayed(
    finding: Finding,
    replayed: Origin | None,
    holders: list[str],
    goes_on: bool,
    cells: Sequence[Document],
    variables: Mapping[str, Any],
) -> None:
    """Gives the finding an origin that joins the replayed one with its own.

    `holders` held the value when the replay began, and `goes_on` says that its trail leads back from there.
    """
    known, origin = finding.origin or Origin(), copy.deepcopy(replayed or Origin())
    finding.origin = origin
    if (known.link or known.changes_when_read) and not _is_refuted(known, origin):
        for name in _OF_THE_BATCH.split():
            setattr(origin, name, getattr(known, name))
        origin.trail = joined_steps([step for step in known.trail if not step.inferred], origin.trail)
        if known.made_by and not (known.made_by == "sample" and origin.made_by in ("data", "transform")):
            origin.made_by = known.made_by
        origin.made_at = known.made_at or origin.made_at
    origin.non_finite_parameters = known.non_finite_parameters or origin.non_finite_parameters
    origin.from_non_finite |= known.from_non_finite
    if origin.samples and origin.dataset:
        followed = dataset_to_follow(origin)
        holders, goes_on = holders or [followed or ""], followed is not None
    with faults.optional("the inferred steps"), torch_internals.DisableTorchFunction():
        bindings = Bindings(cells, variables)
        origin.parameters_changed_at = known.parameters_changed_at
        weights.add_last_change(finding, origin, bindings)
        if goes_on:
            add_inferred_steps(finding, origin, next(iter(holders), None), bindings)


def _is_refuted(known: Origin, replayed: Origin) -> bool:
    """Says whether the samples only had the same values by chance, since the replay saw the value being made."""
    is_by_chance = known.link is not None and not known.link.is_certain and known.link.test == "range"
    return bool(is_by_chance and known.samples and not known.conversion and replayed.made_by in ("loop", "model"))


def joined_steps(in_dataset: list[Step], traced: list[Step]) -> list[Step]:
    """Joins two trails. Of two steps for one line, the traced one stays, since it has the operator."""
    steps = {line_of(step.site): step for step in traced}
    first = [steps.get(line_of(step.site), step) for step in in_dataset]
    return first + [step for step in traced if all(line_of(step.site) != line_of(each.site) for each in in_dataset)]
