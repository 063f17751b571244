"""Remembers the indices of each DataLoader's latest batches.

It listens where the main process draws indices from the sampler, so no batch, worker or random stream is touched.
It keeps no batch, and holds a dataset only for a stop or a loop that was broken off, at most to the end of that cell.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...capture import errors
from ...capture.intercept import is_checking, uncompiled
from ...program.adapters import fastai
from ...program.objects.peek import attributes, class_name, inherits, is_a
from ...program.source import history
from ...program.source.cell import Cell
from ...support import faults, torch_internals
from .source import Source

_KEPT_BATCHES = 64  # a Trainer fetches all the batches of one accumulated step before it runs the first
_KEPT_EPOCHS = 8


class _AtStop(NamedTuple):
    batches: list[Any]
    source: Source | None  # if the epoch was running. A traceback keeps no iterator, so this keeps the dataset alive


class Epoch:
    """One iterator's way through a loader."""

    def __init__(self, iterator: Any) -> None:
        dataset, collate, batched, _, workers = torch_internals.loader_parts_of(iterator)
        fastai_loader = fastai.loader_behind(dataset)
        self.began = next(_clock)
        self.used = 0  # when it last drew a batch, by `_clock`
        self.is_current = False  # this cell or script has drawn from it
        self.cell: Cell | None = None  # the last that has
        self.failing: list[Any] | None = None  # the batch that is known to have held the bad value
        self.lacks_value = False  # the failing step's batch was read again, and no field gave the argument
        self.loader: Callable[[], Any] = _weak(fastai_loader)
        self.at_stops: weakref.WeakKeyDictionary[BaseException, _AtStop] = weakref.WeakKeyDictionary()
        self.at_last_stop: list[Any] = []
        self.rewound: list[Any] | None = None  # the batches at the stop that is being explained
        self._iterator = weakref.ref(iterator, functools.partial(_note_end, id(iterator)))
        self.is_unfinished = False  # its sampler has more to give
        self._dataset, self._collate = _weak(dataset), _weak(collate)
        self.dataset_identity = id(dataset), class_name(dataset)
        self._batched, self.has_workers, self._is_fastai = bool(batched), workers > 0, fastai_loader is not None
        self._is_stream = is_a(dataset, IterableDataset) and not self._is_fastai
        self._delivered: collections.deque[Any] = collections.deque(maxlen=_KEPT_BATCHES)
        self._pending: dict[int, Any] = {}  # with the workers, by the number of the task

    @property
    def batches(self) -> list[list[Any]]:
        """Lists the indices of the latest batches that were handed out, oldest first."""
        return list(self._delivered) if self.rewound is None else self.rewound

    @property
    def is_running(self) -> bool:
        return self._iterator() is not None

    @property
    def has_lost_workers(self) -> bool:
        """Says whether a worker that has batches to give has ended."""
        if not self.has_workers or (iterator := self._iterator()) is None:
            return False
        workers = zip(*torch_internals.workers_of(iterator), strict=True)
        return any(is_needed and not worker.is_alive() for worker, is_needed in workers)

    def note(self, iterator: Any, drawn: Any) -> None:
        """Notes the indices that the iterator has drawn. `drawn` is None if the sampler had no more."""
        if not self.is_current and history.runs:
            self.cell = history.runs[-1]
        self.used, self.is_current, self.failing = next(_clock), True, None
        self.is_unfinished = drawn is not None
        if self._is_stream:
            return
        if self._is_fastai:
            drawn = fastai.batch_indices(self.loader(), torch_internals.batches_yielded_by(iterator))
        elif not self._batched:
            drawn = [drawn]
        indices = drawn[:] if type(drawn) is list and drawn and type(drawn[0]) is int else _plain(drawn)
        if self.has_workers and not self._is_fastai:
            self._note_task(iterator, indices)
        elif indices:
            self._delivered.append(indices)

    def _note_task(self, iterator: Any, indices: list[Any] | None) -> None:
        """Notes a batch that goes to a worker, and those handed out. The iterator sends one for each it hands out."""
        sent, outstanding = torch_internals.worker_tasks_of(iterator)
        if not sent:  # persistent workers begin another epoch
            self._pending.clear()
            self._delivered.clear()
        for task in [task for task in self._pending if task < sent and task not in outstanding]:
            self._delivered.append(self._pending.pop(task))
        if indices:
            self._pending[sent] = indices

    def source(self, variables: Any = None) -> Source | None:
        """Returns the means to read its samples again, or None if its dataset is gone."""
        held = (at_stop.source for at_stop in self.at_stops.values() if at_stop.source)
        if source := next(held, None) or source_of(self.loader()):
            return source
        if (iterator := self._iterator()) is not None:
            dataset, collate = torch_internals.loader_parts_of(iterator)[:2]
            return Source(dataset, collate, self._batched)
        for dataset in [self._dataset(), *(variables or {}).values()]:  # a list or an array has no weak reference
            if (id(dataset), class_name(dataset)) == self.dataset_identity:
                return Source(dataset, self._collate(), self._batched)
        return None

    def note_stop(self, error: BaseException) -> None:
        """Keeps its batches as they are at a stop, since the program may catch the error and draw more."""
        self.at_stops[error] = _AtStop(list(self._delivered), None if self._iterator() is None else self.source())
        if is_checking():  # an error that is made later only stands for a stop
            self.at_last_stop = self.at_stops[error].batches


