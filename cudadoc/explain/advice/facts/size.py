"""Where the source sets the size that the value is too large for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ....program.objects import peek
from ....program.source.bindings import CallAt, Located
from ....program.source.document import Statement
from ....program.source.flow import Hop, calls_among
from ....program.source.nodes import argument, called, constant, last_name, variable_of
from .basic import BasicFacts
from .namespace import Layer

SIZE_NAME = re.compile(
    r"(?i)class|label|tags?|vocab|n_?tok|n_?words|^(n|num|nb)_|^n$|out(put)?_?(dim|size|ch|feat)|input_?(dim|size)"
    r"|max_?(len|seq|pos)|block_size|context|seq_len"
)
_CLASS_KEYWORDS = r"(n|num|nb)_?(class|classes|labels|tags)|classes|out_channels|out_features|out(put)?_(dim|size)"
_ROW_KEYWORDS = r"vocab_size|num_embeddings|n_positions|max_\w*positions?\w*|num_(class_embeds|nodes)"
_WIDTH = re.compile(r"(?i)hid|dim|width|feat|chan|emb|batch|^[dh]$")  # such a number sizes other things too
_MAX_DEPTH = 5


class Size(NamedTuple):
    """The expression to change, which is the furthest back that stands for this size alone."""

    statement: Statement
    node: ast.expr
    constructor: ast.Call  # of the layer or the model
    built_in: Statement
    added: int = 0  # to this expression, on its way to the constructor

    @property
    def code(self) -> str:
        return self.statement.code(self.node)

    @property
    def counts_distinct_values(self) -> bool:
        return bool(re.search(r"unique\(|len\(set\(", self.code)) and "max" not in self.code


def find_size(facts: BasicFacts) -> Size | None:
    for statement, call, node in _candidates(facts):
        value = facts.bindings.number(node, statement)
        if value in (None, facts.bound) and not _is_repeated(statement, node):
            place = _furthest_back(facts, Located(statement, node), call)
            if setting := _setting_behind(facts, place):
                added = facts.bound - facts.bindings.number(setting.node, setting.statement)
                return Size(*setting, call, statement, added)
            return Size(*place, call, statement)
    return None


def _candidates(facts: BasicFacts) -> Iterator[tuple[Statement, ast.Call, ast.expr]]:
    call, layer = facts.call, facts.limit.layer
    if call and isinstance(call.node, ast.Call) and called(call.node) == "one_hot":
        if count := argument(call.node, 1, "num_classes"):
            yield call.statement, call.node, count
        return
    if layer:
        yield from _constructors(facts, layer)
    is_class = facts.kind != "token"
    models = [layer.model.path] if layer else sorted(call.names) if call and not call.direct else []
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
        for target, value in _pairs(statement.node):
            if target is None:  # a function returns it
                makers = [] if named.parent else _model_makers(facts, name)
                fits = any(called(maker) == statement.site.function for _, maker in makers)
            else:
                inside = statement.owner_class
                fits = last_name(target) == name and (not inside or owner in (None, inside.name))
            calls = [each for each in ast.walk(value) if isinstance(each, ast.Call) and called(each) == kind]
            if fits and calls and (position == 1 or len(calls) == 1):
                last = max(calls, key=lambda call: (call.lineno, call.col_offset))
                if size := argument(last, position, "num_embeddings", "out_features", "out_channels"):
                    yield statement, last, size
                return


def _pairs(node: ast.stmt) -> list[tuple[ast.expr | None, ast.expr]]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign([target, *_], value):
            return [(target, value)]
        case ast.Return(ast.expr() as value):
            return [(None, value)]
    return []


def _model_makers(facts: BasicFacts, variable: str) -> list[CallAt]:
    """Lists the calls that built a model or its config, newest first."""
    return calls_among(facts.inputs_of(Hop(facts.call.statement, ast.Name(variable)))) if facts.call else []


def _furthest_back(facts: BasicFacts, place: Located, constructor: ast.Call) -> Located:
    for _ in range(_MAX_DEPTH):
        node = place.node
        if not isinstance(node, ast.Name) or _sizes_another_table(facts, place, constructor):
            break
        is_parameter = bool(place.statement.function_owning(node.id))
        is_width = _WIDTH.search(node.id) and not is_parameter and not SIZE_NAME.search(node.id)
        source = facts.bindings.only_source(node.id, place.statement)
        if is_width or not source or not hasattr(source.node, "lineno"):
            break
        place = source
    return place


def _sizes_another_table(facts: BasicFacts, place: Located, constructor: ast.Call) -> bool:
    """Says whether a name also sizes another embedding, which a change where it is set would change too."""
    nearby = (call for each, call in facts.bindings.calls if each.definition is place.statement.definition)
    others = (call for call in nearby if called(call) == called(constructor) == "Embedding" and call is not constructor)
    return any(last_name(argument(call, 0, "num_embeddings")) == last_name(place.node) for call in others)


def _setting_behind(facts: BasicFacts, place: Located) -> Located | None:
    """Returns the number in a dict or a config that `cfg["classes"]` or `cfg.classes + 1` reads."""
    match place.node:
        case ast.BinOp(item, ast.Add(), ast.Constant(int())) | item if isinstance(item, (ast.Subscript, ast.Attribute)):
            wanted = facts.bindings.number(item, place.statement)
            constants = [hop for hop in facts.flow_of(place.statement, item) if isinstance(hop.node, ast.Constant)]
            if len(constants) == 1 and not constants[0].keys and constant(constants[0].node) == wanted is not None:
                return Located(constants[0].statement, constants[0].node)  # type: ignore[arg-type]
    return None


def _is_repeated(statement: Statement, node: ast.expr) -> bool:
    """Says whether an expression lies in a loop or a comprehension, and so sizes many tables."""
    loops = (each for each in ast.walk(statement.node) if hasattr(each, "generators"))
    in_loop = any(isinstance(each.node, ast.For) and each.definition for each in statement.ancestors)
    return in_loop or any(node in ast.walk(loop) for loop in loops)
