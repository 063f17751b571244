"""Finds parameters that already hold NaN or inf, and the line that last changed them."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...program.objects.peek import is_a
from ...program.objects.walk import children, contents
from ...program.source import frames
from ...program.source.document import Statement
from ...program.source.slicing import Program
from ...program.source.usage import nodes_in, reads_and_binds
from ...report import Finding, Origin
from ..samples.link import is_cast_of_non_finite
from .inference import statements_run, variable_of

_MAX_NAMED = 8
_MAX_WALKED = 20_000
_LEAVES_VALUES = re.compile(r"zero_grad|eval|to|cuda|cpu|requires_grad_|register_\w+|backward|freeze|unfreeze")


def add_non_finite(finding: Finding, origin: Origin, variables: Mapping[str, Any], alive: bool) -> None:
    """Looks at the models that the failing cell uses. `alive` says that the GPU can be read."""
    if not (
        {"nan", "inf", "-inf"} & set(finding.bad_values) or origin.from_non_finite or is_cast_of_non_finite(finding)
    ):
        return
    program = Program.around(finding.site)
    nodes = [node for document in program.documents[-1:] for node in ast.walk(document.tree)]
    used = program.with_globals({node.id for node in nodes if isinstance(node, ast.Name)})
    seen: set[int] = set()
    roots = sorted(used & variables.keys(), key=lambda name: (not is_a(variables[name], torch.nn.Module), name))
    parameters = (found for name in roots for found in _parameters(name, variables[name], seen))
    wrong = (name for name, parameter in parameters if (alive or parameter.is_cpu) and _is_non_finite(parameter))
    origin.non_finite_parameters = list(itertools.islice(wrong, _MAX_NAMED))


def _parameters(path: str, value: Any, seen: set[int], depth: int = 1) -> Iterator[tuple[str, Tensor]]:
    """`depth` is how many objects that are not modules, such as an agent or a Trainer, may lie on the way."""
    if id(value) in seen:
        return
    if is_a(value, torch.nn.Parameter):
        seen.add(id(value))
        yield path, value
    elif is_a(value, torch.nn.Module) or (depth and not is_a(value, Tensor)):
        is_module = is_a(value, torch.nn.Module)
        seen.update([id(value)] if is_module else [])
        for step, part in children(value, _MAX_WALKED if is_module else 200):
            yield from _parameters(path + step, part, seen, 0 if is_module else depth - 1)


def _is_non_finite(parameter: Tensor) -> bool:
    if type(parameter) is not torch.nn.Parameter or not parameter.is_floating_point() or parameter.is_meta:
        return False
    try:
        return bool(parameter.numel()) and not parameter.detach().max().item() < math.inf
    except (RuntimeError, TypeError):  # 8-bit floats and the like
        return False


def add_last_change(finding: Finding, origin: Origin, program: Program, variables: Mapping[str, Any]) -> None:
    if not origin.non_finite_parameters or origin.parameters_changed_at:
        return
    model = variable_of(origin.non_finite_parameters[0])
    own = {id(parameter) for _, parameter in _parameters(model, variables.get(model), set())}
    has_repeated = bool(finding.runs)
    statements = statements_run(program, finding, with_rest_of_loop=has_repeated)
    if not has_repeated and (failing := frames.statement_at(finding.site)) and failing.definition:
        statements = [statement for statement in statements if statement.document is not program.documents[-1]]
    holds: dict[str, bool] = {}
    for statement in reversed(statements):
        if model in reads_and_binds(statement.node)[1] - reads_and_binds(statement.node)[0]:
            origin.parameters_changed_at = statement.site
            return
        for name in _may_change(statement, program) & variables.keys():
            if name not in holds:
                holds[name] = any(id(part) in own for part in contents(variables[name], {}, _MAX_WALKED))
            if holds[name] and "Scheduler" not in "".join(base.__name__ for base in type(variables[name]).__mro__):
                origin.parameters_changed_at = statement.site
                return


def _may_change(statement: Statement, program: Program) -> set[str]:
    """The variables whose tensors it may write: `model.eval()` writes none, and `scaler.step(optimizer)` does."""
    names = program.changes(statement.node)
    for call in (node for node in nodes_in(statement.node) if isinstance(node, ast.Call)):
        method = getattr(call.func, "attr", "")
        owner = getattr(getattr(call.func, "value", None), "id", "")
        is_mode = method == "train" and "trainer" not in owner.lower() and not call.keywords
        if is_mode or _LEAVES_VALUES.fullmatch(method) or method.startswith("clip_grad"):
            return set()
        if method in ("step", "fit"):
            names |= {argument.id for argument in call.args if isinstance(argument, ast.Name)}
    return names
