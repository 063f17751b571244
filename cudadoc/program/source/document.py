"""A cell or a file, parsed once, and its statements."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...report import Site
from ...support import warning_filter
from .nodes import called
from .usage import DEFINITIONS, FUNCTIONS, LOOPS, blocks_of, nodes_in, parameters_of, usage

_FILENAME = "<read by cudadoc>"


def parse(source: str) -> ast.Module | None:
    """Returns the syntax tree, or None if it is not Python. Python's own warnings are left for when the code runs."""
    try:
        with warning_filter.ignoring(module=_FILENAME):
            return ast.parse(source, _FILENAME)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Document:
    """The source of a cell or a file. Its line numbers are the editor's."""

    lines: list[str]  # as typed
    place: str  # "In [3]", or a file's path
    failed_line: int | None = None

    @property
    def python_lines(self) -> list[str]:
        """Returns the text that `tree` is parsed from: `lines` without IPython's syntax."""
        return self.lines

    def site(self, line: int, function: str | None = None) -> Site:
        code = self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""
        return Site(code, line, file=self.place, function=function)

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Returns the syntax tree, which is empty if the text is not Python. It is shared, so do not change it."""
        return parse("\n".join(self.python_lines)) or ast.Module([], [])

    @functools.cached_property
    def statements(self) -> list[Statement]:
        """Lists all statements in order, those inside loops, branches, functions and classes too."""
        return list(self._statements(self.tree.body, None))

    def statement_at(self, line: int) -> Statement | None:
        """Returns the innermost statement that holds this line. Of `a; b`, that is the first."""
        holding = [each for each in self.statements if each.line <= line <= (each.node.end_lineno or 0)]
        return max(holding, key=lambda statement: (statement.line, len(statement.ancestors)), default=None)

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
    def name(self) -> str:
        """Returns the name of the function or class that it defines, and "" for any other statement."""
        return self.node.name if isinstance(self.node, DEFINITIONS) else ""

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, FUNCTIONS)

    @functools.cached_property
    def ancestors(self) -> list[Statement]:
        """Lists the statement itself, and then those that hold it."""
        return [self, *(self.parent.ancestors if self.parent else ())]

    @property
    def block(self) -> list[ast.stmt]:
        """Returns the list of statements that it is one of."""
        holder: Any = self.parent.node if self.parent else self.document.tree
        return next(block for block in (getattr(holder, "body", []), *blocks_of(holder)) if self.node in block)

    @functools.cached_property
    def definition(self) -> Statement | None:
        """Returns the innermost function or class that holds it."""
        return next((each for each in self.ancestors[1:] if each.name), None)

    @property
    def function(self) -> Statement | None:
        return next((each for each in self.ancestors[1:] if each.is_function), None)

    @property
    def owner_class(self) -> Statement | None:
        return next((each for each in self.ancestors if isinstance(each.node, ast.ClassDef)), None)

    @property
    def loop(self) -> Statement | None:
        """Returns the innermost loop around it, within its own function."""
        loops = (each for each in self.ancestors[1:] if isinstance(each.node, LOOPS))
        return next((each for each in loops if each.definition is self.definition), None)

    @property
    def is_in_loop(self) -> bool:
        """Says whether it is a `for` loop's header, or runs anew at each pass of a loop."""
        return isinstance(self.node, ast.For) or self.loop is not None

    @functools.cached_property
    def may_have_run(self) -> bool:
        """Returns False if its cell failed before it, other than in a loop or a `try` that holds them both."""
        failed = self.document.failed_line or self.line
        around = (each for each in self.ancestors if isinstance(each.node, (ast.For, ast.While, ast.Try)))
        return self.line <= failed or any(each.line <= failed for each in around)

    @property
    def body(self) -> list[Statement]:
        """Lists the statements of a function or class, without those of the definitions inside it."""
        return [each for each in self.document.statements if each.definition is self]

    @functools.cached_property
    def local_names(self) -> set[str]:
        """Returns a function's parameters and variables."""
        node = self.node
        return parameters_of(node) | usage(node.body).may_bind if isinstance(node, FUNCTIONS) else set()

    @property
    def site(self) -> Site:
        return self.document.site(self.line, self.definition.name if self.definition else None)

    @property
    def where(self) -> str:
        return f"{self.document.place}, line {self.line}"

    @functools.cached_property
    def text(self) -> str:
        """Returns its code without the indentation. Of a loop, branch or definition, only the header."""
        code = self.code(self.node)
        body = getattr(self.node, "body", None)
        if isinstance(body, list) and body[0].lineno > self.line:
            header = code.split("\n")[: body[0].lineno - self.line]
            while header[-1].strip()[:1] in ("", "#"):
                header.pop()
            code = "\n".join(header)
        return code.replace("\n" + " " * self.node.col_offset, "\n")

    def code(self, node: ast.stmt | ast.expr | ast.keyword) -> str:
        """Returns the text of one of its nodes."""
        lines = [line.encode() for line in self.document.python_lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return b"\n".join(lines).decode()

    def repeats(self, node: ast.expr) -> bool:
        """Says whether an expression lies in a comprehension or in a function's loop, and so serves many objects."""
        loops = (each for each in ast.walk(self.node) if hasattr(each, "generators"))
        in_loop = any(isinstance(each.node, ast.For) and each.definition for each in self.ancestors)
        return in_loop or any(node in ast.walk(loop) for loop in loops)

    def calls(self, pattern: str = ".*") -> list[ast.Call]:
        """Lists its calls of the functions and methods whose own name matches the pattern, outer ones first."""
        calls = (node for node in nodes_in(self.node) if isinstance(node, ast.Call))
        return [call for call in calls if re.fullmatch(pattern, called(call))]

    def method(self, name: str) -> Statement | None:
        return next((each for each in self.body if each.name == name), None)

    def function_owning(self, name: str) -> Statement | None:
        """Returns the function whose variable a name is at this statement, or None for a global."""
        return next((each for each in self.ancestors[1:] if name in each.local_names), None)


def document_with(site: Site, documents: Sequence[Document]) -> Document | None:
    """Returns the newest of the documents that has this very line."""
    for document in reversed(documents):
        here = document.site(site.line)
        if (here.cell, here.file, here.code) == (site.cell, site.file, site.code):
            return document
    return None


class SourceFile(Document):
    def __init__(self, path: str, text: str) -> None:
        self.place, self.lines = path, text.split("\n")


def file(path: str) -> SourceFile:
    """Returns a file as tracebacks show it, which is how it was when Python first read it."""
    return _file(path, "".join(linecache.getlines(path)))


_file = functools.lru_cache(maxsize=16)(SourceFile)
