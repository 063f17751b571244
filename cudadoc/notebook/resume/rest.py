"""Builds the rest of a stopped cell: code that goes back into each frame, down to the batch loop, and on from there.

Each frame's code is compiled again with its own file name and lines. While its `Entries` last, it passes over what has
run, and each header on the way takes an entry in place of its expression:

    if not entries: setup()
    for entries.item in (entries.take() if entries else range(epochs)):
        if not entries: epoch = entries.item
        losses.append(entries.take()() if entries else train_epoch())

The blocks nest as in the original, so a later stop in this code is read like one in the original.
"""

import __future__

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, cast

from ...program.objects import peek
from ...program.source import history
from ...program.source.document import Document, Statement
from ...program.source.nodes import called, copied, parsed_at
from ...program.source.usage import COMPREHENSIONS, blocks_of, nodes_in, statements_in
from ...support import warning_filter
from . import contexts, lightning
from .held import Refusal
from .places import ENTRIES, Place, within_function
from .stopped_pass import StoppedPass

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Entries(list[Any]):
    """What one frame needs on its way back, in order. Each is given away, so that none outlives its use."""

    def __init__(self, source: Document) -> None:
        self.source = source
        self.item: object = None  # of a loop around the stop, until it is assigned to the loop's own target
        self.result: object = None  # the value of a cell's last line
        self.is_interrupted = False

    def take(self) -> Any:
        value = self.pop(0)
        if self.is_interrupted and not self:
            raise KeyboardInterrupt
        return value


class Rest:
    """The rest of the cell, which can run once. Making it changes nothing, and raises Refusal if it is not exact."""

    def __init__(self, stopped: StoppedPass, stop: type[BaseException]) -> None:
        self._entries: list[Entries] = []
        self._namespace = stopped.places[0].globals
        self._prepare = stopped.prepare
        inner, run = (stopped.inside[stopped.step_depth], stopped.skip_step) if stopped.skip_step else (None, None)
        for place in reversed([*stopped.places, *stopped.inside[: stopped.step_depth]]):
            if place.code.co_flags & _SUSPENDS or place.is_expression:
                raise Refusal(f"{place.where()} is in a generator, a comprehension, a lambda or code with `await`")
            if not place.is_known or (place is not stopped.places[0] and not place.in_function):
                raise Refusal(f"the state of {place.where()} cannot be read")
            place.require_source()
            last, call = place.call_of(inner) if inner else (stopped.loop, None)
            writer = _Writer(place, stop, call, run)
            self._entries.append(writer.entries)
            inner, run = place, writer.function(last) if place.in_function else writer.cell(last)
        self._run = run

    def interrupt(self) -> None:
        """Makes the code raise KeyboardInterrupt once it is back at the batch loop, for its handlers to see."""
        self._entries[0].is_interrupted = True

    def run(self) -> object:
        """Runs the cell to its end, and returns the value of its last line."""
        __tracebackhide__ = True
        if self._prepare:
            self._prepare()
            self._prepare = None  # it holds the model
        self._namespace[ENTRIES] = entries = self._entries[-1]
        try:
            assert self._run
            self._run()
        finally:
            self._namespace.pop(ENTRIES, None)
        return entries.result


