"""Proves the bad value behind a range error that PyTorch itself raised, on the CPU, where no call is checked.

The traceback's innermost frame still has its variables. So its statement is run again in a fork, under the guard.
"""

import ast
import itertools
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType, TracebackType
from typing import Any

import torch

from ..capture import callers
from ..capture.evidence.verdict import Evidence
from ..capture.watcher import Watcher
from ..program.source import frames
from ..sandbox import forked
from ..support import faults

_SECONDS = 10
_EXPRESSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")  # they have no statement to run


def evidence(watcher: Watcher, error: BaseException) -> Evidence | None:
    """Returns the evidence for PyTorch's own range error. None for any other error, or if it is not proven."""
    if type(error) not in (IndexError, RuntimeError):
        return None
    from ..logs.table import by_cpu_error  # few notebooks need the log reader

    site = frames.traceback_site(error.__traceback__)
    if not (site and by_cpu_error(faults.summary(error))):
        return None
    entries = frames.entries_without_own(error.__traceback__)[::-1]
    functional = list(itertools.takewhile(lambda each: each.tb_frame.f_globals is vars(torch.nn.functional), entries))
    entry = functional[-1] if functional else next(e for e in entries if e.tb_frame.f_code.co_name not in _EXPRESSIONS)
    if forked.can_contain():
        found = forked.results(lambda: _run_again(watcher, entry, error), _SECONDS)
    else:  # torch.nn.functional has none of the user's code
        found = list(_run_again(watcher, entry, error)) if functional else []
    # A statement that draws random numbers, or changes its own index, gives other values each time.
    if len(found) != 2 or found[0].finding != found[1].finding or found[0].finding.device != "cpu":
        return None
    library = itertools.takewhile(lambda frame: not frames.is_users(frame), (each.tb_frame for each in entries))
    finding = replace(found[0].finding, evidence="raised", site=site, frames=callers.library_sites(library))
    return replace(found[0], finding=finding)


def _run_again(watcher: Watcher, entry: TracebackType, error: BaseException) -> Iterator[Evidence]:
    """Yields what the guard finds in each of two runs of the entry's statement, if that raises the same without it."""
    frame, was_guarding = entry.tb_frame, watcher.guard
    with faults.may_fail("running a statement again"), torch.inference_mode():
        code, variables = _statement(entry), {**frame.f_globals, **frame.f_locals}
        if repr(_error_in(code, variables)) != repr(error):
            return
        watcher.switch(watcher.record, guard=True)
        try:
            for _ in range(2):
                stop = _error_in(code, variables)
                if found := watcher.stops.take().in_traceback(stop):
                    yield replace(found[1], finding=replace(found[1].finding, runs=None))
        finally:
            watcher.switch(watcher.record, was_guarding)


def _statement(entry: TracebackType) -> CodeType:
    """Compiles the statement that was running, without its block or its `return`, as code of the same name and file."""
    code = entry.tb_frame.f_code
    site = frames.site_at(code, entry.tb_lasti, entry.tb_lineno)
    if (document := frames.document_of(site)) is None:
        raise LookupError(f"the source of {site.where} is gone")
    typed = document.lines[site.line - 1]
    column = len(typed[: typed.index(site.code) + site.columns[0]].encode()) if site.columns else len(typed)
    begun = [each.node for each in document.statements if (each.line, each.node.col_offset) <= (site.line, column)]
    node: Any = begun[-1]
    if isinstance(node, ast.Return | ast.If | ast.While | ast.For):
        part = next(getattr(node, name) for name in ("value", "test", "iter") if hasattr(node, name))
        node = ast.copy_location(ast.Expr(part), part)
    return compile(ast.Module([node], []), code.co_filename, "exec").replace(co_name=code.co_name)


def _error_in(code: CodeType, variables: dict[str, Any]) -> Exception | None:
    try:
        exec(code, dict(variables))
    except Exception as error:
        return error
    return None
