"""One statement of the user's source, and edited copies of it to paste."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_MAX_LINES = 14
_MAX_LINE_LENGTH = 1000
_STRING_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|#.*""")


@dataclass
class Statement:
    text: str  # without its indentation; of a `with`, `for` or `if`, only the header
    node: ast.stmt
    place: str  # "In [3]" or a file
    line: int
    indent: int

    @classmethod
    def at(cls, lines: Sequence[str], index: int, place: str) -> Statement | None:
        """The statement that holds `lines[index]`."""
        for start in range(index, max(index - _MAX_LINES // 2, -1), -1):
            indent = len(lines[start]) - len(lines[start].lstrip())
            text, depth = "", 0
            for end, line in enumerate(lines[start : start + _MAX_LINES], start):
                text += line[min(indent, len(line) - len(line.lstrip())) :] + "\n"
                if len(line) > _MAX_LINE_LENGTH:
                    break
                code = _STRING_OR_COMMENT.sub("", line)
                depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
                if end >= index and depth == 0 and (node := _parse(text)):
                    return cls(text.rstrip(), node, place, start + 1, indent)
        return None

    @property
    def where(self) -> str:
        return f"{self.place}, line {self.line}"

    def nodes(self) -> Iterator[ast.AST]:
        """Outer ones first."""
        return ast.walk(self.node)

    def calls(self, name: str) -> list[ast.Call]:
        """The calls of a function or method whose own name matches this pattern."""
        return [
            node for node in self.nodes() if isinstance(node, ast.Call) and re.fullmatch(name, last_name(node.func))
        ]

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        *before, own = self.text.split("\n")[:line]
        return sum(len(each) + 1 for each in before) + len(own.encode()[:column].decode())

    def code(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def operand(self, node: ast.AST) -> str:
        """Its code, safe to put an operator or a method after."""
        simple = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant))
        return self.code(node) if simple else f"({self.code(node)})"

    def replace(self, node: ast.AST, code: str) -> str:
        start, end = self.span(node)
        return self.text[:start] + code + self.text[end:]

    def with_keywords(self, call: ast.Call, **changes: object) -> str:
        """The statement with these keywords of one call set to the given code, or removed where that is None."""
        arguments = [self.code(node) for node in call.args]
        arguments += [self.code(keyword) for keyword in call.keywords if keyword.arg not in changes]
        arguments += [f"{name}={code}" for name, code in changes.items() if code is not None]
        return self.replace(call, f"{self.operand(call.func)}({', '.join(arguments)})")


def last_name(node: ast.AST) -> str:
    """The `b` of `a.b`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def names_in(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name)))


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg in keywords:
            return keyword.value
    if position is None or position >= len(call.args):
        return None
    return None if any(isinstance(each, ast.Starred) for each in call.args[: position + 1]) else call.args[position]


def _parse(text: str) -> ast.stmt | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as a bad escape sequence
        for source in (text, text + " pass"):
            try:
                body = ast.parse(source).body
            except (SyntaxError, ValueError, RecursionError):
                continue
            if len(body) > 1:  # a; b
                return ast.If(ast.Pass(), body, [])  # type: ignore[arg-type]
            return body[0] if body else None
    return None
