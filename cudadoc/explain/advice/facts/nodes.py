"""Small questions about syntax trees."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ....program.source.document import Statement
from ....program.source.usage import nodes_in

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LIBRARY_NAMES = frozenset(["torch", "nn", "F", "functional", "np", "numpy", "pd", "math", "random", "rnn", "TF", "cv2"])
_SPLIT_WORD = re.compile(r"(?i)(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|tr|te|va|trn|tst)(?![a-z])")
_KEEPS_VALUES = {"to", "cuda", "long", "float", "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}


def words(pattern: str) -> re.Pattern[str]:
    """Matches these alternatives as whole words of a name, so that `pos` is in `pos_emb` and not in `compose`."""
    return re.compile(rf"(?i)(?<![a-z])({pattern})(?![a-z])")


def last_name(node: ast.AST | None) -> str:
    """The `b` of `a.b`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def called(node: ast.AST | None) -> str:
    """The last name of the function, if this is a call."""
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def receiver(call: ast.Call) -> ast.expr | None:
    """The `x` of `x.method()`, unless it is a library."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return None if last_name(owner) in LIBRARY_NAMES else owner


def base_name(node: ast.AST) -> str:
    """The `a` of `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return last_name(node)


def bare(node: ast.expr) -> ast.expr:
    """Without the moves, casts and reshapes around it."""
    while isinstance(node, ast.Call) and called(node) in _KEEPS_VALUES and (inner := receiver(node)):
        node = inner
    return node


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg in keywords:
            return keyword.value
    if position is None or position >= len(call.args):
        return None
    return None if any(isinstance(each, ast.Starred) for each in call.args[: position + 1]) else call.args[position]


def calls_in(statement: Statement, name: str) -> list[ast.Call]:
    """The calls of a function or method whose own name matches this pattern."""
    calls = (node for node in nodes_in(statement.node) if isinstance(node, ast.Call))
    return [call for call in calls if re.fullmatch(name, called(call))]


def ancestors(statement: Statement) -> Iterator[Statement]:
    """The statement itself, then those that hold it."""
    current: Statement | None = statement
    while current:
        yield current
        current = current.parent


def function_of(statement: Statement) -> Statement | None:
    return next((each for each in ancestors(statement) if each is not statement and is_function(each)), None)


def class_of(statement: Statement) -> Statement | None:
    return next((each for each in ancestors(statement) if isinstance(each.node, ast.ClassDef)), None)


def loop_of(statement: Statement) -> Statement | None:
    """The innermost loop around it, within its own function."""
    loops = (each for each in ancestors(statement) if isinstance(each.node, (ast.For, ast.While)))
    return next((each for each in loops if each is not statement and each.definition is statement.definition), None)


def is_function(statement: Statement) -> bool:
    return isinstance(statement.node, FUNCTIONS)


def name_of(definition: Statement | None) -> str:
    return str(getattr(definition and definition.node, "name", ""))


def where(statement: Statement) -> str:
    return f"{statement.document.place}, line {statement.line}"


def without_split(code: str) -> str:
    """The same for `y_train` and `y_test`."""
    return _SPLIT_WORD.sub("#", code)