class _Writer:
    """Writes the rest of one frame. `run` stands for its unfinished `call`; with neither, it ends at the batch loop."""

    def __init__(self, place: Place, stop: type[BaseException], call: ast.Call | None, run: object) -> None:
        self.entries = Entries(place.source)
        self._place, self._stop, self._call, self._run = place, stop, call, run
        self._blocks = iter(place.blocks)

    def cell(self, last: Statement) -> Callable[[], object]:
        path, place = within_function(last), self._place
        body = self._block(path[0].block[path[0].block.index(path[0].node) :], path)
        if isinstance(body[-1], ast.Expr) and not "".join(place.source.lines).rstrip().endswith(";"):
            body[-1] = parsed_at(f"{ENTRIES}.result = VALUE", body[-1], VALUE=body[-1].value)
        filename = place.code.co_filename
        if place.cell and filename not in history.by_filename:  # under %%time, which keeps no source
            filename = f"<{place.cell.place}, resumed>"
            linecache.cache[filename] = 0, None, [f"{line}\n" for line in place.source.lines], filename
            history.by_filename[filename] = place.cell
        return functools.partial(exec, self._compiled(body, filename), place.globals)

    def function(self, last: Statement) -> Callable[[], object]:
        """Returns the function, with the frame's variables, and with the very cells that its closures share."""
        place, code, definition = self._place, self._place.code, last.function
        assert definition
        node: Any = definition.node
        first = list(code.co_varnames[:1]) if "__class__" in code.co_freevars else []  # which `super()` looks for
        shared = [name for name in place.cells if name not in (*first, "__class__")]
        own = [name for name in place.locals if name not in place.cells and name not in first]
        self.entries.append([place.locals[name] for name in own])
        start = [f"nonlocal {name}" for name in shared] + [f"[{', '.join(own)}] = {ENTRIES}.pop(0)"]
        header = f"def {node.name}({', '.join([*first, ENTRIES])}): pass"
        inner = parsed_at(header, node)
        inner.body = [*(parsed_at(line, node) for line in start), *self._block(node.body, within_function(last))]
        inner.lineno = code.co_firstlineno
        # A class around it gives `super()` and private names their meaning.
        owner = last.owner_class.name if last.owner_class else "_"
        outer = parsed_at(f"class {owner}:\n def _({', '.join(shared)}): pass", node)
        outer.body[0].body = [inner]
        made = self._compiled([outer], code.co_filename)
        for _ in range(3):
            made = next(each for each in made.co_consts if isinstance(each, CodeType))
        if not place.cells.keys() >= set(made.co_freevars):
            raise Refusal(f"the variables of `{node.name}` cannot be rebuilt")
        closure = tuple(place.cells[name] for name in made.co_freevars)
        function = FunctionType(made.replace(co_name=code.co_name), place.globals, closure=closure)
        return functools.partial(function, *(place.locals[name] for name in first), self.entries)

    def _compiled(self, body: list[ast.stmt], filename: str) -> CodeType:
        flags = self._place.code.co_flags & __future__.annotations.compiler_flag
        try:
            with warning_filter.ignoring(module=filename.removesuffix(".py")):  # they were given when it first ran
                return cast(CodeType, compile(ast.Module(body, []), filename, "exec", flags, dont_inherit=True))
        except SyntaxError as error:
            raise Refusal(f"the code after {self._place.where()} cannot run by itself ({error.msg})") from None

    def _block(self, block: list[ast.stmt], path: list[Statement]) -> list[Any]:
        """Rewrites a block in which `path[0]` was running. The rest of `path` lies within that statement."""
        node = path[0].node
        done, to_do = block[: block.index(node)], block[block.index(node) + 1 :]
        running = [self._holder(node, path[1:])] if path[1:] else self._last(node)
        return [*([_unless_entering(self._copy(done), node)] if done else []), *running, *self._copy(to_do)]

    def _holder(self, node: Any, path: list[Statement]) -> ast.stmt:
        """Rewrites a statement within whose blocks the frame was."""
        made, in_body = self._copy(node), path[0].node in getattr(node, "body", ())
        where, first = self._place.where(node), []
        match node:
            case ast.If():
                made.test = self._entry(in_body, made.test)
            case ast.While() if in_body:
                made.test = self._entry(True, made.test)
            case ast.For() if in_body:
                made.iter = self._entry(itertools.chain([None], next(self._blocks)), made.iter)
                first = [_unless_entering([parsed_at(f"TARGET = {ENTRIES}.item", node, TARGET=made.target)], node)]
                made.target = parsed_at(f"{ENTRIES}.item = None", node).targets[0]
            case ast.With():
                for item in made.items:
                    reopen = contexts.reopener(next(self._blocks), self._place, ast.unparse(item.context_expr), where)
                    item.context_expr = self._entry(reopen, item.context_expr, is_called=True)
            case ast.Try() if in_body:
                ran = "finally" if node.finalbody else any(map(self._has_handled, node.handlers)) and "except"
                if ran and not lightning.is_undone(self._place):
                    raise Refusal(f"the `try` at {where} has already run its `{ran}`")
            case _:
                raise Refusal(f"the loop is in a part of the statement at {where} that cannot be entered again")
        field = "body" if in_body else "orelse"
        setattr(made, field, [*first, *self._block(getattr(node, field), path)])
        return made  # type: ignore[no-any-return]

    def _last(self, node: Any) -> list[ast.stmt]:
        """Rewrites the statement that has the unfinished call, or the batch loop."""
        if call := self._call:
            if earlier := _evaluated_before(call, node):
                raise Refusal(f"{self._place.where(node)} would have to run `{ast.unparse(earlier)[:60]}` again")
            return [self._copy(node, {call: self._entry(self._run, self._copy(call), is_called=True)})]
        made = self._copy(node)
        if isinstance(node, ast.For):
            made.iter = self._entry(next(self._blocks), made.iter)
            return [made]
        self.entries.append(None)
        return [parsed_at(f"{ENTRIES}.take() if {ENTRIES} else None", node), made]

    def _entry(self, value: object, original: ast.expr, is_called: bool = False) -> Any:
        """Adds an entry, and returns the expression that takes it on the way in and is `original` ever after."""
        self.entries.append(value)
        return parsed_at(f"{ENTRIES}.take(){'()' * is_called} if {ENTRIES} else VALUE", original, VALUE=original).value

    def _has_handled(self, handler: ast.ExceptHandler) -> bool:
        """Says whether a handler may have done something about the stop, before it passed it on."""
        if _only_raises(handler.body):
            return False
        names = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
        kinds = [peek.evaluate(name, self._place.variables) for name in names]
        return not all(peek.is_a(kind, type) and not issubclass(self._stop, kind) for kind in kinds)

    def _copy(self, tree: Any, replacing: dict[ast.AST, ast.AST] | None = None) -> Any:
        made = copied(tree, (replacing or {}).get)
        for node in ast.walk(ast.Module(made if isinstance(made, list) else [made], [])) if self._place.cells else ():
            if isinstance(node, ast.AnnAssign) and getattr(node.target, "id", None) in self._place.cells:
                node.simple = 0  # or it could not be `nonlocal`
        return made


