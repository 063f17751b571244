"""Searches the user's recent source, nearest to the failure first. Only the lines that match are parsed."""

from __future__ import annotations

import linecache
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..report import Site
from ..source import frames
from .statement import Statement, names_in

_MAX_LINES = 1500
_MAX_MATCHES = 6
_MAX_FEEDING = 10
_MAX_NAMES = 16
_TARGETS = re.compile(r"\s*(?:for (.{1,80}?) in |([^=#(\s][^=#(]{0,80}?)[-+*/|&]?=(?!=))")
_TARGET_NAME = re.compile(r"(?:^|,)\s*(\w+)")
_LIBRARIES = {"torch", "nn", "F", "np", "pd", "math", "self", "device", "len", "range", "int", "float", "enumerate"}


class _Document(NamedTuple):
    place: str
    lines: list[str]


class Program:
    def __init__(self, site: Site) -> None:
        self._order = list(islice(_nearest_first(site), _MAX_LINES))
        self._parsed: dict[tuple[str, int], Statement | None] = {}

    def at(self, site: Site) -> Statement | None:
        document = _document(site)
        if 0 < site.line <= len(document.lines) and document.lines[site.line - 1].strip() == site.code:
            return self._statement(document, site.line - 1)
        found = Statement.at([site.code], 0, document.place)
        if found:
            found.line = site.line
        return found

    def search(self, *words: str) -> Iterator[Statement]:
        """The first few statements that hold one of these words, outside comments."""
        pattern = re.compile("|".join(map(re.escape, words)))
        matches = (
            (document, index)
            for line, document, index in self._order
            if pattern.search(line) and pattern.search(line.partition("#")[0]) and "import " not in line
        )
        return filter(None, (self._statement(*match) for match in islice(matches, _MAX_MATCHES)))

    def assignments(self, name: str) -> Iterator[Statement]:
        """The statements that bind this name or write into it."""
        for line, document, index in self._order:
            if (
                name in line
                and (targets := _TARGETS.match(line))
                and name in _TARGET_NAME.findall(targets[1].replace("(", "") if targets[1] else targets[2])
                and (found := self._statement(document, index))
            ):
                yield found

    def feeding(self, names: Iterable[str]) -> list[Statement]:
        """The statements that these names probably got their values from, and so on backwards."""
        found: list[Statement] = []
        queue, seen = deque(names), set(_LIBRARIES)
        while queue and len(found) < _MAX_FEEDING and len(seen) < len(_LIBRARIES) + _MAX_NAMES:
            if (name := queue.popleft()) in seen:
                continue
            seen.add(name)
            for statement in islice(self.assignments(name), 4):
                found.append(statement)
                queue += names_in(statement.node)
                if _is_fresh(statement, name):
                    break
        return found

    def _statement(self, document: _Document, index: int) -> Statement | None:
        if (key := (document.place, index)) not in self._parsed:
            self._parsed[key] = Statement.at(document.lines, index, document.place)
        return self._parsed[key]


def _is_fresh(statement: Statement, name: str) -> bool:
    """Whether it binds the name without using what the name held before."""
    uses = len(re.findall(rf"(?<![.\w]){name}\b", statement.text))
    return uses == 1 and not re.match(rf"{name}\s*(\[|\.|[-+*/|&]=)", statement.text)


def _document(site: Site) -> _Document:
    if site.file:
        return _Document(site.file, [line.rstrip("\r\n") for line in linecache.getlines(site.file)])
    cell = next((cell for cell in reversed(frames.cells.values()) if cell.count == site.cell), None)
    return _Document(_place(site.cell), cell.lines if cell else [])


def _place(count: int | None) -> str:
    return "a cell" if count is None else f"In [{count}]"


def _nearest_first(site: Site) -> Iterator[tuple[str, _Document, int]]:
    """The lines above the site, then those below it if it is in a function, then the other cells from the newest."""
    own = _document(site)
    above = min(site.line - 1, len(own.lines))
    parts: list[tuple[_Document, Iterable[int]]] = [(own, reversed(range(above)))]
    if site.function:
        parts.append((own, range(site.line, len(own.lines))))
    for cell in islice(reversed(frames.cells.values()), _MAX_LINES // 10):
        if cell.lines is not own.lines:
            parts.append((_Document(_place(cell.count), cell.lines), reversed(range(len(cell.lines)))))
    for document, indices in parts:
        for index in indices:
            yield document.lines[index][:200], document, index
