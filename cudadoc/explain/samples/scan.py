"""Reads samples without the model and judges each: all of a dataset for the scan, or some of them for the survey."""

import collections
import dataclasses
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...report import Finding, Offender, Scan, Value
from ...report.origin import Link, ScanState
from ...support import faults, torch_internals
from ..census import MAX_BAD_ROWS, Census, tally
from . import describing, link
from .fields import fields
from .likeness import Likeness
from .link import Argument
from .rereading import Rereader, SampleRead
from .source import Source, beneath, outermost_beneath_subsets, spread
from .targets import Target
from .tracking import Epoch
from .watching import watch

_KINDS = ("index", "token", "label", "probability")
_PROGRESS_SECONDS = 0.25
_SURVEY_SECONDS = 0.3
_MAX_SURVEYED = 2000
_MAX_COUNTED = 200  # distinct bad values, and as many valid ones
# Samples are read twice for this long and this share of the time, and so are the first offenders.
_CHECK_SECONDS, _CHECK_SHARE, _CHECKED_OFFENDERS = 1, 0.1, 16
_CHANGING = (
    "The dataset changes as it is read: loading a sample again gives other values. So a scan can neither clear it nor "
    "name samples. Look for a change in place, a `pop` or a counter in `__getitem__`, the transforms and the collator."
)
_ONLY_COLLATED = "The value appears only once samples are collated, so they were not read."
_MAX_FIRST_FAILURES = 5  # if so many samples in a row cannot be read at the start, none can
_SAME_SHAPE, _FITTING_NAME = 4, 2  # what each adds to the fit of a field
_TARGETS = re.compile(r"label|target|mask|class|'y'|\[[1-9]\]$")


def is_possible(finding: Finding | None, loaders: list[Epoch]) -> bool:
    """Says whether a scan could find the samples behind a finding."""
    if finding is None or not loaders:
        return False
    if finding.origin and finding.origin.link:
        return True
    is_prediction = finding.valid.kind == "probability" and finding.tensors[0].name != "target"
    return finding.valid.kind in _KINDS and not is_prediction


def scan(targets: list[Target], finding: Finding, in_sandbox: bool = True) -> Iterator[Scan]:
    """Yields the result so far, now and then. The last is final: that of the first dataset with bad values.

    Only `in_sandbox` are samples read twice, and traced to find their files.
    """
    origin = finding.origin
    known = origin.link if origin else None
    if origin and known:
        if known.collated and not origin.came_with and known.test != "length":
            yield Scan("done", origin.dataset, conclusive=False, detail=_ONLY_COLLATED)
            return
        targets = sorted(targets, key=lambda target: origin.dataset not in (target.name, *target.parts))[:1]
    with torch_internals.DisableTorchFunction():
        argument = Argument(finding, None)
    for target in targets:
        scanner = _Scanner(target, argument, known, in_sandbox)
        reads = scanner.reads(range(scanner.total or 0))
        while not scanner.judge_for(_PROGRESS_SECONDS, reads):
            yield scanner.result("running")
        yield (result := scanner.result("done"))
        if result.offender_count or scanner.is_changing:
            return


def survey(source: Source, argument: Argument, known: Link) -> Census:
    """Counts as many samples as a moment allows, spread evenly over the dataset."""
    scanner = _Scanner(Target(source, None, {}), argument, known, in_sandbox=False)
    scanner.judge_for(_SURVEY_SECONDS, scanner.reads(itertools.islice(spread(scanner.total or 0), _MAX_SURVEYED)))
    return dataclasses.replace(scanner.counts[known.path].census, size=scanner.total, samples=scanner.scanned)


def needs_gpu(error: BaseException) -> bool:
    """Says whether an error comes of using the GPU in a fork, which cannot."""
    return bool(torch.cuda._is_in_bad_fork()) and isinstance(error, RuntimeError) and "CUDA" in str(error)


