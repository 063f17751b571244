"""Explains the output of a run that died on the GPU: saved, pasted or live. It imports neither torch nor IPython.

The text flows through reading, marks and evidence in pieces of bounded size, so a log may be of any length.
"""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from . import reading
from .diagnosis import diagnose
from .evidence import LogFacts
from .explanation import Explanation

_CONTROL = re.compile("[\0-\x06\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.05  # the most control characters in text. Random bytes have twice that share
_NOT_TEXT = "This is binary data, not a log. Of compressed files, only gzip and xz are opened: unpack any other first."
_GIVE_OUTPUT = "Give the failed run's output as text, with its standard error: `python train.py > train.log 2>&1`."
_LIVE_PIECE = 1 << 20  # characters of live output that are gathered before they are read
_LIVE_TRACEBACK = 1 << 16  # characters that are held back, since they may be a traceback whose error is yet to come
_OWN_REPORT = re.compile(r"\n(?:\[\w+\]: ?)?cudadoc: ")


def explain_text(text: str) -> Explanation:
    """Explains a log, or the JSON of a notebook."""
    return _explain(text[start : start + reading.CHUNK] for start in range(0, len(text), reading.CHUNK))


def explain_stream(binary_file: IO[bytes]) -> Explanation:
    """Explains a log or a notebook file, which may be compressed with gzip or xz.

    The file is read once and never sought in, so it may be a pipe. Raises OSError if it cannot be read.
    """
    return _explain(reading.text_chunks(binary_file))


def _explain(chunks: Iterator[str]) -> Explanation:
    head = next((chunk for chunk in chunks if chunk.strip("\ufeff \t\r\n")), None)
    if head is None:
        return Explanation("empty", "The log is empty.", next_steps=[_GIVE_OUTPUT])
    facts, is_notebook, is_damaged = LogFacts(), reading.is_notebook(head), False
    if is_notebook:
        notebook = head + "".join(chunks)
        is_damaged = (outputs := reading.saved_outputs(notebook)) is None
        facts.read([notebook if outputs is None else outputs])
    else:
        facts.read(itertools.chain([head], chunks))
    if explanation := diagnose(facts):
        if is_damaged:
            explanation.notes.append("This notebook is damaged or cut short, so all of it was read, its source too.")
        return explanation
    # Stray bytes are no reason to refuse a log, so this is judged only when the text gave nothing.
    if len(_CONTROL.findall(head)) > _BINARY_SHARE * len(head):
        return Explanation("binary", _NOT_TEXT, next_steps=[_GIVE_OUTPUT])
    where = "The outputs saved in this notebook show" if is_notebook else "This log shows"
    headline = f"{where} no device-side assert and no other CUDA error."
    return Explanation("unrelated", headline, next_steps=[_GIVE_OUTPUT])


class LiveLog:
    """Reads a program's output while it is being printed, in bounded memory.

    Output that shows no sign of an assert is dropped unparsed, so a healthy program costs next to nothing.
    """

    def __init__(self) -> None:
        self.has_report = False  # the output holds a report of `cudadoc run` or `cudadoc.watch`
        self._facts = LogFacts()
        self._unread = ["\n"]
        self._size = 0

    def write(self, text: str) -> None:
        self._unread.append(text)
        self._size += len(text)
        if self._size > _LIVE_PIECE:
            self._read(hold_back=_LIVE_TRACEBACK)

    def explain(self) -> Explanation | None:
        """Returns the explanation if a kernel asserted. Call it once, when the program has ended."""
        self._read(hold_back=0)
        found = diagnose(self._facts)
        if found is None or found.status != "assert":
            return None
        return found if found.count or "error" in (found.error or "").lower() else None

    def _read(self, hold_back: int) -> None:
        text = "".join(self._unread)
        end = len(text) - hold_back
        end = text.rfind("\n", end - hold_back, end) + 1 or end
        self._unread, self._size = [text[end:]], len(text) - end
        self.has_report |= bool(_OWN_REPORT.search(text))
        if "Assertion" in text or "device-side assert" in text:
            self._facts.read([text[:end]])
