"""Finds the risky calls in the user's code that the first steps never made, as in a branch that they did not take."""

import ast
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from ....capture.rules.check import is_integer
from ....program.objects.peek import class_name, is_a
from ....program.source import frames
from ....program.source.bindings import Bindings, documents_around
from ....program.source.document import Statement
from ....program.source.nodes import bare, called, receiver
from ....program.source.usage import nodes_in
from ....report import Site
from .provenance import Field, source_of

_FUNCTIONS = re.compile(
    r"embedding(_bag)?|(binary_)?cross_entropy|(nll|ctc|multi(label)?_margin)_loss|one_hot|gather|take_along_dim"
    r"|index_(select|add|copy|fill|put)_?|scatter_(add|reduce)?_?|(CrossEntropy|NLL|BCE)Loss"
)
_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.CTCLoss, nn.MultiMarginLoss)
_MAX_DEPTH = 4  # of the user's functions that such a call would lead through


class Branches:
    def __init__(self) -> None:
        self._sites: dict[CodeType, dict[int, Site]] = {}  # at which an operator has run, by their instructions
        self._frames: dict[CodeType, FrameType] = {}  # the latest of each, which keeps its variables

    def note_running_calls(self) -> None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frames.is_users(frame):
                self._frames[frame.f_code], sites = frame, self._sites.setdefault(frame.f_code, {})
                sites[frame.f_lasti] = sites.get(frame.f_lasti) or frames.site_of(frame)

    def unreached(self, variables: dict[str, Any]) -> Iterator[str]:
        """Names each risky call or lookup that ran no operator, in the cell and in the functions that ran some."""
        sites = [site for each in self._sites.values() for site in each.values()]
        instances = {class_name(it): it for it in (frame.f_locals.get("self") for frame in self._frames.values())}
        for code, frame in self._frames.items():
            site = next(iter(self._sites[code].values()))
            if (at := frames.statement_at(site)) is None:
                continue
            bindings = Bindings(documents_around(site), variables, [frame], instances.get)
            ran = [each for each in sites if (each.cell, each.file) == (site.cell, site.file)]
            for statement in (each for each in at.document.statements if each.definition is at.definition):
                risky = (node for node in nodes_in(statement.node) if _is_risky(node, statement, bindings))
                if missed := next((node for node in risky if not _has_run(node, statement, ran)), None):
                    yield f"`{ast.unparse(missed):.60}` at {statement.where}: the first steps never reached it."


def _has_run(node: Any, at: Statement, ran: list[Site]) -> bool:
    """Says whether it ran, or the same code beside it, as in the other arm of `if use_amp`. Columns may be unknown."""
    for site in ran:
        is_near = site.line == node.lineno or site.function == at.site.function  # a comprehension has no name
        if site.columns is None or node.lineno != node.end_lineno:
            if node.lineno <= site.line <= node.end_lineno:
                return True
        elif is_near and site.code[slice(*site.columns)] == at.code(node):
            return True
    return False


def _is_risky(node: ast.AST, at: Statement, bindings: Bindings, depth: int = _MAX_DEPTH) -> bool:
    """Says whether an expression may be a loss, an embedding or a lookup by a batch's field, or may call one."""
    if isinstance(node, ast.Subscript):
        table, parts = bindings.value(node.value, at), getattr(node.slice, "elts", [node.slice])
        indices = (index for part in parts if is_a(index := bindings.value(bare(part), at), Tensor))
        is_by_field = any(is_integer(index) and type(source_of(index)) is Field for index in indices)
        return is_by_field and (table is None or is_a(table, Tensor))
    if not isinstance(node, ast.Call):
        return False
    if is_a(callee := bindings.value(node.func, at), nn.Module) and any(is_a(it, *_LAYERS) for it in callee.modules()):
        return True
    if (function := bindings.function_behind(node.func, at)) is None:
        owner, name = bindings.value(receiver(node), at), called(node.func) or called(node)
        return bool(_FUNCTIONS.fullmatch(name) and node.args) and (owner is None or is_a(owner, Tensor, ModuleType))
    inner = [(part, each) for each in function.body for part in nodes_in(each.node)]
    is_generator = any(isinstance(part, ast.Yield) for part, _ in inner)  # its call runs nothing
    return depth > 0 and not is_generator and any(_is_risky(*each, bindings, depth - 1) for each in inner)
