"""Reads saved state back: onto the CPU for a replay, or onto the devices it came from for a restore."""

from __future__ import annotations

import collections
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
from . import imports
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
    """Loads the variables in `archives`, and notes where they are not as they were.

    Functions from cells get `namespace` as their globals. For a replay, `on_gpu` marks the GPU's storages.
    A `trial` loads as a restore does, but leaves all data in the file.
    """

    def __init__(
        self,
        archives: list[Archive],
        namespace: dict[str, Any],
        on_gpu: Callable[[UntypedStorage, torch.device], None] | None = None,
        trial: bool = False,
    ) -> None:
        self.index, self.namespace, self._on_gpu = archives[0].index, namespace, on_gpu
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
        self._archives = {name: archive for archive in archives for name in archive.index["blobs"]}  # by blob
        self._listings, self._storage_rows, self._tensor_rows = (
            collections.ChainMap(*(archive.index.get(table, {}) for archive in archives))
            for table in ("streams", "storages", "tensors")
        )
        self._exact, self._entangled, self._viewed, self._torn = (
            {key for archive in archives for key in archive.index.get(table, ())}
            for table in ("exact", "entangled", "viewed", "torn")
        )
        self._within = {int(key): place for key, place in self.index.get("within", {}).items()}
        self._outer = {outer for outer, _ in self._within.values()}
        self._storages: dict[int, UntypedStorage | Missing] = {}
        self._late: dict[int, Any] = {}
        self._unpicklers: dict[str, _Unpickler] = {}
        self._streams: dict[str, dict[str, Any]] = {}
        self._alive: list[object] = []
        self.live: set[int] = set()  # id() of objects that are in use, and keep their state
        self._finished: set[int] = set()
        self._depth = 0  # of late pickles
        hooks = torch.utils.hooks.RemovableHandle
        hooks.next_id = max(hooks.next_id, self.index.get("next hook", 0))  # or a new hook would replace a saved one

    def use_live(self, objects: Mapping[int, object]) -> None:
        """Uses these live objects in place of saved ones. The keys are the saved objects' numbers."""
        self.numbered |= objects
        self.live.update(map(id, objects.values()))

    def variables(self, stream: str) -> dict[str, Any]:
        """Loads the variables of "reached", "others" or "extra". One that cannot be loaded is a Missing."""
        if stream not in self._streams:
            with warning_filter.ignoring(), imports.found_at(self.index.get("modules", {})):
                self._streams[stream] = self._load_stream(stream)
        return self._streams[stream]

    def _load_stream(self, stream: str) -> dict[str, Any]:
        listing = self._listings[stream]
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
            return imports.with_submodules(module, self.index["submodules"])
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
        """Says whether to set an object's state. The pickle from before the cell counts, else the first."""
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
        row = TensorRow(*self._tensor_rows[str(key)])
        dtype = getattr(torch, row.dtype)
        if not row.storage:
            made = torch.empty_strided(row.shape, row.stride, dtype=dtype, device="meta")
        elif isinstance(storage := self.storage(row.storage), Missing):
            return self.numbered.setdefault(key, storage)
        else:
            made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, row.offset, row.shape, row.stride)
        made = made.conj() if conjugate else made
        made = torch_internals.negated_view(made) if negated else made
        made = as_class(made, kind or (torch.nn.Parameter if row.is_parameter else Tensor), row.requires_grad)
        self.numbered[key] = self.over_storage(made, row.storage) if row.storage else made
        if row.had_graph:
            self.detached.append(made)
        if row.gradient:
            self.set_gradient(made, self.tensor(row.gradient))
        return made

    def set_gradient(self, tensor: Tensor, gradient: Any) -> None:
        """Sets `.grad`, unless the gradient or the tensor was not saved, or the two are from different moments."""
        is_tensor = isinstance(gradient, Tensor)
        is_later = id(gradient) in self.late_parts and id(tensor) not in self.late_parts and not self.for_replay
        if is_tensor and not (is_later or is_stand_in(gradient) or is_stand_in(tensor) or id(gradient) in self.broken):
            tensor.grad = gradient
            return
        self.without_gradient.append(tensor)
        if is_tensor and is_stand_in(gradient):  # nothing will read these zeros
            self.stand_ins.pop(torch_internals.storage_identity(gradient.untyped_storage()), None)

    def over_storage(self, made: T, key: int) -> T:
        """Marks a tensor or an array as late or broken if the memory with this key is so."""
        if self._is_late(key):
            self.late_parts[id(made)] = made
        if key in self._torn and not self.for_replay:
            self.mark_broken(made, Missing(CHANGING))
        return made

    def storage(self, key: int) -> UntypedStorage | Missing:
        if key not in self._storages:
            self._storages[key] = self._load_storage(key)
            self.flaws += isinstance(self._storages[key], Missing)
        return self._storages[key]

    def array_memory(self, key: int) -> tuple[Any, bool]:
        """Returns the bytes with this key, and whether the array that owned them may take a copy of its own."""
        is_private = key not in self._outer and key not in self._within and key not in self._viewed
        size = self._storage_rows[str(key)][0]
        if is_private and (name := f"storage {key}") in self._archives and not (self._in_file and size > LARGE):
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
        """Returns a list, dict or set from another pickle: the first one, or the late one with the key `source`."""
        if source:
            self.late(source)
        unpickler = self._unpicklers.get(f"late {source}" if source else "reached")
        found = unpickler.at(place) if unpickler else None
        if found is None and not source:
            self.copies.append((place, copy))
        return copy if found is None else found

    def original(self, place: int) -> Any:
        """Returns the container of which `copies` has a copy, once the first pickle is loaded."""
        return self._unpicklers["reached"].at(place, refresh=True)

    def _is_late(self, key: int) -> bool:
        return bool(self._storage_rows[str(key)][3]) and key not in self._exact

    def _note_late(self, key: int) -> None:
        if self._is_late(key):
            self.taken_late.append(self._storage_rows[str(key)][2])

    def _load_storage(self, key: int) -> UntypedStorage | Missing:
        size, device, variable, _ = self._storage_rows[str(key)]
        outer, offset = self._within.get(key, (0, 0))
        if outer and f"storage {outer}" in self._archives and self._is_late(outer) == self._is_late(key):
            whole = self.storage(outer)
            if isinstance(whole, Missing):
                return whole
            storage: UntypedStorage = whole[offset : offset + size]
        elif (name := f"storage {key}") in self._archives:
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
            part = slice(start, start + _CHUNK)
            data[part].copy_(torch.frombuffer(bytearray(blob[part]), dtype=torch.uint8))
        return data.untyped_storage()

    def _load_late(self, key: int) -> Any:
        name = f"late {key}"
        if name not in self._archives:
            return Missing(_LATE_NOT_SAVED)
        names = itertools.takewhile(self._archives.__contains__, (f"{name} buffer {n}" for n in itertools.count()))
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

    def _blob(self, name: str) -> memoryview:
        return self._archives[name].blob(name, verify=not self._in_file)


def _reason(error: Exception) -> str:
    faults.note("loading saved state", error)
    return str(error) if isinstance(error, StateError) else f"something that failed to load ({error!r:.200})"


def as_class(made: Tensor, kind: type, requires_grad: bool) -> Any:
    if kind is Tensor:
        return made.requires_grad_(requires_grad)
    return torch_internals.make_subclass(kind, made, requires_grad)


def is_stand_in(tensor: Tensor) -> bool:
    """Says whether a tensor holds `zeros` in place of data that was not copied."""
    return torch_internals.has_storage(tensor) and hasattr(tensor.untyped_storage(), "_cudadoc_zeros")


def zeros(size: int) -> UntypedStorage:
    """Makes a storage of zeros that takes no memory, since pages that were never written all share one page."""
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
        """Returns the memo's object at a place, or None. Reading the memo copies it, so that is done once a `load`."""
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
