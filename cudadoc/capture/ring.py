"""The format of the recorder's memory: lays out an entry, and reads them all, in this process or after its death.

    header    magic, and the sequence number up to which entries are cleared of suspicion
    segments  each a run of entries, then POISON to its end
    entry     ENTRY header, marshalled description, then the payloads, each on a 16-byte boundary

A description has the packed call site, a DescribedCheck for each check, and the dtype and shape of each payload.

The host writes the header and description; the GPU copies the payloads in later. A copy queued behind a failed kernel
never lands, so a payload that still holds POISON has not arrived and proves nothing.
"""

import marshal
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .callers import unpack
from .evidence import verdict
from .evidence.findings import finding_from
from .evidence.verdict import DTYPE_NAMES, CallSite, CheckFacts, Evidence, facts_of, passes
from .evidence.violation import first_violation
from .rules.check import Check, device_of

MAGIC = b"cudadoc\x03"
HEADER = struct.Struct("<8sQ")
ENTRY = struct.Struct("<QIIqBxHq12x")  # the fields of RingEntry
STATE_AT = 24
ASSERTS, UNCHECKED, NOT_LAUNCHED = 1, 2, 3
UNCOUNTED = -1  # in place of an entry's runs
POISON = 0xA5
FIRST_SEGMENT = 4096
SEGMENTS = 8
SEGMENT_BYTES = 3 * 2**19
SIZE = FIRST_SEGMENT + SEGMENTS * SEGMENT_BYTES

_MAX_UNCHECKED = 64
_MARSHAL_VERSION = 2  # later ones look for repeated objects, which takes longer than writing them again

# A check's facts, the numbers of its payloads, and where those lie in its argument.
DescribedCheck = tuple[tuple[Any, ...], list[int], list[verdict.Geometry] | None]
# An entry's description, its size, and its copies: of which tensor, how many bytes from its start, and to which offset.
EntryLayout = tuple[bytes, int, list[tuple[Tensor, int, int]]]


class RingEntry(NamedTuple):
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
    excerpt: bytes = b""  # with evidence: a short ring that holds just its entry


def lay_out(call_site: bytes, checks: list[Check]) -> EntryLayout:
    """Decides what is copied for a call, and where each piece lies within its entry.

    The usual call has one small argument that can be copied as it lies. That takes no operator, and little else.
    """
    check, last = checks[0], checks[-1]
    tensor = check[0]
    if (last is check or (len(checks) == 2 and last[0] is tensor)) and tensor.is_cuda:
        facts = facts_of(check)
        shape, dtype = facts[8], facts[9]
        if tensor.is_contiguous():
            size = tensor.nbytes
        else:
            shape, size = _unexpanded(shape, tensor)
        if 0 < size <= verdict.WHOLE_BYTES:
            described = [(facts, [0], None)] if last is check else [(facts, [0], None), (facts_of(last), [0], None)]
            description = marshal.dumps((call_site, described, [(dtype, shape)]), _MARSHAL_VERSION)
            first = (ENTRY.size + len(description) + 15) & ~15
            return description, first + ((size + 15) & ~15), [(tensor, size, first)]
    return _lay_out_probes(call_site, checks)


