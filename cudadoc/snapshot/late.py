"""After a failure, writes the host data that was too large to copy before the cell, or needs its own hooks.

Hooks may change their objects and the user's files, so they run only in a forked child that the system contains.
"""

from __future__ import annotations

import itertools
import math
import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..program.objects.peek import is_a
from ..support import faults, torch_internals
from . import rebuild, reducers
from .archive import Full, Stopped, Writer
from .digest import Budget, DigestWalk
from .host_data import outline
from .kinds import Kind, kind_of
from .memory_blocks import ArrayBlock, host_bytes, host_checksum
from .pickler import Pickler, TooMuch, bounded_recursion
from .reducers import LOADER, Recipe
from .references import HOST, CopyPriority, Deferred, Interest, References, Stored, TensorRow
from .take import Snapshot

_SEARCHED = 2_000_000  # references, in each variable
_SHARED_BELOW = 200_000  # objects: of a larger pickle, the containers are not shared with later ones
_OWN_BLOB_FROM = 2**16


@dataclass
class Progress:
    """What has been added to the file. It counts only once it is reported, since a hook may crash the process."""

    size: int
    blobs: dict[str, list[Any]] = field(default_factory=dict)
    storages: list[Stored] = field(default_factory=list)
    tensors: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    viewed: list[int] = field(default_factory=list)
    exact: list[int] = field(default_factory=list)  # keys of late data that is as it was before the cell
    entangled: list[int] = field(default_factory=list)  # it holds something of which there is another, earlier copy
    same: list[str] = field(default_factory=list)  # variables that are unchanged, apart from their late data
    extra: dict[str, Any] | None = None  # the listing of that stream
    trying: str | None = None  # the blob that comes next. If nothing follows, its hooks have ended the process


