"""Host copies of GPU memory, kept from cell to cell. It holds no storage alive.

Each call into CUDA costs more than copying a small tensor, so small storages that lie side by side form one span.
"""

from __future__ import annotations

import ctypes
import mmap
import operator
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..capture.context import is_fatal
from ..program.objects.sizes import LARGE
from ..support import faults, memory, torch_internals
from .checksum import checksums
from .memory_blocks import raw

if TYPE_CHECKING:
    from .references import Stored

_CHUNK = 64 * 2**20
_WATCHED_FROM = 64 * memory.MB
_SCARCE = 300 * memory.MB
_HELD_TWICE = 16 * memory.MB  # no more is replaced while a writer still has the old copies
_WRITER_SECONDS = 120
_PAGE = 4096  # each byte of a shorter gap shares a page with one of the two storages, so it can be read
_SEGMENT = 2 * 2**20  # torch keeps small storages in allocations of this size


@dataclass(eq=False)
class Copy:
    address: int
    weak: list[StorageWeakRef]  # to the first and the last storage in it
    checksum: int | None
    data: Tensor | None  # None once it has been given up

    @property
    def size(self) -> int:
        return 0 if (data := self.data) is None else len(data)


class Span:
    """Storages on one GPU, in the order of their addresses, with nothing but short gaps between them."""

    def __init__(self, members: list[Stored], size: int) -> None:
        self.members, self.size, self.address = members, size, members[0].address
        self.key = members[0].device, self.address, size

    def view(self) -> Tensor:
        first = self.members[0]
        if len(self.members) == 1:
            return raw(first.source)
        return raw(torch_internals.storage_at_address(self.address, torch.device("cuda", first.device), self.size))


def spans_of(storages: list[Stored]) -> list[Span]:
    """Joins storages into spans, and keeps their order as far as it can. No storage may be empty."""
    spans: list[Span] = []
    members: list[Stored] = []
    start = end = 0
    joins = False
    can_join = bool(torch_internals.storage_at_address)
    for stored in sorted(storages, key=operator.attrgetter("device", "address")):
        address, is_small = stored.address, can_join and stored.size <= LARGE
        is_next = joins and 0 <= address - end < _PAGE and address // _SEGMENT == start // _SEGMENT
        if not (is_small and is_next and stored.device == members[0].device):
            if members:
                spans.append(Span(members, end - start))
            members, start = [], address
        members.append(stored)
        end, joins = address + stored.size, is_small
    if members:
        spans.append(Span(members, end - start))
    places = {stored: place for place, stored in enumerate(storages)}
    return sorted(spans, key=lambda span: min(map(places.__getitem__, span.members)))


