"""Lines that change a precision, a mask before a softmax, or the kind of a loss."""

from __future__ import annotations

import ast
import re

from ....program.source.usage import nodes_in
from ..facts import Facts
from ..facts.nodes import argument, called, calls_in, last_name
from ..facts.non_finite import Input, float16_autocast, is_float16_autocast
from .edits import Edit, after, before, operand, replace, with_keywords

MINUS_INFINITY = re.compile(r"""-\s*(torch\.|math\.|np\.)?inf\b|["']-inf|-\s*float\(["']inf""")
_BFLOAT16 = "torch.bfloat16"


def wider_autocast(facts: Facts) -> list[Edit]:
    header = float16_autocast(facts, facts.non_finite.statements)
    if header := header or next(filter(is_float16_autocast, facts.bindings.statements), None):
        call = calls_in(header, "autocast")[0]
        given = argument(call, None if "cuda.amp" in header.text else 1, "dtype")
        return [replace(header, {given: _BFLOAT16}) if given else with_keywords(header, call, dtype=_BFLOAT16)]
    for statement, call in facts.bindings.calls:
        if getattr(argument(call, None, "fp16"), "value", None) is True:
            return [with_keywords(statement, call, fp16=None, bf16=True)]
    return []


def wider_weights(facts: Facts, model: str | None) -> list[Edit]:
    """The statement that made the model or the tensor float16."""
    statements = [*facts.non_finite.statements, *facts.bindings.statements]
    for statement in sorted(statements, key=lambda each: (model or "") not in each.text):
        changes: dict[ast.AST, str] = {}
        for node in (
            ()
            if "autocast" in statement.text or statement.node.__class__ is ast.FunctionDef
            else nodes_in(statement.node)
        ):
            if isinstance(node, ast.Attribute) and node.attr in ("half", "float16") and last_name(node.value) != "np":
                changes[node] = f"{statement.code(node.value)}.bfloat16"
        if changes and not isinstance(statement.node, ast.ClassDef):
            outermost = next(iter(changes))
            is_nested = any(node in ast.walk(outermost) for node in list(changes)[1:])
            return [replace(statement, {outermost: changes[outermost]} if is_nested else changes)]
    return []


def unmasked_rows(facts: Facts) -> list[Edit]:
    """Leaves a row unmasked where the mask would hide all of it."""
    for statement in [*facts.non_finite.statements, *(each for each, _ in facts.bindings.calls)]:
        for call in calls_in(statement, "where"):
            if len(call.args) == 3 and MINUS_INFINITY.search(statement.code(call.args[2])):
                shown = operand(statement, call.args[0])
                return [replace(statement, {call.args[0]: f"{shown} | ~{shown}.any(-1, keepdim=True)"})]
        if mask := _hiding_mask(statement.node):
            hidden = operand(statement, mask)
            code = f"{hidden} & ~{hidden}.all(-1, keepdim=True)"
            if isinstance(mask, ast.UnaryOp) and isinstance(mask.op, ast.Invert):
                code = f"{statement.code(mask)} & {operand(statement, mask.operand)}.any(-1, keepdim=True)"
            return [replace(statement, {mask: code})]
    return []


def _hiding_mask(statement: ast.stmt) -> ast.expr | None:
    """The expression that is True where a score is hidden."""
    for node in nodes_in(statement):
        if isinstance(node, ast.Call) and (padding := argument(node, None, "key_padding_mask", "src_key_padding_mask")):
            return padding
        if (
            isinstance(node, ast.Call)
            and called(node).startswith("masked_fill")
            and MINUS_INFINITY.search(ast.unparse(node))
        ):
            return argument(node, 0, "mask")
    match statement:
        case ast.Assign([ast.Subscript(slice=ast.Name() | ast.UnaryOp() | ast.Compare() as mask)], value):
            return mask if MINUS_INFINITY.search(ast.unparse(value)) else None
    return None


def with_logits(facts: Facts) -> list[Edit]:
    call = facts.call
    if not call or not call.direct or not isinstance(call.node, ast.Call):
        return []
    if called(call.node) == "binary_cross_entropy":
        return [replace(call.statement, {call.node.func: f"{call.callee}_with_logits"})]
    for hop in facts.flow_of(call.statement, call.node.func):
        if isinstance(hop.node, ast.Call) and called(hop.node) == "BCELoss":
            maker = hop.statement.code(hop.node.func).replace("BCELoss", "BCEWithLogitsLoss")
            return [replace(hop.statement, {hop.node.func: maker if "." in maker else f"nn.{maker}"})]
    return []


def without_gaps(table: Input, drop: bool) -> list[Edit]:
    name, columns = table.name, table.columns
    if table.statement is None or table.statement.definition:
        return []
    cure = f"dropna(subset={columns}).reset_index(drop=True)" if drop else f"fillna({name}[{columns}].median())"
    return [after(table.statement, f"{name} = {name}.{cure}")]


def stop_at_bad_loss(facts: Facts) -> list[Edit]:
    """Stops at the first step whose loss is not finite, before it spoils the weights."""
    for statement, call in facts.bindings.calls:
        if called(call) == "backward" and isinstance(call.func, ast.Attribute):
            return [before(statement, f"assert {operand(statement, call.func.value)}.isfinite().all()")]
    return []
