"""Tells the user's frames from libraries', and turns a frame into a Site."""

import functools
import itertools
import linecache
import re
from types import CodeType, FrameType, TracebackType
from typing import Any

from ...report import Site
from . import document, history, libraries
from .cell import Cell

_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")  # a function after a graph break
_TIMED = {"<timed exec>", "<timed eval>", "<magic-timeit>"}  # what %time and %timeit compile has no source

library_files: set[str] = set()  # the installed files met so far: a short cut for those who walk the stack often


def is_own(code: CodeType) -> bool:
    """Says whether this is cudadoc's code."""
    return code.co_filename.startswith(libraries.OWN_FOLDER)


def is_users(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    if filename in history.by_filename:
        return True
    if filename in _TIMED:
        return _timed_cell(frame.f_code) is not None
    return _is_users_file(filename, str(frame.f_globals.get("__name__")))


@functools.lru_cache(maxsize=4096)
def _is_users_file(filename: str, module: str) -> bool:
    if filename.startswith("<"):
        return False
    if libraries.holds(filename):
        library_files.add(filename)
        return False
    return not libraries.owns(module)


def document_of(site: Site) -> document.Document | None:
    """Returns the cell or file that holds a site's line, or None if its source is gone or has changed."""
    return document.document_with(site, [document.file(site.file)] if site.file else history.runs)


def statement_at(site: Site) -> document.Statement | None:
    return found.statement_at(site.line) if (found := document_of(site)) else None


def cell_of(code: CodeType) -> Cell | None:
    return _timed_cell(code) if code.co_filename in _TIMED else history.by_filename.get(code.co_filename)


def _timed_cell(code: CodeType) -> Cell | None:
    """Returns the cell whose %%time body holds this code. For a %time line there is none: its caller is the site."""
    timed = [cell for cell in reversed(history.runs) if {"time", "timeit"} & set(cell.magics)]
    if code.co_name.startswith("<") or (code.co_filename == "<magic-timeit>" and code.co_name == "inner"):
        newest = history.runs[-1] if history.runs else None
        return newest if timed and timed[0] is newest else None
    for cell in timed:
        first = cell.editor_line(code.co_firstlineno) - 1
        if any(f" {code.co_name}" in line for line in cell.lines[first : first + 4]):  # decorators come first
            return cell
    return None


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Returns the innermost frame of the user's own code, from this one outwards."""
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType) -> Site:
    return site_at(frame.f_code, frame.f_lasti, frame.f_lineno)


def site_at(code: CodeType, instruction: int, line: int) -> Site:
    function = None if code.co_name.startswith("<") else _RESUMED.sub(r"\1", code.co_name)
    if (cell := cell_of(code)) is None:
        typed = linecache.getline(code.co_filename, line)
        site = Site(typed.strip(), line, file=code.co_filename, function=function)
    else:
        site = cell.site(cell.editor_line(line), function)
        typed = cell.lines[site.line - 1] if site.code else ""
    if not site.code.startswith(("%", "!")):
        site.columns = _columns(code, instruction, line, typed)
    return site


def entries_without_own(entry: TracebackType | None) -> list[TracebackType]:
    """Lists a traceback's entries, outermost first, without those of cudadoc's frames."""
    kept = []
    while entry:
        if not is_own(entry.tb_frame.f_code):
            kept.append(entry)
        entry = entry.tb_next
    return kept


def linked(entries: list[TracebackType]) -> TracebackType | None:
    """Returns a new traceback of just these entries."""
    traceback = None
    for each in reversed(entries):
        traceback = TracebackType(traceback, each.tb_frame, each.tb_lasti, each.tb_lineno or 0)
    return traceback


def traceback_site(traceback: TracebackType | None) -> Site | None:
    """Returns the innermost line of the user's own code in a traceback."""
    for entry in reversed(entries_without_own(traceback)):
        if is_users(entry.tb_frame) and not calls_compiled_graph(entry.tb_frame.f_code, entry.tb_lineno):
            return site_at(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)
    return None


def line_in(cell: Cell, error: BaseException | None) -> int | None:
    """Returns the line of a cell's top level that was running when an error came."""
    for entry in entries_without_own(error.__traceback__ if error else None):
        if history.by_filename.get(entry.tb_frame.f_code.co_filename) is cell and not cell.magics:
            return cell.editor_line(entry.tb_lineno)
    return None


def calls_compiled_graph(code: CodeType, line: int) -> bool:
    """Says whether a line stands for a call of a graph, for which Dynamo gives the function's first line."""
    graphs = ("__compiled_fn", "__resume_at")
    return line == code.co_firstlineno and any(name.startswith(graphs) for name in code.co_names)


def span_at(code: CodeType, instruction: int) -> tuple[Any, ...]:
    """Returns an instruction's first and last line, and its first and last column. Python 3.10 keeps none of them."""
    spans = code.co_positions() if hasattr(code, "co_positions") and instruction >= 0 else iter(())
    return next(itertools.islice(spans, max(0, instruction // 2), None), (None,) * 4)


def _columns(code: CodeType, instruction: int, line: int, typed: str) -> list[int] | None:
    first, last, start, end = span_at(code, instruction)
    if first != line or start is None or end is None:
        return None
    encoded, indent, width = typed.encode(errors="replace"), len(typed) - len(typed.lstrip()), len(typed.strip())
    start, end = (len(encoded[:offset].decode(errors="ignore")) - indent for offset in (start, end))
    end = end if last == line else width
    return [start, end] if 0 <= start < end <= width else None
