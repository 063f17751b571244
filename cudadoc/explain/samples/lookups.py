"""What a dataset looks up in its own lists and tables while it reads a sample."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from ...program.adapters import pandas
from ...program.objects.peek import is_a
from ...program.source.usage import nodes_in
from ...support import faults


class Lookup(NamedTuple):
    """`container[key]`, as `self.labels[i]` or `df.iloc[i]`."""

    owner: Any  # the dataset whose method did it, if any
    name: str
    container: Any
    key: Any  # in a DataFrame, the row's position
    value: Any


def lookups_in(statement: ast.stmt, frame: FrameType) -> Iterator[Lookup]:
    """Evaluates the subscripts of a statement that is about to run, if they call nothing."""
    done: set[ast.AST] = set()
    for node in nodes_in(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and node not in done:
            parts, lookup = list(ast.walk(node)), None
            if not any(isinstance(part, (ast.Call, ast.NamedExpr, ast.Yield, ast.Await)) for part in parts):
                with faults.may_fail("a lookup"):
                    lookup = _lookup(node, frame)
            if lookup:
                done.update(parts)
                yield lookup


def _lookup(whole: ast.Subscript, frame: FrameType) -> Lookup | None:
    """The first subscript in this chain whose key is a variable, if its container outlives the call."""

    def evaluate(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<lookup>", "eval"), frame.f_globals, dict(frame.f_locals))

    chain: list[ast.expr] = [whole]
    while isinstance(last := chain[-1], (ast.Subscript, ast.Attribute)):
        chain.append(last.value)
    if not isinstance(root := chain[-1], ast.Name) or (root.id != "self" and root.id in frame.f_code.co_varnames):
        return None
    for node in reversed(chain):
        if not isinstance(node, ast.Subscript):
            continue
        first = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
        if isinstance(first, (ast.Constant, ast.Slice)):
            continue
        key, container = evaluate(first), evaluate(node.value)
        if is_a(container, Dataset):  # it is followed when it is called
            return None
        name = node.value.attr if isinstance(node.value, ast.Attribute) else ast.unparse(node.value)
        tables = [found for part in chain[chain.index(node) + 1 :] if pandas.is_table(found := evaluate(part))]
        if tables:
            is_position = name in ("iloc", "iat", "values")
            key, container = key if is_position else pandas.position_of_label(tables[0], key), tables[-1]
        return Lookup(frame.f_locals.get("self"), name.removeprefix("self."), container, key, evaluate(whole))
    return None
