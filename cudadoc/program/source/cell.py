"""A cell as the user typed it, and the same cell as plain Python."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...report import Site
from . import syntax
from .document import Document
from .usage import Usage, usage

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_RUNS_PYTHON = {"capture", "cudadebug", "prun", "time", "timeit"}


@dataclass
class Cell(Document):
    text: str
    count: int | None = None  # the N of In [N]
    id: str | None = None
    failed: bool = False
    random_state: bytes | None = None  # as the cell began; only recent cells keep theirs
    is_typed: bool = True  # False if another cell ran it, or if it is known only from saved state

    def __post_init__(self) -> None:
        self.lines = re.split(r"\r?\n", self.text)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the syntax tree, which can be too deep to pickle."""
        return {name: value for name, value in vars(self).items() if name not in ("tree", "statements")}

    @property
    def place(self) -> str:  # type: ignore[override]
        return "a cell" if self.count is None else f"In [{self.count}]"

    @cached_property
    def magics(self) -> list[str]:
        """Lists the cell magics that it starts with."""
        return [match[1] for line in self.lines[: self.body_start] if (match := _CELL_MAGIC.match(line))]

    @cached_property
    def body_start(self) -> int:
        """Counts the blank lines and cell magics that come before the code."""
        return next((n for n, line in enumerate(self.lines) if line.strip() and not _CELL_MAGIC.match(line)), 0)

    @property
    def is_python(self) -> bool:
        return _RUNS_PYTHON.issuperset(self.magics)

    @cached_property
    def compiled_start(self) -> int:
        """Counts the lines that IPython drops before it compiles. A last %%cudadebug line stays, as a comment."""
        if self.magics[-1:] != ["cudadebug"]:
            return self.body_start
        return max(n for n in range(self.body_start) if self.lines[n].strip())

    @property
    def body(self) -> str:
        """Returns the code without its cell magics, as IPython translates and numbers it."""
        return "\n" * (self.body_start - self.compiled_start) + self._translation.source

    @cached_property
    def python_lines(self) -> list[str]:
        return [""] * self.body_start + self._translation.plain if self.is_python else []

    @cached_property
    def usage(self) -> Usage:
        return usage(self.tree.body)

    def site(self, line: int, function: str | None = None) -> Site:
        return Site(super().site(line).code, line, self.count, function=function, cell_id=self.id)

    def editor_line(self, compiled_line: int) -> int:
        """Turns a line number of the compiled code, which lacks leading and continued lines, into the editor's."""
        index, origins = compiled_line - 1 - (self.body_start - self.compiled_start), self._translation.origins
        return self.body_start + (origins[index] if 0 <= index < len(origins) else index) + 1

    @cached_property
    def _translation(self) -> syntax.Translation:
        code = self.lines[self.body_start :]
        return syntax.translate(code) if self.is_python else syntax.Translation("\n".join(code), [], [])
