"""`%cudadoc restore`: brings back the variables from before the failing cell, and says so, with the losses first."""

import contextlib
import gc
import os
import textwrap
import time
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..program.objects.holdings import weights_in
from ..program.objects.peek import is_a
from ..program.objects.walk import contents
from ..report.render.safe import one_line
from ..report.render.words import counted
from . import imports, quiet
from .archive import Archive, StateError
from .digest import ATOMS
from .loading import Loader
from .plan import RestorePlan
from .state_files import NotebookIdentity, States

_CONTAINERS = (list, dict, set)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_MAX_WALKED = 10**6
_MAX_NAMES, _MAX_REASONS = 12, 6


@dataclass
class _Given:
    """What earlier commands restored from one state. It holds only identities, so that it keeps nothing alive."""

    names: dict[str, int] = field(default_factory=dict)  # name -> id() of its value
    numbers: dict[int, tuple[int, int]] = field(default_factory=dict)  # id() -> its number, and id() of its class
    containers: dict[str, tuple[int, int]] = field(default_factory=dict)  # a saved list's name -> its id() and length

    def add(self, plan: RestorePlan, handed: dict[int, Any]) -> None:
        self.names |= {name: id(value) for name, value in plan.restored.items()}
        variables = set(map(id, plan.values.values()))
        for number, part in plan.loader.numbered.items():
            is_transient = type(part) is Tensor and not part.requires_grad  # as a gradient, whose id() is used again
            if id(part) in handed and (id(part) in variables or not is_transient):
                self.numbers[id(part)] = number, id(type(part))
        for name, value in plan.values.items():
            if id(value) in handed and type(value) in _CONTAINERS:
                self.containers[name] = id(value), len(value)


class Restorer:
    def __init__(self, namespace: dict[str, Any], notebook: NotebookIdentity) -> None:
        self._namespace, self._notebook = namespace, notebook
        self._given: dict[float, _Given] = {}  # by the time of the state
        self._last_earlier: tuple[Path | None, object] = None, None  # the state that `--earlier` took, and the command
        self.restored: set[str] = set()  # by the last command

    def offer(self) -> str | None:
        """Returns a sentence about the notebook's saved state, if there is any."""
        with contextlib.suppress(OSError):  # a restore will say what is wrong with the folder
            if index := next(iter(self._notebook.states()[0].values()), None):
                return f"%cudadoc restore can bring back the variables {_moment(index)}."
        return None

    def restore(self, only: Collection[str], overwrite: bool, earlier: bool = False) -> str:
        """Restores the variables `only`, or all if none is named, and returns what to tell the user."""
        self.restored = set()
        try:
            self._notebook.wait_for_writers()
            own, similar = self._notebook.states()
            older = {path: index for path, index in list(own.items())[1:] if index}
            states = older | similar
            if not (paths := self._earlier(states, only, overwrite) if earlier else list(own)):
                return _nothing_saved(earlier, next(iter(similar.values()), None))
            if earlier:
                self._last_earlier = paths[0], (set(only), overwrite)
            archive = Archive(paths[0], read_only=True)
        except (OSError, StateError) as error:
            return f"cudadoc: {error} Nothing was changed."
        with quiet.unnoticed():
            told = self._restore(archive, only, overwrite)
        told = "\n".join([told, *_ways_on(archive.index, self._next_earlier(states, archive.index["time"]))])
        if earlier:
            told = told.replace("restore --overwrite", "restore --earlier --overwrite")
            before = (index for index in older.values() if index["time"] < archive.index["time"])
            if any(self._to_give(index, only, overwrite) for index in before):
                told += "\nThe same command again goes further back."
        del archive
        gc.collect()  # frees what was loaded and not handed over, and the mapping of the file
        return told

    def _earlier(self, states: States, only: Collection[str], overwrite: bool) -> list[Path]:
        """Lists the earlier states that have something to give, in turn. A new command may take the last one again."""
        (last, last_command), command, paths = self._last_earlier, (set(only), overwrite), list(states)
        start = paths.index(last) + (command == last_command) if last and last in paths else 0
        return [path for path in paths[start:] + paths[:start] if self._to_give(states[path], only, overwrite)]

    def _next_earlier(self, states: States, before: float) -> list[str]:
        """Names what `--earlier` would bring back next, if it leads to variables on the GPU that are still missing."""
        ahead = [states[path] for path in self._earlier(states, (), overwrite=False)]
        rows = (row for index in ahead if index["time"] < before for row in index["storages"].values())
        on_gpu = {name for _, device, name, _ in rows if device != "cpu" and name not in self._namespace}
        return sorted(self._to_give(ahead[0], (), False), key=lambda name: name not in on_gpu) if on_gpu else []

    def _to_give(self, index: dict[str, Any], only: Collection[str], overwrite: bool) -> list[str]:
        names = (name for stream in index["streams"].values() for name in stream["names"])
        wanted = (name for name in names if (name in only if only else not name.startswith("_")))
        return [name for name in dict.fromkeys(wanted) if overwrite or name not in self._namespace]

    def _restore(self, archive: Archive, only: Collection[str], overwrite: bool) -> str:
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
        self.restored = {*plan.restored, *salvaged}
        given.add(plan, self._parts(list(plan.restored.values())))
        return "\n".join(_account(plan, salvaged, stranded, namespace))

    def _parts(self, values: list[Any]) -> dict[int, Any]:
        return {id(part): part for part in contents(values, self._namespace, _MAX_WALKED)}

    def _stranded(self, plan: RestorePlan) -> list[str]:
        """Names the optimizers that train a model which is about to be replaced."""
        namespace = self._namespace
        replaced = [namespace[name] for name in plan.restored if is_a(namespace.get(name), torch.nn.Module)]
        weights = self._parts(replaced).keys() if replaced else set()
        left = (name for name in namespace if weights and name not in plan.restored and not name.startswith("_"))
        return [name for name in left if weights & weights_in(namespace[name])]


