"""The data of a snapshot: its pickles, and what they refer to but do not contain."""

import enum
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .memory_blocks import host_bytes

HOST = -1  # in place of a GPU's number
NOT_COPIED = "GPU tensors that were not copied (too large, or too many)"


class CopyPriority(enum.IntEnum):
    """The order in which storages get memory."""

    INPUT = 0
    TRAINED = 1
    GRADIENT = 2
    FROZEN = 3


@dataclass(eq=False)
class HostCopy:
    """The mirror's copy of a stretch of GPU memory."""

    address: int
    weak: list[StorageWeakRef]  # to the first and the last storage in it
    checksum: int | None
    data: Tensor | None  # None once it has been given up

    @property
    def size(self) -> int:
        return 0 if (data := self.data) is None else len(data)


@dataclass(eq=False, slots=True)
class Stored:
    """The memory of a storage or of a NumPy array."""

    key: int
    source: Any  # the storage or the array. It is dropped before the cell runs, unless the cell may move it to the GPU
    address: int
    size: int
    device: int
    priority: CopyPriority
    variable: str  # the first one that holds it
    reached: bool  # the cell names that variable, or calls a function that does
    late: bool = False  # it is on the host and was not copied, so it is read after a failure
    copy: HostCopy | None = None  # of the GPU memory that it lies in
    data: bytes | None = None  # of small host memory
    checksum: int | None = None  # of late memory, before the cell
    weak: StorageWeakRef | None = None  # to a late storage
    viewed: bool = False  # an array that does not own this memory lies over it

    @property
    def blob(self) -> str:
        return f"storage {self.key}"

    def copied(self) -> Any:
        """Returns its bytes as the snapshot has them, or None if it has none."""
        if self.copy is None or (data := self.copy.data) is None:
            return self.data
        view = host_bytes(data.data_ptr() + self.address - self.copy.address, self.size)
        view.owner = data
        return view


@dataclass(eq=False)
class Deferred:
    """A late object: one that is large, or needs its own hooks. After a failure it is looked for by its identity."""

    key: int
    identity: int
    variable: str
    reached: bool
    value: Any  # dropped before the cell runs
    kind: int  # id() of its class
    digest: int | None = None  # before the cell

    @property
    def blob(self) -> str:
        return f"late {self.key}"


class TensorRow(NamedTuple):
    """The fields of a row of `Snapshot.tensors`. For speed, the rows themselves are plain tuples."""

    storage: int  # 0 on the meta device
    dtype: Any
    offset: int
    shape: Any
    stride: Any
    is_parameter: bool
    requires_grad: bool
    gradient: int  # its row, or 0
    had_graph: bool


@dataclass(eq=False, repr=False)
class Snapshot:
    """The variables at one moment. A pickler fills in what it leaves out, with keys and numbers from one `count`."""

    namespace: dict[str, Any]
    submodules: tuple[str, ...]  # those that cells have imported by a dotted name
    count: int = 0
    storages: dict[int, Stored] = field(default_factory=dict)  # by a storage's identity, or an array's id()
    tensors: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by key
    late: dict[int, Deferred] = field(default_factory=dict)  # by id()
    keys: dict[int, int] = field(default_factory=dict)  # by id(): a tensor's row, or another object's number
    weak: dict[int, weakref.ref[Any]] = field(default_factory=dict)  # by id(): classes, functions, datasets, loaders
    time: float = 0
    folder: str = ""
    switches: dict[str, Any] = field(default_factory=dict)  # torch's global settings
    identities: dict[str, int] = field(default_factory=dict)  # by name: id() of each variable's value
    data: bytes = b""  # the pickles of the reached variables, then of the others
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)  # their names, as a file's index lists them
    reached_count: int = 0  # no higher key belongs to a reached variable
    outlines: dict[int, int] = field(default_factory=dict)  # by id() of a value: its digest without its late parts
    known: set[int] = field(default_factory=set)  # id() of each object in an outline, or in a late object
    places: dict[int, int] = field(default_factory=dict)  # by id(): where the pickle's memo has a known container
    held: list[Stored] = field(default_factory=list)  # host storages that the cell may move to the GPU
    unsteady: list[str] = field(default_factory=list)  # variables that a thread changed meanwhile
    torn: list[int] = field(default_factory=list)  # likewise, the keys of storages

    def next_key(self) -> int:
        self.count += 1
        return self.count

    def defer(self, value: object, variable: str, reached: bool) -> int:
        """Leaves an object until a failure, and returns its key."""
        if id(value) not in self.late:
            self.late[id(value)] = Deferred(self.next_key(), id(value), variable, reached, value, id(type(value)))
        return self.late[id(value)].key

    def late_data(self) -> list[Stored | Deferred]:
        """Lists the late memory, the smallest first, and then the late objects. What the cell reaches leads."""
        blocks = sorted((stored for stored in self.storages.values() if stored.late), key=lambda stored: stored.size)
        data: list[Stored | Deferred] = [*blocks, *self.late.values()]
        return sorted(data, key=lambda each: not each.reached)

    def left_out(self) -> set[object]:
        """Returns what an outline leaves out: the id() of each late object, and the address and size of late memory."""
        return {*self.late, *((stored.address, stored.size) for stored in self.storages.values() if stored.late)}

    def release(self) -> None:
        """Lets go of the held storages. Call it when the cell has ended."""
        while self.held:
            self.held.pop().source = None
