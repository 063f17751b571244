"""Remembers the indices of each DataLoader's latest batches.

It listens where the main process draws indices from the sampler, so no batch, worker or random stream is touched.
It keeps no batch, and holds a dataset only while a stop's error lives, at most to the end of that cell.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...capture import errors
from ...capture.intercept import uncompiled
from ...program.adapters import fastai
from ...program.objects.peek import attributes, class_name, inherits, is_a
from ...support import faults, torch_internals
from .source import Source

_KEPT_BATCHES = 64  # a Trainer fetches all the batches of one accumulated step before it runs the first
_KEPT_EPOCHS = 8


class _AtStop(NamedTuple):
    source: Source | None
    batches: list[list[Any]]


class Epoch:
    """One iterator's way through a loader."""

    def __init__(self, iterator: Any) -> None:
        dataset, collate, batched, _, workers = torch_internals.loader_parts_of(iterator)
        fastai_loader = fastai.loader_behind(dataset)
        self.used = 0  # when it last drew a batch, by `_clock`
        self.failing: list[Any] | None = None  # the batch that is known to have held the bad value
        self.loader: Callable[[], Any] = _weak(fastai_loader)
        self._iterator = weakref.ref(iterator, functools.partial(_state.running.pop, id(iterator)))
        self._dataset, self._collate = _weak(dataset), _weak(collate)
        self._dataset_identity = id(dataset), class_name(dataset)
        self._batched, self.has_workers, self._is_fastai = bool(batched), workers > 0, fastai_loader is not None
        self._has_indices = not self._is_fastai and not is_a(dataset, IterableDataset)
        self._delivered: collections.deque[Any] = collections.deque(maxlen=_KEPT_BATCHES)
        self._pending: dict[int, Any] = {}  # with the workers, by the number of the task
        self._count = 0
        self._batches_at_stop: list[list[Any]] | None = None
        self._held: weakref.WeakKeyDictionary[BaseException, _AtStop] = weakref.WeakKeyDictionary()

    def advance(self, iterator: Any) -> None:
        """The iterator is about to draw indices. With workers, it does so each time that it hands out a batch."""
        self.used, self.failing = next(_clock), None
        if self._is_fastai:
            self._count = torch_internals.batches_yielded_by(iterator) + 1
        elif self.has_workers and self._has_indices:
            sent, outstanding = torch_internals.worker_tasks_of(iterator)
            if not sent:  # persistent workers begin another epoch
                self._pending.clear()
                self._delivered.clear()
            for task in [task for task in self._pending if task < sent and task not in outstanding]:
                self._delivered.append(self._pending.pop(task))

    def note(self, iterator: Any, drawn: Any) -> None:
        if self._has_indices:
            is_plain = self._batched and type(drawn) is list and drawn and type(drawn[0]) is int
            indices = drawn[:] if is_plain else _plain_indices(drawn if self._batched else [drawn])
            if self.has_workers:
                self._pending[torch_internals.worker_tasks_of(iterator)[0]] = indices
            else:
                self._delivered.append(indices)

    @property
    def is_current(self) -> bool:
        """Whether this cell or script drew from it."""
        return self.used > _state.cell_began

    @property
    def batches(self) -> list[list[Any]]:
        """The latest that were handed out, oldest first."""
        if self._batches_at_stop is not None:
            return self._batches_at_stop
        if self._is_fastai:
            numbers = range(max(0, self._count - _KEPT_BATCHES), self._count)
            return list(filter(None, map(_plain_indices, fastai.batch_indices(self.loader(), numbers))))
        return [indices for indices in list(self._delivered) if indices]

    def source(self, variables: Any = None) -> Source | None:
        """None if its dataset is gone. A list or an array, to which no weak reference is held, is found by name."""
        if held := next((each.source for each in self._held.values() if each.source), None):
            return held
        loader, iterator = self.loader(), self._iterator()
        if self._is_fastai:
            return None if loader is None else Source(attributes(loader).get("dataset"), None, True, loader)
        if iterator is not None:
            dataset, collate = torch_internals.loader_parts_of(iterator)[:2]
            return Source(dataset, collate, self._batched, loader)
        if loader is not None:
            return Source(attributes(loader)["dataset"], attributes(loader)["collate_fn"], self._batched, loader)
        for dataset in [self._dataset(), *(variables or {}).values()]:
            if (id(dataset), class_name(dataset)) == self._dataset_identity:
                return Source(dataset, self._collate(), self._batched)
        return None

    def note_stop(self) -> None:
        """Fixes its batches as they are, since the program may catch the error and draw more."""
        self._batches_at_stop = None
        self._batches_at_stop = self.batches

    def hold_for(self, error: BaseException) -> None:
        """Keeps its batches, and its dataset if it is running, while the error lives. A traceback keeps no iterator."""
        self._held[error] = _AtStop(None if self._iterator() is None else self.source(), self.batches)

    def rewind_to(self, error: BaseException) -> None:
        self._batches_at_stop = self._held[error].batches if error in self._held else []

    def release(self) -> None:
        self._batches_at_stop = self.failing = None
        self._held.clear()


