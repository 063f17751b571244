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
from .notebooks import Notebook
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
            if id(part) in handed and (id(part) in variables or not _is_passing(part)):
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

    def offer(self, notebook: Notebook) -> str | None:
        """A sentence about the saved state, if there is any."""
        try:
            paths = state_files.find(notebook.located()).own
            index = Archive(paths[0], read_only=True).index if paths else None
        except (OSError, StateError):
            return None
        return f"%cudadoc restore can bring back the variables {account.moment(index)}." if index else None

    def restore(self, notebook: Notebook, only: Collection[str], overwrite: bool, earlier: bool = False) -> str:
        """Returns what to tell the user."""
        try:
            state_files.wait_for_writers(notebook)
            state_files.follow_renaming(notebook)
            own, beside = state_files.find(notebook.located())
            indexes = {path: index for path in own[1:] or beside if (index := state_files.index_of(path))}
            if not (paths := own[1:] + beside if earlier else own[:1]):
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
        """Stays with the last state for a new command, and goes on for a repeated one, to one that has something."""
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
        """The optimizers that train a model which is about to be replaced."""
        replaced = [self._namespace[name] for name in plan.restored if is_a(self._namespace.get(name), torch.nn.Module)]
        weights = {id(part) for part in contents(replaced, self._namespace) if is_a(part, torch.nn.Parameter)}
        left = {
            name: value
            for name, value in self._namespace.items()
            if name not in plan.restored and not name.startswith("_")
        }
        optimizers = {name: value for name, value in left.items() if weights and is_a(value, torch.optim.Optimizer)}
        return [
            name
            for name, value in optimizers.items()
            if any(id(part) in weights for part in contents(value, self._namespace))
        ]


def _is_passing(part: object) -> bool:
    """Gradients and other plain tensors come and go, and a new one may get an old one's identity."""
    return type(part) is torch.Tensor and not part.requires_grad
