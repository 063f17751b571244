"""Names the samples behind a bad argument, by reading the latest batches again in a process where that is safe.

It finds the batch that matches, and then works out who made the value, in which samples, and how widespread it is.
"""

import copy
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import ConcatDataset, TensorDataset

from ...program.adapters import datasets
from ...program.objects.peek import inherits, is_a
from ...report import Finding, Origin, Step
from ...report.origin import Stage
from ...sandbox import forked
from ...support import faults, torch_internals
from . import describing, link, scan, tracking
from .fields import fields, leaves
from .likeness import Likeness
from .link import KINDS, Argument, FieldMatch, MatchStrength, best_match
from .rereading import Rereader, SampleRead, differing
from .source import Source, beneath, copied, named, outermost_beneath_subsets
from .tracking import Epoch
from .watching import Reading, watch

_FORK_SECONDS = 12  # after which the fork is ended, whatever it is reading
_SEARCH_SECONDS = 1.5  # after which only each loader's last two batches are read, since some libraries fetch one ahead
_LATEST = 3  # the batches in which less than an equal field counts
_MAX_LOADERS = 4
_MAX_COMPARED = 2**25  # elements of the argument; of a larger one, only the bad ones are compared
_RANDOM_READS = 6  # tries to see the value again, in a dataset that augments at random
_MAX_SAMPLES = 100
_MAX_WATCHED = 16
_MAX_SHOWN = 3
_WIDESPREAD = 0.25  # the share of bad samples from which one example says as much as several


class _FoundBatch(NamedTuple):
    """A batch that was read again, and matches the argument."""

    epoch: Epoch
    reader: Rereader
    indices: list[Any]
    samples: list[Any]
    match: FieldMatch
    field: Tensor  # the one that matches
    first_reads: list[SampleRead]  # `samples` are those of a later read, if the first did not match


def identify(
    finding: Finding,
    values: Tensor | None,
    variables: Mapping[str, Any],
    alive: bool,
    contained: bool = False,
    only_numbers: bool = False,
) -> Origin | None:
    """Names the samples behind a finding. `alive` says that the GPU can still be read.

    The user's code runs in a fork, unless this process is `contained` already. With `only_numbers`, the samples are
    neither described nor compared with the rest of their dataset.
    """
    if finding.valid.kind not in KINDS or not finding.tensors:
        return None
    sources = [(epoch, source) for epoch in tracking.latest() if epoch.batches and (source := epoch.source(variables))]
    readers = {epoch: Rereader(source) for epoch, source in sources[:_MAX_LOADERS]}
    if not readers:
        return None
    # A copy, since a fork does not inherit pinned memory.
    values = values.detach().clone() if values is not None and values.numel() <= _MAX_COMPARED else None

    def search(epochs: list[Epoch], in_sandbox: bool) -> Iterator[tuple[Origin, dict[int, list[Any]]]]:
        """Yields each version of the origin, with the failing batch under its epoch's id, which a fork shares."""
        with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
            argument, newest = Argument(finding, values), readers[epochs[0]]
            if batch := _find_batch(argument, {epoch: readers[epoch] for epoch in epochs}):
                origins = _BatchAnalysis(argument, batch, variables, in_sandbox).origins()
                for origin in itertools.islice(origins, 1 if only_numbers else None):
                    yield copy.deepcopy(origin), {id(batch.epoch): batch.indices} if origin.link else {}
                return
            changed = newest.changes_in_some([]) if in_sandbox and epochs[0].is_current else {}
            if argument.size / len(epochs[0].batches[-1]) in changed.values():  # that would be why no batch matches
                yield _origin_in_changing_dataset(newest.source, variables), {}
            elif newest.gave_a_batch:
                yield Origin(), {}

    here = [epoch for epoch, reader in readers.items() if contained or reader.source.is_read_in_kernel(alive)]
    rest = [epoch for epoch in readers if epoch not in here]
    found = list(search(here, in_sandbox=contained)) if here else []
    if rest and found in ([], [(Origin(), {})]) and forked.can_contain():
        found = forked.results(lambda: search(rest, in_sandbox=True), _FORK_SECONDS)
    origin, failing = found[-1] if found else (None, {})
    for epoch in readers:
        # A lost GPU may have failed at an earlier batch than any that is remembered.
        epoch.failing, epoch.lacks_value = failing.get(id(epoch)), alive and origin == Origin()
    return None if origin == Origin() else origin


