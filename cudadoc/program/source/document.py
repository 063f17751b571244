"""A cell or a file, parsed once, and its statements."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass

from ...report import Site
from . import syntax
from .usage import DEFINITIONS, blocks_of


class Document:
    """Line numbers are the editor's."""

    lines: list[str]  # as typed
    place: str  # "In [3]", or a file's path

    @property
    def python_lines(self) -> list[str]:
        """The text that `tree` is parsed from: `lines` without IPython's syntax."""
        return self.lines

    def site(self, line: int, function: str | None = None) -> Site:
        code = self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""
        return Site(code, line, file=self.place, function=function)

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Empty if it is not Python. It is shared, so do not change it."""
        return syntax.parse("\n".join(self.python_lines)) or ast.Module([], [])

    @functools.cached_property
    def statements(self) -> list[Statement]:
        """All of them in order, those inside loops, branches, functions and classes too."""
        return list(self._statements(self.tree.body, None))

    def statement_at(self, line: int) -> Statement | None:
        """The innermost statement that holds this line. Of `a; b`, it is the first."""
        holding = [each for each in self.statements if each.line <= line <= (each.node.end_lineno or 0)]
        return max(holding, key=lambda statement: (statement.line, statement.depth), default=None)

    def _statements(self, block: list[ast.stmt], parent: Statement | None) -> Iterator[Statement]:
        for node in block:
            yield (statement := Statement(self, node, parent))
            for inner in [node.body] if isinstance(node, DEFINITIONS) else blocks_of(node):
                yield from self._statements(inner, statement)


@dataclass(eq=False)
class Statement:
    document: Document
    node: ast.stmt
    parent: Statement | None  # the loop, branch or definition that holds it

    @property
    def line(self) -> int:
        return self.node.lineno

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def definition(self) -> Statement | None:
        """The innermost function or class that holds it."""
        parent = self.parent
        return parent if parent is None or isinstance(parent.node, DEFINITIONS) else parent.definition

    @property
    def site(self) -> Site:
        return self.document.site(self.line, getattr(self.definition and self.definition.node, "name", None))

    @property
    def text(self) -> str:
        """Its code without its indentation. Of a loop, branch or definition, only the header."""
        code = self.code(self.node)
        body = getattr(self.node, "body", None)
        if isinstance(body, list) and body[0].lineno > self.line:
            header = code.split("\n")[: body[0].lineno - self.line]
            while header[-1].strip()[:1] in ("", "#"):
                header.pop()
            code = "\n".join(header)
        return code.replace("\n" + " " * self.node.col_offset, "\n")

    def code(self, node: ast.stmt | ast.expr | ast.keyword) -> str:
        """The text of one of its nodes."""
        lines = [line.encode() for line in self.document.python_lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return b"\n".join(lines).decode()


class File(Document):
    def __init__(self, path: str, text: str) -> None:
        self.place, self.lines = path, text.split("\n")


def file(path: str) -> File:
    """As tracebacks show it, which is how it was when it was first read."""
    return _file(path, "".join(linecache.getlines(path)))


_file = functools.lru_cache(maxsize=16)(File)
