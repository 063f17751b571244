"""Takes the snapshot before a cell: all variables, beginning with those that the cell reaches."""

import ast
import builtins
import io
import math
import os
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ..program.objects.peek import attributes, is_a
from ..program.objects.sizes import LARGE
from ..program.source import libraries
from ..program.source.cell import Cell
from ..program.source.usage import dotted_imports
from ..support import faults, torch_internals
from . import quiet, reducers
from .archive import OverLimit
from .digest import ATOMS, EACH_OUTLINE, Budget, DigestWalk, outline
from .kinds import traits_of
from .memory_blocks import host_bytes, host_checksum
from .mirror import Mirror, spans_that_fit
from .pickler import CONTAINERS, Pickler, bounded_recursion
from .references import HOST, NOT_COPIED, CopyPriority, Deferred, Snapshot, Stored

_CAN_REACH_ANYTHING = {"__import__", "breakpoint", "eval", "exec", "get_ipython", "globals", "locals", "vars"}
# Host data that the cell does not reach is copied only as far as that is quick. The rest is read after a failure.
_EACH_UNREACHED, _ALL_UNREACHED, _ALWAYS_QUICK = 5_000, 30_000, 200  # references
_MAX_PICKLED_BYTES = 32 * LARGE  # for one variable
_COPIED_REACHED, _COPIED_OTHERS = 32 * LARGE, 16 * LARGE  # bytes of host memory
_ALL_OUTLINES = 100_000  # references
_NO_TIME = "more than could be copied in the time allowed"


