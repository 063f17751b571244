"""Works out, once for each graph, which indices and labels can be computed from its inputs, and how.

The steps form a small graph of their own, which keeps nothing of the one that is compiled.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ..callers import GraphStack, stack_of
from ..rules import RULES, Check, Rule, gpu
from . import nodes
from .calls import RiskyCall, call_of, is_empty, scatters_made_comparisons
from .marks import Follower, Route
from .nodes import example, storages
from .reach import Reach

_PLAIN = (Tensor, torch.nn.Parameter)


class _NotKnownAhead(Exception):
    """A value cannot be worked out from the graph's inputs."""


class GraphLookup(NamedTuple):
    """A call that is checked before its graph runs."""

    operator: str
    rule: Rule
    wraps: bool
    device: str
    stack: GraphStack
    is_read: Follower | None = None  # if its rows may be cut, says whether the bad ones are read

    def checks(self, arguments: Sequence[Any]) -> list[Check]:
        checks = self.rule.checks(*arguments)
        if checks and self.operator.startswith("aten::_embedding_bag"):
            return gpu.as_enforced(self.operator, checks, arguments, {})
        return list(map(_wrapping, checks)) if self.wraps else checks


class Plan(NamedTuple):
    """What to compute and check before a graph runs."""

    lookups: list[GraphLookup]  # in the graph's order
    steps: Callable[[Sequence[Any]], list[Any]]  # gives each one's arguments and operands. None can wait or fail
    read: list[int]  # the inputs that the steps read
    written: list[int]  # the inputs of the same dtypes that the graph writes

    def holds_for(self, inputs: Sequence[Any]) -> bool:
        if any(type(inputs[at]) not in _PLAIN for at in (*self.read, *self.written)):
            return False
        # Dynamo takes two inputs for separate tensors, though a later call may pass views of one.
        return not any(
            _share_memory(inputs[at], inputs[other]) for at in self.written for other in self.read if at != other
        )


