"""Continues a trail back through the source of earlier statements. These steps are inferred, and are marked so."""

import ast
import functools
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from ...program.adapters import adapt, datasets, transformers
from ...program.objects import peek
from ...program.objects.walk import children, contents
from ...program.source.bindings import Bindings
from ...program.source.cell import Cell
from ...program.source.document import Statement
from ...program.source.flow import MAPPING_METHODS, Flow, Hop, ItemPath, keys_in
from ...program.source.nodes import constant, item_name, last_name, variable_of, written_target
from ...program.source.usage import changed_by, nodes_in
from ...report import Finding, Origin, Step
from ...support import torch_internals
from ..stored_numbers import MAX_LIST, NumberReader, is_array, is_data, table_columns
from .reach import reaches

_MAX_STEPS = 8
_MAX_NAMES_FOLLOWED = 200
_MAX_PARTS = 200
_READING = ("__getitem__", "__call__", "forward")  # as against a function given to `.map`, which ran earlier

# A global's name, the statement that reads it, and the items that lead to the value.
_GlobalRead = tuple[str, Statement, ItemPath]


def dataset_to_follow(origin: Origin) -> str | None:
    """Returns the variable from which a sample's trail leads back, unless the trail starts in a file or a transform."""
    is_from_file = any(sample.file_holds_value for sample in origin.shown_samples)
    is_computed = origin.made_by == "transform" and origin.made_at and origin.made_at.function in _READING
    has_start = origin.trail and (is_from_file or is_computed)
    return variable_of(origin.dataset) if origin.samples and origin.dataset and not has_start else None


def add_inferred_steps(finding: Finding, origin: Origin, holder: str | None, bindings: Bindings) -> None:
    """Puts the statements that made the value before the trail. `holder` is a variable that held the value."""
    if not bindings.program.top_level:
        return
    known = {finding.site.line_key, *(step.site.line_key for step in origin.trail)}
    found = {step.site.line_key: step for step in _Search(finding, origin, bindings).steps(holder)}
    trail = [*(step for line, step in reversed(found.items()) if line not in known), *origin.trail]
    half = _MAX_STEPS // 2
    origin.trail = trail if len(trail) <= _MAX_STEPS else [*trail[:half], *trail[-half:]]  # the ends tell the most


