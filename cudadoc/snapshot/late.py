"""After a failure, writes the host data that was too large to copy before the cell, or needs its own hooks.

Hooks may change their objects and the user's files, so they run only in a forked child that the system contains.
"""

import contextlib
import copy
import itertools
import math
import os
import pickle
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from ..program.objects.peek import is_a
from ..sandbox import forked
from ..support import faults, torch_internals, warning_filter
from . import quiet, rebuild, reducers
from .archive import IndexTables, OverLimit, Stopped, Writer
from .digest import Budget, DigestWalk, outline
from .kinds import ClassTraits, traits_of
from .memory_blocks import host_bytes, host_checksum
from .pickler import Pickler, bounded_recursion
from .reducers import LOADER, Recipe
from .references import HOST, Deferred, Snapshot, Stored, TensorRow

_SEARCHED = 2_000_000  # references, in each variable
_SHARED_BELOW = 200_000  # objects: of a larger pickle, the containers are not shared with later ones
_OWN_BLOB_FROM = 2**16
_GRACE_SECONDS = 10  # for the last object, before the child that writes it is ended
_ATTEMPTS, _KEYS_FOR_EACH = 10, 10**8  # a hook that crashes the child costs one attempt
_SHAREABLE = (list, dict, set)
_Item = Stored | Deferred


