"""Lines that make a call skip the value that marks padding or void."""

from __future__ import annotations

import ast

from ....program.objects import peek
from ....program.source.flow import calls_among
from ....program.source.nodes import argument, base_name, called, constant
from ....program.source.usage import nodes_in
from ..facts import Facts
from .edits import Edit, operand, replace, twins, with_keywords


def with_ignore_index(facts: Facts, marker: int) -> list[Edit]:
    call = facts.call
    if not call or not (node := call.direct_call):
        return []
    if called(node) in ("cross_entropy", "nll_loss"):
        return [with_keywords(each, twin, ignore_index=marker) for each, twin in twins(facts, call.statement, node)]
    if isinstance(node.func, ast.Call):
        return [with_keywords(call.statement, node.func, ignore_index=marker)]
    for statement, maker in calls_among(facts.flow_of(call.statement, node.func)):
        if called(maker) in ("CrossEntropyLoss", "NLLLoss"):
            return [with_keywords(statement, maker, ignore_index=marker)]
    return [Edit(f"{call.callee}.ignore_index = {marker}", "before", call.statement)]


def with_stand_in(facts: Facts, marker: int, replacement: int | str) -> list[Edit]:
    """Replaces the marker within the call alone, so that a loss further down still sees the marker."""
    hop = facts.passed
    if hop is None or hop.keys or not isinstance(hop.node, ast.expr):
        return []
    given = operand(hop.statement, hop.node)
    return [replace(hop.statement, {hop.node: f"{given}.masked_fill({given} == {marker}, {replacement})"})]


def zeroed_lookup(facts: Facts, marker: int) -> list[Edit]:
    """Looks up a stand-in at the marked places, and makes the result zero there."""
    call, finding = facts.call, facts.finding
    if not call or not call.direct or not call.node or not call.bad:
        return []
    statement, bad = call.statement, operand(call.statement, call.bad)
    stand_in, keep = f"{bad}.masked_fill({bad} == {marker}, 0)", f"({bad} != {marker})"
    if finding.call.startswith("scatter") and isinstance(call.node, ast.Call):
        written = argument(call.node, 2, "value")
        if not written or constant(written) != 1:
            return []
        return [replace(statement, {call.bad: stand_in, written: f"{keep}.to(torch.{finding.tensors[1].dtype})"})]
    extra_dims = {"one_hot": 1, "gather": 0, "take_along_dim": 0, "index": len(finding.tensors[-1].shape) - 1}
    if finding.call not in extra_dims:
        return []
    other_indices = getattr(getattr(call.node, "slice", None), "elts", [])[1:]
    dims = extra_dims[finding.call] - len(other_indices)
    keep += f"[...{', None' * dims}]" if dims > 0 else ""
    whole, part = statement.code(call.node), statement.code(call.bad)
    head, _, tail = whole.rpartition(part)
    return [replace(statement, {call.node: f"({head}{stand_in}{tail} * {keep})"})]


def copied_labels(facts: Facts, marker: int) -> list[Edit]:
    """Gives the labels their own copy, where the marker is written into another name for the inputs."""
    bindings = facts.bindings
    for statement in bindings.statements:
        match statement.node:
            case ast.Assign([ast.Subscript(target)], value) if bindings.number(value, statement) == marker:
                for alias in bindings.of_name(base_name(target), statement):
                    match alias.node:
                        case ast.Assign([name], ast.Name() | ast.Attribute() | ast.Subscript() as shared):
                            if ast.unparse(name) == ast.unparse(target):
                                return [replace(alias, {shared: f"{alias.code(shared)}.clone()"})]
    return []


def padding_id(facts: Facts) -> int | str | None:
    """Returns an id that the inputs can be padded with: the one that the marker overwrote, or the table's own."""
    if writer := facts.suspect("write"):
        for node in nodes_in(writer.statement.node):
            match node:
                case ast.Compare(left, [ast.Eq()], [right]) if "mask" not in ast.unparse(left):
                    if (number := facts.bindings.number(right, writer.statement)) is not None:
                        return int(number)
    if (own := peek.integer(facts.table, "padding_idx")) is not None:
        return own
    return f"{facts.vocabulary.path}.pad_token_id" if facts.vocabulary and facts.vocabulary.is_tokenizer else None
