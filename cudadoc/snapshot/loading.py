"""Reads saved state back: onto the CPU for a replay, or onto the devices it came from for a restore."""

from __future__ import annotations

import importlib
import io
import itertools
import linecache
import mmap
import operator
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from ..program.objects.sizes import LARGE
from ..program.source import history
from ..program.source.cell import Cell
from ..support import faults, torch_internals, warning_filter
from . import imports, rebuild
from .archive import Archive, StateError
from .memory_blocks import host_bytes, raw
from .missing import Missing
from .references import TensorRow

T = TypeVar("T")
_CHUNK = 64 * LARGE
_WALKED = 10_000  # a longer late container that loaded without a flaw is not searched for one
_LATE_NOT_SAVED = "host data that was too large to save, or that the failing cell replaced"
CHANGING = "data that another thread was changing"


class Loader:
    """Functions from cells get `namespace` as their globals. For a replay, `on_gpu` marks the GPU's storages.

    A `trial` loads as a restore does, but leaves all data in the file.
    """

    def __init__(
        self,
        archives: list[Archive],
        namespace: dict[str, Any],
        on_gpu: Callable[[UntypedStorage, torch.device], None] | None = None,
        trial: bool = False,
    ) -> None:
        self._archives, self.namespace, self._on_gpu = archives, namespace, on_gpu
        self.index = archives[0].index
        self.for_replay = on_gpu is not None
        self._in_file = self.for_replay or trial
        self.python: str = self.index["python"]
        self.numbered: dict[int, Any] = {}
        self.flaws = 0  # how many things are missing, broken or stand-ins
        self.broken: dict[int, tuple[Any, Missing]] = {}  # by id(): objects that a restore must not hand over
        self.late_parts: dict[int, Any] = {}  # by id(): objects that are, or may be, as the failure left them
        self.parts: dict[int, Sequence[Any]] = {}  # by id(): what an object holds, where looking at it would not tell
        self.detached: list[Tensor] = []  # they were part of an autograd graph
        self.without_gradient: list[Tensor] = []
        self.stand_ins: dict[int, tuple[str, int]] = {}  # storage identity -> variable and size
        self.taken_late: list[str] = []  # variables with data that was read after the cell had begun
        self.moved_to_cpu = False
        self.copies: list[tuple[int, Any]] = []  # of containers that the first pickle had not made yet, by their place
        self._exact, self._entangled = self._keys("exact"), self._keys("entangled")
        self._torn = set() if self.for_replay else self._keys("torn")
        self._viewed = self._keys("viewed")
        self._within = {int(key): place for key, place in self.index.get("within", {}).items()}
        self._outer = {outer for outer, _ in self._within.values()}
        self._storages: dict[int, UntypedStorage | Missing] = {}
        self._late: dict[int, Any] = {}
        self._unpicklers: dict[str, _Unpickler] = {}
        self._streams: dict[str, dict[str, Any]] = {}
        self._zeros: set[int] = set()  # the identities of all stand-ins
        self._alive: list[object] = []
        self.live: set[int] = set()  # id() of objects that are in use, and keep their state
        self._finished: set[int] = set()
        self._depth = 0  # of late pickles
        hooks = torch.utils.hooks.RemovableHandle
        hooks.next_id = max(hooks.next_id, self.index.get("next hook", 0))  # or a new hook would replace a saved one

    def use_live(self, objects: Mapping[int, object]) -> None:
        """These take the place of the saved objects with their numbers."""
        self.numbered |= objects
        self.live.update(map(id, objects.values()))

    def variables(self, stream: str) -> dict[str, Any]:
        if stream not in self._streams:
            with warning_filter.ignoring(), imports.found_at(self.index.get("modules", {})):
                self._streams[stream] = self._load_stream(stream)
        return self._streams[stream]

    def _load_stream(self, stream: str) -> dict[str, Any]:
        listing = next(each.index["streams"][stream] for each in self._archives if stream in each.index["streams"])
        blob = listing.get("follows", stream)
        found: dict[str, Any] = {}
        reason = ""
        if blob != stream:
            self.variables(blob)
        try:
            if listing["names"] and blob not in self._unpicklers:
                self._unpicklers[blob] = _Unpickler(self._blob(blob), self)
            for _ in listing["names"]:
                found.update([self._unpicklers[blob].load()])
        except Exception as error:
            reason = _reason(error)
            self._unpicklers[blob] = _Unpickler(memoryview(b""), self)
        lacking = {name: reason for name in listing["names"] if name not in found} | listing["skipped"]
        imported = {name: self._imported(*path) for name, path in listing.get("imports", {}).items()}
        return imported | found | {name: Missing(why) for name, why in lacking.items()}

    def _imported(self, module: str, name: str) -> Any:
        try:
            if name:
                return operator.attrgetter(name)(importlib.import_module(module))
            return rebuild.module(module, tuple(each for each in self.index["submodules"] if each.startswith(module)))
        except Exception as error:
            faults.note(f"importing {module}", error)
            return Missing(f"an import from {module}, which failed")

    def register_cells(self, counts: bool) -> None:
        """Lets tracebacks and reports show the lines of functions that were defined in cells."""
        for filename, (text, count, cell_id) in self.index["cells"].items():
            if filename not in history.by_filename:
                cell = Cell(text, count if counts else None, cell_id, is_typed=False)
                history.register(filename, cell)
                linecache.cache[filename] = (len(text), None, cell.body.splitlines(keepends=True), filename)

    def takes_state(self, made: object) -> bool:
        """An object can be in several pickles. The state from before the cell counts, or else the first."""
        is_first = id(made) not in self._finished
        self._finished.add(id(made))
        return id(made) not in self.live and (is_first or not self._depth)

    def mark_broken(self, made: object, why: Missing) -> None:
        self.flaws += 1
        self.broken.setdefault(id(made), (made, why))

    def built_from(self, made: T, parts: Sequence[Any]) -> T:
        self.parts[id(made)] = parts
        self._alive.append(made)
        return made

    def tensor(self, key: int, kind: type | None = None, conjugate: bool = False, negated: bool = False) -> Any:
        if key in self.numbered:
            return self.numbered[key]
        row = TensorRow(*self._entry("tensors", key))
        dtype = getattr(torch, row.dtype)
        if not row.storage:
            made = torch.empty_strided(row.shape, row.stride, dtype=dtype, device="meta")
        elif isinstance(storage := self.storage(row.storage), Missing):
            return self.numbered.setdefault(key, storage)
        else:
            made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, row.offset, row.shape, row.stride)
        made = made.conj() if conjugate else made
        made = torch_internals.negated_view(made) if negated else made
        made = rebuild.as_class(made, kind or (torch.nn.Parameter if row.is_parameter else Tensor), row.requires_grad)
        self.numbered[key] = self.over_storage(made, row.storage) if row.storage else made
        if row.had_graph:
            self.detached.append(made)
        if row.gradient:
            self.set_gradient(made, self.tensor(row.gradient))
        return made

    def set_gradient(self, tensor: Tensor, gradient: Any) -> None:
        is_real = isinstance(gradient, Tensor) and not self.is_stand_in(gradient) and id(gradient) not in self.broken
        if (
            is_real
            and not self.is_stand_in(tensor)
            and (self.for_replay or id(gradient) not in self.late_parts or id(tensor) in self.late_parts)
        ):
            tensor.grad = gradient
        else:
            self.without_gradient.append(tensor)
            if isinstance(gradient, Tensor) and self.is_stand_in(gradient):  # nothing will read these zeros
                self.stand_ins.pop(torch_internals.storage_identity(gradient.untyped_storage()), None)

    def over_storage(self, made: T, key: int) -> T:
        """Notes what holds for a tensor or an array because of its memory."""
        if self._is_late(key):
            self.late_parts[id(made)] = made
        if key in self._torn:
            self.mark_broken(made, Missing(CHANGING))
        return made

    def storage(self, key: int) -> UntypedStorage | Missing:
        if key not in self._storages:
            self._storages[key] = self._load_storage(key)
            self.flaws += isinstance(self._storages[key], Missing)
        return self._storages[key]

    def array_memory(self, key: int) -> tuple[Any, bool]:
        """Its bytes, and whether the array that owned them may take a copy of its own."""
        is_private = key not in self._outer and key not in self._within and key not in self._viewed
        size = self._entry("storages", key)[0]
        if is_private and self._has(name := f"storage {key}") and not (self._in_file and size > LARGE):
            try:
                blob = self._blob(name)
            except StateError as error:
                return Missing(str(error)), False
            self._note_late(key)
            return blob, True
        storage = self.storage(key)
        if isinstance(storage, Missing):
            return storage, False
        memory: Any = host_bytes(storage.data_ptr(), size) if size else bytearray()
        if size:
            memory.owner = raw(storage).numpy()  # keeps the storage alive, and forbids it to move
        return memory, False

    def late(self, key: int) -> Any:
        if key not in self._late:
            self._late[key] = Missing("data that holds itself in a way that could not be saved")
            self._late[key] = self._load_late(key)
            self.flaws += isinstance(self._late[key], Missing)
        return self._late[key]

    def shared(self, source: int, place: int, copy: Any) -> Any:
        """A list, dict or set that another pickle has too: the first one, or the late one with the key `source`."""
        if source and source not in self._late:
            self.late(source)
        unpickler = self._unpicklers.get(f"late {source}" if source else "reached")
        found = unpickler.at(place) if unpickler else None
        if found is None and not source:
            self.copies.append((place, copy))
        return copy if found is None else found

    def original(self, place: int) -> Any:
        return self._unpicklers["reached"].at(place, refresh=True)

    def is_stand_in(self, tensor: Tensor) -> bool:
        return (
            bool(self._zeros)
            and torch_internals.has_storage(tensor)
            and torch_internals.storage_identity(tensor.untyped_storage()) in self._zeros
        )

    def _is_late(self, key: int) -> bool:
        return bool(self._entry("storages", key)[3]) and key not in self._exact

    def _note_late(self, key: int) -> None:
        if self._is_late(key):
            self.taken_late.append(self._entry("storages", key)[2])

    def _load_storage(self, key: int) -> UntypedStorage | Missing:
        size, device, variable, _ = self._entry("storages", key)
        outer, offset = self._within.get(key, (0, 0))
        if outer and self._has(f"storage {outer}") and self._is_late(outer) == self._is_late(key):
            whole = self.storage(outer)
            if isinstance(whole, Missing):
                return whole
            storage: UntypedStorage = whole[offset : offset + size]
        elif self._has(name := f"storage {key}"):
            try:
                storage = self._place(self._blob(name), torch.device(device))
            except (StateError, torch.OutOfMemoryError) as error:
                return Missing(str(error) if isinstance(error, StateError) else "more than the GPU has room for")
        elif device == "cpu":
            return Missing(_LATE_NOT_SAVED)
        else:
            self.flaws += 1
            storage = zeros(size)
            self.stand_ins[torch_internals.storage_identity(storage)] = variable, size
            self._zeros.add(torch_internals.storage_identity(storage))
        self._note_late(key)
        if self._on_gpu and device != "cpu":
            self._on_gpu(storage, torch.device(device))
        return storage

    def _place(self, blob: memoryview, device: torch.device) -> UntypedStorage:
        if self._in_file and len(blob) > LARGE:
            return torch.frombuffer(blob, dtype=torch.uint8).untyped_storage()
        if self._in_file:
            device = torch.device("cpu")
        elif device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            device = torch.device("cuda" if torch.cuda.device_count() else "cpu")
            self.moved_to_cpu |= device.type == "cpu"
        data = torch.empty(len(blob), dtype=torch.uint8, device=device)
        for start in range(0, len(blob), _CHUNK):
            data[start : start + _CHUNK].copy_(
                torch.frombuffer(bytearray(blob[start : start + _CHUNK]), dtype=torch.uint8)
            )
        return data.untyped_storage()

    def _load_late(self, key: int) -> Any:
        name = f"late {key}"
        if not self._has(name):
            return Missing(_LATE_NOT_SAVED)
        names = itertools.takewhile(self._has, (f"{name} buffer {number}" for number in itertools.count()))
        flaws, self._depth = self.flaws, self._depth + 1
        try:
            buffers = [self._blob(each) if self._in_file else bytearray(self._blob(each)) for each in names]
            variable, value = (unpickler := _Unpickler(self._blob(name), self, buffers)).load()
        except Exception as error:
            return Missing(_reason(error))
        finally:
            self._depth -= 1
        self._unpicklers[name] = unpickler
        is_format_1_other = key > self.index.get("reached", key)
        if key not in self._exact and (self.for_replay or not is_format_1_other):
            self.taken_late.append(variable or self.index["late"][str(key)])
            self.late_parts[id(value)] = value
        if key in self._entangled:
            self.mark_broken(value, Missing("large data that shares parts with what the failing cell changed"))
        if self.flaws == flaws and type(value) in (list, tuple, dict) and len(value) > _WALKED:
            self.parts[id(value)] = ()
        return value

    def _keys(self, table: str) -> set[int]:
        return {key for archive in self._archives for key in archive.index.get(table, ())}

    def _entry(self, table: str, key: int) -> Any:
        tables = [each.index[table] for each in reversed(self._archives)]
        return next(entries[str(key)] for entries in tables if str(key) in entries)

    def _has(self, name: str) -> bool:
        return any(name in archive for archive in self._archives)

    def _blob(self, name: str) -> memoryview:
        return next(each for each in self._archives if name in each).blob(name, verify=not self._in_file)


