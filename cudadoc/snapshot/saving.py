"""Writes a snapshot to a file: first what was copied before the cell, then what can still be read from the host."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..program.objects.peek import is_a
from ..program.source import history
from ..sandbox import forked
from ..support import memory
from . import imports, quiet, state_files
from .archive import Archive, OverLimit, StateError, Writer
from .digest import Budget, DigestWalk
from .late import LateWriter
from .loading import Loader
from .plan import RestorePlan
from .references import CopyPriority, Interest, Snapshot, Stored

# At the failure, late data is saved only as far as that is quick. A replay has the rest written when it needs it.
_LATE_BYTES = 500 * 10**6
_LATE_SECONDS = 5
_MAX_SECONDS = 24 * 3600
_TRIAL_SECONDS = 30
_FIRST_LATE_KEY, _FIRST_KEY_OF_REST = 10**9, 2 * 10**9


def write_copies(snapshot: Snapshot, writer: Writer, interest: Interest) -> None:
    """Writes the pickles, and as much as fits of the copied memory of variables down to `interest`."""
    limit, writer.limit = writer.limit, math.inf
    writer.add("reached", snapshot.data)
    writer.limit = limit
    storages = [stored for stored in snapshot.storages.values() if stored.interest <= interest]
    storages.sort(key=lambda stored: (stored.priority > CopyPriority.TRAINED, stored.interest, stored.priority))
    for stored in storages:
        if (data := stored.copied()) is not None:
            with contextlib.suppress(OverLimit):
                writer.add(stored.blob, data)


def finish(
    snapshot: Snapshot, variables: Mapping[str, Any], writer: Writer, interest: Interest, facts: dict[str, Any]
) -> None:
    """Follows `write_copies` with the late data, and with the index, which also gets `facts`."""
    writer.limit = min(writer.limit, writer.size + _LATE_BYTES)
    if snapshot.late_data():
        late = LateWriter(snapshot, variables, _FIRST_LATE_KEY, time.monotonic() + _LATE_SECONDS)
        late.write(writer, interest, written=(), extra={})
    writer.tables.streams.update(snapshot.streams)
    writer.tables.add_storages(snapshot.storages.values())
    writer.tables.tensors.update(snapshot.tensors)
    index = {
        "time": snapshot.time,
        "python": sys.implementation.cache_tag,
        "cells": {name: [cell.text, cell.count, cell.id] for name, cell in list(history.by_filename.items())},
        "folder": snapshot.folder,
        "modules": imports.locations(),
        "submodules": snapshot.submodules,
        "late": {late.key: late.variable for late in snapshot.late.values()},
        "within": _within(snapshot.storages.values()),
        "unsteady": snapshot.unsteady,
        "torn": snapshot.torn,
        "next hook": torch.utils.hooks.RemovableHandle.next_id,
    }
    writer.finish(facts | index)


def _within(storages: Iterable[Stored]) -> dict[int, list[int]]:
    """Finds memory that lies inside other memory, as from `torch.from_numpy`, with the other's key and the offset."""
    found = {}
    outer = None
    filled = (stored for stored in storages if stored.size)
    for stored in sorted(filled, key=lambda stored: (stored.device, stored.address, -stored.size)):
        if outer and outer.device == stored.device and stored.address + stored.size <= outer.address + outer.size:
            found[stored.key] = [outer.key, stored.address - outer.address]
        else:
            outer = stored
    return found


def write_rest(
    snapshot: Snapshot,
    variables: Mapping[str, Any],
    writer: Writer,
    first: Archive,
    extra: Mapping[str, object],
    deadline: float,
) -> None:
    """Writes a replay's second file: the reached late data that the `first` lacks, and `extra` as it is now."""
    lacking = [each for each in snapshot.late_data(Interest.REACHED) if each.blob not in first]
    if (needed := sum(each.size for each in lacking if isinstance(each, Stored))) > writer.limit:
        raise StateError(f"It needs {memory.amount(needed)} of disk, and {memory.amount(writer.limit)} is free.")
    writer.tables.streams["extra"] = {"names": [], "skipped": dict.fromkeys(extra, "something that cannot be saved")}
    if lacking or extra:
        late = LateWriter(snapshot, variables, _FIRST_KEY_OF_REST, min(deadline, time.monotonic() + _MAX_SECONDS))
        late.write(writer, Interest.REACHED, first.index["blobs"], extra)
    writer.finish({})


def restorable(snapshot: Snapshot, variables: Mapping[str, Any], path: Path) -> list[str]:
    """Names the models and optimizers that a restore brings back. Loading runs the user's code, so a child tries it."""

    def trial() -> Iterator[str]:
        holders = {each.variable for each in snapshot.storages.values() if each.priority != CopyPriority.INPUT}
        with quiet.unnoticed(uses_gpu=False):
            restored = RestorePlan(Loader([Archive(path)], snapshot.namespace, trial=True), existing=()).restored
        names = [name for name, value in restored.items() if name in holders or is_a(value, torch.optim.Optimizer)]
        yield from sorted(names, key=lambda name: not is_a(restored[name], torch.nn.Module))

    if forked.can_contain():
        return forked.results(trial, _TRIAL_SECONDS)
    with quiet.unnoticed(uses_gpu=False):
        return list(_plain_models(snapshot, variables, Archive(path, read_only=True)))


def _plain_models(snapshot: Snapshot, variables: Mapping[str, Any], archive: Archive) -> Iterator[str]:
    """Names the models of which the file has every part, and runs none of their code to find out."""
    exact = set(archive.index["exact"])
    sound = (each for each in snapshot.storages.values() if not each.late or each.key in exact)
    saved = {each.key for each in sound if each.blob in archive} - set(snapshot.torn)
    names = state_files.variables_in(archive.index) - set(snapshot.unsteady)
    for name, value in variables.items():
        if name in names and is_a(value, torch.nn.Module) and id(value) in snapshot.keys:
            walked = DigestWalk(Budget(10**6)).of(value)
            rows = filter(None, (snapshot.tensors.get(snapshot.keys.get(part, 0)) for part in walked.seen))
            is_plain = walked.complete and not walked.opaque and snapshot.late.keys().isdisjoint(walked.seen)
            if is_plain and all(row[0] in saved for row in rows):
                yield name
