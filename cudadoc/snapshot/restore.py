"""`%cudadoc restore`: brings back the variables from before the failing cell."""

from __future__ import annotations

import gc
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..program.objects.peek import is_a
from ..program.objects.walk import contents
from . import account, imports, quiet, state_files
from .archive import Archive, StateError
from .loading import Loader
from .notebooks import NotebookIdentity
from .plan import RestorePlan

_CONTAINERS = (list, dict, set)
_MAX_WALKED = 10**6


@dataclass
class _Given:
    """What earlier commands restored from one state. It holds only identities, so that it keeps nothing alive."""

    names: dict[str, int] = field(default_factory=dict)  # name -> id() of its value
    numbers: dict[int, tuple[int, int]] = field(default_factory=dict)  # id() -> its number, and id() of its class
    containers: dict[str, tuple[int, int]] = field(default_factory=dict)  # a saved list's name -> its id() and length

    def add(self, plan: RestorePlan, loader: Loader, handed: dict[int, Any]) -> None:
        self.names |= {name: id(value) for name, value in plan.restored.items()}
        variables = set(map(id, plan.values.values()))
        for number, part in loader.numbered.items():
            if id(part) in handed and (id(part) in variables or not _is_transient(part)):
                self.numbers[id(part)] = number, id(type(part))
        for name, value in plan.values.items():
            if id(value) in handed and type(value) in _CONTAINERS:
                self.containers[name] = id(value), len(value)


class Restorer:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._given: dict[float, _Given] = {}  # by the time of the state
        self._last_earlier: tuple[Path | None, object] = None, None  # the state that `--earlier` took, and the command
        self.restored: set[str] = set()

    def offer(self, notebook: NotebookIdentity) -> str | None:
        """Returns a sentence about the notebook's saved state, if there is any."""
        try:
            paths, _ = state_files.find(notebook)
            index = Archive(paths[0], read_only=True).index if paths else None
        except (OSError, StateError):
            return None
        return f"%cudadoc restore can bring back the variables {account.moment(index)}." if index else None

    def restore(self, notebook: NotebookIdentity, only: Collection[str], overwrite: bool, earlier: bool = False) -> str:
        """Restores the variables `only`, or all if none is named, and returns what to tell the user."""
        try:
            state_files.wait_for_writers(notebook)
            own, similar = state_files.find(notebook)
            indexes = {path: index for path in own[1:] + similar if (index := state_files.index_of(path))}
            if not (paths := own[1:] + similar if earlier else own[:1]):
                return account.nothing_saved(earlier, next(iter(indexes.values()), None))
            path = (earlier and self._next_earlier(indexes, only, overwrite)) or paths[0]
            archive = Archive(path, read_only=True)
        except (OSError, StateError) as error:
            return f"cudadoc: {error} Nothing was changed."
        older = [indexes[each] for each in own[own.index(path) + 1 :] if each in indexes] if path in own else []
        with quiet.unnoticed():
            told = self._restore(archive, only, overwrite, older)
        if earlier:
            told = told.replace("%cudadoc restore --overwrite", "%cudadoc restore --earlier --overwrite")
            if any(self._can_give(index, only, overwrite) for index in older):
                told += "\nThe same command again goes further back."
        del archive
        gc.collect()  # frees what was loaded and not handed over, and the mapping of the file
        return told

    def _next_earlier(self, indexes: dict[Path, dict[str, Any]], only: Collection[str], overwrite: bool) -> Path | None:
        """Chooses the next earlier state that has something to give. A new command may take the last one again."""
        (last, last_command), command, paths = self._last_earlier, (set(only), overwrite), list(indexes)
        start = paths.index(last) + (command == last_command) if last and last in paths else 0
        in_turn = paths[start:] + paths[:start]
        path = next((each for each in in_turn if self._can_give(indexes[each], only, overwrite)), None)
        self._last_earlier = path or last, command
        return path

    def _can_give(self, index: dict[str, Any], only: Collection[str], overwrite: bool) -> bool:
        names = (name for name in state_files.variables_in(index) if name in only or not only)
        return any(overwrite or name not in self._namespace for name in names)

    def _restore(self, archive: Archive, only: Collection[str], overwrite: bool, older: list[dict[str, Any]]) -> str:
        namespace = self._namespace
        given = self._given.setdefault(archive.index["time"], _Given())
        existing = {name for name in namespace if not overwrite or (only and name not in only)}
        tied = [name for name, identity in given.names.items() if name in existing and id(namespace[name]) == identity]
        live = self._parts([namespace[name] for name in tied])
        replaced = [namespace[name] for name in only if overwrite and name in namespace]
        models = [value for value in replaced if not is_a(value, torch.optim.Optimizer)]  # its weights are its model's
        live = {key: live[key] for key in live.keys() - self._parts(models).keys() - set(map(id, replaced))}
        loader = Loader([archive], namespace)
        loader.register_cells(counts=False)
        loader.use_live(
            {number: live[key] for key, (number, kind) in given.numbers.items() if id(type(live.get(key))) == kind}
        )
        containers = {
            name: live[key]
            for name, (key, length) in given.containers.items()
            if type(live.get(key)) in _CONTAINERS and (name in tied or len(live[key]) == length)
        }
        with imports.working_in(None if quiet.threads_at_work() else archive.index.get("folder")):
            plan = RestorePlan(loader, existing, only, tied, containers)
        salvaged = {name: pair for name, pair in plan.salvage().items() if name not in existing}
        stranded = self._stranded(plan)
        namespace.update(plan.restored | {name: value for name, (_, value) in salvaged.items()})
        self.restored.update(plan.restored, salvaged)
        given.add(plan, loader, self._parts(list(plan.restored.values())))
        return "\n".join(account.of_restore(loader, plan, salvaged, stranded, namespace, older))

    def _parts(self, values: list[Any]) -> dict[int, Any]:
        return {id(part): part for part in contents(values, self._namespace, _MAX_WALKED)}

    def _stranded(self, plan: RestorePlan) -> list[str]:
        """Names the optimizers that train a model which is about to be replaced."""
        namespace = self._namespace
        replaced = [namespace[name] for name in plan.restored if is_a(namespace.get(name), torch.nn.Module)]
        weights = {key for key, part in self._parts(replaced).items() if is_a(part, torch.nn.Parameter)}
        optimizers = [name for name, value in namespace.items() if weights and is_a(value, torch.optim.Optimizer)]
        left = [name for name in optimizers if name not in plan.restored and not name.startswith("_")]
        return [name for name in left if not weights.isdisjoint(self._parts([namespace[name]]))]


def _is_transient(part: object) -> bool:
    """Says whether this is a gradient or another plain tensor. A new one may get an old one's identity."""
    return type(part) is torch.Tensor and not part.requires_grad