class Mirror:
    def __init__(self) -> None:
        self._copies: dict[tuple[int, int, int], Copy] = {}  # by device, address and size
        self._watchdog: threading.Thread | None = None
        self.readers: list[Connection] = []  # of forks that share the copies. Each is closed when its fork lets go

    @property
    def size(self) -> int:
        return sum(copy.size for copy in list(self._copies.values()))

    def clear(self) -> None:
        self._drop(list(self._copies))

    def discard_pages(self) -> None:
        """Gives up a fork's share in the copies, so that the kernel can change them without a second copy."""
        advise = ctypes.CDLL(None).madvise
        for copy in self._copies.values():
            if (data := copy.data) is not None:
                start = data.data_ptr() + -data.data_ptr() % mmap.PAGESIZE
                if (pages := (data.data_ptr() + len(data) - start) // mmap.PAGESIZE) > 0:
                    advise(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), mmap.MADV_DONTNEED)
        self.clear()

    def sweep(self) -> None:
        """Frees the copies of storages that are gone."""
        self.readers = [reader for reader in self.readers if not reader.poll()]
        copies = self._copies.items()
        self._drop([key for key, copy in copies if not copy.size or all(weak.expired() for weak in copy.weak)])

    def refresh(self, spans: list[Span], limit: float, deadline: float, keep_others: bool = False) -> None:
        """Gives each storage an up-to-date copy, in the order given, as far as `limit` bytes and the time allow."""
        chosen = {}
        for span in spans:
            if span.size <= limit:
                limit -= span.size
                chosen[span.key] = span
        now = dict(zip(chosen.values(), _checksums(list(chosen.values())), strict=True))
        if sum(span.size for span, checksum in now.items() if not self._current(span, checksum)) > _HELD_TWICE:
            deadline += self._wait_for_readers()
        for key in [key for key in self._copies if key not in chosen]:
            limit -= self._copies[key].size
            if limit < 0 or not keep_others:
                self._drop([key])
        for span, checksum in now.items():
            if copy := self._update(span, checksum, deadline):
                for stored in span.members:
                    stored.copy = copy
        if self.size >= _WATCHED_FROM and not (self._watchdog and self._watchdog.is_alive()):
            self._watchdog = threading.Thread(target=self._give_way, name="cudadoc-memory", daemon=True)
            self._watchdog.start()

    def changed_since(self, spans: list[Span]) -> list[Stored]:
        """The storages that no longer equal their copies, which means that a thread is writing to them."""
        changed = []
        copied = [(span, copy) for span in spans if (copy := span.members[0].copy)]
        for (span, copy), checksum in zip(copied, _checksums([span for span, _ in copied]), strict=True):
            if (data := copy.data) is None or (checksum is not None and checksum == copy.checksum):
                continue
            copy.checksum = None  # the copy may be of any moment in between
            now = _readable(span).cpu() if span.size <= 2 * _SEGMENT else None
            for stored in span.members:
                part = slice(start := stored.address - span.address, start + stored.size)
                if now is None or not torch.equal(now[part], data[part]):
                    changed.append(stored)
        return changed

    def _wait_for_readers(self) -> float:
        """Waits until no writer has the copies any more, and returns the seconds that it took."""
        began = time.monotonic()
        while self.readers:
            self.readers[0].poll(max(0, began + _WRITER_SECONDS - time.monotonic()))
            del self.readers[0]
        return time.monotonic() - began

    def _current(self, span: Span, checksum: int | None) -> Copy | None:
        copy = self._copies.get(span.key)
        return copy if copy and copy.size and checksum is not None and copy.checksum == checksum else None

    def _drop(self, keys: list[tuple[int, int, int]]) -> None:
        for key in keys:
            self._copies[key].data = None
            del self._copies[key]

    def _update(self, span: Span, checksum: int | None, deadline: float) -> Copy | None:
        ends = [StorageWeakRef(stored.source) for stored in {span.members[0], span.members[-1]}]
        if current := self._current(span, checksum):
            current.weak = ends
            return current
        old = self._copies.get(span.key)
        data = old.data if old else None
        self._drop([span.key] if old else [])  # first, so that an interrupt leaves no half-written copy in use
        if time.monotonic() > deadline:
            return None
        source = _readable(span)
        data = torch.empty(span.size, dtype=torch.uint8, device="cpu") if data is None else data
        for start in range(0, span.size, _CHUNK):
            if time.monotonic() > deadline:
                return None
            data[start : start + _CHUNK].copy_(source[start : start + _CHUNK])
        copy = self._copies[span.key] = Copy(span.address, ends, checksum, data)
        return copy

    def _give_way(self) -> None:
        """The user's own program comes first: when memory runs short, the largest copies go."""
        while self.size >= _WATCHED_FROM:
            short = _SCARCE - memory.available()
            for copy in sorted(self._copies.copy().values(), key=lambda copy: -copy.size) if short > 0 else ():
                if short > -_SCARCE and copy.size >= memory.MB:
                    short -= copy.size
                    copy.data = None
            time.sleep(0.1)


def _readable(span: Span) -> Tensor:
    """A kernel can read across two allocations, which a copy to the host may refuse to do."""
    view = span.view()
    try:
        return view if len(span.members) == 1 else view | 0
    except RuntimeError as error:
        _pass_over(error)
        return view


def _checksums(spans: list[Span]) -> list[int | None]:
    found: dict[Span, int] = {}
    aligned = [span for span in spans if not span.address % 8]  # reading others as int64 would kill the GPU
    for device in {span.key[0] for span in aligned}:
        here = [span for span in aligned if span.key[0] == device]
        try:
            found.update(zip(here, checksums([span.view() for span in here]), strict=True))
        except RuntimeError as error:
            _pass_over(error)
    return [found.get(span) for span in spans]


def _pass_over(error: RuntimeError) -> None:
    """A full GPU refuses memory, or the loading of a kernel. Copying needs neither."""
    if is_fatal(error):
        raise error
    faults.note("a kernel for the snapshot", error)