class LateWriter:
    """Keys are given from `first_key` on. `variables` are the values now."""

    def __init__(
        self, snapshot: Snapshot, namespace: dict[str, Any], variables: Mapping[str, Any], first_key: int, hooks: bool
    ) -> None:
        self.snapshot, self.namespace, self._variables, self.hooks = snapshot, namespace, variables, hooks
        self.early, self.references = snapshot.references, References(count=first_key)
        self._left_out = self.early.left_out()
        self.found: dict[int, Any] = {}  # by id(), the late objects that still exist
        self.owners: dict[tuple[int, int], Any] = {}  # by address and size, the same for late memory
        self.unchanged: set[int] = set()  # id() of objects that are as the early pickle has them
        self.places: dict[int, tuple[int, int, Any]] = {}  # by id(): the late pickle with a container, and its place
        self.needed: list[Stored] = []  # memory that the last pickle refers to
        self._alive: list[object] = []
        self._viewed: list[int] = []
        self._reported = 0, 0

    def write(
        self, writer: Writer, deadline: float, written: set[str], reached_only: bool, extra: Mapping[str, object]
    ) -> Iterator[Progress]:
        self._reported = len(writer.blobs), 0
        yield self._progress(writer, same=self._compare_variables())
        interest = Interest.REACHED if reached_only else Interest.IDLE
        blocks = [each for each in self.early.storages.values() if each.late and each.interest <= interest]
        objects = [each for each in self.early.late.values() if each.interest <= interest]
        proven = {late.key for late in objects if self._is_unchanged(late)}
        blocks.sort(key=lambda stored: stored.size)
        if extra:
            yield self._write_extra(writer, extra, deadline, written)
        items: list[Stored | Deferred] = [*blocks, *objects]
        for item in sorted(items, key=lambda each: each.interest != Interest.REACHED):
            if time.monotonic() > deadline:
                return
            if isinstance(item, Stored):
                if f"storage {item.key}" not in written:
                    yield self._progress(writer, exact=self._write_memory(writer, item))
            elif f"late {item.key}" not in written and item.identity in self.found:
                yield self._progress(writer, trying=f"late {item.key}")
                yield self._write_object(writer, item, item.key in proven, deadline, written)

    def is_as_before(self, value: object) -> bool:
        if (digest := self.snapshot.outlines.roots.get(id(value))) is not None and id(value) not in self.unchanged:
            self._accept(outline(value, self._left_out), digest)
        return id(value) in self.unchanged

    def _accept(self, walked: DigestWalk, digest: int | None) -> bool:
        if is_same := walked.complete and not walked.unread and walked.digest == digest:
            self.unchanged.update(walked.seen)
        return is_same

    def _compare_variables(self) -> list[str]:
        search = DigestWalk(Budget(0), self._left_out)
        for value in self._variables.values():
            search.budget.references = _SEARCHED
            search.of(value)
        lates = self.early.late.values()
        self.found = {
            late.identity: search.seen[late.identity]
            for late in lates
            if id(type(search.seen.get(late.identity))) == late.kind
        }
        self.owners = search.blocks
        digests = self.snapshot.outlines.digests.items()
        present = [(name, digest) for name, digest in digests if name in self._variables]
        return [
            name for name, digest in present if self._accept(outline(self._variables[name], self._left_out), digest)
        ]

    def _is_unchanged(self, late: Deferred) -> bool:
        if late.digest is None or late.identity not in self.found:
            return False
        return self._accept(DigestWalk(Budget(_SEARCHED, 2**30)).of(self.found[late.identity]), late.digest)

    def _write_memory(self, writer: Writer, stored: Stored) -> list[int]:
        """Returns its key if it is known to be unchanged."""
        name, owner = f"storage {stored.key}", stored.source
        if owner is None:
            owner = (
                torch_internals.storage_from_weak(stored.weak.cdata)
                if stored.weak
                else self.owners.get((stored.address, stored.size))
            )
        is_resized = type(owner) is UntypedStorage and (owner.data_ptr(), owner.nbytes()) != (
            stored.address,
            stored.size,
        )
        if owner is None or is_resized or name in writer.blobs:
            return []
        try:
            writer.add(name, host_bytes(stored.address, stored.size))
        except Full:
            return []
        is_same = stored.checksum is not None and stored.checksum == host_checksum(stored.address, stored.size)
        return [stored.key] if is_same else []

    def _write_object(
        self, writer: Writer, late: Deferred, proven: bool, deadline: float, written: set[str]
    ) -> Progress:
        """Arrays go straight to the file, and are never copied in memory."""
        start, name, value = writer.size, f"late {late.key}", self.found[late.identity]
        buffers: list[pickle.PickleBuffer] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_small := memoryview(buffer).nbytes < _OWN_BLOB_FROM:
                return is_small
            buffers.append(buffer)
            return False

        pickler = _LatePickler(self, writer, deadline, value, proven, in_band)
        try:
            with writer.blob(name), bounded_recursion():
                pickler.add(late.variable, value, late.interest, named=False)  # so that equal data gives an equal blob
            for number, buffer in enumerate(buffers):
                writer.add(f"{name} buffer {number}", buffer.raw())
        except (OSError, Stopped):
            raise
        except (Full, TooMuch, Exception) as error:
            faults.note(f"pickling {late.variable}", error)
            writer.cut(start)
            return self._progress(writer)
        self._alive.append(pickler)
        if pickler.objects < _SHARED_BELOW:
            memo = pickler.memo.copy().items()
            self.places = {
                identity: (late.key, place, part) for identity, (place, part) in memo if type(part) in (list, dict, set)
            } | self.places
        exact = self._write_needed(writer, written) + ([late.key] if proven else [])
        return self._progress(writer, exact=exact, entangled=[late.key] if pickler.entangled else [])

    def _write_extra(self, writer: Writer, extra: Mapping[str, object], deadline: float, written: set[str]) -> Progress:
        """With the variables that their functions read, unless those were reached."""
        pickler = _LatePickler(self, writer, deadline, None, False, None)
        self._alive.append(pickler)
        waiting, names = dict(extra), []
        with writer.blob("extra"), bounded_recursion():
            while waiting:
                for name, value in waiting.items():
                    pickler.add(name, value, Interest.REACHED)
                    names.append(name)
                lacking = pickler.globals_read - {*names, *self.snapshot.streams["reached"]["names"]}
                waiting = {name: self._variables[name] for name in sorted(lacking) if name in self._variables}
        return self._progress(writer, exact=self._write_needed(writer, written), extra={"names": names, "skipped": {}})

    def _write_needed(self, writer: Writer, written: set[str]) -> list[int]:
        needed, self.needed = dict.fromkeys(self.needed), []
        self._viewed += [stored.key for stored in needed if stored.viewed]
        unwritten = [each for each in needed if each.data is None and f"storage {each.key}" not in written]
        return [key for stored in unwritten for key in self._write_memory(writer, stored)]

    def _progress(self, writer: Writer, **facts: Any) -> Progress:
        writer.file.flush()
        (blobs, last_key), references = self._reported, self.references
        self._reported = len(writer.blobs), references.count
        new_blobs = dict(itertools.islice(reversed(writer.blobs.items()), len(writer.blobs) - blobs))
        storages = itertools.takewhile(lambda each: each.key > last_key, reversed(references.storages.values()))
        plain = [
            Stored(each.key, 0, each.size, each.device, each.priority, each.variable, each.interest, None)
            for each in storages
        ]
        tensors = dict(itertools.takewhile(lambda row: row[0] > last_key, reversed(references.tensors.items())))
        viewed, self._viewed = self._viewed, []
        return Progress(writer.size, new_blobs, plain, tensors, viewed, **facts)


