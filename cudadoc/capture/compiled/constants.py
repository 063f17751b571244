"""Finds the scatters that Inductor turns into comparisons, which check nothing. Label smoothing is written so.

The conditions are those of `scatter_upon_const_tensor`: a number is written once into each row of a tensor whose
elements are all the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import nodes
from .nodes import example, storages

_FILLS = ("fill", "zero")
_UNIFORM = {*_FILLS, "full", "ones", "zeros", "full_like", "ones_like", "zeros_like"}
_UNIFORM |= {"new_full", "new_ones", "new_zeros"}
# The spellings that keep a tensor uniform, beside those that torch tags as pointwise.
_KEEP_UNIFORM = nodes.VIEWS - {"repeat"} | {
    "bfloat16",
    "bool",
    "double",
    "float",
    "half",
    "int",
    "long",
    "type",
    "type_as",
}
_KEEP_UNIFORM |= {"truediv", "floordiv"}


def scatters_made_comparisons(writes: dict[Node, set[int]]) -> set[Node]:
    """`writes` has each node of the graph, in order, with the storages that it may write."""
    uniform: set[Node] = set()
    found = set()
    for node, written in writes.items():
        if nodes.name_of(node) == "scatter" and _is_compared(uniform, *node.args, **node.kwargs):
            found.add(node)
        stays_uniform = _gives_uniform(node, uniform)
        if written:
            uniform = {each for each in uniform if not storages(each) & written}
        if stays_uniform:
            uniform |= _same_tensor(node)
    return found


def _same_tensor(node: Node) -> set[Node]:
    returns_its_input = nodes.is_in_place(node) or nodes.is_alias(node)
    return {node} | (_same_tensor(node.all_input_nodes[0]) if returns_its_input else set())


def _gives_uniform(node: Node, uniform: set[Node]) -> bool:
    name = nodes.name_of(node)
    read = [each for each in nodes.values_read(node)[name in _FILLS :] if isinstance(example(each), Tensor)]
    if not uniform.issuperset(read):
        return False
    if name in ("tensor", "as_tensor", "scalar_tensor") and not read:
        return not example(node).shape
    return name in _UNIFORM or (bool(read) and (name in _KEEP_UNIFORM or nodes.is_alias(node) or _is_pointwise(name)))


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def _is_compared(
    uniform: set[Node], input: Any = None, dim: Any = None, index: Any = None, *rest: Any, **named: Any
) -> bool:
    from torch._inductor import config

    values = [*rest, *named.values()]  # there are two with `reduce`
    if input not in uniform or type(dim) is not int or len(values) != 1 or isinstance(example(values[0]), Tensor):
        return False
    # Inductor guards on these sizes itself, so today's values settle it.
    table, selector = ([getattr(getattr(n, "node", n), "hint", n) for n in example(t).shape] for t in (input, index))
    if table:
        table[dim] = 1
    return selector == table and config.optimize_scatter_upon_const_tensor
