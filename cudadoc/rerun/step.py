"""Finds the step that a stop broke off, in the frames of its traceback, and the variables that the step needs.

A step is one call of a library's step method, or else the body of the user's loop up to the failing statement. With no
loop, it is the statements since the last loop. Those are compiled to run by themselves, and still
report their own lines. Nothing here runs any of the user's code.
"""

import ast
import contextlib
import copy
import inspect
import itertools
import marshal
import re
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch

from ..explain.samples.source import Source
from ..program.adapters import adapt
from ..program.objects.peek import attribute, is_a
from ..program.objects.walk import contents
from ..program.source import frames
from ..program.source.cell import Cell
from ..program.source.document import Statement
from ..program.source.nodes import copied, parsed_at
from ..program.source.slicing import Program
from ..program.source.usage import LOOPS, blocks_of, reads_and_binds, statements_in, usage
from ..support import torch_internals
from .job import LOCAL, READER, LoopBody

_MODES = re.compile(r"\b(no_grad|enable_grad|set_grad_enabled|inference_mode|autocast)\b")
_TRAINS = re.compile(r"\.fit\w*\(|(?i:trainer)\.\w+\(")
_MAX_WALKED = 500


class FailingStep(NamedTuple):
    code: LoopBody | str
    roots: dict[str, object]  # what to save for it


class _UserFrame:
    """One of the user's frames, and the statement that it was in."""

    def __init__(self, frame: FrameType, statement: Statement) -> None:
        self.frame, self.statement = frame, statement
        self.in_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        self.locals = dict(frame.f_locals) if self.in_function else {}

    def value(self, name: str) -> object:
        return self.locals.get(name, self.frame.f_globals.get(name))


def _enclosing(statement: Statement) -> list[Statement]:
    """Lists a statement and those around it in its function, innermost first."""
    return [each for each in statement.ancestors if each.definition is statement.definition]


def find(
    traceback: TracebackType | None, reader: Source | None, namespace: dict[str, Any], program: Program
) -> FailingStep | None:
    """Returns the step that a stop's traceback lies in, or None if it cannot run by itself."""
    places: list[_UserFrame] = []
    step = None
    while traceback and not step and (code := traceback.tb_frame.f_code).co_name not in torch_internals.RUN_A_MODEL:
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
    places: list[_UserFrame], reader: Source | None, namespace: dict[str, Any], program: Program
) -> FailingStep:
    """Picks the loop over the batches, or else the innermost loop, and the statements of it that led to the stop."""
    loops = [
        (place, outer, part.node)
        for place in reversed(places)
        for part, outer in itertools.pairwise(_enclosing(place.statement))
        if isinstance(outer.node, LOOPS) and part.node in outer.node.body
    ]
    over_batches = [each for each in loops if reader and _iterates_over(each[1].node, each[0], reader, namespace)]
    place, loop, failing = next(iter(over_batches or loops), (places[-1], None, places[-1].statement.node))
    body = blocks_of(loop.node)[0] if loop else place.statement.block
    same_line = [each for each in body[body.index(failing) + 1 :] if each.lineno == failing.end_lineno]  # after a `;`
    body, header = body[: body.index(failing) + 1], loop.node if loop and over_batches else None
    if header is None:
        body = _after_long_work(body, program)
    tries = [body[start:] + same_line for start in _starts(body)]
    if isinstance(header, ast.For):
        tries.insert(0, [_first_round(header, body + same_line, place)])
    outer_places = places[: places.index(place)]
    modes = [mode for each in outer_places for mode in _modes(each.statement)]
    tries = [_within(modes + _modes(loop or place.statement), statements) for statements in tries]
    read = {name for statements in tries for name in usage(statements).reads}
    if loop:  # the batch may be a slice of these, and they then name where it came from
        read |= {name for name in reads_and_binds(loop.node)[0] if is_a(place.value(name), torch.Tensor)}
    for_modes = {name for mode in modes for name in usage([ast.Expr(mode)]).reads}
    inherited = {name: value for each in outer_places for name, value in each.locals.items() if name in for_modes}
    own = {name: value for name, value in (inherited | place.locals).items() if name in read}
    return _packed(place, tries, read, own, namespace)


