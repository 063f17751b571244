"""Reads samples without the model and judges each: all of each split for the scan, or some of them for the survey."""

import collections
import itertools
import operator
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ...capture.rules.check import is_bad
from ...program.objects.peek import attributes, package_of
from ...report import Finding, Offender, Origin, Scan, SplitCount, Value
from ...report.origin import Link, ScanState
from ...support import faults, torch_internals
from ..census import MAX_BAD_ROWS, Census, tally
from . import describing, link
from .fields import fields, joined
from .likeness import Likeness
from .link import Argument
from .rereading import Rereader, SampleRead
from .source import Source, beneath, chunks, named, outermost_beneath_subsets, spread
from .targets import Split, Target
from .tracking import Epoch
from .watching import Reading, watch

_PROGRESS_SECONDS = 0.25
_TOGETHER, _HELD_SECONDS = 256, 0.02  # the most samples that wait to be judged at once, and for how long
_SURVEY_SECONDS = 0.3
_MAX_SURVEYED = 2000
_MAX_COUNTED = 200  # distinct bad values, and as many valid ones, over all splits
_MAX_SPLIT_VALUES = 5000
_MAX_PLACED = 50  # offenders whose row and id are looked for
_COMPARED_SAMPLES = 8  # that show a dataset's structure
_LEARNING_SAMPLES = 200  # that are read after the first with the GPU's bad value, to tell its field from a counter
# Samples are read twice for this long and this share of the time, and so are the first offenders.
_CHECK_SECONDS, _CHECK_SHARE, _CHECKED_OFFENDERS = 1, 0.1, 16
_LIBRARIES = {"builtins", "torch", "accelerate", "transformers"}  # whose samplers leave nothing out on purpose
_SAMPLED_EPOCHS = 5
_CHANGING = (
    "The dataset changes as it is read: loading a sample again gives other values. So a scan can neither clear it nor "
    "name samples. Look for a change in place, a `pop` or a counter in `__getitem__`, the transforms and the collator."
)
_NOT_MET = "No sample has the value in a field like the argument. That does not clear them: the program may compute it."
_MAX_FIRST_FAILURES = 5  # if so many samples in a row cannot be read at the start, none can


def is_possible(finding: Finding | None, loaders: list[Epoch]) -> bool:
    """Says whether a scan can answer: the argument's field is known, or the failing batch could not be read again."""
    origin = (finding and finding.origin) or Origin()
    if finding is None or not loaders or origin.changes_when_read:
        return bool(origin.arrays)
    is_prediction = finding.valid.kind == "probability" and finding.tensors[0].name != "target"
    could_be_data = finding.valid.kind in ("index", "token", "label", "probability") and not is_prediction
    is_unread = not loaders[0].lacks_value
    return bool(origin.link) or (is_unread and could_be_data and origin.made_by not in ("loop", "model"))


def scan(
    targets: list[Target], finding: Finding, variables: Mapping[str, Any] | None = None, in_sandbox: bool = True
) -> Iterator[Scan]:
    """Yields the result so far, now and then. The last is final. It looks for the samples' rows in the `variables`.

    Only `in_sandbox` are samples read twice, and traced to find their files.
    """
    with torch_internals.DisableTorchFunction():
        argument = Argument(finding, None)
    known = (finding.origin and finding.origin.link) or _learnt_link(targets[0].source, argument)
    if known is None:
        yield Scan("done", targets[0].name, conclusive=False, detail=_NOT_MET)
        return
    scanners: list[Scanner] = []
    left_out: list[str] = []
    for target in targets:
        if scanners and not has_same_structure(targets[0].source, target.source):
            left_out += [f"`{split.name}`" for split in target.splits]
            continue
        kind = _ArrayScanner if target.source.is_array else Scanner
        scanners.append(scanner := kind(target, argument, known, variables or {}, in_sandbox))
        reads = scanner.reads(None)
        while not scanner.judge_for(_PROGRESS_SECONDS, reads):
            yield result("running", scanners)
        if scanner.is_changing:
            yield Scan("done", target.name, total=scanner.total, conclusive=False, detail=_CHANGING)
            return
        scanner.finish()
    found = result("done", scanners)
    notes = [*_notes_on_field(found, scanners[0]), *(note for each in scanners for note in each.notes())]
    notes += [f"It left out {', '.join(left_out)}, whose samples are of another kind."] if left_out else []
    found.detail = " ".join(dict.fromkeys(notes)) or None
    yield found


