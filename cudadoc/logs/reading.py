"""Gets a program's output back as it was printed.

It unpacks and decodes a file, takes the outputs from a notebook, and undoes what terminals, browsers, editors and log
collectors have done to the text.
"""

import gzip
import html
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

CHUNK = 1 << 16
_GZIP, _XZ = b"\x1f\x8b", b"\xfd7zXZ\x00"
_HOW_TO_SALVAGE = "To explain the part that is whole, pipe it in through zcat or xzcat"
_NOTEBOOK_OPENING = re.compile(r'[\ufeff\s]*\{\s*"(cells|nbformat|nbformat_minor|metadata)"\s*:')
_NOTEBOOK_KEY = re.compile(r'"(?:cells|nbformat|kernelspec|language_info|colab|widgets)"\s*:')

_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x1b|[\\\"'/nrt])")
_ESCAPED = {"n": "\n", "r": "\n", "t": " ", "x1b": "\x1b"}
# Only such lines are unescaped: a Windows path holds \n and \t too.
_SIGN_OF_ESCAPES = re.compile(r'\\(?:u00[0-9a-fA-F]{2}|x1b\[|n["\']|n +File |nCUDA |", line )|failed\.\\n|last\):\\n')
_TAG = re.compile(r"<(?:(br ?/?|/p|/div)|/?(?:span|pre|code|font|div|p|b|a)(?: [\w-]{1,20}=[^<>]{0,300})?)>")
_ENTITY = re.compile(r"&(?:amp;){0,3}(#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-z]{2,6});")
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|\([0B])")
# Pasting drops the escape character, or shows it as a symbol, and leaves the rest of the colour code.
_BARE_COLOUR = re.compile(r"\[[0-9][0-9;]{0,24}m")
_PASTED_COLOUR = re.compile(r"(?:[\ufffd\u241b]|\^\[|#033)?" + _BARE_COLOUR.pattern)
_EDITOR_LINK = re.compile(r"\[([^\[\]\n]{1,300})\]\((?:vscode-|file:|https?:)[^()\s]{0,600}\)")
_INVISIBLE = re.compile(r"[\0-\t\v-\x1f\x7f-\x9f\xad\u061c\u200b-\u200f\u2029-\u202e\u2060-\u2069\ud800-\udfff\ufeff]")
# Each plain character, and those that editors put in its place. An error may follow a progress bar's carriage return.
_LOOKALIKES = {" ": "\t\xa0\u202f\u3000", "\n": "\u2028\r", "'": "\u2018\u2019", '"': "\u201c\u201d"}


def unpacked_chunks(file: IO[bytes]) -> Iterator[bytes]:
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


def is_notebook(head: str) -> bool:
    return bool(_NOTEBOOK_OPENING.match(head) and _NOTEBOOK_KEY.search(head))


def saved_outputs(notebook: str) -> str | None:
    """Returns the text of every stream, result and traceback in a notebook's JSON, or None if that is damaged."""
    parts = []
    try:
        for cell in json.loads(notebook.lstrip("\ufeff"), strict=False)["cells"]:
            for output in cell.get("outputs", []):
                parts.append("".join(output.get("text", "")))  # a text is a string or a list of lines
                if "data" in output:
                    parts += ["".join(output["data"].get("text/plain", "")), "\n"]
                if "ename" in output:
                    parts += [f"{line}\n" for line in (f"{output['ename']}: {output['evalue']}", *output["traceback"])]
            parts.append("\n")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return "".join(parts)


def clean(chunks: Iterable[str]) -> Iterator[str]:
    """Yields pieces of bounded size that are safe to print: their only control character is the line feed."""
    rest = ""
    for chunk in chunks:
        rest += chunk.replace("\0", "")  # first, since PowerShell's >> leaves one after each letter
        if len(rest) >= CHUNK:
            # Cut where no colour code, entity or CRLF can be split.
            cut = rest.rfind("\n") + 1 or rest.rfind(" ") + 1 or len(rest)
            yield _clean(rest[:cut])
            rest = rest[cut:]
    yield _clean(rest)


def _unescaped(escape: re.Match[str]) -> str:
    """Resolves a backslash escape of a JSON or Python string."""
    code = escape[0][1:]
    return chr(int(code[1:], 16)) if code[0] == "u" else _ESCAPED.get(code, code)


def _clean(text: str) -> str:
    if "\\" in text and _SIGN_OF_ESCAPES.search(text):
        lines = text.split("\n")
        text = "\n".join(_ESCAPE.sub(_unescaped, line) if _SIGN_OF_ESCAPES.search(line) else line for line in lines)
    text = _TAG.sub(lambda tag: "\n" if tag[1] else "", text)
    text = _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]};"), text)
    text = _TERMINAL_CODE.sub("", text)
    if _BARE_COLOUR.search(text):
        text = _PASTED_COLOUR.sub("", text)
    if "](" in text:
        text = _EDITOR_LINK.sub(r"\1", text)
    text = text.replace("\r\n", "\n")
    for plain, lookalikes in _LOOKALIKES.items():
        for lookalike in lookalikes:
            text = text.replace(lookalike, plain)
    return _INVISIBLE.sub("", text)
