"""Feeds the history of cells from IPython's hooks, and knows which cell is running."""

import linecache
import re
import sys
import traceback
from typing import Any

from ..program.source import history
from ..program.source.cell import Cell

_RANDOM_STATES_KEPT = 100
_CELL_FILE = re.compile(r"<ipython-input-|ipykernel_\d+[/\\]\d+\.py$|ipython-input-[\d-]+\.py$")


class HistoryFeed:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.running: Cell | None = None
        self._shown_before = id(_last_shown())  # a reference would keep its frames alive
        _catch_up(shell.history_manager)
        self._cache = shell.compile.cache
        shell.compile.cache = self._on_compile

    def close(self) -> None:
        if vars(self._shell.compile).get("cache") == self._on_compile:
            del self._shell.compile.cache

    def begin(self, text: str, cell_id: str | None) -> Cell:
        """Adds a run of this text to the history, and returns it."""
        self.running, self._shown_before = Cell(text, id=cell_id), id(_last_shown())
        history.runs.append(self.running)
        for cell in history.runs[:-_RANDOM_STATES_KEPT]:
            cell.random_state = None
        return self.running

    def shown_error(self) -> BaseException | None:
        """Returns the last exception that IPython showed during the running cell."""
        shown = _last_shown()
        return shown if self.running and id(shown) != self._shown_before else None

    def last_error(self) -> tuple[BaseException | None, Cell | None]:
        """Returns the newest exception that IPython showed, and the cell that raised it."""
        error = _last_shown()
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
        return error, next(filter(None, map(history.by_filename.get, files)), None)

    def _on_compile(self, code: str, number: int = 0, *args: Any, **kwargs: Any) -> Any:
        filename = self._cache(code, number, *args, **kwargs)
        raw, cell = kwargs.get("raw_code") or code, self.running
        if cell is None:  # the code is run silently
            return filename
        if raw.strip() not in cell.text:  # the cell called run_cell()
            cell = Cell(raw, is_typed=False)
        elif cell.count is None:
            cell.count = number
        history.register(filename, cell)
        return filename


def _catch_up(manager: Any) -> None:
    """Makes the typed runs those that IPython lists, so that the cells which ran without cudadoc are among them.

    A run that is known from before %reload_ext is kept. One that %reset made IPython forget no longer counts as typed.
    """
    known: dict[str, list[Cell]] = {}
    for cell in history.typed():
        known.setdefault(cell.text.strip(), []).append(cell)
    inputs = zip(getattr(manager, "input_hist_raw", []), getattr(manager, "input_hist_parsed", []), strict=False)
    listed: list[Cell] = []
    by_source: dict[str, Cell] = {}
    for count, (text, source) in reversed(list(enumerate(inputs))):
        if text.strip():
            same = known.get(text.strip())
            listed.append(same.pop() if same else Cell(text, count))
            by_source.setdefault(source.strip(), listed[-1])
    kept = set(map(id, listed))
    others = [cell for cell in history.runs if id(cell) not in kept]
    for filename, entry in list(linecache.cache.items()):  # all that tells which cell defined a function
        if len(entry) == 4 and _CELL_FILE.search(filename):
            source = "".join(entry[2])
            if source.strip() in by_source:
                history.by_filename[filename] = by_source[source.strip()]
            elif filename not in history.by_filename:
                history.by_filename[filename] = cell = Cell(source)
                others.append(cell)
    for cell in others:
        cell.is_typed = False
    history.runs[:] = [*others, *reversed(listed)]


def _last_shown() -> BaseException | None:
    return getattr(sys, "last_value", None)