class _FieldCount:
    """What the samples read so far hold in one field. Its memory is bounded, however many samples and values."""

    def __init__(self, argument: Argument, link: Link) -> None:
        self._argument, self.link = argument, link
        self.fit = 0  # how well the field suits the argument. Zero until a sample has the field
        self.dims = 0
        self.census = Census(max_values=2 * _MAX_COUNTED)
        self.bad_counts = collections.Counter[Value]()
        self.offenders: list[Offender] = []

    def add(self, read: SampleRead, field: Tensor) -> Offender | None:
        """Counts one sample. Returns it as an offender if it holds a bad value, and is among the first that do."""
        argument, is_length = self._argument, self.link.test == "length"
        bad = argument.bad_in(field, self.link, read.sample)
        has_classes = self.link.test == "range" and not argument.dtype.is_floating_point
        values = argument.converted(field, self.link) if has_classes else bad
        self.census.add(values, 1, [read.index] if len(bad) else [])
        self.dims = field.dim()
        counts = collections.Counter(tally(bad) if not is_length else {})
        for value, count in counts.items():
            if value in self.bad_counts or len(self.bad_counts) < _MAX_COUNTED or value in argument.finding.bad_values:
                self.bad_counts[value] += count
        if not len(bad) or len(self.offenders) == MAX_BAD_ROWS:
            return None
        self.offenders.append(Offender(read.index, _as_text(counts.most_common(4))))
        self.offenders[-1].length = int(bad[0]) if is_length else None
        return self.offenders[-1]

    def valid_counts(self) -> dict[str, int]:
        """Returns how often each valid integer occurs. It is empty if there were too many values to count them all."""
        valid = self.census.counts - self.bad_counts
        is_exact = self.census.has_all_values and max(len(valid), len(self.bad_counts) + 1) <= _MAX_COUNTED
        return _as_text(sorted(valid.items())) if is_exact and self.link.test == "range" else {}


