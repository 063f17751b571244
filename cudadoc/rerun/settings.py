"""Finds the changes that cells made to imported packages, which no saved variable holds.

Examples are `Image.MAX_IMAGE_PIXELS = None`, `pd.set_option(...)` and `F.gelu = my_gelu`. An attribute is carried over
by its present value where that can be read, wherever it was assigned. A call is made again.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any

import torch

from ..program.objects import peek
from ..program.source.cell import Cell
from ..program.source.slicing import Program
from ..program.source.usage import reads_and_binds, usage
from ..support import torch_internals
from .job import Setting

_SETS = re.compile(
    r"(^|\.)((set|use|enable|disable|register)(_\w+|[A-Z]\w+)?|seterr|setrecursionlimit|add_safe_globals|pandas"
    r"|filterwarnings|simplefilter)$"
    r"|\.\w+\.(add|append|extend|insert|update)$"
)
# The worker has its own of these, or gets them with the saved state.
_NOT_CARRIED = re.compile(
    r"environ|seed|rng_state|set_state|start_method|sharing_strategy|set_default_(device|dtype|tensor_type)|grad_enabled"
    r"|^sys\.(std|path|modules|excepthook)|^matplotlib\.use"
)
_ABSENT = object()


def imports_of(history: list[Cell]) -> list[str]:
    """Lists the cells' import statements. Importing can patch or register things, as `import pillow_avif` does."""
    nodes = (node for cell in history for node in cell.tree.body)
    return list(dict.fromkeys(ast.unparse(node) for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))))


class Settings:
    """The settings that some cells made. `found` has them in order, and `values` has the variables that they read."""

    def __init__(self, history: list[Cell], variables: Mapping[str, Any]) -> None:
        self.found: list[Setting] = []
        self.values: dict[str, object] = {}
        self._variables, self._program = variables, Program(history)
        self._imports: dict[str, Setting] = {}  # by the name that each binds
        for statement in self._program.top_level:
            self._note_imports(statement.node)
            if statement.parent is None:
                for node in self._settings_in([statement.node], inside_function=False):
                    self._add(node)
        assignments = (each.node for cell in history for each in cell.statements if isinstance(each.node, ast.Assign))
        targets = {ast.unparse(target): target for node in assignments for target in node.targets}
        for number, target in enumerate(targets.values()):
            self._add_present_value(target, f"_present_value_{number}")

    @property
    def plain_values(self) -> dict[str, object]:
        """The values that can be kept from the failure until a replay, as they hold no memory and cannot change."""
        return {name: value for name, value in self.values.items() if type(value) in (bool, int, float, str, NoneType)}

    def _note_imports(self, node: ast.stmt) -> None:
        for name in reads_and_binds(node)[1]:
            self._imports.pop(name, None)
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                self._imports[alias.asname or package] = Setting(package, ast.unparse(ast.Import([alias])))
        elif isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                code = ast.unparse(ast.ImportFrom(node.module, [alias], 0))
                self._imports[alias.asname or alias.name] = Setting(node.module.partition(".")[0], code)

    def _settings_in(self, block: list[ast.stmt], inside_function: bool) -> Iterator[ast.stmt]:
        """Yields a block's settings, also under `if`, `try` and `with`, and in the user's functions that it calls."""
        for node in block:
            if self._import_changed_by(node):
                if not inside_function or reads_and_binds(node)[0] <= self._imports.keys():
                    yield node
            elif isinstance(node, (ast.Try, ast.With)):
                yield from self._settings_in(node.body, inside_function)
            elif isinstance(node, ast.If) and not inside_function:
                for test, branch in ((node.test, node.body), (ast.UnaryOp(ast.Not(), node.test), node.orelse)):
                    yield from (ast.If(test, [each], []) for each in self._settings_in(branch, inside_function))
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not inside_function:
                called = self._program.definitions.get(ast.unparse(node.value.func))
                if called and isinstance(called.node, ast.FunctionDef):
                    yield from self._settings_in(called.node.body, inside_function=True)

    def _import_changed_by(self, node: ast.stmt) -> Setting | None:
        if isinstance(node, ast.Assign) and len(node.targets) == 1 and not isinstance(node.targets[0], ast.Name):
            return self._import_behind(node.targets[0]) if reads_and_binds(node)[0] <= self._imports.keys() else None
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            return self._import_behind(call.func) if _SETS.search(ast.unparse(call.func)) else None
        return None

    def _import_behind(self, node: ast.expr) -> Setting | None:
        base = node
        while isinstance(base, (ast.Attribute, ast.Subscript)):
            base = base.value
        found = self._imports.get(base.id) if isinstance(base, ast.Name) else None
        return None if found is None or _NOT_CARRIED.search(ast.unparse(node)) else found

    def _add(self, node: ast.stmt) -> None:
        inner = node
        while isinstance(inner, ast.If):
            inner = inner.body[0]
        reads = usage([node]).reads
        self.values |= {name: self._variables[name] for name in reads - self._imports.keys() if name in self._variables}
        imports = [self._imports[name].code for name in sorted(reads & self._imports.keys())]
        if changed := self._import_changed_by(inner):
            self.found.append(Setting(changed.package, "\n".join([*imports, ast.unparse(node)])))

    def _add_present_value(self, target: ast.expr, name: str) -> None:
        if isinstance(target, ast.Name) or not (changed := self._import_behind(target)):
            return
        if (value := self._stored_value(target)) is not _ABSENT:
            self.values[name] = value
            self.found.append(Setting(changed.package, f"{changed.code}\n{ast.unparse(target)} = {name}"))

    def _stored_value(self, node: ast.expr) -> object:
        """Reads an expression's value without running any code, so a property has none."""
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _ABSENT)
        if isinstance(node, ast.Attribute):
            value = inspect.getattr_static(self._stored_value(node.value), node.attr, _ABSENT)
            return _ABSENT if hasattr(type(value), "__set__") else value
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner: Any = self._stored_value(node.value)
            return dict.get(owner, node.slice.value, _ABSENT) if peek.is_a(owner, dict) else _ABSENT
        return _ABSENT


def present_switches() -> list[Setting]:
    """Returns the switches that decide whether a bad value raises early. A library may have set them."""
    validates = getattr(torch.distributions.Distribution, torch_internals.VALIDATES_ARGUMENTS, True)
    found = [Setting("torch", f"import torch\ntorch.distributions.Distribution.set_default_validate_args({validates})")]
    if numpy := sys.modules.get("numpy"):
        found.append(Setting("numpy", f"import numpy\nnumpy.seterr(**{numpy.geterr()})"))
    return found
