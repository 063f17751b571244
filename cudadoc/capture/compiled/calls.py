"""Finds the operator behind a call that takes indices or labels. Dynamo's graph has the calls as they were written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from . import nodes
from .nodes import example, storages

_LOOKUPS_WRAP = torch.__version__ < "2.13"  # Inductor counted a negative index from the end, unlike eager code
_ONE_HOT_ASSERTS = torch.__version__ >= "2.12"  # before, Inductor gave a row of zeros
_FILLS = {"fill", "zero"}
_UNIFORM = {form.format(name) for name in ("full", "ones", "zeros") for form in ("{}", "{}_like", "new_{}")}
# The calls that keep a tensor uniform, beside those that torch tags as pointwise.
_CASTS = {"bfloat16", "bool", "double", "float", "half", "int", "long", "type", "type_as"}
_KEEP_UNIFORM = nodes.VIEWS - {"repeat"} | _CASTS | {"truediv", "floordiv"}


class RiskyCall(NamedTuple):
    name: str  # what users call it
    operator: str  # its key in the table of rules
    arguments: tuple[Any, ...]  # the operator's own
    indices: list[Node]  # those of them whose values are checked
    wraps: bool = False  # Inductor counts a negative index from the end here, where eager code fails
    dims: tuple[Any, ...] = ()  # in a lookup or a subscript, the dimension that each index runs along

    @property
    def device(self) -> str:
        return str(example(self.arguments[0]).device.type)


def _embedding(input: Node, weight: Node, *_: Any, **__: Any) -> RiskyCall:
    return RiskyCall("embedding", "embedding", (weight, input), [input], _LOOKUPS_WRAP, (0,))


def _embedding_bag(input: Node, weight: Node, offsets: Node | None = None, *rest: Any, **options: Any) -> RiskyCall:
    if offsets is None:  # each row is a bag
        return RiskyCall("embedding_bag", "embedding", (weight, input), [input])
    includes_last = rest[6] if len(rest) > 6 else options.get("include_last_offset", False)
    arguments = weight, input, offsets, False, 0, False, None, includes_last
    return RiskyCall("embedding_bag", "_embedding_bag", arguments, [input, offsets])


def _torch_embedding_bag(weight: Node, indices: Node, offsets: Node, *rest: Any, **options: Any) -> RiskyCall:
    return _embedding_bag(indices, weight, offsets, None, None, *rest, **options)


def _loss(name: str) -> Callable[..., RiskyCall]:
    def call(
        input: Node, target: Node, weight: Any = None, _: Any = None, ignore_index: Any = -100, *__: Any, **___: Any
    ) -> RiskyCall:
        operator = "nll_loss2d_forward" if example(input).dim() > 2 else "nll_loss_forward"
        return RiskyCall(name, operator, (input, target, None, 1, ignore_index), [target], _LOOKUPS_WRAP)

    return call


def _along(name: str, wraps: bool) -> Callable[..., RiskyCall]:
    def call(input: Node, dim: Any, index: Node, source: Any = None, *_: Any, **named: Any) -> RiskyCall:
        source = named.get("src", source)
        # In deterministic mode Inductor leaves a scatter to PyTorch's kernel, where some count from the end.
        lenient = name.startswith("scatter") and torch.are_deterministic_algorithms_enabled()
        dims = (dim,) if name in ("gather", "index_select") and type(dim) is int and example(input).dim() else ()
        return RiskyCall(name, name, (input, dim, index, source), [index], wraps or lenient, dims)

    return call


def _take(input: Node, index: Node) -> RiskyCall:
    return RiskyCall("take", "take", (input, index), [index])


def _one_hot(input: Node, num_classes: Any = -1) -> RiskyCall | None:
    return RiskyCall("one_hot", "one_hot", (input, num_classes), [input]) if _ONE_HOT_ASSERTS else None


def _index_put(input: Node, indices: Any, *_: Any, **__: Any) -> RiskyCall | None:
    return _subscript("index_put", input, tuple(indices))


def _subscript(name: str, table: Node, subscript: Any) -> RiskyCall | None:
    """Describes `table[subscript]` as the operator takes it, with None for each dimension that no tensor indexes."""
    if not isinstance(example(table), Tensor):
        return None
    entries = [each for each in (subscript if isinstance(subscript, tuple) else [subscript]) if each is not None]
    indices: list[Node | None] = []
    for entry in entries:
        value = example(entry)
        if entry is Ellipsis:
            indices += [None] * (example(table).dim() - len(entries) + 1)
        elif _is_index(value) and value.dim() and value.dtype != torch.uint8:
            indices.append(entry)
        elif type(value) in (int, torch.SymInt) or (type(entry) is slice and (name == "index" or entry == slice(None))):
            indices.append(None)
        else:  # a mask, a list or a slice may select nothing, and then no index is read
            return None
    tensors = [each for each in indices if each is not None]
    dims = tuple(dim for dim, each in enumerate(indices) if each is not None)
    return RiskyCall(name, name, (table, indices), tensors, dims=dims) if tensors else None


_BY_FUNCTION: dict[object, Callable[..., RiskyCall | None]] = {
    F.embedding: _embedding,
    torch.embedding: lambda weight, indices, *_, **__: _embedding(indices, weight),
    F.embedding_bag: _embedding_bag,
    torch.embedding_bag: _torch_embedding_bag,
}
_BY_NAME: dict[str, Callable[..., RiskyCall | None]] = {
    "cross_entropy": _loss("cross_entropy"),
    "cross_entropy_loss": _loss("cross_entropy"),
    "nll_loss": _loss("nll_loss"),
    "gather": _along("gather", _LOOKUPS_WRAP),
    **{name: _along(name, False) for name in ("scatter", "scatter_add", "scatter_reduce")},
    **{name: _along(name, True) for name in ("index_select", "index_add", "index_copy", "index_reduce")},
    "index_fill": _along("index_fill", False),  # its rule already counts from the end
    "take": _take,
    "one_hot": _one_hot,
    "index_put": _index_put,
    "getitem": lambda table, subscript: _subscript("index", table, subscript),
    "setitem": lambda table, subscript, _: _subscript("index_put", table, subscript),
}


def call_of(node: Node) -> RiskyCall | None:
    """Describes the node's call, or returns None if it takes no index or label that a kernel would read."""
    name = nodes.name_of(node)
    describe = _BY_FUNCTION.get(node.target) if name.startswith("embedding") else _BY_NAME.get(name)
    if describe is None or is_empty(example(node)):
        return None
    try:
        call = describe(*node.args, **node.kwargs)
    except TypeError:  # a spelling that is not known here, such as `axis` for `dim`
        return None
    if call is None or not nodes.is_plain(example(call.arguments[0])):
        return None
    if call.operator == "gather" and node.meta["example_value"].requires_grad:  # its backward, a scatter, never wraps
        call = call._replace(wraps=False)
    return call if all(_is_index(example(each)) for each in call.indices) else None


