"""Works out, once for each graph, which indices and labels can be computed from its inputs, and how."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..callers import GraphStack, stack_of
from ..rules import RULES, Check, Rule, gpu
from . import nodes
from .calls import RiskyCall, call_of, is_empty, scatters_made_comparisons
from .nodes import example, storages
from .operands import Computed, GraphInput, GraphRun, NodeResult, NotKnownAhead, Operand, Sizes, resolve, stand_in
from .reach import Reach

_PLAIN = (Tensor, torch.nn.Parameter)


class GraphLookup(NamedTuple):
    """A call that is checked before its graph runs."""

    name: str  # of its node
    operator: str
    rule: Rule
    arguments: Any
    wraps: bool
    device: str
    stack: GraphStack

    def checks(self, run: GraphRun) -> list[Check]:
        arguments = resolve(self.arguments, run)
        checks = self.rule.checks(*arguments)
        if checks and self.operator.startswith("aten::_embedding_bag"):
            return gpu.as_enforced(self.operator, checks, arguments, {})
        return list(map(_wrapping, checks)) if self.wraps else checks


@dataclass
class Plan:
    """What to compute and check before a graph runs."""

    reach: Reach
    devices: set[str] = field(default_factory=set)  # the types of those that the lookups run on
    steps: dict[str, Operand] = field(default_factory=dict)  # by the name of the result, in order
    # In the graph's order. Those in one list have the same indices and bounds, as the layers of a model may.
    lookups: dict[str, list[GraphLookup]] = field(default_factory=dict)
    read: list[int] = field(default_factory=list)  # the inputs that the steps read
    written: list[int] = field(default_factory=list)  # the inputs of the same dtypes that the graph writes

    def run(self, inputs: Sequence[Any]) -> GraphRun | None:
        """Computes every index, unless the plan does not hold for these inputs. No step can wait or fail."""
        if any(type(inputs[at]) not in _PLAIN for at in (*self.read, *self.written)):
            return None
        # Dynamo takes two inputs for separate tensors, though a later call may pass views of one.
        if any(_share_memory(inputs[at], inputs[other]) for at in self.written for other in self.read if at != other):
            return None
        run = GraphRun(inputs, {})
        for name, step in self.steps.items():
            run.results[name] = step(run)
        return run


class Planner:
    """Makes a graph's `plan`. It goes through the graph in order, so it knows which writes come before each read."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = {node: at for at, node in enumerate(each for each in graph.nodes if each.op == "placeholder")}
        self._sizes = Sizes([example(node) for node in self._inputs])
        self.plan = Plan(Reach(self._sizes, storages(list(self._inputs))))
        self._steps: dict[Node, Operand] = {}  # for the nodes that can be run early
        self._copies: dict[Node, dict[str, Operand]] = {}  # they keep a call's indices from later writes
        self._needs: dict[Node, set[Node]] = {}  # what a step needs to have run before it
        self._needed: set[Node] = set()  # what the lookups need
        self._writers: dict[int, list[Node]] = {}  # by storage, so far
        self._unknown: set[int] = set()  # storages whose contents are no longer known
        calls = {node: call for node in graph.nodes if (call := call_of(node))}
        self._writes = {node: nodes.written_by(node) for node in graph.nodes} if calls else {}
        self._last_writer = {storage: node for node, found in self._writes.items() for storage in found}
        # Dynamo keeps one stand-in for such a tensor, which has only its last shape.
        self._reshaped = {each for node in self._writes if nodes.reshapes_in_place(node) for each in self._writes[node]}
        fallible = self._used() - scatters_made_comparisons(self._writes)
        for node in self._writes:
            self._visit(node, calls.get(node), node in fallible)
        self._keep_needed_steps()

    def _used(self) -> set[Node]:
        """Returns the nodes whose values matter. A compiler drops the rest."""
        used: set[Node] = set()
        for node in reversed(self._writes):
            if node in used or node.op == "output" or self._writes[node]:
                used.update([node, *nodes.values_read(node)])
        return used

    def _visit(self, node: Node, call: RiskyCall | None, is_fallible: bool) -> None:
        in_bounds: dict[Node, Computed] = {}
        if nodes.waits_for_a_stream(node):
            self._unknown |= storages(list(self._inputs))
        if call and is_fallible:
            with contextlib.suppress(NotKnownAhead):
                in_bounds = self._in_bounds(call, self._add_lookup(node, call))
        if self.plan.lookups:
            self.plan.reach.add(node, call, in_bounds, self._writes[node])
        with contextlib.suppress(NotKnownAhead):
            if node in self._inputs and nodes.is_plain(example(node)):
                self._steps[node], self._needs[node] = GraphInput(self._inputs[node]), set()
            elif nodes.is_exact(node) and (in_bounds or not _takes_indices(node)):
                self._add_step(node, call, in_bounds)
        for storage in self._writes[node]:
            if node in self._steps and sum(storage in storages(each) for each in self._inputs) <= 1:
                self._writers.setdefault(storage, []).append(node)
            else:
                self._unknown.add(storage)

    def _add_lookup(self, node: Node, call: RiskyCall) -> dict[Node, NodeResult]:
        """Plans the check of a call. Returns where its indices are once all steps have run."""
        needs: set[Node] = set()
        indices = {each: self._operand(each, True, needs) for each in call.indices}
        shapes = map_arg(call.arguments, lambda each: indices.get(each) or self._operand(each, False, needs, False))
        for index, result in indices.items():
            if any(self._last_writer.get(each, index) >= node for each in storages(index)):
                indices[index] = NodeResult(f"{index.name} at {node.name}")
                self._copies.setdefault(node, {})[indices[index].name] = Computed(torch.clone, (result,))
        arguments = map_arg(call.arguments, lambda each: indices.get(each) or self._operand(each, False, needs))
        rule = RULES[call.operator]._replace(call=call.name)
        operator = f"aten::{call.operator}.compiled"  # counted apart, since some backends call the operator too
        lookup = GraphLookup(node.name, operator, rule, arguments, call.wraps, call.device, stack_of(node))
        key = repr((call.operator, call.wraps, shapes, sorted(each.name for each in needs)))
        self.plan.lookups.setdefault(key, []).append(lookup)
        self.plan.devices.add(call.device)
        self._needed |= needs
        return indices

    def _in_bounds(self, call: RiskyCall, indices: dict[Node, NodeResult]) -> dict[Node, Computed]:
        """Returns an operand for each index of a lookup, with which that lookup cannot fail."""
        table, sizes = example(call.arguments[0]), collections.defaultdict(list)
        for index, dim in zip(call.indices, call.dims, strict=False):
            sizes[index].append(self._sizes.operand(table.shape[dim]))
        return {} if is_empty(table) else {each: Computed(_within, (indices[each], *sizes[each])) for each in sizes}

    def _add_step(self, node: Node, call: RiskyCall | None, in_bounds: dict[Node, Any]) -> None:
        needs: set[Node] = set()
        read = nodes.values_read(node)
        if call and any(read.count(index) > call.indices.count(index) for index in in_bounds):
            raise NotKnownAhead  # as in i[i], it is more than an index
        arguments = map_arg(
            (node.args, node.kwargs), lambda each: in_bounds.get(each) or self._operand(each, each in read, needs)
        )
        self._steps[node], self._needs[node] = Computed(nodes.function_of(node), *arguments), needs

    def _operand(self, node: Node, is_read: bool, needs: set[Node], real: bool = True) -> Any:
        """Returns the operand for a node, and adds to `needs` the nodes that must have run for it.

        A tensor whose values are not read is stood in for by its shape, except that with `real` an input is itself.
        """
        value, held = example(node), storages(node)
        if type(value) in (int, torch.SymInt, torch.Size):
            return self._sizes.operand(value)
        if held & self._reshaped:
            raise NotKnownAhead
        if not is_read and nodes.is_plain(value):
            if real and node in self._inputs:
                return GraphInput(self._inputs[node])
            return Computed(stand_in, (self._sizes.operand(value.shape), value.dtype, value.device))
        if node not in self._steps or held & self._unknown:
            raise NotKnownAhead
        needs.update([node], *(self._writers.get(storage, ()) for storage in held))
        return NodeResult(node.name)

    def _keep_needed_steps(self) -> None:
        """Gives the plan the steps that its lookups need. An input that one of them writes is copied first."""
        for node in reversed(self._writes):
            if node in self._needed:
                self._needed |= self._needs[node]
        written = {each for node in self._needed for each in self._writes[node]}
        for node in self._writes:
            self.plan.steps |= self._copies.get(node, {})
            if node in self._needed:
                copied = node in self._inputs and storages(node) & written
                self.plan.steps[node.name] = Computed(_copy, (self._steps[node],)) if copied else self._steps[node]
        dtypes = {example(node).dtype for node in self._inputs if node in self._needed}
        for node, at in self._inputs.items():
            if node in self._needed:
                self.plan.read.append(at)
            value = example(node)
            if nodes.is_plain(value) and value.dtype in dtypes and storages(node) & self._last_writer.keys():
                self.plan.written.append(at)


def _takes_indices(node: Node) -> bool:
    """Says whether running the node could itself fail, or wait for the GPU. Filling through a mask can do neither."""
    name = nodes.name_of(node)
    if name not in ("getitem", "setitem"):
        return name in ("gather", "index_select")
    subscript = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    chosen = [example(each) for each in subscript if isinstance(example(each), Tensor | list)]
    is_mask = len(chosen) == 1 and getattr(chosen[0], "dtype", None) == torch.bool
    return bool(chosen) and not (name == "setitem" and is_mask and not isinstance(example(node.args[2]), Tensor))


def _wrapping(check: Check) -> Check:
    """Widens a check to the negative indices that Inductor counts from the end."""
    return check if check.high is None else check._replace(low=-check.high - 1, reported_low=0)


def _within(index: Tensor, *sizes: int) -> Tensor:
    """Brings an index into the range of these dimensions. A good value still picks what it did."""
    return index % sizes[0] if len(sizes) == 1 else index.clamp(-min(sizes), min(sizes) - 1)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _copy(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides, on which it depends whether `reshape` and `contiguous` give views."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
