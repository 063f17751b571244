"""Keeps what the running cell prints, which includes what ipykernel forwards from native code and from programs.

A stand-in takes the place of a stream's `write`. IPython 9 wraps `write` as each cell begins, and afterwards puts back
the one that it found. So a stream may have several stand-ins, of which only the current one keeps the text. Reusing
them keeps the chain of wrappers from growing with each cell.
"""

import io
import sys
import time
from typing import Any

_BLOCK, _OVERLAP = 1 << 20, 1 << 16  # the overlap may be a traceback whose error is yet to come
_SIGNS = ("Assertion", "device-side assert", "cudadoc: ")  # a full block of text with none of these is dropped
_WAIT_SECONDS = 0.25

_current: "dict[Any, _StandIn]" = {}  # by stream
_blocks = [io.StringIO()]


def listen(afresh: bool) -> None:
    """Listens to ipykernel's streams. Call it whenever IPython may have changed `write`. `afresh` drops the text."""
    if afresh:
        _blocks[:] = [io.StringIO()]
    for stream in (stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "pub_thread")):
        vars(stream)["write"] = _current[stream] = stream.write if type(stream.write) is _StandIn else _StandIn(stream)


def stop() -> None:
    for stream in _current:
        if type(stream.write) is _StandIn:
            stream.write = stream.write.original
    _current.clear()


def printed() -> str:
    """Returns the text if it shows any sign of a failure, and otherwise nothing."""
    text = "".join(block.getvalue() for block in _blocks)
    return text if any(sign in text for sign in _SIGNS) else ""


def kernel_text() -> str:
    """Returns the text after a moment's wait for a GPU kernel's assertion, which comes through a pipe and a thread."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while _current and "` failed" not in printed() and time.monotonic() < deadline:
        time.sleep(0.01)
    return printed()


class _StandIn:
    def __init__(self, stream: Any) -> None:
        self.original, self._stream = stream.write, stream

    def __call__(self, text: str) -> Any:
        if isinstance(text, str) and _current.get(self._stream) is self:
            (block := _blocks[-1]).write(text)
            if block.tell() > _BLOCK:
                whole, following = block.getvalue(), io.StringIO()
                following.write(whole[-_OVERLAP:])
                is_kept = any(sign in whole for sign in _SIGNS)
                _blocks[-1:] = [io.StringIO(whole[:-_OVERLAP]), following] if is_kept else [following]
        return self.original(text)
