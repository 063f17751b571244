"""The "Find all bad samples" button: reads a whole dataset, without the model, and judges each sample."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...capture.rules.check import is_bad
from ...report import Finding, Offender, Scan, plain
from ...report.origin import Link, ScanState
from ...support import faults, torch_internals
from . import describing, files, link
from .fields import fields
from .likeness import Likeness
from .link import Argument
from .rereading import Read, Rereader
from .source import beneath, outermost_beneath_subsets
from .targets import Target
from .tracking import Epoch
from .watching import watch

KINDS = ("index", "token", "label", "probability")
_PROGRESS_SECONDS = 0.25
_MAX_OFFENDERS = 1000
_MAX_COUNTED = 200
_FILES_DECODED = 50
# Samples are read twice for this long and this share of the time, and so are the first offenders.
_CHECK_SECONDS, _CHECK_SHARE, _CHECKED_OFFENDERS = 1, 0.1, 16
_CHANGING = (
    "The dataset changes as it is read: loading a sample again gives other values. So a scan can neither clear it nor "
    "name samples. Look for a change in place, a `pop` or a counter in `__getitem__`, the transforms and the collator."
)
_MAX_FIRST_FAILURES = 5  # if so many samples in a row cannot be read at the start, none can
_SAME_SHAPE, _FITTING_NAME = 4, 2  # what each adds to the fit of a field
_TARGETS = re.compile(r"label|target|mask|class|'y'|\[[1-9]\]$")


class NeedsGpu(BaseException):
    """The dataset uses the GPU, which a fork cannot. It is no Exception, so that the dataset does not catch it."""


def is_possible(finding: Finding | None, loaders: list[Epoch]) -> bool:
    if finding is None or not loaders:
        return False
    if finding.origin and finding.origin.link:
        return True
    is_prediction = finding.valid.kind == "probability" and finding.tensors[0].name != "target"
    return finding.valid.kind in KINDS and not is_prediction


def scan(targets: list[Target], finding: Finding, is_apart: bool = True) -> Iterator[Scan]:
    """Yields the result so far, now and then. The last is final: that of the first dataset with bad values.

    `is_apart` says that this is not the user's process, so that it may be traced to find the samples' files.
    """
    origin = finding.origin
    known = origin.link if origin else None
    if origin and known:
        if known.collated and not origin.came_with and known.test != "length":
            yield Scan(
                "done",
                origin.dataset,
                conclusive=False,
                detail="The value appears only once samples are collated, so they were not read.",
            )
            return
        targets = sorted(targets, key=lambda target: origin.dataset not in (target.name, *target.part_names))[:1]
    for target in targets:
        with torch_internals.DisableTorchFunction():
            scanner = _Scanner(target, finding, known, is_apart)
        try:
            yield from scanner.run()
        except RuntimeError as error:
            _pass_on_gpu_error(error)
            raise
        if scanner.is_changing or scanner.result("done").offender_count:
            return


class _Scanner:
    """Where no field is known to be the argument, it tallies all that could be, and reports the likeliest."""

    def __init__(self, target: Target, finding: Finding, known: Link | None, is_apart: bool) -> None:
        self._is_apart = is_apart
        self._target, self._source, self._finding, self._known = target, target.source, finding, known
        self._argument = Argument(finding, None)
        self._tallies: dict[str, Scan] = collections.defaultdict(Scan)
        self._fits: dict[str, int] = {}
        self._valid: collections.Counter[int] | None = collections.Counter()
        self._total = None if self._source.is_stream else len(self._source.dataset)
        self._scanned = 0
        self._unread: list[int] = []
        self._dims = 0
        self._holders = collections.Counter[tuple[int, int | None]]()  # how many files, and which held the value
        self._rereader = Rereader(self._source)
        self._changed: set[str] = set()  # the paths that reading changes
        self._began, self._checking_seconds = time.monotonic(), 0.0

    @property
    def is_changing(self) -> bool:
        """Says whether reading changes the field that is judged, or one that could be the argument."""
        if not self._changed:
            return False
        path = self._known.path if self._known else self._likeliest()
        return self._total is None or bool(self._changed & (self._fits.keys() if path is None else {path}))

    def run(self) -> Iterator[Scan]:
        told = time.monotonic()
        for read in self._reads():
            with torch_internals.DisableTorchFunction():
                self._judge(read)
            self._scanned += 1
            if self._known and self.is_changing:
                break
            if time.monotonic() - told > _PROGRESS_SECONDS:
                told = time.monotonic()
                yield self.result("running")
        yield self.result("done")

    def _reads(self) -> Iterator[Read]:
        if self._total is None:
            with torch_internals.DisableTorchFunction():
                self._changed = set(self._rereader.changes(self._rereader.read(None)))
            yield from () if self._changed else (Read(*pair, []) for pair in enumerate(self._source.dataset))
        for index in range(self._total or 0):
            try:
                read = self._rereader.read(index)
            except Exception as error:
                _pass_on_gpu_error(error)
                faults.note("reading a sample", error)
                self._unread.append(index)
                if len(self._unread) == index + 1 == min(_MAX_FIRST_FAILURES, self._total or 0):
                    raise
            else:
                yield read

    def _judge(self, read: Read) -> None:
        """Judges the sample before it is read again, which may change it."""
        judged = []
        if not self._known:
            for path, field in fields(read.sample).items():
                if fit := _fit(path, field, self._finding):
                    self._fits[path] = max(fit, self._fits.get(path, 0))
                    judged.append((field, Link(path)))
        elif (own := self._source.field_of(read.sample, self._known)) is not None:
            self._fits[self._known.path], self._dims = 1, own.dim()
            self._count_valid(own, self._known)
            judged.append((own, self._known))
        found = [(field, known, self._argument.bad_in(field, known, read.sample)) for field, known in judged]
        found = [(field, known, bad) for field, known, bad in found if len(bad)]
        if self._is_apart and self._total is not None:
            self._check(read, [known.path for _, known, _ in found])
        for field, known, bad in found:
            self._tally(read.index, read.sample, field, known, bad)

    def _check(self, read: Read, bad_paths: list[str]) -> None:
        began = time.monotonic()
        is_affordable = self._checking_seconds < _CHECK_SECONDS + _CHECK_SHARE * (began - self._began)
        if is_affordable or any(self._tallies[path].offender_count < _CHECKED_OFFENDERS for path in bad_paths):
            self._changed.update(self._rereader.changes(read))
            self._checking_seconds += time.monotonic() - began

    def _count_valid(self, field: Tensor, known: Link) -> None:
        if self._valid is not None and known.test == "range" and not self._argument.dtype.is_floating_point:
            values = self._argument.converted(field, known)
            distinct, counts = values[~is_bad(values, self._finding.valid)].unique(return_counts=True)
            self._valid.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
            self._valid = self._valid if len(self._valid) <= _MAX_COUNTED else None

    def _tally(self, index: int, sample: Any, field: Tensor, known: Link, bad: Tensor) -> None:
        tally = self._tallies[known.path]
        tally.offender_count += 1
        counts = collections.Counter[str]() if known.test == "length" else _counted(bad)
        wanted = set(map(str, self._finding.bad_values))
        for value, count in counts.items():
            if value in tally.value_counts or value in wanted or len(tally.value_counts) < _MAX_COUNTED:
                tally.value_counts[value] = tally.value_counts.get(value, 0) + count
        if len(tally.offenders) < _MAX_OFFENDERS:
            offender = Offender(
                index, dict(counts.most_common(4)), length=int(bad[0]) if known.test == "length" else None
            )
            if self._total is not None:
                self._locate(offender, sample, field, known, with_file=bool(self._known or wanted & counts.keys()))
            tally.offenders.append(offender)

    def _locate(self, offender: Offender, sample: Any, field: Tensor, known: Link, with_file: bool) -> None:
        index = offender.index
        whole, offender.index = beneath(self._source.dataset, index, concatenations=False)
        leaf, place = beneath(whole, offender.index)
        for part, name in zip(
            getattr(whole, "datasets", ()) if leaf is not whole else (), self._target.part_names, strict=False
        ):
            if name and outermost_beneath_subsets(part) is leaf:
                offender.within = f"{name}[{place}]"
        if with_file and self._is_apart:
            with faults.may_fail("reading a sample again"):
                reading = watch(lambda: self._source.read(index), statements=False)
                holder = self._holder(reading.files, lambda: Likeness(self._argument, field, known, sample))
                reading = reading if reading.files else watch(lambda: self._source.read(index))
                offender.file = holder or describing.own_file(leaf, place, reading, field, known)

    def _holder(self, opened: list[str], likeness: Callable[[], Likeness]) -> str | None:
        """Once it has always been the same one of a sample's files, the files are no longer decoded."""
        if len(self._holders) == 1 and self._holders.total() >= _FILES_DECODED:
            count, place = next(iter(self._holders))
            if count == len(opened):
                return None if place is None else opened[place]
        holder = files.holder(opened, likeness()) if opened else None
        self._holders[len(opened), None if holder is None else opened.index(holder)] += 1
        return holder

    def result(self, state: ScanState) -> Scan:
        if self.is_changing:
            return Scan(state, self._target.name, detail=_CHANGING, total=self._total, conclusive=False)
        path = self._known.path if self._known else self._likeliest()
        tally = Scan() if path is None else self._tallies[path]
        result = dataclasses.replace(
            tally, state=state, dataset=self._target.name, scanned=self._scanned, total=self._total
        )
        result.offenders = sorted(tally.offenders, key=lambda offender: offender.index)
        result.field_name = (link.full_path(self._known, self._dims) if self._known else path) or None
        result.length_limit = self._known.length_limit if self._known else None
        result.valid_counts = {str(value): count for value, count in sorted((self._valid or {}).items())}
        result.conclusive = self._known is not None and bool(self._fits) and not self._unread
        if state == "done":
            result.scanned += len(self._unread)
            result.detail = " ".join(self._reservations(result)) or None
        return result

    def _likeliest(self) -> str | None:
        """A field that holds the GPU's own bad values, or else one with the argument's shape that holds others."""
        wanted = {str(value) for value in self._finding.bad_values}
        origin = self._finding.origin
        if origin and origin.made_by in ("loop", "model"):
            return None
        paths = [path for path, tally in self._tallies.items() if wanted & tally.value_counts.keys()]
        best = max(self._fits.values(), default=0)
        paths = [path for path in paths if self._fits[path] >= best - 1]
        if not paths and best >= _SAME_SHAPE + _FITTING_NAME:
            paths = [path for path, tally in self._tallies.items() if tally.offender_count and self._fits[path] == best]
        return max(paths, key=lambda path: (self._fits[path], -self._tallies[path].offender_count), default=None)

    def _reservations(self, result: Scan) -> Iterator[str]:
        known, origin = self._known, self._finding.origin
        if self._target.note:
            yield self._target.note
        if not known and result.offender_count:
            yield "That field was chosen for its shape and name; it was not seen to become the argument."
        elif not known or not self._fits:
            yield "That does not clear them: no field was seen to become the argument."
            yield "The program may rescale or compute it after loading."
        elif conversion := link.conversion(known):
            yield f"The values are as the loop makes them, after `{conversion}`."
        elif known.collated:
            yield "Each sample was collated by itself, since only the collator makes this field."
        elif not result.offender_count and origin and origin.samples:
            yield "The data has changed since the failure, or a random transform makes the value only now and then."
        if self._source.dataset is not outermost_beneath_subsets(self._source.dataset):
            yield "Only the samples of the Subset were read, through its own `__getitem__`."
        if self._unread:
            first = ", ".join(
                str(beneath(self._source.dataset, index, concatenations=False)[1]) for index in self._unread[:5]
            )
            yield f"{len(self._unread):,} could not be read, and may be bad too, starting with {first}."


def _pass_on_gpu_error(error: Exception) -> None:
    if torch.cuda._is_in_bad_fork() and isinstance(error, RuntimeError) and "CUDA" in str(error):
        raise NeedsGpu from error


def _fit(path: str, field: Tensor, finding: Finding) -> int:
    """How well one sample's field suits the argument. Zero is not at all."""
    argument = finding.tensors[0]
    is_same_kind = field.is_floating_point() == ("float" in argument.dtype)
    if field.is_floating_point() and not is_same_kind and not torch.equal(field, field.round()):
        return 0
    is_same_shape = field.numel() == math.prod(argument.shape[1:])
    is_target = finding.valid.kind == "label" or argument.name == "target"
    is_named = bool(_TARGETS.search(path)) == is_target
    return 1 + _SAME_SHAPE * is_same_shape + _FITTING_NAME * is_named + is_same_kind


def _counted(bad: Tensor) -> collections.Counter[str]:
    values, repeats = bad[~bad.isnan()].unique(return_counts=True)
    counts = collections.Counter({"nan": int(bad.isnan().sum())})
    counts.update({str(plain(value)): count for value, count in zip(values.tolist(), repeats.tolist(), strict=True)})
    return +counts
