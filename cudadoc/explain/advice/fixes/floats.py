"""Lines that change a precision, a mask before a softmax, or the kind of a loss."""

from __future__ import annotations

import ast
import re

from ....program.source.document import Statement
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, called, constant, last_name
from ....program.source.usage import nodes_in
from ..facts import Facts
from ..facts.non_finite import NonFiniteInput, float16_autocast
from .edits import Edit, after, before, operand, replace, with_keywords

MINUS_INFINITY = re.compile(r"""-\s*(torch\.|math\.|np\.)?inf\b|["']-inf|-\s*float\(["']inf""")
_BFLOAT16 = "torch.bfloat16"


def wider_autocast(facts: Facts) -> list[Edit]:
    if header := float16_autocast([*facts.non_finite.statements, *facts.bindings.running, *facts.bindings.statements]):
        call = header.calls("autocast")[0]
        given = argument(call, None if "cuda.amp" in header.text else 1, "dtype")
        return [replace(header, {given: _BFLOAT16}) if given else with_keywords(header, call, dtype=_BFLOAT16)]
    for statement, call in facts.bindings.calls:
        if constant(argument(call, None, "fp16")) is True:
            return [with_keywords(statement, call, fp16=None, bf16=True)]
    return []


def wider_weights(facts: Facts, model: str | None) -> list[Edit]:
    """Changes the statement that made the model or the tensor float16."""
    statements = [*facts.non_finite.statements, *facts.bindings.statements]
    for statement in sorted(statements, key=lambda each: (model or "") not in each.text):
        changes: dict[ast.AST, str] = {}
        for node in () if "autocast" in statement.text else nodes_in(statement.node):
            if isinstance(node, ast.Attribute) and node.attr in ("half", "float16") and last_name(node.value) != "np":
                changes[node] = f"{statement.code(node.value)}.bfloat16"
        if changes:
            outermost = next(iter(changes))
            is_nested = any(node in ast.walk(outermost) for node in list(changes)[1:])
            return [replace(statement, {outermost: changes[outermost]} if is_nested else changes)]
    return []


def unmasked_rows(facts: Facts) -> list[Edit]:
    """Leaves a row unmasked where the mask would hide all of it."""
    for statement in [*facts.non_finite.statements, *(each for each, _ in facts.bindings.calls)]:
        for call in statement.calls("where"):
            if len(call.args) == 3 and MINUS_INFINITY.search(statement.code(call.args[2])):
                shown = operand(statement, call.args[0])
                return [replace(statement, {call.args[0]: f"{shown} | ~{shown}.any(-1, keepdim=True)"})]
        if mask := _hiding_mask(statement):
            hidden = operand(statement, mask)
            code = f"{hidden} & ~{hidden}.all(-1, keepdim=True)"
            if isinstance(mask, ast.UnaryOp) and isinstance(mask.op, ast.Invert):
                code = f"{statement.code(mask)} & {operand(statement, mask.operand)}.any(-1, keepdim=True)"
            return [replace(statement, {mask: code})]
    return []


def _hiding_mask(statement: Statement) -> ast.expr | None:
    """Returns the expression that is True where a score is hidden."""
    for call in statement.calls():
        if padding := argument(call, None, "key_padding_mask", "src_key_padding_mask"):
            return padding
        if called(call).startswith("masked_fill") and MINUS_INFINITY.search(ast.unparse(call)):
            return argument(call, 0, "mask")
    match statement.node:
        case ast.Assign([ast.Subscript(slice=ast.Name() | ast.UnaryOp() | ast.Compare() as mask)], value):
            return mask if MINUS_INFINITY.search(ast.unparse(value)) else None
    return None


def with_logits(facts: Facts) -> list[Edit]:
    call = facts.call
    if not call or not (node := call.direct_call):
        return []
    if called(node) == "binary_cross_entropy":
        return [replace(call.statement, {node.func: f"{call.callee}_with_logits"})]
    for statement, maker in calls_among(facts.flow_of(call.statement, node.func)):
        if called(maker) == "BCELoss":
            loss = statement.code(maker.func).replace("BCELoss", "BCEWithLogitsLoss")
            return [replace(statement, {maker.func: loss if "." in loss else f"nn.{loss}"})]
    return []


def without_gaps(table: NonFiniteInput, drop: bool) -> list[Edit]:
    name, columns = table.name, table.columns
    if table.statement is None or table.statement.definition:
        return []
    cure = f"dropna(subset={columns}).reset_index(drop=True)" if drop else f"fillna({name}[{columns}].median())"
    return [after(table.statement, f"{name} = {name}.{cure}")]


def stop_at_bad_loss(facts: Facts) -> list[Edit]:
    """Stops at the first step whose loss is not finite, before it spoils the weights."""
    for statement, call in facts.bindings.calls_to("backward"):
        if isinstance(call.func, ast.Attribute):
            return [before(statement, f"assert {operand(statement, call.func.value)}.isfinite().all()")]
    return []
