"""The value that an expression of the user's has now, found without running any of their code."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from ....program.adapters import adapt
from ....program.objects import peek
from ....program.source import frames
from ....program.source.document import Statement
from ....program.source.usage import usage
from .nodes import FUNCTIONS, function_of

_MAX_FRAMES = 12
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


class Scope:
    def __init__(self, variables: Mapping[str, object], stack: Sequence[FrameType]) -> None:
        self.variables = variables
        self.running: list[Statement] = []  # the user's statements on the stack, outermost first
        self.locals: dict[Statement, dict[str, Any]] = {}  # of the user's functions on the stack
        self._globals: dict[Statement, Mapping[str, object]] = {}
        self._own_names: dict[Statement, set[str]] = {}
        for frame in [frame for frame in stack if frames.is_users(frame)][-_MAX_FRAMES:]:
            if statement := frames.statement_at(frames.site_of(frame)):
                self.running.append(statement)
                if (function := function_of(statement)) and not frame.f_code.co_name.startswith("<"):
                    self.locals[function], self._globals[function] = dict(frame.f_locals), frame.f_globals

    def own_names(self, function: Statement) -> set[str]:
        """Its parameters and local variables."""
        if function not in self._own_names and isinstance(function.node, FUNCTIONS):
            parameters = {node.arg for node in ast.walk(function.node.args) if isinstance(node, ast.arg)}
            self._own_names[function] = parameters | usage(function.node.body).may_bind
        return self._own_names[function]

    def owner(self, name: str, at: Statement) -> Statement | None:
        """The function whose variable this is. None for a global."""
        function = function_of(at)
        while function and name not in self.own_names(function):
            function = function_of(function)
        return function

    def lookup(self, name: str, at: Statement) -> Any:
        function = function_of(at)
        if function and name in self.locals.get(function, ()):
            return self.locals[function][name]
        if self.owner(name, at):
            return None
        return (self._globals.get(function, self.variables) if function else self.variables).get(name)


def evaluate(node: ast.AST | None, lookup: Callable[[ast.expr], Any]) -> Any:
    """Constants, names, attributes, items, sizes and sums. None for anything that would take code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name():
            return lookup(node)
        case ast.UnaryOp(ast.USub(), operand):
            return -value if is_number(value := evaluate(operand, lookup)) else None
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            first, second = evaluate(left, lookup), evaluate(right, lookup)
            return _ARITHMETIC[type(op)](first, second) if is_number(first) and is_number(second) else None
        case ast.Call(ast.Name("len"), [owner]):
            return length(evaluate(owner, lookup))
        case ast.Call(ast.Attribute(owner, "size"), [dim]):
            return _item(peek.shape(evaluate(owner, lookup)), evaluate(dim, lookup))
        case ast.Attribute(owner, "shape"):
            return peek.shape(evaluate(owner, lookup))
        case ast.Attribute(owner, name):
            held = evaluate(owner, lookup)
            graph = adapt(held).fields()
            found = graph.get(name) if graph else peek.attribute(held, name)
            return lookup(node) if found is None else found
        case ast.Subscript(owner, key):
            return _item(evaluate(owner, lookup), evaluate(key, lookup))
    return None


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def length(value: Any) -> int | None:
    kinds: tuple[Any, ...] = (list, tuple, dict, str, set)
    for kind in kinds:
        if peek.is_a(value, kind):
            return int(kind.__len__(value))
    shape = value.shape if peek.package_of(type(value)) == "numpy" else peek.shape(value)
    return shape[0] if shape else None


def _item(container: Any, key: object) -> Any:
    if type(key) is int and type(container) in (list, tuple):
        return container[key] if -len(container) <= key < len(container) else None
    if not peek.is_a(container, dict):
        container = peek.attribute(container, "data")  # a UserDict, such as a tokenizer's result
    return dict.get(container, key) if peek.is_a(container, dict) and type(key) in (str, int) else None