class Snapshotter:
    """Takes a namespace's snapshots. `hidden` holds the variables that IPython made itself, apart from `_exit_code`."""

    def __init__(self, namespace: dict[str, Any], hidden: dict[str, Any]) -> None:
        self.namespace, self._hidden = namespace, hidden
        self.mirror = Mirror()
        self.used: set[str] = set()  # variables that cells have reached. Their GPU tensors are copied, however many
        self.too_large: dict[str, int] = {}  # by name: id() of a value that is left for later from now on
        self.too_slow: dict[str, int] = {}  # by name: id() of a value that is not tried again unless it is reached
        self.submodules: set[str] = set()
        self._starred: set[str] = set()  # the modules in `from module import *`

    def variables(self) -> dict[str, Any]:
        hidden = self._hidden
        named = {name: value for name, value in list(self.namespace.items()) if type(name) is str}
        named.pop("_exit_code", None)
        return {name: value for name, value in named.items() if name not in hidden or hidden[name] is not value}

    def can_use_gpu(self, cell: Cell) -> bool:
        """Says whether a cell needs a snapshot. One that only handles numbers, text and small containers does not."""
        kinds = (ast.Import, ast.ImportFrom, ast.Await)
        if cell.magics or "get_ipython" in cell.body or any(isinstance(node, kinds) for node in ast.walk(cell.tree)):
            return True
        values = [self.namespace[name] for name in cell.usage.reads if name in self.namespace]
        unknown = cell.usage.reads - self.namespace.keys() - (vars(builtins).keys() - _CAN_REACH_ANYTHING)
        with torch_internals.DisableTorchFunction():
            walked = DigestWalk(Budget(5000)).of(values)
        return bool(unknown) or not (walked.complete and walked.only_data) or quiet.threads_at_work()

    def take(self, cell: Cell, limit_mb: float | None, seconds: float) -> Snapshot:
        """Takes the snapshot of all variables before `cell`."""
        variables, usage = self.variables(), cell.usage
        self.submodules |= dotted_imports(cell.tree.body)
        froms = (statement for statement in cell.tree.body if isinstance(statement, ast.ImportFrom))
        self._starred |= {each.module for each in froms if each.module and each.names[0].name == "*"}
        reached = [name for name in variables if name in usage.reads]
        imports = self._find_imports(variables)
        others = [name for name in variables if name not in imports]
        snapshot = self._take(reached, variables, others, usage.may_bind - usage.deletes, limit_mb, seconds)
        reached = snapshot.streams["reached"]["names"]
        self.used = (self.used | set(reached)) & variables.keys()
        snapshot.streams["others"]["imports"] = {name: path for name, path in imports.items() if name not in reached}
        return snapshot

    def take_roots(self, roots: Mapping[str, object], limit_mb: float | None, seconds: float) -> Snapshot:
        """Takes only `roots` and the variables that their functions read, for the replay of one step.

        A step ends before an optimizer reads anything, so gradients and the state of optimizers are left out.
        """
        return self._take(list(roots), self.variables() | dict(roots), None, (), limit_mb, seconds)

    def _find_imports(self, variables: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
        """Finds the variables that another kernel can import, with the module and the name for each."""
        found: dict[str, tuple[str, str]] = {}
        for module in filter(libraries.owns, self._starred):
            own = attributes(sys.modules.get(module))
            found |= {name: (module, name) for name in own.keys() & variables if own[name] is variables[name]}
        rest = (name for name, value in variables.items() if name not in found and type(value) not in ATOMS)
        return found | {name: path for name in rest if (path := reducers.import_path(variables[name]))}

    def _take(
        self,
        reached: list[str],
        variables: dict[str, Any],
        others: list[str] | None,
        rebound: Collection[str],
        limit_mb: float | None,
        seconds: float,
    ) -> Snapshot:
        """Takes a snapshot. `others` is None for one of a step, and `rebound` names what the cell may assign."""
        began, deadline, switches = time.time(), time.monotonic() + seconds, _switches()
        with quiet.unnoticed():
            watched = {name: variables[name] for name in others or ()} if quiet.threads_at_work() else {}
            digests = _digests(watched)
            failed: dict[str, str] = {}
            # Pickling gets a second more, since without the objects the storages would be of no use.
            while not (tried := _Pickling(self, variables, failed, seconds + 1)).add_all(reached, others):
                pass  # a variable has spoiled the output, and must cost no other
            snapshot, host = tried.snapshot, _HostData(tried.snapshot, tried.pickler)
            snapshot.time, snapshot.folder, snapshot.switches = began, os.getcwd(), switches
            snapshot.identities = {name: id(value) for name, value in variables.items()}
            host.digest_late_objects()
            storages = snapshot.storages.values()
            on_gpu = [stored for stored in storages if stored.device != HOST and stored.size]
            on_gpu = [stored for stored in on_gpu if others is not None or stored.priority != CopyPriority.GRADIENT]
            limit = self.mirror.limit(limit_mb) if on_gpu or any(stored.size > LARGE for stored in storages) else 0
            spans = spans_that_fit(on_gpu, limit) if on_gpu and not torch.cuda.is_current_stream_capturing() else []
            self.mirror.refresh(spans, limit, deadline, keep_others=others is None)
            host.copy(rebound, limit - self.mirror.size, deadline)
            host.outline_variables(variables)
            if watched:
                snapshot.torn = [stored.key for stored in self.mirror.changed_since(spans)]
                snapshot.unsteady = [name for name, digest in _digests(watched).items() if digest != digests[name]]
            for stored in set(storages).difference(snapshot.held):
                stored.source = None
            for late in snapshot.late.values():
                late.value = None
            del host, tried  # with the pickler, before collections start again
        return snapshot


class _Pickling:
    """One try at pickling the variables. A method returns False if a variable has spoiled the output.

    The next try leaves that variable for later, or finds it in `failed`, which holds the reasons by name.
    """

    def __init__(self, owner: Snapshotter, variables: dict[str, Any], failed: dict[str, str], seconds: float) -> None:
        self._owner, self._variables, self._failed = owner, variables, failed
        self.snapshot, self._output = Snapshot(owner.namespace, tuple(owner.submodules)), _LimitedOutput()
        self.pickler = Pickler(self._output, self.snapshot, time.monotonic() + seconds)
        self.pickler.met = {id(value): False for value in variables.values() if type(value) in CONTAINERS}
        self._seen: set[str] = set()
        self.snapshot.streams["reached"] = {"names": [], "skipped": {}}
        self.snapshot.streams["others"] = {"names": [], "skipped": {}, "follows": "reached"}

    def add_all(self, reached: list[str], others: list[str] | None) -> bool:
        self.pickler.keeps_optimizer_state = others is not None
        with bounded_recursion():
            if is_whole := self._add_reached(reached) and self._add_others(others or ()):
                self.snapshot.data = self._output.getvalue()
        return is_whole

    def _add_reached(self, names: Collection[str]) -> bool:
        """Adds these variables, those that their functions read, and the other names of their parts."""
        variables, seen = self._variables, self._seen
        while names:
            seen.update(names)
            for name in sorted(names, key=self._order):
                if not self._add(name, True, self._failed.get(name)):
                    return False
            names = [name for name in sorted(self.pickler.globals_read - seen) if name in variables]
            names = names or [name for name in variables if name not in seen and self.pickler.has_met(variables[name])]
        self.snapshot.reached_count = self.snapshot.count
        return True

    def _add_others(self, names: Collection[str]) -> bool:
        """Adds those of these variables that were not reached. A large one on the host is left for later."""
        left, used = _ALL_UNREACHED, self._owner.used
        unreached = (name for name in names if name not in self._seen)
        for name in sorted(unreached, key=lambda name: (name not in used, self._order(name))):
            value = self._variables[name]
            reason = self._failed.get(name) or (_NO_TIME if self._owner.too_slow.get(name) == id(value) else None)
            if not reason and type(value) not in ATOMS and self._order(name) > 1 and not self.pickler.has_met(value):
                allowed = max(_ALWAYS_QUICK, min(_EACH_UNREACHED, left))
                walked = DigestWalk(Budget(allowed), until_model=True).of(value)
                left -= allowed - int(walked.budget.references)
                if not (walked.complete or walked.has_model or (walked.gpu and name in used)):
                    reason = NOT_COPIED if walked.gpu else None
                    if not reason and traits_of(type(value)).method != "code":
                        self.snapshot.defer(value, name, False)
            if not self._add(name, False, reason):
                return False
        return True

    def _add(self, name: str, reached: bool, reason_to_skip: str | None) -> bool:
        value = self._variables[name]
        listing = self.snapshot.streams["reached" if reached else "others"]
        if reason_to_skip:
            listing["skipped"][name] = reason_to_skip
            return True
        is_too_large = self._owner.too_large.get(name) == id(value)
        if is_too_large and not self.pickler.has_met(value):
            self.snapshot.defer(value, name, reached)
        self._output.room = _MAX_PICKLED_BYTES
        try:
            self.pickler.add(name, value, reached)
        except OverLimit:
            if name in self.pickler.with_gpu or is_too_large:
                self._failed[name], self._owner.too_slow[name] = _NO_TIME, id(value)
            else:
                self._owner.too_large[name] = id(value)
            return False
        except Exception as error:
            faults.note(f"pickling {name}", error)
            self._failed[name] = f"something that cannot be saved ({type(error.__cause__ or error).__name__})"
            return False
        listing["names"].append(name)
        return True

    def _order(self, name: str) -> int:
        """Puts tensors and models first, then optimizers. Memory is charged to the first variable that reaches it."""
        value = self._variables[name]
        return 0 if is_a(value, torch.Tensor, torch.nn.Module) else 1 if is_a(value, torch.optim.Optimizer) else 2


class _HostData:
    """Copies the small host memory of a snapshot, and takes digests by which to tell whether the rest has changed."""

    def __init__(self, snapshot: Snapshot, pickler: Pickler) -> None:
        self._snapshot, self._pickler, self._with_gpu = snapshot, pickler, frozenset(pickler.with_gpu)
        # A variable with GPU data comes back only if its late parts are unchanged, so more is spent on those.
        self._budgets = {
            (True, True): Budget(1_000_000, 512 * LARGE),  # by whether the variable is reached and holds GPU data
            (True, False): Budget(50_000, 32 * LARGE),
            (False, True): Budget(200_000, 64 * LARGE),
            (False, False): Budget(10_000, 4 * LARGE),
        }

    def digest_late_objects(self) -> None:
        """Takes the digests of late objects. That finds the GPU tensors inside them, so it comes before the copying."""
        for late in list(self._snapshot.late.values()):
            budget = self._budget(late)
            budget.references = max(budget.references, 1000)  # a small object is always looked into
            walked = DigestWalk(budget).of(late.value)
            late.digest = None if walked.opaque else walked.whole_digest
            self._snapshot.known.update(walked.seen if walked.complete else ())
            self._pickler.note_gpu_tensors(walked.gpu, late)

    def copy(self, rebound: Collection[str], room: float, deadline: float) -> None:
        """Copies small host memory, and marks the rest as late.

        Up to `room` bytes of late storages are held, since `model.cuda()` or `x = x.cuda()` would free them.
        """
        left = {True: _COPIED_REACHED, False: _COPIED_OTHERS}
        on_host = [stored for stored in self._snapshot.storages.values() if stored.device == HOST or not stored.size]
        for stored in sorted(on_host, key=lambda stored: (not stored.reached, stored.size)):
            reached, is_foreign = stored.reached, stored.late
            stored.late = bool(stored.size) and (is_foreign or stored.size > min(LARGE, left[reached]))
            if not stored.late:
                left[reached] -= stored.size
                stored.data = bytes(host_bytes(stored.address, stored.size))
                continue
            budget = self._budget(stored)
            if type(stored.source) is UntypedStorage:
                stored.weak = StorageWeakRef(stored.source)
                may_move = stored.priority != CopyPriority.INPUT or stored.variable in rebound
                if reached and may_move and stored.size <= room:
                    room, budget = room - stored.size, Budget(0, math.inf)
                    self._snapshot.held.append(stored)
            if not is_foreign and stored.size <= budget.bytes and time.monotonic() < deadline:
                budget.bytes -= stored.size
                stored.checksum = host_checksum(stored.address, stored.size)

    def outline_variables(self, variables: Mapping[str, Any]) -> None:
        """Takes the outlines of the variables that are on the host, if any data is late. Its holders come first."""
        snapshot, left = self._snapshot, _ALL_OUTLINES
        if not (left_out := snapshot.left_out()):
            return
        holders = {each.variable for each in snapshot.late_data()}
        on_gpu = {stored.variable for stored in snapshot.storages.values() if stored.device != HOST}
        names = [name for stream in snapshot.streams.values() for name in stream["names"] if name not in on_gpu]
        for name in sorted(names, key=lambda name: name not in holders):
            value = variables[name]
            is_small_atom = type(value) in ATOMS and id(value) not in left_out
            if is_small_atom or (left < 0 and name not in holders):
                continue
            walked = outline(value, left_out)
            left -= EACH_OUTLINE - int(walked.budget.references)
            if (digest := walked.whole_digest) is not None:
                snapshot.outlines[id(value)] = digest
                snapshot.known.update(walked.seen)
        if snapshot.late:
            memo = self._pickler.memo.copy()
            snapshot.places = {identity: memo[identity][0] for identity in snapshot.known if identity in memo}

    def _budget(self, late: Stored | Deferred) -> Budget:
        return self._budgets[late.reached, late.variable in self._with_gpu]


class _LimitedOutput(io.BytesIO):
    room = 0  # bytes

    def write(self, data: Any) -> int:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverLimit
        return super().write(data)


def _digests(values: Mapping[str, object]) -> dict[str, int]:
    return {name: DigestWalk(Budget(100_000, 8 * LARGE)).of(value).digest for name, value in values.items()}


def _switches() -> dict[str, Any]:
    """Reads torch's global settings, for a replay."""
    context = getattr(torch_internals.default_device_context or None, "device_context", None)
    on_gpu = torch_internals.default_device_type() == "cuda"
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": str(context.device) if context else "cuda" if on_gpu else "cpu",
        "grad": torch.is_grad_enabled(),
    }