class _State:
    def __init__(self) -> None:
        self.cell_began = 0
        self.running: dict[int, Epoch] = {}  # by the id of the iterator
        self.latest: collections.deque[Epoch] = collections.deque(maxlen=_KEPT_EPOCHS)
        self.patches: list[tuple[type, str, Any, Any]] = []  # the owner, the name, the original and its replacement


_clock = itertools.count(1)
_state = _State()


def install(watcher: Any = None) -> None:
    """With a watcher, each stop fixes where the loaders are."""
    if watcher is not None and _note_stop not in watcher.on_stop:
        watcher.on_stop.append(_note_stop)
    iterators: Any = torch_internals.DataLoaderIterator
    if _state.patches or not iterators:
        return
    with faults.optional("tracking loaders"):
        draw, make_iterator = iterators._next_index, DataLoader._get_iterator

        def next_index(iterator: Any) -> Any:
            __tracebackhide__ = True
            epoch = None
            try:
                epoch = _state.running.get(id(iterator)) or _begin(iterator)
                epoch.advance(iterator)
            except Exception as error:
                faults.record("tracking a loader", error)
            drawn = draw(iterator)
            try:
                if epoch:
                    epoch.note(iterator, drawn)
            except Exception as error:
                faults.record("tracking a loader", error)
            return drawn

        def get_iterator(loader: Any) -> Any:
            __tracebackhide__ = True
            iterator = make_iterator(loader)
            with faults.optional("tracking a loader"):
                (_state.running.get(id(iterator)) or _begin(iterator)).loader = weakref.ref(loader)
            return iterator

        _patch(iterators, "_next_index", uncompiled(next_index))
        _patch(DataLoader, "_get_iterator", uncompiled(get_iterator))


def remove() -> None:
    for owner, name, original, replacement in reversed(_state.patches):
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)
    _state.patches.clear()
    _state.running.clear()
    _state.latest.clear()


def release() -> None:
    """A cell has ended."""
    _state.cell_began = next(_clock)
    for epoch in _epochs():
        epoch.release()


def rewind_to(stop: BaseException) -> None:
    """Gives each loader the batches that it had at this stop, since the program may have gone on to others."""
    for epoch in _epochs():
        epoch.rewind_to(stop)


def recent() -> list[Epoch]:
    """The loaders that the failing cell used, or whose batch it used, the likeliest first."""
    found = [epoch for epoch in latest() if epoch.is_current or epoch.failing]
    return sorted(found, key=lambda epoch: epoch.failing is None)


def latest() -> list[Epoch]:
    """The latest epoch of each loader, the one that drew last first."""
    newest: dict[int, Epoch] = {}
    for epoch in _epochs():
        loader = epoch.loader()
        newest.setdefault(id(epoch if loader is None else loader), epoch)
    return list(newest.values())


def _patch(owner: type, name: str, replacement: Any) -> None:
    _state.patches.append((owner, name, vars(owner)[name], replacement))
    setattr(owner, name, replacement)


def _begin(iterator: Any) -> Epoch:
    epoch = _state.running[id(iterator)] = Epoch(iterator)
    _state.latest.append(epoch)
    return epoch


def _epochs() -> list[Epoch]:
    """Those that drew anything, the latest first."""
    known = {*_state.latest.copy(), *_state.running.copy().values()}
    return sorted((epoch for epoch in known if epoch.used), key=lambda epoch: -epoch.used)


def _note_stop(*_: object) -> None:
    for epoch in _epochs():
        epoch.note_stop()


def _hold_loaders(error: BaseException) -> None:
    with faults.optional("keeping a loader's dataset"):
        for epoch in _epochs():
            epoch.hold_for(error)


errors.on_created.append(_hold_loaders)


def _weak(value: Any) -> Callable[[], Any]:
    """A weak reference would make `ndarray.resize` and `swap_tensors` raise, so arrays get none."""
    can_refer = type(value).__weakrefoffset__ and not is_a(value, Tensor) and not inherits(value, "numpy", "ndarray")
    return weakref.ref(value) if can_refer else lambda: None


def _plain_indices(drawn: Any) -> list[Any] | None:
    """None for indices that cannot be copied without running the user's code or waiting for the GPU."""
    if (type(drawn) is Tensor and drawn.is_cpu) or inherits(drawn, "numpy", "ndarray"):
        return list(drawn.tolist()) if drawn.ndim == 1 else None
    if type(drawn) not in (list, tuple, range):
        return None
    indices = [_plain_index(index) for index in drawn]
    return None if None in indices else indices


def _plain_index(index: Any) -> Any:
    if type(index) in (int, str):
        return index
    if inherits(index, "numpy", "integer") or (type(index) is Tensor and index.is_cpu and not index.dim()):
        return index.item()
    inner = _plain_indices(index)
    return tuple(inner) if inner and type(index) is tuple else inner
