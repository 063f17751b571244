"""The layout of the recorder's memory, and how to read it, in this process or after its death.

    header    magic, and the sequence number up to which entries are cleared of suspicion
    segments  each a run of entries, then POISON to its end
    entry     ENTRY header, marshalled description, then the payloads, each on a 16-byte boundary

The host writes the header and description; the GPU copies the payloads in later. A copy queued behind a failed kernel
never lands, so a payload that still holds POISON has not arrived and proves nothing.
"""

from __future__ import annotations

import marshal
import math
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .callers import unpack
from .evidence.findings import finding_from
from .evidence.probe import Geometry
from .evidence.verdict import CallSite, CheckFacts, Evidence, passes

MAGIC = b"cudadoc\x02"
HEADER = struct.Struct("<8sQ")
NUMBER = struct.Struct("<Q")
CLEARED_AT = 8
ENTRY = struct.Struct("<QIIqBxHQ12x")  # the fields of Entry
STATE_AT = 24
ASSERTS, UNCHECKED, NOT_LAUNCHED = 1, 2, 3
UNCOUNTED = 2**64 - 1  # in place of an entry's runs
POISON = 0xA5
FIRST_SEGMENT = 4096
SEGMENTS = 8
SEGMENT_BYTES = 3 * 2**19
SIZE = FIRST_SEGMENT + SEGMENTS * SEGMENT_BYTES

_MAX_UNCHECKED = 64

Memory = mmap.mmap | memoryview | bytes
Described = tuple[tuple[Any, ...], list[int], list[Geometry] | None]  # a check's facts, its payloads, and their places
Payload = tuple[str, tuple[int, ...], int]  # dtype, shape and offset


class Entry(NamedTuple):
    sequence: int
    size: int
    description_size: int
    lane: int  # one thread's work on one stream, which runs in order
    state: int
    device: int
    runs: int
    offset: int


class Verdict(NamedTuple):
    evidence: Evidence | None
    last_passed: CallSite | None = None  # without evidence: who made the last call that the GPU reached
    entry: Entry | None = None  # where the evidence lies


def judge(memory: Memory, include_unchecked: bool = False) -> Verdict:
    """Finds the call that killed the context.

    A kernel that asserts stops its stream. So in each lane only the last entry that arrived can be to blame: the
    GPU got past all earlier ones. Operators that do not assert can fail later, so they stay suspect.
    """
    settled: set[int] = set()
    unchecked_left = _MAX_UNCHECKED if include_unchecked else 0
    last_passed = None
    for entry in _newest_first(memory):
        if entry.state == UNCHECKED and unchecked_left:
            unchecked_left, suspect = unchecked_left - 1, True
        elif entry.lane in settled:
            continue
        else:
            suspect = entry.state == ASSERTS
        start = entry.offset + ENTRY.size
        try:
            record, checks, payloads = marshal.loads(memory[start : start + entry.description_size])
        except (ValueError, EOFError, TypeError):  # its writer was interrupted
            continue
        parts = _payloads(memory, aligned(start + entry.description_size), payloads)
        if parts is None:
            continue
        settled.add(entry.lane)
        for facts, numbers, geometries in checks if suspect else ():
            facts, own = CheckFacts(*facts), [parts[number] for number in numbers]
            if not passes(facts, facts.shape, own, geometries is not None):
                runs = None if entry.runs == UNCOUNTED else entry.runs
                evidence = finding_from(
                    facts, own, geometries, unpack(record), "recorded", f"cuda:{entry.device}", runs
                )
                return Verdict(evidence, entry=entry)
        if last_passed is None and suspect:
            last_passed = unpack(record)
    return Verdict(None, last_passed)


def aligned(size: int) -> int:
    return (size + 15) & ~15


def only(memory: Memory, entry: Entry) -> bytes:
    """A short ring that holds just this entry."""
    return bytes(memory[:FIRST_SEGMENT]) + bytes(memory[entry.offset : entry.offset + entry.size])


def _newest_first(memory: Memory) -> Iterator[Entry]:
    if memory[: len(MAGIC)] != MAGIC:
        return
    cleared = HEADER.unpack_from(memory)[1]
    starts = range(FIRST_SEGMENT, len(memory) - ENTRY.size, SEGMENT_BYTES)
    for start in sorted(starts, key=lambda start: NUMBER.unpack_from(memory, start), reverse=True):
        entries, offset, end = [], start, min(start + SEGMENT_BYTES, len(memory))
        while offset + ENTRY.size <= end:
            fields = ENTRY.unpack_from(memory, offset)
            if fields[4] not in (ASSERTS, UNCHECKED, NOT_LAUNCHED) or not 0 < fields[1] <= end - offset:
                break
            entries.append((*fields, offset))
            offset += fields[1]
        for fields in reversed(entries):
            if fields[0] <= cleared:
                return
            yield Entry(*fields)


def _payloads(memory: Memory, start: int, payloads: list[Payload]) -> list[Tensor] | None:
    """None unless they have all arrived."""
    parts = []
    for name, shape, offset in payloads:
        dtype = getattr(torch, name)
        size = math.prod(shape) * dtype.itemsize
        raw = bytearray(memory[start + offset : start + offset + size])
        if bytes([POISON]) * min(size, 8) in raw or raw.endswith(bytes([POISON]) * max(dtype.itemsize, 2)):
            return None
        parts.append(torch.frombuffer(raw, dtype=dtype).view(shape))
    return parts
