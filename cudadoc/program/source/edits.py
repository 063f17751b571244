"""An edit of the user's source: its code, and where it goes. All else in a changed line stays as it was typed."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...report.advice import Placement
from .document import Statement

_PLAIN_OPERANDS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)


class Edit(NamedTuple):
    code: str
    placement: Placement
    statement: Statement

    @property
    def last_line(self) -> int:
        """Returns the last line that the edit replaces or follows. Of a loop or branch, only the header is replaced."""
        return (self.statement.node.end_lineno or 0) if self.placement == "after" else _header_end(self.statement)


def before(statement: Statement, code: str) -> Edit:
    return Edit(code, "before", statement)


def after(statement: Statement, code: str) -> Edit:
    """Adds code after the whole loop or branch that holds the statement, so that it runs once."""
    outermost = [each for each in statement.ancestors if each.definition is statement.definition][-1]
    return Edit(code, "after", outermost)


def replace(statement: Statement, changes: Mapping[Any, str]) -> Edit:
    """Rewrites a statement's lines with these nodes replaced, and all else kept as it was typed."""
    spans = {
        (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset): code for node, code in changes.items()
    }
    lines = [line.encode() for line in statement.document.python_lines[statement.line - 1 : _header_end(statement)]]
    text = b"\n".join(lines)
    for (line, column, end_line, end_column), code in sorted(spans.items(), reverse=True):
        start, end = (sum(len(each) + 1 for each in lines[: row - statement.line]) for row in (line, end_line))
        text = text[: start + column] + code.encode() + text[end + end_column :]
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    return Edit(text.removeprefix(indent).replace(b"\n" + indent, b"\n").decode().rstrip(), "replace", statement)


def merged(edits: Sequence[tuple[Statement, Mapping[Any, str]]]) -> list[Edit]:
    """Replaces nodes in several statements, with one edit for those that share a line."""
    by_line: dict[tuple[int, int], tuple[Statement, dict[Any, str]]] = {}
    for statement, changes in edits:
        by_line.setdefault((id(statement.document), statement.line), (statement, {}))[1].update(changes)
    return [replace(statement, changes) for statement, changes in by_line.values()]


def with_keywords(statement: Statement, call: ast.Call, **changes: object) -> Edit:
    """Sets these keywords of one call to the given code, or removes them where that is None."""
    given, parts = {each.arg: each for each in call.keywords}, list[Any]([*call.args, *call.keywords])
    codes = {part: statement.code(part) for part in parts}
    codes |= {given[name]: "" if code is None else f"{name}={code}" for name, code in changes.items() if name in given}
    added = [f"{name}={code}" for name, code in changes.items() if code is not None and name not in given]
    if not parts or not all(codes.values()) or isinstance(parts[-1], ast.GeneratorExp):
        arguments = ", ".join(filter(None, [*codes.values(), *added]))
        return replace(statement, {call: f"{operand(statement, call.func)}({arguments})"})
    return replace(statement, codes | {parts[-1]: ", ".join([codes[parts[-1]], *added])})


def operand(statement: Statement, node: ast.expr) -> str:
    """Returns an expression's code, safe to put an operator or a method after."""
    return statement.code(node) if isinstance(node, _PLAIN_OPERANDS) else f"({statement.code(node)})"


def put_through(statement: Statement, node: ast.expr, template: str) -> Edit:
    """Puts one expression through a template such as "{x} - 1"."""
    code = template.replace("{x}", operand(statement, node))
    parent = next((each for each in ast.walk(statement.node) if node in ast.iter_child_nodes(each)), None)
    is_indexed = isinstance(parent, ast.Subscript) and parent.value is node
    binds_tighter = is_indexed or isinstance(parent, (ast.Attribute, ast.BinOp, ast.UnaryOp))
    is_plain = isinstance(ast.parse(f"({code})", mode="eval").body, _PLAIN_OPERANDS)
    return replace(statement, {node: f"({code})" if binds_tighter and not is_plain else code})


def _header_end(statement: Statement) -> int:
    return statement.line + statement.text.count("\n")
