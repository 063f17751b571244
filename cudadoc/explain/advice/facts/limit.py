"""Finds the table, layer or tensor whose size is the bound, and the setting behind that size."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ....program.adapters import transformers
from ....program.objects import peek
from ....report import LimitSource
from .namespace import Layer, NamespaceIndex
from .nodes import argument, calls_in, last_name
from .role import POSITIONS, SEGMENTS

if TYPE_CHECKING:
    from . import Facts

_HEAD = re.compile(r"(?i)head|classif|fc|out|logit|score|pred|final|proj")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_DESCENT = 200


@dataclass
class Limit:
    source: LimitSource
    layer: Layer | None = None  # the embedding or the output layer
    configured: Layer | None = None  # the model whose `config` holds the size
    key: str | None = None  # the size's name in that config


def find_limit(facts: Facts, address: int | None) -> Limit | None:
    finding = facts.finding
    if finding.bound is None:
        return None
    if finding.call == "one_hot":
        return _one_hot(facts)
    if finding.valid.kind == "label":
        return _output_layer(facts, finding.bound)
    if len(finding.tensors) < 2 or finding.tensors[1].limit_dim is None:
        return None
    if finding.valid.kind == "token" and (found := _table(facts, finding.bound, address)):
        return found
    if _indexes_a_models_outputs(facts) and (found := _output_layer(facts, finding.bound)):
        return found
    return _tensor(facts, address)


def _indexes_a_models_outputs(facts: Facts) -> bool:
    """As in `q_net(states).gather(1, actions)`, where the index is a class in all but name."""
    call, table = facts.call, facts.finding.tensors[1]
    if not call or not call.other or len(table.shape) < 2 or table.limit_dim != len(table.shape) - 1:
        return False
    return any(
        isinstance(hop.node, ast.Call) and peek.is_a(facts.bindings.value(hop.node.func, hop.statement), nn.Module)
        for hop in facts.flow_of(call.statement, call.other)
    )


def tables_of_size(bound: int, variables: Mapping[str, object]) -> list[str]:
    """The settings of all embeddings and last layers of this size, for when only the bound is known."""
    index = NamespaceIndex(variables, set())
    found = {
        id(layer.module): f"{layer.path}.num_embeddings"
        for layer in reversed(index.layers)
        if peek.is_a(layer.module, nn.Embedding, nn.EmbeddingBag)
        and peek.integer(layer.module, "num_embeddings") == bound
    }
    for model in index.models:
        if (last := last_layer(model)) and (size := output_size(last.module)) and size[1] == bound:
            found.setdefault(id(last.module), f"{last.path}.{size[0]}")
    return sorted(found.values())


def mark_lookup(facts: Facts, limit: Limit) -> None:
    """Where Python gave no columns, marks the one of the line's several lookups that uses the failing table."""
    site, call = facts.finding.site, facts.call
    if site.columns or not limit.layer or not call or not call.direct or facts.finding.valid.kind != "token":
        return
    calls = calls_in(call.statement, re.escape(limit.layer.path.rpartition(".")[2]))
    if len(calls) == 1 and (start := site.code.find(code := call.statement.code(calls[0]))) >= 0:
        site.columns = [start, start + len(code)]
        call.node, call.bad = calls[0], argument(calls[0], 0, "input")


def output_size(module: object) -> tuple[str, int | None] | None:
    """The attribute's name, and the true size. Assigning to a linear layer's `out_features` does not change that."""
    if peek.is_a(module, nn.Linear):
        shape = peek.shape(peek.attribute(module, "weight")) if type(module) is nn.Linear else None
        return "out_features", shape[0] if shape else peek.integer(module, "out_features")
    return ("out_channels", peek.integer(module, "out_channels")) if peek.is_a(module, *_CONVOLUTIONS) else None


def _table(facts: Facts, bound: int, address: int | None) -> Limit | None:
    tables = [
        layer
        for layer in facts.namespace.layers
        if peek.is_a(layer.module, nn.Embedding, nn.EmbeddingBag)
        and peek.shape(peek.attribute(layer.module, "weight")) == facts.finding.tensors[1].shape
    ]
    same = [layer for layer in tables if address and peek.address(peek.attribute(layer.module, "weight")) == address]
    if not same:
        same_name = [layer for layer in tables if _is_called(layer, facts.table_name)]
        earlier = [layer for layer in tables if _is_earlier(layer, facts.finding.limit)]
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
    return _limit(layer, "num_embeddings", keys, bound - (peek.integer(layer.module, "offset") or 0), not same)


