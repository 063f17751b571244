"""Keeps the cells that have run, and ties each to the file name that IPython compiled it under."""

from __future__ import annotations

import linecache
import re
import sys
from typing import Any

from ..program.source import frames
from ..program.source.cell import Cell

_RANDOM_STATES_KEPT = 100
_CELL_FILE = re.compile(r"<ipython-input-|ipykernel_\d+[/\\]\d+\.py$|ipython-input-[\d-]+\.py$")


class History:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.running: Cell | None = None
        self._shown_before = id(_last_shown())  # a reference would keep its frames alive
        typed = getattr(shell.history_manager, "input_hist_raw", [])
        self.cells = [Cell(text, count) for count, text in enumerate(typed) if text.strip()]
        self._match_earlier_cells()
        self._cache = shell.compile.cache
        shell.compile.cache = self._on_compile

    def close(self) -> None:
        if vars(self._shell.compile).get("cache") == self._on_compile:
            del self._shell.compile.cache

    def begin(self, text: str, cell_id: str | None) -> Cell:
        self.running, self._shown_before = Cell(text, id=cell_id), id(_last_shown())
        self.cells.append(self.running)
        if len(self.cells) > _RANDOM_STATES_KEPT:
            self.cells[-_RANDOM_STATES_KEPT - 1].random_state = None
        return self.running

    def before(self, cell: Cell) -> list[Cell]:
        return self.cells[: next(n for n, each in enumerate(self.cells) if each is cell)]

    def shown_error(self) -> BaseException | None:
        """The last exception that IPython showed during the running cell."""
        shown = _last_shown()
        return shown if self.running and id(shown) != self._shown_before else None

    def last_error(self) -> tuple[BaseException | None, Cell | None]:
        """The newest exception that IPython showed, and the cell that raised it."""
        error = _last_shown()
        traceback = getattr(error, "__traceback__", None)
        while traceback and traceback.tb_frame.f_code.co_filename not in frames.cells:
            traceback = traceback.tb_next
        return error, frames.cells[traceback.tb_frame.f_code.co_filename] if traceback else None

    def _on_compile(self, code: str, number: int = 0, *args: Any, **kwargs: Any) -> Any:
        filename = self._cache(code, number, *args, **kwargs)
        raw, cell = kwargs.get("raw_code") or code, self.running
        if cell is None or raw.strip() not in cell.text:  # run silently, or by run_cell() from inside a cell
            if cell is not None:
                frames.register(filename, Cell(raw))
            return filename
        if cell.count is None:
            cell.count = number
        frames.register(filename, cell)
        return filename

    def _match_earlier_cells(self) -> None:
        """Functions defined before cudadoc was loaded are known only by their file names and compiled source."""
        parsed = getattr(self._shell.history_manager, "input_hist_parsed", [])
        by_source = {parsed[n].strip(): cell for cell in self.cells if (n := cell.count or 0) < len(parsed)}
        for filename, entry in list(linecache.cache.items()):
            if len(entry) == 4 and _CELL_FILE.search(filename):
                source = "".join(entry[2])
                frames.register(filename, by_source.get(source.strip()) or Cell(source))


def _last_shown() -> BaseException | None:
    return getattr(sys, "last_value", None)