def read_once(scanners: "list[Scanner]", stream_seconds: float) -> Iterator[None]:
    """Shows each sample of one loader to all of its scanners, and yields now and then."""
    first, began, waiting = scanners[0], time.monotonic(), list[SampleRead]()
    drawn, told, judged = first.target.source.drawn, began, began
    if drawn is None and first.total and (drawn := _drawn_by_own_sampler(first.target.source, first.total)):
        first.undrawn = first.total - len(drawn)

    def judge_waiting() -> None:
        with torch_internals.DisableTorchFunction():
            for scanner in scanners if waiting else ():
                scanner.judge_together(waiting)
        waiting.clear()

    for read in first.reads(drawn, repeatable_every=_TOGETHER):
        waiting.append(read)
        if (now := time.monotonic()) > judged + _HELD_SECONDS or read.random_state or len(waiting) == _TOGETHER:
            judge_waiting()
            judged = time.monotonic()
            first.is_cut = first.total is None and now > began + stream_seconds
            if first.is_cut or any(scanner.is_changing for scanner in scanners):
                break
        if now > told + _PROGRESS_SECONDS:
            yield None
            told = time.monotonic()
    judge_waiting()
    for scanner in scanners:
        scanner.unread = first.unread
        scanner.finish()


def _drawn_by_own_sampler(source: Source, total: int) -> list[int] | None:
    """Returns the positions that a sampler of the user's draws in a few epochs. It may leave out the bad samples."""
    own = attributes(source.loader)
    if {package_of(type(own.get(name))) for name in ("sampler", "batch_sampler")} <= _LIBRARIES or not source.batched:
        return None
    with faults.may_fail("running a sampler"):
        epochs = (itertools.islice(own["batch_sampler"], total) for _ in range(_SAMPLED_EPOCHS))
        return sorted({operator.index(index) for epoch in epochs for batch in epoch for index in batch}) or None
    return None


def is_bad_once_collated(source: Source, argument: Argument, in_batch: Link, in_sample: Link) -> bool:
    """Says whether a few samples that are valid alone make a bad batch, as with a wrong value for padding."""
    with faults.may_fail("collating samples"):
        samples = _some_samples(source) if source.has_own_collator and source.batched else []
        good = [each for each in samples if not len(argument.bad_in(source.field_of(each, in_sample), in_sample))]  # type: ignore[arg-type]
        return bool(good and len(argument.bad_in(fields(source.batch(good))[in_batch.path], in_batch)))
    return False


def within_sample(source: Source, known: Link) -> Link:
    """Turns a link from a batch into one from a sample: to a field of its own, if collating leaves that as it is."""
    with faults.may_fail("reading samples"):
        pairs = [(fields(each), fields(source.batch([each]))[known.path][0]) for each in _some_samples(source)]
        for path in sorted(pairs[0][0], key=lambda path: path != known.path):
            if all(path in own and own[path].tolist() == made.tolist() for own, made in pairs):
                return replace(known, path=path)
    return replace(known, collated=source.batched)


def survey(source: Source, argument: Argument, known: Link) -> Census:
    """Counts as many samples as a moment allows, spread evenly over the dataset."""
    kind = _ArrayScanner if source.is_array else Scanner
    scanner = kind(Target(source, None, {}, []), argument, known, {}, in_sandbox=False)
    scanner.judge_for(_SURVEY_SECONDS, scanner.reads(itertools.islice(spread(scanner.total or 0), _MAX_SURVEYED)))
    return scanner.census


