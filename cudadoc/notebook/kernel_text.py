"""Notices the assertion text that a failing GPU kernel prints, as ipykernel forwards it to the notebook."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

_KEPT = 4000
_WAIT_SECONDS = 0.25


class KernelText:
    def __init__(self) -> None:
        self._text = ""
        stream: Any = sys.stderr
        self._stream = stream if hasattr(stream, "pub_thread") else None
        self._tap: Any = None
        self.listen()

    def listen(self) -> None:
        """Call it after each cell too: IPython 9 then puts back the `write` that it found as the cell began."""
        if self._stream is None or self._stream.write is self._tap:
            return
        write = self._stream.write

        def tap(text: str) -> Any:
            with contextlib.suppress(TypeError):
                wanted = self._text or ("Assertion" in text and "thread: [" in text)
                if wanted and self._tap is tap and len(self._text) < _KEPT:
                    self._text += text[:_KEPT]
            return write(text)

        self._tap, self._write = tap, write
        self._stream.write = tap

    def close(self) -> None:
        if self._stream is not None and self._stream.write is self._tap:
            self._stream.write = self._write
        self._tap = None

    def clear(self) -> None:
        self._text = ""

    def get(self) -> str | None:
        """Waits a moment, since the text comes through a pipe and another thread."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while self._stream is not None and "failed" not in self._text and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._text or None
