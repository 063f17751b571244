"""Finds the phrases that matter in a log, each with the text around it.

Nothing here depends on lines, because pasting loses line breaks and terminals add them. A mark sees no further than
its neighbours, so each character is looked at a fixed number of times, whatever the log holds.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .errors import BY_PHRASE

_REACH = 4096  # templated kernel signatures run to a few thousand characters
_LONGEST_MARK = 512


class Mark(NamedTuple):
    kind: str  # a name in _PATTERNS. That of a CUDA error is its phrase
    text: str
    before: str
    after: str


def wrappable(phrase: str) -> str:
    """Returns a pattern for the phrase that survives a terminal's line wrap at any character."""
    return r"\n?".join(r"[ \n] ?" if character == " " else re.escape(character) for character in phrase)


_ASSERTION = wrappable("Assertion") + "(?![A-Za-z])"
# Each pattern begins with a plain character, which lets `re` skip quickly over the text between marks.
_PATTERNS = [
    ("assertion", rf"thread: ?\[[0-9, ]{{5,30}}\]:?\s{{0,3}}(?:{_ASSERTION})?"),
    ("assertion", _ASSERTION),
    ("assertion", wrappable("Device-side assertion") + "(?!s)"),
    ("fault", r"Invalid _{0,2}(?:global|shared|local)_{0,2} (?:read|write|atomic) of size [0-9]{1,6}"),
    ("fault", r"== (?:Illegal [Ii]nstruction|Warp [Ii]llegal [Aa]ddress|[\w-]{1,16} Shared or Local Address)"),
    ("host_frame", r"Host Frame:"),
    ("traceback", r"Traceback (?:\(most recent call last\)|of )"),
    ("python_frame", r'File "[^"\n]{1,400}", line [0-9]{1,9}'),
    ("cell_frame", r"Cell In ?\[[0-9]{1,9}\]"),
    ("cell_frame", r"Input In \[[0-9]{1,9}\]"),
    ("cell_frame", r"<ipython-input-[0-9]{1,9}-\w{1,20}>"),
    ("file_frame", r"\.py(?::[0-9]{1,9}[,:]?)? in (?=[\w<])"),
    ("arrow", r"-> {1,5}[0-9]{1,9} "),
    ("arrow", r"❱ {1,5}[0-9]{1,9} "),
    ("here", r"<--- HERE"),  # TorchScript's
    ("exception", r"Error: "),
    ("exception", r"Exception: "),
    ("exception", r"KeyboardInterrupt"),
    ("native", r"exception: (?=CUDA error|HIP error)"),  # from NCCL's watchdog
    ("native", r"what\(\): {1,2}(?=CUDA error|HIP error)"),
    ("abort", r"terminate called "),
    *((phrase, wrappable(phrase)) for phrase in BY_PHRASE),
]
_MARK = re.compile("|".join(f"{pattern}()" for _, pattern in _PATTERNS))


def find_marks(pieces: Iterable[str]) -> Iterator[Mark]:
    waiting: tuple[str, str, str] | None = None  # a mark whose `after` is still being read
    text = ""  # from the end of that mark
    searched = 0
    for piece in itertools.chain(pieces, [None]):
        text += piece or ""
        limit = len(text) if piece is None else len(text) - _LONGEST_MARK
        start = 0
        for found in _MARK.finditer(text, searched):
            if found.start() >= limit:
                break
            gap = text[start : found.start()]
            if waiting:
                yield Mark(*waiting, gap[:_REACH])
            waiting = _PATTERNS[(found.lastindex or 1) - 1][0], found[0], gap[-_REACH:]
            start = found.end()
        text, searched = text[start:], max(limit - start, 0)
        if searched > 2 * _REACH:
            text, searched = text[:_REACH] + text[searched - _REACH :], 2 * _REACH
    if waiting:
        yield Mark(*waiting, text[:_REACH])