def _is_called(layer: Layer, callee: str) -> bool:
    return bool(callee) and f".{layer.path}".endswith("." + callee.removeprefix("self.").replace('"', "'"))


def _is_earlier(layer: Layer, earlier: LimitSource | None) -> bool:
    return earlier is not None and (earlier.variable, earlier.module) == _owner(layer)


def _output_layer(facts: Facts, bound: int) -> Limit | None:
    """The operator sees only the scores, so the layer that made them is known by its size and its place."""
    sized = [layer for layer in facts.namespace.layers if (size := output_size(layer.module)) and size[1] == bound]
    heads = []
    for model in {layer.model.path: layer.model for layer in sized}.values():
        named = [layer for layer in sized if layer.parent is model and _HEAD.search(layer.path.rpartition(".")[2])]
        last = last_layer(model)
        heads += [layer for layer in sized if last and layer.path == last.path] or named
    if not (layer := _choose(facts, heads)) or not (size := output_size(layer.module)):
        return None
    return _limit(layer, size[0], ["num_labels", "vocab_size"], bound, inferred=True)


def last_layer(model: Layer) -> Layer | None:
    stack = [model]
    for _ in range(_MAX_DESCENT):
        if not stack or output_size(stack[-1].module):
            return stack[-1] if stack else None
        stack += stack.pop().children
    return None


def _choose(facts: Facts, layers: list[Layer]) -> Layer | None:
    """The one that the code refers to, by its most useful name. None if that still leaves several."""
    for rank in sorted({facts.distance(layer.model.path) for layer in layers})[:1]:
        layers = [layer for layer in layers if facts.distance(layer.model.path) == rank]
    if len({id(peek.attribute(layer.module, "weight")) for layer in layers}) != 1:
        return None
    return min(layers, key=lambda layer: (layer.parent is None, len(layer.path)))


def _limit(layer: Layer, attribute: str, keys: list[str], size: int, inferred: bool) -> Limit:
    limit = Limit(LimitSource(*_owner(layer), f"{layer.path}.{attribute}", inferred), layer)
    for owner in layer.lineage:
        config = peek.attribute(owner.module, "config")
        if key := next(
            (key for key in keys if config is not None and transformers.config_size(config, key) == size), None
        ):
            limit.configured, limit.key, limit.source.setting = owner, key, f"{owner.path}.config.{key}"
            break
    return limit


def _owner(layer: Layer) -> tuple[str, str | None]:
    variable = layer.model.path
    within = layer.path.removeprefix(variable)
    return variable, within[1:] if within.startswith(".") else None


def _one_hot(facts: Facts) -> Limit | None:
    call = facts.call
    if call and call.direct and isinstance(call.node, ast.Call):
        count = argument(call.node, 1, "num_classes")
        if count is not None and last_name(count):
            return Limit(LimitSource(setting=call.statement.code(count)))
    return None


def _tensor(facts: Facts, address: int | None) -> Limit | None:
    """Temporary tensors reuse addresses, so a match is certain only for a name on the failing line, or a weight."""
    info, call = facts.finding.tensors[1], facts.call
    written = call.statement.code(call.other) if call and call.other else ""
    if written and call and call.other:
        tensor = facts.bindings.value(call.other, call.statement)
        if peek.shape(tensor) == info.shape and address in (None, peek.address(tensor)):
            return Limit(LimitSource(written, None, f"{written}.shape[{info.limit_dim}]", inferred=address is None))
    for layer, name, tensor in _weights(facts) if address else ():
        if peek.address(tensor) == address and peek.shape(tensor) == info.shape:
            return Limit(LimitSource(*_owner(layer), f"{layer.path}.{name}.shape[{info.limit_dim}]"))
    for path, tensor in facts.namespace.tensors if address else ():
        if peek.address(tensor) == address and peek.shape(tensor) == info.shape:
            return Limit(LimitSource(path, None, f"{path}.shape[{info.limit_dim}]", inferred=True))
    return None


def _weights(facts: Facts) -> Iterator[tuple[Layer, str, Any]]:
    for layer in facts.namespace.layers[: 2 * _MAX_DESCENT]:
        own = peek.attributes(layer.module)
        for store in (own.get("_buffers"), own.get("_parameters")):
            if store and peek.is_a(store, dict):
                yield from ((layer, name, each) for name, each in dict.items(store) if peek.is_a(each, torch.Tensor))
