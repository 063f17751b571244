"""Turns a file's bytes into chunks of text."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import IO

CHUNK = 1 << 16

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTAINERS = {
    b"\x1f\x8b\x08": "a binary file compressed with gzip",
    b"\xfd7zXZ\x00": "a binary file compressed with xz",
    b"\x28\xb5\x2f\xfd": "a binary file compressed with zstd",
    b"PK\x03\x04": "a binary zip archive or checkpoint",
    b"\x7fELF": "a binary program, library or core dump",
    b"\x89PNG": "a binary image",
    b"\xff\xd8\xff": "a binary image",
    b"%PDF-": "a binary PDF document",
}
_TEXT_BYTES = b"\a\b\t\n\f\r\x1b" + bytes(range(32, 256))


def read_head(file: IO[bytes]) -> bytes:
    """The first chunk. An unbuffered pipe may hand it over a few bytes at a time."""
    head = bytearray()
    while len(head) < CHUNK and (data := file.read(CHUNK - len(head))):
        head += data
    return bytes(head)


def container(head: bytes) -> str | None:
    """The kind of file, if its signature shows that it is not text."""
    return next((kind for signature, kind in _CONTAINERS.items() if head.startswith(signature)), None)


def looks_binary(head: bytes) -> bool:
    return _encoding(head) == "utf-8" and len(head.translate(None, _TEXT_BYTES)) > len(head) / 20


def decode(head: bytes, file: IO[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(_encoding(head))(errors="replace")
    data = head
    while data:
        # PowerShell's >> appends UTF-16 to a file of any encoding. Without its zero bytes that reads as ASCII.
        yield decoder.decode(data).replace("\0", "")
        # A terminal would ask for its end-of-file key again if it were read past the end.
        data = file.read(CHUNK) if len(head) == CHUNK else b""
    yield decoder.decode(b"", final=True)


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 0.47 * len(head) and min(even, odd) < 0.01 * len(head):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
