"""What the pickles of one snapshot refer to but do not contain."""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ..support import torch_internals
from .memory_blocks import ArrayBlock, host_bytes
from .mirror import Copy

HOST = -1  # in place of a GPU's number


class CopyPriority(enum.IntEnum):
    """The order in which storages get memory."""

    INPUT = 0
    TRAINED = 1
    GRADIENT = 2
    FROZEN = 3


class Interest(enum.IntEnum):
    """How much is spent on a variable."""

    REACHED = 0  # the cell names it, or calls a function that does
    USED = 1  # an earlier cell did, or it was restored
    IDLE = 2


@dataclass(eq=False, slots=True)
class Stored:
    """The memory of a storage or of a NumPy array."""

    key: int
    address: int
    size: int
    device: int
    priority: CopyPriority
    variable: str  # the first one that reached it
    interest: Interest
    source: Any  # the storage or the array. It is dropped before the cell runs, unless the cell may move it to the GPU
    copy: Copy | None = None  # of the GPU memory that it lies in
    data: bytes | None = None  # of small host memory
    late: bool = False  # it is on the host and was not copied, so it is read after a failure
    checksum: int | None = None  # of late memory, before the cell
    weak: StorageWeakRef | None = None  # to a late storage
    viewed: bool = False  # an array that does not own this memory lies over it
    model: int = 0  # for frozen weights, id() of the outermost module that they were found in

    def copied(self) -> Any:
        """Gives its bytes as the snapshot has them, or None if it has none."""
        if self.data is not None:
            return self.data
        if self.copy is None or (data := self.copy.data) is None:
            return None
        view = host_bytes(data.data_ptr() + self.address - self.copy.address, self.size)
        view.owner = data
        return view

    @property
    def device_name(self) -> str:
        return "cpu" if self.device == HOST else f"cuda:{self.device}"


@dataclass(eq=False)
class Deferred:
    """Host data that is large, or needs its own hooks. After a failure it is looked for again by its identity."""

    key: int
    identity: int
    variable: str
    interest: Interest
    value: Any  # dropped before the cell runs
    kind: int  # id() of its class
    digest: int | None = None  # before the cell


class TensorRow(NamedTuple):
    """The fields of a row of `References.tensors`. For speed, the rows themselves are plain tuples."""

    storage: int  # 0 on the meta device
    dtype: Any
    offset: int
    shape: Any
    stride: Any
    is_parameter: bool
    requires_grad: bool
    gradient: int  # its row, or 0
    had_graph: bool


@dataclass
class References:
    storages: dict[int, Stored] = field(default_factory=dict)  # by a storage's identity, or an array's id()
    tensors: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by key
    late: dict[int, Deferred] = field(default_factory=dict)  # by id()
    keys: dict[int, int] = field(default_factory=dict)  # by id(): a tensor's row, or another object's number
    weak: dict[int, weakref.ref[Any]] = field(default_factory=dict)  # by id(): classes, functions, datasets, loaders
    count: int = 0

    def next_key(self) -> int:
        self.count += 1
        return self.count

    def of_storage(
        self, storage: UntypedStorage, device: int, priority: CopyPriority, variable: str, interest: Interest
    ) -> Stored:
        if (found := self.storages.get(identity := torch_internals.storage_identity(storage))) is None:
            self.count = key = self.count + 1
            found = Stored(key, storage.data_ptr(), storage.nbytes(), device, priority, variable, interest, storage)
            self.storages[identity] = found
        return found

    def of_array(self, block: ArrayBlock, variable: str, interest: Interest) -> Stored:
        if (found := self.storages.get(id(block.root))) is None:
            place = block.address, block.size, HOST
            found = Stored(self.next_key(), *place, CopyPriority.INPUT, variable, interest, block.root)
            found.late = block.foreign
            self.storages[id(block.root)] = found
        return found

    def defer(self, value: object, variable: str, interest: Interest) -> Deferred:
        if (found := self.late.get(id(value))) is None:
            found = Deferred(self.next_key(), id(value), variable, interest, value, id(type(value)))
            self.late[id(value)] = found
        return found

    def left_out(self) -> set[object]:
        """The id() of each late object and the address and size of all late memory, for a digest."""
        return {*self.late, *((stored.address, stored.size) for stored in self.storages.values() if stored.late)}
