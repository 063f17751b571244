"""Continues a trail back through the source of earlier statements. These steps are inferred, and are marked so."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...program.source.cell import Cell
from ...program.source.document import Statement
from ...program.source.slicing import Program, backward_slice
from ...program.source.usage import DEFINITIONS, changed_by, reads_and_binds
from ...report import Finding, Origin, Site, Step
from . import mapped
from .holders import Holders

MAX_STEPS = 8  # of a trail

_READING = ("__getitem__", "__call__", "forward")  # as against a function given to `.map`, which ran earlier


def variable_of(expression: str) -> str:
    return re.split(r"[.\[]", expression)[0]


def dataset_to_follow(origin: Origin) -> str | None:
    """The variable from which a sample's trail leads further back, unless it starts in a file or a transform."""
    is_from_file = any(sample.file_holds_value for sample in origin.shown_samples)
    is_computed = origin.made_by == "transform" and origin.made_at and origin.made_at.function in _READING
    has_start = origin.trail and (is_from_file or is_computed)
    return variable_of(origin.dataset) if origin.samples and origin.dataset and not has_start else None


def statements_run(program: Program, finding: Finding, with_rest_of_loop: bool = False) -> list[Statement]:
    """The top-level statements before the failing one. Where that is in a function, they all count."""
    failing = _statement_at(program, finding.site)
    if failing is None or failing.definition:
        return program.top_level
    outermost = failing
    while outermost.parent:
        outermost = outermost.parent
    end = (outermost.node.end_lineno or 0) if with_rest_of_loop else failing.line - 1
    return [each for each in program.top_level if each.document is not failing.document or each.line <= end]


def _statement_at(program: Program, site: Site) -> Statement | None:
    for document in reversed(program.documents):
        here = document.site(site.line)
        if (here.cell, here.file, here.code) == (site.cell, site.file, site.code):
            return document.statement_at(site.line)
    return None


