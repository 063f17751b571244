"""Host copies of GPU memory, kept from cell to cell. It holds no storage alive.

`Tensor._version` misses too many writes, so a checksum decides whether a copy is still right.
Each call into CUDA costs more than copying a small tensor, so small storages that lie side by side form one span.
"""

import collections
import ctypes
import itertools
import mmap
import operator
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..capture.context import is_fatal
from ..program.objects.sizes import LARGE
from ..support import faults, memory, torch_internals
from .memory_blocks import checksums, raw
from .references import CopyPriority, HostCopy, Stored

_BLOCK = 512  # bytes: torch rounds each allocation on the GPU up to this
_CHUNK = 64 * 2**20
_WATCHED_FROM = 64 * memory.MB
_SCARCE = 300 * memory.MB
_HELD_TWICE = 16 * memory.MB  # no more is replaced while a writer still has the old copies
_WRITER_SECONDS = 120
_PAGE = 4096  # each byte of a shorter gap shares a page with one of the two storages, so it can be read
_SEGMENT = 2 * 2**20  # torch keeps small storages in allocations of this size


class Span:
    """Storages on one GPU, in the order of their addresses, with nothing but short gaps between them."""

    def __init__(self, members: list[Stored]) -> None:
        self.members, self.device, self.address = members, members[0].device, members[0].address
        self.size = members[-1].address + members[-1].size - self.address
        self.key = self.device, self.address, self.size

    def view(self) -> Tensor:
        if len(self.members) == 1:
            return raw(self.members[0].source)
        return raw(torch_internals.storage_at_address(self.address, torch.device("cuda", self.device), self.size))


def spans_that_fit(storages: list[Stored], limit: float) -> list[Span]:
    """Chooses the storages that get memory, and joins them into spans, the most valuable first. None may be empty."""
    chosen: list[Stored] = []
    for group in sorted(_groups(storages), key=_rank):
        if (size := sum(stored.size + -stored.size % _BLOCK for stored in group)) <= limit:
            limit -= size
            chosen += group
    runs: list[list[Stored]] = []
    for stored in sorted(chosen, key=operator.attrgetter("device", "address")):
        if torch_internals.storage_at_address and runs and _are_neighbours(runs[-1][-1], stored):
            runs[-1].append(stored)
        else:
            runs.append([stored])
    places = {stored: place for place, stored in enumerate(chosen)}
    return [Span(run) for run in sorted(runs, key=lambda run: min(map(places.__getitem__, run)))]


def _are_neighbours(first: Stored, second: Stored) -> bool:
    is_near = 0 <= second.address - first.address - first.size < _PAGE and first.device == second.device
    is_small = first.size <= LARGE and second.size <= LARGE
    return is_near and is_small and first.address // _SEGMENT == second.address // _SEGMENT


def _groups(storages: list[Stored]) -> Iterator[list[Stored]]:
    """Groups what is of use only together: a variable's frozen weights, but for the smallest, like statistics."""
    frozen: dict[str, list[Stored]] = collections.defaultdict(list)
    for stored in storages:
        if stored.priority == CopyPriority.FROZEN:
            frozen[stored.variable].append(stored)
        else:
            yield [stored]
    for group in frozen.values():
        group.sort(key=lambda stored: stored.size)
        small = sum(total <= LARGE for total in itertools.accumulate(stored.size for stored in group))
        yield from filter(None, [group[:small], group[small:]])


def _rank(group: list[Stored]) -> tuple[int, ...]:
    priority, reached, size = group[0].priority, group[0].reached, sum(stored.size for stored in group)
    if reached and (size <= LARGE or priority <= CopyPriority.TRAINED):
        return 0, priority if size > LARGE else -1, size
    if priority == CopyPriority.TRAINED or (priority == CopyPriority.FROZEN and size <= LARGE):
        return 1, not reached, size
    return 2, priority == CopyPriority.INPUT and size > LARGE, not reached, priority, size


class Mirror:
    def __init__(self) -> None:
        self._copies: dict[tuple[int, int, int], HostCopy] = {}  # by device, address and size
        self._watchdog: threading.Thread | None = None
        self.readers: list[Connection] = []  # of forks that share the copies. Each is closed when its fork lets go

    @property
    def size(self) -> int:
        return sum(copy.size for copy in list(self._copies.values()))

    def limit(self, limit_mb: float | None) -> float:
        """Returns the bytes that the copies may take, for this value of the option `snapshot_mb`."""
        room = memory.available() + self.size
        return room / 4 if limit_mb is None else min(limit_mb * memory.MB, room * 0.8)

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
        """Lists the storages that no longer equal their copies, which means that a thread is writing to them."""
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

    def _current(self, span: Span, checksum: int | None) -> HostCopy | None:
        copy = self._copies.get(span.key)
        return copy if copy and copy.size and checksum is not None and copy.checksum == checksum else None

    def _drop(self, keys: list[tuple[int, int, int]]) -> None:
        for key in keys:
            self._copies.pop(key).data = None

    def _update(self, span: Span, checksum: int | None, deadline: float) -> HostCopy | None:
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
        copy = self._copies[span.key] = HostCopy(span.address, ends, checksum, data)
        return copy

    def _give_way(self) -> None:
        """Gives up the largest copies whenever memory runs short, since the user's own program comes first."""
        while self.size >= _WATCHED_FROM:
            short = _SCARCE - memory.available()
            for copy in sorted(self._copies.copy().values(), key=lambda copy: -copy.size) if short > 0 else ():
                if short > -_SCARCE and copy.size >= memory.MB:
                    short -= copy.size
                    copy.data = None
            time.sleep(0.1)


def _readable(span: Span) -> Tensor:
    """Returns a span's bytes in one allocation. A GPU kernel can read across two, but a copy to the host may refuse."""
    view = span.view()
    try:
        return view if len(span.members) == 1 else view | 0
    except RuntimeError as error:
        _pass_over(error)
        return view


def _checksums(spans: list[Span]) -> list[int | None]:
    found: dict[Span, int] = {}
    aligned = [span for span in spans if not span.address % 8]  # reading others as int64 would kill the GPU
    for device in {span.device for span in aligned}:
        here = [span for span in aligned if span.device == device]
        try:
            found.update(zip(here, checksums([span.view() for span in here]), strict=True))
        except RuntimeError as error:
            _pass_over(error)
    return [found.get(span) for span in spans]


def _pass_over(error: RuntimeError) -> None:
    """Notes an error that leaves the GPU usable. A full GPU refuses memory and new kernels; copying needs neither."""
    if is_fatal(error):
        raise error
    faults.note("a kernel for the snapshot", error)
