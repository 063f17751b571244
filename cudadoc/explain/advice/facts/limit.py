"""Finds the table, layer or tensor whose size is the bound, the setting behind that size, and where it is set."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from ....program.adapters import transformers
from ....program.namespace import Layer, NamespaceIndex
from ....program.objects import peek, walk
from ....program.source.bindings import CallAt, Located
from ....program.source.document import Statement
from ....program.source.flow import Hop, calls_among
from ....program.source.nodes import argument, assignments, called, constant, last_name, variable_of
from ....report import LimitSource
from .basic import BasicFacts, Limit

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_DESCENT = 200
# The keywords by which libraries' models take their sizes.
_CLASS_KEYWORDS = r"(n|num|nb)_?(class|classes|labels|tags)|classes|out_channels|out_features|out(put)?_(dim|size)"
_ROW_KEYWORDS = r"vocab_size|num_embeddings|n_positions|max_\w*positions?\w*|num_(class_embeds|nodes)"
_MAX_DEPTH = 5


def find_limit(facts: BasicFacts, address: int | None) -> Limit | None:
    finding = facts.finding
    if finding.bound is None or finding.call == "one_hot":
        count = _class_count(facts)
        return Limit(LimitSource(setting=ast.unparse(count))) if count and last_name(count) else None
    if facts.kind == "label":
        return _output_layer(facts, finding.bound)
    if len(finding.tensors) < 2 or finding.tensors[1].limit_dim is None:
        return None
    if facts.kind == "token" and (found := _table(facts, finding.bound, address)):
        return found
    if _indexes_a_models_outputs(facts) and (found := _output_layer(facts, finding.bound)):
        return found
    return _tensor(facts, address)


def _class_count(facts: BasicFacts) -> ast.expr | None:
    node = facts.call.invocation
    return argument(node, 1, "num_classes") if node and called(node) == "one_hot" else None


def _indexes_a_models_outputs(facts: BasicFacts) -> bool:
    """Says whether the index is a class in all but name, as in `q_net(states).gather(1, actions)`."""
    is_last = facts.indexed.limit_dim == len(facts.indexed.shape) - 1 > 0
    return is_last and any(hop.calls_module(facts.bindings) for hop in facts.flow_of_table)


def tables_of_size(bound: int, variables: Mapping[str, object]) -> list[str]:
    """Lists the settings of all embeddings and last layers of this size, for when only the bound is known."""
    index = NamespaceIndex(variables, set())
    tables = [layer for layer in index.embeddings if peek.integer(layer.module, "num_embeddings") == bound]
    heads = [last for last in map(last_layer, index.models) if last and output_size(last.module) == bound]
    by_module = {id(layer.module): layer for layer in reversed([*tables, *heads])}
    return sorted(f"{layer.path}.{_size_name(layer.module)}" for layer in by_module.values())


def mark_lookup(facts: BasicFacts) -> None:
    """Where Python gave no columns, marks the one of the line's several lookups that uses the failing table."""
    site, call, limit = facts.finding.site, facts.call, facts.limit
    if site.columns or not limit.layer or not call.direct or facts.kind != "token":
        return
    calls = call.statement.calls(re.escape(limit.layer.path.rpartition(".")[2]))
    if len(calls) == 1 and (start := site.code.find(code := call.statement.code(calls[0]))) >= 0:
        site.columns = [start, start + len(code)]
        call.node, call.bad = calls[0], argument(calls[0], 0, "input")


def output_size(module: object) -> int:
    """Returns a layer's true number of outputs, which assigning to `out_features` does not change. 0 if it has none."""
    if type(module) is nn.Linear and (shape := peek.shape(peek.attribute(module, "weight"))):
        return shape[0]
    return (peek.integer(module, _size_name(module)) or 0) if peek.is_a(module, nn.Linear, *_CONVOLUTIONS) else 0


def _size_name(module: object) -> str:
    if peek.is_a(module, nn.Embedding, nn.EmbeddingBag):
        return "num_embeddings"
    return "out_features" if peek.is_a(module, nn.Linear) else "out_channels"


def _table(facts: BasicFacts, bound: int, address: int | None) -> Limit | None:
    shape = facts.indexed.shape
    tables = [each for each in facts.namespace.embeddings if peek.shape(peek.attribute(each.module, "weight")) == shape]
    same = [layer for layer in tables if address and peek.address(peek.attribute(layer.module, "weight")) == address]
    if not (layer := _choose(facts, same or tables)):
        return None
    is_position = transformers.POSITION_WORDS.search(facts.library_code)
    keys = [*([] if is_position else ["vocab_size", "block_size"]), *transformers.POSITION_SETTINGS]
    keys = ["type_vocab_size"] if transformers.TOKEN_TYPE_WORDS.search(facts.library_code) else keys
    return _limit(layer, keys, bound - (peek.integer(layer.module, "offset") or 0), not same)