class _Scanner:
    """One pass over a dataset. If no field is `known` to be the argument, it counts all that could be."""

    def __init__(self, target: Target, argument: Argument, known: Link | None, in_sandbox: bool) -> None:
        self._target, self._argument, self._known, self._in_sandbox = target, argument, known, in_sandbox
        self._source, self._finding, self._reader = target.source, argument.finding, Rereader(target.source)
        self.total = None if self._source.is_stream else len(self._source.dataset)
        self.counts = {known.path: _FieldCount(argument, known)} if known else {}
        self.scanned = self._unread = 0
        self._first_unread: list[int] = []
        self._changed: set[str] = set()  # the paths that reading changes
        self._began, self._checking_seconds = time.monotonic(), 0.0

    @property
    def is_changing(self) -> bool:
        """Says whether reading changes the field that is judged, or one that could be the argument."""
        if not self._changed:
            return False
        chosen = self._chosen()
        return self.total is None or not self._changed.isdisjoint([chosen.link.path] if chosen else self.counts)

    def reads(self, indices: Iterable[int]) -> Iterator[SampleRead]:
        """Yields the samples at these indices that can be read. Of a stream, it yields all."""
        if self.total is None:
            with torch_internals.DisableTorchFunction():
                self._changed = set(self._reader.changes(self._reader.read(None)))
            yield from () if self._changed else (SampleRead(*pair, []) for pair in enumerate(self._source.dataset))
        for place, index in enumerate(indices, 1):
            try:
                yield self._reader.read(index)
            except Exception as error:
                faults.note("reading a sample", error)
                self._unread += 1
                self._first_unread = [*self._first_unread, index][:_MAX_FIRST_FAILURES]
                if needs_gpu(error) or self._unread == place == min(_MAX_FIRST_FAILURES, self.total or 0):
                    raise

    def judge_for(self, seconds: float, reads: Iterator[SampleRead]) -> bool:
        """Judges samples for about this long, and says whether the pass has ended."""
        deadline = time.monotonic() + seconds
        for read in reads:
            with torch_internals.DisableTorchFunction():
                self._judge(read)
            self.scanned += 1
            if self._known and self.is_changing:
                break
            if time.monotonic() > deadline:
                return False
        return True

    def _judge(self, read: SampleRead) -> None:
        """Counts a sample's fields, and only then reads it again, which may change it."""
        found = [(count, field, each) for count, field in self._fields(read.sample) if (each := count.add(read, field))]
        if self.total is None:  # a stream cannot be read again
            return
        if self._in_sandbox:
            self._check_for_changes(read, any(len(count.offenders) <= _CHECKED_OFFENDERS for count, _, _ in found))
        for count, field, offender in found:
            self._locate(offender, read, field, count.link)

    def _fields(self, sample: Any) -> Iterator[tuple[_FieldCount, Tensor]]:
        """Yields each field of a sample that is to be judged, with the count that it goes into."""
        if self._known:
            own = self._source.field_of(sample, self._known)
            found = {} if own is None else {self._known.path: own}
        else:
            found = fields(sample)
        for path, field in found.items():
            if fit := 1 if self._known else _fit(path, field, self._finding):
                if path not in self.counts:
                    self.counts[path] = _FieldCount(self._argument, Link(path))
                self.counts[path].fit = max(fit, self.counts[path].fit)
                yield self.counts[path], field

    def _check_for_changes(self, read: SampleRead, is_early_offender: bool) -> None:
        began = time.monotonic()
        if is_early_offender or self._checking_seconds < _CHECK_SECONDS + _CHECK_SHARE * (began - self._began):
            self._changed.update(self._reader.changes(read))
            self._checking_seconds += time.monotonic() - began

    def _locate(self, offender: Offender, read: SampleRead, field: Tensor, link: Link) -> None:
        """Gives an offender its index beneath any Subset, its place in a ConcatDataset, and its file."""
        whole, offender.index = beneath(self._source.dataset, read.index, concatenations=False)
        dataset, index = beneath(whole, offender.index)
        offender.within = next((f"{name}[{index}]" for name, it in self._target.parts.items() if it is dataset), None)
        if self._in_sandbox and (self._known or offender.values.keys() & map(str, self._finding.bad_values)):
            with faults.may_fail("reading a sample again"):
                likeness = Likeness(self._argument, field, link, read.sample)
                reading = watch(lambda: self._source.read(read.index))
                offender.file = describing.with_files(offender.index, dataset, index, reading, likeness).file

    def result(self, state: ScanState) -> Scan:
        result = Scan(state, self._target.name, total=self.total, conclusive=False)
        if self.is_changing:
            result.detail = _CHANGING
            return result
        result.scanned = self.scanned
        if chosen := self._chosen():
            result.field_name = link.full_path(chosen.link, chosen.dims) or None
            result.offender_count = chosen.census.bad_samples
            result.offenders = sorted(chosen.offenders, key=lambda offender: offender.index)
            result.value_counts = _as_text(chosen.bad_counts.items())
            if self._known:
                result.length_limit, result.valid_counts = self._known.length_limit, chosen.valid_counts()
                result.conclusive = bool(chosen.fit) and not self._unread
        if state == "done":
            result.scanned += self._unread
            result.detail = " ".join(self._reservations(result)) or None
        return result

    def _chosen(self) -> _FieldCount | None:
        """Returns the known field, or else one with the GPU's own bad values, or one that fits well and has others."""
        if self._known:
            return self.counts[self._known.path]
        if self._finding.origin and self._finding.origin.made_by in ("loop", "model"):
            return None
        counts, wanted = self.counts.values(), self._finding.bad_values
        best = max((count.fit for count in counts), default=0)
        likely = [count for count in counts if count.fit >= best - 1 and count.bad_counts.keys() & wanted]
        if not likely and best >= _SAME_SHAPE + _FITTING_NAME:
            likely = [count for count in counts if count.fit == best and count.offenders]
        return max(likely, key=lambda count: (count.fit, -count.census.bad_samples), default=None)

    def _reservations(self, result: Scan) -> Iterator[str]:
        known, origin, dataset = self._known, self._finding.origin, self._source.dataset
        if self._target.note:
            yield self._target.note
        if not known and result.offender_count:
            yield "That field was chosen for its shape and name; it was not seen to become the argument."
        elif not known or not self.counts[known.path].fit:
            yield "That does not clear them: no field was seen to become the argument."
            yield "The program may rescale or compute it after loading."
        elif conversion := link.conversion(known):
            yield f"The values are as the loop makes them, after `{conversion}`."
        elif known.collated:
            yield "Each sample was collated by itself, since only the collator makes this field."
        elif not result.offender_count and origin and origin.samples:
            yield "The data has changed since the failure, or a random transform makes the value only now and then."
        if dataset is not outermost_beneath_subsets(dataset):
            yield "Only the samples of the Subset were read, through its own `__getitem__`."
        if self._unread:
            first = [str(beneath(dataset, index, concatenations=False)[1]) for index in self._first_unread]
            yield f"{self._unread:,} could not be read, and may be bad too, starting with {', '.join(first)}."


def _fit(path: str, field: Tensor, finding: Finding) -> int:
    """Scores how well one sample's field suits the argument. Zero is not at all."""
    argument = finding.tensors[0]
    is_same_kind = field.is_floating_point() == ("float" in argument.dtype)
    if field.is_floating_point() and not is_same_kind and not torch.equal(field, field.round()):
        return 0
    is_same_shape = field.numel() == math.prod(argument.shape[1:])
    is_target = finding.valid.kind == "label" or argument.name == "target"
    is_named = bool(_TARGETS.search(path)) == is_target
    return 1 + _SAME_SHAPE * is_same_shape + _FITTING_NAME * is_named + is_same_kind


def _as_text(counts: Iterable[tuple[Value, int]]) -> dict[str, int]:
    return {str(value): count for value, count in counts}
