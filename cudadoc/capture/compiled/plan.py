"""Works out, once for each graph, which indices and labels can be computed from its inputs, and how."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ...support import torch_internals
from ..rules import RULES, Check, Rule, gpu
from . import nodes
from .calls import RiskyCall, call_of, is_empty
from .constants import scatters_made_comparisons
from .nodes import example, storages
from .operands import GraphInput, InBounds, Result, Run, Shaped, Sizes, Unknown, resolve
from .reach import Reach
from .stacks import Stack, stack_of

_PLAIN = (Tensor, torch.nn.Parameter)


class NodeStep(NamedTuple):
    """Computes what one node will."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class GraphLookup(NamedTuple):
    """A call to check."""

    name: str  # of its node
    operator: str
    rule: Rule
    arguments: Any
    wraps: bool
    device: str
    stack: Stack

    def checks(self, run: Run) -> list[Check]:
        arguments = resolve(self.arguments, run)
        checks = self.rule.checks(*arguments)
        if checks and self.operator.startswith("aten::_embedding_bag"):
            return gpu.as_enforced(self.operator, checks, arguments, {})
        return list(map(_wrapping, checks)) if self.wraps else checks


class Plan:
    def __init__(self, graph: Graph) -> None:
        planner = _Planner(graph)
        self._steps = planner.steps()
        self._read, self._written = planner.inputs_read_and_written()
        self._calls = planner.calls
        self.devices = frozenset(planner.devices)  # empty if the graph has no risky call
        # In the graph's order. Those in one list have the same indices and bounds, as the layers of a model may.
        self.lookups = list(planner.lookups.values())
        self.reach = planner.reach
        self.passed_over: set[str] = set()  # lookups that went on, since the graph may read only a part of them

    def run(self, inputs: Sequence[Any]) -> Run | None:
        """Computes every index. No step waits for the GPU, and none can fail on a bad index."""
        if not self._applies_to(inputs):
            return None
        run = Run(inputs, {})
        for step in self._steps:
            run.results[step.name] = step.function(*resolve(step.args, run), **resolve(step.kwargs, run))
        return run

    def unchecked_with(self, bound: int) -> list[Stack]:
        """The calls that are not checked ahead, and whose table has this static size."""
        checked = {lookup.name for same in self.lookups for lookup in same} - self.passed_over
        return [stack for name, bounds, stack in self._calls if bound in bounds and name not in checked]

    def _applies_to(self, inputs: Sequence[Any]) -> bool:
        """Dynamo takes two inputs for separate tensors, though a later call may pass views of one."""
        if any(type(inputs[at]) not in _PLAIN for at in (*self._read, *self._written)):
            return False
        return not any(
            at != other and inputs[at].untyped_storage().data_ptr() == inputs[other].untyped_storage().data_ptr()
            for at in self._written
            for other in self._read
        )


def _wrapping(check: Check) -> Check:
    return check if check.high is None else check._replace(low=-check.high - 1, reported_low=0)


