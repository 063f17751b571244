"""Streams the saved outputs out of a notebook file.

`json.load` would hold the whole notebook, images included, and would refuse one that was cut short.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from .cleaning import unescape

_OPENING = re.compile(r'[\ufeff\s]*\{\s*"(cells|worksheets|nbformat|nbformat_minor|metadata)"\s*:')
_NOTEBOOK_KEY = re.compile(r'"(?:cells|worksheets|nbformat|kernelspec|language_info|colab|widgets)"\s*:')
_STRUCTURE = re.compile(r'["{}\[\]:,]')
_STRING_BODY = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\[^u]|\\u(?=.{4})){0,1000}', re.DOTALL)
_DEEPEST = 32
_LONGEST_KEY = 32
# The keys whose strings are output, and what follows each string. Source code and images are left out.
_ENDINGS = {"text": "", "text/plain": "", "traceback": "\n", "ename": ": ", "evalue": "\n"}


def is_notebook(head: str) -> bool:
    return bool(_OPENING.match(head) and _NOTEBOOK_KEY.search(head))


def outputs(chunks: Iterable[str]) -> Iterator[str]:
    """Yields the text of every stream, result and traceback, in the file's order."""
    keys: list[str] = []  # for each open object or array, the key that it stands under
    too_deep = 0
    key = string = ""
    ending: str | None = None  # what follows each string here, or None where strings are no output
    in_array = False
    for token, text in _tokens(chunks):
        if token == "text":
            string = (string + text[:_LONGEST_KEY])[:_LONGEST_KEY]
            if ending is not None:
                yield unescape(text)
        elif token == '"':
            if ending:
                yield ending
        elif token == ":":
            key, in_array = string, False
            ending = _ENDINGS.get(key) if "outputs" in keys and "metadata" not in keys else None
        elif token == ",":
            ending = ending if in_array else None
        elif token in "{[":
            in_array = token == "["
            ending = ending if in_array else None
            if len(keys) < _DEEPEST:
                keys.append(key)
            else:
                too_deep += 1
            key = ""
        else:
            key, ending, in_array = "", None, False
            if too_deep:
                too_deep -= 1
            elif keys and keys.pop() in ("outputs", "data"):
                yield "\n"
        if token not in ("text", '"'):
            string = ""


def _tokens(chunks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields JSON's punctuation. A string comes as any number of ("text", part), and then its closing quote."""
    rest, in_string = "", False
    for chunk in chunks:
        rest += chunk
        position = 0
        while position < len(rest):
            if not in_string:
                found = _STRUCTURE.search(rest, position)
                position = found.end() if found else len(rest)
                if found and not (in_string := found[0] == '"'):
                    yield found[0], ""
            elif rest[position] == '"':
                position, in_string = position + 1, False
                yield '"', ""
            elif (body := _STRING_BODY.match(rest, position)) and body[0]:
                position = body.end()
                yield "text", body[0]
            else:
                break  # the chunk ends within an escape
        rest = rest[position:]
