"""Finds the failing call in its statement, and the expression that the user passed as the bad argument."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from ..report import Finding
from .statement import Statement, argument, last_name

_THIN_WRAPPER = re.compile(r"torch[/\\]nn[/\\](functional|modules[/\\](loss|sparse))\.py$")
_LOSS = r"(?i).*(loss|crit|entropy|bce|cost|objective).*|ce"
_INDEX_METHODS = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")


@dataclass
class Call:
    statement: Statement
    node: ast.expr | None  # a call or a subscript
    direct: bool  # the user's line passed the bad argument to the operator itself, not to a library's model
    bad: ast.expr | None = None  # the checked argument
    other: ast.expr | None = None  # the one that sets the limit

    @property
    def callee(self) -> str:
        return self.statement.code(self.node.func) if isinstance(self.node, ast.Call) else ""


def read_call(finding: Finding, statement: Statement) -> Call:
    direct = all(_THIN_WRAPPER.search(frame.file or "") for frame in finding.frames)
    node = None if finding.backward else _marked(finding, statement) or _guessed(finding, statement)
    call = Call(statement, node, direct)
    if isinstance(node, ast.Subscript):
        call.bad, call.other = _subscript(finding, node.slice), node.value
    elif isinstance(node, ast.Call) and direct:
        call.bad, call.other = _arguments(finding, node)
    elif isinstance(node, ast.Call) and finding.valid.kind == "label":
        call.bad = argument(node, None, "labels", "targets", "target")
    return call


def _marked(finding: Finding, statement: Statement) -> ast.expr | None:
    site = finding.site
    lines = statement.text.split("\n")
    row = site.line - statement.line
    if not site.columns or not 0 <= row < len(lines):
        return None
    shift = sum(len(line) + 1 for line in lines[:row]) + len(lines[row]) - len(lines[row].lstrip())
    start, end = (shift + column for column in site.columns)
    spans = [(statement.span(node), node) for node in statement.nodes() if isinstance(node, (ast.Call, ast.Subscript))]
    around = [(last - first, n) for n, ((first, last), _) in enumerate(spans) if first <= start and end <= last]
    return spans[min(around)[1]][1] if around else None


def _guessed(finding: Finding, statement: Statement) -> ast.expr | None:
    """Without columns, as on Python 3.10, the call is known only if no other in the statement could be it."""
    calls = [node for node in statement.nodes() if isinstance(node, ast.Call)]
    options: list[ast.expr]
    if finding.call in ("index", "index_put") and not finding.frames:
        options = [node for node in statement.nodes() if isinstance(node, ast.Subscript)]
    elif not (options := [*statement.calls(re.escape(finding.call))]):
        is_loss = "loss" in finding.op or "entropy" in finding.op
        losses = [call for call in calls if len(call.args) == 2 and re.fullmatch(_LOSS, ast.unparse(call.func))]
        options = [*(losses if is_loss and losses else calls)]
    return options[0] if len(options) == 1 else None


def _subscript(finding: Finding, index: ast.expr) -> ast.expr | None:
    if not isinstance(index, ast.Tuple):
        return index
    dim = finding.tensors[-1].limit_dim
    # A number, None or ... shifts the dimensions before the operator sees them.
    if dim is None or dim >= len(index.elts) or any(isinstance(each, ast.Constant) for each in index.elts):
        return None
    return index.elts[dim]


def _arguments(finding: Finding, node: ast.Call) -> tuple[ast.expr | None, ast.expr | None]:
    owner = node.func.value if isinstance(node.func, ast.Attribute) else None
    is_method = owner is not None and last_name(owner) not in ("torch", "F", "functional")
    first = argument(node, 0, "input", "tensor")
    if finding.call.startswith(_INDEX_METHODS):
        return argument(node, 1 if is_method else 2, "index"), owner if is_method else first
    if finding.call in ("multinomial", "bernoulli"):
        return owner if is_method else first, None
    if finding.tensors[0].name == "target":
        return argument(node, 1, "target"), first
    if finding.call in ("embedding", "embedding_bag", "one_hot", "binary_cross_entropy"):
        return first, argument(node, 1, "weight") if finding.valid.kind == "token" and not is_method else None
    return None, None
