"""Finds the outdated objects that a stopped cell is about to use, until it has had a good run."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..report.render.words import counted, listed
from .namespace import Layer, NamespaceIndex
from .objects import holdings, peek
from .objects.holdings import Part, identity, kind
from .source import history
from .source.cell import Cell
from .source.intent import Intent
from .source.nodes import only_moves, variable_of
from .source.slicing import Program

_Problem = tuple[Any, str]  # the object to make anew, with all that holds it, and what is wrong


@dataclass
class _Seen:
    """What was true of an object when it was first seen."""

    anchor: Callable[[], object]
    names: list[str]  # the variables, and the entries of dicts, that had it as their value
    models: set[str] | None = None  # of an optimizer: those that it trained
    left_out: dict[str, Callable[[], object]] = field(default_factory=dict)  # and the layers that it did not train
    steps: int = 0  # of a schedule: how far a stopped run took it


class StaleWatch:
    """Looks at the variables before each cell, but only while a stopped cell waits. It holds none of them alive."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._runs: list[Cell] = []  # the stopped ones, and the later runs of their cells
        self._stopped: Cell | None = None  # the last run, if a stop ended it
        self._warnings: dict[str, str] | None = None  # of the running cell
        self._seen: dict[tuple[int, int], _Seen] = {}

    def note_stop(self, cell: Cell) -> list[str]:
        """Starts to watch for this cell, and lists the variables that this run of it was warned of."""
        self._stopped, cell.failed = cell, True
        self._runs.append(cell)
        return list(self._warnings or ())

    def before(self, cell: Cell) -> dict[str, str] | None:
        """Returns a warning for each stale variable of a cell that is about to run. None unless it was stopped."""
        good, stopped = [run for run in self._runs if not run.failed], self._stopped
        self._runs = [run for run in self._runs if not any(history.is_run_of(run, each) for each in good)]
        self._stopped = self._warnings = None
        if not self._runs:
            self._seen = {}
            return None
        self._look(stopped)
        if cell.tree.body and any(history.is_run_of(run, cell) for run in self._runs):
            self._runs.append(cell)
            self._warnings = dict(self._judge(cell))
        return self._warnings

    def _named(self) -> dict[str, Any]:
        """Returns the variables and the entries of their dicts, without IPython's own."""
        named = {name: value for name, value in self._variables.items() if type(name) is str and name[:1] != "_"}
        dicts = [(name, value) for name, value in named.items() if peek.is_a(value, dict) and name != "Out"]
        return named | {name + step: each for name, value in dicts for step, each in holdings.children(value)}

    def _intent(self, cell: Cell) -> Intent:
        return Intent(cell, history.before(cell), self._variables)

    def _recall(self, part: Part) -> _Seen | None:
        seen = self._seen.get((id(anchor := part.anchor), id(part.value)))
        return seen if seen and seen.anchor() is anchor else None

    def _look(self, stopped: Cell | None) -> None:
        """Notes the objects that are new, and forgets those that are gone."""
        named, names, now = self._named(), dict[object, list[str]](), dict[tuple[int, int], _Seen]()
        for name, value in named.items():
            names.setdefault(identity(value), []).extend([name] if kind(value) else [])
        for part in (each for name, value in named.items() for each in holdings.parts(name, value)):
            if (anchor := part.anchor) is not None and (key := (id(anchor), id(part.value))) not in now:
                now[key] = self._recall(part) or _Seen(weakref.ref(anchor), names.get(identity(part.value), []))
                if now[key].models is None and (held := holdings.weights_in(part.value)):
                    self._note_optimizer(now[key], held)
        self._seen = now
        intent = self._intent(stopped) if stopped else None
        for part in (each for name in intent.mentioned for each in intent.stepped(name)) if intent else ():
            if seen := self._recall(part):
                seen.steps = holdings.steps_ahead(part.value)

    def _note_optimizer(self, seen: _Seen, held: set[int]) -> None:
        names = set().union(*(self._intent(run).mentioned for run in self._runs))
        layers = _layers({name: self._variables.get(name) for name in names})
        seen.models = {each.model.path for each in layers if held & _weights(each).keys()}
        seen.left_out = {each.path: weakref.ref(each.module) for each in layers if _weights(each).keys() - held}

    def _judge(self, cell: Cell) -> Iterator[tuple[str, str]]:
        intent, named = self._intent(cell), self._named()
        held = {name: holdings.parts(name, named.get(name)) for name in intent.used}
        everything = [part for parts in held.values() for part in parts]
        trained = {weight for part in everything for weight in holdings.weights_in(part.value)}
        layers = _layers({name: named.get(name) for name in held}) if trained and intent.trains else []
        for name, parts in held.items():
            soon = set(intent.replaces_before(name)) if parts[1:] else set()
            parts = [each for each in parts if intent.trains or ".train_dataset" not in each.path]
            problems = [*self._old_parts(parts, named, soon, cell), *self._run_on(parts, intent)]
            problems += self._old_weights(parts, layers, trained, soon, intent)
            if problems:
                remade = {id(old) for old, _ in problems}
                remade |= {id(each) for part in everything if id(part.value) in remade for each in part.holders}
                wanted = {variable_of(each) for each, value in named.items() if id(value) in remade}
                yield name, f"cudadoc: `{name}` {problems[0][1]}.\n{_way_on(wanted | {name}, cell, named)}\n"

    def _old_parts(self, parts: list[Part], named: dict[str, Any], soon: set[str], cell: Cell) -> Iterator[_Problem]:
        """Finds the data, models and optimizers that a variable holds, and that their own variables no longer do."""
        present = {identity(part.value) for part in parts}
        for part in parts[1:]:
            for name in seen.names if (seen := self._recall(part)) and part.is_in_use else ():
                old = part.holders[-1] if name.isidentifier() else part.value  # `train = splits["train"]` is old too
                if soon & {name, variable_of(name)}:
                    yield part.holders[-1], f"will still hold the old `{name}` once this cell has replaced it"
                elif identity(named.get(name)) not in present and _succeeds(named.get(name), part, name, cell):
                    yield old, f"still holds the old `{name}`, which has since been replaced"

    def _old_weights(
        self, parts: list[Part], layers: list[Layer], trained: set[int], soon: set[str], intent: Intent
    ) -> Iterator[_Problem]:
        """Finds the optimizers whose model has got new trainable parameters that no optimizer has."""
        for part in (each for each in parts if not any(map(holdings.is_schedule, each.holders))):
            if not (seen := self._recall(part)) or not seen.models:
                continue
            held, spared = holdings.weights_in(part.value), {id(each()) for each in seen.left_out.values()}
            own = {each.model.path for each in layers if held & _weights(each).keys()}
            if own and intent.calls & {"add_param_group", *torch.optim.__all__}:  # the cell sees to the new ones
                continue
            for layer in (each for each in layers if each.model.path in seen.models or not own):
                weights = {key for key, each in _weights(layer).items() if each.requires_grad}
                if weights & held and (new := [each.path for each in layer.lineage if each.path in soon]):
                    yield part.value, f"will not train the new `{new[0]}` that this cell makes"
                elif weights - trained and layer.path not in seen.left_out and id(layer.module) not in spared:
                    path = layer.path if layer.model.path in own else layer.model.path
                    yield part.value, f"will not train `{path}`, whose parameters are newer than the optimizer"

    def _run_on(self, parts: list[Part], intent: Intent) -> Iterator[_Problem]:
        """Finds the schedules that are still as far on as a stopped run took them."""
        for part in parts:
            seen, steps = self._recall(part), holdings.steps_ahead(part.value)
            if seen and 0 < seen.steps <= steps and intent.starts_again(variable_of(part.path)):
                text = f"is {counted(steps, 'step')} into its schedule, but this cell starts its loop again"
                yield from ((each, text) for each in holdings.renewed_with(part.value))


