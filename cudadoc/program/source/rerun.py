"""Which cells to run after a fix, so that the variables are those of a fresh run of the edited notebook."""

import ast
import dataclasses
import difflib
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...report import Advice
from ..objects import holdings, peek
from .actions import Action
from .cell import Cell
from .document import Statement
from .history import distinct, resets
from .intent import Intent
from .nodes import called
from .slicing import Effects, Program, backward_slice
from .usage import usage

_PLOTS = re.compile(r".*(plot|show|hist|display).*")
_HOLDS_ARGUMENTS = re.compile(r"|[A-Z].*|from_numpy|as_tensor|random_split")
_KEPT = ("Dataset", "DataLoader", "Module", "Optimizer")  # never made only to be looked at


class Rerun(NamedTuple):
    cells: list[Cell]  # in order, ending with the failing one. An edited one is a copy
    rebuilt: dict[str, int]  # the variables with a model that these cells build anew, and the count of that cell
    retrains: list[int]  # the counts of those that train, other than the failing one
    is_repeatable: bool  # False if the cells cannot give a right state
    run_on: list[str]  # the variables with a schedule that has run on, and that these cells do not make anew


def pasted(cell: Cell, lines: Sequence[Advice]) -> Cell:
    """Returns a copy of a cell with the lines that belong in it, or the cell itself if none does."""
    own = [(each.site.line, each) for each in lines if each.site and each.site.cell == cell.count]
    text = list(cell.lines)
    for number, line in sorted(own, key=lambda pair: (-pair[0], pair[1].placement == "before")):
        first, last = number - 1, line.last_line or number
        span = {"replace": (first, last), "before": (first, first), "after": (last, last)}[line.placement]
        indentation = text[first].removesuffix(text[first].lstrip(" \t"))
        text[slice(*span)] = textwrap.indent(line.fix or "", indentation).split("\n")
    return dataclasses.replace(cell, text="\n".join(text), failed_line=None) if own else cell


def cells_after_fix(
    lines: list[Advice], history: list[Cell], failing: Cell, variables: Mapping[str, object], also: Sequence[Cell] = ()
) -> Rerun:
    """Returns the cells to run once the lines are pasted. All statements of the cells in `also` count as edited."""
    edited, by_hand = {line.site.cell for line in lines if line.site}, {(c.id, c.text) for c in also}
    old = [cell for cell in distinct([*history, failing]) if cell is not failing]
    old = [*(cell for cell in old if not cell.failed or cell.count in edited or cell in also), failing]
    cells, plan = [pasted(cell, lines) for cell in old], _Plan(variables)
    for before, after in zip(old, cells, strict=True):
        plan.add(before, after, is_edited=(before.id, before.text) in by_hand)
    schedules = _schedules(Intent(failing, history, variables), variables)
    for makers in map(plan.makers, schedules.values()):
        bound_too = (variables.get(name) for n in makers - plan.chosen for name in cells[n].usage.may_bind)
        plan.chosen |= set() if any(map(holdings.is_costly, bound_too)) else makers
    is_repeatable = plan.complete() and edited <= {cell.count for cell in old}
    plan.chosen |= set(range(len(cells))) if 0 in plan.chosen and resets(cells[0]) else set()
    again = [(count, each) for n in sorted(plan.chosen) if (count := cells[n].count) for each in plan.cells[n]]
    bound = [(name, count) for count, each in again if not each.is_a_look for name in sorted(each.binds - each.uses)]
    rebuilt = {name: count for name, count in bound if holdings.has_weights(variables.get(name))}
    retrains = list({count: None for count, each in again if each.trains and count != failing.count})
    run_on = [name for name, names in schedules.items() if not plan.makers(names) <= plan.chosen]
    return Rerun([cells[n] for n in sorted(plan.chosen)], rebuilt, retrains, is_repeatable, run_on)


