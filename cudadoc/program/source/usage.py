"""Which global names a piece of code reads, binds and changes, judged from its source or bytecode."""

import ast
import dis
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from .nodes import base_name, called

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BY_NAME = {"eval", "exec", "globals", "locals", "vars"}
# Methods that change their object even when their result is used, and those that never do.
_CHANGING = re.compile(r".*[a-z]_$|(add|fetch|fit|load|pop|read|resize|send|set|step|train|update)")
_LOOKING = re.compile(
    r"(__|describe|get|head|hist|info|is|item|keys|max|mean|min|nunique|plot|sample|save|show|size|std|sum|tail|to_"
    r"|tolist|unique|value)"
)
_CHANGE_ARGUMENT = re.compile(r".*[a-z]_$|(next|setattr|shuffle)$")


@dataclass
class Usage:
    reads: set[str] = field(default_factory=set)  # before the code has surely bound them itself
    binds: set[str] = field(default_factory=set)  # whichever branch is taken
    may_bind: set[str] = field(default_factory=set)
    deletes: set[str] = field(default_factory=set)


def usage(statements: list[ast.stmt]) -> Usage:
    found = Usage()
    found.binds = _follow(statements, set(), found)
    if found.reads & _BY_NAME:
        texts = (node.value for each in statements for node in ast.walk(each) if isinstance(node, ast.Constant))
        found.reads.update(word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text))
    return found


def _follow(statements: list[ast.stmt], bound: set[str], found: Usage) -> set[str]:
    """Returns the names that are surely bound after these statements."""
    bound = set(bound)
    for statement in statements:
        (loads, stores), blocks = reads_and_binds(statement), blocks_of(statement)
        found.reads |= loads - bound
        found.may_bind |= stores
        if isinstance(statement, ast.Delete):
            found.deletes |= {target.id for target in statement.targets if isinstance(target, ast.Name)}
        after = [_follow(block, bound | stores, found) for block in blocks]
        if not blocks:
            bound |= stores
        elif isinstance(statement, (ast.With, ast.AsyncWith, ast.If)):
            bound = set.intersection(*after)
    return bound


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, DEFINITIONS):
        return []
    blocks = [getattr(statement, name) for name in ("body", "orelse", "finalbody") if hasattr(statement, name)]
    return blocks + [part.body for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))]


def _own_parts(statement: ast.stmt) -> list[ast.AST]:
    """Returns a simple statement itself, or the parts of a loop or branch that are not statements."""
    if not blocks_of(statement):
        return [statement]
    parts: list[ast.AST] = []
    for child in ast.iter_child_nodes(statement):
        parts += ast.iter_child_nodes(child) if isinstance(child, (ast.ExceptHandler, ast.match_case)) else [child]
    return [part for part in parts if not isinstance(part, ast.stmt)]


def _scan(node: ast.AST, loads: set[str], stores: set[str]) -> None:
    if isinstance(node, ast.Name):
        if not isinstance(node.ctx, ast.Del):
            (loads if isinstance(node.ctx, ast.Load) else stores).add(node.id)
    elif isinstance(node, ast.alias):
        stores.add(node.asname or node.name.partition(".")[0])
    elif isinstance(node, (*DEFINITIONS, *COMPREHENSIONS, ast.Lambda)):
        loads |= _outer_names(node)
        if isinstance(node, DEFINITIONS):
            stores.add(node.name)
    elif not isinstance(node, ast.Constant):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            loads.add(node.target.id)
        for child in ast.iter_child_nodes(node):
            _scan(child, loads, stores)


def _outer_names(scope: ast.AST) -> set[str]:
    """Returns what a function, class or comprehension reads from outside itself."""
    loads: set[str] = set()
    local: set[str] = set()
    outside: set[str] = set()
    for child in ast.iter_child_nodes(scope):
        _scan(child, outside if isinstance(child, ast.arguments) else loads, local)
    if isinstance(scope, ast.ClassDef):  # its methods do not see its names
        return loads
    if isinstance(scope, (*FUNCTIONS, ast.Lambda)):
        local |= parameters_of(scope)
        body = scope.body if isinstance(scope.body, list) else []
        local -= {name for node in statements_in(body) if isinstance(node, ast.Global) for name in node.names}
    elif isinstance(scope, COMPREHENSIONS):
        _scan(scope.generators[0].iter, outside, set())
    return (loads - local) | outside


def parameters_of(function: Any) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def statements_in(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a block's statements in order, with those inside loops and branches but not those inside definitions."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements_in(inner)


def reads_and_binds(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """Returns the names that one statement reads, and those that it binds. Of a loop or branch, the header counts."""
    loads: set[str] = set()
    stores: set[str] = set()
    for part in _own_parts(statement):
        _scan(part, loads, stores)
    return loads, stores


def nodes_in(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yields the nodes that one statement runs, outer ones first: none of a definition, and a loop's header only."""
    if not isinstance(statement, DEFINITIONS):
        for part in _own_parts(statement):
            yield from ast.walk(part)


def changed_by(statement: ast.stmt) -> set[str]:
    """Returns the names whose objects one statement probably changes in place."""
    targets: list[ast.expr] = []
    for node in nodes_in(statement):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.AugAssign):
            targets.append(node.target)
        elif isinstance(node, ast.Call):
            unused = isinstance(statement, ast.Expr) and statement.value is node
            targets += _changed_by_call(node, unused)
    return {name for target in targets if (name := base_name(target))}


def _changed_by_call(call: ast.Call, result_unused: bool) -> Iterable[ast.expr]:
    name = called(call)
    if isinstance(call.func, ast.Attribute) and (_CHANGING.match(name) or (result_unused and not _LOOKING.match(name))):
        yield call.func.value
    if _CHANGE_ARGUMENT.match(name):
        yield from call.args[:1]


def dotted_imports(statements: list[ast.stmt]) -> set[str]:
    """Returns each `a.b` of an `import a.b`. That binds only `a`, which may lack `b` in another process."""
    imports = (statement for statement in statements_in(statements) if isinstance(statement, ast.Import))
    return {alias.name for each in imports for alias in each.names if "." in alias.name and not alias.asname}


@functools.lru_cache(maxsize=1024)
def globals_of(code: CodeType) -> frozenset[str]:
    """Returns the global names that a function, or any nested in it, reads."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(globals_of(inner) for inner in code.co_consts if isinstance(inner, CodeType))))