def _is_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32, torch.uint8)


def is_empty(value: object) -> bool:
    return isinstance(value, Tensor) and any(type(size) is int and size == 0 for size in value.shape)


def scatters_made_comparisons(writes: dict[Node, set[int]]) -> set[Node]:
    """Finds the scatters that Inductor turns into comparisons, which check nothing. Label smoothing is written so.

    As `scatter_upon_const_tensor` requires, they write a number once into each row of a uniform tensor: one whose
    elements are all the same. `writes` has each node of the graph, in order, with the storages that it may write.
    """
    uniform: set[int] = set()  # storages
    found = set()
    for node, written in writes.items():
        name, first = nodes.name_of(node), next(iter(node.all_input_nodes), None)
        if name == "scatter" and storages(first) <= uniform and _writes_once_a_row(*node.args, **node.kwargs):
            found.add(node)
        changed = written or storages(node) - storages(node.all_input_nodes)
        is_part = written and any(it._is_view() for it in nodes.tensors_in(example(first)))
        uniform = uniform | changed if _gives_uniform(node, uniform) and not is_part else uniform - changed
    return found


def _gives_uniform(node: Node, uniform: set[int]) -> bool:
    name = nodes.name_of(node)
    if not uniform.issuperset(read := storages(nodes.values_read(node)[name in _FILLS :])):
        return False
    if name in ("tensor", "as_tensor", "scalar_tensor") and not read:
        return not example(node).shape
    return name in _FILLS | _UNIFORM or (bool(read) and (name in _KEEP_UNIFORM or _is_pointwise(name)))


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def _writes_once_a_row(input: Any = None, dim: Any = None, index: Any = None, *rest: Any, **named: Any) -> bool:
    from torch._inductor import config

    values = [*rest, *named.values()]  # there are two with `reduce`
    if type(dim) is not int or len(values) != 1 or isinstance(example(values[0]), Tensor):
        return False
    # Inductor guards on these sizes itself, so today's values settle it.
    table, selector = ([getattr(getattr(n, "node", n), "hint", n) for n in example(t).shape] for t in (input, index))
    if table:
        table[dim] = 1
    return selector == table and config.optimize_scatter_upon_const_tensor
