"""Follows a value back through the source: from the failing call, through the loop and the loader, to the data.

Unlike a slice of statements, it keeps to the parts of each expression that carry the value. In
`loss(scores[:, :T - 1], y.view(B * T))`, only `y` is on the way of the labels.
"""

import ast
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from torch import nn

from ..objects import peek
from .bindings import Bindings, CallAt
from .document import Statement
from .nodes import argument, base_name, called, constant, item_name, receiver
from .usage import nodes_in

MAPPING_METHODS = "map|apply|with_transform|set_transform"
_MAX_HOPS = 250
_MAX_KEYS = 3
_MAX_ELEMENTS = 8
_SAME_VALUES = {"values", "data", "T", "iloc", "loc", "codes", "cat", "indices", "dataset"}
_SIZES = {"len", "size", "numel", "nunique", "shape", "device", "dtype", "ndim"}
_FRESH = re.compile(r"(zeros|ones|full|empty|rand|randn|randint)(_like)?|new_\w+|arange|randperm|range|linspace")
_DATA_KEYWORDS = ("dataset", "train_dataset", "eval_dataset", "train_dataloaders", "data", "tensors", "input")
_COLLATE_KEYWORDS = ("collate_fn", "data_collator")
_PAIRINGS = {"TensorDataset": 1, "zip": 1, "train_test_split": 2}  # how many items they give for each argument
_ADDS_VALUES = ("append", "extend", "insert", "update", "copy_", "push", "add")

FlowStage = Literal["loop", "collator", "transform", "data"]


class TableColumn(NamedTuple):
    """The key of `x[:, n]` and `x[..., n]`."""

    number: int | None


ItemKey = str | int | TableColumn
ItemPath = tuple[ItemKey, ...]


class Hop(NamedTuple):
    statement: Statement
    node: Any  # an expression that carries the value, or a whole statement that writes into it
    keys: ItemPath = ()  # the items of the node's value that lead to the value
    stage: FlowStage = "loop"

    def calls_module(self, bindings: Bindings) -> bool:
        return peek.is_a(bindings.value(getattr(self.node, "func", None), self.statement), nn.Module)