def _reason(error: Exception) -> str:
    faults.note("loading saved state", error)
    return str(error) if isinstance(error, StateError) else f"something that failed to load ({error!r:.200})"


def zeros(size: int) -> UntypedStorage:
    """Pages that have never been written all share the system's one page of zeros, so these take no memory."""
    if hasattr(mmap, "MAP_PRIVATE"):
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_DENYWRITE") else 0)
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    elif size <= LARGE:
        pages = mmap.mmap(-1, max(size, 1))
    else:  # Windows counts an anonymous mapping against its limit on memory, but not that of a file
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            pages = mmap.mmap(file.fileno(), size)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    storage._cudadoc_zeros = True  # type: ignore[attr-defined]
    return storage


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview, loader: Loader, buffers: list[Any] | None = None) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers or ())
        self._loader = loader
        self._made: dict[int, Any] | None = None
        self._is_stale = False

    def load(self) -> Any:
        self._is_stale = True
        return super().load()

    def at(self, place: int, refresh: bool = False) -> Any:
        """What it has made for a place in its memo, if that was so when it was first asked during this `load`."""
        if self._made is None or (place not in self._made and (refresh or self._is_stale)):
            self._made, self._is_stale = self.memo.copy(), False  # type: ignore[attr-defined]
        return self._made.get(place)

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return self._loader.shared(*key)
        if isinstance(key, int):
            return self._loader.late(key) if key > 0 else self._loader.tensor(-key)
        return self._loader if key == "loader" else self._loader.namespace

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except Exception as error:
            faults.note(f"importing {module}", error)
            self._loader.flaws += 1
            return Missing(f"{module}.{name}, which cannot be imported")
