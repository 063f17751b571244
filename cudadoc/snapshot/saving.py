"""Writes a snapshot to a file: first what was copied before the cell, then what can still be read from the host."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..program.source import history
from ..sandbox import forked
from ..support import faults, warning_filter
from . import imports, quiet
from .archive import Full, Stopped, Writer
from .late import LateWriter, Progress
from .mirror import Mirror
from .pickler import TooMuch
from .references import CopyPriority, Interest, Stored
from .take import Snapshot

# At the failure, late data is saved only as far as that is quick. A replay has the rest written when it needs it.
_LATE_BYTES = 500 * 10**6
_LATE_SECONDS = 5
_MAX_SECONDS = 24 * 3600
_GRACE_SECONDS = 10  # for the last object, before the child that writes it is ended
_ATTEMPTS = 4  # a hook that crashes the child costs one
_KEYS_FOR_EACH_ATTEMPT = 10**8


@dataclass
class Saver:
    """`variables` gives their values now. With `lost`, the GPU is unusable."""

    snapshot: Snapshot
    namespace: dict[str, Any]
    variables: Callable[[], Mapping[str, Any]]
    mirror: Mirror
    lost: bool

    def write(self, writer: Writer, facts: dict[str, Any], reached_only: bool, let_go: Callable[[], None]) -> None:
        """Writes the snapshot, with `facts` in its index, and calls `let_go` after the copies. Raises OSError."""
        snapshot, limit, writer.limit = self.snapshot, writer.limit, math.inf
        writer.add("reached", snapshot.data)
        writer.limit = limit
        storages = list(snapshot.references.storages.values())
        for stored in sorted(
            storages, key=lambda each: (each.priority > CopyPriority.TRAINED, each.interest, each.priority)
        ):
            if (not reached_only or stored.interest == Interest.REACHED) and (data := stored.copied()) is not None:
                with contextlib.suppress(Full):
                    writer.add(f"storage {stored.key}", data)
        let_go()
        writer.limit = min(limit, writer.size + _LATE_BYTES)
        has_late = bool(snapshot.references.left_out())
        progress = self._write_late(writer, 10**9, _LATE_SECONDS, set(), reached_only, {}) if has_late else []
        index = {
            "time": snapshot.time,
            "python": sys.implementation.cache_tag,
            "cells": {name: [cell.text, cell.count, cell.id] for name, cell in list(history.by_filename.items())},
            "folder": snapshot.folder,
            "modules": imports.locations(),
            "streams": snapshot.streams,
            "submodules": list(snapshot.submodules),
            "late": {late.key: late.variable for late in snapshot.references.late.values()},
            "within": _within(storages),
            "unsteady": snapshot.unsteady,
            "torn": snapshot.torn,
            "next hook": torch.utils.hooks.RemovableHandle.next_id,
        }
        writer.finish(facts | index | _tables(progress, storages, snapshot.references.tensors))

    def write_rest(self, writer: Writer, deadline: float, written: set[str], extra: Mapping[str, object]) -> None:
        """Writes the reached variables' late data that is not among the blobs `written`, and `extra` as it is now."""
        needed = (
            extra
            or self.late_bytes(written)
            or any(
                late.interest == Interest.REACHED and f"late {late.key}" not in written
                for late in self.snapshot.references.late.values()
            )
        )
        progress = (
            self._write_late(writer, 2 * 10**9, deadline - time.monotonic(), written, True, extra) if needed else []
        )
        lacking = {"names": [], "skipped": dict.fromkeys(extra, "something that cannot be saved")}
        listing = next((step.extra for step in progress if step.extra), lacking)
        writer.finish({"streams": {"extra": listing}} | _tables(progress, [], {}))

    def late_bytes(self, written: set[str]) -> int:
        """A lower bound on what `write_rest` has to write."""
        late = [
            each
            for each in self.snapshot.references.storages.values()
            if each.late and each.interest == Interest.REACHED
        ]
        return sum(each.size for each in late if f"storage {each.key}" not in written)

    def _write_late(
        self,
        writer: Writer,
        first_key: int,
        seconds: float,
        written: set[str],
        reached_only: bool,
        extra: Mapping[str, object],
    ) -> list[Progress]:
        variables, deadline = self.variables(), time.monotonic() + min(seconds, _MAX_SECONDS)
        done: list[Progress] = []
        contained = forked.can_contain()

        def work() -> Iterator[Progress]:
            key = first_key + attempt * _KEYS_FOR_EACH_ATTEMPT
            late = LateWriter(self.snapshot, self.namespace, variables, key, hooks=contained)
            with quiet.unnoticed(uses_gpu=False), warning_filter.ignoring():
                try:
                    yield from late.write(writer, deadline, written, reached_only, extra)
                except (OSError, Full, TooMuch) as error:  # the disk is full, or the time is up. What is written stays
                    faults.note("writing late data", error)

        for attempt in range(_ATTEMPTS):  # noqa: B007
            start, patience = writer.size, deadline - time.monotonic() + _GRACE_SECONDS
            writer.file.flush()
            steps = _in_fork(work, patience, writer) if contained else list(work())
            writer.file.seek(0, os.SEEK_END)  # the child has moved the position, which a buffered file must learn
            writer.cut(steps[-1].size if steps else start)
            for step in steps:
                writer.blobs |= step.blobs
            done += steps
            if not steps or not steps[-1].trying or time.monotonic() > deadline:
                break
            written, extra = {*written, *writer.blobs, steps[-1].trying}, {}
        return done


def _in_fork(work: Callable[[], Iterable[Progress]], seconds: float, writer: Writer) -> list[Progress]:
    """Lists the steps that were done before the time was up, or a hook ended the process. Raises Stopped."""
    steps: list[Progress] = []
    terms = forked.Terms(time.monotonic() + seconds, writer.stop, keep=[writer.file.fileno()])
    try:
        with contextlib.closing(forked.stream(lambda _: work(), terms)) as stream:
            steps.extend(stream)
    except forked.CutShort as ending:
        if ending.state == "cancelled":
            raise Stopped from None
        faults.note("writing late data", ending)
    return steps


def _tables(progress: list[Progress], storages: list[Stored], tensors: dict[int, tuple[Any, ...]]) -> dict[str, Any]:
    storages = [*storages, *(stored for step in progress for stored in step.storages)]
    rows = [*tensors.items(), *(row for step in progress for row in step.tensors.items())]
    return {
        "storages": {each.key: [each.size, each.device_name, each.variable, each.late] for each in storages},
        "tensors": {key: [stored, str(dtype).removeprefix("torch."), *rest] for key, (stored, dtype, *rest) in rows},
        "viewed": [each.key for each in storages if each.viewed] + [key for step in progress for key in step.viewed],
        "exact": [key for step in progress for key in step.exact],
        "entangled": [key for step in progress for key in step.entangled],
        "same": [name for step in progress for name in step.same],
    }


def _within(storages: Iterable[Stored]) -> dict[int, list[int]]:
    """For memory that lies inside other memory, as `torch.from_numpy` makes it: the other's key, and the offset."""
    found = {}
    outer = None
    for stored in sorted(
        (each for each in storages if each.size), key=lambda each: (each.device, each.address, -each.size)
    ):
        if outer and outer.device == stored.device and stored.address + stored.size <= outer.address + outer.size:
            found[stored.key] = [outer.key, stored.address - outer.address]
        else:
            outer = stored
    return found