class _LatePickler(Pickler):
    """An object that the early pickle has too becomes that same object, if it is known to be unchanged.

    A list, dict or set is shared by the persistent id (the key of a late pickle or 0, its place in the memo, a copy).
    """

    def __init__(
        self, owner: LateWriter, writer: Writer, deadline: float, root: object, proven: bool, in_band: Any
    ) -> None:
        super().__init__(writer.write, owner.namespace, owner.references, owner.snapshot.submodules, deadline, in_band)
        self._owner, self._early, self._writer, self._root, self._proven = owner, owner.early, writer, root, proven
        self._max_objects = self._max_bytes = math.inf
        self._shared: dict[int, tuple[int, int, Any]] = {}
        self.entangled = False

    @property
    def objects(self) -> int:
        return self._objects

    def _is_shared(self, value: object) -> bool:
        """For something whose id() the early pickle knows."""
        if id(value) not in self._owner.snapshot.outlines.known:
            return False
        if is_shared := id(value) in self._owner.found or self._owner.is_as_before(value):
            return is_shared
        self.entangled = True
        return False

    def _container_id(self, value: Any) -> Any:
        identity, owner = id(value), self._owner
        if value is self._namespace:
            return "namespace"
        if value is self._root:
            return None
        if identity in owner.found and self._root is not None:
            return self._early.late[identity].key
        if identity not in self._shared and type(value) in (list, dict, set):
            if identity in owner.snapshot.outlines.places and self._is_shared(value):
                self._shared[identity] = 0, owner.snapshot.outlines.places[identity], value.copy()
            elif identity in owner.places:
                self._shared[identity] = *owner.places[identity][:2], value.copy()
        return self._shared.get(identity)

    def _late_key(self, value: object) -> None:
        return None

    def _is_weakly_known(self, value: object) -> bool:
        return (weak := self._early.weak.get(id(value))) is not None and weak() is value

    def _recipe(self, value: Any, kind: Kind) -> Recipe | str | None:
        is_extra = self._root is None
        if (
            is_extra
            and self._is_weakly_known(value)
            and (number := self._early.keys[id(value)]) <= self._owner.snapshot.reached_count
        ):
            return Recipe(rebuild.earlier, (LOADER, number))
        return super()._recipe(value, kind)

    def _number(self, value: Any) -> int:
        if id(value) not in self._references.keys and id(value) in self._early.keys:
            is_known_code = kind_of(type(value)).way == "code" and self._is_weakly_known(value)
            if is_known_code or (not is_a(value, Tensor) and self._is_shared(value)):
                return self._early.keys[id(value)]
        if is_a(value, Tensor) and (row := self._known_row(value)):
            return row
        return super()._number(value)

    def _known_row(self, tensor: Tensor) -> int | None:
        if (key := super()._known_row(tensor)) or (key := self._early.keys.get(id(tensor))) not in self._early.tensors:
            return super()._known_row(tensor)
        plain, row = reducers.plain_view(tensor), TensorRow(*self._early.tensors[key])
        if not plain.is_cuda:
            return key if self._is_shared(tensor) else None
        stored = self._early.storages.get(torch_internals.storage_identity(plain.untyped_storage()))
        if row[:5] != (stored and stored.key, plain.dtype, plain.storage_offset(), plain.shape, plain.stride()):
            return None
        self.entangled |= not self._proven
        return key

    def _stored(self, storage: Any, device: int, priority: CopyPriority) -> Stored:
        early = self._early.storages.get(torch_internals.storage_identity(storage))
        early = self._early_memory(early, storage, storage.data_ptr(), storage.nbytes())
        return self._needed(early or super()._stored(storage, device, priority))

    def _stored_array(self, block: ArrayBlock) -> Stored:
        early = self._early.storages.get(id(block.root))
        early = self._early_memory(early, block.root, block.address, block.size)
        return self._needed(early or super()._stored_array(block))

    def _early_memory(self, stored: Stored | None, owner: object, address: int, size: int) -> Stored | None:
        if stored is None or (stored.address, stored.size) != (address, size):
            return None
        if stored.late:
            self._owner.owners[address, size] = owner
        elif stored.device != HOST:
            self.entangled |= not self._proven
        elif stored.data != bytes(host_bytes(address, size)):
            self.entangled = True
            return None
        return stored

    def _needed(self, stored: Stored) -> Stored:
        if stored.device == HOST:
            self._owner.needed.append(stored)
        return stored

    def _by_hooks(self, value: Any) -> Recipe | str:
        if not self._owner.hooks:
            return reducers.lacking(f"an object of type {type(value).__qualname__}, which only its own code can save")
        if is_a(value, torch.Tensor) and not reducers.is_wrapper(value):
            return reducers.of_rare_tensor(value)
        return reducers.own_recipe(value)

    def _if_large(self, value: object, size: int) -> None:
        if kind_of(type(value)).way == "stateful" and self._writer.size + size > self._writer.limit:
            raise Full  # before its recipe copies it
