"""Reads a log, compressed or not, as text."""

from __future__ import annotations

import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from typing import IO, Any

import webencodings

CHUNK = 1 << 16
_GZIP, _XZ = b"\x1f\x8b", b"\xfd7zXZ\x00"
_HOW_TO_SALVAGE = "To explain the part that is whole, pipe it in through zcat or xzcat"


def text_chunks(file: IO[bytes]) -> Iterator[str]:
    """Returns the file's text in chunks. It is UTF-8, unless a byte order mark says UTF-16, as PowerShell's does."""
    chunks: Iterator[str] = webencodings.iter_decode(_unpacked_chunks(file), "utf-8", errors="replace")[0]
    return chunks


def _unpacked_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the file's bytes, and leaves it open. Raises OSError if it is compressed and damaged."""
    buffered: Any = file if hasattr(file, "peek") else io.BufferedReader(file)  # type: ignore[type-var]
    try:
        start = buffered.peek(len(_XZ))
        unpack: Any = gzip.open if start.startswith(_GZIP) else lzma.open
        stream = unpack(buffered) if start.startswith((_GZIP, _XZ)) else buffered
        # A short read is the last, or a terminal would ask for its end-of-file key again.
        while len(chunk := stream.read(CHUNK)) == CHUNK:
            yield chunk
        yield chunk
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise OSError(f"the compressed file is damaged or cut short ({error}). {_HOW_TO_SALVAGE}") from error
    finally:
        if buffered is not file:
            buffered.detach()
