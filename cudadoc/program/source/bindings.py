"""The one reader of who assigned what: where a name gets its value in the user's recent source, and what it is now."""

import ast
import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from ...report import Site
from ...support import torch_internals
from ..adapters import adapt
from ..objects import peek
from . import frames, history
from .cell import Cell
from .document import Document, Statement
from .nodes import argument, assignments, called, only_moves, outline
from .slicing import Program
from .usage import FUNCTIONS

_MAX_STATEMENTS = 1500
_MAX_REPEATS = 3  # of one cell's text
_MAX_FRAMES = 12
_MAX_BINDINGS = 8
_MAX_CALLERS = 2
_MAX_CALLS_TRIED = 150
_MAX_DEPTH = 6

CallAt = tuple[Statement, ast.Call]


class Located(NamedTuple):
    statement: Statement
    node: ast.expr


def documents_around(site: Site) -> list[Document]:
    """Lists the cells that this process has run, and then the site's own file if it is in one."""
    own = frames.document_of(site) if site.file else None
    return [*history.runs, *filter(None, [own])]


class Bindings:
    """The user's program with its present values.

    `stack` has the frames of the failing call, and `instance_of` finds an object by the name of its class.
    """

    def __init__(
        self,
        documents: Sequence[Document],
        variables: Mapping[str, object],
        stack: Sequence[FrameType] = (),
        instance_of: Callable[[str], object] = lambda name: None,
    ) -> None:
        self.variables, self._instance_of = variables, instance_of
        self.running: list[Statement] = []  # the user's statements on the stack, outermost first
        self.locals: dict[Statement, dict[str, Any]] = {}  # of the user's functions on the stack
        self._globals: dict[Statement | None, Mapping[str, object]] = {}
        for frame in [frame for frame in stack if frames.is_users(frame)][-_MAX_FRAMES:]:
            if statement := frames.statement_at(frames.site_of(frame)):
                self.running.append(statement)
                if (function := statement.function) and not frame.f_code.co_name.startswith("<"):
                    self.locals[function], self._globals[function] = dict(frame.f_locals), frame.f_globals
        self.program = Program(_recent(documents, [statement.document for statement in self.running]))
        self._known: dict[tuple[str, Statement | None], list[Statement]] = {}

    @cached_property
    def statements(self) -> list[Statement]:
        """Lists the statements newest first, without repeated cells and definitions that have been replaced."""
        current = set(self.program.definitions.values())
        newest_runs: dict[tuple[str, ...], Document] = {}
        for document in reversed(self.program.documents):
            newest_runs.setdefault(tuple(document.lines), document)
        found = []
        for document in newest_runs.values():
            for statement in reversed(document.statements):
                outermost = [each for each in statement.ancestors if each.name][-1:]
                if not outermost or outermost[0] in current or not isinstance(document, Cell):
                    found.append(statement)
        return found

    @cached_property
    def calls(self) -> list[CallAt]:
        """Lists every call in the program, newest first."""
        return [(statement, call) for statement in self.statements for call in statement.calls()]

    def calls_to(self, pattern: str) -> list[CallAt]:
        """Lists the calls of the functions and methods whose own name matches the pattern, newest first."""
        return [(statement, call) for statement, call in self.calls if re.fullmatch(pattern, called(call))]

    def of_name(self, name: str, at: Statement | None) -> list[Statement]:
        """Lists the statements that bind a name or write into it, newest first, back to one that surely bound it."""
        if (name, at) not in self._known:
            found = self._known[name, at] = []
            around = at.ancestors if at else []
            for statement in self.program.writers(name, at):
                found.append(statement)
                is_sure = all(each in around or isinstance(each.node, ast.With) for each in statement.ancestors[1:])
                if len(found) == _MAX_BINDINGS or (is_sure and self.rebinds(statement, name)):
                    break
        return self._known[name, at]

    def rebinds(self, statement: Statement, name: str) -> bool:
        return name in self.program.effects(statement).may_bind and not isinstance(statement.node, ast.AugAssign)

    def definition(self, name: str, at: Statement | None = None) -> Statement | None:
        """Returns the last statement that bound the name, before `at` or else at the end."""
        return next((each for each in self.program.writers(name, at) if self.rebinds(each, name)), None)

    def last_new_values(self, name: str, at: Statement | None = None) -> Statement | None:
        """Returns the last statement before `at` that bound the name to new values, and did not just move them."""
        writers = self.program.writers(name, at)
        return next((each for each in writers if self.rebinds(each, name) and not only_moves(each.node, name)), None)

    def twins(self, statement: Statement, node: ast.AST) -> list[tuple[Statement, Any]]:
        """Lists this node, and the same one in each statement that differs from its own only in the variables."""
        shape, position = outline(statement.node, constants=True), list(ast.walk(statement.node)).index(node)
        found = {statement.text: statement}
        for other in self.statements:
            if type(other.node) is type(statement.node) and outline(other.node, constants=True) == shape:
                found.setdefault(other.text, other)
        return [(each, list(ast.walk(each.node))[position]) for each in found.values()]

    def later_in_loop(self, name: str, at: Statement) -> list[Statement]:
        """Lists the assignments to a name further down the loop, whose values the next pass sees."""
        later = (each for each in at.document.statements if each.line >= at.line and each.definition is at.definition)
        inside = (each for each in later if at.loop in each.ancestors and not isinstance(each.node, ast.For))
        return [each for each in inside if name in self.program.effects(each).may_bind] if at.loop else []

    def of_attribute(self, name: str, owner: Statement) -> list[Statement]:
        """Lists the statements of a class that assign `self.name` or write into it, newest first."""
        inside = (each for each in owner.document.statements if each.owner_class is owner and not each.name)
        changing = [each for each in inside if f"self.{name}" in each.text]
        return [each for each in reversed(changing) if "self" in self.program.changes(each.node)]

    def function_behind(self, callee: ast.expr, at: Statement) -> Statement | None:
        """Returns the user's own function that calling this expression would run. A class has none."""
        if isinstance(callee, ast.Name):
            local = self.definition(callee.id, at) if at.function_owning(callee.id) else None
            if found := local if local and local.is_function else self.program.definitions.get(callee.id):
                return found if found.is_function else None
        if owner := self._class_behind(callee, at):
            return owner.method("forward") or owner.method("__call__")
        if isinstance(callee, ast.Attribute) and (owner := self._class_behind(callee.value, at)):
            return owner.method(callee.attr)
        return None

    def _class_behind(self, node: ast.expr, at: Statement) -> Statement | None:
        """Returns the user's own class of which this expression is an instance."""
        if isinstance(node, ast.Name) and node.id == "self":
            return at.owner_class
        value = self.value(node, at)
        for wrapper in (torch_internals.COMPILED_MODULE, "module"):  # torch.compile and DataParallel
            inner = peek.attribute(value, wrapper)
            value = inner if inner is not None and peek.package_of(type(value)) == "torch" else value
        found = self.program.definitions.get(peek.class_name(value))
        return found if found and not found.is_function else None

    def callers(self, function: Statement) -> list[CallAt]:
        """Lists a function's calls that are on the stack if there are any, and otherwise its newest ones."""
        if function.name in ("forward", "__call__"):
            with_arguments = [each for each in self.calls if each[1].args or each[1].keywords]
            likely = sorted(with_arguments, key=lambda each: each[0] not in self.running)[:_MAX_CALLS_TRIED]
            found = [(each, call) for each, call in likely if self.function_behind(call.func, each) is function]
        else:
            owner = function.owner_class if function.name == "__init__" else None
            found = self.calls_to((owner or function).name)
        found = [each for each in found if each[0] in self.running] or found
        return ([each for each in found if self._is_called(each[0].function)] or found)[:_MAX_CALLERS]

    def _is_called(self, function: Statement | None) -> bool:
        """Returns False for a function that nothing in the source calls, such as a `generate` that is not used yet."""
        return not function or bool(re.match("forward$|__", function.name) or self.calls_to(function.name))

    def passed(self, name: str, function: Statement, callers: list[CallAt]) -> Iterator[Located]:
        """Yields what each caller gives for a parameter, or else the parameter's default."""
        assert isinstance(function.node, FUNCTIONS)
        signature = function.node.args
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(names[::-1], signature.defaults[::-1], strict=False))
        names = names[1:] if names[:1] == ["self"] else names
        for statement, call in callers:
            if given := argument(call, names.index(name) if name in names else None, name):
                yield Located(statement, given)
            elif name in defaults and all(keyword.arg for keyword in call.keywords):
                yield Located(function, defaults[name])

    def value(self, node: ast.AST | None, at: Statement, depth: int = 0) -> Any:
        """Returns an expression's value now, or None if finding it would run code."""
        names = SimpleNamespace(get=lambda name: self._lookup(name, at, depth))
        return peek.evaluate(node, names, _attribute)

    def number(self, node: ast.AST | None, at: Statement) -> Any:
        return value if peek.is_number(value := self.value(node, at)) else None

    def _lookup(self, name: str, at: Statement, depth: int) -> Any:
        """Returns a name's value. That of a finished function's variable is worked out from the source."""
        held = self.locals.get(at.function, {}) if at.function else {}
        if name not in held and not at.function_owning(name):
            return self._globals.get(at.function, self.variables).get(name)
        if held.get(name) is not None:
            return held[name]
        if name == "self" and at.owner_class:
            return self._instance_of(at.owner_class.name)
        source = self.only_source(name, at) if depth < _MAX_DEPTH else None
        return self.value(source.node, source.statement, depth + 1) if source else None

    def only_source(self, name: str, at: Statement) -> Located | None:
        """Returns the one expression that a name was set to, by a plain assignment or as an argument."""
        if statements := self.of_name(name, at):
            values = (value for target, value in assignments(statements[0].node) if ast.unparse(target) == name)
            return next((Located(statements[0], value) for value in values), None)
        function = at.function_owning(name)
        # Finding who calls `forward` needs the values of names, which is what is being worked out here.
        if function is None or function is not at.function or function.name in ("forward", "__call__"):
            return None
        return next(self.passed(name, function, self.callers(function)[:1]), None)


def _recent(documents: Sequence[Document], running: list[Document]) -> list[Document]:
    """Keeps the running documents and the newest others, up to a budget of statements."""
    kept: dict[int, Document] = {}
    runs: collections.Counter[tuple[str, ...]] = collections.Counter()
    room = _MAX_STATEMENTS
    for document in reversed(documents):
        runs[text := tuple(document.lines)] += 1
        if (room > 0 and runs[text] <= _MAX_REPEATS) or any(document is each for each in running):
            kept[id(document)] = document
            room -= len(document.statements) if runs[text] == 1 else 0
    elsewhere = {id(each): each for each in running if id(each) not in kept}
    return [*elsewhere.values(), *reversed(kept.values())]


def _attribute(value: object, name: str) -> Any:
    fields = adapt(value).fields()
    return fields.get(name) if fields else peek.attribute(value, name)
