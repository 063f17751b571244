"""Names the samples behind a finding, and decides in which process they can safely be read."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...report import Finding, Origin
from ...sandbox import forked
from ...support import torch_internals
from . import tracking
from .batches import Candidate, changes_by_reading, find_batch
from .inquiry import Inquiry, of_changing_dataset
from .link import KINDS, Argument
from .rereading import Rereader

_SECONDS = 12  # after which the fork is ended, whatever it is reading
_MAX_LOADERS = 4
_MAX_COMPARED = 2**25  # elements of the argument; of a larger one, only the bad ones are compared


def identify(
    finding: Finding, values: Tensor | None, variables: Mapping[str, Any], alive: bool, contained: bool = False
) -> Origin | None:
    """The user's code runs in a fork, unless this process is `contained` already. `alive` is said of the GPU."""
    if finding.valid.kind not in KINDS or not finding.tensors:
        return None
    epochs = [epoch for epoch in tracking.latest() if epoch.batches]
    candidates = [
        Candidate(number, source, epoch.batches[::-1], epoch.is_current, epoch.has_workers, Rereader(source))
        for number, epoch in enumerate(epochs)
        if (source := epoch.source(variables))
    ][:_MAX_LOADERS]
    if not candidates:
        return None
    # A copy, since a fork does not inherit pinned memory.
    values = values.detach().clone() if values is not None and values.numel() <= _MAX_COMPARED else None

    def search(among: list[Candidate], is_apart: bool) -> Iterator[tuple[int, list[Any] | None, Origin]]:
        with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
            argument = Argument(finding, values)
            if batch := find_batch(argument, among):
                for origin in Inquiry(argument, batch, variables, is_apart).origins():
                    yield batch.candidate.number, batch.indices if origin.link else None, copy.deepcopy(origin)
            elif is_apart and among[0].is_current and _changes_a_likely_field(argument, among[0]):
                yield among[0].number, None, of_changing_dataset(among[0].source, variables)

    if contained:
        found = list(search(candidates, is_apart=True))
    else:
        here = [candidate for candidate in candidates if candidate.source.is_read_in_kernel(alive)]
        rest = [candidate for candidate in candidates if not candidate.source.is_read_in_kernel(alive)]
        found = list(search(here, is_apart=False)) if here else []
        if rest and not found and forked.can_contain():
            found = forked.results(lambda: search(rest, is_apart=True), _SECONDS)
    if not found:
        return None
    number, indices, origin = found[-1]
    epochs[number].failing = indices
    return origin


def _changes_a_likely_field(argument: Argument, candidate: Candidate) -> bool:
    """Says whether reading changes a field of the argument's size, which would be why no batch matches."""
    count = len(candidate.batches[0])
    return any(size * count == argument.size for size in changes_by_reading(candidate, []).values())
