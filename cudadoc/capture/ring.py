"""The layout of the recorder's memory, and how to read it, in this process or after its death.

    header    magic, the sequence number up to which entries are cleared of suspicion, and the newest one
    segments  each a run of entries, then POISON to its end
    entry     ENTRY header, marshalled description, then each payload on a 16-byte boundary

The host writes the header and description; the GPU copies the payloads in later. A copy queued behind a failed kernel
never lands, so a payload that still holds POISON has not arrived and proves nothing.
"""

from __future__ import annotations

import marshal
import math
import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..report import Finding, Site
from ..rules.evidence import Evidence, Facts, describe, passes
from .callers import attribute

MAGIC = b"cudadoc\x01"
HEADER = struct.Struct("<8sQQ")
NUMBER = struct.Struct("<Q")
CLEARED_AT, NEWEST_AT = 8, 16
ENTRY = struct.Struct("<QIIIB3x")  # sequence number, size, size of the description, lane, state
STATE_AT = 20
ASSERTS, UNCHECKED, NOT_LAUNCHED = 1, 2, 3
POISON = 0xA5
FIRST_SEGMENT = 4096
SEGMENTS = 8
SEGMENT_BYTES = 3 * 2**19
SIZE = FIRST_SEGMENT + SEGMENTS * SEGMENT_BYTES

_MAX_UNCHECKED = 64

Memory = mmap.mmap | memoryview | bytes


class Entry(NamedTuple):
    sequence: int
    size: int
    description_size: int
    lane: int  # one thread's work on one stream, which runs in order
    state: int
    offset: int


class Verdict(NamedTuple):
    evidence: Evidence | None
    last_passed: Finding | None = None  # without evidence: who made the last call that the GPU reached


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
            unchecked_left -= 1
        elif entry.state != ASSERTS or entry.lane in settled:
            continue
        record, runs, device, checks, payloads = marshal.loads(
            memory[entry.offset + ENTRY.size : entry.offset + ENTRY.size + entry.description_size]
        )
        parts = _payloads(memory, entry, payloads)
        if parts is None:
            continue
        settled.add(entry.lane)
        for facts, numbers, geometries in checks:
            facts, own = Facts(*facts), [parts[number] for number in numbers]
            if not passes(facts, facts.shape, own, geometries is not None):
                evidence = describe(facts, own, geometries)
                attribute(evidence.finding, record, runs)
                evidence.finding.evidence, evidence.finding.device = "recorded", f"cuda:{device}"
                return Verdict(evidence)
        if last_passed is None:
            attribute(last_passed := Finding("", "", "recorded", Site("", 0)), record, runs)
    return Verdict(None, last_passed)


def has_suspects(header: Memory) -> bool:
    magic, cleared, newest = HEADER.unpack_from(header)
    return bool(magic == MAGIC and newest > cleared)


def aligned(size: int) -> int:
    return (size + 15) & ~15


def _newest_first(memory: Memory) -> Iterator[Entry]:
    if not has_suspects(memory):
        return
    cleared = HEADER.unpack_from(memory)[1]
    starts = range(FIRST_SEGMENT, SIZE, SEGMENT_BYTES)
    for start in sorted(starts, key=lambda start: ENTRY.unpack_from(memory, start)[0], reverse=True):
        entries, offset = [], start
        while offset + ENTRY.size <= start + SEGMENT_BYTES:
            fields = ENTRY.unpack_from(memory, offset)
            if fields[4] not in (ASSERTS, UNCHECKED, NOT_LAUNCHED) or not 0 < fields[1] <= SEGMENT_BYTES:
                break
            entries.append((*fields, offset))
            offset += fields[1]
        for fields in reversed(entries):
            if fields[0] <= cleared:
                return
            yield Entry(*fields)


def _payloads(memory: Memory, entry: Entry, payloads: list[tuple[str, tuple[int, ...]]]) -> list[Tensor] | None:
    parts, offset = [], entry.offset + aligned(ENTRY.size + entry.description_size)
    for name, shape in payloads:
        dtype = getattr(torch, name)
        size = math.prod(shape) * dtype.itemsize
        raw = bytearray(memory[offset : offset + size])
        if bytes([POISON]) * min(size, 8) in raw:
            return None
        parts.append(torch.frombuffer(raw, dtype=dtype).view(shape))
        offset += aligned(size)
    return parts
