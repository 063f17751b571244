"""Explains the output of a run that died on the GPU: saved or pasted. It imports neither torch nor IPython.

The text flows through reading, marks and evidence in pieces of bounded size, so a log may be of any length.
"""

import itertools
import re
from collections.abc import Iterator
from typing import IO

import webencodings

from . import reading
from .diagnosis import diagnose
from .evidence import LogFacts
from .explanation import Explanation

_CONTROL = re.compile("[\0-\x06\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.05  # the most control characters in text. Random bytes have twice that share
_NOT_TEXT = "This is binary data, not a log. Of compressed files, only gzip and xz are opened: unpack any other first."
_GIVE_OUTPUT = "Give the failed run's output as text, with its standard error: `python train.py > train.log 2>&1`."


def explain_text(text: str) -> Explanation:
    """Explains a log, or the JSON of a notebook."""
    return _explain(text[start : start + reading.CHUNK] for start in range(0, len(text), reading.CHUNK))


def explain_stream(binary_file: IO[bytes]) -> Explanation:
    """Explains a log or a notebook file, which may be compressed with gzip or xz.

    The file is read once and never sought in, so it may be a pipe. Raises OSError if it cannot be read.
    """
    # It is UTF-8, unless a byte order mark says UTF-16, as PowerShell's does.
    return _explain(webencodings.iter_decode(reading.unpacked_chunks(binary_file), "utf-8", errors="replace")[0])


def _explain(chunks: Iterator[str]) -> Explanation:
    head = next((chunk for chunk in chunks if chunk.strip("\ufeff \t\r\n")), None)
    if head is None:
        return Explanation("empty", "The log is empty.", next_steps=[_GIVE_OUTPUT])
    chunks, is_notebook, is_damaged = itertools.chain([head], chunks), reading.is_notebook(head), False
    if is_notebook:
        is_damaged = (outputs := reading.saved_outputs(notebook := "".join(chunks))) is None
        chunks = iter([notebook if outputs is None else outputs])
    if explanation := diagnose(LogFacts(chunks)):
        if is_damaged:
            explanation.notes.append("This notebook is damaged or cut short, so all of it was read, its source too.")
        return explanation
    # Stray bytes are no reason to refuse a log, so this is judged only when the text gave nothing.
    if len(_CONTROL.findall(head)) > _BINARY_SHARE * len(head):
        return Explanation("binary", _NOT_TEXT, next_steps=[_GIVE_OUTPUT])
    where = "The outputs saved in this notebook show" if is_notebook else "This log shows"
    headline = f"{where} no device-side assert and no other CUDA error."
    return Explanation("unrelated", headline, next_steps=[_GIVE_OUTPUT])