def _moment(index: dict[str, Any]) -> str:
    """Words which notebook and cell a state is from, and its age."""
    seconds = max(0, time.time() - index["time"])
    units = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), units[-1])
    age = f"{counted(int(seconds / length), unit)} ago"
    cell = "the failing cell" if index.get("is failing cell", True) else "an earlier cell"
    cell += "" if index["cell"] is None else f", In [{index['cell']}]"
    code = f" ({textwrap.shorten(one_line(index['code'], 200), 50, placeholder=' ...')})" if index.get("code") else ""
    title = os.path.basename(index.get("notebook", {}).get("path") or "")
    return f"{f'of {one_line(title, 80)} ' if title else ''}from before {cell}{code}, which began {age}"


def _nothing_saved(earlier: bool, other: dict[str, Any] | None) -> str:
    if earlier:
        return "cudadoc: no earlier state of this notebook has a variable to give."
    told = "cudadoc: no state is saved for this notebook. It is saved when a bad call is stopped or kills the GPU."
    if other:
        told += f"\nA kernel in this folder saved variables {_moment(other)}. For those: %cudadoc restore --earlier"
    return told


def _account(
    plan: RestorePlan, salvaged: Mapping[str, tuple[str, Any]], stranded: list[str], namespace: Mapping[str, object]
) -> Iterator[str]:
    """Yields the lines that say what was restored, and what was not."""
    index = plan.loader.index
    yield f"cudadoc: these are the variables {_moment(index)}."
    yield from _losses(plan, salvaged)
    made = [name for name in index.get("created", ()) if name not in namespace]
    yield "  Any training done inside the failing cell is lost" + (
        f", and so is what it made: {_listed(made)}." if made else "."
    )
    yield from _differences(plan)
    if stranded:
        command = f"%cudadoc restore --overwrite {' '.join(stranded)}"
        yield f"  Still tied to the model that was replaced: {_listed(stranded)}. Make it anew, or: {command}"
    if kept := [name for name in plan.kept if _differs(plan.values[name], namespace[name])]:
        yield f"  Left as you have them: {_listed(kept)}. To replace them: %cudadoc restore --overwrite"
    imported = index["streams"]["others"].get("imports", ())
    data = [name for name, value in plan.restored.items() if not is_a(value, *_CODE) and name not in imported]
    data.sort(key=lambda name: not plan.contents[name].weights and not plan.contents[name].trained)
    code = len(plan.restored) - len(data)
    also = f"; also {code:,} imports and definitions" if code > 1 else "; also 1 import or definition" if code else ""
    yield f"  Restored: {_listed(data, 2 * _MAX_NAMES) or 'none'}{also}."