def _find_batch(argument: Argument, readers: dict[Epoch, Rereader]) -> _FoundBatch | None:
    """Returns the batch that matches best. Of several in a row, it is the oldest, which would have failed first."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    best: _FoundBatch | None = None
    for epoch, reader in readers.items():
        previous = None
        for age, indices in enumerate(reversed(epoch.batches if epoch.is_current else epoch.batches[-1:])):
            known = best.match.strength if best else 0
            if time.monotonic() > deadline and (age >= 2 or known >= MatchStrength.DERIVED):
                break
            is_latest = epoch.is_current and age < _LATEST
            may_retry = is_latest and not (best and best.epoch is epoch)
            batch = _match_batch(argument, epoch, reader, indices, deadline if may_retry else 0)
            strength = batch.match.strength if batch else 0
            if not is_latest and strength < MatchStrength.SAME_ELEMENTS:
                strength = 0
            if strength > known or (strength == known > MatchStrength.OVERWRITTEN and best is previous):
                best = batch
            elif known >= MatchStrength.DERIVED:
                break
            previous = batch
        if best and best.match.strength >= MatchStrength.DERIVED:
            break
    return best


def _match_batch(
    argument: Argument, epoch: Epoch, reader: Rereader, indices: list[Any], retry_until: float
) -> _FoundBatch | None:
    """Reads one batch and matches it with the argument. A batch that differs at each read gets several tries."""
    earlier: dict[str, Tensor] | None = None
    first_reads: list[SampleRead] = []
    for _ in range(_RANDOM_READS):
        try:
            # Each sample is copied, since the next read may change it.
            reads = [read._replace(sample=copied([read.sample])[0]) for read in map(reader.read, indices)]
            samples, first_reads = [read.sample for read in reads], first_reads or reads
            collated = fields(reader.source.batch(samples))
        except Exception as error:
            faults.note("reading a batch again", error)
            return None
        match, reader.gave_a_batch = best_match(argument, collated, len(indices)), True
        batch = match and _FoundBatch(epoch, reader, indices, samples, match, collated[match.link.path], first_reads)
        if match and match.strength > MatchStrength.OVERWRITTEN:
            return batch
        suspects = {path: field for path, field in collated.items() if field.numel() == argument.size}
        if not suspects or (earlier is not None and not differing(suspects, earlier)):
            return batch
        if time.monotonic() > retry_until:
            break
        earlier = suspects
    return None


class _BatchAnalysis:
    """Builds the origin of a value from its batch. Only `in_sandbox` may it trace the user's code and search tables."""

    def __init__(self, argument: Argument, batch: _FoundBatch, variables: Mapping[str, Any], in_sandbox: bool) -> None:
        self._argument, self._batch, self._in_sandbox = argument, batch, in_sandbox
        self._variables, self._source, batch_link = variables, batch.reader.source, batch.match.link
        self._is_overwritten = batch.match.strength == MatchStrength.OVERWRITTEN
        own = None if self._is_overwritten else link.within_samples(argument, batch_link, batch.field, batch.samples)
        is_collated = own is None and not (self._is_overwritten and batch_link.path in fields(batch.samples[0]))
        self._link = dataclasses.replace(own or batch_link, collated=is_collated)
        self._link.is_certain = batch.match.strength >= MatchStrength.DERIVED
        by_row = enumerate(self._source.field_of(sample, self._link) for sample in batch.samples)
        self._fields = {row: field for row, field in by_row if field is not None}
        self._origin = link.origin_by(self._link, argument, link.full_path(batch_link, batch.field.dim()))
        self._origin.loader = self._source.loader_name(variables)
        self._origin.made_by, rows = self._stage_and_rows()
        # Each row's dataset and index. A ConcatDataset is entered only if the bad rows all lie in one of its parts.
        parts = {id(beneath(self._source.dataset, batch.indices[row])[0]) for row in rows or range(len(batch.indices))}
        self._places = [beneath(self._source.dataset, index, len(parts) == 1) for index in batch.indices]
        self._dataset = self._places[rows[0] if rows else 0][0]
        self._origin.dataset, self._named_dataset = named(self._dataset, variables)
        self._changed: dict[str, int] = {}  # the paths that reading changes
        # By the number of each sample, which may be in a batch twice.
        self._rows = dict(sorted((index, row) for row in rows if type(index := self._places[row][1]) is int))

    def origins(self) -> Iterator[Origin]:
        """Yields the same origin each time that more is known, so that a time limit costs only the rest."""
        origin, numbers = self._origin, list(self._rows)[:_MAX_SAMPLES]
        if self._in_sandbox:
            bad_first = sorted(enumerate(self._batch.first_reads), key=lambda pair: pair[0] not in self._rows.values())
            self._changed = self._batch.reader.changes_in_some([read for _, read in bad_first])
        paths = (self._link.path, self._batch.match.link.path)
        origin.changes_when_read = any(path.startswith(tuple(self._changed)) for path in paths)
        if origin.changes_when_read and not self._saw_what_the_loop_saw():
            yield _origin_in_changing_dataset(self._source, self._variables)
            return
        origin.samples, origin.came_with = (numbers, []) if origin.made_by == "sample" else ([], numbers)
        if self._fields and not self._link.collated:
            origin.sample_field = link.full_path(self._link, next(iter(self._fields.values())).dim())
        with faults.may_fail("a dataset's length"):
            origin.dataset_size = len(self._dataset)
        yield origin
        if origin.changes_when_read:  # all the rest would come from second reads
            return
        if origin.made_by == "collator" and self._in_sandbox:
            likeness = Likeness(self._argument, self._batch.field, self._batch.match.link)
            with faults.may_fail("collating again"):
                self._add_trail(watch(lambda: self._source.batch(self._batch.samples), likeness))
        for place, number in enumerate(numbers[:_MAX_WATCHED]):
            self._inspect(place, number)
            yield origin
        if self._in_sandbox and origin.dataset_size:
            own = {row: field for row, field in self._fields.items() if self._places[row][0] is self._dataset}
            cells = {self._places[row][1]: link.windowed(field, self._link) for row, field in own.items()}
            labels = {index: float(cell) for index, cell in cells.items() if cell.numel() == 1}
            unplaced = [sample for sample in origin.shown_samples if sample.row is None]
            describing.add_rows_by_labels(unplaced, origin.dataset_size, labels, self._variables)
        if numbers or not self._link.collated:
            self._survey()
        yield origin

    def _saw_what_the_loop_saw(self) -> bool:
        """Says whether the first read of the latest batch gave the argument. Workers change only their own copies."""
        batch = self._batch
        is_first = batch.indices == batch.epoch.batches[-1] and batch.samples[0] is batch.first_reads[0].sample
        return batch.epoch.has_workers and is_first and batch.match.strength == MatchStrength.SAME_ELEMENTS

    def _stage_and_rows(self) -> tuple[Stage | None, list[int]]:
        """Returns the stage that made the value, and the rows of the batch that the value lies in."""
        argument, batch, known = self._argument, self._batch, self._link
        if self._is_overwritten:
            return self._stage_after_loading(), []
        rows = [row for row, field in self._fields.items() if len(argument.bad_in(field, known, batch.samples[row]))]
        if known.test == "length":  # samples that were all padded to one length are not at fault
            lengths = {link.windowed_length(field, known) for field in self._fields.values()}
            return ("sample", rows) if rows and (len(lengths) > 1 or len(batch.samples) == 1) else (None, [])
        if not known.is_certain and known.test == "range" and batch.field.dim() > 1:  # it may be another random crop
            rows = [row for row in rows if row in (argument.bad_rows(len(batch.samples)) or rows)]
        if known.offset:
            return self._stage_after_loading(), rows
        if not known.collated:
            return "sample", rows
        if not self._source.has_own_collator or link.is_shifted_by_collating(batch.samples[0], known):
            return None, rows
        # A collator that tokenizes makes the value from one text. One that pads makes it for no fault of a sample.
        has_text = any(isinstance(leaf, str) for _, leaf in leaves(batch.samples[0]))
        are_few = 2 * len(rows) <= max(2, len(batch.samples))
        return "collator", rows if has_text and are_few and (argument.bad >= 0).all() else []

    def _stage_after_loading(self) -> Stage | None:
        """Blames the loop, unless a module of the model has had the field, since either could have changed it."""
        finding = self._argument.finding
        sites = [site for site in (finding.site, *finding.frames) if (site.function or "").endswith("forward")]
        return "loop" if all("torch/nn/" in (site.file or "").replace("\\", "/") for site in sites) else None

    def _add_trail(self, reading: Reading) -> None:
        origin = self._origin
        first = "made here" if origin.made_by in ("collator", "transform") else "read here"
        origin.trail = [Step(site, "passed on" if place else first) for place, site in enumerate(reading.lines)]
        origin.made_at = reading.lines[0] if reading.lines else None

    def _inspect(self, place: int, number: int) -> None:
        """Watches sample `number` being read, and adds what that shows. It has this `place` in the origin's list."""
        origin, row = self._origin, self._rows[number]
        likeness = Likeness(self._argument, self._fields[row], self._link, self._batch.samples[row])
        reading = Reading(self._batch.samples[row])
        with faults.may_fail("reading a sample again"):
            for _ in range(_RANDOM_READS if self._in_sandbox else 0):
                reading = watch(lambda: self._source.read(self._batch.indices[row]), likeness)
                if self._link.test == "length" or self._link.collated or likeness.of(reading.result):
                    break
        dataset, index = beneath(self._dataset, number)
        dataset = self._named_dataset if dataset is self._dataset else dataset
        shown = describing.with_files(number, dataset, index, reading, likeness)
        if origin.samples and shown.file:
            origin.sample_files = origin.sample_files or [None] * len(origin.samples)
            origin.sample_files[place] = shown.file
        if place == 0 and origin.samples and self._link.test != "length":
            origin.made_by = "data" if shown.file_holds_value else _stage_within(dataset, reading, likeness)
            self._add_trail(reading)
        if place < _MAX_SHOWN:
            if self._link.test == "length":
                shown.length = link.windowed_length(self._fields[row], self._link)
            with faults.optional("showing a sample"):
                tables = self._variables if self._in_sandbox else {}
                describing.describe(shown, dataset, index, reading, self._link.path, tables)
            if self._changed:  # its other fields are no longer as the loop read them
                shown.parts, shown.thumbnail = {}, None
            origin.shown_samples.append(shown)

    def _survey(self) -> None:
        source = self._source.beneath_plain_subsets()
        if is_a(source.dataset, ConcatDataset):
            source = source._replace(dataset=self._dataset)
        with faults.may_fail("surveying a dataset"):
            census = scan.survey(source, self._argument, self._link)
            self._origin.surveyed, self._origin.affected = census.samples, census.bad_samples
            if census.bad_samples > max(_MAX_SHOWN, _WIDESPREAD * census.samples):
                del self._origin.shown_samples[1:]


def _origin_in_changing_dataset(source: Source, variables: Mapping[str, Any]) -> Origin:
    """Returns all that is known where reading again does not give what the loop got."""
    dataset = named(outermost_beneath_subsets(source.dataset), variables)[0]
    return Origin(dataset=dataset, loader=source.loader_name(variables), changes_when_read=True)


def _stage_within(dataset: Any, reading: Reading, likeness: Likeness) -> Stage:
    """Says whether a sample's value was stored or computed, where no file holds it."""
    if reading.is_computed:
        return "transform"
    is_container = type(dataset) in (list, tuple, Tensor, TensorDataset) or inherits(dataset, "numpy", "ndarray")
    is_as_stored = (is_container or datasets.is_stored_as_read(dataset)) and not reading.lines
    return "data" if is_as_stored or any(likeness.of(lookup.value) for lookup in reading.lookups) else "sample"