def _layers(variables: dict[str, Any]) -> list[Layer]:
    """Lists all layers of the models in these variables."""
    layers = NamespaceIndex(variables, set()).models
    for layer in layers:
        layers += [each for each in layer.children if all(each.module is not above.module for above in layer.lineage)]
    return layers


def _weights(layer: Layer) -> dict[int, Any]:
    own = peek.attributes(layer.module).get("_parameters", {})
    return {id(each): each for each in own.values() if each is not None}


def _succeeds(new: Any, old: Part, name: str, cell: Cell) -> bool:
    """Says whether a variable's value is a new version of its old one, and not a batch or a wrapper of a model."""
    earlier, variable = Program(history.before(cell)), variable_of(name)
    last = next((each for each in earlier.writers(variable, None) if variable in earlier.effects(each).may_bind), None)
    if last and (last.is_in_loop or last.calls("next") or only_moves(last.node, name)):
        return False
    if kind(old.value) in ("model", "optimizer"):
        inner = [*(each.module for each in _layers({"new": new})), *(each.value for each in holdings.parts("", new))]
        return kind(new) == kind(old.value) and all(each is not old.value for each in inner)
    if "optimizer" in map(kind, old.holders):
        return peek.is_a(new, torch.Tensor) and bool(new.requires_grad)
    return kind(new) in ("feeder", "store")


def _way_on(names: set[str], cell: Cell, variables: Mapping[str, object]) -> str:
    """Names the cells that made these variables. One that also makes other data or a model must not run whole."""
    wanted, runs, places = set(names), [cell], list[str]()
    for run in reversed(history.before(cell)):
        if (bound := sorted(wanted & run.usage.may_bind)) and not any(history.is_run_of(run, each) for each in runs):
            is_mixed = any(holdings.is_costly(variables.get(name)) for name in run.usage.may_bind - names)
            only = f" (only what makes {listed([f'`{name}`' for name in bound])})" if is_mixed else ""
            runs, places = [run, *runs], [run.place + only, *places]
            wanted -= run.usage.may_bind - run.usage.reads
    return f"To make it anew, run {listed(places)}, and then this cell again." if places else "Make it anew first."