class _Planner:
    """Goes through the graph in order, so that it knows which writes come before each read."""

    def __init__(self, graph: Graph) -> None:
        self._nodes: list[Node] = list(graph.nodes)
        self._inputs = {node: at for at, node in enumerate(each for each in self._nodes if each.op == "placeholder")}
        self._sizes = Sizes([example(node) for node in self._inputs])
        self._steps: dict[Node, NodeStep] = {}  # those that can be run early
        self._copies: dict[Node, list[NodeStep]] = {}  # they keep a call's indices from later writes
        self._needs: dict[Node, set[Node]] = {}  # what a step needs to have run before it
        self._needed: set[Node] = set()
        self._writers: dict[int, list[Node]] = {}  # by storage, so far
        self._unknown: set[int] = set()  # storages whose contents are no longer known
        self.lookups: dict[str, list[GraphLookup]] = {}
        self.calls: list[tuple[str, set[int], Stack]] = []
        self.devices: set[str] = set()
        calls = {node: call for node in self._nodes if (call := call_of(node))}
        self._writes = {node: nodes.written_by(node) for node in self._nodes} if calls else {}
        # Dynamo keeps one stand-in for such a tensor, which has only its last shape.
        self._reshaped = {
            each for node, found in self._writes.items() if nodes.reshapes_in_place(node) for each in found
        }
        self._last_writer = {storage: node for node, found in self._writes.items() for storage in found}
        self.reach = Reach(self._sizes, storages(list(self._inputs)))
        fallible = self._used() - scatters_made_comparisons(self._writes)
        for node in self._writes:
            self._visit(node, calls.get(node), node in fallible)

    def steps(self) -> list[NodeStep]:
        written = {each for node in self._needed for each in self._writes[node]}
        found: list[NodeStep] = []
        for node in self._nodes:
            found += self._copies.get(node, [])
            if node in self._needed:
                copied = node in self._inputs and storages(node) & written
                found.append(self._steps[node]._replace(function=_copy) if copied else self._steps[node])
        return found

    def inputs_read_and_written(self) -> tuple[list[int], list[int]]:
        read = [node for node in self._inputs if node in self._needed]
        dtypes, written = {example(node).dtype for node in read}, set().union(*self._writes.values())
        changed = [node for node in self._inputs if nodes.is_plain(example(node)) and storages(node) & written]
        changed = [node for node in changed if example(node).dtype in dtypes]
        return [self._inputs[node] for node in read], [self._inputs[node] for node in changed]

    def _used(self) -> set[Node]:
        """The nodes whose values matter. A compiler drops the rest."""
        used: set[Node] = set()
        for node in reversed(self._writes):
            if node in used or node.op == "output" or self._writes[node]:
                used.update([node, *nodes.values_read(node)])
        return used

    def _visit(self, node: Node, call: RiskyCall | None, is_fallible: bool) -> None:
        in_bounds: dict[Node, InBounds] = {}
        if nodes.waits_for_a_stream(node):
            self._unknown |= storages(list(self._inputs))
        if call and is_fallible:
            self.devices.add(_device_of(call))
            self.calls.append((node.name, _static_bounds(call), stack_of(node)))
            with contextlib.suppress(Unknown):
                in_bounds = self._in_bounds(call, self._add_lookup(node, call))
        if self.lookups:
            self.reach.add(node, call, in_bounds, self._writes[node])
        with contextlib.suppress(Unknown):
            if node in self._inputs and nodes.is_plain(example(node)):
                self._steps[node], self._needs[node] = (
                    NodeStep(node.name, _itself, (GraphInput(self._inputs[node]),), {}),
                    set(),
                )
            elif nodes.is_exact(node) and (in_bounds or not _takes_indices(node)):
                self._add_step(node, in_bounds)
        for storage in self._writes[node]:
            if node in self._steps and sum(storage in storages(each) for each in self._inputs) <= 1:
                self._writers.setdefault(storage, []).append(node)
            else:
                self._unknown.add(storage)

    def _add_lookup(self, node: Node, call: RiskyCall) -> dict[Node, Result]:
        """Returns where its indices are once all steps have run."""
        needs: set[Node] = set()
        indices = {each: self._operand(each, True, needs) for each in call.indices}
        shapes = map_arg(call.arguments, lambda each: indices.get(each) or self._operand(each, False, needs, False))
        for index, result in indices.items():
            if any(self._last_writer.get(each, index) >= node for each in storages(index)):
                indices[index] = Result(f"{index.name} at {node.name}")
                self._copies.setdefault(node, []).append(NodeStep(indices[index].name, torch.clone, (result,), {}))
        arguments = map_arg(call.arguments, lambda each: indices.get(each) or self._operand(each, False, needs))
        rule = RULES[call.operator]._replace(call=call.name)
        operator = f"aten::{call.operator}.compiled"  # counted apart, since some backends call the operator too
        lookup = GraphLookup(node.name, operator, rule, arguments, call.wraps, _device_of(call), stack_of(node))
        key = repr((call.operator, call.wraps, shapes, sorted(each.name for each in needs)))
        self.lookups.setdefault(key, []).append(lookup)
        self._need(needs)
        return indices

    def _in_bounds(self, call: RiskyCall, indices: dict[Node, Result]) -> dict[Node, InBounds]:
        table = example(call.arguments[0])
        sizes: dict[Node, tuple[Any, ...]] = dict.fromkeys(indices, ())
        for index, dim in zip(call.indices, call.dims, strict=False):
            sizes[index] += (self._sizes.operand(table.shape[dim]),)
        return {each: InBounds(indices[each], sizes[each]) for each in indices if sizes[each] and not is_empty(table)}

    def _add_step(self, node: Node, in_bounds: dict[Node, Any]) -> None:
        needs: set[Node] = set()
        read = nodes.values_read(node)
        if any(read.count(index) > len(operand.sizes) for index, operand in in_bounds.items()):
            raise Unknown  # as in i[i], it is more than an index
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: in_bounds.get(each) or self._operand(each, each in read, needs)
        )
        self._steps[node], self._needs[node] = NodeStep(node.name, nodes.function_of(node), args, kwargs), needs

    def _operand(self, node: Node, is_read: bool, needs: set[Node], real: bool = True) -> Any:
        """Adds to `needs` the nodes that must have run. With `real`, an input stands for itself."""
        value, held = example(node), storages(node)
        if type(value) in (int, torch.SymInt, torch.Size):
            return self._sizes.operand(value)
        if held & self._reshaped:
            raise Unknown
        if not is_read and nodes.is_plain(value):
            return GraphInput(self._inputs[node]) if real and node in self._inputs else self._sizes.shaped(value)
        if node not in self._steps or held & self._unknown:
            raise Unknown
        needs.update([node], *(self._writers.get(storage, ()) for storage in held))
        return Result(node.name)

    def _need(self, needs: set[Node]) -> None:
        waiting = list(needs)
        while waiting:
            if (node := waiting.pop()) not in self._needed:
                self._needed.add(node)
                waiting += self._needs[node]


def _takes_indices(node: Node) -> bool:
    """Whether running it could itself fail, or wait for the GPU. Filling through a mask can do neither."""
    name = nodes.name_of(node)
    if name not in ("getitem", "setitem"):
        return name in ("gather", "index_select")
    subscript = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    chosen = [example(each) for each in subscript if isinstance(example(each), Tensor | list)]
    is_mask = len(chosen) == 1 and getattr(chosen[0], "dtype", None) == torch.bool
    return bool(chosen) and not (name == "setitem" and is_mask and not isinstance(example(node.args[2]), Tensor))


def _device_of(call: RiskyCall) -> str:
    return str(example(call.arguments[0]).device.type)


def _static_bounds(call: RiskyCall) -> set[int]:
    """The sizes that Inductor's assertion text would give as numbers."""

    def stand_in(node: Node) -> Any:
        value = example(node)
        if not isinstance(value, Tensor):
            return value if type(value) is int else dynamic
        return Shaped(tuple(size if type(size) is int else dynamic for size in value.shape), value.dtype, meta)

    dynamic, meta = 1, torch.device("meta")  # a dynamic size is taken for 1, and such bounds are left out
    with torch_internals.DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        checks = RULES[call.operator].checks(*resolve(map_arg(call.arguments, stand_in), Run((), {})))
    return {int(check.high) + 1 for check in checks if check.high}


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, on which it depends whether `reshape` and `contiguous` give views."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