def needs_gpu(error: BaseException) -> bool:
    """Says whether an error comes of using the GPU in a fork, which cannot."""
    return bool(torch.cuda._is_in_bad_fork()) and isinstance(error, RuntimeError) and "CUDA" in str(error)


def _learnt_link(source: Source, argument: Argument) -> Link | None:
    """Finds the field that could be a part of the argument, holds the bad value, and is bad least often."""
    bad_samples, met, since = collections.Counter[str](), set(), 0
    for read in Scanner(Target(source, None, {}, []), argument, Link(""), {}, False).reads(None):
        with torch_internals.DisableTorchFunction():
            for path, field in fields(read.sample).items():
                if field.dim() == len(argument.shape) - 1 or not argument.size % field.numel():
                    bad = tally(argument.bad_in(field, Link(path), read.sample))
                    bad_samples[path] += bool(bad)
                    met |= {path} if bad.keys() & argument.finding.bad_values else set()
        if (since := since + bool(met)) > _LEARNING_SAMPLES:
            break
    return Link(min(sorted(met), key=bad_samples.__getitem__)) if met else None


def has_same_structure(failing: Source, other: Source) -> bool:
    """Says whether another source's samples have the failing one's fields, and its shapes where those are fixed."""
    with faults.may_fail("reading another loader's samples"):
        ours, theirs = _shapes(failing), _shapes(other)
        for one, two in (ours, theirs), (theirs, ours):
            if any(len(shapes) == _COMPARED_SAMPLES and path not in two for path, shapes in one.items()):
                return False
        return all(len(set(shapes)) > 1 or shapes[0] in theirs.get(path, shapes) for path, shapes in ours.items())
    return False


def _some_samples(source: Source) -> list[Any]:
    if source.is_stream:
        return list(source.read(None))
    return list(map(source.read, itertools.islice(spread(len(source.dataset)), _COMPARED_SAMPLES)))


def _shapes(source: Source) -> dict[str, list[tuple[int, ...]]]:
    """Lists each field's shapes in a few samples, less what a split may pad or crop in its own way."""
    samples, shapes = _some_samples(source), collections.defaultdict(list)
    with torch_internals.DisableTorchFunction():
        for sample in itertools.islice(itertools.cycle(samples), _COMPARED_SAMPLES):
            for path, field in fields(sample).items():
                is_picture = field.dim() > 2 and type(source.dataset) not in (TensorDataset, list)
                sizes = [min(field.shape)] if is_picture else field.shape if field.is_floating_point() else []
                shapes[path].append((field.dim(), *sizes))
    return shapes


