"""Which cells or statements a name's value depends on, judged from the source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...report import Site
from . import frames, history
from .cell import Cell
from .document import Document, Statement
from .usage import DEFINITIONS, changed_by, nodes_in, reads_and_binds, statements_in, usage

Step = TypeVar("Step")


@dataclass
class Effects:
    """What running a cell or a statement does to names."""

    reads: set[str]
    may_bind: set[str]
    binds: set[str]  # for certain, so that what the name held before no longer matters
    changes: set[str]  # in place
    always: bool = False  # it belongs in every slice, as a cell that sets a seed does


def backward_slice(
    names: Iterable[str],
    steps: Sequence[Step],
    effects: Callable[[Step], Effects],
    follow: Callable[[Step, set[str]], Iterable[str]] | None = None,
) -> Iterator[tuple[Step, set[str]]]:
    """The steps that these names depend on, newest first, each with the wanted names that it binds or changes.

    What such a step reads is wanted in turn. `follow`, given the same pair, can choose other names instead.
    """
    wanted = set(names)
    for step in reversed(steps):
        found = effects(step)
        touched = (found.may_bind | found.changes) & wanted
        if touched or found.always:
            yield step, touched
            wanted -= found.binds
            wanted.update(follow(step, touched) if follow else found.reads)


class Program:
    """The user's cells or files, oldest first."""

    def __init__(self, documents: Iterable[Document]) -> None:
        self.documents = list(documents)
        self.top_level = [each for document in self.documents for each in document.statements if not each.definition]
        self.definitions = {each.node.name: each for each in self.top_level if isinstance(each.node, DEFINITIONS)}
        imports = (each.node for each in self.top_level if isinstance(each.node, (ast.Import, ast.ImportFrom)))
        self.imported = {name for node in imports for name in reads_and_binds(node)[1]}

    @classmethod
    def around(cls, site: Site) -> Program:
        """The cells that this process has run, and the site's own file if it is in one."""
        own = frames.document_of(site) if site.file else None
        newest = set(map(id, history.by_filename.values()))
        return cls([*(cell for cell in history.runs if id(cell) in newest), *filter(None, [own])])

    def behind(
        self,
        names: Iterable[str],
        at: Statement | None = None,
        follow: Callable[[Statement, set[str]], Iterable[str]] | None = None,
    ) -> Iterator[tuple[Statement, set[str]]]:
        """The backward slice of these names over statements, as they are just before `at`, or else at the end."""
        steps = self.before(at) if at else self.top_level
        scope = at.definition.node if at and at.definition else None
        if not isinstance(scope, (ast.FunctionDef, ast.AsyncFunctionDef)):
            return backward_slice(names, steps, self.effects, follow)
        local = {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
        local |= usage(scope.body).may_bind

        def in_scope(statement: Statement) -> Effects:
            """A global is not the function's variable of the same name. Parameters are not followed to callers."""
            found, hidden = self.effects(statement), set() if statement.definition else local
            return Effects(found.reads, found.may_bind - hidden, found.binds - hidden, found.changes - hidden)

        return backward_slice(names, steps, in_scope, follow)

    def before(self, statement: Statement) -> list[Statement]:
        """What can have run before it. A function may be called at any time, so all top-level statements count."""
        scope, own = statement.definition, statement.document.statements
        earlier = [each for each in own[: own.index(statement)] if each.definition is scope]
        if scope:
            return [*self.top_level, *earlier]
        return self.top_level[: self.top_level.index(statement)] if statement in self.top_level else earlier

    def effects(self, statement: Statement) -> Effects:
        """Of a loop or a branch, only the header counts."""
        reads, binds = reads_and_binds(statement.node)
        changes = self.changes(statement.node) - self.imported
        certain = statement.parent is statement.definition  # one inside a branch may not have run
        return Effects(self.with_globals(reads), binds, binds - changes if certain else set(), changes)

    def cell_effects(self, cell: Cell) -> Effects:
        used = cell.usage
        changes = {name for node in statements_in(cell.tree.body) for name in self.changes(node)} - self.imported
        binds = set() if cell.failed else used.binds - {"*"}
        return Effects(self.with_globals(used.reads) - (binds - used.reads), set(used.may_bind), binds, changes)

    def changes(self, node: ast.stmt) -> set[str]:
        """What a statement changes in place, also through the user's own functions that it calls."""
        changes = changed_by(node)
        for call in (each for each in nodes_in(node) if isinstance(each, ast.Call)):
            definition = self.definitions.get(getattr(call.func, "id", ""))
            if definition and isinstance(called := definition.node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                body = list(statements_in(called.body))
                inside = {name for each in body for name in changed_by(each)}
                changes |= inside & reads_and_binds(called)[0]
                changes.update(name for each in body if isinstance(each, ast.Global) for name in each.names)
                if inside & {argument.arg for argument in called.args.args}:
                    changes.update(each.id for each in call.args if isinstance(each, ast.Name))
        return changes

    def with_globals(self, names: Collection[str]) -> set[str]:
        """A function reads its globals when it is called, and they may have been bound after it was defined."""
        found, waiting = set(names), list(names)
        while waiting:
            if definition := self.definitions.get(waiting.pop()):
                new = reads_and_binds(definition.node)[0] - found
                found |= new
                waiting += new
        return found
