"""The frames that a stop broke off, each with its source, its variables and its open blocks."""

import ast
import builtins
import functools
import gc
import inspect
import itertools
import linecache
import traceback
from collections import ChainMap
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from ...program.objects import peek
from ...program.source import document, frames
from ...program.source.cell import Cell
from ...program.source.document import Document, SourceFile, Statement
from ...program.source.nodes import called
from ...program.source.usage import LOOPS, nodes_in
from ...support import torch_internals, warning_filter
from . import held
from .held import AtStop, Refusal

ENTRIES = "_cudadoc_entries"  # the variable by which the code in `rest.py` finds its way back to the stop
_MAX_WRAPPED = 200


class Place:
    """One frame as it was at the stop. It does not keep the frame."""

    def __init__(self, frame: FrameType, at: AtStop) -> None:
        self.code, self.globals, self.is_users = frame.f_code, frame.f_globals, frames.is_users(frame)
        self.in_function = bool(self.code.co_flags & inspect.CO_OPTIMIZED)
        self.is_expression = self.in_function and self.code.co_name.startswith("<")  # a comprehension or a lambda
        self.locals = dict(frame.f_locals) if self.in_function else {}
        self.variables = ChainMap(self.locals, self.globals, vars(builtins))
        self.is_known = at.held is not None
        self.blocks, self.cells = at.held or ([], {})
        self.cell, self.lightning_run = frames.cell_of(self.code), at.lightning_run
        self._line, self._span = at.line, frames.span_at(self.code, at.instruction)
        self._resumed = self.locals.pop(ENTRIES, None)

    @property
    def package(self) -> str:
        return "" if self.is_users else str(self.globals.get("__name__")).partition(".")[0]

    def where(self, node: ast.stmt | None = None) -> str:
        """Names the line of a statement, or the line that was running."""
        return frames.site_at(self.code, -1, node.lineno if node else self._line).where

    @functools.cached_property
    def source(self) -> Document:
        """Returns the text that was compiled. For a cell, that has IPython's calls in place of its magics."""
        if self._resumed is not None:
            return self._resumed.source  # type: ignore[no-any-return]
        return SourceFile(self.code.co_filename, self.cell.body) if self.cell else document.file(self.code.co_filename)

    def require_source(self) -> None:
        """Raises Refusal unless `source` is what the frame was running. A file may have been edited since."""
        if self.cell or self._resumed is not None:
            return
        in_file = _compiled(self.code.co_filename, "".join(linecache.getlines(self.code.co_filename)))
        # A decorator may have renamed the code, as `torch.no_grad` does with its wrapper in newer torch.
        if not any(self.code.replace(co_name=each.co_name) == each for each in in_file):
            raise Refusal(f"the source of `{self.code.co_name}` is missing, or is not the code that was running")

    @functools.cached_property
    def _candidates(self) -> list[Statement]:
        """Lists the statements that may have been running. With columns there is one, and the last is the innermost."""
        line, column = self._line, self._span[2]
        found = [each for each in self.source.statements if each.line <= line <= (each.node.end_lineno or 0)]
        if column is not None:
            return [each for each in found if (each.line, each.node.col_offset) <= (line, column)][-1:]
        return [each for each in found if each.line == found[-1].line]

    @property
    def statement(self) -> Statement:
        if not self._candidates:
            raise Refusal(f"the source of `{self.code.co_name}` is missing")
        return self._candidates[-1]

    @property
    def around(self) -> list[Statement]:
        """Lists the running statement and those that hold it within its function, outermost first."""
        return within_function(self.statement) if self._candidates else []

    @property
    def loops(self) -> list[Statement]:
        """Lists the loops in whose body the frame was, outermost first."""
        pairs = itertools.pairwise(self.around)
        return [outer for outer, inner in pairs if isinstance(outer.node, LOOPS) and inner.node in outer.node.body]

    def call_of(self, inner: "Place") -> tuple[Statement, ast.Call]:
        """Returns the call that was running `inner`, and its statement."""
        end = self._span[1], self._span[3]
        calls = [
            (each, node)
            for each in self._candidates
            for node in nodes_in(each.node)
            if isinstance(node, ast.Call) and (end[1] is None or end == (node.end_lineno, node.end_col_offset))
            if self._is_direct(node, inner)
        ]
        if len(calls) != 1:
            raise Refusal(f"{self.where()} does not reach `{inner.code.co_name}` by a plain call")
        return calls[0]

    def _is_direct(self, call: ast.Call, inner: "Place") -> bool:
        """Says whether a call's result is that of this frame. It is not, if `map` or a class lies in between."""
        code, callee = inner.code, peek.evaluate(call.func, self.variables, _member)
        if callee is None and isinstance(call.func, ast.Attribute):  # a method of what a property returns
            callee = _member(inner.locals.get("self"), call.func.attr)
        while peek.is_a(callee, functools.partial, MethodType, staticmethod, classmethod):
            callee = callee.func if peek.is_a(callee, functools.partial) else callee.__func__
        if type(callee) is not FunctionType and not peek.is_a(callee, type):
            callee = _member(callee, "__call__")
        return (callee.__code__.co_name if type(callee) is FunctionType else called(call)) == code.co_name

    def loader_loop(self) -> Statement | None:
        """Returns the innermost loop that was drawing from a DataLoader. Raises Refusal if that is no statement."""
        kind = torch_internals.DataLoaderIterator
        drawing = [n for n, block in enumerate(self.blocks) if any(peek.is_a(each, kind) for each in wrapped(block))]
        if not drawing:
            return None
        openers: list[Statement] = []  # one for each open block
        for each in self.around[:-1]:
            is_open_for = isinstance(each.node, ast.For) and each in self.loops
            openers += [each] * (len(each.node.items) if isinstance(each.node, ast.With) else is_open_for)
        if drawing[-1] >= len(openers) or self.is_expression:
            reason = "the batches are drawn in a comprehension, or the stop came as one was drawn"
            raise Refusal(f"at {self.where()}, {reason}")
        return openers[drawing[-1]]


