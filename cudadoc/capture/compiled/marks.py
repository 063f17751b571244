"""Finds out, after a failed check, whether a graph would read the bad rows of a lookup that it may cut.

The nodes behind the lookup run on the CPU on marks, which are nonzero where an element stems from a bad index. A row is
read if its mark gets to an operator that neither moves elements nor is pointwise, or into the memory of an output.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ...support import faults, torch_internals
from ..rules.check import Check, is_bad
from . import nodes
from .calls import RiskyCall
from .nodes import example, storages, tensors_in
from .reach import Reach, reads_all

_PICK = ("embedding", "gather", "index", "index_select")
_MOVE = (*_PICK, "cat", "constant_pad_nd", "flip", "repeat", "roll", "stack", "tril", "triu", "_unsafe_view")
_POINTWISE = ("clone", "copy", "fill", "floor_divide", "gelu", "masked_fill", "scalar_tensor", "_to_copy")  # untagged
_REDUCE, _UNROLLED_BELOW = ("amax", "mean", "sum"), 8  # Inductor writes out so short a reduction as pointwise

Follower = Callable[[list[Check], Sequence[Any]], bool]  # takes a lookup's checks and its route's operands


class _IsRead(Exception):
    """A mark has got to something that reads it."""


class Route:
    """Makes a graph that takes one lookup's marks through the nodes behind it, which are added in the graph's order.

    `size` gives the planned step for a size or a shape. The steps that this graph needs are its `operands`.
    """

    def __init__(self, lookup: Node, call: RiskyCall, reach: Reach, size: Callable[[Any], Any]) -> None:
        self._graph, self._reach, self._size = Graph(), reach, size
        checks, self._given = self._graph.placeholder("checks"), self._graph.placeholder("operands")
        self.operands: list[Any] = []
        self._marks: dict[Node, Node] = {}
        for index in call.indices:
            places = [at for at, each in enumerate(call.indices) if each is index]
            self._marks[index] = self._graph.call_function(_bad_elements, (checks, places))
        if call.dims:
            self._run(lookup, call, {})
        else:  # a loss or `take`, whose result has the shape of its index
            self._marks[lookup] = self._graph.call_method("float", (self._marks[call.indices[0]],))
        self._marks = {lookup: self._marks[lookup]}

    def add(self, node: Node, call: RiskyCall | None, in_bounds: Callable[[RiskyCall], dict[Node, Node]]) -> None:
        """Adds a node if it gets marks. `in_bounds` gives the steps for the indices with which a lookup picks some."""
        read = nodes.values_read(node)
        if not call and nodes.name_of(node) in ("getitem", "take_along_dim") and tensors_in(read[1:]):
            return  # it picks by an index that is not followed, as rows[length - 1] does
        if any(each.is_nested for each in tensors_in([node, *read])):
            return
        if node not in self._reach.used or not (marked := [self._marks[each] for each in read if each in self._marks]):
            return
        written, first = self._reach.writes[node], node.all_input_nodes[0]
        is_local = written == storages(first) and not any(each._is_view() for each in tensors_in(example(first)))
        if reads_all(node) or (call and not call.dims) or (written and (call or not is_local)):
            self._graph.call_function(_read, (marked,))
            return
        if written and first not in self._marks:
            self._marks[first] = self._graph.call_function(torch.clone, (self._operand(first),))
        picks = call and self._marks.keys().isdisjoint(call.indices)
        self._run(node, call, {it: self._fetch(step) for it, step in in_bounds(call).items()} if call and picks else {})
        if (storages(node) | written) & self._reach.outside:
            self._graph.call_function(_read, (self._marks[first if written else node],))

    def finish(self) -> Follower:
        self._graph.output(None)
        return functools.partial(_follow, GraphModule({}, self._graph).forward)

    def _run(self, node: Node, call: RiskyCall | None, given: dict[Node, Node]) -> None:
        """Adds the node's own call. A lookup whose indices are not `given` has marks for them."""
        if call and not given:
            table = call.arguments[0]
            given[table] = self._graph.call_function(_ramp, (self._operand(table), call.dims))
        arguments: Any = map_arg(
            (node.args, node.kwargs), lambda it: given.get(it) or self._marks.get(it) or self._operand(it)
        )
        if nodes.is_alias(node) or "dropout" in nodes.name_of(node):
            self._marks[node] = self._marks[node.all_input_nodes[0]]
        else:
            self._marks[node] = self._graph.call_function(_on_marks(node.target), *arguments)

    def _operand(self, node: Node) -> Any:
        """Returns what stands for a node that has no marks."""
        value = example(node)
        if isinstance(value, Tensor):
            return self._graph.call_function(_blank, (self._fetch(self._size(value.shape)), value.dtype))
        return self._fetch(self._size(value)) if type(value) in (int, torch.SymInt, torch.Size) else 1.0

    def _fetch(self, step: Any) -> Node:
        self.operands.append(step)
        return self._graph.call_function(operator.getitem, (self._given, len(self.operands) - 1))


