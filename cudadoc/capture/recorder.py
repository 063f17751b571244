"""Queues a copy of each checked argument to host memory, just ahead of the kernel that might fail on it."""

from __future__ import annotations

import ctypes
import marshal
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rules import Check, Rule
from ..rules.evidence import DTYPE_NAMES, facts_of
from ..rules.probe import probe
from . import context, ring
from .callers import Caller
from .guard import first_violation
from .pages import Pages


class Recorder:
    """Writes the ring. It never waits: if the GPU is a whole ring behind, calls go unrecorded until it catches up.

    Leaving a segment puts an event on each stream that used it, and the segment is reused only when those have
    passed. So no late copy can land in a newer entry, and the entry before a failed kernel is never overwritten.
    """

    def __init__(self, key: str) -> None:
        with torch.inference_mode(False):
            self.pages = Pages(key)
        self.missed = 0  # since the GPU was last known to be well
        self._memory = self.pages.memory
        self._views: dict[torch.dtype, Tensor] = {}
        self._lock = threading.Lock()
        self._sequence = 0
        self._segment = 0
        self._next = ring.FIRST_SEGMENT
        self._end = self._next + ring.SEGMENT_BYTES
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}  # those that used this segment
        self._events: list[list[torch.cuda.Event]] = [[] for _ in range(ring.SEGMENTS)]
        self._poison(0, ring.SIZE)
        ring.HEADER.pack_into(self._memory, 0, ring.MAGIC, 0, 0)

    def record(self, rule: Rule, checks: list[Check], caller: Caller, runs: int) -> Callable[[Exception], None] | None:
        parts: list[Tensor] = []
        described = []
        previous, numbers = None, [0]
        for check in checks:
            if not check.tensor.is_cuda:
                moved = _on_device_if_bad(check)
                if moved is None:
                    continue
                check = moved
            own, geometries = probe(check)
            if geometries is not None or own[0] is not previous:  # two checks of one small argument share its copy
                numbers = list(range(len(parts), len(parts) + len(own)))
                parts += own
                previous = own[0] if geometries is None else None
            described.append((facts_of(check), numbers, geometries))
        if not parts:
            return None
        device = parts[0].get_device()
        payloads = [(DTYPE_NAMES[part.dtype], tuple(part.shape)) for part in parts]
        description = marshal.dumps((caller.record, runs, device, described, payloads))
        size = ring.aligned(ring.ENTRY.size + len(description))
        offsets = []
        for part in parts:
            offsets.append(size)
            size += ring.aligned(part.nbytes)
        start = self._append(size, description, device, ring.UNCHECKED if rule.unchecked else ring.ASSERTS)
        if start is None:
            self.missed += 1
            return None
        for part, offset in zip(parts, offsets, strict=True):
            self._slot(part, start + offset).copy_(part, True)

        def on_error(error: Exception) -> None:
            if not context.is_fatal(error):  # the host refused the call, so no kernel saw these values
                self._memory[start + ring.STATE_AT] = ring.NOT_LAUNCHED

        return on_error

    def clear(self) -> None:
        """Everything so far has run well, or has been reported."""
        ring.NUMBER.pack_into(self._memory, ring.CLEARED_AT, self._sequence)
        self.missed = 0

    def _append(self, size: int, description: bytes, device: int, state: int) -> int | None:
        stream = device, torch._C._cuda_getCurrentRawStream(device)
        lane = hash((stream, threading.get_ident())) & 0xFFFFFFFF
        with self._lock:
            if self._next + size > self._end and (size > ring.SEGMENT_BYTES or not self._next_segment()):
                return None
            if stream not in self._streams:
                self._streams[stream] = torch.cuda.current_stream(device)
            start = self._next
            self._next += size
            self._sequence += 1
            self._memory[start + ring.ENTRY.size : start + ring.ENTRY.size + len(description)] = description
            ring.ENTRY.pack_into(self._memory, start, self._sequence, size, len(description), lane, state)
            ring.NUMBER.pack_into(self._memory, ring.NEWEST_AT, self._sequence)
        return start

    def _next_segment(self) -> bool:
        if self._streams:
            self._events[self._segment] += [stream.record_event() for stream in self._streams.values()]
            self._streams = {}
        following = (self._segment + 1) % ring.SEGMENTS
        if not all(event.query() for event in self._events[following]):
            return False
        self._events[following] = []
        self._segment = following
        self._next = ring.FIRST_SEGMENT + following * ring.SEGMENT_BYTES
        self._end = self._next + ring.SEGMENT_BYTES
        self._poison(self._next, ring.SEGMENT_BYTES)
        return True

    def _poison(self, start: int, size: int) -> None:
        ctypes.memset(self.pages.bytes.data_ptr() + start, ring.POISON, size)

    def _slot(self, like: Tensor, offset: int) -> Tensor:
        view = self._views.get(like.dtype)
        if view is None:
            with torch.inference_mode(False):
                view = self._views[like.dtype] = self.pages.bytes.view(like.dtype)
        strides: Any = like.stride()
        if not like.is_contiguous():
            strides = torch._prims_common.make_contiguous_strides_for(like.shape)
        return view.as_strided(like.shape, strides, offset // like.itemsize)


def _on_device_if_bad(check: Check) -> Check | None:
    """An index on the host can be judged at once. A bad one goes round by the GPU, to prove that the GPU got here."""
    if first_violation([check]) is None:
        return None
    device = check.other.device if check.other is not None and check.other.is_cuda else "cuda"
    return check._replace(tensor=check.tensor.to(device, non_blocking=True))