def add_inferred_steps(finding: Finding, holders: list[str], program: Program, variables: Mapping[str, Any]) -> None:
    """`holders` held the value. Without any, the oldest known line gives the names to follow."""
    origin = finding.origin = finding.origin or Origin()
    if not program.documents:
        return
    walk = _Walk(finding, origin, program, variables)
    wanted, statements = walk.start_from(holders[0]) if holders else walk.start_from_line()
    known = {(site.cell, site.file, site.line) for site in (finding.site, *(step.site for step in origin.trail))}
    steps = []
    for step in walk.steps(wanted, statements):
        if (place := (step.site.cell, step.site.file, step.site.line)) not in known:
            known.add(place)
            steps.append(step)
    seen = origin.trail
    if len(steps) + len(seen) > MAX_STEPS:  # the ends tell the most
        seen = seen if len(seen) <= 3 else [*seen[:2], seen[-1]]
        room = MAX_STEPS - len(seen)
        steps = steps if len(steps) <= room else [*steps[: room // 2], *steps[room // 2 - room :]]
    origin.trail = [*reversed(steps), *seen]


class _Walk:
    def __init__(self, finding: Finding, origin: Origin, program: Program, variables: Mapping[str, Any]) -> None:
        self._finding, self._origin, self._program = finding, origin, program
        self._holders = Holders(finding, variables)
        self._field_keys = set(re.findall(r"'([^']+)'", origin.sample_field or "")[-1:])
        self._keys = set(self._field_keys)  # the columns and keys that the value is known to pass through
        self._is_explained = False  # a statement has spelled the value out, so what else it read does not matter
        self._is_left_out = False

    def start_from(self, holder: str) -> tuple[set[str], list[Statement]]:
        statements, failing = statements_run(self._program, self._finding), self._program.documents[-1]
        wanted = {holder} | self._holders.sharing_storage(holder)
        is_made_there = not isinstance(failing, Cell) or holder in failing.usage.may_bind - failing.usage.reads
        if not is_made_there and not self._origin.samples:  # it held the value when that cell began
            statements = [statement for statement in statements if statement.document is not failing]
        return wanted, statements

    def start_from_line(self) -> tuple[set[str], list[Statement]]:
        program, trail = self._program, self._origin.trail
        start = _statement_at(program, trail[0].site if trail else self._finding.site)
        if start and not start.definition:
            targets = changed_by(start.node) if isinstance(start.node, ast.Assign) else set()
            return self._among(reads_and_binds(start.node)[0] - targets), program.before(start)
        failing = program.documents[-1]
        reads = failing.usage.reads if isinstance(failing, Cell) else set()
        return self._among(reads), [statement for statement in program.top_level if statement.document is not failing]

    def steps(self, wanted: set[str], statements: list[Statement]) -> Iterator[Step]:
        """Newest first."""
        statements = [
            each for each in statements if not isinstance(each.node, (*DEFINITIONS, ast.Import, ast.ImportFrom))
        ]
        for statement, touched in backward_slice(wanted, statements, self._program.effects, self._follow):
            changed = self._program.changes(statement.node) & touched
            name = min(changed or touched)
            self._is_left_out = bool(changed) and self._writes_elsewhere(statement, name)
            inside = None if self._is_left_out else self._inside_functions(statement, name)
            if inside is None:
                continue
            site = statement.document.site(self._own_line(statement))
            yield Step(site, f"changes `{name}`" if changed else f"sets `{name}`", inferred=True)
            yield from inside
            if changed:
                yield from self._inside_method(statement, name)
                if self._origin.made_by == "data" and not self._is_explained and self._is_spelled_out(statement):
                    self._origin.made_at = site

    def _follow(self, statement: Statement, touched: set[str]) -> Iterable[str]:
        node = statement.node
        changed = self._program.changes(node) & touched
        self._is_explained |= bool(changed) and self._is_spelled_out(statement)
        if self._is_left_out or self._is_explained or (changed and isinstance(node, ast.Expr)):
            return ()
        source = _source_of(node, touched)
        self._keys |= _texts_in(source or node)
        return self._among(reads_and_binds(ast.Expr(source) if source else node)[0] - changed)

    def _among(self, names: set[str]) -> set[str]:
        return self._holders.among(
            self._program.with_globals(names) - self._program.definitions.keys() - self._program.imported
        )

    def _is_spelled_out(self, statement: Statement) -> bool:
        """Whether it writes the bad value itself, as `labels[3] = 255` does."""
        return isinstance(statement.node, ast.Assign) and self._holders.is_bad_number(_number(statement.node.value))

    def _writes_elsewhere(self, statement: Statement, name: str) -> bool:
        """Whether it writes another column or key, or spells out another number."""
        node = statement.node
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if not isinstance(target, (ast.Subscript, ast.Attribute)) or not self._holders.holds(name):
            return False
        if self._is_explained:
            return not self._is_spelled_out(statement)
        if isinstance(node, ast.Assign) and (number := _number(node.value)) is not None:
            return not self._holders.is_bad_number(number)
        written = self._holders.keys_of(name, _texts_in(target) | {getattr(target, "attr", "")})
        return bool(written) and not any(written.values()) and not written.keys() & self._keys

    def _own_line(self, statement: Statement) -> int:
        """In a dict literal over several lines, the entry that holds the value."""
        entries = [(key, value) for key, value in mapped.entries_in(statement.node) if not isinstance(value, ast.Dict)]
        spelled = [value for _, value in entries if self._spells(value)]
        by_key = [value for key, value in entries if key in self._field_keys]
        chosen = [value for value in by_key if value in spelled] or by_key or spelled
        return chosen[0].lineno if len(chosen) == 1 else statement.line

    def _spells(self, node: ast.AST) -> bool:
        """Whether the bad value is written in it, other than as a subscript or a keyword's value."""
        if (number := _number(node)) is not None:
            return self._holders.is_bad_number(number)
        parts = [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
        return any(self._spells(part) for part in parts if not isinstance(part, (ast.keyword, ast.Compare, ast.stmt)))

    def _inside_functions(self, statement: Statement, name: str) -> list[Step] | None:
        """The steps within the functions that it gives to `.map`, newest first. None if they leave the field alone."""
        given = mapped.functions_given(statement)
        defined = [found for node in given if (found := self._program.definitions.get(getattr(node, "id", "")))]
        steps: list[Step] = []
        for function in defined:
            if making := mapped.making_of(self._field_keys, function, self._program, self._spells):
                steps += [Step(site, f"computes that field of `{name}`", inferred=True) for site in making.sites]
                self._keys |= _texts_in(function.node)
                if making.computes and self._origin.made_by in ("data", "sample"):
                    self._origin.made_by, self._origin.made_at = "transform", making.sites[-1]
        # A tokenizer returns its columns without naming them, so only a label's column can be ruled out.
        are_all_seen = len(given) == len(defined) + sum(isinstance(node, ast.Lambda) for node in given) > 0
        can_tell = are_all_seen and self._field_keys and self._finding.valid.kind == "label"
        named = set().union(*(_texts_in(each.node) for each in (statement, *defined)))
        return None if can_tell and not named & self._keys and not self._program.changes(statement.node) else steps

    def _inside_method(self, call: Statement, name: str) -> Iterator[Step]:
        """If the statement calls a method that the user defined: that method's last write to its object."""
        method = getattr(getattr(getattr(call.node, "value", None), "func", None), "attr", None)
        for document in reversed(self._program.documents):
            body = [
                each
                for each in document.statements
                if each.definition and each.definition.definition and each.site.function == method
            ]
            if writes := [each for each in body if "self" in changed_by(each.node)]:
                yield Step(writes[-1].site, f"changes `{name}`", inferred=True)
                return


def _source_of(node: ast.stmt, touched: set[str]) -> ast.expr | None:
    """What an assignment gives these names. Of `x, y = a, b`, that is one element."""
    if not isinstance(node, (ast.Assign, ast.AugAssign)):
        return None
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple) and len(target.elts) == len(node.value.elts):
        pairs = zip(target.elts, node.value.elts, strict=True)
        return ast.Tuple([value for name, value in pairs if getattr(name, "id", None) in {*touched, None}], ast.Load())
    return node.value


def _texts_in(node: ast.AST) -> set[str]:
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and type(part.value) is str}


def _number(node: ast.AST | None) -> float | None:
    if (
        isinstance(node, ast.UnaryOp)
        and isinstance(node.op, ast.USub)
        and (number := _number(node.operand)) is not None
    ):
        return -number
    return float(node.value) if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)) else None
