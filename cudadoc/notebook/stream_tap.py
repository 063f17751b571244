"""Lets cudadoc read what a kernel prints, which includes what ipykernel forwards from native code and from programs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from ..support import faults

Listener = Callable[[str], None]


def tap_of(stream: Any) -> StreamTap | None:
    """None unless the stream is ipykernel's. In a terminal, such output goes past Python."""
    return _shared_tap(stream) if hasattr(stream, "pub_thread") else None


class StreamTap:
    """Stands in for a stream's `write`.

    IPython 9 wraps `write` as each cell begins, and afterwards puts back the one that it found. So there may be several
    stand-ins, of which one is current. Reusing them keeps the chain of wrappers from growing with each cell.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._listeners: list[Listener] = []
        self._current: _Write | None = None

    def add(self, listener: Listener) -> None:
        """Call it again whenever IPython may have changed `write`."""
        if listener not in self._listeners:
            self._listeners = [*self._listeners, listener]
        if not isinstance(self._stream.write, _Write):
            self._stream.write = _Write(self._stream, self._deliver)
        self._current = self._stream.write

    def remove(self, listener: Listener) -> None:
        self._listeners = [other for other in self._listeners if other != listener]
        if not self._listeners and isinstance(write := self._stream.write, _Write):
            del self._stream.write
            if write.was_own_attribute:
                self._stream.write = write.original

    def _deliver(self, write: _Write, text: str) -> None:
        if write is self._current:
            for listener in self._listeners:
                with faults.optional("reading a cell's output"):
                    listener(text)


class _Write:
    def __init__(self, stream: Any, deliver: Callable[[_Write, str], None]) -> None:
        self.original, self.was_own_attribute = stream.write, "write" in vars(stream)
        self._deliver, self._pid = deliver, os.getpid()

    def __call__(self, text: str) -> Any:
        if isinstance(text, str) and os.getpid() == self._pid:  # a fork may find a listener's lock held
            self._deliver(self, text)
        return self.original(text)


_shared_tap = functools.cache(StreamTap)
