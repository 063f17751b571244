"""Cuts the program's loops to their first steps, wherever they are written, and without changing their code.

A loader ends after a few batches. A loop over a `range` that has met no new loader in a whole pass jumps to its last,
in which programs often validate. Any other loop ends the whole run once it has long met nothing new.
"""

import collections
import dis
import gc
import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from ....explain.samples import tracking
from ....explain.samples.source import Source, named, outermost_beneath_subsets
from ....program.adapters import adapt
from ....program.source import frames
from ....support import faults, torch_internals, value_stack

_BATCHES = 3  # of a loader's first epoch. Each later one has one
_IDLE_STEPS, _IDLE_STEPS_PER_LOADER = 20, 10
MAX_LOADERS = 24
_MAX_SKIPPED = 10**8
_RANGE_ITERATOR = type(iter(range(0)))


@dataclass(eq=False)
class MetLoader:
    source: Source
    may_lack_samples: bool  # its dataset was made after a loop had been cut
    fed: list[int] = field(default_factory=list)  # positions to put into its next batches, one in each
    draws: int = 0
    has_ended: bool = False


class FirstSteps:
    """Steers every loader and backward pass of this process. `fed` has positions for each loader, as they are met."""

    on_batch: Callable[[MetLoader, Any], None] | None = None

    def __init__(self, namespace: dict[str, Any], fed: dict[int, list[int]], on_idle: Callable[[], object]) -> None:
        self._on_idle = on_idle  # must end the process
        self.loaders: list[MetLoader] = []
        self.is_loading = False
        self._namespace, self._fed, self._idle = namespace, fed, 0
        self.at_first_cut: dict[str, Any] | None = None  # the variables
        self._left_at_news: dict[Any, int] = {}  # of each range, the passes that it had left when it last met something
        self._is_repeating = False  # the latest draw was from a later epoch
        self._drawing: MetLoader | None = None
        self._kept: list[object] = []  # an iterator does not keep its loader alive
        iterators, backward, iterate = torch_internals.DataLoaderIterator, torch.autograd.backward, DataLoader.__iter__
        advance, draw = iterators.__next__, iterators._next_index

        def without_workers(loader: Any) -> Any:  # they would draw ahead
            vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
            self._kept.append(loader)
            return iterate(loader)

        def counted_backward(*args: Any, **kwargs: Any) -> None:
            self._note_step(is_new=False)
            backward(*args, **kwargs)

        iterators.__next__ = lambda iterator: self._next_batch(iterator, advance)
        iterators._next_index = lambda iterator: self._with_fed(draw(iterator))
        DataLoader.__iter__, torch.autograd.backward = without_workers, counted_backward  # type: ignore[assignment, method-assign]

    def _next_batch(self, iterator: Any, advance: Callable[[Any], Any]) -> Any:
        source = tracking.source_behind(iterator)
        if self.is_loading or source is None:  # a dataset may read a loader of its own
            return advance(iterator)
        count = len(self.loaders)
        loader = self._drawing = self._met(source)
        loader.draws, self._is_repeating = loader.draws + 1, loader.has_ended
        self._note_step(is_new=(len(self.loaders) > count and not loader.may_lack_samples) or bool(loader.fed))
        may_end = not (loader.fed or _is_drawn_by_next())  # such a caller may count on the loader's length
        if may_end and torch_internals.batches_yielded_by(iterator) >= (1 if loader.has_ended else _BATCHES):
            loader.has_ended = True
            self._note_cut()
            raise StopIteration
        self.is_loading = True
        try:
            batch = advance(iterator)
            if source.is_stream and loader.fed:
                wanted = loader.fed.pop(0) // (getattr(source.loader, "batch_size", None) or 1)
                while torch_internals.batches_yielded_by(iterator) <= wanted:
                    batch = advance(iterator)
        finally:
            self.is_loading, self._drawing = False, None
        if self.on_batch:
            self.on_batch(loader, batch)
        return batch

    def _met(self, source: Source) -> MetLoader:
        """Returns the record of a loader. One that is made anew for the same data has the earlier one's."""
        for each in self.loaders:
            if each.source.is_like(source) and _code_of(each.source.collate) is _code_of(source.collate):
                return each
        if len(self.loaders) == MAX_LOADERS:
            self._on_idle()
        whole = outermost_beneath_subsets(source.dataset)
        is_late = self.at_first_cut is not None and not named(whole, self.at_first_cut)[0]
        self.loaders.append(MetLoader(source, is_late, sorted(self._fed.get(len(self.loaders), ()))))
        return self.loaders[-1]

    def _with_fed(self, drawn: Any) -> Any:
        loader, self._drawing = self._drawing, None
        if not (loader and loader.fed) or loader.source.is_stream:
            return drawn
        position = loader.fed.pop(0)
        return [position, *drawn[1:]] if loader.source.batched else position

    def _note_step(self, is_new: bool) -> None:
        """Notes a draw or a backward pass, and cuts the loops around it that have nothing more to show."""
        self._idle = 0 if is_new else self._idle + 1
        if self._idle > _IDLE_STEPS + _IDLE_STEPS_PER_LOADER * len(self.loaders):
            self._on_idle()
        is_validated = len(self.loaders) > 1 and not any(each.fed for each in self.loaders)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frames.is_own(frame.f_code):
                continue
            if frame.f_code.co_varnames[:1] == ("self",):
                with faults.optional("hurrying a trainer"):
                    adapt(frame.f_locals.get("self")).hurry(is_validated, self._is_repeating)
            held = value_stack.read(frame)
            for counter in filter(None, map(_range_within, held.blocks if held else ())):
                left = counter.__length_hint__()
                if is_new or counter not in self._left_at_news:
                    self._left_at_news[counter] = left
                elif 1 < left < min(self._left_at_news[counter] - 1, _MAX_SKIPPED):
                    collections.deque(itertools.islice(counter, left - 1), maxlen=0)
                    self._note_cut()

    def _note_cut(self) -> None:
        self.at_first_cut = self.at_first_cut or dict(self._namespace)


def _code_of(collate: object) -> object:
    return getattr(collate, "__code__", type(collate))


def _is_drawn_by_next() -> bool:
    frame = next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if not frames.is_own(frame.f_code))
    is_call = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return is_call and frames.is_users(frame) and not {"next", "__next__"}.isdisjoint(frame.f_code.co_names)


def _range_within(iterator: Any, depth: int = 3) -> Any:
    """Returns the range that an iterator counts through, also beneath `enumerate` or a progress bar."""
    if type(iterator) is _RANGE_ITERATOR:
        return iterator
    is_wrapper = depth and type(iterator).__name__ in ("enumerate", "generator", "frame")
    inner = (_range_within(part, depth - 1) for part in (gc.get_referents(iterator) if is_wrapper else ()))
    return next(filter(None, inner), None)
