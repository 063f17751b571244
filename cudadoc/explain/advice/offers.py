"""Turns a hypothesis into what the report offers: its words, and each way to mend it with the cells to run after."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch.optim import SGD, Optimizer

from ...program.objects import holdings, peek
from ...program.source.actions import Action
from ...program.source.cell import Cell
from ...program.source.document import Statement
from ...program.source.edits import Edit
from ...program.source.nodes import variable_of
from ...program.source.rerun import Rerun, cells_after_fix
from ...report import Advice
from ...report.advice import Purpose
from ...report.render.words import listed
from ..fix import Fix, Promise
from .facts import Facts
from .fixes.pasting import pasteable
from .hypothesis import Hypothesis, Remedy
from .phrases import capitalised

_MAX_OPTIONS = 5


@dataclass
class Option:
    """One way to go on."""

    lines: list[Advice]
    rerun: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on those cells
    fix: Fix | None = None  # None where there is nothing to try, or no notebook to try it in
    loses_training: bool = False


@dataclass
class Offer:
    """One reading as plain data, which holds none of the user's objects."""

    words: Option  # for when it has no line to paste, or all of them fail
    options: list[Option]


class OfferWriter:
    """Writes the offers for one failure. `cell` is None outside a notebook."""

    def __init__(self, facts: Facts, cell: Cell | None, history: list[Cell]) -> None:
        self._facts, self._cell, self._history = facts, cell, history
        parts = {id(layer.module) for layer in facts.namespace.layers if layer.parent}
        models = (each for each in facts.near_models if id(each.module) not in parts)
        names = (variable_of(each.path) for each in models if holdings.has_weights(each.module))
        self._trained = [name for name in dict.fromkeys(names) if self._has_learnt(name)]

    def offer(self, hypothesis: Hypothesis, leader: Hypothesis) -> Offer:
        is_leader, text = hypothesis is leader, hypothesis.text
        if not is_leader:
            text = f"If {hypothesis.sign}: {text}" if hypothesis.sign else f"Or else: {text}"
        is_check = hypothesis.check or hypothesis.cause == "undecided"
        purpose: Purpose = ("check" if is_check else "fix") if is_leader else "alternative"
        words = Advice(hypothesis.cause, text, None, leader.certainty if is_leader else "open", purpose)
        ways: list[tuple[Remedy, list[Cell]]] = [(each, []) for each in hypothesis.remedies]
        # Cells that deal the splits anew fail a trial, unless the model starts afresh, as a mistaught one should.
        ways += [(each, [*self._mistaught(each.promise).values()]) for each in hypothesis.remedies[:1]]
        distinct: dict[str, Option] = {}
        for option in filter(None, (self._option(words, *way) for way in ways)):
            distinct.setdefault(repr((option.lines, option.rerun)), option)
        options = sorted(distinct.values(), key=lambda each: each.loses_training)
        by_hand = Option(_placed(words, pasteable(self._facts, hypothesis.check)) or [words])
        if hypothesis.by_hand and isinstance(changed := hypothesis.by_hand.document, Cell) and self._cell:
            by_hand = self._with_rerun(by_hand.lines, self._rerun([], [changed]), Promise())
        return Offer(by_hand, options[:_MAX_OPTIONS])

    def _option(self, words: Advice, remedy: Remedy, also: list[Cell]) -> Option | None:
        lines = _placed(words, pasteable(self._facts, remedy.edits), remedy.note)
        if not lines or not self._cell or any(line.site and line.site.file for line in lines):
            return Option(lines) if lines else None
        rerun = self._rerun(lines, also)
        if not rerun.is_repeatable:
            return None
        option = self._with_rerun(lines, rerun, remedy.promise)
        keeps_learning = any(name not in rerun.rebuilt for name in self._trained)
        option.fix = Fix(lines, rerun.cells, remedy.promise, keeps_learning)
        return option

    def _rerun(self, lines: list[Advice], also: list[Cell]) -> Rerun:
        assert self._cell
        return cells_after_fix(lines, self._history, self._cell, self._facts.variables, also)

    def _with_rerun(self, lines: list[Advice], rerun: Rerun, promise: Promise) -> Option:
        """Returns the option that runs these cells, and says what that does to a model that has learnt."""
        failing = self._cell and self._cell.count
        lost = {name: count for name in self._trained if (count := rerun.rebuilt.get(name, failing)) != failing}
        notes = [f"In [{n}] builds `{name}` anew, so any training that it has had is lost." for name, n in lost.items()]
        if rerun.retrains:
            notes.append(f"{_places(rerun.retrains)} will train again.")
        for name in rerun.run_on:
            notes.append(f"The schedule in `{name}` has run on. Make it and its optimizer anew before the last cell.")
        for name, cell in (mistaught := self._mistaught(promise)).items():
            if name not in rerun.rebuilt:
                afresh = f"To start it afresh, run {_places(_counts(self._rerun(lines, [cell])))} instead."
                notes.append(f"`{name}` has already learnt from the wrongly coded values. {afresh}")
        return Option(lines, _counts(rerun), notes, loses_training=bool(lost or rerun.retrains) and not mistaught)

    def _mistaught(self, promise: Promise) -> dict[str, Cell]:
        """Returns the models that the failing cell has trained on values that the fix changes, with their cells."""
        facts = self._facts
        moves = promise.divisor != 1 or any(facts.is_valid(old) and old != new for old, new in promise.mapping.items())
        spares_a_split = any(other.counts.keys() - promise.mapping.keys() for other in facts.other_splits)
        if not moves or spares_a_split or not any(each.document is self._cell for each in self._training):
            return {}
        made = {name: facts.bindings.definition(name) for name in self._trained}
        return {name: each.document for name, each in made.items() if each and isinstance(each.document, Cell)}

    @cached_property
    def _training(self) -> list[Statement]:
        """Lists the statements that have taken training steps."""
        facts, program = self._facts, self._facts.bindings.program
        optimizers = facts.namespace.of_type(Optimizer).values()
        # Every optimizer but plain SGD keeps a state from its first step on.
        is_fresh = optimizers and not any(peek.is_a(each, SGD) or peek.attribute(each, "state") for each in optimizers)
        has_stepped = facts.finding.runs != 0 and not is_fresh
        ran = (each for each in program.top_level if has_stepped or each.document is not self._cell)
        return [each for each in ran if not each.parent and Action(each, program, {}, facts.variables).trains]

    def _has_learnt(self, model: str) -> bool:
        """Says whether there have been training steps since a model was built."""
        order, made = self._facts.bindings.program.top_level, self._facts.bindings.definition(model)
        return any(made is None or order.index(made) <= order.index(each) for each in self._training)


def _counts(rerun: Rerun) -> list[int]:
    return [cell.count for cell in rerun.cells if cell.count is not None]


def _places(counts: list[int]) -> str:
    return listed([f"In [{count}]" for count in counts])


def _placed(words: Advice, edits: list[Edit], note: str = "") -> list[Advice]:
    """Makes one item for each place to paste at. The first has the reading's words."""
    lines: list[Advice] = []
    for edit in sorted(edits, key=lambda each: (each.statement.site.cell or 0, each.statement.line)):
        site, cell, first, last = (
            edit.statement.site,
            edit.statement.document.place,
            edit.statement.line,
            edit.last_line,
        )
        place = {
            "before": f"before {cell}, line {first}, add:",
            "after": f"after {cell}, line {last}, add:",
            "replace": f"in place of {cell}, {f'line {first}' if first == last else f'lines {first} to {last}'}:",
        }[edit.placement]
        text = f"And {place}" if lines else " ".join(filter(None, [words.text, note, capitalised(place)]))
        lines.append(replace(words, text=text, fix=edit.code, placement=edit.placement, site=site, last_line=last))
    return lines