class _Search:
    """Goes from variable to variable. `Flow` says which ones a statement takes the value from."""

    def __init__(self, finding: Finding, origin: Origin, bindings: Bindings) -> None:
        self._finding, self._origin, self._bindings, self._program = finding, origin, bindings, bindings.program
        self._holders = _Holders(finding, bindings.variables)
        self._is_explained = False  # a statement has spelled the value out, so what others read does not matter

    def steps(self, holder: str | None) -> list[Step]:
        """Returns the steps, newest first."""
        at, waiting = self._start_from(holder) if holder else self._start_from_line()
        found: dict[Statement, list[Step]] = {}
        followed: set[tuple[Statement, str, ItemPath]] = set()
        while waiting and len(followed) < _MAX_NAMES_FOLLOWED:
            name, reader, keys = waiting.popleft()
            for statement in self._bindings.of_name(name, at if reader.definition else reader):
                if (statement, name, keys) in followed or self._writes_elsewhere(statement, name, keys):
                    continue
                followed.add((statement, name, keys))
                if (is_placed := reaches(statement, self._origin, self._holders.bad, self._bindings)) is False:
                    continue
                flow = Flow(self._bindings, wide=True, stops_at_globals=True)
                hops = flow.behind(*flow.written(statement, name, keys, "data"))
                found[statement] = found.get(statement) or self._steps_of(statement, name, keys, hops)
                if is_placed and not self._is_explained and self._spells_out(statement):
                    self._is_explained = True
                    self._origin.made_at = statement.site if self._origin.made_by == "data" else self._origin.made_at
                waiting += [] if self._is_explained else self._sources(statement, hops, is_guess=not holder)
        return [step for statement in reversed(self._program.before(at)) for step in found.get(statement, ())]

    def _start_from(self, holder: str) -> tuple[Statement, deque[_GlobalRead]]:
        failing, last = self._program.statement_at(self._finding.site), self._program.documents[-1]
        newest = (self._program.before(None) or self._program.top_level)[-1]
        at = failing if failing and not failing.definition else newest
        if isinstance(last, Cell) and holder not in last.usage.may_bind - last.usage.reads and not self._origin.samples:
            at = next(iter(last.statements), at)  # the variable held the value when that cell began
        field = self._origin.sample_field if holder == variable_of(self._origin.dataset or "") else None
        others = sorted(self._holders.sharing_storage(holder) - {holder})
        return at, deque([(holder, at, keys_in(field or "")), *((name, at, ()) for name in others)])

    def _start_from_line(self) -> tuple[Statement, deque[_GlobalRead]]:
        """Starts with what the oldest known line reads or, for a line in a function, what the failing cell reads."""
        trail, last = self._origin.trail, self._program.documents[-1]
        at = self._program.statement_at(trail[0].site if trail else self._finding.site)
        if at and not at.definition:
            written = changed_by(at.node) if isinstance(at.node, ast.Assign) else set()
            names = self._program.effects(at).reads - written
        else:
            at = next(iter(last.statements), self._program.top_level[-1])
            names = self._program.with_globals(last.usage.reads) if isinstance(last, Cell) else set()
        return at, deque((name, at, ()) for name in sorted(self._data_among(names)))

    def _sources(self, statement: Statement, hops: list[Hop], is_guess: bool) -> list[_GlobalRead]:
        """Lists the globals among the hops that could have supplied the value, or else all that a statement reads."""
        uses, reads = [], self._program.effects(statement).reads
        for hop in hops:
            node = hop.node.func if isinstance(hop.node, ast.Call) else hop.node  # a tokenizer is called
            is_read = isinstance(node, ast.Name) and node.id in self._program.effects(hop.statement).reads
            if is_read and not hop.statement.function_owning(name := last_name(node)):
                uses.append((name, hop.statement, hop.keys))
        if not self._data_among({use[0] for use in uses}) and not isinstance(statement.node, ast.Expr):
            uses = [(name, statement, ()) for name in sorted(reads)]
        rivals = reads if is_guess else set()  # the search may have started from an innocent variable
        data = self._data_among({use[0] for use in uses} | rivals)
        return [use for use in uses if use[0] in data]

    def _data_among(self, names: set[str]) -> set[str]:
        return self._holders.among(names - self._program.definitions.keys() - self._program.imported)

    def _writes_elsewhere(self, statement: Statement, name: str, keys: ItemPath) -> bool:
        """Says whether a statement writes another column or key of the variable, or spells out another number."""
        node, target = statement.node, written_target(statement.node)
        if not isinstance(target, (ast.Subscript, ast.Attribute)):
            return False
        is_number = isinstance(node, ast.Assign) and peek.is_number(peek.evaluate(node.value, {}))
        if self._holders.holds(name) and (self._is_explained or is_number):
            return not self._spells_out(statement)
        item = item_name(target)
        can_tell = self._holders.holds(name) or any(type(key) is str for key in keys)
        return bool(can_tell and item and item not in keys and self._holders.part_lacks_value(name, item))

    def _steps_of(self, statement: Statement, name: str, keys: ItemPath, hops: list[Hop]) -> list[Step]:
        """Returns a statement's step, and then those within the user's function that did its work."""
        is_change = name in self._program.effects(statement).changes
        note = f"changes `{name}`" if is_change else f"sets `{name}`"
        step = Step(statement.document.site(self._own_line(statement, keys)), note, inferred=True)
        if statement.calls(MAPPING_METHODS) and keys and type(keys[0]) is str:
            return self._steps_of_map(step, statement, name, [hop for hop in hops if hop.stage == "transform"])
        for call in statement.calls()[:1] if is_change else ():
            method = self._bindings.function_behind(call.func, statement)
            writes = [each for each in (method.body if method else ()) if "self" in changed_by(each.node)]
            return [step, *(Step(each.site, note, inferred=True) for each in writes[-1:])]
        return [step]

    def _steps_of_map(self, step: Step, statement: Statement, name: str, hops: list[Hop]) -> list[Step]:
        """Adds the lines of a function given to `.map` that make the field. A map that leaves it alone is no step."""
        making = [hop for hop in hops if not hop.keys and not isinstance(hop.node, (ast.Name, ast.stmt))]
        making += [hop for hop in hops if not hop.keys and isinstance(hop.node, ast.AugAssign)]
        if not making:  # a tokenizer returns its columns without naming them, so only a label's can be ruled out
            was_read = any(hop.statement is not statement or isinstance(hop.node, ast.Lambda) for hop in hops)
            return [] if was_read and self._finding.valid.kind == "label" else [step]
        inside = [hop for hop in making if hop.statement is not statement]
        spelling = [hop for hop in inside if self._spells(hop.node)]
        chosen = [*inside[:1], *spelling[:1]]
        sites = [hop.statement.document.site(hop.node.lineno, hop.statement.site.function) for hop in chosen]
        is_computed = spelling or (inside and isinstance(inside[0].node, (ast.BinOp, ast.AugAssign)))
        if is_computed and self._origin.made_by in ("data", "sample"):
            self._origin.made_by, self._origin.made_at = "transform", sites[-1]
        return [step, *(Step(site, f"computes that field of `{name}`", inferred=True) for site in sites)]

    def _own_line(self, statement: Statement, keys: ItemPath) -> int:
        """Returns a statement's line or, in a dict literal over several lines, that of the entry with the value."""
        literals = [node for node in nodes_in(statement.node) if isinstance(node, ast.Dict)]
        entries = [pair for each in literals for pair in zip(each.keys, each.values, strict=True)]
        spelled = [value for _, value in entries if not isinstance(value, ast.Dict) and self._spells(value)]
        by_key = [value for key, value in entries if type(constant(key)) is str and constant(key) in keys[-1:]]
        chosen = [value for value in by_key if value in spelled] or by_key or spelled
        return chosen[0].lineno if len(chosen) == 1 else statement.line

    def _spells_out(self, statement: Statement) -> bool:
        """Says whether a statement writes the bad value itself into a variable, as `labels[3] = 255` does."""
        match statement.node:
            case ast.Assign([ast.Subscript() | ast.Attribute()], value):
                return peek.evaluate(value, {}) in self._holders.bad
        return False

    def _spells(self, node: ast.AST) -> bool:
        """Says whether the bad value is written in an expression, other than as a subscript or a keyword's value."""
        if peek.is_number(number := peek.evaluate(node, {})):
            return number in self._holders.bad
        parts = [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
        return any(self._spells(part) for part in parts if not isinstance(part, (ast.keyword, ast.Compare)))


class _Holders:
    """Tells which of the user's variables hold the bad value, or could."""

    def __init__(self, finding: Finding, variables: Mapping[str, Any]) -> None:
        self.bad = [float(value) for value in finding.bad_values]
        self._is_label = finding.valid.kind == "label"
        self._variables, self._reader = variables, NumberReader(gpu_alive=False)
        self.holds = functools.cache(lambda name: self._reader.holds(variables.get(name), self.bad))

    def among(self, names: set[str]) -> set[str]:
        """Returns the names that could have supplied the value: all data, unless some is seen to hold the value."""
        variables = self._variables
        data = {name for name in names if name not in variables or is_data(variables[name])}
        if self._is_label:
            data = {name for name in data if not transformers.is_tokenizer(variables.get(name))}
        holding = set(filter(self.holds, data))
        return holding | {name for name in data if _is_opaque(variables.get(name))} if holding else data

    def part_lacks_value(self, name: str, item: str) -> bool:
        """Says whether a variable has this column, key or attribute, and the bad value is not in it."""
        value = self._variables.get(name)
        if item in adapt(value).column_names():
            return not self._reader.holds(table_columns(value, [item]), self.bad)
        parts = [part for step, part in children(value, MAX_LIST) if step in (f"[{item!r}]", f".{item}")]
        return any(not _is_opaque(part) and not self._reader.holds(part, self.bad) for part in parts)

    def sharing_storage(self, name: str) -> set[str]:
        """Returns the variables that share memory with this one, or with a part of it that holds the value."""
        value = self._variables.get(name)
        parts = (each for each in contents(value, {}, _MAX_PARTS) if _memory_of(each))
        own = {_memory_of(each) for each in parts if each is value or self._reader.holds(each, self.bad)}
        return {other for other, each in list(self._variables.items()) if _memory_of(each) in own and other[0] != "_"}


def _is_opaque(value: Any) -> bool:
    """Says whether a value is data that is not looked into from here."""
    return bool(value.is_cuda) if type(value) is torch.Tensor else datasets.is_dataset_or_splits(value)


def _memory_of(value: Any) -> int | None:
    """Returns the address at which the whole storage behind a tensor or an array starts."""
    if type(value) is torch.Tensor and torch_internals.has_storage(value) and not value.is_meta:
        return value.untyped_storage().data_ptr()
    return (_memory_of(value.base) or value.ctypes.data) if is_array(value) else None
