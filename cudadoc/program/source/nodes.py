"""Small questions about expressions."""

import ast
import re
from collections.abc import Callable
from typing import Any

_LIBRARY_NAMES = {"torch", "nn", "F", "functional", "np", "numpy", "pd", "math", "random", "rnn", "TF", "cv2"}
_KEEPS_VALUES = {"to", "cuda", "long", "float", "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}


def last_name(node: ast.AST | None) -> str:
    """Returns the `b` of `a.b` or of `b`, and "" for any other node."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def base_name(node: ast.AST) -> str:
    """Returns the `a` of `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return last_name(node)


def variable_of(code: str) -> str:
    """Returns the variable that a path such as `a.b[0]` starts with."""
    return re.split(r"\W", code)[0]


def called(node: ast.AST | None) -> str:
    """Returns the last name of the function that a call calls, and "" for any other node."""
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def receiver(call: ast.Call) -> ast.expr | None:
    """Returns the `x` of `x.method()`, unless `x` is a library."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return None if last_name(owner) in _LIBRARY_NAMES else owner


def constant(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None


def bare(node: ast.expr) -> ast.expr:
    """Returns an expression without the moves, casts and reshapes around it."""
    while isinstance(node, ast.Call) and called(node) in _KEEPS_VALUES and (inner := receiver(node)):
        node = inner
    return node


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    """Returns what a call passes under one of the keywords, or else at the position."""
    for keyword in call.keywords:
        if keyword.arg in keywords:
            return keyword.value
    if position is None or position >= len(call.args):
        return None
    return None if any(isinstance(each, ast.Starred) for each in call.args[: position + 1]) else call.args[position]


def first_index(node: ast.Subscript) -> ast.expr:
    """Returns the `i` of `x[i]` and of `x[i, j]`."""
    return node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice


def item_name(target: ast.expr) -> str | None:
    """Returns the `label` of `df["label"]`, `df.label` and `df.loc[rows, "label"]`."""
    if isinstance(target, ast.Subscript):
        key = constant(target.slice.elts[-1] if isinstance(target.slice, ast.Tuple) else target.slice)
        return key if isinstance(key, str) else None
    return last_name(target) or None


def assignments(node: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    """Pairs each target of an assignment with its value, also in `a, b = 1, 2` and `rows, columns = x.shape`."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
        case ast.Assign([ast.Tuple(targets)], ast.Attribute(_, "shape") as shape):
            return [(target, ast.Subscript(shape, ast.Constant(n))) for n, target in enumerate(targets)]
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


def written_target(node: ast.stmt) -> ast.expr | None:
    """Returns the `a[i]` of `a[i] = b` and of `a[i] += b`."""
    return node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)


def only_moves(node: ast.stmt, name: str) -> bool:
    """Says whether a statement gives a variable its own values again, as `y = y.to(device)` does."""
    return any(ast.unparse(target) == name == ast.unparse(bare(value)) for target, value in assignments(node))


def outline(node: ast.AST, constants: bool = False) -> list[object]:
    """Returns what is the same in two pieces of code that differ only in their variables, and perhaps `constants`."""
    return [
        (type(each), getattr(each, "attr", None), getattr(each, "arg", None), constant(each) if constants else None)
        for each in ast.walk(node)
    ]


def copied(tree: Any, replacement: Callable[[ast.AST], ast.AST | None]) -> Any:
    """Copies a node or a list of them, but for the nodes that have a replacement.

    deepcopy would follow the parents that IPython's tracebacks give to shared nodes like `Load`.
    """
    if not isinstance(tree, ast.AST):
        return [copied(part, replacement) for part in tree] if isinstance(tree, list) else tree
    if (other := replacement(tree)) is not None:
        return other
    return ast.copy_location(type(tree)(**{key: copied(it, replacement) for key, it in ast.iter_fields(tree)}), tree)


def parsed_at(text: str, at: Any, **parts: ast.expr) -> Any:
    """Parses one statement at the position of `at`. The names among `parts` stand for those expressions."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return copied(statement, lambda node: parts.get(node.id) if isinstance(node, ast.Name) else None)
