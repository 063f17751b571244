"""What cudadoc knows of torch_geometric: graphs as samples, and the frames of its layers."""

from __future__ import annotations

import re
from typing import Any

from ...report import Site
from ..objects import peek


def graph_parts(value: Any) -> list[tuple[str, Any]] | None:
    """A graph's attributes, each with the step to it. None for anything else."""
    if not peek.inherits(value, "torch_geometric", "BaseData"):
        return None
    return [(f".{key}" if type(key) is str else f"[{key!r}]", part) for key, part in value.to_dict().items()]


def node_count(sample: Any, path: str) -> int | None:
    """The bound of a field that numbers the graph's own nodes. Collating shifts such a field for each graph."""
    if peek.inherits(sample, "torch_geometric", "Data") and ("index" in path or path == ".face"):
        return int(sample.num_nodes)
    return None


def graph_fields(value: object) -> dict[str, Any] | None:
    """The attributes of a graph, or None for anything else."""
    if not peek.inherits(value, "torch_geometric", "Data"):
        return None
    return dict(peek.attributes(peek.attribute(value, "_store")).get("_mapping", {}))


def runs_graph_code(frames: list[Site]) -> bool:
    return any(re.search(r"torch_geometric|torch_scatter|torch_cluster", frame.file or "") for frame in frames)


def pools_graphs(frames: list[Site]) -> bool:
    """Whether the index numbers the graphs of a batch, and not their nodes."""
    return any(re.search(r"global_\w+_pool|to_dense_batch", frame.function or "") for frame in frames)


def adds_self_loops(frames: list[Site]) -> bool:
    """Convolutions append an edge from each node to itself, which the user's data does not hold."""
    return any(re.search(r"gcn_norm|_conv\.py", f"{frame.function} {frame.file}") for frame in frames)
