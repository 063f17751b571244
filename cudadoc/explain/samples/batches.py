"""Finds the batch that the bad argument came from, by reading the latest ones again, if reading changes nothing."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...support import faults
from .fields import fields
from .link import Argument, Certainty, Match, best_match
from .rereading import Read, Rereader
from .source import Source, copied, spread

_SEARCH_SECONDS = 1.5  # after which only each loader's last two batches are read, since some libraries fetch one ahead
_CHECK_SECONDS = 0.5  # for reading samples twice
_MAX_CHECKED = 32
_LATEST = 3  # the batches in which less than an equal field counts
RANDOM_READS = 6  # tries to see the value again, in a dataset that augments at random


class Candidate(NamedTuple):
    number: int
    source: Source
    batches: list[list[Any]]  # the latest first
    is_current: bool  # the failing cell drew from it
    has_workers: bool  # so the loop read copies of the dataset
    rereader: Rereader


class Batch(NamedTuple):
    candidate: Candidate
    indices: list[Any]
    samples: list[Any]
    match: Match
    field: Tensor  # the one that matches
    first_reads: list[Read]  # `samples` are those of a later read, if the first did not match


class _Unreadable(Exception):
    pass


def find_batch(argument: Argument, candidates: list[Candidate]) -> Batch | None:
    deadline = time.monotonic() + _SEARCH_SECONDS
    best = None
    for candidate in candidates:
        found = _best_of(argument, candidate, deadline)
        if found and (best is None or found.match.certainty > best.match.certainty):
            best = found
        if best and best.match.certainty >= Certainty.DERIVED:
            break
    return best


def _best_of(argument: Argument, candidate: Candidate, deadline: float) -> Batch | None:
    """Of several in a row that fit equally, it is the oldest, since that would have failed first."""
    best: Batch | None = None
    previous = None
    for age, indices in enumerate(candidate.batches if candidate.is_current else candidate.batches[:1]):
        known = best.match.certainty if best else 0
        if time.monotonic() > deadline and (age >= 2 or known >= Certainty.DERIVED):
            break
        is_latest = candidate.is_current and age < _LATEST
        try:
            batch = _read(argument, candidate, indices, deadline if is_latest and not best else 0)
        except _Unreadable as error:
            faults.note("reading a batch again", error)
            break
        certainty = batch.match.certainty if batch else 0
        if not is_latest and certainty < Certainty.SAME_ELEMENTS:
            certainty = 0
        if certainty > known or (certainty == known > Certainty.OVERWRITTEN and best is previous):
            best = batch
        elif known >= Certainty.DERIVED:
            break
        previous = batch
    return best


def _read(argument: Argument, candidate: Candidate, indices: list[Any], retry_until: float) -> Batch | None:
    """A batch that differs from one read to the next is read until it matches. That it does not says nothing."""
    earlier: dict[str, Tensor] | None = None
    first_reads: list[Read] = []
    for _ in range(RANDOM_READS):
        try:
            reads = [_kept(candidate.rereader.read(index)) for index in indices]
            samples, first_reads = [read.sample for read in reads], first_reads or reads
            collated = fields(candidate.source.batch(samples))
        except Exception as error:
            raise _Unreadable from error
        match = best_match(argument, collated, len(indices))
        batch = match and Batch(candidate, indices, samples, match, collated[match.link.path], first_reads)
        if match and match.certainty > Certainty.OVERWRITTEN:
            return batch
        suspects = {path: field for path, field in collated.items() if field.numel() == argument.size}
        if not suspects or (earlier is not None and _are_same(earlier, suspects)):
            return batch
        if time.monotonic() > retry_until:
            break
        earlier = suspects
    return None


def _kept(read: Read) -> Read:
    """The next read may change what this one gave."""
    return read._replace(sample=copied([read.sample])[0])


def changes_by_reading(candidate: Candidate, first_reads: list[Read]) -> dict[str, int]:
    """Gives the paths that reading changes, with their sizes. `first_reads` are tried first, then other samples.

    Some changes happen only once, so they show only in a sample that the loop has not read yet.
    """
    deadline = time.monotonic() + _CHECK_SECONDS
    changed: dict[str, int] = {}
    for read in itertools.chain(first_reads[:_MAX_CHECKED], _other_reads(candidate)):
        with faults.may_fail("looking into a sample"):  # it may be on the GPU
            changed |= candidate.rereader.changes(read)
        if time.monotonic() > deadline:
            break
    return changed


def _other_reads(candidate: Candidate) -> Iterator[Read]:
    size = 0
    with faults.may_fail("a dataset's length"):
        size = len(candidate.source.dataset)
    for index in itertools.islice(spread(size), _MAX_CHECKED) if size else ():
        with faults.may_fail("reading a sample"):  # the loop's own read may have used it up
            yield candidate.rereader.read(index)


def _are_same(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(first[path].nan_to_num(), second[path].nan_to_num()) for path in first
    )