def _follow(route: Callable[..., None], checks: list[Check], operands: Sequence[Any]) -> bool:
    try:
        with torch.inference_mode(False):
            route(checks, _converted(operands, Tensor.cpu))
    except _IsRead:
        return True
    except Exception as error:  # then it is judged as eager code would be
        faults.note("following a lookup through a compiled graph", error)
        return True
    return False


def _bad_elements(checks: list[Check], places: list[int]) -> Tensor:
    """Returns the marks of an index that these checks are about."""
    return functools.reduce(torch.logical_or, (is_bad(checks[at].tensor.cpu(), checks[at]) for at in places)).long()


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _ramp(table: Tensor, dims: Sequence[int]) -> Tensor:
    """Returns a table like this one that gives no mark for an index of 0, and one for any other."""
    ramp, shape = table.new_zeros([1] * table.dim()), list(table.shape)
    for dim in dims:
        shape[dim], along = max(2, shape[dim]), [1] * table.dim()
        along[dim] = -1
        ramp = ramp.logical_or(torch.arange(shape[dim], device="cpu").view(along))
    return ramp.to(table.dtype).expand(shape)


def _read(marks: Any) -> None:
    if any(map(torch.any, tensors_in(marks))):
        raise _IsRead


def _on_marks(target: Any) -> Callable[..., Any]:
    """Returns a function that calls a node's function or method on marks."""

    def on_marks(*args: Any, **kwargs: Any) -> Any:
        keys, exclude = torch_internals.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False), _Marking():
            return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    return on_marks


class _Marking(torch_internals.TorchDispatchMode):  # type: ignore[misc, name-defined]
    """Runs the operators behind a call on marks, so that every spelling of a view or of arithmetic is covered."""

    def __torch_dispatch__(self, called: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = called.overloadpacket.__name__, dict(kwargs or {})
        if called.is_view or name in _MOVE:
            return called(*args[:2]) if name == "constant_pad_nd" else called(*args, **kwargs)  # it pads with 0
        if name in _REDUCE and (result := called(*args, **kwargs)).numel() * _UNROLLED_BELOW > args[0].numel():
            return result.copy_(result != 0)
        if torch.Tag.pointwise in called.tags or name.rstrip("_") in _POINTWISE:
            marks = functools.reduce(torch.logical_or, tensors_in(args), _blank((), torch.bool))
        elif decomposition := torch._decomp.decomposition_table.get(called):
            with self:
                return decomposition(*args, **kwargs)
        else:
            _read(args)
            marks = _blank((), torch.bool)
        if name.endswith("_"):
            return args[0].copy_(marks)
        kwargs.update({"device": "meta"} if "device" in kwargs else {})
        shaped = called(*_converted(args, lambda each: each.to("meta")), **kwargs)
        return _converted(shaped, lambda each: torch.empty_like(each, device="cpu").copy_(marks))


def _converted(values: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return map_aggregate(values, lambda each: convert(each) if isinstance(each, Tensor) else each)
