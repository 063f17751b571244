"""What a cell will do with the present variables when it runs again, judged from its source."""

import ast
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from ..objects import holdings, peek
from ..objects.holdings import Part, kind
from .actions import Action
from .cell import Cell
from .history import is_run_of
from .nodes import assignments, bare, base_name, called
from .slicing import Program
from .usage import DEFINITIONS, reads_and_binds, statements_in, usage

_TRAINS = re.compile(r"step|fit.*|fine_tune")
_SIZES = re.compile(r"[-\w.\[\]]+\.(\w+_(features|channels|size|dim)|config)\b")  # such as model.fc.in_features


class Intent:
    def __init__(self, cell: Cell, history: list[Cell], variables: Mapping[str, Any]) -> None:
        self._cell, self._history, self._variables = cell, history, variables
        self._program = Program([*history, cell])
        self.mentioned = self.reached(cell.usage.reads | cell.usage.may_bind)
        definitions = [each.node for name, each in self._program.definitions.items() if name in self.mentioned]
        self._nodes = [node for root in (cell.tree, *definitions) for node in ast.walk(root)]
        self.calls = set(map(called, self._nodes))
        models = set(filter(self._is_model, self.mentioned))  # an optimizer has their old parameters, whatever is done
        self.used = sorted(self.reached(cell.usage.reads) - set(self._renewed()) | models)
        runs_trainer = "train" in self.calls and any(holdings.is_trainer(variables.get(name)) for name in self.used)
        self.trains = runs_trainer or any(map(_TRAINS.fullmatch, self.calls))

    def replaces_before(self, holder: str) -> Iterator[str]:
        """Yields the variables and layers that new lines of the cell replace before it comes to this variable."""
        tries = [run for run in self._history if run.failed and is_run_of(run, self._cell)]
        ran = {ast.dump(each) for run in tries[-1:] for each in run.tree.body}
        body = (each for each in self._cell.tree.body if not isinstance(each, DEFINITIONS))
        for node in takewhile(lambda each: holder not in self.reached(usage([each]).reads), body):
            for target, value in assignments(node) if ast.dump(node) not in ran else ():
                words = re.findall(r"\w+", _SIZES.sub("", ast.unparse(value)))
                own = self._program.definitions.get(called(value))
                may_keep_it = base_name(target) in words and (self._is_model(base_name(target)) or own is not None)
                if isinstance(bare(value), (ast.Call, ast.BinOp, ast.ListComp)) and not may_keep_it:
                    yield ast.unparse(target)

    def stepped(self, name: str) -> list[Part]:
        """Lists the schedules in a variable that have run on, unless a good run may have taken those steps."""
        found = [part for part in holdings.parts(name, self._variables.get(name)) if holdings.steps_ahead(part.value)]
        for run in reversed([*self._history, self._cell]) if found else ():
            statements = (each for each in run.statements if not each.parent and not run.failed)
            actions = (Action(each, self._program, {}, self._variables) for each in statements)
            if run is not self._cell and any(each.trains and name in each.uses for each in actions):
                return []
            if name in run.usage.may_bind - run.usage.reads:
                break
        return found

    def starts_again(self, schedule: str) -> bool:
        """Returns False if the cell takes up its loop in the middle, or loads a state into this variable."""
        kept = self._cell.usage.reads & self._cell.usage.may_bind
        counters = {name for name in kept if type(self._variables.get(name)) is int}
        for node in self._nodes:
            match node:
                case ast.For(iter=header) | ast.While(test=header) if counters & usage([ast.Expr(header)]).reads:
                    return False
                case ast.For(iter=ast.Call(ast.Name("range" | "trange"), [start, _])):
                    if peek.is_number(first := peek.evaluate(start, self._variables)) and first > 1:
                        return False
                case ast.Attribute(ast.Name(owner), "load_state_dict") if owner == schedule:
                    return False
                case ast.keyword("resume_from_checkpoint"):
                    return False
        return self.trains

    def _is_model(self, name: str) -> bool:
        return kind(self._variables.get(name)) == "model"

    def reached(self, names: set[str]) -> set[str]:
        """Adds the globals that the user's functions among these names read, and the methods of their objects."""
        held = (part.value for name in names for part in holdings.parts(name, self._variables.get(name)))
        classes = (each for value in held for each in peek.lineage(type(value)))
        found = self._program.with_globals(names | {name for module, name, _ in classes if module == "__main__"})
        return names if found == names else self.reached(found)

    def _renewed(self) -> Iterator[str]:
        """Yields the variables that the cell makes anew before it reads them, or gives a part."""
        read: set[str] = set()
        for statement in statements_in(self._cell.tree.body):
            reads, binds = reads_and_binds(statement)
            read |= set() if isinstance(statement, DEFINITIONS) else reads
            owners = (getattr(target, "value", None) for target, _ in assignments(statement))
            yield from binds - read | {each.id for each in owners if isinstance(each, ast.Name)}
        yield from (name for node in self._nodes if isinstance(node, ast.Global) for name in node.names)
