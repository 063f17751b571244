"""Finds the table, layer or tensor whose size is the bound, and the setting behind that size."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from torch import nn

from ....program.adapters import transformers
from ....program.objects import peek, walk
from ....program.source.nodes import argument, last_name
from ....report import LimitSource
from .basic import BasicFacts, Limit
from .names import POSITIONS, SEGMENTS
from .namespace import Layer, NamespaceIndex

_HEAD = re.compile(r"(?i)head|classif|fc|out|logit|score|pred|final|proj")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_DESCENT = 200


def find_limit(facts: BasicFacts, address: int | None) -> Limit | None:
    finding = facts.finding
    if finding.bound is None:
        return None
    if finding.call == "one_hot":
        call = facts.call and facts.call.direct_call
        count = argument(call, 1, "num_classes") if call else None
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


def _indexes_a_models_outputs(facts: BasicFacts) -> bool:
    """Says whether the index is a class in all but name, as in `q_net(states).gather(1, actions)`."""
    table = facts.finding.tensors[1]
    return table.limit_dim == len(table.shape) - 1 > 0 and any(map(facts.calls_module, facts.flow_of_table))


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
    if site.columns or not limit.layer or not call or not call.direct or facts.kind != "token":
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
    shape = facts.finding.tensors[1].shape
    tables = [each for each in facts.namespace.embeddings if peek.shape(peek.attribute(each.module, "weight")) == shape]
    same = [layer for layer in tables if address and peek.address(peek.attribute(layer.module, "weight")) == address]
    if not same:
        callee, known = "." + facts.table_name.removeprefix("self.").replace('"', "'"), facts.finding.limit
        same_name = [layer for layer in tables if f".{layer.path}".endswith(callee)]
        earlier = [layer for layer in tables if known and (known.variable, known.module) == _owner(layer)]
        tables = earlier or same_name or ([] if facts.table_name.startswith("self.") else tables)
    if not (layer := _choose(facts, same or tables)):
        return None
    name = layer.path.removeprefix(layer.model.path) or layer.path
    if SEGMENTS.search(name):
        keys = ["type_vocab_size"]
    elif POSITIONS.search(name.rpartition(".")[2]):
        keys = [*transformers.POSITION_SETTINGS, "block_size"]
    else:
        keys = ["vocab_size"]
    return _limit(layer, keys, bound - (peek.integer(layer.module, "offset") or 0), not same)


def _output_layer(facts: BasicFacts, bound: int) -> Limit | None:
    """Finds the layer that made the scores by its size and its place, since the operator sees only the scores."""
    sized = [layer for layer in facts.namespace.layers if output_size(layer.module) == bound > 0]
    heads = []
    for model in {layer.model.path: layer.model for layer in sized}.values():
        named = [layer for layer in sized if layer.parent is model and _HEAD.search(layer.path.rpartition(".")[2])]
        last = last_layer(model)
        heads += [layer for layer in sized if last and layer.path == last.path] or named
    layer = _choose(facts, heads)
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
    info, call = facts.finding.tensors[1], facts.call

    def fits(tensor: object) -> bool:
        return peek.shape(tensor) == info.shape and address in (None, peek.address(tensor))

    if call and call.other and fits(facts.bindings.value(call.other, call.statement)):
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
