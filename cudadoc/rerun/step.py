"""Finds the step that a stop broke off, in the frames of its traceback, and the variables that the step needs.

A step is one call of a library's step method, or else the body of the user's loop up to the failing statement. With no
loop, it is the statements since the last loop. Nothing here runs any of the user's code.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import torch

from ..program.adapters import adapt
from ..program.objects.peek import attribute, is_a
from ..program.objects.walk import contents
from ..program.source import frames
from ..program.source.cell import Cell
from ..program.source.document import Document, Statement
from ..program.source.slicing import Program
from ..program.source.usage import DEFINITIONS, blocks_of, reads_and_binds, statements_in, usage
from ..support import torch_internals
from . import step_code
from .job import LOCAL, READER, BatchReader, LoopBody

_LOOPS = (ast.For, ast.While)
_MODES = re.compile(r"\b(no_grad|enable_grad|set_grad_enabled|inference_mode|autocast)\b")
_TRAINS = re.compile(r"\.fit\w*\(|(?i:trainer)\.\w+\(")
_INSIDE_A_STEP = ("_call_impl", "compile_wrapper")  # a module's forward pass, or a compiled function
_MAX_WALKED = 500


@dataclass
class FailingStep:
    code: LoopBody | str
    roots: dict[str, object]  # what to save for it


@dataclass
class _UserFrame:
    """One of the user's frames, and where it was."""

    frame: FrameType
    statement: Statement

    def __post_init__(self) -> None:
        self.in_function = bool(self.frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        self.locals = dict(self.frame.f_locals) if self.in_function else {}

    def value(self, name: str) -> object:
        return self.locals.get(name, self.frame.f_globals.get(name))

    def enclosing(self) -> Iterator[tuple[Statement, ast.stmt]]:
        """Yields each statement around this one in its function, innermost first, with the part that holds it."""
        inner = self.statement
        while (outer := inner.parent) and outer is not self.statement.definition:
            yield outer, inner.node
            inner = outer


def find(
    traceback: TracebackType | None, reader: BatchReader | None, namespace: dict[str, Any], program: Program
) -> FailingStep | None:
    """Returns the step that a stop's traceback lies in, or None if it cannot run by itself."""
    places: list[_UserFrame] = []
    step = None
    while traceback and not step and (code := traceback.tb_frame.f_code).co_name not in _INSIDE_A_STEP:
        step = _library_step(traceback.tb_frame)
        # IPython 7 names a cell's own frame "<cell line: 1>", so only the flag tells it from a lambda's.
        is_expression = code.co_name.startswith("<") and code.co_flags & inspect.CO_OPTIMIZED
        if frames.is_users(traceback.tb_frame) and not is_expression:
            site = frames.site_at(code, traceback.tb_lasti, traceback.tb_lineno)
            if statement := frames.statement_at(site):
                places.append(_UserFrame(traceback.tb_frame, statement))
        traceback = traceback.tb_next
    if step is None and places:
        with contextlib.suppress(SyntaxError, RecursionError):  # as from an `await`, which cannot run by itself
            step = _users_step(places, reader, namespace, program)
    if step and reader:
        step.roots[READER] = reader
    return step


def _library_step(frame: FrameType) -> FailingStep | None:
    """Returns the frame's call, if it is one of a library's step method."""
    code = frame.f_code
    if code.co_varnames[:1] != ("self",):
        return None
    names, star, double_star, values = inspect.getargvalues(frame)
    if code.co_name not in adapt(values.get("self")).step_methods:
        return None
    args = [values.get(each) for each in names[1 : code.co_argcount]] + list(values.get(star or "", ()))
    kwargs = {each: values.get(each) for each in names[code.co_argcount :]} | values.get(double_star or "", {})
    roots = {"self": values["self"], "args": args, "kwargs": kwargs}
    return FailingStep(code.co_name, {LOCAL + key: value for key, value in roots.items()})


def _users_step(
    places: list[_UserFrame], reader: BatchReader | None, namespace: dict[str, Any], program: Program
) -> FailingStep:
    """Picks the loop over the batches, or else the innermost loop, and the statements of it that led to the stop."""
    loops = [
        (place, outer, part)
        for place in reversed(places)
        for outer, part in place.enclosing()
        if isinstance(outer.node, _LOOPS) and part in outer.node.body
    ]
    over_batches = [each for each in loops if reader and _iterates_over(each[1].node, each[0], reader, namespace)]
    if loops:
        place, loop, failing = (over_batches or loops)[0]
        around = [outer.node for outer, _ in _UserFrame(place.frame, loop).enclosing()]
    else:
        place, loop, failing = places[-1], None, places[-1].statement.node
        around = [outer.node for outer, _ in place.enclosing()]
    body = _block_that_holds(failing, loop or place.statement.parent, place.statement.document)
    body, header = body[: body.index(failing) + 1], loop.node if loop and over_batches else None
    if header is None:
        body = _after_long_work(body, program)
    tries = [body[start:] for start in _starts(body)]
    if isinstance(header, ast.For):
        tries.insert(0, [step_code.first_round(header, body, place.value)])
    outer_places = places[: places.index(place)]
    modes = [mode for each in outer_places for mode in _modes(each, [outer.node for outer, _ in each.enclosing()])]
    tries = [step_code.within(modes + _modes(place, around), statements) for statements in tries]
    read = {name for statements in tries for name in usage(statements).reads}
    if loop:  # the batch may be a slice of these, and they then name where it came from
        read |= {name for name in reads_and_binds(loop.node)[0] if is_a(place.value(name), torch.Tensor)}
    for_modes = {name for mode in modes for name in usage([ast.Expr(mode)]).reads}
    inherited = {name: value for each in outer_places for name, value in each.locals.items() if name in for_modes}
    return _packed(place, tries, read, inherited, namespace)


def _packed(
    place: _UserFrame,
    tries: list[list[ast.stmt]],
    read: set[str],
    inherited: dict[str, object],
    namespace: dict[str, Any],
) -> FailingStep:
    """Compiles the tries, and gathers the variables that they read."""
    own = {name: value for name, value in (inherited | place.locals).items() if name in read}
    roots: dict[str, object] = {LOCAL + name: value for name, value in sorted(own.items())}
    in_notebook = place.frame.f_globals is namespace
    if in_notebook:
        roots |= {name: namespace[name] for name in sorted(read - own.keys()) if name in namespace}
    iterators = tuple(name for name, value in roots.items() if is_a(value, torch_internals.DataLoaderIterator))
    roots |= dict.fromkeys(iterators)
    document, function = place.statement.document, place.statement.definition if place.in_function else None
    cell = document if isinstance(document, Cell) else None
    filename = "<replayed step>" if cell else place.frame.f_code.co_filename
    code = tuple(step_code.compiled(statements, filename, cell, function, sorted(own)) for statements in tries)
    module = None if in_notebook else place.frame.f_globals["__name__"]
    return FailingStep(
        LoopBody(code, filename, cell, module, place.frame.f_code.co_name if function else None, iterators), roots
    )


def _block_that_holds(node: ast.stmt, parent: Statement | None, document: Document) -> list[ast.stmt]:
    if parent is None:
        return document.tree.body
    blocks = [parent.node.body] if isinstance(parent.node, DEFINITIONS) else blocks_of(parent.node)
    return next(block for block in blocks if node in block)


def _iterates_over(loop: ast.stmt, place: _UserFrame, reader: BatchReader, namespace: dict[str, Any]) -> bool:
    """Says whether the loop's header makes a loader, or names the batch's loader or a progress bar around it."""
    if not isinstance(loop, ast.For) or (header := ast.unparse(loop.iter)).startswith("range("):
        return False
    named = (place.value(name) for name in usage([ast.Expr(loop.iter)]).reads)
    parts = (part for value in named for part in contents(value, namespace, _MAX_WALKED))
    loaders = (part for part in parts if is_a(part, torch.utils.data.DataLoader))
    return "loader(" in header.lower() or any(attribute(loader, "dataset") is reader.dataset for loader in loaders)


def _after_long_work(body: list[ast.stmt], program: Program) -> list[ast.stmt]:
    """Drops the statements up to the last that may be a whole epoch. The state at the stop has their results."""

    def is_long(statement: ast.stmt) -> bool:
        called = program.with_globals(usage([statement]).reads) & program.definitions.keys()
        functions = [node for name in called if isinstance(node := program.definitions[name].node, ast.FunctionDef)]
        nodes = statements_in([statement, *(each for function in functions for each in function.body)])
        return any(
            isinstance(node, _LOOPS) or (not blocks_of(node) and _TRAINS.search(ast.unparse(node))) for node in nodes
        )

    last_long = max((n for n, statement in enumerate(body[:-1]) if is_long(statement)), default=-1)
    return body[last_long + 1 :]


def _starts(body: list[ast.stmt]) -> list[int]:
    """Lists the statements to try starting at. An early start gives a longer trail, but may not give the same value.

    The first statement often draws a new batch, and one such as `y = y - 1` would be applied twice.
    """
    applied_twice = [n for n, statement in enumerate(body) if (used := usage([statement])).reads & used.may_bind]
    last = len(body) - 1
    return sorted({0, min(1, last), max((n + 1 for n in applied_twice if n < last), default=0), last})


def _modes(place: _UserFrame, around: list[ast.stmt]) -> list[ast.expr]:
    """Lists the contexts such as `torch.no_grad()` that decorate the place's function, or that are among `around`."""
    function = place.statement.definition
    decorators: list[ast.expr] = getattr(function and function.node, "decorator_list", [])
    found = [each if isinstance(each, ast.Call) else ast.Call(each, [], []) for each in decorators]
    items = [item.context_expr for node in reversed(around) if isinstance(node, ast.With) for item in node.items]
    return [each for each in (*found, *items) if _MODES.search(ast.unparse(each))]
