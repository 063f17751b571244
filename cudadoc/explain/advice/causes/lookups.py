"""An index that is right for one tensor, dimension or moment, and is used on another."""

from __future__ import annotations

import ast
import re

from torch.utils.data import Subset

from ....program.objects import peek
from ..facts import Facts
from ..facts.nodes import argument, bare, called, receiver, words
from ..facts.scope import length
from ..fixes.edits import put_through, replace
from ..phrases import at, noun, quoted, the_size
from ..proposal import Proposal

_SEARCHES = ("argmax", "argmin", "argsort", "topk", "nonzero", "multinomial")
_LENGTH = words("len|lens|lengths?|seq_?lens?")


def changed_before_backward(facts: Facts) -> list[Proposal]:
    if not facts.origin.index_changed:
        return []
    site = facts.origin.forward_site
    text = (
        "Backward reads the index again, and it has been overwritten since the forward "
        f"call{f' ({site.where})' if site else ''}. Give that call its own copy of it, with `.clone()`."
    )
    return [Proposal("index_changed", text, [], "shown")]


def indexed_twice(facts: Facts) -> list[Proposal]:
    """An index that numbers a whole tensor is used on a selection from it."""
    call = facts.call
    if not call or not call.other or not call.bad or facts.numbers[0] < 0 or facts.finding.valid.kind != "index":
        return []
    index, table = ast.unparse(bare(call.bad)), quoted(call.statement.code(call.other))
    for hop in facts.flow_of(call.statement, call.other):
        if not isinstance(hop.node, ast.Subscript) or hop.stage == "transform":
            continue
        chosen = hop.node.slice.elts[0] if isinstance(hop.node.slice, ast.Tuple) else hop.node.slice
        selection = f"{quoted(hop.statement.code(hop.node))}{at(hop.statement)}"
        if ast.unparse(chosen) == index and hop.stage != "data" and not isinstance(chosen, ast.Constant):
            text = (
                f"{table} is already selected by `{index}`, in {selection}, so it has only {facts.bound:,} of the "
                f"rows that `{index}` numbers. Do not index that subset twice."
            )
            edits = [replace(call.statement, {call.node: call.statement.code(call.other)})] if call.node else []
            return [Proposal("indexed_twice", text, edits if facts.finding.call == "index" else [], "shown")]
        whole = facts.bindings.value(ast.Call(ast.Name("len"), [hop.node.value], []), hop.statement)
        if (
            whole
            and whole > facts.largest
            and facts.finding.tensors[1].limit_dim == 0
            and not isinstance(chosen, ast.Constant)
        ):
            text = (
                f"{table} is a subset of {facts.bound:,} rows, from {selection}, while the {noun(facts)} reach "
                f"{facts.largest:,} and so probably number all {whole:,}. Index the whole tensor, or renumber them "
                "for the subset."
            )
            return [Proposal("indexed_twice", text)]
    return []


def wrong_dimension(facts: Facts) -> list[Proposal]:
    """The index fits another dimension of the same tensor."""
    finding, call = facts.finding, facts.call
    if finding.valid.kind != "index" or len(finding.tensors) < 2 or facts.numbers[0] < 0 or facts.role == "node":
        return []
    index, (_, table) = finding.tensors[0].shape, finding.tensors[:2]
    used, is_gather = table.limit_dim or 0, finding.call.startswith(("gather", "scatter", "take_along"))
    for dim, size in enumerate(table.shape):
        if is_gather:  # in every dimension but the indexed one, the two shapes agree
            fits = len(index) == len(table.shape) and index[dim] < size and index[used] == table.shape[used]
        else:
            fits = size == facts.count == finding.spread.distinct == facts.largest + 1
        if fits and dim != used and size > facts.largest:
            text = (
                f"The index is used on dimension {used}, of size {facts.bound:,}, but it fits dimension {dim}, of "
                f"size {size:,}, in a tensor of shape {tuple(table.shape)}. It is probably meant for that one, or the "
                "tensor is transposed."
            )
            edits = []
            if is_gather and call and call.direct and isinstance(call.node, ast.Call):
                given = argument(call.node, 0 if receiver(call.node) else 1, "dim")
                edits = [replace(call.statement, {given: str(dim)})] if given else []
            return [Proposal("wrong_dimension", text, edits)]
    return []


