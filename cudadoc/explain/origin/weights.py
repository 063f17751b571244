"""The one search for parameters that already hold NaN or inf, and for the line that last changed them."""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ...program.objects.peek import is_a, lineage
from ...program.objects.walk import Held, children, contents, nearest_first
from ...program.source.bindings import Bindings, documents_around
from ...program.source.document import Statement
from ...program.source.nodes import last_name, receiver, variable_of
from ...program.source.usage import changed_by
from ...report import Finding, Origin
from ...snapshot.loading import is_stand_in
from ..samples.link import is_cast_of_non_finite
from ..stored_numbers import NumberReader

_MAX_NAMED = 8
_MAX_PARTS = 400
_MAX_WALKED = 20_000
_LEAVES_VALUES = r"zero_grad|eval|to|cuda|cpu|requires_grad_|register_\w+|backward|freeze|unfreeze|clip_grad\w*"


def add_non_finite(finding: Finding, origin: Origin, variables: Mapping[str, Any], alive: bool) -> None:
    """Names the bad parameters of the models that the failing cell or file uses. `alive` says the GPU can be read."""
    is_non_finite = any(isinstance(value, str) for value in finding.bad_values)
    if is_non_finite or origin.from_non_finite or is_cast_of_non_finite(finding):
        program = Bindings(documents_around(finding.site), variables).program
        nodes = (node for document in program.current for node in ast.walk(document.tree))
        used = program.with_globals({node.id for node in nodes if isinstance(node, ast.Name)}) & variables.keys()
        origin.non_finite_parameters = non_finite_in(used, variables, alive)


def non_finite_in(names: Iterable[str], variables: Mapping[str, Any], alive: bool) -> list[str]:
    """Names the first few parameters within these variables that hold NaN or inf, through a model where one has it."""
    names = sorted(names, key=lambda name: (not is_a(variables[name], nn.Module), name))
    return non_finite_among(parameters_of((name, variables[name]) for name in names), NumberReader(alive))


def parameters_of(holders: Iterable[Held]) -> dict[str, Tensor]:
    """Returns the parameters of these models, or of agents and trainers that hold models, by their paths."""
    found = nearest_first(holders, _layers_and_parameters, _MAX_WALKED)
    return {path: value for path, value, _ in found if is_a(value, nn.Parameter)}


def _layers_and_parameters(value: Any) -> list[Held]:
    return [each for each in children(value, _MAX_PARTS) if is_a(each[1], nn.Module, nn.Parameter)]


def non_finite_among(parameters: dict[str, Tensor], reader: NumberReader) -> list[str]:
    """Names the first few parameters that hold NaN or inf."""
    paths = (path for path, each in parameters.items() if not is_stand_in(each) and reader.has_non_finite(each))
    return list(itertools.islice(paths, _MAX_NAMED))


def add_last_change(finding: Finding, origin: Origin, bindings: Bindings) -> None:
    """Notes the last statement that could have changed the bad parameters, or else the one that built their model."""
    if not origin.non_finite_parameters or origin.parameters_changed_at:
        return
    model = variable_of(origin.non_finite_parameters[0])
    own = set(map(id, parameters_of([(model, bindings.variables.get(model))]).values()))

    def holds_weights(name: str, at: Statement) -> bool:
        value = bindings.value(ast.Name(name), at)
        if value is None:  # a function's own optimizer is known only by its name
            return any(re.search(r"(?i)opt|scaler", ast.unparse(call)) for call in at.calls("step"))
        is_scheduler = any("Scheduler" in kind for _, kind, _ in lineage(type(value)))
        return not is_scheduler and any(id(part) in own for part in contents(value, {}, _MAX_WALKED))

    for statement in _statements_run(finding, bindings):
        effects = bindings.program.effects(statement)
        builds_model = not statement.definition and model in effects.may_bind - effects.reads
        if builds_model or any(holds_weights(name, statement) for name in _may_change(statement)):
            origin.parameters_changed_at = statement.site
            return


def _statements_run(finding: Finding, bindings: Bindings) -> Iterator[Statement]:
    """Yields the statements before the failure, newest first, with those in the user's functions that they call."""
    program = bindings.program
    failing = program.statement_at(finding.site)
    for document in reversed(program.documents):
        statements = [each for each in document.statements if not each.definition]
        if failing and failing in statements:  # the rest of its loop may have run, but nothing below that
            statements = [each for each in statements if each.line <= (failing.ancestors[-1].node.end_lineno or 0)]
        statements = list(_with_callees(statements, bindings, set()))
        if failing and failing in statements and document in program.current and not finding.runs:
            statements = statements[: statements.index(failing)]
        yield from reversed(statements)


def _with_callees(statements: list[Statement], bindings: Bindings, entered: set[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        for call in statement.calls():
            if (function := bindings.function_behind(call.func, statement)) and function not in entered:
                entered.add(function)
                yield from _with_callees(function.body, bindings, entered)


def _may_change(statement: Statement) -> set[str]:
    """Returns the names whose tensors a statement may write: none for `model.eval()`, both for `scaler.step(opt)`."""
    plain = (call for call in statement.calls("train") if not call.keywords)
    if statement.calls(_LEAVES_VALUES) or any("trainer" not in last_name(receiver(call)).lower() for call in plain):
        return set()
    given = (each for call in statement.calls("step|fit") for each in call.args)
    return changed_by(statement.node) | {each.id for each in given if isinstance(each, ast.Name)}
