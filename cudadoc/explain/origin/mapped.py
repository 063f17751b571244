"""Finds the lines that make one field, within a function given to `datasets.map` or pandas' `apply`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from typing import NamedTuple

from ...program.source.document import Statement
from ...program.source.slicing import Program, backward_slice
from ...program.source.usage import nodes_in, reads_and_binds
from ...report import Site

_TAKES_FUNCTION = ("map", "apply", "with_transform", "set_transform")


class Making(NamedTuple):
    sites: list[Site]  # newest first
    computes: bool  # they spell the bad value out or calculate, where others only copy or look up


def functions_given(statement: Statement) -> list[ast.expr]:
    calls = [node for node in nodes_in(statement.node) if isinstance(node, ast.Call)]
    return [call.args[0] for call in calls if getattr(call.func, "attr", "") in _TAKES_FUNCTION and call.args]


def making_of(
    keys: Collection[str], function: Statement, program: Program, spells_value: Callable[[ast.AST], bool]
) -> Making | None:
    """None if the function writes none of these keys."""
    body = [statement for statement in function.document.statements if statement.definition is function]
    for position, writer in reversed(list(enumerate(body))):
        if value := written_value(writer.node, keys):
            behind = [each for each, _ in backward_slice(_names_in(value), body[:position], program.effects)]
            spelling = [each for each in behind if spells_value(each.node)]
            if isinstance(value, ast.Name) and behind:  # the key's own line only passes it on
                sites = [each.site for each in (spelling or behind)[:2]]
            else:
                sites = [function.document.site(value.lineno, writer.site.function), *(s.site for s in spelling[:1])]
            return Making(sites, bool(spelling) or spells_value(value) or isinstance(value, ast.BinOp))
    return None


def written_value(statement: ast.stmt, keys: Collection[str]) -> ast.expr | None:
    """What a statement stores under one of these keys, by a subscript or in a dict literal."""
    match statement:
        case ast.Assign([ast.Subscript(slice=ast.Constant(key))], value) if key in keys:
            return value
        case ast.AugAssign(ast.Subscript(slice=ast.Constant(key)) as target, operator, value) if key in keys:
            return ast.copy_location(ast.BinOp(target, operator, value), statement)
    return next((value for key, value in entries_in(statement) if key in keys), None)


def entries_in(statement: ast.stmt) -> list[tuple[object, ast.expr]]:
    """Those of its dict literals, with the key where it is a constant."""
    literals = [node for node in nodes_in(statement) if isinstance(node, ast.Dict)]
    pairs = [pair for literal in literals for pair in zip(literal.keys, literal.values, strict=True)]
    return [(key.value if isinstance(key, ast.Constant) else None, value) for key, value in pairs]


def _names_in(value: ast.expr) -> set[str]:
    return reads_and_binds(ast.Expr(value))[0]
