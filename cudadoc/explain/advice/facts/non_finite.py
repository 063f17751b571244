"""Where NaN or inf already lies: in the inputs, in the weights, or after an operation that can make it."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ....program.adapters import adapt, pandas
from ....program.objects import peek
from ....program.source import frames
from ....program.source.document import Statement
from .. import thresholds
from .bindings import Located
from .flow import Flow, Hop
from .nodes import ancestors, argument, bare, called, calls_in, last_name

if TYPE_CHECKING:
    from . import Facts

_MAX_PARAMETERS = 400
_MAX_INPUTS = 40
_TEMPERATURE = re.compile(r"(?i)temp(erature)?|tau|T")
_RISKY = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acos", "asin", "exp", "pow", "std", "var"}


@dataclass
class Input:
    """A variable that holds NaN, and that no model made."""

    name: str
    statement: Statement | None  # where it was set
    operation: Located | None  # the division or function there that can give NaN from finite numbers
    columns: list[str]  # of a DataFrame
    is_computed: bool = False  # by arithmetic, and not just loaded
    share: float = 0  # of the rows of the worst column
    mapping: Statement | None = None  # a `.map`, which gives NaN for a key that it lacks


class NonFinite:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.first = facts.origin.first_non_finite
        self.first_statement = frames.statement_at(self.first.site) if self.first else None

    @cached_property
    def flow(self) -> list[Hop]:
        """Everything that the bad argument is computed from."""
        return self._facts.flow_of_call

    @cached_property
    def statements(self) -> list[Statement]:
        first = [self.first_statement] if self.first_statement else []
        return list(dict.fromkeys([*first, *(hop.statement for hop in self.flow)]))

    @cached_property
    def _parameters(self) -> list[tuple[str, Any]]:
        """Those of the models that the value comes from."""
        facts = self._facts
        used = {
            id(facts.bindings.value(hop.node.func, hop.statement))
            for hop in self.flow
            if isinstance(hop.node, ast.Call)
        }
        used |= {
            id(facts.bindings.value(hop.node, hop.statement)) for hop in self.flow if isinstance(hop.node, ast.Name)
        }
        found: dict[int, tuple[str, Any]] = {}
        for layer in facts.namespace.layers:
            if facts.distance(layer.model.path) < math.inf or any(id(each.module) in used for each in layer.lineage):
                own = peek.attributes(layer.module).get("_parameters") or {}
                for name, parameter in dict.items(own):
                    if parameter is not None:
                        found.setdefault(id(parameter), (f"{layer.path}.{name}", parameter))
        return list(found.values())[:_MAX_PARAMETERS]

    @cached_property
    def bad_parameters(self) -> list[str]:
        known = self._facts.origin.non_finite_parameters
        return known or [path for path, value in self._parameters if self._facts.reader.has_non_finite(value)]

    @cached_property
    def half_model(self) -> str | None:
        halves = (path for path, value in self._parameters if type(value) is nn.Parameter and value.dtype == torch.half)
        return next((re.split(r"\W", path)[0] for path in halves), None)

    @cached_property
    def optimizer_step(self) -> Statement | None:
        site = self._facts.origin.parameters_changed_at
        steps = [
            statement
            for statement, call in self._facts.bindings.calls
            if called(call) == "step" and re.search(r"(?i)opt|scaler", ast.unparse(call))
        ]
        return (site and frames.statement_at(site)) or next(iter(steps), None)

    @cached_property
    def bad_input(self) -> Input | None:
        """The earliest one. Where the weights are bad, what they were trained on counts too."""
        facts, hops = self._facts, self.flow
        if self.bad_parameters:
            losses = [Hop(each, call.func) for each, call in facts.bindings.calls if called(call) == "backward"]
            losses = [hop._replace(node=hop.node.value) for hop in losses if isinstance(hop.node, ast.Attribute)]
            hops = [*hops, *Flow(facts.bindings, wide=True).behind(*losses[:1])]
        found = None
        seen: set[int] = set()
        for hop in hops:
            value = facts.bindings.value(hop.node, hop.statement) if isinstance(hop.node, ast.Name) else None
            if value is None or id(value) in seen or len(seen) == _MAX_INPUTS or not isinstance(hop.node, ast.Name):
                continue
            seen.add(id(value))
            is_table = pandas.is_table(value) and not pandas.is_series(value) and (found or facts.is_cast_nan)
            if is_table and (table := self._table_with_gaps(hop, hop.node.id, value, hops)):
                return table
            if facts.reader.has_non_finite(value) and not self._comes_from_a_model(hop):
                statement = facts.bindings.definition(hop.node.id, hop.statement)
                operation = self._risky_operation(hop) if statement else None
                is_computed = any(
                    isinstance(each.node, ast.BinOp) for each in Flow(facts.bindings, wide=True).behind(hop)
                )
                found = Input(hop.node.id, operation.statement if operation else statement, operation, [], is_computed)
        return found

    def _table_with_gaps(self, start: Hop, name: str, frame: Any, hops: list[Hop]) -> Input | None:
        """Only the columns that the code picks count, if it picks any."""
        bindings, table = self._facts.bindings, adapt(frame)
        stored = {name: table.column(name) for name in table.column_names() if type(name) is str}
        is_missing = {name: column != column for name, column in stored.items() if column is not None}
        gaps = {name: float(flags.mean()) for name, flags in is_missing.items() if flags.any()}
        picked = {key for hop in hops for key in hop.keys}
        for hop in hops:
            if isinstance(hop.node, ast.Subscript):
                listed = bindings.value(hop.node.slice, hop.statement)
                spelled = [getattr(each, "value", None) for each in getattr(hop.node.slice, "elts", ())]
                picked.update(each for each in (listed if type(listed) is list else spelled) if type(each) is str)
        takes_the_rest = any(called(hop.node) == "drop" for hop in hops)
        columns = [each for each in gaps if each in picked] or (
            list(gaps) if takes_the_rest or not picked & set(frame.columns) else []
        )
        if not columns:
            return None
        share = max(gaps[each] for each in columns)
        made = Flow(bindings).behind(start._replace(keys=(columns[0],)))
        mapping = next((hop.statement for hop in made if called(hop.node) == "map"), None)
        operation = self._risky_operation(start) if share == 1 else None
        return Input(name, bindings.definition(name, start.statement), operation, columns, False, share, mapping)

    def _comes_from_a_model(self, start: Hop) -> bool:
        """A softmax counts as one: what it gives is a result, and not an input."""
        bindings = self._facts.bindings
        for hop in Flow(bindings, wide=True).behind(start):
            if "softmax" in called(hop.node):
                return True
            if isinstance(hop.node, ast.Call) and peek.is_a(bindings.value(hop.node.func, hop.statement), nn.Module):
                return True
        return False

    def _risky_operation(self, start: Hop) -> Located | None:
        for hop in Flow(self._facts.bindings, wide=True).behind(start):
            if is_risky(hop.node) and isinstance(hop.node, ast.expr):
                return Located(hop.statement, hop.node)
        return None

    @cached_property
    def unscaled_input(self) -> tuple[str, float] | None:
        """The name and the largest magnitude of what a model is given, if that is large."""
        facts, found = self._facts, []
        for hop in self.flow:
            call = hop.node
            if (
                isinstance(call, ast.Call)
                and call.args
                and peek.is_a(facts.bindings.value(call.func, hop.statement), nn.Module)
            ):
                given = bare(call.args[0])
                tensor = facts.bindings.value(given, hop.statement)
                if facts.reader.has_non_finite(tensor) is False and peek.is_a(tensor, torch.Tensor):
                    found.append(
                        (hop.statement.code(given), max(abs(float(end)) for end in torch.aminmax(tensor.detach())))
                    )
        return next((each for each in found if each[1] >= thresholds.UNSCALED), None)

    @cached_property
    def temperature(self) -> tuple[Located, float | None] | None:
        """The divisor of the scores, or the setting of `generate`, and its value."""
        bindings = self._facts.bindings
        for hop in self.flow:
            node, given = hop.node, None
            if isinstance(node, (ast.BinOp, ast.AugAssign)) and isinstance(node.op, ast.Div):
                divisor = node.right if isinstance(node, ast.BinOp) else node.value
                given = divisor if _TEMPERATURE.fullmatch(last_name(divisor)) else None
            if given:
                return Located(hop.statement, given), bindings.number(given, hop.statement)
        call = self._facts.call
        if call and isinstance(call.node, ast.Call) and (given := argument(call.node, None, "temperature")):
            return Located(call.statement, given), bindings.number(given, call.statement)
        return None


def is_risky(node: ast.AST) -> bool:
    """Whether it can give NaN or inf from finite numbers."""
    is_division = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
    return (is_division and not isinstance(getattr(node, "right", None), ast.Constant)) or called(node) in _RISKY


def float16_autocast(facts: Facts, statements: list[Statement]) -> Statement | None:
    """The `with autocast` around one of these statements or their callers, if it computes in float16."""
    for statement in [*statements, *facts.scope.running]:
        for header in ancestors(statement):
            if is_float16_autocast(header):
                return header
    return None


def is_float16_autocast(statement: Statement) -> bool:
    is_autocast = isinstance(statement.node, ast.With) and calls_in(statement, "autocast")
    return bool(is_autocast) and not re.search(r"bfloat16|enabled=False|float32|.cpu.\)", statement.text)