class Scanner:
    """One pass over a dataset, which counts the linked field. Its counts are bounded, however many the values."""

    def __init__(
        self, target: Target, argument: Argument, known: Link, variables: Mapping[str, Any], in_sandbox: bool
    ) -> None:
        self.target, self.argument, self.link = target, argument, known
        self._source, self._reader = target.source, Rereader(target.source)
        self._variables, self._in_sandbox = variables, in_sandbox
        self.total = None if self._source.is_stream else len(self._source.dataset)
        self.dims: int | None = None  # of the field, once a sample has had it
        self.census, self.bad_counts = self._new_census(), collections.Counter[Value]()
        self.offenders: list[Offender] = []
        self.splits: list[SplitCount] = []  # once it has finished
        self.unread: list[int] = []
        self.undrawn = 0  # samples that the user's own sampler left out
        self.is_changing = False  # reading changes the field
        self.is_cut = False  # the time for a stream ran out
        name = target.name or next((split.name for split in target.splits if split.name), None)
        self.called = f"`{name}`" if name else "a loader"
        self._parts = [self._part(split) for split in target.splits]
        self._labels: dict[int, float] = {}  # of the first samples and offenders, by which their table is known
        self._began, self._checking_seconds = time.monotonic(), 0.0

    def _new_census(self) -> Census:
        ignored = self.argument.valid.ignore if self.link.test == "range" else None
        return Census(max_values=_MAX_SPLIT_VALUES, ignored=ignored)

    def _part(self, split: Split) -> tuple[Census, dict[int, list[int]] | None]:
        """Returns a split's census, and its positions by the index of each sample. None if it is the whole dataset."""
        if split.dataset is self._source.dataset and split.drawn is None:
            return self.census, None
        positions = collections.defaultdict(list)
        for position in range(len(split.dataset)) if split.drawn is None else split.drawn:
            positions[beneath(split.dataset, position, False, self._source.dataset)[1]].append(position)
        return self._new_census(), positions

    def reads(self, indices: Iterable[int] | None, repeatable_every: int = 1) -> Iterator[SampleRead]:
        """Yields the samples at these indices that can be read. For None, or of a stream, it yields all.

        Noting the random state takes longer than many a read, so after the first samples only some need have it.
        """
        if self.total is None:
            with torch_internals.DisableTorchFunction():
                self.is_changing = bool(self._reader.changes(self._reader.read(None)))
            yield from () if self.is_changing else (SampleRead(*pair, []) for pair in enumerate(self._source.dataset))
        for place, index in enumerate(range(self.total or 0) if indices is None else indices, 1):
            try:
                is_repeatable = place <= _MAX_PLACED or not place % repeatable_every
                yield self._reader.read(index) if is_repeatable else SampleRead(index, self._source.read(index), [])
            except Exception as error:
                faults.note("reading a sample", error)
                self.unread.append(index)
                if needs_gpu(error) or len(self.unread) == place == min(_MAX_FIRST_FAILURES, self.total or 0):
                    raise

    def judge_for(self, seconds: float, reads: Iterator[SampleRead]) -> bool:
        """Judges samples for about this long, and says whether the pass has ended."""
        deadline = time.monotonic() + seconds
        for read in reads:
            with torch_internals.DisableTorchFunction():
                self.judge(read)
            if self.is_changing:
                break
            if time.monotonic() > deadline:
                return False
        return True

    def judge(self, read: SampleRead) -> None:
        """Counts a sample's field, and only then reads it again, which may change it."""
        field = self._source.field_of(read.sample, self.link)
        values = bad = torch.zeros(0)
        if field is not None:
            self.dims, values = field.dim(), self.argument.judged(field, self.link)
            bad = values[self.argument.bad_marks(values, self.link, read.sample)]
        self.census.add(values, 1, [read.index] if len(bad) else [])
        for census, positions in self._parts:
            for position in positions.get(read.index, ()) if positions else ():
                census.add(values, 1, [position] if len(bad) else [])
        self._count_bad(bad)
        offender = self._add_offender(read.index, bad) if len(bad) else None
        if field is None or self.total is None:  # a stream cannot be read again
            return
        if (offender or len(self._labels) < _MAX_PLACED) and (label := link.windowed(field, self.link)).numel() == 1:
            self._labels[beneath(self._source.dataset, read.index, concatenations=False)[1]] = float(label)
        if self._in_sandbox:
            self._check_for_changes(read, bool(offender) and len(self.offenders) <= _CHECKED_OFFENDERS)
        if offender and self.target.splits:
            self._locate(offender, read, field)

    def judge_together(self, reads: list[SampleRead]) -> None:
        """Judges the last of some samples alone, and the others at once unless one of them has to be listed."""
        *others, last = reads
        found = [self._source.field_of(read.sample, self.link) for read in others if self.link.test == "range"]
        parts = [link.windowed(field, self.link) for field in found if field is not None]
        if others and len(parts) == len(others):
            values = self.argument.converted(joined(parts), replace(self.link, window=None))
            marks = is_bad(values, self.argument.valid)
            if len(self.offenders) == MAX_BAD_ROWS or not marks.any():
                each = zip(others, marks.split([part.numel() for part in parts]), strict=True) if marks.any() else ()
                self.census.add(values, len(others), [read.index for read, own in each if own.any()])
                self._count_bad(values[marks])
                others = []
        for read in (*others, last):
            self.judge(read)

    def _count_bad(self, bad: Tensor) -> None:
        for value, count in tally(bad).items() if self.link.test != "length" else ():
            is_gpus = value in self.argument.finding.bad_values
            if is_gpus or value in self.bad_counts or len(self.bad_counts) < _MAX_COUNTED:
                self.bad_counts[value] += count

    def _add_offender(self, index: int, bad: Tensor) -> Offender | None:
        """Lists a sample with these bad values as an offender, if it is among the first."""
        if len(self.offenders) == MAX_BAD_ROWS:
            return None
        self.offenders.append(offender := Offender(index, dataset=self.target.name))
        if self.link.test == "length":
            offender.length = int(bad[0])
        else:
            offender.values = _as_text(collections.Counter(tally(bad)).most_common(4))
        return offender

    def _check_for_changes(self, read: SampleRead, is_early_offender: bool) -> None:
        began = time.monotonic()
        if is_early_offender or self._checking_seconds < _CHECK_SECONDS + _CHECK_SHARE * (began - self._began):
            self.is_changing = self.link.path in self._reader.changes(read)
            self._checking_seconds += time.monotonic() - began

    def _locate(self, offender: Offender, read: SampleRead, field: Tensor) -> None:
        """Gives an offender its index beneath any Subset, its place in a ConcatDataset, its file, row and id."""
        whole, offender.index = beneath(self._source.dataset, read.index, concatenations=False)
        dataset, index = beneath(whole, offender.index)
        offender.within = next((f"{name}[{index}]" for name, it in self.target.parts.items() if it is dataset), None)
        with faults.may_fail("reading a sample again"):
            reading = watch(lambda: self._source.read(read.index)) if self._in_sandbox else Reading(read.sample)
            likeness = Likeness(self.argument, field, self.link, read.sample)
            offender.file = describing.with_files(offender.index, dataset, index, reading, likeness).file
            if len(self.offenders) <= _MAX_PLACED:
                describing.add_row(offender, named(dataset, self._variables)[1], index, reading, self._variables)

    def finish(self) -> None:
        """Works out the splits' counts, and the rows that only the labels can tell."""
        if self.total:
            whole = outermost_beneath_subsets(self._source.dataset)
            own = {f"{self.target.name}.{key}": it for key, it in attributes(whole).items() if self.target.name}
            unplaced = [each for each in self.offenders[:_MAX_PLACED] if each.row is None]
            describing.add_rows_by_labels(unplaced, len(whole), self._labels, {**self._variables, **own})
        for split, (census, positions) in zip(self.target.splits, self._parts, strict=True):
            size = census.samples + sum(1 if positions is None else len(positions.get(n, ())) for n in self.unread)
            rows = sorted(census.bad_rows)
            indices = [beneath(split.dataset, position, concatenations=False)[1] for position in rows]
            counts = _as_text(census.counts.items()) if census.has_all_values else {}
            found = size, census.bad_samples, rows, indices, counts, census.low, census.high
            self.splits.append(SplitCount(split.name, self.target.name, *found))

    def notes(self) -> Iterator[str]:
        """Yields what the user should know of this dataset."""
        dataset, of = self._source.dataset, f" of `{self.target.name}`" if self.target.name else ""
        if self.target.note:
            yield self.target.note
        if dataset is not outermost_beneath_subsets(dataset):
            yield f"Only the samples{of} that the Subset has were read, through its own `__getitem__`."
        yield from self.gaps()

    def gaps(self) -> Iterator[str]:
        """Says which samples could not be judged."""
        if self.unread:
            numbers = (beneath(self._source.dataset, n, False)[1] for n in self.unread[:_MAX_FIRST_FAILURES])
            unread, first = f"{len(self.unread):,} of {self.called}", ", ".join(map(str, numbers))
            yield f"{unread} could not be read, and may be bad too, starting with {first}."
        if self.undrawn:
            yield f"{self.undrawn:,} of {self.called}, which its sampler did not draw in {_SAMPLED_EPOCHS} epochs."
        if self.is_changing:
            yield _CHANGING
        if self.is_cut:
            yield f"The stream of {self.called} was read for `CudaDoc.replay_seconds`, and had not ended."


