"""Lists of edges that name nodes which the graph lacks, in torch_geometric or by hand."""

from ....program.adapters import torch_geometric
from ....program.source.edits import after
from ....program.source.nodes import variable_of
from ..facts import Facts
from ..facts.role import edge_list
from ..fixes import recode
from ..hypothesis import Hypothesis, Readings, Remedy, remedy
from ..phrases import the_size


def edges_of_other_nodes(facts: Facts) -> Readings:
    bound, column = facts.bound, facts.column
    if facts.runs(torch_geometric.POOLING):
        return
    if torch_geometric.has_cached_edges(facts.callee):
        text = f"`{facts.call.callee}` has `cached=True`, so it keeps the first graph's edges for all."
        yield Hypothesis("edges_of_other_nodes", f"{text} Pass `cached=False`.")
    elif facts.numbers == [bound] and not _holds_node_zero(facts):
        text = (
            f"The edges name node {bound:,}, but the {bound:,} nodes are numbered 0 to {bound - 1:,}, so the edge "
            "list probably counts from 1. Subtract 1 once, where the graph is built."
        )
        yield Hypothesis("edges_one_based", text, _shifted(facts), "shown" if column else "likely")
    elif not column or len(column.counts) != bound:  # or else the numbers only have gaps
        text = (
            f"The edges name node {facts.largest:,}, but {the_size(facts)}, so they are not these nodes' edges. After "
            "selecting or dropping nodes, renumber the edges too, as `subgraph(..., relabel_nodes=True)` does. "
            "Otherwise check that each row of the edge list holds row numbers of its own nodes' features."
        )
        yield Hypothesis("edges_of_other_nodes", text)


def _holds_node_zero(facts: Facts) -> bool:
    if facts.column:
        return 0 in facts.column.counts
    if facts.runs(torch_geometric.ADDS_SELF_LOOPS) and facts.batch_counts:
        return facts.batch_counts.get(0, 0) > facts.count // (facts.shape[0] or 1)
    return not facts.finding.spread.minimum


def _shifted(facts: Facts) -> list[Remedy]:
    """Subtracts 1 from the whole edge list, since both its rows must change."""
    hop = edge_list(facts)
    path = facts.namespace.path_of(facts.bindings.value(hop.node, hop.statement)) if hop else None
    if facts.column and facts.column.statement and facts.column.numbers.values.dim() == 2:
        path = facts.column.path
    made = facts.bindings.definition(variable_of(path)) if path else None
    edits = [after(made, f"{path} = {path} - 1")] if made and not made.is_in_loop else []
    return remedy(edits, mapping=recode.shift(facts, -1).mapping, columns=[path])
