"""A cell as the user typed it, and the same cell as plain Python."""

from __future__ import annotations

import ast
import contextlib
import re
import textwrap
import warnings
from dataclasses import dataclass
from functools import cached_property

from ..report import Site

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_RUNS_PYTHON = {"capture", "cudadebug", "prun", "time", "timeit"}
_TIMED_LINE = re.compile(r"(\s*(?:[\w, ]+=\s*)?)%(?:time|timeit|prun)\s+(?:-[a-z]\s*\d*\s+)*(.*)")
_ESCAPED_LINE = re.compile(r"(\s*)([\w, ]+=\s*)?(?:%[A-Za-z]|![^=]|\?)")


@dataclass
class Cell:
    text: str
    count: int | None = None  # the N of In [N]
    id: str | None = None
    failed: bool = False
    random_state: bytes | None = None  # as the cell began; only recent cells keep theirs

    @cached_property
    def lines(self) -> list[str]:
        return re.split(r"\r?\n", self.text)

    @cached_property
    def magics(self) -> list[str]:
        """The cell magics it starts with."""
        return [match[1] for line in self.lines[: self.body_start] if (match := _CELL_MAGIC.match(line))]

    @cached_property
    def body_start(self) -> int:
        """How many blank lines and cell magics come before the code."""
        return next((n for n, line in enumerate(self.lines) if line.strip() and not _CELL_MAGIC.match(line)), 0)

    @property
    def is_python(self) -> bool:
        return _RUNS_PYTHON.issuperset(self.magics)

    @cached_property
    def compiled_start(self) -> int:
        """How many lines IPython drops before it compiles. A last %%cudadebug line stays, as a comment."""
        if self.magics[-1:] != ["cudadebug"]:
            return self.body_start
        return max(n for n in range(self.body_start) if self.lines[n].strip())

    @property
    def body(self) -> str:
        """The code without its cell magics, numbered as when IPython compiles it."""
        return "\n" * (self.body_start - self.compiled_start) + "\n".join(self.lines[self.body_start :])

    def parse(self) -> ast.Module:
        """Its Python statements, with the editor's line numbers. Empty if it is not Python."""
        if self.is_python:
            body = self.lines[self.body_start :]
            for lines in (body, _without_magics(body)):
                with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # IPython reports a bad escape sequence itself
                    return ast.parse("\n" * self.body_start + textwrap.dedent("\n".join(lines)))
        return ast.Module([], [])

    def site(self, line: int, function: str | None = None) -> Site:
        code = self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""
        return Site(code, line, self.count, function=function, cell_id=self.id)

    def editor_line(self, compiled_line: int) -> int:
        """IPython drops the lines before the body, and joins a magic's continuation lines into one."""
        index = self.compiled_start
        for _ in range(compiled_line - 1):
            if index < len(self.lines) and _ESCAPED_LINE.match(self.lines[index]):
                while index < len(self.lines) - 1 and self.lines[index].endswith("\\"):
                    index += 1
            index += 1
        return index + 1


def _without_magics(lines: list[str]) -> list[str]:
    result, continued = [], False
    for line in lines:
        if continued:
            result.append("")
        elif timed := _TIMED_LINE.match(line):
            result.append(timed[1] + timed[2])
            continue
        elif escaped := _ESCAPED_LINE.match(line):
            result.append(escaped[1] + (f"{escaped[2]}None" if escaped[2] else "pass"))
        else:
            result.append(line)
            continue
        continued = line.endswith("\\")
    return result