def swapped_coordinates(facts: Facts) -> list[Proposal]:
    call, table = facts.call, facts.finding.tensors[-1]
    parts = getattr(getattr(call and call.node, "slice", None), "elts", [])
    if (
        not call
        or len(parts) != len(table.shape)
        or facts.numbers[0] < 0
        or call.bad not in parts
        or facts.role != "index"
    ):
        return []
    for part, size in zip(parts, table.shape, strict=True):
        other = facts.reader.numbers(facts.bindings.value(part, call.statement)) if size > facts.largest else None
        if (
            other
            and other.values.numel() == facts.count
            and int(other.values.max()) < facts.bound
            and "arange" not in ast.unparse(part)
        ):
            first, second = call.statement.code(call.bad), call.statement.code(part)  # type: ignore[arg-type]
            text = (
                f"`{first}` and `{second}` each fit the other's dimension of a tensor of shape {tuple(table.shape)}, "
                "so they are probably swapped. The row, y, comes before the column, x."
            )
            return [Proposal("wrong_dimension", text, [replace(call.statement, {call.bad: second, part: first})])]
    return []


def numbers_the_whole_dataset(facts: Facts) -> list[Proposal]:
    if facts.role not in ("index", "category") or facts.numbers[0] < 0:
        return []
    for path, value in facts.namespace.others:
        indices = peek.attribute(value, "indices") if peek.is_a(value, Subset) else None
        if type(indices) is list and length(indices) == facts.bound and set(facts.numbers) <= set(indices):
            text = (
                f"`{path}` is a subset of {facts.bound:,} samples, and {the_size(facts)}. But its samples keep their "
                f"numbers in the whole dataset, which reach {facts.largest:,}. Size it by `len({path}.dataset)`."
            )
            return [Proposal("indexed_twice", text)]
    return []


def found_in_another_tensor(facts: Facts) -> list[Proposal]:
    """`argmax`, `topk` and the like number the dimension that they searched."""
    search = next((hop for hop in facts.flow if called(hop.node) in _SEARCHES), None)
    if not search or facts.numbers[0] < 0 or facts.finding.valid.kind == "label" or facts.makers:
        return []
    code = search.statement.code(search.node)
    text = (
        f"The {noun(facts)} come from {quoted(code)}{at(search.statement)} and reach {facts.largest:,}, but "
        f"{the_size(facts)}. "
    )
    if re.search(r"flatten|(view|reshape)\([^)]*-1\)|argm..\(\)", code) and facts.finding.valid.kind == "index":
        text += "They number the flattened tensor: index that too, or split them with `torch.unravel_index`."
    else:
        text += "They number the dimension that was searched there, so that must have the same size and meaning."
    return [Proposal("index_of_another_tensor", text)]


def length_as_position(facts: Facts) -> list[Proposal]:
    call = facts.call
    if facts.numbers != [facts.bound] or facts.role not in ("index", "position") or not call or not call.bad:
        return []
    is_counted = any(
        called(hop.node) == "sum" and re.search(r"(?i)mask|pad|!=", ast.unparse(hop.node)) for hop in facts.flow
    )
    is_lowered = any(isinstance(hop.node, ast.BinOp) and isinstance(hop.node.op, ast.Sub) for hop in facts.flow)
    if not is_counted and not any(map(_LENGTH.search, facts.names_on_the_way[:4])):
        return []
    text = f"{facts.subject('The index')} is probably a length, and reaches {facts.bound:,} while {the_size(facts)}. "
    if is_lowered:
        return [
            Proposal(
                "length_as_position", text + "So the lengths were probably measured before the sequences were cut."
            )
        ]
    text += "The last element lies at the length minus 1; the shorter rows have been reading their padding."
    return [Proposal("length_as_position", text, [put_through(call.statement, call.bad, "{x} - 1")])]
