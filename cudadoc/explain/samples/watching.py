"""Watches one sample being read or one batch being collated: the files opened, the entries looked up, the lines run.

It installs a trace function, so it is only for a fork or the replay's process.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from ...program.objects.peek import is_a
from ...program.objects.walk import children
from ...program.source import frames
from ...program.source.document import Statement
from ...program.source.usage import reads_and_binds
from ...report import Site
from ...support import faults, torch_internals
from . import files
from .likeness import Likeness
from .lookups import Lookup, lookups_in

_READS_FILE = re.compile("read|load|open|(?<!fs)decode", re.IGNORECASE)
_WRITING_MODE = re.compile("[wax][bt]?")
_MAX_STATEMENTS = 400


class _Line(NamedTuple):
    site: Site
    computes: bool  # it calculates or overwrites, where others only read, copy and convert


@dataclass
class Reading:
    result: Any = None
    files: list[str] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    lines: list[Site] = field(default_factory=list)  # those of the user's that the bad value passed through
    is_computed: bool = False  # by the first of them


def watch(work: Callable[[], Any], likeness: Likeness | None = None, statements: bool = True) -> Reading:
    """Without `statements`, it sees only the files, and is quicker."""
    tracer = _Tracer(likeness, _MAX_STATEMENTS if statements else 0)
    previous = sys.gettrace()
    with files.noting() as opened:
        sys.settrace(tracer.on_call)
        try:
            result = work()
        finally:
            sys.settrace(previous)
    lines = list({line.site.where: line.site for line in tracer.lines}.values())
    return Reading(result, opened, tracer.lookups, lines, bool(lines) and tracer.lines[0].computes)


class _Tracer:
    def __init__(self, likeness: Likeness | None, budget: int) -> None:
        self.likeness, self.budget = likeness, budget
        self.lookups: list[Lookup] = []
        self.lines: list[_Line] = []
        self.calls: list[_Call] = []

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if frames.is_own(code):
            return None
        if frames.is_users(frame):
            is_followed = not code.co_name.endswith(("comp>", "<genexpr>"))
        else:
            if _READS_FILE.search(code.co_name) and not _is_told_to_write(frame):  # native code may open the file
                for name in code.co_varnames[: min(2, code.co_argcount)]:
                    files.note(frame.f_locals.get(name), frame)
            is_followed = code.co_varnames[:1] == ("self",) and is_a(frame.f_locals.get("self"), Dataset)
            is_followed = is_followed and not frame.f_globals.get("__name__", "").startswith("torch.")
        if self.budget <= 0 or not is_followed:
            return None
        self.calls.append(call := _Call(self, frame))
        return call.on_event


def _is_told_to_write(frame: FrameType) -> bool:
    given = dict(frame.f_locals)
    packed = [given.get("args"), given.get("kwargs")]
    modes = [given.get("mode"), *(part for each in packed for _, part in children(each))]
    return any(type(part) is str and _WRITING_MODE.fullmatch(part) for part in modes)


class _Touch(NamedTuple):
    """A statement after which these variables held the value, or which returned it."""

    names: set[str]
    reads: set[str]
    lines: list[_Line]  # those of the functions that it called, then its own


class _Call:
    """Follows one call of a function, a statement at a time."""

    def __init__(self, tracer: _Tracer, frame: FrameType) -> None:
        self._tracer, self._is_users = tracer, frames.is_users(frame)
        self._statement: Statement | None = None
        self._site = frames.site_of(frame)
        self._held: dict[str, int] = {}  # the variables that hold the value, with the id of each
        self._before: set[str] = set()  # those that hold an array without it
        self._touches: list[_Touch] = []
        self.called: list[_Line] = []  # from the functions that the current statement has called
        # An index can equal a bad label by chance, so a whole number counts only once the function has bound it.
        self._ignored = {"self", *(name for name, value in frame.f_locals.items() if type(value) is int)}
        self._look(frame, set(frame.f_locals))

    def on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        with faults.optional("following a sample"), torch_internals.DisableTorchFunction():
            if event == "line" and self._tracer.budget > 0:
                site = frames.site_of(frame)
                if (statement := frames.statement_at(site)) is not self._statement:
                    self._end_statement(frame)
                    self._tracer.budget -= 1
                    self._statement, self._site = statement, site
                    self._tracer.lookups += lookups_in(statement.node, frame) if statement else ()
            elif event == "return":
                self._end_call(frame, result)
        return self.on_event

    def _look(self, frame: FrameType, names: set[str]) -> dict[str, str]:
        """Returns the variables that have newly got the value, each with the path to it."""
        likeness, values, new = self._tracer.likeness, dict(frame.f_locals), {}
        for name in (names - self._ignored) & values.keys() if likeness and self._is_users else ():
            scores = likeness.by_path(values[name]) if likeness else {}
            if scores and self._held.get(name) != id(values[name]):
                new[name], self._held[name] = max(scores, key=scores.__getitem__), id(values[name])
            elif not scores:
                self._held.pop(name, None)
                if hasattr(type(values[name]), "__array_interface__") or is_a(values[name], Tensor):
                    self._before.add(name)
        return new

    def _end_statement(self, frame: FrameType) -> None:
        called, self.called = self.called, []
        if self._statement is None or isinstance(self._statement.node, ast.Return):
            self.called = called
            return
        reads, binds = reads_and_binds(self._statement.node)
        was_held = bool(reads & self._held.keys())
        self._ignored -= binds
        if new := self._look(frame, (reads | binds) & {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}):
            value = getattr(self._statement.node, "value", None)
            is_in_place = not binds & new.keys() or isinstance(self._statement.node, ast.AugAssign)
            node = _node_at(value, next(iter(new.values()))) if value and not is_in_place else None
            is_only_packed = isinstance(node, ast.Name) and was_held
            overwrites = bool(new.keys() & reads & self._before)
            computes = not was_held and (overwrites or _calculates(node))
            own = [] if is_only_packed else [_Line(self._site_of(node), computes)]
            self._touches.append(_Touch(set(new), reads, called + own))

    def _end_call(self, frame: FrameType, result: Any) -> None:
        is_lambda = frame.f_code.co_name == "<lambda>"
        if not is_lambda:
            self._end_statement(frame)
        tracer = self._tracer
        tracer.calls.remove(self)
        scores = tracer.likeness.by_path(result) if tracer.likeness else {}
        if not scores:
            return
        lines, wanted = self.called, set(self._held)
        statement = self._statement and self._statement.node
        if self._is_users and is_lambda and not self._held:
            lines = [*lines, _Line(self._site, False)]
        elif self._is_users and isinstance(statement, ast.Return) and statement.value:
            node = _node_at(statement.value, max(scores, key=scores.__getitem__))
            wanted = reads_and_binds(ast.Expr(node))[0]
            if not isinstance(node, ast.Name) and (node is not statement.value or not lines):
                computes = not lines and not wanted & self._held.keys() and _calculates(node)
                lines = [*lines, _Line(self._site_of(node), computes)]
        for touch in reversed(self._touches):
            if touch.names & wanted:
                lines, wanted = touch.lines + lines, wanted | touch.reads
        (tracer.calls[-1].called if tracer.calls else tracer.lines).extend(lines)

    def _site_of(self, node: ast.expr | None) -> Site:
        assert self._statement
        return self._statement.document.site(node.lineno if node else self._statement.line, self._site.function)


def _node_at(node: ast.expr, path: str) -> ast.expr:
    """The element of a tuple, list or dict literal that a path leads to."""
    steps: list[tuple[str, ast.expr]] = []
    if isinstance(node, (ast.Tuple, ast.List)):
        steps = [(f"[{number}]", element) for number, element in enumerate(node.elts)]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        steps = [(f"[{key.value!r}]", value) for key, value in pairs if isinstance(key, ast.Constant)]
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
        steps = [(f"[{keyword.arg!r}]", keyword.value) for keyword in node.keywords]
    return next((_node_at(part, path[len(step) :]) for step, part in steps if path.startswith(step)), node)


def _calculates(node: ast.AST | None) -> bool:
    """Whether there is arithmetic on the value itself, and not only in an index, a file's name or an option."""
    if isinstance(node, ast.BinOp):
        return not any(
            isinstance(part, ast.JoinedStr) or type(getattr(part, "value", 0)) is str
            for part in (node.left, node.right)
        )
    if isinstance(node, ast.Call):
        return _calculates(node.func) or any(map(_calculates, node.args[:1]))
    return isinstance(node, (ast.Attribute, ast.Subscript)) and _calculates(node.value)