_clock = itertools.count(1)
_running: dict[int, Epoch] = {}  # by the id of the iterator
_latest: collections.deque[Epoch] = collections.deque(maxlen=_KEPT_EPOCHS)
_broken_off: list[Source | None] = []  # see `_note_end`
_patches: list[tuple[type, str, Any, Any]] = []  # the owner, the name, the original and its replacement


def install() -> None:
    """Starts to track loaders, unless it has already."""
    iterators: Any = torch_internals.DataLoaderIterator
    if _patches or not iterators:
        return
    with faults.optional("tracking loaders"):
        draw, make_iterator = iterators._next_index, DataLoader._get_iterator

        def next_index(iterator: Any) -> Any:
            __tracebackhide__ = True
            drawn = None
            try:
                return (drawn := draw(iterator))
            finally:
                try:
                    _epoch_of(iterator).note(iterator, drawn)
                except Exception as error:  # `faults.optional` would cost more at each batch
                    faults.record("tracking a loader", error)

        def get_iterator(loader: Any) -> Any:
            __tracebackhide__ = True
            iterator = make_iterator(loader)
            with faults.optional("tracking a loader"):
                _epoch_of(iterator).loader = weakref.ref(loader)
            return iterator

        for owner, name, wrapper in (iterators, "_next_index", next_index), (DataLoader, "_get_iterator", get_iterator):
            _patches.append((owner, name, vars(owner)[name], replacement := uncompiled(wrapper)))
            setattr(owner, name, replacement)


def remove() -> None:
    for owner, name, original, replacement in _patches:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)
    _patches.clear()
    _running.clear()
    _latest.clear()


def release() -> None:
    """Lets go of what was kept for the stops of a cell that has ended."""
    _broken_off.clear()
    for epoch in _epochs():
        epoch.is_current, epoch.failing, epoch.rewound, epoch.at_last_stop = False, None, None, []
        epoch.at_stops.clear()


def rewind_to(stop: BaseException | None) -> None:
    """Gives each loader the batches that it had when this error was raised, or for None, at the last stop."""
    for epoch in _epochs():
        epoch.rewound = epoch.at_last_stop if stop is None else epoch.at_stops.get(stop, _AtStop([], None)).batches


def recent() -> list[Epoch]:
    """Lists the loaders that the failing cell used, or whose batch it used, the likeliest first."""
    found = [epoch for epoch in latest() if epoch.is_current or epoch.failing]
    return sorted(found, key=lambda epoch: epoch.failing is None)


def latest() -> list[Epoch]:
    """Lists the latest epoch of each loader, beginning with the loader that drew last."""
    newest: dict[int, Epoch] = {}
    for epoch in _epochs():
        loader = epoch.loader()
        newest.setdefault(id(epoch if loader is None else loader), epoch)
    return list(newest.values())


def source_of(loader: Any) -> Source | None:
    """Returns the source of a loader's samples. None for anything but a loader."""
    own = attributes(loader)
    if fastai.is_loader(loader):
        return Source(own.get("dataset"), None, True, loader)
    if is_a(loader, DataLoader) and "dataset" in own:
        return Source(own["dataset"], own["collate_fn"], own["batch_sampler"] is not None, loader)
    return None


def source_behind(iterator: Any) -> Source | None:
    """Returns the source of the samples that a loader's iterator gives."""
    return _epoch_of(iterator).source()


def _epoch_of(iterator: Any) -> Epoch:
    if (epoch := _running.get(id(iterator))) is None:
        epoch = _running[id(iterator)] = Epoch(iterator)
        _latest.append(epoch)
    return epoch


def _note_end(key: int, _: object) -> None:
    """Forgets an iterator. PyTorch's own error on the CPU may be dropping it, so a nameless loader's data is kept."""
    epoch = _running.pop(key, None)
    if epoch and epoch.is_unfinished and epoch.cell and epoch.loader() is None and not torch.cuda.is_initialized():
        _broken_off[:] = [epoch.source()]


def _epochs() -> list[Epoch]:
    """Lists the epochs that have drawn anything, the latest first."""
    known = {*_latest.copy(), *_running.copy().values()}
    return sorted((epoch for epoch in known if epoch.used), key=lambda epoch: -epoch.used)


def _note_stop(error: BaseException) -> None:
    with faults.optional("noting the loaders at a stop"):
        for epoch in _epochs():
            epoch.note_stop(error)


errors.on_created.append(_note_stop)


def _weak(value: Any) -> Callable[[], Any]:
    """Refers to a value weakly. Arrays get no reference, which would make `resize` and `swap_tensors` raise."""
    can_refer = type(value).__weakrefoffset__ and not is_a(value, Tensor) and not inherits(value, "numpy", "ndarray")
    return weakref.ref(value) if can_refer else lambda: None


def _plain(drawn: Any) -> Any:
    """Copies an index or a sequence of them as plain values. None if that would run user code or wait for the GPU."""
    if type(drawn) in (int, str):
        return drawn
    if (type(drawn) is Tensor and drawn.is_cpu) or inherits(drawn, "numpy", "ndarray", "integer"):
        return drawn.tolist()
    if type(drawn) not in (list, tuple, range) or None in (parts := list(map(_plain, drawn))):
        return None
    return tuple(parts) if type(drawn) is tuple else parts
