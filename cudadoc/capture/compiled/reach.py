"""Finds out whether a graph would read a lookup's bad rows, as `table(ids)[:n]` may not.

Inductor makes no tensor for a lookup, a view or a pointwise operator: it computes an element when something reads it.
So after a failed check, those nodes run on the CPU on marks, which are nonzero where an element stems from a bad index.
A row is read if its mark gets to any other kind of operator, or into the memory of an output. A view that is returned
has all of its base behind it.
"""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...support import faults, torch_internals
from ..rules.check import Check, is_bad
from . import nodes
from .calls import RiskyCall
from .nodes import example, storages, tensors_in
from .operands import Computed, GraphRun, NodeResult, NotKnownAhead, Sizes, resolve

_CUT_AT_ANY_SIZE = ("as_strided", "constant_pad_nd", "index", "unfold")  # others cut only if their result is smaller
_MOVE = (*_CUT_AT_ANY_SIZE, "cat", "flip", "repeat", "roll", "stack", "tril", "triu", "_unsafe_view")
_POINTWISE = ("clone", "copy", "fill", "floor_divide", "gelu", "masked_fill", "scalar_tensor", "_to_copy")  # untagged
_REDUCE, _UNROLLED_BELOW = ("amax", "mean", "sum"), 8  # Inductor writes out so short a reduction as pointwise


@dataclass
class _NodeUse:
    """How one node passes marks on."""

    name: str
    reads: set[str]
    storages: set[int]  # of its result
    indices: list[str]  # in a risky call
    step: Computed | None = None  # it runs the node on marks. None if the node reads every element
    tensors: dict[str, tuple[Any, torch.dtype]] = field(default_factory=dict)  # the step's, with their shapes
    writes: str | None = None
    table: str | None = None  # in a call that picks one element or row for each index
    dims: tuple[int, ...] = ()
    in_bounds: dict[str, Computed] = field(default_factory=dict)  # the indices' values, if they are known


class _AllRead(Exception):
    """An operator reads every element that it is given."""


class Reach:
    """The nodes of a graph from its first lookup on, in the form in which they run on marks."""

    def __init__(self, sizes: Sizes, input_storages: set[int]) -> None:
        self._sizes, self._input_storages = sizes, input_storages
        self._uses: list[_NodeUse] = []
        self._returned: set[int] = set()
        self._is_whole: dict[str, bool] = {}

    def add(self, node: Node, call: RiskyCall | None, in_bounds: dict[Node, Computed], written: set[int]) -> None:
        """Adds the graph's next node. One whose sizes are not known ahead counts as reading nothing."""
        read = nodes.values_read(node)
        if node.op == "output":
            self._returned = storages(read)
        elif nodes.name_of(node) in ("getitem", "take_along_dim") and not call and tensors_in(read[1:]):
            read = read[1:]  # it picks by an index that is not followed, as rows[length - 1] does
        indices = [each.name for each in call.indices] if call else []
        use = _NodeUse(node.name, {each.name for each in read}, storages(node) | written, indices)
        with contextlib.suppress(NotKnownAhead):
            if self._is_followed(node, call, written):
                arguments = map_arg((node.args, node.kwargs), lambda each: self._operand(each, use))
                use.step = Computed(nodes.function_of(node), *arguments)
                use.writes = node.all_input_nodes[0].name if written else None
                if "dropout" in nodes.name_of(node):
                    use.step = Computed(torch.clone, [NodeResult(node.all_input_nodes[0].name)])
                elif call:
                    use.table, use.dims = call.arguments[0].name, call.dims
                    use.in_bounds = {index.name: operand for index, operand in in_bounds.items()}
            self._uses.append(use)

    def reads(self, name: str, run: GraphRun, checks: list[Check], may_wait: bool) -> bool:
        """Says whether the graph is sure to read this call's bad indices. Without a wait: whether it reads all."""
        if may_wait or name not in self._is_whole:
            self._is_whole[name] = self._follow(name, run, checks, "meta")
        return self._is_whole[name] or (may_wait and self._follow(name, run, checks, "cpu"))

    def _is_followed(self, node: Node, call: RiskyCall | None, written: set[int]) -> bool:
        """Says whether the node can be run on marks. If not, it counts as reading every element."""
        if not (nodes.spelling(node) or node.target is getattr or nodes.is_alias(node)):
            return False
        if written:
            changed = node.all_input_nodes[0]
            is_local = written == storages(changed) and not written & self._input_storages
            return is_local and not call and not any(each._is_view() for each in tensors_in(example(changed)))
        if call and not call.dims:
            picks = call.name in ("take", "cross_entropy", "nll_loss")
            return picks and example(node).dim() == example(call.indices[0]).dim()
        devices = {each.device for each in tensors_in([node, *node.all_input_nodes[:1]])}
        return len(devices) == 1 or nodes.name_of(node) not in ("cpu", "cuda", "to")

    def _operand(self, node: Node, use: _NodeUse) -> Any:
        value = example(node)
        if type(value) in (int, torch.SymInt, torch.Size):
            return self._sizes.operand(value)
        if type(value) in (float, torch.SymFloat):
            return 1.0
        if any(each.is_nested for each in tensors_in(value)):
            raise NotKnownAhead
        if isinstance(value, Tensor):
            use.tensors[node.name] = self._sizes.operand(value.shape), value.dtype
        return NodeResult(node.name)

    def _follow(self, name: str, run: GraphRun, checks: list[Check], device: str) -> bool:
        """Says whether the marks of this call's bad indices are read.

        On "meta", marks have no values and end at any cut. That settles most stops, and takes no memory.
        """
        marks: dict[str, Any] = {}
        try:
            with torch.inference_mode(False):
                for use in self._uses:
                    given = [marks[each] for each in use.reads if each in marks]
                    if use.name == name:
                        result = _apply(use, _bad_indices(use, checks, device) if use.step else {}, run, device)
                    elif not given or not _is_marked(result := _apply(use, marks, run, device), given, device):
                        continue
                    if use.storages & self._returned:
                        return True
                    marks[use.name] = result
        except _AllRead:
            return True
        except Exception as error:  # then it is judged as eager code would be
            faults.note("following a lookup through a compiled graph", error)
            return True
        return False


