"""Compiles a few of the user's statements so that they run by themselves, and still report their own lines."""

from __future__ import annotations

import ast
import copy
import marshal
from collections.abc import Callable
from typing import Any

from ..program.source.cell import Cell
from ..program.source.document import Statement
from ..program.source.usage import reads_and_binds, statements_in, usage


def first_round(loop: ast.For, body: list[ast.stmt], value_of: Callable[[str], object]) -> ast.For:
    """Returns the loop, left after one round. A counter such as `enumerate`'s gets its value at the stop."""
    counters = sorted(reads_and_binds(loop)[1] - usage(body).may_bind)
    resets = [f"{name} = {value!r}" for name in counters if type(value := value_of(name)) is int]
    result = copy.copy(loop)
    result.body, result.orelse = [*(_parsed(reset, loop) for reset in resets), *body, _parsed("break", loop)], []
    return result


def within(contexts: list[ast.expr], statements: list[ast.stmt]) -> list[ast.stmt]:
    """Puts the statements under `with` each context, and in a loop of one round so that `continue` has a meaning."""
    once = _parsed("for () in [()]: pass", statements[0])
    once.body = statements
    if not contexts:
        return [once]
    outer = _parsed(f"with {', '.join(map(ast.unparse, contexts))}: pass", statements[0])
    outer.body = [once]
    return [outer]


def compiled(
    statements: list[ast.stmt], filename: str, cell: Cell | None, function: Statement | None, parameters: list[str]
) -> bytes:
    """Returns marshalled code. Statements from a function become one of the same name, which takes `parameters`."""
    statements = _copied(statements)
    if function and isinstance(original := function.node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        shared = {name for node in statements_in(original.body) if isinstance(node, ast.Global) for name in node.names}
        definition = _parsed(f"def {original.name}({', '.join(parameters)}): pass", statements[0])
        declarations = [_parsed(f"global {name}", statements[0]) for name in sorted(shared - set(parameters))]
        definition.body, statements = declarations + statements, [definition]
    module = _WithoutDeclarations().visit(ast.Module(statements, []))
    if cell:
        _number_as_compiled(module, cell)
    return marshal.dumps(compile(module, filename, "exec", dont_inherit=True))


class _WithoutDeclarations(ast.NodeTransformer):
    """Removes `nonlocal`: the enclosing function is gone, and its variables have become parameters."""

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)


def _number_as_compiled(module: ast.Module, cell: Cell) -> None:
    """Changes the tree's line numbers from the editor's to IPython's, which a frame is expected to have."""
    numbers = {cell.editor_line(line): line for line in range(len(cell.lines), 0, -1)}
    node: Any
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            shift = node.lineno - numbers.get(node.lineno, node.lineno)
            node.lineno, node.end_lineno = node.lineno - shift, node.end_lineno - shift


def _copied(node: Any) -> Any:
    """Copies a tree. deepcopy would follow the parents that IPython's tracebacks give to shared nodes like `Load`."""
    if isinstance(node, ast.AST):
        return ast.copy_location(type(node)(**{name: _copied(part) for name, part in ast.iter_fields(node)}), node)
    return [_copied(part) for part in node] if isinstance(node, list) else node


def _parsed(code: str, at: ast.stmt) -> Any:
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement
