"""Finds the risky calls of a graph whose bad index is sure to be read, as that of `table(ids)[:n]` is not.

Inductor makes no tensor for a lookup, a view or a pointwise operator: it computes an element when something reads it.
So a lookup can be judged ahead only if all its rows get to an operator that reads them, or into an output's memory.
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


def sure_to_be_read(calls: dict[Node, RiskyCall], writes: dict[Node, set[int]]) -> set[Node]:
    """Picks those among the calls. `writes` has the graph's nodes in order, with the storages that it may write."""
    used: set[Node] = set()  # a compiler drops the rest
    for node in reversed(writes):
        if node in used or node.op == "output" or writes[node]:
            used.update([node, *nodes.values_read(node)])
    outside = storages(
        [node for node in writes if node.op == "placeholder" or any(it.op == "output" for it in node.users)]
    )

    def is_read_whole(lookup: Node, call: RiskyCall) -> bool:
        whole, gives_rows = [lookup], call.dims == (0,) and example(call.arguments[0]).dim() > 1
        for rows in whole:
            if storages(rows) & outside:
                return True
            for user in (each for each in rows.users if each in used and rows in nodes.values_read(each)):
                is_index = user in calls and rows in calls[user].indices
                if user in whole or (not is_index and _cuts(user, rows, lookup if gives_rows else None)):
                    continue
                is_torchs = nodes.spelling(user) or user.target is getattr or nodes.is_alias(user)
                if not is_torchs or (is_index and not calls[user].dims) or _READS_ALL.search(nodes.name_of(user)):
                    return True
                whole.append(user)
        return False

    return {
        node
        for node, call in calls.items()
        if node in used
        and (not (call.dims or call.name in _ONE_FOR_EACH_INDEX) or writes[node] or is_read_whole(node, call))
    }


def _cuts(user: Node, rows: Node, by_rows: Node | None) -> bool:
    """Says whether a node may leave some of the rows out. A part of each row of the lookup `by_rows` leaves none."""
    whole = example(rows)
    if not isinstance(whole, Tensor) or not _CUTS.search(nodes.name_of(user)):
        return False
    if not storages(user) & storages(rows):  # it is no view
        return True
    shape, parts = _shape(whole), tensors_in(example(user))
    has_rows = by_rows and shape == _shape(example(by_rows))
    return not all(
        str(part.numel()) == str(whole.numel()) or (has_rows and _shape(part)[:-1] == shape[:-1]) for part in parts
    )


def _shape(tensor: Tensor) -> list[str]:
    """Returns the sizes as text, since comparing dynamic ones would add a guard."""
    return list(map(str, tensor.shape))