class LateWriter:
    """Adds a snapshot's late data to a file, apart from the blobs that an earlier file has `written`.

    `variables` are the values now, and keys are given from `first_key` on.
    """

    def __init__(
        self, early: Snapshot, variables: Mapping[str, Any], first_key: int, deadline: float, written: Collection[str]
    ) -> None:
        self.snapshot, self._variables, self.deadline, self._written = early, variables, deadline, set(written)
        self.added = Snapshot(early.namespace, early.submodules, first_key)  # what the late pickles refer to
        self.runs_hooks = forked.can_contain()
        self.found: dict[int, Any] = {}  # by id(), the late objects that still exist
        self.owners: dict[tuple[int, int], Any] = {}  # by address and size, the same for late memory
        self.places: dict[int, tuple[int, int]] = {}  # by id(): the late pickle with a container, and its place in it
        self.needed: dict[Stored, None] = {}  # memory that the last pickle refers to
        self._left_out = early.left_out()
        self._unchanged: set[int] = set()  # id() of objects that are as the early pickle has them
        self._alive: list[Pickler] = []

    def write(self, writer: Writer, items: Sequence[_Item], extra: Mapping[str, object]) -> None:
        """Writes the stream `extra` and the `items`, until the time is up or the disk is full. Raises Stopped.

        When a hook crashes the child, another child goes on without that object.
        """
        for _ in range(_ATTEMPTS):
            if not (items or extra):
                return
            items, extra = self._attempt(writer, items, extra), {}
            self._written.update(writer.tables.blobs)
            self.added.count += _KEYS_FOR_EACH

    def _attempt(self, writer: Writer, items: Sequence[_Item], extra: Mapping[str, object]) -> Sequence[_Item]:
        """Writes in a child, whose work counts only once it is reported. Returns the items after one that ended it."""

        def work(_: object) -> Generator[tuple[int, IndexTables], None, None]:
            self.writer = copy.copy(writer)  # of the same file, but its tables hold only what is not yet reported
            self.writer.tables = IndexTables(tensors=self.added.tensors)
            try:
                with quiet.unnoticed(uses_gpu=False), warning_filter.ignoring():
                    for _ in self._steps(items, extra):
                        self.writer.file.flush()
                        yield self.writer.size, self.writer.tables
                        self.writer.tables = IndexTables()
                        self.added.tensors = self.writer.tables.tensors
            except (OSError, OverLimit) as error:
                faults.note("writing late data", error)

        writer.file.flush()
        size, terms = writer.size, forked.Terms(self.deadline + _GRACE_SECONDS, writer.stop, (), [writer.file.fileno()])
        reported, has_crashed = 0, False
        try:
            with contextlib.closing(forked.stream(work, terms) if self.runs_hooks else work(None)) as steps:
                for reported, (size, tables) in enumerate(steps, 1):  # noqa: B007
                    writer.tables.update(tables)
        except forked.CutShort as ending:
            if ending.state == "cancelled":
                raise Stopped from None
            faults.note("writing late data", ending)
            has_crashed = time.monotonic() < self.deadline
        writer.file.seek(0, os.SEEK_END)  # the child has moved the position, which a buffered file must learn
        writer.cut(size)
        return items[reported:] if has_crashed and reported else ()  # the first report comes before any item

    def _steps(self, items: Sequence[_Item], extra: Mapping[str, object]) -> Iterator[None]:
        """Compares with the digests before any hook runs, and then writes. It pauses whenever a part is whole."""
        self._find_late_data()
        kept = (name for name, value in self._variables.items() if self.snapshot.identities.get(name) == id(value))
        self.writer.tables.same.update(name for name in kept if self.is_unchanged(self._variables[name]))
        proven = {item for item in items if isinstance(item, Deferred) and self._has_same_digest(item)}
        if extra:
            self._write_extra(extra)
        yield
        for item in itertools.takewhile(lambda _: time.monotonic() < self.deadline, items):
            if isinstance(item, Stored):
                self._write_memory(item)
            elif item.identity in self.found:
                self._write_object(item, item in proven)
            yield

    def _find_late_data(self) -> None:
        """Searches the variables for the late objects and memory, of which the snapshot has only the identities."""
        search = DigestWalk(Budget(0), self._left_out)
        for value in self._variables.values():
            search.budget.references = _SEARCHED
            search.of(value)
        self.owners = search.blocks
        for identity, late in self.snapshot.late.items():
            if id(type(search.seen.get(identity))) == late.kind:
                self.found[identity] = search.seen[identity]

    def is_unchanged(self, value: object) -> bool:
        """Says whether an object is known to be as it was before the cell, apart from its late parts."""
        if id(value) in self.snapshot.outlines and id(value) not in self._unchanged:
            self._compare(outline(value, self._left_out), self.snapshot.outlines[id(value)])
        return id(value) in self._unchanged

    def _has_same_digest(self, late: Deferred) -> bool:
        if late.digest is None or late.identity not in self.found:
            return False
        return self._compare(DigestWalk(Budget(_SEARCHED, 2**30)).of(self.found[late.identity]), late.digest)

    def _compare(self, walked: DigestWalk, digest: int) -> bool:
        if is_same := walked.whole_digest == digest:
            self._unchanged.update(walked.seen)
        return is_same

    def _write_memory(self, stored: Stored) -> None:
        """Writes host memory that was not copied, unless it has been freed or resized."""
        place, owner = (stored.address, stored.size), stored.source
        if owner is None:
            owner = torch_internals.storage_from_weak(stored.weak.cdata) if stored.weak else self.owners.get(place)
        is_resized = type(owner) is UntypedStorage and (owner.data_ptr(), owner.nbytes()) != place
        if owner is None or is_resized or stored.blob in self._written:
            return
        with contextlib.suppress(OverLimit):
            self.writer.add(stored.blob, host_bytes(*place))
            self._written.add(stored.blob)
            if stored.checksum is not None and stored.checksum == host_checksum(*place):
                self.writer.tables.exact.add(stored.key)

    def _write_object(self, late: Deferred, proven: bool) -> None:
        """Pickles a late object, which is `proven` if it is unchanged. Large buffers go straight to the file."""
        writer, start, value = self.writer, self.writer.size, self.found[late.identity]
        buffers: list[pickle.PickleBuffer] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := memoryview(buffer).nbytes < _OWN_BLOB_FROM):
                buffers.append(buffer)
            return is_small

        pickler = _LatePickler(self, value, proven, in_band)
        try:
            with writer.blob(late.blob), bounded_recursion():
                pickler.add(late.variable, value, late.reached, named=False)  # so that equal data gives an equal blob
            for number, buffer in enumerate(buffers):
                writer.add(f"{late.blob} buffer {number}", buffer.raw())
        except (OSError, Stopped):
            raise
        except (OverLimit, Exception) as error:
            faults.note(f"pickling {late.variable}", error)
            writer.cut(start)
            return
        self._alive.append(pickler)
        for identity, (place, part) in pickler.memo.copy().items() if pickler.objects < _SHARED_BELOW else ():
            if type(part) in _SHAREABLE:
                self.places.setdefault(identity, (late.key, place))
        self._write_needed()
        if proven:
            writer.tables.exact.add(late.key)
        if pickler.entangled:
            writer.tables.entangled.add(late.key)

    def _write_extra(self, extra: Mapping[str, object]) -> None:
        """Pickles these values as they are now, with the variables that their functions read and the cell did not."""
        pickler = _LatePickler(self, None, False, None)
        self._alive.append(pickler)
        waiting, names = dict(extra), []
        with self.writer.blob("extra"), bounded_recursion():
            while waiting:
                for name, value in waiting.items():
                    pickler.add(name, value, True)
                    names.append(name)
                lacking = pickler.globals_read - {*names, *self.snapshot.streams["reached"]["names"]}
                waiting = {name: self._variables[name] for name in sorted(lacking) if name in self._variables}
        self._write_needed()
        self.writer.tables.streams["extra"] = {"names": names, "skipped": {}}

    def _write_needed(self) -> None:
        needed, self.needed = self.needed, {}
        self.writer.tables.add_storages(needed)
        for stored in needed:
            if stored.device == HOST and stored.data is None:
                self._write_memory(stored)


