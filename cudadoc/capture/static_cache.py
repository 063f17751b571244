"""Checks the writes to a static cache of transformers with one wait for each token, rather than two in each layer.

Each layer counts its tokens on the GPU, and writes at the positions that follow. So the wait in one layer fetches the
counts of the later ones too. Each of those serves for one update, and only if its tensor is unchanged since.
"""

import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ..program.source import frames
from ..support import torch_internals
from .rules import Check
from .runs import Cost

MODULE, WRITE = "transformers.cache_utils", "aten::index_copy_"


class CachePositions(threading.local):
    """What one thread knows of the positions at which the layers will write next."""

    def __init__(self, cost: Cost) -> None:
        self._cost = cost
        # For each `update` whose positions were seen to follow the count: how often it changes that before it writes.
        self._changes: dict[CodeType, int] = {}
        self._ahead: dict[int, tuple[weakref.ref[Tensor], int | None, int]] = {}  # id -> the count, its version, value
        self._written: tuple[weakref.ref[Tensor], int] | None = None  # the keys' positions, and the highest of them

    def are_valid(self, check: Check) -> bool:
        """Says whether a write's positions are known to be in range. If not, the call needs the usual check."""
        index, update = check.tensor, _caller()
        count = _count_of(_updated_in(update), index)
        if update is None or count is None or check.high is None:
            return False
        written, self._written = self._written, None
        if written and written[0]() is index:  # the values go to the same positions
            return written[1] <= check.high
        first = self._fetched_earlier(update, count)
        if first is None and (first := self._fetch(update, count, index)) is None:
            return False
        self._written = weakref.ref(index), first + index.numel() - 1
        return first >= 0 and self._written[1] <= check.high

    def _fetched_earlier(self, update: FrameType, count: Tensor) -> int | None:
        """Returns the first position if an earlier layer's wait fetched this count, and that value still holds."""
        fetched, changes = self._ahead.pop(id(count), None), self._changes.get(update.f_code)
        if fetched is None or changes is None or fetched[0]() is not count:
            return None
        _, version, value = fetched
        if version is not None:
            return value if torch_internals.version_of(count) == version + changes else None
        # Under inference mode a change leaves no trace, so only a library's model may have run since.
        model = update.f_back and update.f_back.f_back
        return value if model and not frames.is_users(model) else None

    def _fetch(self, update: FrameType, count: Tensor, index: Tensor) -> int | None:
        """Waits for the positions and the later layers' counts. Returns the first position if they follow the count."""
        layers = getattr(_updated_in(update.f_back), "layers", [])
        counts = [each for layer in layers if (each := _count_of(layer, index)) is not None]
        later = next((counts[number + 1 :] for number, each in enumerate(counts) if each is count), [])
        versions = [None if each.is_inference() else torch_internals.version_of(each) for each in later]
        self._cost.waits += 1
        first, last, own, *values = torch.hstack([*index.aminmax(), count, *later]).tolist()
        self._ahead = {
            id(each): (weakref.ref(each), version, value)
            for each, version, value in zip(later, versions, values, strict=True)
        }
        if last - first + 1 != index.numel() or own not in (first, last + 1):
            self._changes.pop(update.f_code, None)
            return None
        self._changes[update.f_code] = int(own != first)
        return int(first)


def _caller() -> FrameType | None:
    """Returns the frame that made the running call. A default device puts one of torch's in between."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frames.is_own(frame.f_code) or frame.f_globals.get("__name__") == "torch.utils._device"):
        frame = frame.f_back
    return frame


def _updated_in(frame: FrameType | None) -> Any:
    """Returns the cache or layer that the frame updates, if the frame is one of transformers' own `update`."""
    if frame and frame.f_code.co_name == "update" and frame.f_globals.get("__name__") == MODULE:
        return frame.f_locals.get("self")
    return None


def _count_of(layer: object, index: Tensor) -> Tensor | None:
    count = getattr(layer, "cumulative_length", None)
    is_like_index = type(count) is Tensor and count.dtype == index.dtype and count.device == index.device
    return count if is_like_index and count is not None and count.numel() == 1 else None