class _ArrayScanner(Scanner):
    """A pass over the rows of an array, many at a time."""

    def reads(self, indices: Iterable[int] | None, repeatable_every: int = 1) -> Iterator[SampleRead]:
        """Yields runs of rows, each under the number of its first. Asked for some indices, it spreads them evenly."""
        return (SampleRead(*each, []) for each in chunks(self._source.dataset, in_order=indices is None))

    def judge(self, read: SampleRead) -> None:
        marks = self.argument.bad_marks(values := self.argument.judged(read.sample, self.link), self.link)
        rows = marks.reshape(len(marks), -1).any(1).nonzero()[:, 0].tolist()
        self.dims = read.sample.dim() - 1
        self.census.add(values, len(values), [read.index + row for row in rows])
        self._count_bad(values[marks])
        for row in rows[: MAX_BAD_ROWS - len(self.offenders)] if self.target.splits else ():
            self._add_offender(read.index + row, values[row][marks[row]])
        if values[0].numel() == 1 and self.target.splits:
            cells = link.windowed(read.sample, self.link)
            compared = [*range(min(len(cells), _MAX_PLACED)), *rows[:_MAX_PLACED]]
            self._labels |= {read.index + row: float(cells[row]) for row in compared}


def result(state: ScanState, scanners: list[Scanner]) -> Scan:
    """Adds up the passes over the datasets. The first is that over the failing one."""
    first, known, origin = scanners[0], scanners[0].link, scanners[0].argument.finding.origin
    result = Scan(state, first.target.name if len(scanners) == 1 else None, length_limit=known.length_limit)
    result.unit = origin.unit if origin else "sample"
    result.field_name = link.full_path(known, first.dims or 0) or None
    result.total = None if any(each.total is None for each in scanners) else sum(each.total or 0 for each in scanners)
    result.conclusive = bool(origin and origin.link) and first.dims is not None
    bad, every = collections.Counter[Value](), collections.Counter[Value]()
    for each in scanners:
        result.scanned += each.census.samples + len(each.unread)
        result.offender_count += each.census.bad_samples
        result.offenders += sorted(each.offenders, key=lambda offender: offender.index)
        result.splits += each.splits
        result.conclusive &= not each.unread
        bad, every = bad + each.bad_counts, every + each.census.counts
    del result.offenders[MAX_BAD_ROWS:]
    result.value_counts = _as_text(bad.items())
    has_classes = known.test == "range" and not first.argument.dtype.is_floating_point
    if has_classes and max(len(every - bad), len(bad) + 1) <= _MAX_COUNTED:
        result.valid_counts = _as_text(sorted((every - bad).items()))
    return result


def _notes_on_field(result: Scan, scanner: Scanner) -> Iterator[str]:
    origin = scanner.argument.finding.origin
    if not (origin and origin.link):
        yield "That field holds the bad value, but it was not seen to become the argument."
    elif scanner.dims is None:
        yield "That does not clear them: no sample has the field that became the argument."
    elif conversion := link.conversion(scanner.link):
        yield f"The values are as the loop makes them, after `{conversion}`."
    elif scanner.link.collated:
        yield "Each sample was collated by itself, since only the collator makes this field."
    elif not result.offender_count and origin.samples:
        yield "The data has changed since the failure, or a random transform makes the value only now and then."


def _as_text(counts: Iterable[tuple[Value, int]]) -> dict[str, int]:
    return {str(value): count for value, count in counts}
