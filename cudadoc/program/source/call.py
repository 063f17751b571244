"""Finds the failing call in its statement, and the expression that the user passed as the bad argument."""

import ast
import re
from dataclasses import dataclass
from typing import TypeGuard

from ...report import Finding, Site
from ..objects import peek
from . import frames
from .document import SourceFile, Statement
from .edits import Edit, put_through, with_keywords
from .nodes import argument, bare, receiver
from .usage import nodes_in

THIN_WRAPPER = re.compile(r"torch[/\\]nn[/\\](functional|modules[/\\](loss|sparse))\.py$")
NO_STATEMENT = SourceFile("", "pass").statements[0]
_INDEX_METHODS = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")


@dataclass
class FailingCall:
    statement: Statement  # an empty one if the source is gone
    node: ast.expr | None  # a call or a subscript
    direct: bool  # the user's line passed the bad argument to the operator itself, not to a library's model
    bad: ast.expr | None = None  # the checked argument, or the one that a library made it from
    other: ast.expr | None = None  # the one that sets the limit

    @property
    def invocation(self) -> ast.Call | None:
        return self.node if isinstance(self.node, ast.Call) else None

    @property
    def direct_call(self) -> ast.Call | None:
        """Returns the node, if it is a call of the operator itself."""
        return self.invocation if self.direct else None

    @property
    def callee(self) -> str:
        return self.statement.code(self.invocation.func) if self.invocation else ""

    def keyword(self, name: str) -> ast.expr | None:
        return argument(self.invocation, None, name) if self.invocation else None

    def with_keywords(self, **changes: object) -> list[Edit]:
        return [with_keywords(self.statement, self.invocation, **changes)] if self.invocation else []

    def with_bad(self, template: str) -> list[Edit]:
        """Puts the bad argument through a template, if it is known."""
        return [put_through(self.statement, self.bad, template)] if self.bad else []

    @property
    def names(self) -> set[str]:
        """Returns the names in the argument that sets the limit, or else in the whole call."""
        nodes = ast.walk(self.other or self.node or self.statement.node)
        return {node.id for node in nodes if isinstance(node, ast.Name)}


def code_of(site: Site) -> str:
    """Returns the marked part of a site's line, or else all of it."""
    return site.code[slice(*site.columns)] if site.columns else site.code


def read_call(finding: Finding) -> FailingCall:
    first = frames.statement_at(finding.site) or NO_STATEMENT
    statement, node = _marked(finding, first) or (first, _guessed(finding, first))
    if finding.backward and "backward" in statement.text:
        node = None
    call = FailingCall(statement, node, all(THIN_WRAPPER.search(frame.file or "") for frame in finding.frames))
    if isinstance(node, ast.Subscript):
        call.bad, call.other = _subscript(finding, node.slice), node.value
    elif isinstance(node, ast.Call) and call.direct:
        call.bad, call.other = _arguments(finding, node)
    return call


def _marked(finding: Finding, first: Statement) -> tuple[Statement, ast.expr] | None:
    """Returns the smallest call or subscript around the columns that Python gave."""
    site, document = finding.site, first.document
    if first is NO_STATEMENT or not site.columns:
        return None
    if (typed := document.lines[site.line - 1]) != document.python_lines[site.line - 1]:
        return None
    indent = len(typed) - len(typed.lstrip())
    start, end = ((site.line, len(typed[: indent + column].encode())) for column in site.columns)
    around = [
        (statement, node)
        for statement in document.statements
        if statement.line == first.line
        for node in nodes_in(statement.node)
        if isinstance(node, (ast.Call, ast.Subscript))
        and (node.lineno, node.col_offset) <= start
        and end <= (node.end_lineno or 0, node.end_col_offset or 0)
    ]
    return min(around, key=lambda each: len(each[0].code(each[1])), default=None)


def _guessed(finding: Finding, statement: Statement) -> ast.expr | None:
    """Finds the call without columns, as on Python 3.10. It is known only if no other in the statement could be it."""
    calls = statement.calls()
    options: list[ast.expr]
    if finding.call in ("index", "index_put") and not finding.frames:
        options = [node for node in nodes_in(statement.node) if _may_take_tensor(node)]
    elif not (options := [*statement.calls(re.escape(finding.call))]):
        is_loss = "loss" in finding.op or "entropy" in finding.op
        losses = [call for call in calls if len(call.args) >= 2 and bare(call) is call][:1]  # the outermost
        outermost = [call for call in calls if call is getattr(statement.node, "value", None) and finding.frames]
        options = [*(losses if is_loss and losses else outermost or calls)]
    return options[0] if len(options) == 1 else None


def _may_take_tensor(node: ast.AST) -> TypeGuard[ast.Subscript]:
    """Says whether a node is a subscript with more than numbers and slices, unlike the inner one of `x[edges[0]]`."""
    parts = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else []
    return not all(isinstance(each, ast.Slice) or peek.evaluate(each, {}) is not None for each in parts)


def _subscript(finding: Finding, index: ast.expr) -> ast.expr | None:
    if not isinstance(index, ast.Tuple):
        return index
    dim = finding.tensors[-1].limit_dim
    # A number, None or ... shifts the dimensions before the operator sees them.
    if any(isinstance(each, ast.Constant) for each in index.elts):
        tensors = [each for each in index.elts if not isinstance(each, (ast.Constant, ast.Slice))]
        return tensors[0] if len(tensors) == 1 else None
    return index.elts[dim] if dim is not None and dim < len(index.elts) else None


def _arguments(finding: Finding, node: ast.Call) -> tuple[ast.expr | None, ast.expr | None]:
    owner, first = receiver(node), argument(node, 0, "input", "tensor", "log_probs")
    if finding.call.startswith(_INDEX_METHODS):
        return argument(node, 1 if owner else 2, "index"), owner or first
    if finding.call in ("take", "take_along_dim"):
        return argument(node, 0 if owner else 1, "index", "indices"), owner or first
    if finding.call in ("multinomial", "bernoulli", "poisson"):
        return owner or first, None
    if finding.tensors[0].name in ("target", "std"):
        return argument(node, 1, "target", "targets", "std"), first
    if finding.call in ("embedding", "embedding_bag", "one_hot", "binary_cross_entropy"):
        return first, argument(node, 1, "weight") if finding.valid.kind == "token" and not owner else None
    return None, None
