"""Takes the snapshot before a cell: all variables, beginning with those that the cell reaches."""

from __future__ import annotations

import ast
import builtins
import collections
import itertools
import os
import sys
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..program.objects.peek import attributes
from ..program.objects.sizes import LARGE
from ..program.source import libraries
from ..program.source.cell import Cell
from ..program.source.usage import dotted_imports
from ..support import memory, torch_internals
from . import quiet, reducers
from .digest import ATOMS, Budget, DigestWalk
from .host_data import HostData, Outlines
from .mirror import Mirror, spans_of
from .references import HOST, CopyPriority, Interest, References, Stored
from .variables import VariablePickler

_BLOCK = 512  # bytes: torch rounds each allocation on the GPU up to this
_CAN_REACH_ANYTHING = {"__import__", "breakpoint", "eval", "exec", "get_ipython", "globals", "locals", "vars"}


@dataclass
class Snapshot:
    time: float
    folder: str
    switches: dict[str, Any]  # torch's global settings
    data: bytes  # the pickles of the reached variables, then of the others
    streams: dict[str, dict[str, Any]]  # as the index of saved state has them
    references: References
    reached_count: int  # no higher key belongs to a reached variable
    outlines: Outlines
    names: set[str]  # of all variables
    loaders: list[weakref.ref[Any]]
    held: list[Stored]
    submodules: Collection[str]
    unsteady: list[str] = field(default_factory=list)  # variables that a thread changed meanwhile
    torn: list[int] = field(default_factory=list)  # likewise, the keys of storages

    def release(self) -> None:
        """The cell has ended, so the host tensors that it moved to the GPU can go."""
        for stored in self.held:
            stored.source = None
        self.held = []


