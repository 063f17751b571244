"""Undoes what terminals, browsers, editors and log collectors do to a program's output."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

_LONGEST_LINE = 1 << 16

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
_LOOKALIKES = {  # each plain character, and those that editors and keyboards put in its place
    " ": "\t\xa0\u202f\u3000",
    "\n": "\u2028\r",  # a progress bar redraws after a bare carriage return, and an error may follow on its line
    "'": "\u2018\u2019",
    '"': "\u201c\u201d",
    "-": "\u2013\u2011",
    "(": "\uff08",
    ")": "\uff09",
    ",": "\uff0c",
    ":": "\uff1a",
}


def clean(chunks: Iterable[str]) -> Iterator[str]:
    """Yields pieces of bounded size that are safe to print: their only control character is the line feed."""
    rest = ""
    for chunk in chunks:
        rest += chunk.replace("\0", "")  # first, since PowerShell's >> leaves one after each letter
        if len(rest) >= _LONGEST_LINE:
            # Cut where no colour code, entity or CRLF can be split.
            cut = rest.rfind("\n") + 1 or rest.rfind(" ") + 1 or len(rest)
            yield _clean(rest[:cut])
            rest = rest[cut:]
    yield _clean(rest)


def unescape(text: str) -> str:
    """Resolves the backslash escapes of a JSON or Python string."""
    return _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[0][1:]
    return chr(int(code[1:], 16)) if code[0] == "u" else _ESCAPED.get(code, code)


def _clean(text: str) -> str:
    if "\\" in text and _SIGN_OF_ESCAPES.search(text):
        text = "\n".join(unescape(line) if _SIGN_OF_ESCAPES.search(line) else line for line in text.split("\n"))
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
