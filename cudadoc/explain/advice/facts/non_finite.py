"""Where NaN or inf already lies: in the inputs, in the weights, or after an operation that can make it."""

import ast
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ....program.adapters import pandas
from ....program.source import frames
from ....program.source.document import Statement
from ....program.source.flow import Flow, Hop
from ....program.source.nodes import called, constant, variable_of
from ...origin import weights
from ...stored_numbers import table_columns
from .basic import BasicFacts

_MAX_INPUTS = 40
_RISKY = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acos", "asin", "exp", "pow", "std", "var"}


@dataclass
class NonFiniteInput:
    """A variable that holds NaN, and that no model made."""

    name: str
    statement: Statement | None  # where it was set
    operation: Hop | None  # the division or function on its way that can give NaN from finite numbers
    is_computed: bool = False  # by arithmetic, and not just loaded
    columns: list[str] = field(default_factory=list)  # of a DataFrame
    share: float = 0  # of the rows of the worst column
    mapping: Statement | None = None  # a `.map`, which gives NaN for a key that it lacks


class NonFinite:
    def __init__(self, facts: BasicFacts) -> None:
        self._facts, self.first = facts, facts.origin.first_non_finite
        self.operator = (self.first.op or "").partition("::")[2].strip("_") if self.first else ""
        statements = [
            frames.statement_at(self.first.site) if self.first else None,
            *(hop.statement for hop in facts.inputs),
        ]
        self.statements = list(dict.fromkeys(filter(None, statements)))
        # With the frames, this also sees the models that only a function holds.
        used = {hop.node.id for hop in facts.inputs if isinstance(hop.node, ast.Name)}
        models = (each for each in facts.namespace.models if variable_of(each.path) in {*used, *facts.distances})
        self.parameters = parameters = weights.parameters_of(each[:2] for each in models)
        self.bad_parameters = facts.origin.non_finite_parameters or weights.non_finite_among(parameters, facts.reader)
        halves = (path for path, each in parameters.items() if type(each) is nn.Parameter and each.dtype == torch.half)
        self.half_model = next(map(variable_of, halves), None)

    def is_float16(self, statements: list[Statement]) -> bool:
        """Says whether the statements or their callers run under float16 autocast, or the bad argument is float16."""
        return self._facts.dtype == "float16" or bool(float16_autocast([*statements, *self._facts.running]))

    @cached_property
    def bad_input(self) -> NonFiniteInput | None:
        """Returns the earliest input that holds NaN. If the weights are bad, their training data counts too."""
        facts, hops, found = self._facts, self._facts.inputs, None
        for step, call in facts.bindings.calls_to("backward")[:1] if self.bad_parameters else ():
            hops = [*hops, *facts.inputs_of(Hop(step, getattr(call.func, "value", call.func)))]
        seen: set[int] = set()
        for hop in hops:
            value = facts.bindings.value(hop.node, hop.statement) if isinstance(hop.node, ast.Name) else None
            if value is None or id(value) in seen or len(seen) == _MAX_INPUTS:
                continue
            name = ast.unparse(hop.node)
            if hop.statement.function_owning(name) and id(value) in map(id, facts.variables.values()):
                continue  # its global name comes further back
            seen.add(id(value))
            is_table = pandas.is_table(value) and not pandas.is_series(value) and (found or facts.may_be_cast_nan)
            if is_table and (table := self._table_with_gaps(hop, name, value, hops)):
                return table
            sources = facts.inputs_of(hop) if facts.reader.has_non_finite(value) else []
            # What a softmax or a model gives is a result, and not an input.
            is_result = any("softmax" in called(each.node) or each.calls_module(facts.bindings) for each in sources)
            if sources and not is_result:
                statement = facts.bindings.definition(name, hop.statement)
                operation = next(iter(risky_among(sources)), None) if statement else None
                is_computed = any(isinstance(each.node, ast.BinOp) for each in sources)
                found = NonFiniteInput(name, operation.statement if operation else statement, operation, is_computed)
        return found

    def _table_with_gaps(self, start: Hop, name: str, frame: Any, hops: list[Hop]) -> NonFiniteInput | None:
        """Finds the missing values in a DataFrame. Only the columns that the code picks count, if it picks any."""
        bindings = self._facts.bindings
        is_missing = {key: column != column for key, column in table_columns(frame).items() if type(key) is str}
        gaps = {key: float(flags.mean()) for key, flags in is_missing.items() if flags.any()}
        picked = {key for hop in hops for key in hop.keys}
        for hop in hops:
            if isinstance(hop.node, ast.Subscript):
                listed = bindings.value(hop.node.slice, hop.statement)
                spelled = map(constant, getattr(hop.node.slice, "elts", ()))
                picked.update(each for each in (listed if type(listed) is list else spelled) if type(each) is str)
        takes_the_rest = any(called(hop.node) == "drop" for hop in hops) or not picked & set(frame.columns)
        columns = [each for each in gaps if each in picked] or (list(gaps) if takes_the_rest else [])
        if not columns:
            return None
        share = max(gaps[each] for each in columns)
        made = Flow(bindings).behind(start._replace(keys=(columns[0],)))
        mapping = next((hop.statement for hop in made if called(hop.node) == "map"), None)
        operation = next(iter(risky_among(self._facts.inputs_of(start))), None) if share == 1 else None
        made_at = bindings.definition(name, start.statement)
        return NonFiniteInput(name, made_at, operation, False, columns, share, mapping)


def risky_among(hops: list[Hop]) -> list[Hop]:
    """Lists the hops that can give NaN or inf from finite numbers."""

    def is_division(node: ast.AST) -> bool:
        return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and not isinstance(node.right, ast.Constant)

    return [hop for hop in hops if is_division(hop.node) or called(hop.node) in _RISKY]


def float16_autocast(statements: list[Statement]) -> Statement | None:
    """Returns the `with autocast` around one of these statements, if it computes in float16."""
    for header in (each for statement in statements for each in statement.ancestors):
        is_autocast = isinstance(header.node, ast.With) and header.calls("autocast")
        if is_autocast and not re.search(r"bfloat16|enabled=False|float32|.cpu.\)", header.text):
            return header
    return None