def _output_layer(facts: BasicFacts, bound: int) -> Limit | None:
    """Finds the layer that made the scores by its size and its place, since the operator sees only the scores."""
    sized = [layer for layer in facts.namespace.layers if output_size(layer.module) == bound > 0]
    heads = []
    for model in {layer.model.path: layer.model for layer in sized}.values():
        direct = [layer for layer in sized if layer.parent is model]
        last = last_layer(model)
        heads += [layer for layer in sized if last and layer.path == last.path] or direct
    scorers = {id(facts.bindings.value(call.func, statement)) for statement, call in calls_among(facts.flow_of_table)}
    ends = (last_layer(layer) for layer in facts.namespace.layers if id(layer.module) in scorers)
    layer = _choose(facts, [each for each in ends if each in sized] or heads)  # a model may end in a copy, as for EMA
    return _limit(layer, ["num_labels", "vocab_size"], bound, inferred=True) if layer else None


def last_layer(model: Layer) -> Layer | None:
    stack = [model]
    for _ in range(_MAX_DESCENT):
        if not stack or output_size(stack[-1].module):
            return stack[-1] if stack else None
        stack += stack.pop().children
    return None


def _choose(facts: BasicFacts, layers: list[Layer]) -> Layer | None:
    """Returns the layer that the code refers to, by its most useful name. None if that still leaves several."""
    for rank in sorted({facts.distance(layer.model.path) for layer in layers})[:1]:
        layers = [layer for layer in layers if facts.distance(layer.model.path) == rank]
    if len({id(peek.attribute(layer.module, "weight")) for layer in layers}) != 1:
        return None
    return min(layers, key=lambda layer: (layer.parent is None, len(layer.path)))


def _limit(layer: Layer, keys: list[str], size: int, inferred: bool) -> Limit:
    for owner in layer.lineage:
        config = peek.attribute(owner.module, "config")
        for key in keys if config is not None else ():
            if transformers.config_size(config, key) == size:
                return Limit(LimitSource(*_owner(layer), f"{owner.path}.config.{key}", inferred), layer, owner, key)
    return Limit(LimitSource(*_owner(layer), f"{layer.path}.{_size_name(layer.module)}", inferred), layer)


def _owner(layer: Layer) -> tuple[str, str | None]:
    variable = layer.model.path
    within = layer.path.removeprefix(variable)
    return variable, within[1:] if within.startswith(".") else None


def _tensor(facts: BasicFacts, address: int | None) -> Limit | None:
    """Finds the indexed tensor. Addresses are reused, so only a name on the failing line or a weight is certain."""
    info, call = facts.indexed, facts.call

    def fits(tensor: object) -> bool:
        return peek.shape(tensor) == info.shape and address in (None, peek.address(tensor))

    if call.other and fits(facts.value(call.other)):
        written = call.statement.code(call.other)
        return Limit(LimitSource(written, None, f"{written}.shape[{info.limit_dim}]", inferred=address is None))
    for layer in facts.namespace.layers[: 2 * _MAX_DESCENT] if address else ():
        for step, part in walk.children(layer.module, _MAX_DESCENT):
            if fits(part):
                return Limit(LimitSource(*_owner(layer), f"{layer.path}{step}.shape[{info.limit_dim}]"))
    for path, tensor in facts.namespace.tensors if address else ():
        if fits(tensor):
            return Limit(LimitSource(path, None, f"{path}.shape[{info.limit_dim}]", inferred=True))
    return None


class Size(NamedTuple):
    """An expression that stands for the bound, and that a fix can change."""

    statement: Statement
    node: ast.expr
    constructor: ast.Call  # of the layer or the model
    built_in: Statement
    added: int = 0  # to this expression, on its way to the constructor

    @property
    def code(self) -> str:
        return self.statement.code(self.node)


def find_sizes(facts: BasicFacts) -> list[Size]:
    """Lists the furthest expression back that stands for this size alone, and then the constructor's own argument."""
    for statement, call, node in _candidates(facts):
        value = facts.bindings.number(node, statement)
        if value in (None, facts.bound) and not statement.repeats(node):
            nearest = Size(statement, node, call, statement)
            place = _furthest_back(facts, Located(statement, node), call)
            if setting := _setting_behind(facts, place):
                added = facts.bound - facts.bindings.number(setting.node, setting.statement)
                return [Size(*setting, call, statement, added), nearest]
            return list(dict.fromkeys([Size(*place, call, statement), nearest]))
    return []


