"""Queues a copy of each checked argument to host memory, just ahead of the kernel that might fail on it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from threading import Lock, get_ident

import torch

from . import context, ring, runtime
from .layout import device_of, lay_out
from .pages import Pages
from .ring import ASSERTS, UNCHECKED
from .rules import Check, Rule
from .transfer import sender

_HEADER_BYTES = ring.ENTRY.size
_write_header = ring.ENTRY.pack_into


class Recorder:
    """Writes the ring. It never waits: if the GPU is a whole ring behind, calls go unrecorded until it catches up.

    Leaving a segment puts an event on each stream that used it, and the segment is reused only when those have
    passed. So no late copy can land in a newer entry, and the entry before a failed kernel is never overwritten.
    """

    def __init__(self, key: str, device: int) -> None:
        with torch.inference_mode(False):
            self.pages = Pages(key, device)
        self.missed = 0  # since the GPU was last known to be well
        self._memory = self.pages.memory
        self._send = sender(self.pages.bytes)
        self._lock = Lock()
        self._stopped = False
        self._sequence = 0
        self._segment = 0
        self._next = ring.FIRST_SEGMENT
        self._end = self._next + ring.SEGMENT_BYTES
        self._lanes: dict[int, torch.cuda.Stream] = {}  # those that used this segment
        self._events: list[list[torch.cuda.Event]] = [[] for _ in range(ring.SEGMENTS)]
        self._poison(self._next, ring.SEGMENT_BYTES)
        ring.HEADER.pack_into(self._memory, 0, ring.MAGIC, 0)

    def record(
        self, rule: Rule, checks: list[Check], call_site: bytes, runs: int | None
    ) -> Callable[[Exception], None] | None:
        device = checks[0][0].get_device()
        if device < 0:  # an index on the host
            device = device_of(checks)
        stream = runtime.raw_stream(device)
        if stream and runtime.is_capturing(device):
            return None
        description, size, slots = lay_out(call_site, checks)
        if not slots:
            return None
        state = UNCHECKED if rule.unchecked else ASSERTS
        lane = hash((device, stream, get_ident()))
        with self._lock:  # the copies too, or another thread could record this segment's events ahead of them
            if self._stopped:
                return None
            if self._next + size > self._end and (size > ring.SEGMENT_BYTES or not self._next_segment()):
                self.missed += 1
                return None
            if lane not in self._lanes:
                self._lanes[lane] = torch.cuda.current_stream(device)
            # In this order, an interrupt at any point leaves neither a gap nor stray bytes where a payload will go.
            start, sequence, length = self._next, self._sequence + 1, len(description)
            _write_header(
                self._memory,
                start,
                sequence,
                size,
                length,
                lane,
                state,
                device,
                ring.UNCOUNTED if runs is None else runs,
            )
            self._next, self._sequence = start + size, sequence
            self._memory[start + _HEADER_BYTES : start + _HEADER_BYTES + length] = description
            for part, part_size, offset in slots:
                self._send(part, part_size, start + offset, device, stream)
        return partial(self._withdraw, start, sequence)

    def clear(self) -> None:
        """Everything so far has run well, or has been reported."""
        ring.NUMBER.pack_into(self._memory, ring.CLEARED_AT, self._sequence)
        self.missed = 0
        self.pages.touch()

    def stop(self) -> None:
        """Once this returns, no thread queues another copy."""
        with self._lock:
            self._stopped = True

    def _withdraw(self, start: int, sequence: int, error: Exception) -> None:
        """If the host refused the call, no kernel saw its values."""
        with self._lock:
            if not context.is_fatal(error) and ring.NUMBER.unpack_from(self._memory, start)[0] == sequence:
                self._memory[start + ring.STATE_AT] = ring.NOT_LAUNCHED

    def _next_segment(self) -> bool:
        if self._lanes:
            self._events[self._segment] += [stream.record_event() for stream in self._lanes.values()]
            self._lanes = {}
        following = (self._segment + 1) % ring.SEGMENTS
        if not all(map(runtime.has_passed, self._events[following])):
            return False
        start = ring.FIRST_SEGMENT + following * ring.SEGMENT_BYTES
        self._poison(start, ring.SEGMENT_BYTES)
        self._events[following] = []
        self._segment, self._next, self._end = following, start, start + ring.SEGMENT_BYTES
        self.pages.touch()
        return True

    def _poison(self, start: int, size: int) -> None:
        ctypes.memset(self.pages.bytes.data_ptr() + start, ring.POISON, size)
