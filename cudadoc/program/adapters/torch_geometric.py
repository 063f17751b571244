"""What cudadoc knows of torch_geometric: graphs as samples, and the frames of its layers."""

from typing import Any

from ..objects import peek
from .protocol import Adapter

# Patterns for the file and function of a frame.
GRAPH_CODE = r"torch_geometric|torch_scatter|torch_cluster"
POOLING = r"global_\w+_pool|to_dense_batch"  # the index numbers the graphs of a batch, and not their nodes
ADDS_SELF_LOOPS = r"gcn_norm|_conv\.py"  # a convolution appends an edge from each node to itself to the user's


class GraphAdapter(Adapter):
    def fields(self) -> dict[Any, Any]:
        """Returns a graph's attributes. One with several types of nodes and edges has a dict of them for each type."""
        if not peek.inherits(self.value, "torch_geometric", "Data"):
            return dict(self.value.to_dict())
        return dict(peek.attributes(peek.attribute(self.value, "_store")).get("_mapping", {}))


def node_count(sample: Any, path: str) -> int | None:
    """Counts a graph's nodes if the field at `path` numbers them. Collating shifts such a field for each graph."""
    if peek.inherits(sample, "torch_geometric", "Data") and ("index" in path or path == ".face"):
        return int(sample.num_nodes)
    return None


def has_cached_edges(layer: object) -> bool:
    return peek.attribute(layer, "cached") is True and peek.attribute(layer, "_cached_edge_index") is not None