class Flow:
    """One search. With `wide`, every input of an operation counts, as any of them can bring a NaN.

    `in_sample` leads to the value within a sample, where a collator was seen to put it elsewhere in the batch.
    """

    def __init__(
        self, bindings: Bindings, wide: bool = False, stops_at_globals: bool = False, in_sample: ItemPath = ()
    ) -> None:
        self._bindings, self._wide, self._stops_at_globals = bindings, wide, stops_at_globals
        self._in_sample, self._entered_from = in_sample, dict[Statement, CallAt]()

    def behind(self, *starts: Hop) -> list[Hop]:
        """Lists the starts and the expressions that they take the value from, nearest first."""
        found: dict[tuple[int, ItemPath], Hop] = {}
        waiting = deque(starts)
        while waiting and len(found) < _MAX_HOPS:
            hop = waiting.popleft()
            if (id(hop.node), hop.keys) not in found and len(hop.keys) <= _MAX_KEYS:
                found[id(hop.node), hop.keys] = hop
                waiting += self._inputs(hop)
        return list(found.values())

    def _inputs(self, hop: Hop) -> Iterator[Hop]:
        node, keys = hop.node, hop.keys
        parts: list[ast.expr] = []
        match node:
            case ast.Name(name):
                yield from self._name(hop, name)
            case ast.Attribute(ast.Name("self"), name) if owner := hop.statement.owner_class:
                for statement in self._bindings.of_attribute(name, owner):
                    stage = "data" if statement.site.function == "__init__" else hop.stage
                    yield from self.written(statement, f"self.{name}", keys, stage)
            case ast.Attribute(owner, name) if name not in _SIZES:
                yield hop._replace(node=owner, keys=keys if name in _SAME_VALUES else (name, *keys))
            case ast.Subscript(owner, index):
                yield hop._replace(node=owner, keys=(*self._key(index, hop.statement), *keys))
            case ast.Call():
                yield from self._call(hop, node)
            case ast.Dict(names, values):
                named = [v for k, v in zip(names, values, strict=True) if keys and constant(k) == keys[0]]
                yield from (hop._replace(node=value, keys=keys[1:]) for value in named)
                is_record = bool(keys) and type(keys[0]) is str
                rest = [v for k, v in zip(names, values, strict=True) if not is_record or constant(k) is None]
                parts = [] if named else rest[:_MAX_ELEMENTS]
            case ast.Tuple(elements) if keys and type(keys[0]) is int and -len(elements) <= keys[0] < len(elements):
                yield hop._replace(node=elements[keys[0]], keys=keys[1:])
            case ast.Tuple(elements) | ast.List(elements):
                parts = elements[:_MAX_ELEMENTS]
            case ast.BinOp(left, op, right):
                is_repeat = isinstance(op, ast.Mult) and isinstance(left, ast.List)
                is_folded = isinstance(op, (ast.Mod, ast.FloorDiv)) and not self._wide  # its inputs have another range
                parts = [] if is_folded else [left] if is_repeat else [left, right]
            case ast.IfExp(_, first, second):
                parts = [first, second]
            case ast.ListComp(part) | ast.GeneratorExp(part) | ast.DictComp(_, part) | ast.Lambda(_, part):
                parts = [part]
            case ast.Starred(part) | ast.UnaryOp(_, part) | ast.NamedExpr(_, part) | ast.AugAssign(_, _, part):
                parts = [part]
        yield from (hop._replace(node=part) for part in parts)

    def _key(self, index: ast.expr, at: Statement) -> ItemPath:
        if type(key := constant(index)) in (str, int):
            return (key,)  # type: ignore[return-value]
        is_setting = isinstance(index, (ast.Name, ast.Attribute)) and not at.loop
        if is_setting and type(name := self._bindings.value(index, at)) is str:
            return (name,)
        if isinstance(index, ast.Tuple):
            *rows, column = index.elts
            if type(key := constant(column)) is str:
                return (key,)
            takes_all_rows = all(isinstance(each, ast.Slice) or constant(each) is ... for each in rows)
            if takes_all_rows and not isinstance(column, ast.Slice) and ast.unparse(column) not in ("None", "..."):
                number = self._bindings.value(column, at)
                return (TableColumn(number if type(number) is int else None),)
        return ()

    def _name(self, hop: Hop, name: str) -> Iterator[Hop]:
        at, bindings = hop.statement, self._bindings
        for loop in (node for node in nodes_in(at.node) if isinstance(node, ast.comprehension)):
            if hop.node not in ast.walk(loop.iter) and (path := _path_to(name, loop.target)) is not None:
                yield hop._replace(node=loop.iter, keys=(*path, *hop.keys))
                return
        function = at.function_owning(name)
        if self._stops_at_globals and not function:
            return
        statements = bindings.of_name(name, at)
        for statement in statements:
            yield from self.written(statement, name, hop.keys, "data" if self._is_over(statement, at) else hop.stage)
            if hop.keys and _replaces_item(statement, name, hop.keys[0]):
                return
        if not any(isinstance(each.node, ast.For) for each in statements):
            for statement in bindings.later_in_loop(name, at):
                yield from self.written(statement, name, hop.keys, hop.stage)
        if function and name != "self" and not any(bindings.rebinds(each, name) for each in statements):
            entered = self._entered_from.get(function)
            callers = [entered] if entered else bindings.callers(function)
            for statement, node in bindings.passed(name, function, callers):
                yield hop._replace(statement=statement, node=node)
            for statement, call in callers:
                unpacked = (keyword.value for keyword in call.keywords if keyword.arg is None)
                yield from (Hop(statement, node, (name, *hop.keys), hop.stage) for node in unpacked)
            if not callers and hop.stage == "loop":  # a trainer calls it, with a batch from one of the loaders
                keys = (name, *hop.keys) if function.name == "forward" else hop.keys
                yield from (Hop(*each, keys, "data") for each in bindings.calls_to(".*(DataLoader|Trainer).*")[:3])

    def _is_over(self, statement: Statement, at: Statement) -> bool:
        """Says whether a statement is at the top level, and outside the loop that is running."""
        around = [each for each in statement.ancestors if isinstance(each.node, (ast.For, ast.While))]
        running = {each for current in [at, *self._bindings.running] for each in current.ancestors}
        return not statement.definition and not running.intersection(around)

    def written(self, statement: Statement, name: str, keys: ItemPath, stage: FlowStage) -> Iterator[Hop]:
        """Yields what a statement puts into the variable or attribute `name`."""
        node = statement.node
        whole = Hop(statement, node, keys, stage)
        if isinstance(node, ast.For) and (path := _path_to(name, node.target)) is not None:
            yield Hop(statement, node.iter, (*path, *keys), "data")
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if ast.unparse(call.func).startswith(f"{name}."):
                yield whole
                if called(call) in _ADDS_VALUES:
                    yield from (whole._replace(node=each) for each in call.args)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if (path := _path_to(name, target)) is not None:
                    is_update = isinstance(node, ast.AugAssign)
                    path = path[1:] if isinstance(node.value, (ast.GeneratorExp, ast.ListComp)) else path  # all alike
                    yield whole if is_update else whole._replace(node=node.value, keys=(*path, *keys))
                elif re.match(rf"{re.escape(name)}[.\[]", ast.unparse(target)):
                    item = item_name(target)
                    if item is None or not keys or type(keys[0]) is not str or item == keys[0]:
                        rest = keys[1:] if keys and item == keys[0] else keys
                        yield whole._replace(keys=rest)
                        yield whole._replace(node=node.value, keys=rest)

    def _call(self, hop: Hop, call: ast.Call) -> Iterator[Hop]:
        name, at, keys, bindings = called(call), hop.statement, hop.keys, self._bindings
        position = keys[0] if keys and type(keys[0]) is int else None
        owner = receiver(call)
        own_class = bindings.program.definitions.get(name)
        if name in _SIZES or _FRESH.fullmatch(name) or (name == "enumerate" and position == 0 and not self._wide):
            return
        if function := bindings.function_behind(call.func, at):
            self._entered_from.setdefault(function, (at, call))
            yield from self._returned(function, hop)
        elif own_class and (function := own_class.method("__getitem__")):
            if constructor := own_class.method("__init__"):
                self._entered_from.setdefault(constructor, (at, call))
            yield from self._returned(function, hop._replace(stage="transform"))
        elif name in _PAIRINGS and position is not None and 0 <= position // _PAIRINGS[name] < len(call.args):
            yield hop._replace(node=call.args[position // _PAIRINGS[name]], keys=keys[1:])
        elif name in ("random_split", "enumerate") and call.args:
            yield hop._replace(node=call.args[0], keys=keys[1:])
        elif name == "items" and owner and position is not None:
            yield hop._replace(node=owner, keys=keys[1:])
        elif name in ("next", "iter", "tqdm") and call.args:
            yield hop._replace(node=call.args[0])
        elif name == "where" and len(call.args) > 1 and not self._wide:
            yield from (hop._replace(node=each) for each in [owner, *call.args[1:]] if each)
        elif self._wide or not hop.calls_module(bindings):
            yield from self._library_call(hop, call, owner)

    def _library_call(self, hop: Hop, call: ast.Call, owner: ast.expr | None) -> Iterator[Hop]:
        at, name = hop.statement, called(call)
        collator = argument(call, None, *_COLLATE_KEYWORDS)
        given: list[tuple[ast.expr | None, FlowStage]] = [(collator, "collator")]
        if re.fullmatch(MAPPING_METHODS, name):
            given.append((argument(call, 0, "function"), "transform"))
        given.append((argument(call, None, "target_transform"), "transform"))
        for node, stage in given:
            if node and (function := self._bindings.function_behind(node, at)):
                yield from self._returned(function, hop._replace(stage=stage))
            elif node and stage == "transform":
                yield hop._replace(node=node, stage=stage, keys=hop.keys if name == "map" else ())
        if hop.keys and type(hop.keys[0]) is str and (field := argument(call, None, hop.keys[0])):
            yield hop._replace(node=field, keys=hop.keys[1:])
            return
        parts = [owner, *(keyword.value for keyword in call.keywords if keyword.arg in _DATA_KEYWORDS)]
        is_tool = owner is not None and re.fullmatch(r"(fit_)?transform|encode|from_\w+|open|fromarray|prepare", name)
        if self._wide:
            parts += [*call.args, *(keyword.value for keyword in call.keywords)]
        elif owner is None or is_tool or base_name(owner) in self._bindings.program.imported:
            parts += call.args[:1]
        if hop.stage == "transform" and (base_name(call.func) == "self" or isinstance(call.func, ast.Name)):
            parts += [call.func, *call.args[:1]]
        keys = self._in_sample if collator and self._in_sample else hop.keys
        yield from (hop._replace(node=part, keys=keys) for part in parts if part)

    def _returned(self, function: Statement, hop: Hop) -> Iterator[Hop]:
        for statement in function.body:
            match statement.node:
                case ast.Return(ast.expr() as value) | ast.Expr(ast.Yield(ast.expr() as value)):
                    yield hop._replace(statement=statement, node=value)


def keys_in(path: str) -> ItemPath:
    """Returns the keys that a field's path, such as `[1]['labels']`, is made of."""
    return tuple(int(key) if key.isdecimal() else key for key in re.findall(r"[^\[\]'.*]+", path))


def calls_among(hops: Iterable[Hop]) -> list[CallAt]:
    return [(hop.statement, hop.node) for hop in hops if isinstance(hop.node, ast.Call)]


def _path_to(name: str, target: ast.expr) -> tuple[int, ...] | None:
    """Returns the positions within `a, (b, c)` that lead to a name."""
    if isinstance(target, (ast.Tuple, ast.List)):
        paths = ((position, _path_to(name, part)) for position, part in enumerate(target.elts))
        return next(((position, *path) for position, path in paths if path is not None), None)
    return () if ast.unparse(target) == name else None


def _replaces_item(statement: Statement, name: str, key: ItemKey) -> bool:
    targets = statement.node.targets if isinstance(statement.node, ast.Assign) else []
    return any(ast.unparse(target) in (f"{name}[{key!r}]", f"{name}.{key}") for target in targets)
