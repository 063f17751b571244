"""Queues a copy of each checked argument to host memory, just ahead of the kernel that might fail on it."""

import ctypes
from functools import partial
from threading import Lock, get_ident

import torch

from ..support import faults
from . import batching, context, ring, runtime
from .callers import Callers
from .intercept import OnError
from .pages import Pages, keep_forever, sweep
from .ring import ASSERTS, UNCHECKED, lay_out
from .rules.check import Check, Rule, device_of

_HEADER_BYTES = ring.ENTRY.size
_write_header = ring.ENTRY.pack_into


class Recorder:
    """Writes the ring. It never waits: if the GPU is a whole ring behind, calls go unrecorded until it catches up.

    Leaving a segment puts an event on each stream that used it, and the segment is reused only when those have
    passed. So no late copy can land in a newer entry, and the entry before a failed kernel is never overwritten.
    """

    def __init__(self, key: str) -> None:
        self.pages: Pages | None = None  # they are made for the first call
        self.refused: str | None = None  # why there can be no pages
        self.missed = 0  # calls since the GPU was last known to be well
        self.callers = Callers()
        self._key = key
        self._lock = Lock()
        self._stopped = False
        self._sequence = 0
        self._segment = -1
        self._next = self._end = 0  # the free part of this segment
        self._lanes: dict[int, torch.cuda.Stream] = {}  # those that used this segment
        self._events: list[list[torch.cuda.Event]] = [[] for _ in range(ring.SEGMENTS)]

    def record(self, operator: str, rule: Rule, checks: list[Check], runs: int | None) -> OnError:
        """Writes an entry for the running call, and queues the copies that fill it in."""
        device = checks[0][0].get_device()
        if device < 0:  # an index on the host
            device = device_of(checks)
        stream = runtime.raw_stream(device)
        if stream and runtime.is_capturing(device):
            return None
        if (pages := self.pages or self._start(device)) is None:
            return None
        operator, rule, checks = batching.as_written(operator, rule, checks)
        call_site, checks = self.callers.find(operator, rule, checks)
        description, size, copies = lay_out(call_site, checks)
        if not copies:
            return None
        state = UNCHECKED if rule.unchecked else ASSERTS
        lane = hash((device, stream, get_ident()))
        runs = ring.UNCOUNTED if runs is None else runs
        with self._lock:  # the copies too, or another thread could record this segment's events ahead of them
            if self._stopped:
                return None
            if self._next + size > self._end and (size > ring.SEGMENT_BYTES or not self._enter_next_segment(pages)):
                self.missed += 1
                return None
            if lane not in self._lanes:
                self._lanes[lane] = torch.cuda.current_stream(device)
            # In this order, an interrupt at any point leaves neither a gap nor stray bytes where a payload will go.
            start, sequence, length = self._next, self._sequence + 1, len(description)
            _write_header(pages.memory, start, sequence, size, length, lane, state, device, runs)
            self._next, self._sequence = start + size, sequence
            pages.memory[start + _HEADER_BYTES : start + _HEADER_BYTES + length] = description
            for part, part_size, offset in copies:
                pages.queue_copy(part, part_size, start + offset, device, stream)
        return partial(self._withdraw, pages, start, sequence)

    def clear(self) -> None:
        """Clears every entry so far of suspicion, since it has run well or has been reported."""
        self.missed = 0
        if pages := self.pages:
            ring.HEADER.pack_into(pages.memory, 0, ring.MAGIC, self._sequence)
            pages.touch()

    def stop(self) -> None:
        """Ends the recording. Once this returns, no thread makes pages or queues another copy."""
        with self._lock:
            self._stopped = True

    def close(self, context_may_be_lost: bool) -> None:
        """Gives the pages back. The copies that were queued before `stop` must have ended."""
        if pages := self.pages:
            pages.close(unregister=not context_may_be_lost)
            if context_may_be_lost:
                keep_forever((pages, self._events))  # the events would each print a warning as they go
        self.pages, self._events = None, []

    def _start(self, device: int) -> Pages | None:
        with self._lock:
            if not (self.pages or self.refused or self._stopped):
                try:
                    sweep()
                    with torch.inference_mode(False):
                        self.pages = Pages(self._key, device)
                except (RuntimeError, OSError) as error:
                    faults.note("starting the recorder", error)
                    self.refused = str(error).partition("\n")[0]
        return self.pages

    def _withdraw(self, pages: Pages, start: int, sequence: int, error: Exception) -> None:
        """Marks an entry as not launched if the host refused its call, since no kernel then saw its values."""
        with self._lock:
            if not context.is_fatal(error) and ring.ENTRY.unpack_from(pages.memory, start)[0] == sequence:
                pages.memory[start + ring.STATE_AT] = ring.NOT_LAUNCHED

    def _enter_next_segment(self, pages: Pages) -> bool:
        """Moves on to the next segment, and poisons it. Returns False if the GPU may still write to it."""
        if self._lanes:
            self._events[self._segment] += [stream.record_event() for stream in self._lanes.values()]
            self._lanes = {}
        following = (self._segment + 1) % ring.SEGMENTS
        if not all(map(runtime.has_passed, self._events[following])):
            return False
        start = ring.FIRST_SEGMENT + following * ring.SEGMENT_BYTES
        ctypes.memset(pages.address + start, ring.POISON, ring.SEGMENT_BYTES)
        self._events[following] = []
        self._segment, self._next, self._end = following, start, start + ring.SEGMENT_BYTES
        pages.touch()
        return True
