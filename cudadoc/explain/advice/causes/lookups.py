"""An index that is right for one tensor, graph, dimension or moment, and is used on another."""

import ast
import re

from torch import nn
from torch.utils.data import Subset

from ....program.adapters import torch_geometric
from ....program.objects import peek
from ....program.source.nodes import argument, bare, called, receiver, variable_of
from ..facts import Facts
from ..facts.names import words
from ..fixes import recode
from ..fixes.edits import Edit, after, put_through, replace
from ..proposal import Proposal, noun, quoted, spot, the_size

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
    """Recognises an index that numbers a whole tensor, and is used on a selection from it."""
    call = facts.call
    if not call or not call.other or not call.bad or facts.is_negative or facts.kind != "index":
        return []
    index, table = ast.unparse(bare(call.bad)), quoted(call.statement.code(call.other))
    for hop in facts.flow_of_table:
        if not isinstance(hop.node, ast.Subscript) or hop.stage == "transform":
            continue
        chosen = hop.node.slice.elts[0] if isinstance(hop.node.slice, ast.Tuple) else hop.node.slice
        if isinstance(chosen, ast.Constant):
            continue
        if ast.unparse(chosen) == index and hop.stage != "data":
            text = (
                f"{table} is already selected by `{index}`, in {spot(hop)}, so it has only {facts.bound:,} of the "
                f"rows that `{index}` numbers. Do not index that subset twice."
            )
            edits = [replace(call.statement, {call.node: call.statement.code(call.other)})] if call.node else []
            return [Proposal("indexed_twice", text, edits if facts.finding.call == "index" else [], "shown")]
        whole = peek.length(facts.bindings.value(hop.node.value, hop.statement))
        if whole and whole > facts.largest and facts.finding.tensors[1].limit_dim == 0:
            text = (
                f"{table} is a subset of {facts.bound:,} rows, from {spot(hop)}, while the {noun(facts)} reach "
                f"{facts.largest:,} and so probably number all {whole:,}. Index the whole tensor, or renumber them "
                "for the subset."
            )
            return [Proposal("indexed_twice", text)]
    return []


def wrong_dimension(facts: Facts) -> list[Proposal]:
    """Recognises an index that fits another dimension of the same tensor."""
    finding, call = facts.finding, facts.call
    if facts.kind != "index" or len(finding.tensors) < 2 or facts.is_negative or facts.role == "node":
        return []
    index, table = facts.shape, finding.tensors[1]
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
            node = call.direct_call if call and is_gather else None
            given = node and argument(node, 0 if receiver(node) else 1, "dim")
            edits = [replace(call.statement, {given: str(dim)})] if call and given else []
            return [Proposal("wrong_dimension", text, edits)]
    return []


def swapped_coordinates(facts: Facts) -> list[Proposal]:
    call, shape = facts.call, facts.finding.tensors[-1].shape
    parts = getattr(getattr(call and call.node, "slice", None), "elts", [])
    if facts.role != "index" or facts.is_negative or not call or call.bad not in parts or len(parts) != len(shape):
        return []
    for part, size in zip(parts, shape, strict=True):
        other = facts.reader.numbers(facts.bindings.value(part, call.statement)) if size > facts.largest else None
        fits = other and other.values.numel() == facts.count and int(other.values.max()) < facts.bound
        if fits and "arange" not in ast.unparse(part):
            first, second = call.statement.code(call.bad), call.statement.code(part)  # type: ignore[arg-type]
            text = (
                f"`{first}` and `{second}` each fit the other's dimension of a tensor of shape {tuple(shape)}, "
                "so they are probably swapped. The row, y, comes before the column, x."
            )
            return [Proposal("wrong_dimension", text, [replace(call.statement, {call.bad: second, part: first})])]
    return []


def numbers_the_whole_dataset(facts: Facts) -> list[Proposal]:
    if facts.role not in ("index", "category") or facts.is_negative:
        return []
    for path, value in facts.namespace.others:
        indices = peek.attribute(value, "indices") if peek.is_a(value, Subset) else None
        if type(indices) is list and len(indices) == facts.bound and set(facts.numbers) <= set(indices):
            text = (
                f"`{path}` is a subset of {facts.bound:,} samples, and {the_size(facts)}. But its samples keep their "
                f"numbers in the whole dataset, which reach {facts.largest:,}. Size it by `len({path}.dataset)`."
            )
            return [Proposal("indexed_twice", text)]
    return []


