"""Lets cudadoc read what a kernel prints, which includes what ipykernel forwards from native code and from programs.

A stand-in takes the place of a stream's `write`. IPython 9 wraps `write` as each cell begins, and afterwards puts back
the one that it found. So a stream may have several stand-ins, of which only the current one tells the listeners.
Reusing them keeps the chain of wrappers from growing with each cell.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from ..support import faults

_KEPT_TEXT = 4000
_WAIT_SECONDS = 0.25

_listeners: dict[Callable[[str], None], list[Any]] = {}  # the streams that each listener hears
_current: "dict[Any, _StandIn]" = {}  # by stream


def listen(listener: Callable[[str], None], *streams: Any) -> bool:
    """Passes what is written to the streams to `listener`. Call it again whenever IPython may have changed `write`.

    Returns False if no stream is ipykernel's. In a terminal, native code and programs print past Python.
    """
    _listeners[listener] = [stream for stream in streams if hasattr(stream, "pub_thread")]
    for stream in _listeners[listener]:
        if not isinstance(stream.write, _StandIn):
            stream.write = _StandIn(stream)
        _current[stream] = stream.write
    return bool(_listeners[listener])


def stop_listening(listener: Callable[[str], None]) -> None:
    for stream in _listeners.pop(listener, []):
        if isinstance(stream.write, _StandIn) and not any(stream in heard for heard in _listeners.values()):
            stream.write = stream.write.original


class _StandIn:
    def __init__(self, stream: Any) -> None:
        self.original, self._stream, self._pid = stream.write, stream, os.getpid()

    def __call__(self, text: str) -> Any:
        # A fork tells nobody, since it may find a listener's lock held.
        if isinstance(text, str) and _current.get(self._stream) is self and os.getpid() == self._pid:
            for listener, streams in _listeners.copy().items():
                if self._stream in streams:
                    with faults.optional("reading a cell's output"):
                        listener(text)
        return self.original(text)


class KernelText:
    """Keeps the assertion text that a failing GPU kernel prints to standard error."""

    def __init__(self) -> None:
        self._text, self._stream = "", sys.stderr
        self._is_heard = listen(self._take, self._stream)

    def listen(self, afresh: bool) -> None:
        """Listens again, as is needed before and after each cell. `afresh` forgets the text so far."""
        if afresh:
            self._text = ""
        listen(self._take, self._stream)

    def close(self) -> None:
        stop_listening(self._take)

    def get(self) -> str | None:
        """Returns the text after a moment's wait, since it comes through a pipe and another thread."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while self._is_heard and "failed" not in self._text and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._text or None

    def _take(self, text: str) -> None:
        if (self._text or ("Assertion" in text and "thread: [" in text)) and len(self._text) < _KEPT_TEXT:
            self._text += text[:_KEPT_TEXT]
