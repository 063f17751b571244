"""Finds the batch that a bad argument came from by reading the latest ones again, in a process where that is safe."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...report import Finding, Origin
from ...sandbox import forked
from ...support import faults, torch_internals
from . import tracking
from .analysis import RANDOM_READS, BatchAnalysis, FoundBatch, origin_in_changing_dataset
from .fields import fields
from .link import KINDS, Argument, MatchStrength, best_match
from .rereading import Rereader, SampleRead, differing
from .source import copied

_FORK_SECONDS = 12  # after which the fork is ended, whatever it is reading
_SEARCH_SECONDS = 1.5  # after which only each loader's last two batches are read, since some libraries fetch one ahead
_LATEST = 3  # the batches in which less than an equal field counts
_MAX_LOADERS = 4
_MAX_COMPARED = 2**25  # elements of the argument; of a larger one, only the bad ones are compared


def identify(
    finding: Finding, values: Tensor | None, variables: Mapping[str, Any], alive: bool, contained: bool = False
) -> Origin | None:
    """Names the samples behind a finding. `alive` says that the GPU can still be read.

    The user's code runs in a fork, unless this process is `contained` already.
    """
    if finding.valid.kind not in KINDS or not finding.tensors:
        return None
    sources = [(epoch, source) for epoch in tracking.latest() if epoch.batches and (source := epoch.source(variables))]
    readers = {epoch: Rereader(source) for epoch, source in sources[:_MAX_LOADERS]}
    if not readers:
        return None
    # A copy, since a fork does not inherit pinned memory.
    values = values.detach().clone() if values is not None and values.numel() <= _MAX_COMPARED else None

    def search(epochs: list[tracking.Epoch], in_sandbox: bool) -> Iterator[tuple[Origin, dict[int, list[Any]]]]:
        """Yields each version of the origin, with the failing batch under its epoch's id, which a fork shares."""
        with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
            argument = Argument(finding, values)
            if batch := _find_batch(argument, {epoch: readers[epoch] for epoch in epochs}):
                for origin in BatchAnalysis(argument, batch, variables, in_sandbox).origins():
                    yield copy.deepcopy(origin), {id(batch.epoch): batch.indices} if origin.link else {}
            elif in_sandbox and _changes_a_likely_field(argument, epochs[0], readers[epochs[0]]):
                yield origin_in_changing_dataset(readers[epochs[0]].source, variables), {}

    here = [epoch for epoch, reader in readers.items() if contained or reader.source.is_read_in_kernel(alive)]
    rest = [epoch for epoch in readers if epoch not in here]
    found = list(search(here, in_sandbox=contained)) if here else []
    if rest and not found and forked.can_contain():
        found = forked.results(lambda: search(rest, in_sandbox=True), _FORK_SECONDS)
    if not found:
        return None
    origin, failing = found[-1]
    for epoch in readers:
        epoch.failing = failing.get(id(epoch))
    return origin


def _changes_a_likely_field(argument: Argument, epoch: tracking.Epoch, reader: Rereader) -> bool:
    """Says whether reading changes a field of the argument's size, which would be why no batch matches."""
    count = len(epoch.batches[-1])
    return epoch.is_current and any(size * count == argument.size for size in reader.changes_in_some([]).values())


def _find_batch(argument: Argument, readers: dict[tracking.Epoch, Rereader]) -> FoundBatch | None:
    deadline = time.monotonic() + _SEARCH_SECONDS
    best = None
    for epoch, reader in readers.items():
        found = _best_batch_of(argument, epoch, reader, deadline)
        if found and (best is None or found.match.strength > best.match.strength):
            best = found
        if best and best.match.strength >= MatchStrength.DERIVED:
            break
    return best


def _best_batch_of(argument: Argument, epoch: tracking.Epoch, reader: Rereader, deadline: float) -> FoundBatch | None:
    """Returns the batch that matches best. Of several in a row, it is the oldest, which would have failed first."""
    best: FoundBatch | None = None
    previous = None
    for age, indices in enumerate(reversed(epoch.batches if epoch.is_current else epoch.batches[-1:])):
        known = best.match.strength if best else 0
        if time.monotonic() > deadline and (age >= 2 or known >= MatchStrength.DERIVED):
            break
        is_latest = epoch.is_current and age < _LATEST
        batch = _match_batch(argument, epoch, reader, indices, deadline if is_latest and not best else 0)
        strength = batch.match.strength if batch else 0
        if not is_latest and strength < MatchStrength.SAME_ELEMENTS:
            strength = 0
        if strength > known or (strength == known > MatchStrength.OVERWRITTEN and best is previous):
            best = batch
        elif known >= MatchStrength.DERIVED:
            break
        previous = batch
    return best


def _match_batch(
    argument: Argument, epoch: tracking.Epoch, reader: Rereader, indices: list[Any], retry_until: float
) -> FoundBatch | None:
    """Reads one batch and matches it with the argument. A batch that differs at each read gets several tries."""
    earlier: dict[str, Tensor] | None = None
    first_reads: list[SampleRead] = []
    for _ in range(RANDOM_READS):
        try:
            # Each sample is copied, since the next read may change it.
            reads = [read._replace(sample=copied([read.sample])[0]) for read in map(reader.read, indices)]
            samples, first_reads = [read.sample for read in reads], first_reads or reads
            collated = fields(reader.source.batch(samples))
        except Exception as error:
            faults.note("reading a batch again", error)
            return None
        match = best_match(argument, collated, len(indices))
        batch = match and FoundBatch(epoch, reader, indices, samples, match, collated[match.link.path], first_reads)
        if match and match.strength > MatchStrength.OVERWRITTEN:
            return batch
        suspects = {path: field for path, field in collated.items() if field.numel() == argument.size}
        if not suspects or (earlier is not None and not differing(suspects, earlier)):
            return batch
        if time.monotonic() > retry_until:
            break
        earlier = suspects
    return None