def _bad_indices(use: _NodeUse, checks: list[Check], device: str) -> dict[str, Tensor]:
    bad: dict[str, Tensor] = {}
    for index, check in zip(use.indices, checks, strict=True):
        values = check.tensor.to(device)
        bad[index] = (is_bad(values, check) | bad.get(index, False)).to(values.dtype)
    return bad


def _is_marked(result: Any, given: list[Any], device: str) -> bool:
    """Says whether a result still has marks. On "meta", it does only if nothing was cut off."""

    def size(value: Any) -> int:
        return sum(each.numel() for each in tensors_in(value))

    return size(result) >= max(map(size, given)) if device == "meta" else any(map(torch.any, tensors_in(result)))


def _apply(use: _NodeUse, marks: dict[str, Any], run: GraphRun, device: str) -> Any:
    """Returns the marks of the node's result, or None if they are not known."""
    if use.step is None or (use.table in marks and not use.dims):
        raise _AllRead
    if use.table is not None and not use.dims:  # a loss or `take`, whose result has the shape of its index
        return marks[use.indices[0]].float()
    values = dict(marks)
    for name, (shape, dtype) in resolve(use.tensors, run).items():
        values.setdefault(name, torch.zeros((), dtype=dtype, device=device).expand(shape))
    if use.table is None:
        if use.writes and use.writes not in marks:
            values[use.writes] = marks[use.writes] = values[use.writes].clone()
        keys, exclude = torch_internals.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False), _Marking(device) as mode:
            result = use.step(GraphRun(run.inputs, values))
        result = values[use.writes] if use.writes else result
        return None if mode.may_have_cut and device == "meta" else result
    flags = {name: (values[name] != 0).long() for name in use.indices}
    result = use.step(GraphRun(run.inputs, values | flags | {use.table: _ramp(values[use.table], use.dims)}))
    if use.table not in marks:
        return result
    if device == "meta" or not use.in_bounds:
        return None
    indices = {name: index(run).cpu() for name, index in use.in_bounds.items()}
    return result.copy_(result.logical_or(use.step(GraphRun(run.inputs, values | indices))))


def _ramp(table: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Returns a table that gives a mark for an index of 1, and none for 0."""
    ramp, shape = table.new_zeros([1] * table.dim()), list(table.shape)
    for dim in set(dims):
        ramp, shape[dim] = torch.cat([ramp, torch.ones_like(ramp)], dim), 2
    return ramp.expand(shape)


class _Marking(torch_internals.TorchDispatchMode):  # type: ignore[misc, name-defined]
    """Runs the operators behind a call on marks, so that every spelling of a view or of arithmetic is covered."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device, self.may_have_cut = device, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, dict(kwargs or {})
        self.may_have_cut |= name in _CUT_AT_ANY_SIZE
        if operator.is_view or name in _MOVE:
            return operator(*args[:2]) if name == "constant_pad_nd" else operator(*args, **kwargs)  # it pads with 0
        if name in _REDUCE and (result := operator(*args, **kwargs)).numel() * _UNROLLED_BELOW > args[0].numel():
            return result
        if torch.Tag.pointwise not in operator.tags and name.rstrip("_") not in _POINTWISE:
            if operator not in (decompositions := torch._decomp.decomposition_table):
                raise _AllRead
            with self:
                return decompositions[operator](*args, **kwargs)
        marks = functools.reduce(torch.logical_or, tensors_in(args), torch.zeros((), device=self._device))
        if name.endswith("_"):
            return args[0].copy_(marks)
        kwargs.update({"device": "meta"} if "device" in kwargs else {})
        shaped = operator(*(each.to("meta") if isinstance(each, Tensor) else each for each in args), **kwargs)
        return torch.empty_like(shaped, device=self._device).copy_(marks)
