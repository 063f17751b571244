"""Lines that make a call skip a value which marks padding or a missing label. The data keeps the mark."""

import ast

from ....program.objects import peek
from ....program.source.document import Statement
from ....program.source.edits import Edit, operand, put_through, replace, with_keywords
from ....program.source.nodes import argument, base_name, called, constant, last_name
from ....program.source.usage import nodes_in, usage
from ..facts import Facts


def with_ignore_index(facts: Facts, marker: int) -> list[Edit]:
    """Has the loss skip the marker, also where the failing cell calls the same function for another split."""
    call = facts.call
    if not (node := call.direct_call):
        return []
    if called(node) in ("cross_entropy", "nll_loss"):
        same = {each: other for each, other in facts.bindings.calls_to(called(node)) if _runs_with_failure(facts, each)}
        same = {each: other for each, other in same.items() if not argument(other, None, "ignore_index")}
        same[call.statement] = node
        return [with_keywords(each, other, ignore_index=marker) for each, other in same.items()]
    for statement, maker in facts.makers_of_callee:
        if maker is node.func or called(maker) in ("CrossEntropyLoss", "NLLLoss"):
            return [with_keywords(statement, maker, ignore_index=marker)]
    return [Edit(f"{call.callee}.ignore_index = {marker}", "before", call.statement)]


def _runs_with_failure(facts: Facts, statement: Statement) -> bool:
    """Says whether a statement is in the failing cell, or in a function or class that the cell names."""
    program = facts.bindings.program
    reads = program.with_globals({name for each in program.current for name in usage(each.tree.body).reads})
    return statement.document in program.current or statement.ancestors[-1].name in reads


def with_stand_in(facts: Facts, marker: int, replacement: int | str) -> list[Edit]:
    """Replaces the marker within the call alone, so that a loss further down still sees the marker."""
    hop, template = facts.passed, f"{{x}}.masked_fill({{x}} == {marker}, {replacement})"
    return [put_through(hop.statement, hop.node, template)] if hop and not hop.keys else []


def zeroed_lookup(facts: Facts, marker: int) -> list[Edit]:
    """Looks up a stand-in at the marked places, and makes the result zero there."""
    call, finding = facts.call, facts.finding
    if not call.node or not call.bad:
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
        for node in (nodes := list(nodes_in(writer.statement.node))):
            match node:  # a comparison of the very variable that it writes into, and not of a mask
                case ast.Compare(left, [ast.Eq()], [right]) if [*map(last_name, nodes)].count(base_name(left)) > 1:
                    if (number := facts.bindings.number(right, writer.statement)) is not None:
                        return int(number)
    if (own := peek.integer(facts.table, "padding_idx")) is not None:
        return own
    return f"{facts.vocabulary.path}.pad_token_id" if facts.vocabulary and facts.vocabulary.is_tokenizer else None