class Snapshotter:
    """`hidden` holds the variables that IPython made itself, apart from `_exit_code`."""

    def __init__(self, namespace: dict[str, Any], hidden: dict[str, Any]) -> None:
        self.namespace, self._hidden = namespace, hidden
        self.mirror = Mirror()
        self._pickler = VariablePickler(namespace)
        self._starred: set[str] = set()  # the modules in `from module import *`
        self._imports: dict[str, tuple[object, tuple[str, str]]] = {}  # by name: the value and where it is from
        self._limit_mb: float | None = None

    def variables(self) -> dict[str, Any]:
        hidden = self._hidden
        named = {name: value for name, value in list(self.namespace.items()) if type(name) is str}
        named.pop("_exit_code", None)
        return {name: value for name, value in named.items() if name not in hidden or hidden[name] is not value}

    def count_as_used(self, names: Collection[str]) -> None:
        """Has their GPU tensors copied from now on, however many, also before cells that do not reach them."""
        self._pickler.used.update(names)

    def can_use_gpu(self, cell: Cell) -> bool:
        """False for a cell that only handles numbers, text and small containers of them."""
        kinds = (ast.Import, ast.ImportFrom, ast.Await)
        if cell.magics or "get_ipython" in cell.body or any(isinstance(node, kinds) for node in ast.walk(cell.tree)):
            return True
        values = [self.namespace[name] for name in cell.usage.reads if name in self.namespace]
        unknown = cell.usage.reads - self.namespace.keys() - (vars(builtins).keys() - _CAN_REACH_ANYTHING)
        with torch_internals.DisableTorchFunction():
            walked = DigestWalk(Budget(5000)).of(values)
        return bool(unknown) or not (walked.complete and walked.only_data) or quiet.threads_at_work()

    def take(self, cell: Cell, limit_mb: float | None, seconds: float) -> Snapshot:
        variables, used = self.variables(), cell.usage
        self._pickler.submodules |= dotted_imports(cell.tree.body)
        self._starred |= _starred(cell)
        reached = [name for name in variables if name in used.reads]
        starred = {name: attributes(sys.modules.get(name)) for name in self._starred if libraries.owns(name)}
        imports = self._find_imports(variables, starred)
        others = [name for name in variables if name not in imports]
        snapshot = self._take(reached, variables, others, used.may_bind - used.deletes, limit_mb, seconds)
        reached = snapshot.streams["reached"]["names"]
        self._pickler.used = (self._pickler.used | set(reached)) & variables.keys()
        snapshot.streams["others"]["imports"] = {name: path for name, path in imports.items() if name not in reached}
        constants = (name for name in others if any(own.get(name, own) is variables[name] for own in starred.values()))
        snapshot.streams["others"]["imported constants"] = list(constants)
        return snapshot

    def take_roots(self, roots: Mapping[str, object], limit_mb: float | None, seconds: float) -> Snapshot:
        """Only these and the variables that their functions read, without gradients and the state of optimizers."""
        return self._take(list(roots), self.variables() | dict(roots), None, (), limit_mb, seconds)

    def clear(self) -> None:
        self.mirror.clear()

    def describe(self) -> str:
        size, limit = memory.amount(self.mirror.size), memory.amount(self._limit())
        return f"Copies of GPU tensors take {size}, of {limit} allowed."

    def _limit(self) -> float:
        room = memory.available() + self.mirror.size
        return room / 4 if self._limit_mb is None else min(self._limit_mb * memory.MB, room * 0.8)

    def _find_imports(self, variables: Mapping[str, Any], starred: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
        """The variables that another kernel gets by importing them. There can be thousands, so each is judged once."""
        known, found = self._imports, {}
        for name, value in variables.items():
            if name in known and known[name][0] is value:
                found[name] = known[name]
            elif type(value) not in ATOMS:
                from_star = next(((module, name) for module, own in starred.items() if own.get(name) is value), None)
                if path := reducers.import_path(value) or from_star:
                    found[name] = value, path
        self._imports = found
        return {name: path for name, (_, path) in found.items()}

    def _take(
        self,
        reached: list[str],
        variables: dict[str, Any],
        others: list[str] | None,
        rebound: Collection[str],
        limit_mb: float | None,
        seconds: float,
    ) -> Snapshot:
        began, deadline, self._limit_mb = time.time(), time.monotonic() + seconds, limit_mb
        switches = _switches()
        with quiet.unnoticed():
            watched = {name: variables[name] for name in others or ()} if quiet.threads_at_work() else {}
            digests = _digests(watched)
            # Pickling gets a second more, since without the objects the storages would be of no use.
            pickled = self._pickler.pickle(reached, variables, others, seconds + 1)
            references, host = pickled.references, HostData(pickled, deadline)
            host.digest_late_objects()
            on_gpu = [stored for stored in references.storages.values() if stored.device != HOST and stored.size]
            on_gpu = [stored for stored in on_gpu if others is not None or stored.priority != CopyPriority.GRADIENT]
            has_large = any(stored.size > LARGE for stored in references.storages.values())
            limit = self._limit() if on_gpu or has_large else 0
            spans = spans_of(_fitting(on_gpu, limit)) if on_gpu and not torch.cuda.is_current_stream_capturing() else []
            self.mirror.refresh(spans, limit, deadline, keep_others=others is None)
            held = host.copy(rebound, limit - self.mirror.size)
            snapshot = Snapshot(
                began,
                os.getcwd(),
                switches,
                pickled.output.getvalue(),
                {
                    "reached": {"names": pickled.reached, "skipped": pickled.skipped},
                    "others": {"names": pickled.others, "skipped": pickled.skipped_others, "follows": "reached"},
                },
                references,
                pickled.reached_count,
                host.outlines(variables),
                set(variables),
                [weakref.ref(loader) for loader in pickled.pickler.loaders],
                held,
                tuple(self._pickler.submodules),
            )
            if watched:
                snapshot.torn = [stored.key for stored in self.mirror.changed_since(spans)]
                snapshot.unsteady = [name for name, digest in _digests(watched).items() if digest != digests[name]]
            kept = set(held)
            for stored in references.storages.values():
                if stored not in kept:
                    stored.source = None
            for late in references.late.values():
                late.value = None
            del pickled, host  # before collections start again
        return snapshot


def _fitting(storages: list[Stored], limit: float) -> list[Stored]:
    """Chooses the storages that get memory, the most valuable first."""
    chosen: list[Stored] = []
    for group in sorted(_groups(storages), key=_rank):
        if (size := sum(stored.size + -stored.size % _BLOCK for stored in group)) <= limit:
            limit -= size
            chosen += group
    return chosen


def _groups(storages: list[Stored]) -> Iterator[list[Stored]]:
    """Groups what is of use only together: a model's frozen weights, apart from the smallest, such as statistics."""
    frozen: dict[tuple[str, int], list[Stored]] = collections.defaultdict(list)
    for stored in storages:
        if stored.priority == CopyPriority.FROZEN:
            frozen[stored.variable, stored.model].append(stored)
        else:
            yield [stored]
    for group in frozen.values():
        group.sort(key=lambda stored: stored.size)
        small = sum(total <= LARGE for total in itertools.accumulate(stored.size for stored in group))
        yield from filter(None, [group[:small], group[small:]])


def _rank(group: list[Stored]) -> tuple[int, ...]:
    priority, interest, size = group[0].priority, group[0].interest, sum(stored.size for stored in group)
    if interest == Interest.REACHED and (size <= LARGE or priority <= CopyPriority.TRAINED):
        return 0, priority if size > LARGE else -1, size
    if priority == CopyPriority.TRAINED or (priority == CopyPriority.FROZEN and size <= LARGE):
        return 1, interest, size
    return 2, priority == CopyPriority.INPUT and size > LARGE, interest, priority, size


def _digests(values: Mapping[str, object]) -> dict[str, int]:
    return {name: DigestWalk(Budget(100_000, 8 * LARGE)).of(value).digest for name, value in values.items()}


def _starred(cell: Cell) -> set[str]:
    imports = (statement for statement in cell.tree.body if isinstance(statement, ast.ImportFrom))
    return {each.module for each in imports if each.module and each.names[0].name == "*"}


def _switches() -> dict[str, Any]:
    context = getattr(torch_internals.default_device_context or None, "device_context", None)
    on_gpu = torch_internals.default_device_type() == "cuda"
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": str(context.device) if context else "cuda" if on_gpu else "cpu",
        "grad": torch.is_grad_enabled(),
    }
