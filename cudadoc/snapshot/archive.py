"""The file that holds saved state: a header, blobs, an index in JSON, and a footer that says where the index is."""

import contextlib
import functools
import json
import math
import mmap
import os
import pickle
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ..support import home
from .missing import MissingError
from .references import HOST, Stored

FORMAT = 2
_MAGIC = b"cudadoc state\n\0\0"
_FOOTER = struct.Struct("<QQI16s")  # the index's offset, length and CRC, and the magic again
_ALIGNMENT = 64
_CHUNK = 4 * 2**20
_BORROWED_FROM = 2**16


class StateError(Exception):
    """Saved state cannot be used. The text is a sentence for the user."""


class Stopped(Exception):
    """The user asked for the work to end."""


class OverLimit(BaseException):
    """What is being written takes too many bytes, or too long."""


@dataclass
class IndexTables:
    """The parts of a file's index that grow while it is written."""

    # By name: offset, length and CRC, and for a borrowed blob also the lender's path and its name there.
    blobs: dict[str, list[Any]] = field(default_factory=dict)
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)  # the variables in each pickle
    storages: dict[int, list[Any]] = field(default_factory=dict)  # by key: size, device, variable, whether it is late
    tensors: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by key: a TensorRow
    viewed: set[int] = field(default_factory=set)  # keys of memory under an array that does not own it
    exact: set[int] = field(default_factory=set)  # keys of late data that is as it was before the cell
    entangled: set[int] = field(default_factory=set)  # keys of late data that shares parts with what has changed
    same: set[str] = field(default_factory=set)  # variables that are unchanged, apart from their late data

    def update(self, other: "IndexTables") -> None:
        for name, table in vars(self).items():
            table.update(getattr(other, name))

    def add_storages(self, storages: Iterable[Stored]) -> None:
        for stored in storages:
            device = "cpu" if stored.device == HOST else f"cuda:{stored.device}"
            self.storages[stored.key] = [stored.size, device, stored.variable, stored.late]
            if stored.viewed:
                self.viewed.add(stored.key)


class Writer:
    """Writes a file of at most `limit` bytes, apart from its index.

    A blob that one of the `lenders` has too is only referred to, which suits only scratch files.
    """

    def __init__(
        self,
        file: BinaryIO,
        limit: float = math.inf,
        stop: threading.Event | None = None,
        lenders: "Sequence[Archive]" = (),
    ) -> None:
        self.file, self.limit, self.stop = file, limit, stop or threading.Event()
        self.tables = IndexTables()
        self._offered: dict[int, dict[int, tuple[Archive, str]]] = {}  # by length and CRC
        for lender in lenders:
            for name, (_, length, crc, *_) in lender.index["blobs"].items():
                if length >= _BORROWED_FROM:
                    self._offered.setdefault(length, {})[crc] = lender, name
        self._open: list[int] = []  # the offset, length and CRC of the blob that is being written
        file.write(_MAGIC)

    @property
    def size(self) -> int:
        return self.file.tell()

    def add(self, name: str, data: Any) -> None:
        if (length := memoryview(data).nbytes) in self._offered:
            crc = functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), self._chunks(data), 0)
            if borrowed := self._borrowed(length, crc, self._chunks(data)):
                self.tables.blobs[name] = [self.size, *borrowed]
                return
        with self.blob(name):
            self.write(data)

    @contextlib.contextmanager
    def blob(self, name: str) -> Iterator[None]:
        """Makes one blob of what `write` is given meanwhile. After an exception, nothing of it remains."""
        start = self.size
        self._open = [start + self.file.write(bytes(-start % _ALIGNMENT)), 0, 0]
        try:
            yield
        except BaseException:
            self.cut(start)
            raise
        self.tables.blobs[name] = offset, length, crc = self._open
        if crc in self._offered.get(length, ()):  # a pickle, which is known only now
            self.file.seek(offset)
            borrowed = self._borrowed(length, crc, iter(lambda: self.file.read(_CHUNK), b""))
            self.cut(start if borrowed else offset + length)
            self.tables.blobs[name] = [start, *borrowed] if borrowed else self._open

    def _borrowed(self, length: int, crc: int, chunks: Iterable[Any]) -> list[Any] | None:
        """Returns the index's entry, less the offset, for a lender's blob with these very bytes, if there is one."""
        if crc not in self._offered[length]:
            return None
        lender, name = self._offered[length][crc]
        with open(lender.path, "rb") as file:
            file.seek(lender.index["blobs"][name][0])
            is_same = all(file.read(len(chunk)) == bytes(chunk) for chunk in chunks)
        return [0, 0, str(lender.path), name] if is_same else None

    def require_room(self, size: int) -> None:
        if self.size + size > self.limit:
            raise OverLimit

    def write(self, data: Any) -> None:
        """Adds to the open blob. Raises OverLimit or Stopped."""
        self.require_room(memoryview(data).nbytes)
        for chunk in self._chunks(data):
            self.file.write(chunk)
            self._open[1:] = self._open[1] + len(chunk), zlib.crc32(chunk, self._open[2])

    def _chunks(self, data: Any) -> Iterator[memoryview]:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), _CHUNK):
            if self.stop.is_set():
                raise Stopped
            yield view[start : start + _CHUNK]

    def cut(self, size: int) -> None:
        """Shortens the file, and forgets the blobs that no longer fit in it."""
        self.file.seek(size)
        self.file.truncate()
        blobs = self.tables.blobs
        while blobs and sum(blobs[next(reversed(blobs))][:2]) > size:
            blobs.popitem()

    def finish(self, facts: dict[str, Any]) -> None:
        """Writes the index, which holds `facts` and the tables."""
        rows = {key: [row[0], str(row[1]).removeprefix("torch."), *row[2:]] for key, row in self.tables.tensors.items()}
        text = json.dumps({**facts, **vars(self.tables), "tensors": rows, "format": FORMAT}, default=sorted).encode()
        self.file.write(text + _FOOTER.pack(self.size, len(text), zlib.crc32(text), _MAGIC))


class Archive:
    """Reads a file. Its blobs are mapped copy-on-write, so they take no memory until they are changed.

    Windows counts such a mapping in full against its limit on memory, so whatever only reads asks for `read_only`.
    """

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path = path
        damaged = StateError(f"The saved state in {path} is cut off or damaged.")
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                home.require_own(status, path)
                if status.st_size < len(_MAGIC) + _FOOTER.size:
                    raise damaged
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ if read_only else mmap.ACCESS_COPY)
        except OSError as error:
            raise StateError(f"The saved state cannot be opened: {error}.") from None
        offset, length, crc, magic = _FOOTER.unpack(self._map[-_FOOTER.size :])
        if magic != _MAGIC or zlib.crc32(text := self._map[offset : offset + length]) != crc:
            raise damaged
        self.index: dict[str, Any] = json.loads(text)
        if self.index["format"] > FORMAT:
            raise StateError(f"The saved state has format {self.index['format']}, which needs a newer cudadoc.")
        lenders = {entry[3] for entry in self.index["blobs"].values() if entry[3:]}
        self._lenders = {lender: Archive(Path(lender), read_only) for lender in lenders}

    def blob(self, name: str, verify: bool) -> memoryview:
        offset, length, crc, *borrowed = self.index["blobs"][name]
        if borrowed:
            return self._lenders[borrowed[0]].blob(borrowed[1], verify)
        data = memoryview(self._map)[offset : offset + length]
        if verify and zlib.crc32(data) != crc:
            raise MissingError("data that was damaged on the disk")
        return data
