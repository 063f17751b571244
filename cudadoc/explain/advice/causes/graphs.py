"""Node numbers that do not fit the graph."""

from __future__ import annotations

import ast
import re

from torch import nn

from ....program.adapters import torch_geometric
from ....program.objects import peek
from ....program.source.nodes import variable_of
from ..facts import Facts
from ..fixes import recode
from ..fixes.edits import Edit, after
from ..phrases import the_size
from ..proposal import Proposal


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
    has_zero = _holds_node_zero(facts)
    if facts.numbers == [bound] and not has_zero:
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
        "map the ids in the edge list to row numbers of the features, and check that every node has a row."
    )
    if facts.call and any(isinstance(each, ast.Tuple) for each in getattr(facts.call.node, "args", ())):
        text = (
            f"The edges name node {facts.largest:,}, but {the_size(facts)}. With two kinds of node, row 0 of the edge "
            "list numbers the first kind and row 1 the second, each from 0. Check that the rows are not swapped, and "
            "that neither carries an offset."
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
