"""Reads saved state back: onto the CPU for a replay, or onto the devices it came from for a restore."""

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
from .archive import Archive
from .memory_blocks import host_bytes, raw
from .missing import Missing, MissingError, failed, reason_for
from .references import TensorRow

T = TypeVar("T")
_CHUNK = 64 * LARGE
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
        self.numbered: dict[int, Any] = {}  # the objects that have been made, by their numbers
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
        self._storages: dict[int, UntypedStorage] = {}
        self._late: dict[int, Any] = {}
        self._unpicklers: dict[str, _Unpickler] = {}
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
        """Loads the variables of "reached", and after that of "others" or "extra". One that fails is a Missing."""
        listing = self._listings[stream]
        with warning_filter.ignoring(), imports.found_at(self.index.get("modules", {})):
            pickled = self._unpickled(listing.get("follows", stream), listing["names"])
            imported = {name: self._imported(*path) for name, path in listing.get("imports", {}).items()}
        return imported | pickled | {name: Missing(reason) for name, reason in listing["skipped"].items()}

    def _unpickled(self, blob: str, names: list[str]) -> dict[str, Any]:
        """Reads the next pickles in a blob, one for each name. After one that fails, no more can be read."""
        found: dict[str, Any] = {}
        try:
            if names and blob not in self._unpicklers:
                self._unpicklers[blob] = _Unpickler(self._blob(blob), self)
            found.update(self._unpicklers[blob].load() for _ in names)
        except Exception as error:
            self._unpicklers[blob], reason = _Unpickler(memoryview(b""), self), reason_for(failed(error))
            found |= {name: Missing(reason) for name in names if name not in found}
        return found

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
        self.broken.setdefault(id(made), (made, why))

    def tensor(self, key: int, kind: type | None = None, conjugate: bool = False, negated: bool = False) -> Any:
        """Returns the tensor whose row has this key, or a Missing."""
        if key in self.numbered:
            return self.numbered[key]
        row = TensorRow(*self._tensor_rows[str(key)])
        dtype = getattr(torch, row.dtype)
        try:
            storage = self.storage(row.storage) if row.storage else None
        except MissingError as error:
            return self.numbered.setdefault(key, failed(error))
        if storage is None:
            made = torch.empty_strided(row.shape, row.stride, dtype=dtype, device="meta")
        else:
            made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, row.offset, row.shape, row.stride)
        made = made.conj() if conjugate else made
        made = torch_internals.negated_view(made) if negated else made
        kind = kind or (torch.nn.Parameter if row.is_parameter else Tensor)
        made = torch_internals.make_subclass(kind, made, row.requires_grad)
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
            self.taken_late.append(self._storage_rows[str(key)][2])
        if key in self._torn and not self.for_replay:
            self.mark_broken(made, Missing(CHANGING))
        return made

    def storage(self, key: int) -> UntypedStorage:
        """Returns the memory with this key, or raises MissingError. Zeros stand in for GPU memory that is not there."""
        if key in self._storages:
            return self._storages[key]
        size, device, variable, _ = self._storage_rows[str(key)]
        outer, offset = self._within.get(key, (0, 0))
        if outer and f"storage {outer}" in self._archives and self._is_late(outer) == self._is_late(key):
            storage: UntypedStorage = self.storage(outer)[offset : offset + size]
        elif f"storage {key}" in self._archives:
            storage = self._place(self._blob(f"storage {key}"), torch.device(device))
        elif device == "cpu":
            raise MissingError(_LATE_NOT_SAVED)
        else:
            storage = zeros(size)
            self.stand_ins[torch_internals.storage_identity(storage)] = variable, size
        if self._on_gpu and device != "cpu":
            self._on_gpu(storage, torch.device(device))
        return self._storages.setdefault(key, storage)

    def array_memory(self, key: int) -> tuple[Any, bool]:
        """Returns the bytes with this key, and whether the array that owned them may take a copy of its own."""
        is_private = key not in self._outer and key not in self._within and key not in self._viewed
        size = self._storage_rows[str(key)][0]
        if is_private and (name := f"storage {key}") in self._archives and not (self._in_file and size > LARGE):
            return self._blob(name), True
        storage = self.storage(key)
        memory: Any = host_bytes(storage.data_ptr(), size) if size else bytearray()
        if size:
            memory.owner = raw(storage).numpy()  # keeps the storage alive, and forbids it to move
        return memory, False

    def late(self, key: int) -> Any:
        """Returns the late object with this key, or a Missing."""
        if key not in self._late:
            self._late[key] = Missing("data that holds itself in a way that could not be saved")
            self._late[key] = self._load_late(key)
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

    def _place(self, blob: memoryview, device: torch.device) -> UntypedStorage:
        """Makes a blob into a storage: where it lies in the file, or as a copy on the device or the nearest one."""
        if self._in_file and len(blob) > LARGE:
            return torch.frombuffer(blob, dtype=torch.uint8).untyped_storage()
        if self._in_file:
            device = torch.device("cpu")
        elif device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            device = torch.device("cuda" if torch.cuda.device_count() else "cpu")
            self.moved_to_cpu |= device.type == "cpu"
        try:
            data = torch.empty(len(blob), dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise MissingError("more than the GPU has room for") from None
        for start in range(0, len(blob), _CHUNK):
            part = slice(start, start + _CHUNK)
            data[part].copy_(torch.frombuffer(bytearray(blob[part]), dtype=torch.uint8))
        return data.untyped_storage()

    def _load_late(self, key: int) -> Any:
        name = f"late {key}"
        if name not in self._archives:
            return Missing(_LATE_NOT_SAVED)
        names = itertools.takewhile(self._archives.__contains__, (f"{name} buffer {n}" for n in itertools.count()))
        self._depth += 1
        try:
            buffers = [self._blob(each) if self._in_file else bytearray(self._blob(each)) for each in names]
            variable, value = (unpickler := _Unpickler(self._blob(name), self, buffers)).load()
        except Exception as error:
            return failed(error)
        finally:
            self._depth -= 1
        self._unpicklers[name] = unpickler
        is_format_1_other = key > self.index.get("reached", key)
        if key not in self._exact and (self.for_replay or not is_format_1_other):
            self.taken_late.append(variable or self.index["late"][str(key)])
            self.late_parts[id(value)] = value
        if key in self._entangled:
            self.mark_broken(value, Missing("large data that shares parts with what the failing cell changed"))
        return value

    def _blob(self, name: str) -> memoryview:
        return self._archives[name].blob(name, verify=not self._in_file)


def is_stand_in(tensor: Tensor) -> bool:
    """Says whether a tensor holds `zeros` in place of data that was not copied."""
    return torch_internals.has_storage(tensor) and hasattr(tensor.untyped_storage(), "_cudadoc_zeros")


def zeros(size: int) -> UntypedStorage:
    """Makes a storage of zeros that takes no memory, since pages that were never written all share one page."""
    if hasattr(mmap, "MAP_PRIVATE"):
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_DENYWRITE") else 0)
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    else:  # Windows counts an anonymous mapping against its limit on memory, but not that of a file
        with tempfile.TemporaryFile() as file:
            file.truncate(max(size, 1))
            pages = mmap.mmap(file.fileno(), 0)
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
            return Missing(f"{module}.{name}, which cannot be imported")