class _LatePickler(Pickler):
    """Pickles the late object `root`, or with None the stream `extra`. It leaves nothing for later.

    An object that the early pickle has too becomes that same object, if it is known to be unchanged.
    A list, dict or set is shared by the persistent id (the key of a late pickle or 0, its place in the memo, a copy).
    """

    max_objects = math.inf

    def __init__(self, owner: LateWriter, root: object, proven: bool, in_band: Any) -> None:
        super().__init__(owner.writer, owner.added, owner.deadline, in_band)
        self._owner, self._early, self._root, self._proven = owner, owner.snapshot, root, proven
        self._shared: dict[int, tuple[int, int, Any]] = {}
        self.entangled = False  # it holds something of which the early pickle has another, older state

    def _is_shared(self, value: object) -> bool:
        """Says whether the early pickle's object with this id() can stand for `value`."""
        if id(value) not in self._early.known:
            return False
        is_shared = id(value) in self._owner.found or self._owner.is_unchanged(value)
        self.entangled |= not is_shared
        return is_shared

    def _container_id(self, value: Any) -> Any:
        identity, owner = id(value), self._owner
        if value is self._early.namespace:
            return "namespace"
        if value is self._root:
            return None
        if identity in owner.found and self._root is not None:
            return self._early.late[identity].key
        if identity not in self._shared and type(value) in _SHAREABLE:
            if identity in self._early.places and self._is_shared(value):
                self._shared[identity] = 0, self._early.places[identity], value.copy()
            elif identity in owner.places:
                self._shared[identity] = *owner.places[identity], value.copy()
        return self._shared.get(identity)

    def _late_key(self, value: object) -> None:
        return None

    def _is_weakly_known(self, value: object) -> bool:
        return (weak := self._early.weak.get(id(value))) is not None and weak() is value

    def _recipe(self, value: Any, traits: ClassTraits) -> Recipe | str | None:
        is_known_to_extra = self._root is None and self._is_weakly_known(value)
        if is_known_to_extra and (number := self._early.keys[id(value)]) <= self._early.reached_count:
            return Recipe(rebuild.earlier, (LOADER, number))
        return super()._recipe(value, traits)

    def _number(self, value: Any) -> int:
        if is_a(value, Tensor):
            return self._known_row(value) or super()._number(value)
        if id(value) not in self._snapshot.keys and id(value) in self._early.keys:
            is_known_code = traits_of(type(value)).method == "code" and self._is_weakly_known(value)
            if is_known_code or self._is_shared(value):
                return self._early.keys[id(value)]
        return super()._number(value)

    def _known_row(self, tensor: Tensor) -> int | None:
        key = self._early.keys.get(id(tensor))
        if id(tensor) in self._snapshot.keys or key not in self._early.tensors:
            return super()._known_row(tensor)
        plain, row = reducers.plain_view(tensor), TensorRow(*self._early.tensors[key])
        if not plain.is_cuda:
            return key if self._is_shared(tensor) else None
        stored = self._early.storages.get(torch_internals.storage_identity(plain.untyped_storage()))
        if row[:5] != (stored and stored.key, plain.dtype, plain.storage_offset(), plain.shape, plain.stride()):
            return None
        self.entangled |= not self._proven
        return key

    def _register(self, identity: int, new: Stored) -> Stored:
        new.late = False  # it is written with the object that holds it
        early = self._early.storages.get(identity)
        stored = early if early and self._is_same_memory(early, new) else super()._register(identity, new)
        self._owner.needed[stored] = None
        return stored

    def _is_same_memory(self, early: Stored, now: Stored) -> bool:
        """Says whether the snapshot's entry can stand for this memory, and notes if that mixes two moments."""
        if (place := (now.address, now.size)) != (early.address, early.size):
            return False
        if early.late:
            self._owner.owners[place] = now.source
        elif early.device != HOST:
            self.entangled |= not self._proven
        elif early.data != bytes(host_bytes(*place)):
            self.entangled = True
            return False
        return True

    def _by_hooks(self, value: Any) -> Recipe | str:
        if not self._owner.runs_hooks:
            return reducers.lacking(f"an object of type {type(value).__qualname__}, which only its own code can save")
        if is_a(value, Tensor) and not reducers.is_wrapper(value):
            return reducers.of_rare_tensor(value)
        return reducers.own_recipe(value)

    def _if_large(self, value: object, size: int) -> None:
        if traits_of(type(value)).method == "stateful":
            self._owner.writer.require_room(size)  # before its recipe copies it