def places_of(stop: BaseException, cell: Cell) -> list[Place]:
    """Lists the frames from the cell's own down to the stopped call. It can be asked once for each stop."""
    at_stop, stack = held.take(stop), dict.fromkeys(frame for frame, _ in traceback.walk_tb(stop.__traceback__))
    places = [Place(frame, at_stop[id(frame)]) for frame in stack if id(frame) in at_stop]
    tops = [number for number, place in enumerate(places) if place.cell is cell and not place.in_function]
    return places[tops[-1] :] if tops else []


def within_function(statement: Statement) -> list[Statement]:
    """Lists a statement and those that hold it within its function, outermost first."""
    return [each for each in reversed(statement.ancestors) if each.definition is statement.definition]


def wrapped(iterator: object) -> Iterator[Any]:
    """Yields an iterator, and the iterators and progress bars within it, as in `enumerate(tqdm(loader))`."""
    waiting, seen = [iterator], {id(iterator)}
    while waiting and len(seen) < _MAX_WRAPPED:
        yield (outer := waiting.pop(0))
        parts = [] if is_progress_bar(outer) else [*gc.get_referents(outer), *peek.attributes(outer).values()]
        for part in parts if not peek.is_a(outer, torch_internals.DataLoaderIterator) else ():
            has_next = any("__next__" in members for _, _, members in peek.lineage(type(part)))
            is_link = type(part) is FrameType or (type(part) is tuple and type(outer) in (zip, map))
            if id(part) not in seen and (has_next or is_link or is_progress_bar(part)):
                seen.add(id(part))
                waiting.append(part)


def is_progress_bar(value: object) -> bool:
    return peek.inherits(value, "tqdm", "tqdm")


def _member(owner: object, name: str) -> Any:
    return inspect.getattr_static(owner, name, None)


@functools.lru_cache(maxsize=8)
def _compiled(filename: str, text: str) -> list[CodeType]:
    """Lists the code of a file and of all its functions."""
    try:
        with warning_filter.ignoring(module=filename.removesuffix(".py")):
            found = [compile(text, filename, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found