def found_in_another_tensor(facts: Facts) -> list[Proposal]:
    """Recognises an index from `argmax`, `topk` or the like, which numbers the dimension that was searched."""
    search = next((hop for hop in facts.flow if called(hop.node) in _SEARCHES), None)
    if not search or facts.is_negative or facts.kind == "label" or facts.suspects:
        return []
    text = f"The {noun(facts)} come from {spot(search)} and reach {facts.largest:,}, but {the_size(facts)}. "
    text += (
        "They number the dimension that was searched there, so that must have the same size and meaning. If the tensor "
        "was flattened, index the flat one too, or split them with `torch.unravel_index`."
    )
    return [Proposal("index_of_another_tensor", text)]


def length_as_position(facts: Facts) -> list[Proposal]:
    call = facts.call
    if facts.numbers != [facts.bound] or facts.role not in ("index", "position") or not call or not call.bad:
        return []
    sums = (ast.unparse(hop.node) for hop in facts.flow if called(hop.node) == "sum")
    is_counted = any(re.search(r"(?i)mask|pad|!=", code) for code in sums)
    is_lowered = any(isinstance(hop.node, ast.BinOp) and isinstance(hop.node.op, ast.Sub) for hop in facts.flow)
    if not is_counted and not any(map(_LENGTH.search, facts.names_on_the_way[:4])):
        return []
    text = f"{facts.subject('The index')} is probably a length, and reaches {facts.bound:,} while {the_size(facts)}. "
    if is_lowered:
        text += "So the lengths were probably measured before the sequences were cut."
        return [Proposal("length_as_position", text)]
    text += "The last element lies at the length minus 1; the shorter rows have been reading their padding."
    return [Proposal("length_as_position", text, [put_through(call.statement, call.bad, "{x} - 1")])]


def split_by_data_parallel(facts: Facts) -> list[Proposal]:
    if facts.kind != "index" or facts.role not in ("node", "index") or facts.is_negative:
        return []
    wrappers = (model for model in facts.namespace.models if type(model.module) is nn.DataParallel)
    wrapper = next((each for each in wrappers if len(peek.attribute(each.module, "device_ids") or ()) > 1), None)
    if wrapper is None or not (facts.finding.site.function or facts.finding.frames):
        return []
    text = (
        f"`{wrapper.path}` is an `nn.DataParallel`, which cuts every input along its first dimension, one part for "
        f"each GPU. The indices still number the whole batch and reach {facts.largest:,}, while this part has size "
        f"{facts.bound:,}. Use one GPU, `DistributedDataParallel`, or for graphs `torch_geometric.nn.DataParallel` "
        "with a `DataListLoader`."
    )
    made = facts.bindings.definition(wrapper.path)
    edits = [after(made, f"{wrapper.path} = {wrapper.path}.module")] if made else []
    return [Proposal("data_parallel", text, edits, "shown" if facts.role == "node" else "likely")]


def one_based_edges(facts: Facts) -> list[Proposal]:
    if facts.role != "node" or facts.is_negative or torch_geometric.pools_graphs(facts.finding.frames):
        return []
    bound, column = facts.bound, facts.column
    if facts.numbers == [bound] and not _holds_node_zero(facts):
        text = (
            f"The edges name node {bound:,}, but the {bound:,} nodes are numbered 0 to {bound - 1:,}, so the edge "
            "list probably counts from 1. Subtract 1 once, where the graph is built."
        )
        edits = recode.recode(facts, recode.shift(facts, -1), [])[1] if column and column.statement else _shifted(facts)
        return [Proposal("edges_one_based", text, edits, "shown" if column else "likely")]
    if column and len(column.counts) == bound:
        return []  # the numbers have gaps
    text = (
        f"The edges name node {facts.largest:,}, but {the_size(facts)}, so they do not belong to these nodes. After "
        "selecting or dropping nodes, renumber the edges too, as `subgraph(..., relabel_nodes=True)` does. Otherwise "
        "check that each row of the edge list holds row numbers of its own nodes' features, with no offset."
    )
    return [Proposal("edges_of_other_nodes", text)]


def _holds_node_zero(facts: Facts) -> bool:
    if facts.column:
        return 0 in facts.column.counts
    if (facts.finding.spread.minimum or 0) > 0:
        return False
    if not torch_geometric.adds_self_loops(facts.finding.frames) or not facts.batch_counts:
        return True
    return facts.batch_counts.get(0, 0) > facts.count // (facts.shape[0] or 1)


def _shifted(facts: Facts) -> list[Edit]:
    """Subtracts 1 from the whole edge list, since both its rows must change."""
    for path, tensor in facts.namespace.tensors:
        shape = peek.shape(tensor) or []
        if re.search(r"(?i)edge\w*\W*$", path) and len(shape) == 2 and 2 in shape:
            made = facts.bindings.definition(variable_of(path))
            if made and not made.is_in_loop:
                return [after(made, f"{path} = {path} - 1")]
    return []