def _unexpanded(shape: tuple[int, ...], tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """Returns the shape and bytes of the contiguous tensor that this one was expanded from: 0 bytes if none."""
    sizes, count = [], 1
    for size, stride in zip(shape[::-1], tensor.stride()[::-1], strict=True):
        if stride and size > 1 and stride != count:
            return shape, 0
        sizes.append(size if stride else 1)
        count *= sizes[-1]
    return tuple(sizes[::-1]), count * tensor.itemsize


def _lay_out_probes(call_site: bytes, checks: list[Check]) -> EntryLayout:
    parts: list[Tensor] = []
    described: list[DescribedCheck] = []
    whole, numbers = None, [0]
    for check in checks:
        if not check.tensor.is_cuda:
            # An index on the host can be judged at once. A bad one is sent to the GPU and copied back from there,
            # since only the arrival of such a copy shows that the GPU got as far as this call.
            if first_violation([check]) is None:
                continue
            check = check._replace(tensor=check.tensor.to(torch.device("cuda", device_of(checks)), non_blocking=True))
        geometries = None
        if check.tensor is not whole:  # two checks of one small argument share its copy
            own, geometries = verdict.probe(check)
            numbers = list(range(len(parts), len(parts) + len(own)))
            parts += [part.contiguous() for part in own]
            whole = check.tensor if geometries is None else None
        described.append((facts_of(check), numbers, geometries))
    payloads = [(DTYPE_NAMES[part.dtype], tuple(part.shape)) for part in parts]
    description = marshal.dumps((call_site, described, payloads), _MARSHAL_VERSION)
    size, copies = _aligned(ENTRY.size + len(description)), []
    for part in parts:
        copies.append((part, part.nbytes, size))
        size += _aligned(part.nbytes)
    return description, size, copies


def judge(memory: memoryview | bytes, include_unchecked: bool = False) -> Verdict:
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
        content = memory[entry.offset : entry.offset + entry.size]
        if (decoded := _decode(content, entry.description_size)) is None:
            continue
        settled.add(entry.lane)
        if not suspect:
            continue
        where, checks, parts = decoded
        for facts, numbers, geometries in checks:
            facts, own = CheckFacts(*facts), [parts[number] for number in numbers]
            if not passes(facts.valid, facts.shape, own, geometries is not None):
                runs = None if entry.runs == UNCOUNTED else entry.runs
                evidence = finding_from(facts, own, geometries, where, "recorded", f"cuda:{entry.device}", runs)
                return Verdict(evidence, excerpt=bytes(memory[:FIRST_SEGMENT]) + content)
        last_passed = last_passed or where
    return Verdict(None, last_passed)


def _newest_first(memory: memoryview | bytes) -> Iterator[RingEntry]:
    """Yields the entries that have not been cleared."""
    if memory[: len(MAGIC)] != MAGIC:
        return
    cleared = HEADER.unpack_from(memory)[1]
    starts = range(FIRST_SEGMENT, len(memory) - ENTRY.size, SEGMENT_BYTES)
    for offset in sorted(starts, key=lambda start: ENTRY.unpack_from(memory, start), reverse=True):
        entries, end = [], min(offset + SEGMENT_BYTES, len(memory))
        while offset + ENTRY.size <= end:
            fields = ENTRY.unpack_from(memory, offset)
            if fields[4] not in (ASSERTS, UNCHECKED, NOT_LAUNCHED) or not 0 < fields[1] <= end - offset:
                break
            entries.append((*fields, offset))
            offset += fields[1]
        for entry in map(RingEntry._make, reversed(entries)):
            if entry.sequence <= cleared:
                return
            yield entry


def _decode(content: memoryview | bytes, description_size: int) -> tuple[CallSite, list[Any], list[Tensor]] | None:
    """Decodes an entry's call site, checks and tensors. Returns None if a tensor's copy never ran."""
    try:
        call_site, checks, payloads = marshal.loads(content[ENTRY.size : ENTRY.size + description_size])
    except (ValueError, EOFError, TypeError):  # its writer was interrupted
        return None
    parts, offset = [], _aligned(ENTRY.size + description_size)
    for name, shape in payloads:
        dtype = getattr(torch, name)
        size = math.prod(shape) * dtype.itemsize
        raw = bytearray(content[offset : offset + size])
        if bytes([POISON]) * min(size, 8) in raw or raw.endswith(bytes([POISON]) * max(dtype.itemsize, 2)):
            return None  # it still holds the fill byte
        parts.append(torch.frombuffer(raw, dtype=dtype).view(shape))
        offset += _aligned(size)
    return unpack(call_site), checks, parts


def _aligned(size: int) -> int:
    return (size + 15) & ~15
