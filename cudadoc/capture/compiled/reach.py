"""Finds the risky calls of a graph whose bad index is sure to be read. That of `table(ids)[:n]` is left to `marks`.

Inductor makes no tensor for a lookup, a view or a pointwise operator: it computes an element when something reads it.
So a lookup is sure to fail only if all its rows get to an operator that reads them, or into an output's memory.
A view that is returned has all of its base behind it.
"""

import re

from torch import Tensor
from torch.fx import Node

from . import nodes
from .calls import RiskyCall
from .nodes import example, storages, tensors_in

_CUTS = re.compile("getitem|narrow|select|chunk|split|unbind|diag|as_strided|unfold|pad|gather|take|embedding|slice")
_READS_ALL = re.compile("norm|linear|matmul|mm$|conv|softmax|attention|lstm|gru|rnn|einsum|entropy|loss")
_ONE_FOR_EACH_INDEX = ("take", "cross_entropy", "nll_loss")


class Reach:
    """What a graph reads. `writes` has its nodes in order, with the storages that each may write."""

    def __init__(self, calls: dict[Node, RiskyCall], writes: dict[Node, set[int]]) -> None:
        self._calls, self.writes = calls, writes
        self.used: set[Node] = set()  # a compiler drops the rest
        for node in reversed(writes):
            if node in self.used or node.op == "output" or writes[node]:
                self.used.update([node, *nodes.values_read(node)])
        self.outside = storages(  # the memory of its inputs and outputs
            [node for node in writes if node.op == "placeholder" or any(it.op == "output" for it in node.users)]
        )

    def is_read_whole(self, lookup: Node) -> bool:
        calls, call, whole = self._calls, self._calls[lookup], [lookup]
        gives_each = call.name in _ONE_FOR_EACH_INDEX and example(lookup).dim() == example(call.indices[0]).dim()
        if self.writes[lookup] or not (call.dims or gives_each):
            return True
        for rows in whole:
            if (storages(rows) | self.writes[rows]) & self.outside:
                return True
            for user in (each for each in rows.users if each in self.used and rows in nodes.values_read(each)):
                is_index = user in calls and rows in calls[user].indices
                if user in whole or (not is_index and _cuts(user, rows)):
                    continue
                if reads_all(user) or (is_index and not calls[user].dims):
                    return True
                whole.append(user)
        return False


def reads_all(node: Node) -> bool:
    """Says whether a node is known to read every element that it is given, or is unknown to torch."""
    name, is_torchs = nodes.name_of(node), nodes.spelling(node) or node.target is getattr or nodes.is_alias(node)
    devices = {each.device for each in tensors_in([node, *node.all_input_nodes[:1]])}
    return not is_torchs or bool(_READS_ALL.search(name)) or (name in ("cpu", "cuda", "to") and len(devices) > 1)


def _cuts(user: Node, rows: Node) -> bool:
    """Says whether a node may leave some of the rows out. Sizes are compared as text, which adds no guard."""
    whole = example(rows)
    if not isinstance(whole, Tensor) or not _CUTS.search(nodes.name_of(user)):
        return False
    is_view = storages(user) & storages(rows)
    return not is_view or any(str(part.numel()) != str(whole.numel()) for part in tensors_in(example(user)))