def _only_raises(block: list[ast.stmt]) -> bool:
    """Says whether each way through a block that ends in `raise` does nothing but test and print."""
    *first, last = block
    acts = (each for each in statements_in(first) if not isinstance(each, (ast.If, ast.Raise)))
    if not all(isinstance(each, ast.Expr) and called(each.value) == "print" for each in acts):
        return False
    raising = [each for each in blocks_of(last) if any(isinstance(it, ast.Raise) for it in statements_in(each))]
    return isinstance(last, ast.Raise) or (isinstance(last, ast.If) and all(map(_only_raises, raising)))


def _evaluated_before(call: ast.Call, statement: ast.stmt) -> ast.expr | None:
    """Returns a part of a statement that ran before its unfinished call, and that may not run twice."""
    start = call.lineno, call.col_offset
    for node in nodes_in(statement):
        holds_call = call in ast.walk(node)
        if holds_call and isinstance(node, (ast.Lambda, *COMPREHENSIONS)):
            return node
        if holds_call and isinstance(node, ast.IfExp) and call not in ast.walk(node.test):
            return node.test
        if not holds_call and isinstance(node, (ast.Call, ast.NamedExpr)) and (node.lineno, node.col_offset) < start:
            return node
    return None


def _unless_entering(body: list[ast.stmt], at: ast.stmt) -> ast.stmt:
    guard = parsed_at(f"if not {ENTRIES}: pass", at)
    guard.body = body
    return guard  # type: ignore[no-any-return]
