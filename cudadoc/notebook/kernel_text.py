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
        if self._stream is not None:
            self._write = self._stream.write
            self._stream.write = self._on_write

    def close(self) -> None:
        if self._stream is not None and vars(self._stream).get("write") == self._on_write:
            del self._stream.write

    def clear(self) -> None:
        self._text = ""

    def get(self) -> str | None:
        """Waits a moment, since the text comes through a pipe and another thread."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while self._stream is not None and "failed" not in self._text and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._text or None

    def _on_write(self, text: str) -> Any:
        with contextlib.suppress(TypeError):
            if len(self._text) < _KEPT and (self._text or ("Assertion" in text and "thread: [" in text)):
                self._text += text[:_KEPT]
        return self._write(text)