def _losses(plan: RestorePlan, salvaged: Mapping[str, tuple[str, Any]]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for name in sorted(plan.held_back, key=lambda name: (not plan.contents[name].tensors, name.startswith("_"))):
        reasons.setdefault(plan.held_back[name], []).append(name)
    for reason in list(reasons)[:_MAX_REASONS]:
        yield f"  Not restored: {_listed(reasons.pop(reason))}, which {one_line(reason, 250)}."
    if rest := [name for names in reasons.values() for name in names]:
        yield f"  Not restored: {_listed(rest)}. For the reason: %cudadoc restore {rest[0]}"
    if plan.unknown:
        yield f"  Not restored: {_listed(plan.unknown)}: no such variable was saved."
    for new, (name, state) in salvaged.items():
        if is_a(plan.values[name], torch.optim.Optimizer):
            yield f"  {new} has the state of {name}. Build {name} again, then: {name}.load_state_dict({new})"
        elif is_a(plan.values[name], torch.nn.Module):
            then = f"{name}.load_state_dict({new}, strict=False)"
            yield f"  {new} has the {len(state):,} tensors of {name} that were saved. Build {name} again, then: {then}"
        else:
            yield f"  {new} has {len(state):,} tensors of the model in {name}, for load_state_dict(..., strict=False)"


def _differences(plan: RestorePlan) -> Iterator[str]:
    """Says where a restored variable is not quite as it was, or as the user would expect."""
    loader, found = plan.loader, {name: plan.contents[name] for name in plan.restored}

    def holding(tensors: Iterable[Tensor]) -> list[str]:
        identities = set(map(id, tensors))
        return [name for name, held in found.items() if not identities.isdisjoint(held.tensors)]

    if late := [name for name, held in found.items() if held.late]:
        what = "As they were" if "same" in loader.index else "With large host data from"  # format 1 mixes the moments
        yield f"  {what} when the cell failed, not when it began: {_listed(late)}."
    if names := [name for name, held in found.items() if held.live]:
        yield f"  Tied to what you restored earlier, as it is now: {_listed(names)}."
    if names := holding(loader.without_gradient):
        yield f"  Not restored: the .grad of the weights in {_listed(names)}."
    if names := holding(loader.detached):
        yield f"  Without their autograd graphs: {_listed(names)}."
    if names := [name for name, held in found.items() if held.inert]:
        yield f"  With trackers or widgets that now do nothing: {_listed(names)}."
    if loader.moved_to_cpu:
        yield "  This kernel has no GPU, so the tensors are on the CPU."


def _ways_on(index: dict[str, Any], earlier: list[str]) -> Iterator[str]:
    """Yields hints for after a restore. `earlier` names what `--earlier` would bring back."""
    if os.path.isdir(folder := index.get("folder", "")) and not os.path.samefile(folder, os.curdir):
        yield f"The working folder was another one, and relative paths may need it: {one_line(folder, 300)}"
    if earlier:
        yield f"An earlier state has {_listed(earlier, 6)}. For those: %cudadoc restore --earlier"
    if index.get("unprotected", True):
        yield "To lose nothing next time, keep CudaDoc.protect on, or start the cell with %%cudadebug."


def _listed(names: Collection[str], most: int = _MAX_NAMES) -> str:
    shown = ", ".join(one_line(name, 200) for name in list(names)[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def _differs(saved: object, present: object) -> bool:
    is_equal = type(saved) in ATOMS and type(saved) is type(present) and saved == present
    return not is_equal and saved is not present