def _packed(
    place: _UserFrame, tries: list[list[ast.stmt]], read: set[str], own: dict[str, object], namespace: dict[str, Any]
) -> FailingStep:
    """Compiles the tries, and gathers the variables that they `read`. Those in `own` belong to a function."""
    roots: dict[str, object] = {LOCAL + name: value for name, value in sorted(own.items())}
    in_notebook = place.frame.f_globals is namespace
    if in_notebook:
        roots |= {name: namespace[name] for name in sorted(read - own.keys()) if name in namespace}
    iterators = tuple(name for name, value in roots.items() if is_a(value, torch_internals.DataLoaderIterator))
    roots |= dict.fromkeys(iterators)
    document, function = place.statement.document, place.statement.definition if place.in_function else None
    cell = document if isinstance(document, Cell) else None
    filename = "<replayed step>" if cell else place.frame.f_code.co_filename
    code = tuple(_compiled(statements, filename, cell, function, sorted(own)) for statements in tries)
    module = None if in_notebook else place.frame.f_globals["__name__"]
    name = place.frame.f_code.co_name if function else None
    return FailingStep(LoopBody(code, filename, cell, module, name, iterators), roots)


def _iterates_over(loop: ast.stmt, place: _UserFrame, reader: Source, namespace: dict[str, Any]) -> bool:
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
            isinstance(node, LOOPS) or (not blocks_of(node) and _TRAINS.search(ast.unparse(node))) for node in nodes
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


def _modes(statement: Statement) -> list[ast.expr]:
    """Lists the contexts such as `torch.no_grad()` that decorate a statement's function, or that are open around it."""
    function, around = statement.definition, [each.node for each in _enclosing(statement)[1:]]
    decorators: list[ast.expr] = getattr(function and function.node, "decorator_list", [])
    found = [each if isinstance(each, ast.Call) else ast.Call(each, [], []) for each in decorators]
    items = [item.context_expr for node in reversed(around) if isinstance(node, ast.With) for item in node.items]
    return [each for each in (*found, *items) if _MODES.search(ast.unparse(each))]


def _first_round(loop: ast.For, body: list[ast.stmt], place: _UserFrame) -> ast.For:
    """Returns the loop, left after one round. A counter such as `enumerate`'s gets its value at the stop."""
    counters = sorted(reads_and_binds(loop)[1] - usage(body).may_bind)
    resets = [f"{name} = {value!r}" for name in counters if type(value := place.value(name)) is int]
    result = copy.copy(loop)
    result.body, result.orelse = [*(parsed_at(reset, loop) for reset in resets), *body, parsed_at("break", loop)], []
    return result


def _within(contexts: list[ast.expr], statements: list[ast.stmt]) -> list[ast.stmt]:
    """Puts the statements under `with` each context, and in a loop of one round so that `continue` has a meaning."""
    for header in ["for () in [()]", *(f"with {ast.unparse(context)}" for context in reversed(contexts))]:
        outer = parsed_at(f"{header}: pass", statements[0])
        outer.body = statements
        statements = [outer]
    return statements


def _compiled(
    statements: list[ast.stmt], filename: str, cell: Cell | None, function: Statement | None, parameters: list[str]
) -> bytes:
    """Returns marshalled code. Statements from a function become one of the same name, which takes `parameters`."""
    statements = copied(statements, _without_nonlocal)
    if function and isinstance(original := function.node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        shared = {name for node in statements_in(original.body) if isinstance(node, ast.Global) for name in node.names}
        definition = parsed_at(f"def {original.name}({', '.join(parameters)}): pass", statements[0])
        declarations = [parsed_at(f"global {name}", statements[0]) for name in sorted(shared - set(parameters))]
        definition.body, statements = declarations + statements, [definition]
    module = ast.Module(statements, [])
    if cell:
        _number_as_compiled(module, cell)
    return marshal.dumps(compile(module, filename, "exec", dont_inherit=True))


def _number_as_compiled(module: ast.Module, cell: Cell) -> None:
    """Changes the tree's line numbers from the editor's to IPython's, which a frame is expected to have."""
    numbers = {cell.editor_line(line): line for line in range(len(cell.lines), 0, -1)}
    node: Any
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            shift = node.lineno - numbers.get(node.lineno, node.lineno)
            node.lineno, node.end_lineno = node.lineno - shift, node.end_lineno - shift


def _without_nonlocal(node: ast.AST) -> ast.AST | None:
    """Replaces `nonlocal`, since the enclosing function is gone and its variables have become parameters."""
    return ast.copy_location(ast.Pass(), node) if isinstance(node, ast.Nonlocal) else None
