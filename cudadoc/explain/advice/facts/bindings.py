"""Where a name, an attribute or a parameter gets its value, judged from the user's recent source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.slicing import Effects, Program
from ....program.source.usage import nodes_in
from ....report import Site
from ....support import torch_internals
from .nodes import FUNCTIONS, ancestors, argument, called, class_of, function_of, is_function, loop_of, name_of
from .scope import Scope, evaluate, is_number

_MAX_STATEMENTS = 1500
_MAX_BINDINGS = 8
_MAX_CALLERS = 2
_MAX_CALLS_TRIED = 150
_MAX_DEPTH = 6


class Located(NamedTuple):
    statement: Statement
    node: ast.expr


class _RecentProgram(Program):
    """Advice takes many slices of one program, so each statement's effects are kept."""

    def __init__(self, site: Site, running: list[Statement]) -> None:
        needed = [statement.document for statement in running]
        documents, room = [], _MAX_STATEMENTS
        for document in reversed(Program.around(site).documents):
            if room > 0 or document in needed:
                documents.append(document)
                room -= len(document.statements)
        super().__init__([*{id(each): each for each in needed if each not in documents}.values(), *reversed(documents)])
        self._effects: dict[Statement, Effects] = {}

    def effects(self, statement: Statement) -> Effects:
        if statement not in self._effects:
            self._effects[statement] = super().effects(statement)
        return self._effects[statement]


