"""Where the source sets the size that the value is too large for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ....program.objects import peek
from ....program.source.document import Statement
from .bindings import Located
from .flow import Flow, Hop
from .namespace import Layer
from .nodes import ancestors, argument, base_name, called, class_of, last_name, name_of

if TYPE_CHECKING:
    from . import Facts

SIZE_NAME = re.compile(
    r"(?i)class|label|tags?|vocab|n_?tok|n_?words|^(n|num|nb)_|^n$|out(put)?_?(dim|size|ch|feat)|input_?(dim|size)"
    r"|max_?(len|seq|pos)|block_size|context|seq_len"
)
_KEYWORDS = {
    "class": r"(n|num|nb)_?(class|classes|labels|tags)|classes|out_channels|out_features|out(put)?_(dim|size)",
    "row": r"vocab_size|num_embeddings|n_positions|max_\w*positions?\w*|num_(class_embeds|nodes)",
}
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


def find_size(facts: Facts) -> Size | None:
    for statement, call, node in _candidates(facts):
        value = facts.bindings.number(node, statement)
        if value in (None, facts.bound) and not _is_in_comprehension(statement, node):
            place = _furthest_back(facts, Located(statement, node), call)
            if setting := _setting_behind(facts, place):
                return Size(
                    *setting, call, statement, facts.bound - facts.bindings.number(setting.node, setting.statement)
                )
            return Size(*place, call, statement)
    return None


def _candidates(facts: Facts) -> Iterator[tuple[Statement, ast.Call, ast.expr]]:
    call, layer = facts.call, facts.limit and facts.limit.layer
    if call and isinstance(call.node, ast.Call) and called(call.node) == "one_hot":
        if count := argument(call.node, 1, "num_classes"):
            yield call.statement, call.node, count
        return
    if layer:
        yield from _constructors(facts, layer)
    is_class = facts.finding.valid.kind != "token"
    models = [layer.model.path] if layer else sorted(facts.names_in_call) if call and not call.direct else []
    for path in models:
        for statement, maker in _model_makers(facts, base_name(ast.parse(path, mode="eval").body)):
            for keyword in maker.keywords:
                if re.fullmatch(_KEYWORDS["class" if is_class else "row"], keyword.arg or ""):
                    is_known = facts.bindings.number(keyword.value, statement) is not None
                    if is_known or is_class:
                        yield statement, maker, keyword.value
            if called(maker).endswith("Predictor") and is_class and maker.args:
                yield statement, maker, maker.args[-1]


def _constructors(facts: Facts, layer: Layer) -> Iterator[tuple[Statement, ast.Call, ast.expr]]:
    """The calls that could have built this layer: those in the assignment to it, or to what holds it."""
    kind = peek.class_name(layer.module)
    position = 0 if kind.startswith("Embedding") else 1
    named = next(each for each in reversed(layer.lineage) if not each.path.endswith("]") or each.parent is None)
    name = re.split(r"\[", named.path.rpartition(".")[2])[0]
    owner = peek.class_name(named.parent.module) if named.parent else None
    for statement in facts.bindings.statements:
        node = statement.node
        is_built_by_function = isinstance(node, ast.Return) and named.parent is None
        if not isinstance(node, ast.Assign) and not is_built_by_function:
            continue
        for target, value in _pairs(node):
            inside = name_of(class_of(statement))
            if is_built_by_function:
                makers = _model_makers(facts, name)
                fits = any(called(maker) == name_of(statement.definition) for _, maker in makers)
            else:
                fits = last_name(target) == name and (not inside or owner in (None, inside))
            calls = [each for each in ast.walk(value) if isinstance(each, ast.Call) and called(each) == kind]
            calls.sort(key=lambda call: (call.lineno, call.col_offset))
            if fits and calls and (position == 1 or len(calls) == 1):
                if size := argument(calls[-1], position, "num_embeddings", "out_features", "out_channels"):
                    yield statement, calls[-1], size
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


def _model_makers(facts: Facts, variable: str) -> list[tuple[Statement, ast.Call]]:
    """The calls that built a model or its config, newest first."""
    at = facts.call.statement if facts.call else None
    hops = Flow(facts.bindings, wide=True).behind(Hop(at, ast.Name(variable))) if at else []
    return [(hop.statement, hop.node) for hop in hops if isinstance(hop.node, ast.Call)]


def _furthest_back(facts: Facts, place: Located, constructor: ast.Call) -> Located:
    for _ in range(_MAX_DEPTH):
        node = place.node
        if not isinstance(node, ast.Name) or _sizes_another_table(facts, place, constructor):
            break
        is_parameter = bool(facts.scope.owner(node.id, place.statement))
        source = facts.bindings.only_source(node.id, place.statement)
        if (
            not source
            or not hasattr(source.node, "lineno")
            or (_WIDTH.search(node.id) and not is_parameter and not SIZE_NAME.search(node.id))
        ):
            break
        place = source
    return place


def _sizes_another_table(facts: Facts, place: Located, constructor: ast.Call) -> bool:
    """Changing such a name where it is set would change that table too."""
    nearby = (call for each, call in facts.bindings.calls if each.definition is place.statement.definition)
    others = (call for call in nearby if called(call) == called(constructor) == "Embedding" and call is not constructor)
    return any(last_name(argument(call, 0, "num_embeddings")) == last_name(place.node) for call in others)


def _setting_behind(facts: Facts, place: Located) -> Located | None:
    """The number in a dict or a config that `cfg["classes"]` or `cfg.classes + 1` reads."""
    match place.node:
        case ast.BinOp(item, ast.Add(), ast.Constant(int())) | item if isinstance(item, (ast.Subscript, ast.Attribute)):
            wanted = facts.bindings.number(item, place.statement)
            constants = [hop for hop in facts.flow_of(place.statement, item) if isinstance(hop.node, ast.Constant)]
            if (
                len(constants) == 1
                and not constants[0].keys
                and getattr(constants[0].node, "value", None) == wanted is not None
            ):
                return Located(constants[0].statement, constants[0].node)  # type: ignore[arg-type]
    return None


def _is_in_comprehension(statement: Statement, node: ast.expr) -> bool:
    """One expression then sizes many tables."""
    loops = (
        each for each in ast.walk(statement.node) if isinstance(each, (ast.ListComp, ast.GeneratorExp, ast.DictComp))
    )
    in_loop = any(isinstance(each.node, ast.For) and each.definition for each in ancestors(statement))
    return in_loop or any(node in ast.walk(loop) for loop in loops)