def _schedules(failing: Intent, variables: Mapping[str, object]) -> dict[str, set[str]]:
    """Returns the variables whose schedule would run on as the loop starts again, each with those to make anew."""
    found = {}
    for name in failing.used:
        remade = {id(each) for part in failing.stepped(name) for each in holdings.renewed_with(part.value)}
        if remade and failing.starts_again(name):
            found[name] = {name, *(each for each, value in variables.items() if id(value) in remade)}
    return found


class _Plan:
    """Adds cells until nothing is stale: forward to what an edit reaches, and back to what a cell needs made anew."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self.cells: list[list[Action]] = []
        self.chosen: set[int] = set()
        self._variables, self._program = variables, Program([])
        self._views: dict[str, set[str]] = {}
        self._makers: dict[str, list[Action]] = {}  # of each variable so far, back to one that surely binds it
        self._makers_for: dict[Action, dict[str, list[Action]]] = {}
        self._readers: dict[str, list[tuple[Action, str | None]]] = {}  # while they could read the variable again
        self._holders: dict[str, set[str]] = {}  # after `b = Wrapper(a)`, a change of `a` shows through `b`
        self._holders_for: dict[Action, set[str]] = {}
        self._spoiled: dict[Action, set[str]] = {}
        self._place: dict[Action, int] = {}

    def add(self, old: Cell, new: Cell, is_edited: bool) -> None:
        """Adds the next cell. A statement that the fix takes out counts too, as what it did is still there."""
        before, after = ([each for each in cell.statements if not each.parent] for cell in (old, new))
        texts, new_texts = ([each.code(each.node) for each in body] for body in (before, after))
        self.cells.append([])
        for kind, *ends in difflib.SequenceMatcher(None, texts, new_texts, autojunk=False).get_opcodes():
            removed, added = before[slice(*ends[:2])] if kind != "equal" else [], after[slice(*ends[2:])]
            for statement in (*removed, *added):
                action = Action(statement, self._program, self._views, self._variables)
                action.is_edited = is_edited or kind != "equal"
                if statement in removed:
                    is_redone = any(_target(each.node) == _target(action.node) != "" for each in added)
                    action.may_miss = set() if is_redone else {name for name, _ in action.spoils}
                    action.may_miss -= action.binds & usage([each.node for each in added]).may_bind
                    action.reads = set()
                elif kind == "equal" and not _has_written(before[ends[0] + added.index(statement)]):
                    action.spoils = set()
                self._note(action, is_maker=statement not in removed)
        self.chosen |= {len(self.cells) - 1} if is_edited or new is not old else set()

    def _note(self, action: Action, is_maker: bool) -> None:
        self.cells[-1].append(action)
        self._place[action], self._spoiled[action] = len(self.cells) - 1, set()
        self._holders_for[action] = set().union(*(self._holders.get(name, ()) for name in action.changes))
        needed = {name for name, _ in action.reads} | action.changes | action.may_miss | self._holders_for[action]
        self._makers_for[action] = {name: self._makers.get(name, []) for name in needed}
        for name, key in [*action.reads, *((name, None) for name in action.changes)]:  # None: only the object itself
            self._readers.setdefault(name, []).append((action, key))
        for name, written in action.spoils:
            readers, self._readers[name] = self._readers.get(name, []), []
            for reader, key in readers:
                is_altered = name in action.binds if key is None else _overlap(key, written)
                if not is_altered or (reader is action and action.is_idempotent):
                    self._readers[name].append((reader, key))
                else:
                    self._spoiled[reader].add(name)
        for name in action.binds if is_maker else ():
            self._makers[name] = [action, *(self._makers.get(name, []) if name in action.may_miss else [])]
            self._holders.pop(name, None)
        if isinstance(action.node, ast.Assign) and _HOLDS_ARGUMENTS.fullmatch(called(action.node.value)):
            for name in action.uses - action.binds:
                objects = (each for each in action.binds if not peek.is_number(self._variables.get(each)))
                self._holders.setdefault(name, set()).update(objects)

    def makers(self, names: set[str]) -> set[int]:
        return {self._place[maker] for name in names for maker in self._makers.get(name, ())}

    def complete(self) -> bool:
        """Chooses the cells to run, and says whether they give a right state."""
        lasting, waiting, is_known = self._lasting(), {*self.chosen, len(self.cells) - 1}, True
        self.chosen = set()
        while waiting:
            self.chosen.add(n := waiting.pop())
            needs = [self._makers_for[action][name] for action in self.cells[n] for name in self._spoiled[action]]
            is_known &= all(needs)
            waiting |= {self._place[maker] for makers in needs for maker in makers} - self.chosen
            waiting = waiting or set(self._reached(lasting)) - self.chosen
        return is_known

    def _lasting(self) -> dict[Action, set[str]]:
        """Finds what each action writes, without the names that it sets only to print or plot them."""
        lasting = {}
        for cell in self.cells:
            plots = any(_PLOTS.fullmatch(called(node)) for each in cell for node in ast.walk(each.node))
            used = {name for each in cell if plots for name in each.uses}
            shown = {name for each in cell for name in each.binds if each.is_a_look or name in used}
            shown = {name for name in shown if not peek.inherits(self._variables.get(name), "torch", *_KEPT)}
            lasting.update({each: (each.binds | each.changes | each.moves) - shown for each in cell})

        def effects(each: Action) -> Effects:
            always = bool(lasting[each]) or each.trains or each in self.cells[-1]
            return Effects(each.uses, each.binds, each.binds - each.may_miss, each.changes, always)

        for action, wanted in backward_slice((), list(lasting), effects):
            lasting[action] |= wanted
        return lasting

    def _reached(self, lasting: dict[Action, set[str]]) -> Iterator[int]:
        """Goes through the notebook as if the chosen cells ran, and yields those that must run too."""
        different: set[str] = set()  # in their value or their identity
        renewed: dict[str, set[str]] = {}  # the parts that are written again, and lack what later cells did to them
        rebound: dict[str, str] = {}  # and the statement that wrote each of them last
        for n, cell in enumerate(self.cells):
            is_run, after, needed = n in self.chosen, set(different), []
            given = set(different)  # what it gets from the cells before, which alone decides whether it runs
            for action in cell:
                is_reached, holders = bool(action.uses & given), self._holders_for[action]
                surely_bound = action.binds - action.may_miss
                is_run |= is_reached and bool(action.trains or lasting[action])
                written = action.spoils or {(name, "") for name in lasting[action]}
                if action.is_constant and all(rebound.get(name) == action.text for name in action.binds):
                    written = set()  # `device = "cuda"` once more
                is_run |= any(_overlap(key, *renewed.get(name, ())) for name, key in written if name in lasting[action])
                names = holders if action.changes & rebound.keys() else set()  # they hold the old object
                given = given | action.binds | action.changes if is_reached else given - surely_bound
                if action.uses & after or action.is_edited or action.is_random:
                    after |= action.binds | action.changes | holders
                    names = names | action.may_miss
                else:
                    after -= surely_bound
                    after |= {name for name in action.binds if holdings.has_state(self._variables.get(name))}
                needed += [self._place[maker] for name in names for maker in self._makers_for[action][name]]
            if is_run:
                yield from (n, *needed)
                different = after
                for action, (name, key) in ((each, place) for each in cell for place in each.spoils):
                    renewed.setdefault(name, set()).add(key)
                    rebound |= {name: action.text} if name in action.binds or name in rebound else {}


def _has_written(statement: Statement) -> bool:
    """Returns False for the statements after a failure, and for an assignment whose value failed."""
    failed, node = statement.document.failed_line or 0, statement.node
    return statement.may_have_run and not (_target(node) and node.lineno <= failed <= (node.end_lineno or 0))


def _overlap(key: str, *others: str) -> bool:
    return any(not key or other in ("", key) for other in others)


def _target(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