class Bindings:
    def __init__(self, site: Site, scope: Scope, instance_of: Callable[[str], object]) -> None:
        self.scope = scope
        self.program = _RecentProgram(site, scope.running)
        self._instance_of = instance_of
        self._known: dict[tuple[str, Statement | None], list[Statement]] = {}

    @cached_property
    def statements(self) -> list[Statement]:
        """Newest first, without the definitions that a later one has replaced."""
        current = set(self.program.definitions.values())
        found = []
        for document in reversed(self.program.documents):
            for statement in reversed(document.statements):
                outermost = [each for each in ancestors(statement) if name_of(each)][-1:]
                if not outermost or outermost[0] in current or document.place != f"In [{statement.site.cell}]":
                    found.append(statement)
        return found

    @cached_property
    def calls(self) -> list[tuple[Statement, ast.Call]]:
        """Every call in the program, newest first."""
        statements = (each for each in self.statements if not name_of(each))
        return [(each, node) for each in statements for node in nodes_in(each.node) if isinstance(node, ast.Call)]

    def of_name(self, name: str, at: Statement | None) -> list[Statement]:
        """The statements that bind it or write into it, newest first, back to one that is sure to have bound it."""
        if (name, at) in self._known:
            return self._known[name, at]
        found = self._known[name, at] = []
        around = set(ancestors(at)) if at else set()
        for statement, _ in self.program.behind([name], at, follow=lambda *_: ()):
            found.append(statement)
            blocks = [each for each in ancestors(statement) if each is not statement]
            is_sure = all(each in around or isinstance(each.node, ast.With) for each in blocks)
            if len(found) == _MAX_BINDINGS or (is_sure and self.rebinds(statement, name)):
                break
        return found

    def rebinds(self, statement: Statement, name: str) -> bool:
        return name in self.program.effects(statement).may_bind and not isinstance(statement.node, ast.AugAssign)

    def definition(self, name: str, at: Statement | None = None) -> Statement | None:
        """The last statement that bound the name, before `at` or else at the end."""
        statements = self.of_name(name, at)
        if len(statements) == _MAX_BINDINGS:  # many changes in place may lie between
            statements = [statement for statement, _ in self.program.behind([name], at, follow=lambda *_: ())]
        return next((statement for statement in statements if self.rebinds(statement, name)), None)

    def later_in_loop(self, name: str, at: Statement) -> list[Statement]:
        """The assignments further down the loop, whose values the next pass sees."""
        loop = loop_of(at)
        later = (each for each in at.document.statements if each.line >= at.line and each.definition is at.definition)
        inside = (each for each in later if loop in list(ancestors(each)) and not isinstance(each.node, ast.For))
        return [each for each in inside if name in self.program.effects(each).may_bind] if loop else []

    def of_attribute(self, name: str, owner: Statement) -> list[Statement]:
        """The statements of a class that assign `self.name` or write into it."""
        inside = (each for each in owner.document.statements if class_of(each) is owner and not name_of(each))
        changing = [each for each in inside if f"self.{name}" in each.text]
        return [each for each in changing if "self" in self.program.changes(each.node)][::-1]

    def method(self, owner: Statement, name: str) -> Statement | None:
        return next(
            (each for each in owner.document.statements if each.parent is owner and name_of(each) == name), None
        )

    def function_behind(self, callee: ast.expr, at: Statement) -> Statement | None:
        """The user's own function that calling this would run. For a class, that is none."""
        if isinstance(callee, ast.Name):
            for each in [self.definition(callee.id, at) if self.scope.owner(callee.id, at) else None]:
                if each and is_function(each):
                    return each
            if found := self.program.definitions.get(callee.id):
                return found if is_function(found) else None
        if owner := self.class_behind(callee, at):
            return self.method(owner, "forward") or self.method(owner, "__call__")
        if isinstance(callee, ast.Attribute) and (owner := self.class_behind(callee.value, at)):
            return self.method(owner, callee.attr)
        return None

    def class_behind(self, node: ast.expr, at: Statement) -> Statement | None:
        """The user's own class of which this is an instance."""
        if isinstance(node, ast.Name) and node.id == "self":
            return class_of(at)
        value = self.value(node, at)
        for wrapper in (torch_internals.COMPILED_MODULE, "module"):  # torch.compile and DataParallel
            inner = peek.attribute(value, wrapper)
            value = inner if inner is not None and peek.package_of(type(value)) == "torch" else value
        found = self.program.definitions.get(peek.class_name(value))
        return found if found and not is_function(found) else None

    def callers(self, function: Statement) -> list[tuple[Statement, ast.Call]]:
        """Those on the stack if there are any, and otherwise the newest."""
        name = name_of(function)
        if name == "__init__":
            found = [each for each in self.calls if called(each[1]) == name_of(function.parent)]
        elif name in ("forward", "__call__"):
            with_arguments = [each for each in self.calls if each[1].args or each[1].keywords]
            likely = sorted(with_arguments, key=lambda each: each[0] not in self.scope.running)[:_MAX_CALLS_TRIED]
            found = [each for each in likely if self.function_behind(each[1].func, each[0]) is function]
        else:
            found = [each for each in self.calls if called(each[1]) == name]
        return ([each for each in found if each[0] in self.scope.running] or found)[:_MAX_CALLERS]

    def passed(self, name: str, function: Statement, callers: list[tuple[Statement, ast.Call]]) -> Iterator[Located]:
        """What these callers give for a parameter, or else its default."""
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
        """Its value now. A number that a finished function held is worked out from the source."""

        def lookup(part: ast.expr) -> Any:
            if isinstance(part, ast.Name):
                if (found := self.scope.lookup(part.id, at)) is not None:
                    return found
                if part.id == "self" and (owner := class_of(at)):
                    return self._instance_of(name_of(owner))
                is_local = depth < _MAX_DEPTH and self.scope.owner(part.id, at)
                if is_local and (source := self.only_source(part.id, at)):
                    return self.value(source.node, source.statement, depth + 1)
            return None

        return evaluate(node, lookup)

    def number(self, node: ast.AST | None, at: Statement) -> Any:
        return value if is_number(value := self.value(node, at)) else None

    def only_source(self, name: str, at: Statement) -> Located | None:
        """The one expression that a name was set to, by a plain assignment or as an argument."""
        statements, function = self.of_name(name, at), self.scope.owner(name, at)
        if statements:
            return _assigned(name, statements[0])
        if function is None or function is not function_of(at):
            return None
        # Finding who calls `forward` needs the values of names, which is what is being worked out here.
        callers = [] if name_of(function) in ("forward", "__call__") else self.callers(function)
        return next(self.passed(name, function, callers[:1]), None)


def _assigned(name: str, statement: Statement) -> Located | None:
    match statement.node:
        case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, ast.expr() as value):
            return Located(statement, value) if target == name else None
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((Located(statement, value) for each, value in pairs if ast.unparse(each) == name), None)
        case ast.Assign([ast.Tuple(targets)], ast.Attribute(_, "shape") as shape):
            places = (n for n, each in enumerate(targets) if ast.unparse(each) == name)
            return next((Located(statement, ast.Subscript(shape, ast.Constant(n))) for n in places), None)
    return None
