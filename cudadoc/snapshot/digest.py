"""Walks an object without running its code, and sums up what it holds. Two equal digests show that it is unchanged."""

import gc
import itertools
import operator
import pickle
import types
import zlib
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..program.adapters import pandas, transformers
from ..program.objects.peek import attributes, is_a, module_of, package_of, slots
from ..program.objects.sizes import CONTAINERS, LARGE
from ..support import faults, torch_internals
from . import reducers
from .kinds import CACHED_FUNCTION, traits_of
from .memory_blocks import address_of, block_of, host_checksum

ATOMS = frozenset({int, float, bool, type(None), str, bytes})
EACH_OUTLINE = 30_000  # references
_SEQUENCES = frozenset({list, tuple, set, frozenset})


@dataclass
class Budget:
    """How many references walks may still follow, and how many bytes they may still read."""

    references: float
    bytes: float = 0


@dataclass(eq=False)
class DigestWalk:
    """One walk, with what it found. Objects (by id()) and memory (by address and size) in `left_out` are not read."""

    budget: Budget
    left_out: Container[object] = ()
    until_gpu: bool = False  # what the GPU holds cannot be compared after a failure
    until_model: bool = False
    digest: int = 0
    complete: bool = True  # every object was reached
    skipped_memory: bool = False  # the byte budget ran out, so some memory was not hashed
    opaque: bool = False  # some object has state that cannot be seen
    has_model: bool = False
    only_data: bool = True  # it met nothing but numbers, text and built-in containers
    gpu: list[Tensor] = field(default_factory=list)
    seen: dict[int, Any] = field(default_factory=dict)  # by id(), apart from atoms and immutable values
    blocks: dict[tuple[int, int], Any] = field(default_factory=dict)  # the owners of the memory that was left out

    @property
    def whole_digest(self) -> int | None:
        """Returns the digest, unless the budget ran out."""
        return self.digest if self.complete and not self.skipped_memory and not (self.until_gpu and self.gpu) else None

    def of(self, root: object) -> "DigestWalk":
        level = [root]
        try:
            while level and not ((self.until_gpu and self.gpu) or (self.until_model and self.has_model)):
                level = self._next_level(level)
            self.complete &= not level
        except Exception as error:  # a thread changed it, or it is a tensor that refuses to be read
            faults.note("taking a digest", error)
            self.complete, self.opaque = False, True
        return self

    def _next_level(self, level: list[Any]) -> list[Any]:
        is_atom = list(map(ATOMS.__contains__, classes := list(map(type, level))))
        atoms = tuple(itertools.compress(level, is_atom))
        others = list(itertools.compress(level, map(operator.not_, is_atom)))
        stamps: list[Any] = [atoms, atoms.count(-1), *map(id, classes), *map(id, others)]  # hash(-1) is hash(-2)
        following: list[Any] = []
        seen, left_out, room = self.seen, self.left_out, self.budget.references
        if left_out:  # a long text can be late
            seen.update({id(atom): atom for atom in atoms if id(atom) in left_out})
        for value in others:
            if (identity := id(value)) in seen:
                continue
            seen[identity] = value
            if identity in left_out:
                continue
            cls, before = type(value), len(following)
            self.has_model |= self.until_model and issubclass(cls, (torch.nn.Module, torch.optim.Optimizer))
            if before >= room or ((cls is dict or cls in _SEQUENCES) and before + len(value) > room):
                self.complete = False
            elif cls in _SEQUENCES:
                following += value
            elif cls is dict:
                following += value
                following += value.values()
            else:
                self.only_data = False
                following += self._parts(value, stamps, room - before)
            stamps.append(len(following) - before)
        self.budget.references -= len(following)
        self.digest = hash((self.digest, *stamps))
        return following

    def _parts(self, value: Any, stamps: list[Any], room: float) -> list[Any]:
        """Lists the parts of an object that outlive this walk, since identities count. Other state goes to `stamps`."""
        method, base, _ = traits_of(cls := type(value))
        match method:
            case "plain" | "attributes_or_hooks":
                length = base.__len__(value) if issubclass(base, CONTAINERS) else 0
                self.complete &= length <= room
                elements = [*base.__iter__(value)] if 0 < length <= room else []
                return _attributes(value) + elements + ([*dict.values(value)] if elements and is_a(value, dict) else [])
            case "tensor":
                return self._of_tensor(value, stamps)
            case "array":
                return self._of_array(value, stamps, room)
            case "table":
                layout, parts = pandas.table_parts(value)
                stamps.append(layout)
                return parts
            case "holder":
                stamps.append(operator.length_hint(value) if cls.__name__.endswith("_iterator") else 0)
                caches = {id(attributes(value)), *(id(attributes(value).get(name)) for name in pandas.CACHES)}
                return _attributes(value) + [part for part in gc.get_referents(value) if id(part) not in caches]
            case "stateful":
                if self._can_read(reducers.size_of_state(value)):
                    stamps.append(zlib.crc32(pickle.dumps(value, 5)))
                return []
            case "code":
                return _of_code(value)
            case "special":  # its recipe holds its state, as bytes, or else its parts
                recipe = reducers.of_special(value)
                parts = [] if isinstance(recipe, str) else [*recipe.arguments, *(recipe.state or ())]
                return parts[:1] if cls is CACHED_FUNCTION else parts  # its settings are a new dict each time
            case "hooks_only":
                stamps.append(stamp := transformers.tokenizer_stamp(value))
                is_enum_in_c = "__entries" in vars(cls)  # as pybind11 makes them
                self.opaque |= stamp is None and base is not object and not is_enum_in_c
                return _attributes(value)
            case "unsavable" | "file":
                self.opaque |= cls.__name__ != "_abc_data"
        del self.seen[id(value)]
        return []

    def _can_read(self, size: int) -> bool:
        fits = size <= self.budget.bytes
        self.budget.bytes -= size if fits else 0
        self.skipped_memory |= not fits
        return fits

    def _read(self, owner: object, address: int, size: int, stamps: list[Any]) -> None:
        """Stamps a block of host memory with its checksum, unless it is left out or over the budget."""
        stamps += (address, size)
        if (address, size) in self.left_out:
            self.blocks[address, size] = owner
        elif self._can_read(size):
            stamps.append(host_checksum(address, size))

    def _of_tensor(self, tensor: Any, stamps: list[Any]) -> list[Any]:
        if torch.nn.parameter.is_lazy(tensor) or reducers.is_wrapper(tensor):
            return _attributes(tensor)
        plain = reducers.plain_view(tensor)
        if plain.is_cuda:
            self.gpu.append(tensor)
        if reducers.is_paged(tensor) or plain.is_nested:
            self.opaque = True
            return []
        for part in reducers.sparse_parts(plain) or [plain]:
            storage = part.untyped_storage()
            stamps += (part.shape, part.stride(), part.storage_offset(), part.dtype)
            if part.is_cpu:
                self._read(storage, storage.data_ptr(), storage.nbytes(), stamps)
            else:
                stamps.append(torch_internals.storage_identity(storage))
        requires_grad, _, gradient, hooks = reducers.autograd_state(tensor)
        stamps.append(requires_grad)
        return [gradient, *hooks, *_attributes(tensor)]

    def _of_array(self, array: Any, stamps: list[Any], room: float) -> list[Any]:
        stamps += (array.shape, array.strides, array.dtype, address_of(array))
        if array.dtype.hasobject:
            self.opaque |= array.dtype.kind != "O"
            self.complete &= array.size <= room
            return array.ravel().tolist() if array.dtype.kind == "O" and array.size <= room else []
        block = block_of(array)
        if reducers.is_mapped_file(block.root):
            return []  # it is compared when it is opened again
        if not block.foreign or (block.address, block.size) in self.left_out:
            self._read(block.root, block.address, block.size, stamps)
        elif block.root.flags.writeable:
            self.skipped_memory = True
        return []


def _of_code(value: Any) -> list[Any]:
    if type(value) is types.FunctionType and not reducers.import_path(value):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *_attributes(value)]
    if is_a(value, type) and module_of(value) == "__main__":
        return [member for name, member in vars(value).items() if not name.startswith("__")]
    return []


def outline(value: object, left_out: Container[object]) -> DigestWalk:
    """Takes the digest of a value on the host, without its late parts."""
    return DigestWalk(Budget(EACH_OUTLINE, 64 * LARGE), left_out, until_gpu=True).of(value)


def _attributes(value: object) -> list[Any]:
    own = attributes(value)
    if traits_of(type(value)).has_slots:
        own = own | slots(value)
    if package_of(type(value)) == "pandas":
        own = {name: part for name, part in own.items() if name not in pandas.CACHES}
    return [*own, *own.values()]
