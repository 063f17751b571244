"""Decides which variables a restore hands over. Each is whole and as it was at one moment, or it is held back."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ..program.adapters import lightning
from ..program.objects.peek import attributes, is_a
from ..program.objects.walk import children, contents
from ..support import faults
from .loading import CHANGING, Loader, is_stand_in
from .missing import Inert, Missing, reason_for
from .references import NOT_COPIED

_TWO_MOMENTS = "large host data that the failing cell may have changed, beside data from before the cell"


@dataclass
class Contents:
    """What one loaded variable holds."""

    flaw: str | None = None
    late: bool = False
    inert: bool = False
    live: bool = False  # something that an earlier command restored, and that may have changed since
    tensors: dict[int, Tensor] = field(default_factory=dict)  # by id()
    weights: set[int] = field(default_factory=set)  # id() of its modules' parameters
    trained: set[int] = field(default_factory=set)  # id() of its optimizers' parameters
    shown: set[int] = field(default_factory=set)  # id() of the tensors that it holds other than through an optimizer


class RestorePlan:
    """Loads all variables, and sorts them into `restored`, `held_back` and `kept`.

    `existing` names the variables that stay as they are. Those in `tied` were restored from this state earlier.
    `containers` holds, by the name of the saved variable, the lists, dicts and sets that came back with those.
    """

    def __init__(
        self,
        loader: Loader,
        existing: Collection[str],
        only: Collection[str] = (),
        tied: Collection[str] = (),
        containers: Mapping[str, object] | None = None,
    ) -> None:
        self.loader, self._existing, self._tied = loader, existing, tied
        self.values = loader.variables("reached") | loader.variables("others")
        self._rejoin_containers(containers or {})
        self._cut_off_unsound_trainers()
        self.contents = {name: self._look_into(value) for name, value in self.values.items()}
        self._lost = {name: f"held {flaw}" for name in self.values if (flaw := self._flaw(name))}  # with the reasons
        while untied := {name: why for name in self.values if (why := self._lacks_model(name))}:
            self._lost |= untied
        wanted = set(only or self.values)
        self.kept = [name for name in self.values if name in wanted and name in existing]
        self.held_back = {name: why for name, why in self._lost.items() if name in wanted and name not in existing}
        chosen = [name for name in self.values if name in wanted and name not in existing and name not in self._lost]
        for name in chosen:  # an optimizer brings its model, which may hold another optimizer
            chosen += self._owners(name, {*chosen, *existing}) if self.contents[name].trained else []
        self.restored = {name: self.values[name] for name in chosen}
        self.unknown = [name for name in only if name not in self.values]

    def _look_into(self, value: object) -> Contents:
        loader, found = self.loader, Contents()
        optimizers: dict[int, Sequence[Any]] = {}
        for part in contents(value, loader.namespace, known=loader.parts):
            found.late |= id(part) in loader.late_parts
            found.live |= id(part) in loader.live and is_a(part, Tensor, Module, Optimizer)
            if id(part) in loader.broken:
                found.flaw = found.flaw or reason_for(loader.broken[id(part)][1])
            if is_a(part, Inert) and part is not value:
                found.inert = True
            elif is_a(part, Missing):
                found.flaw = found.flaw or reason_for(part)
            elif is_a(part, Tensor):
                found.tensors[id(part)] = part
                found.flaw = found.flaw or (NOT_COPIED if is_stand_in(part) else None)
            elif is_a(part, Module) and is_a(weights := attributes(part).get("_parameters", ()), dict):
                found.weights.update(map(id, weights.values()))
            elif is_a(part, Optimizer) and is_a(groups := attributes(part).get("param_groups", ()), list):
                lists = (group.get("params", ()) for group in groups if is_a(group, dict))
                found.trained.update(id(weight) for weights in lists for weight in weights)
                optimizers[id(part)] = ()
        found.shown = set(found.tensors)
        if optimizers:
            found.shown &= set(map(id, contents(value, loader.namespace, known=loader.parts | optimizers)))
        return found

    def _flaw(self, name: str) -> str | None:
        """Says what a variable holds that keeps it from coming back, if anything."""
        index, found = self.loader.index, self.contents[name]
        if name in index.get("unsteady", ()):
            return CHANGING
        is_mixed = found.late and name not in index.get("same", [name])  # format 1 does not say
        return found.flaw or (_TWO_MOMENTS if is_mixed else None)

    def _lacks_model(self, name: str) -> str | None:
        """Says why a variable that could come back would be without the weights that it trains, if it would."""
        own, existing, lost = self.contents[name], self._existing, self._lost
        if not own.trained or name in existing or name in lost:
            return None
        claims = self._claims(name)
        if foreign := [other for other in claims if other in existing and not self._is_tied(other, own.trained)]:
            both = f"%cudadoc restore --overwrite {foreign[0]} {name}"
            return f"belongs to the saved {foreign[0]}, not to the one that you have. For both: {both}"
        usable = (weights for other, weights in claims.items() if other not in lost or other in self._tied)
        hidden = own.trained.difference(own.weights, *usable)
        if owners := [other for other, weights in claims.items() if hidden & weights]:
            return f"belongs to {owners[0]}, which is not restored"
        # What a variable that was not saved held is unknown. If there is none, a stray weight never had a model.
        if any(is_a(own.tensors.get(weight), Parameter) for weight in hidden) and (lost or hidden == own.trained):
            return "trains weights that no saved variable holds"
        return None

    def _claims(self, name: str) -> dict[str, set[int]]:
        """Gives the weights that `name` trains by their owners: a model, else what holds one, else any variable."""
        left = self.contents[name].trained
        claims: dict[str, set[int]] = collections.defaultdict(set)
        holders = {other: found for other, found in self.contents.items() if not left.isdisjoint(found.shown)}
        for held in (
            {other: found.weights for other, found in holders.items() if is_a(self.values[other], Module)},
            {other: found.weights for other, found in holders.items()},
            {other: found.shown for other, found in holders.items()},
        ):
            for other in [other for other, weights in held.items() if left & weights]:
                claims[other] |= left & held[other]
            left = left.difference(*held.values())
        return claims

    def _owners(self, name: str, present: set[str]) -> list[str]:
        """Names the further variables that it takes to show the weights that `name` trains."""
        claims, owners = self._claims(name), []
        shown = set().union(*(weights for other, weights in claims.items() if other in present))
        for other, weights in claims.items():
            if other not in self._lost and not weights <= shown:
                owners.append(other)
                shown |= weights
        return owners

    def _is_tied(self, name: str, weights: set[int]) -> bool:
        """Says whether an existing variable was restored earlier, and still has its part of these weights."""
        return name in self._tied and weights & self.contents[name].tensors.keys() <= self.loader.live

    def salvage(self) -> dict[str, tuple[str, Any]]:
        """Gives, by a new name, each held-back model's or optimizer's variable and what is whole of its state."""
        found: dict[str, tuple[str, Any]] = {}
        present = [self.contents[name] for name in (*self.restored, *self._tied) if name in self.contents]
        shown = set().union(*(each.tensors for each in present if each.weights))
        for name in sorted(self.held_back, key=lambda name: not is_a(self.values[name], Module)):
            value = self.values[name]
            with faults.may_fail(f"salvaging {name}"):
                if is_a(value, Optimizer) and not self._flaw(name):
                    found[f"{name}_saved_state"] = name, value.state_dict()
                elif name not in self.loader.index.get("unsteady", ()):
                    held = (part for _, part in children(value, 100) if is_a(part, Module))
                    model = value if is_a(value, Module) else next(held, None)
                    if model is not None and (tensors := self._whole_tensors(model, shown)):
                        found[f"{name}_saved_state"] = name, tensors
        return found

    def _whole_tensors(self, model: Any, shown: set[int]) -> dict[str, Tensor]:
        """Gives a model's tensors that were saved, such as LoRA weights, unless all are `shown`. Adds them to that."""
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        whole = {name: part for name, part in named if is_a(part, Tensor) and self._is_sound(part)}
        if shown.issuperset(map(id, whole.values())):
            return {}
        shown.update(map(id, whole.values()))
        return {name: part.detach() for name, part in whole.items()}

    def _is_sound(self, value: object) -> bool:
        found = self._look_into(value)
        return not (found.flaw or found.late)

    def _cut_off_unsound_trainers(self) -> None:
        """Cuts a Lightning module's link to its Trainer, if that leads to anything that cannot come back."""
        links: dict[type, str | None] = {}
        for part in self.loader.numbered.values():
            if type(part) not in links:
                links[type(part)] = lightning.link_to_trainer(part)
            if (link := links[type(part)]) and not self._is_sound(attributes(part).get(link)):
                attributes(part)[link] = None

    def _rejoin_containers(self, live: Mapping[str, object]) -> None:
        """Puts each list, dict and set in the place of a second copy of it, where a pickle could not refer to it."""
        loader = self.loader
        pairs = [(copy, loader.original(place)) for place, copy in loader.copies]
        pairs += [(self.values.get(name), container) for name, container in live.items()]
        originals = {id(copy): original for copy, original in pairs if type(original) is type(copy)}
        if not originals:
            return
        for holder in list(contents(self.values, loader.namespace)):
            table: Any = holder if type(holder) in (list, dict) else attributes(holder)
            entries = enumerate(table) if type(table) is list else table.items()
            for key in [key for key, part in entries if id(part) in originals]:
                table[key] = originals[id(table[key])]