def _candidates(facts: BasicFacts) -> Iterator[tuple[Statement, ast.Call, ast.expr]]:
    call, layer = facts.call, facts.limit.layer
    if call.invocation and (count := _class_count(facts)):
        yield call.statement, call.invocation, count
    if layer:
        yield from _constructors(facts, layer)
    is_class = facts.kind != "token"
    models = [layer.model.path] if layer else sorted(call.names) if not call.direct else []
    for path in models:
        for statement, maker in _model_makers(facts, variable_of(path)):
            for keyword in maker.keywords:
                is_size = re.fullmatch(_CLASS_KEYWORDS if is_class else _ROW_KEYWORDS, keyword.arg or "")
                if is_size and (is_class or facts.bindings.number(keyword.value, statement) is not None):
                    yield statement, maker, keyword.value
            if called(maker).endswith("Predictor") and is_class and maker.args:
                yield statement, maker, maker.args[-1]


def _constructors(facts: BasicFacts, layer: Layer) -> Iterator[tuple[Statement, ast.Call, ast.expr]]:
    """Yields the calls that could have built this layer: those in the assignment to it, or to what holds it."""
    kind = peek.class_name(layer.module)
    position = 0 if kind.startswith("Embedding") else 1
    named = next(each for each in reversed(layer.lineage) if not each.path.endswith("]") or each.parent is None)
    name = re.split(r"\[", named.path.rpartition(".")[2])[0]
    owner = peek.class_name(named.parent.module) if named.parent else None
    for statement, _ in facts.bindings.calls_to(kind):
        node, inside = statement.node, statement.owner_class
        values = [value for target, value in assignments(node) if last_name(target) == name]
        if isinstance(node, ast.Return) and node.value and not named.parent:
            makers = [called(maker) for _, maker in _model_makers(facts, name)]
            values = [node.value] if statement.site.function in makers else []
        elif inside and owner not in (None, inside.name):
            continue
        for value in values:
            calls = [each for each in ast.walk(value) if isinstance(each, ast.Call) and called(each) == kind]
            if calls and (position == 1 or len(calls) == 1):
                last = max(calls, key=lambda call: (call.lineno, call.col_offset))
                if size := argument(last, position, "num_embeddings", "out_features", "out_channels"):
                    yield statement, last, size
                return


def _model_makers(facts: BasicFacts, variable: str) -> list[CallAt]:
    """Lists the calls that built a model or its config, newest first."""
    return calls_among(facts.inputs_of(Hop(facts.call.statement, ast.Name(variable))))


def _furthest_back(facts: BasicFacts, place: Located, constructor: ast.Call) -> Located:
    for _ in range(_MAX_DEPTH):
        is_own = isinstance(place.node, ast.Name) and not _sizes_something_else(facts, place, constructor)
        source = facts.bindings.only_source(last_name(place.node), place.statement) if is_own else None
        if not source or not hasattr(source.node, "lineno"):
            break
        place = source
    return place


def _sizes_something_else(facts: BasicFacts, place: Located, constructor: ast.Call) -> bool:
    """Says whether a name is also a layer's width, or the size of another embedding. Those must not change with it."""
    for statement, call in facts.bindings.calls_to(r"Linear|Conv\w+|Embedding"):
        is_table = called(call) == "Embedding"
        is_other_table = is_table and called(constructor) == "Embedding" and call is not constructor
        others = call.args[:2] if is_other_table else call.args[1:2] if is_table else call.args[:1]
        if statement.definition is place.statement.definition and last_name(place.node) in map(last_name, others):
            return True
    return False


def _setting_behind(facts: BasicFacts, place: Located) -> Located | None:
    """Returns the number in a dict or a config that `cfg["classes"]` or `cfg.classes + 1` reads."""
    match place.node:
        case ast.BinOp(item, ast.Add(), ast.Constant(int())) | item if isinstance(item, (ast.Subscript, ast.Attribute)):
            wanted = facts.bindings.number(item, place.statement)
            constants = [hop for hop in facts.flow_of(place.statement, item) if isinstance(hop.node, ast.Constant)]
            if len(constants) == 1 and not constants[0].keys and constant(constants[0].node) == wanted is not None:
                return Located(constants[0].statement, constants[0].node)  # type: ignore[arg-type]
    return None