class Planner:
    """Makes a graph's `plan`. It goes through the graph in order, so it knows which writes come before each read."""

    def __init__(self, graph: Graph) -> None:
        self._early = Graph()
        self._given = self._early.placeholder("inputs")
        self._inputs = {node: at for at, node in enumerate(each for each in graph.nodes if each.op == "placeholder")}
        self._sizes: dict[Any, Node] = {}  # the step that gives each dynamic size, by its formula
        self._steps: dict[Node, Node] = {}  # for the nodes that can be run early
        self._writers: dict[int, list[Node]] = {}  # the steps that have written each storage so far
        self._unknown: set[int] = set()  # storages whose contents are no longer known
        self._lookups: dict[str, tuple[GraphLookup, Any]] = {}  # with their arguments
        self._routes: dict[str, Route] = {}  # of those whose rows may be cut
        calls = {node: call for node in graph.nodes if (call := call_of(node))}
        self._writes = {node: nodes.written_by(node) for node in graph.nodes} if calls else {}
        self._last_writer = {storage: node for node, found in self._writes.items() for storage in found}
        # Dynamo keeps one stand-in for such a tensor, which has only its last shape.
        self._reshaped = {each for node in self._writes if nodes.reshapes_in_place(node) for each in self._writes[node]}
        self._reach = Reach(calls, self._writes)
        fallible = self._reach.used - scatters_made_comparisons(self._writes)
        for node in self._writes:
            for route in self._routes.values():
                with contextlib.suppress(_NotKnownAhead):  # then the node counts as reading nothing
                    route.add(node, calls.get(node), self._in_bounds)
            with contextlib.suppress(_NotKnownAhead):
                self._visit(node, calls.get(node), node in fallible)
            for storage in self._writes[node]:
                if node in self._steps and sum(storage in storages(each) for each in self._inputs) <= 1:
                    self._writers.setdefault(storage, []).append(self._steps[node])
                else:
                    self._unknown.add(storage)
        self.plan = self._finish() if self._lookups else None

    def _visit(self, node: Node, call: RiskyCall | None, is_fallible: bool) -> None:
        """Plans the node's check, if it is a risky call, and adds it to the steps if it can be run early."""
        if node in self._inputs:
            self._add_input(node)
        elif nodes.waits_for_a_stream(node):
            self._unknown |= storages(list(self._inputs))
        elif call and is_fallible:
            self._add_lookup(node, call)
        if nodes.is_exact(node) and ((call and call.dims) or not _takes_indices(node)):
            read, in_bounds = nodes.values_read(node), self._in_bounds(call) if call and call.dims else {}
            if call and any(read.count(index) > call.indices.count(index) for index in in_bounds):
                raise _NotKnownAhead  # as in i[i], it is more than an index
            given: Any = map_arg(
                (node.args, node.kwargs), lambda it: in_bounds.get(it) or self._operand(it, it in read)
            )
            self._steps[node] = (
                given[0][0] if nodes.is_alias(node) else self._early.create_node(node.op, node.target, *given)
            )

    def _add_input(self, node: Node) -> None:
        value, given = example(node), self._call(operator.getitem, self._given, self._inputs[node])
        if isinstance(value, torch.SymInt):
            self._sizes.setdefault(value.node.expr, given)
        for dim, size in enumerate(value.shape if isinstance(value, Tensor) and not value.is_nested else ()):
            if isinstance(size, torch.SymInt):
                self._sizes.setdefault(size.node.expr, self._early.call_method("size", (given, dim)))
        if nodes.is_plain(value):
            self._steps[node] = self._call(operator.getitem, *given.args)  # apart, to tell whether its values are read

    def _add_lookup(self, node: Node, call: RiskyCall) -> None:
        """Plans the check of a call, unless an earlier one has the same indices and shapes, as a model's layers may."""
        indices = {each: self._operand(each, True) for each in call.indices}
        shapes = map_arg(call.arguments, lambda each: indices.get(each) or str(getattr(example(each), "shape", each)))
        for index, step in indices.items():
            if any(self._last_writer.get(each, index) >= node for each in storages(index)):
                indices[index] = self._call(torch.clone, step)
        arguments = map_arg(call.arguments, lambda each: indices.get(each) or self._operand(each, False))
        name = f"aten::{call.operator}.compiled"  # counted apart, since some backends call the operator too
        lookup = GraphLookup(
            name, RULES[call.operator]._replace(call=call.name), call.wraps, call.device, stack_of(node)
        )
        key = repr((name, call.wraps, shapes))
        if key not in self._lookups and not self._reach.is_read_whole(node):
            key = node.name
            self._routes[key] = Route(node, call, self._reach, self._size)
        self._lookups.setdefault(key, (lookup, arguments))

    def _in_bounds(self, call: RiskyCall) -> dict[Node, Node]:
        """Returns a step for each index of a lookup, with which that lookup cannot fail."""
        if is_empty(table := example(call.arguments[0])):
            raise _NotKnownAhead
        sizes = [(index, self._size(table.shape[dim])) for index, dim in zip(call.indices, call.dims, strict=True)]
        return {
            index: self._call(_within, self._operand(index, True), *(size for each, size in sizes if each is index))
            for index in call.indices
        }

    def _operand(self, node: Node, is_read: bool) -> Any:
        """Returns the step that gives a node's value. A tensor whose values are not read gets a stand-in."""
        value, held = example(node), storages(node)
        if type(value) in (int, torch.SymInt, torch.Size):
            return self._size(value)
        if held & self._reshaped:
            raise _NotKnownAhead
        if not is_read and nodes.is_plain(value):
            if node in self._inputs:
                return self._call(operator.getitem, self._given, self._inputs[node])
            return self._call(_stand_in, self._size(value.shape), value.dtype, value.device)
        if node not in self._steps or held & self._unknown:
            raise _NotKnownAhead
        writers = [each for storage in held for each in self._writers.get(storage, ())]
        return self._call(_after, self._steps[node], *writers) if writers else self._steps[node]

    def _size(self, size: Any) -> Any:
        """Turns a size or shape into numbers and steps. It compares none, which would add a guard and so recompiles."""
        if isinstance(size, torch.Size):
            return tuple(map(self._size, size))
        if not isinstance(size, torch.SymInt):
            return int(size)
        formula = size.node.expr
        symbols = tuple(formula.free_symbols)
        if formula in self._sizes or not symbols:
            return self._sizes.get(formula) or int(formula)
        if not all(symbol in self._sizes for symbol in symbols):
            raise _NotKnownAhead

        @functools.lru_cache(maxsize=1024)
        def evaluate(*values: int) -> int:
            return int(formula.subs(list(zip(symbols, values, strict=True))))

        return self._sizes.setdefault(formula, self._call(evaluate, *map(self._sizes.get, symbols)))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        return self._early.call_function(function, arguments)

    def _finish(self) -> Plan:
        """Keeps the steps that the lookups need. An input that one of them writes is copied first."""
        lookups, results = [], []
        for key, (lookup, arguments) in self._lookups.items():
            route = self._routes.get(key)
            lookups.append(lookup._replace(is_read=route.finish()) if route else lookup)
            results.append((arguments, route.operands if route else []))
        self._early.output(results)
        self._early.eliminate_dead_code(lambda step: step.op in ("placeholder", "output"))
        kept = set(self._early.nodes)
        read = {node: at for node, at in self._inputs.items() if self._steps.get(node) in kept}
        for node in read:
            if any(kept.intersection(self._writers.get(each, ())) for each in storages(node)):
                self._steps[node].target = _copy_of
        dtypes = {example(node).dtype for node in read}
        written = [
            at
            for node, at in self._inputs.items()
            if storages(node) & self._last_writer.keys() and example(node).dtype in dtypes
        ]
        return Plan(lookups, GraphModule({}, self._early).forward, list(read.values()), written)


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


def _after(value: Any, *_writes: object) -> Any:
    """Returns the value. As a step, it depends on the writes to that value's memory."""
    return value


def _stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor of this shape, with no values of note, that takes the memory of one element."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def _copy_of(inputs: Sequence[Tensor], at: int) -> Tensor:
    """Copies an input with its strides, on which it depends whether `reshape` and `contiguous` give views."""
    return inputs[at].new_empty_strided(inputs[at].shape, inputs[at].stride()).copy_(inputs[at])
