"""Before a cell, copies small host memory, and takes digests by which to tell later whether the rest has changed."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ..program.objects.sizes import LARGE
from .digest import ATOMS, Budget, DigestWalk
from .memory_blocks import host_checksum
from .references import HOST, CopyPriority, Interest, Stored
from .variables import Pickled

_COPIED_REACHED, _COPIED_OTHERS = 32 * LARGE, 16 * LARGE
_EACH_OUTLINE, _ALL_OUTLINES = 30_000, 100_000  # references
_MAX_OUTLINED_BYTES = 64 * LARGE


@dataclass
class Outlines:
    """Digests of the variables on the host, without their late parts."""

    digests: dict[str, int] = field(default_factory=dict)
    roots: dict[int, int] = field(default_factory=dict)  # the same, by id() of the variable's value
    known: set[int] = field(default_factory=set)  # id() of each object in them, and in late objects
    places: dict[int, int] = field(default_factory=dict)  # by id(): where the pickle's memo has a known container


def outline(value: object, left_out: Collection[object]) -> DigestWalk:
    return DigestWalk(Budget(_EACH_OUTLINE, _MAX_OUTLINED_BYTES), left_out, until_gpu=True).of(value)


class HostData:
    def __init__(self, pickled: Pickled, deadline: float) -> None:
        self._pickled, self._references, self._deadline = pickled, pickled.references, deadline
        # A variable with GPU data comes back only if its late parts are unchanged, so more is spent on those.
        self._budgets = {
            (True, True): Budget(1_000_000, 512 * LARGE),  # by whether the variable is reached and holds GPU data
            (True, False): Budget(50_000, 32 * LARGE),
            (False, True): Budget(200_000, 64 * LARGE),
            (False, False): Budget(10_000, 4 * LARGE),
        }
        self._known: set[int] = set()

    def digest_late_objects(self) -> None:
        """First, since it finds the GPU tensors inside them."""
        for late in list(self._references.late.values()):
            budget = self._budget(late.variable, late.interest)
            budget.references = max(budget.references, 1000)  # a small object is always looked into
            walked = DigestWalk(budget).of(late.value)
            late.digest = walked.proof
            self._known.update(walked.seen if walked.complete else ())
            self._pickled.pickler.note_gpu_tensors(walked.gpu, late.variable, late.interest)

    def copy(self, rebound: Collection[str], room: float) -> list[Stored]:
        """Returns the late storages to hold until the cell ends, since `model.cuda()` or `x = x.cuda()` frees them."""
        left = {True: _COPIED_REACHED, False: _COPIED_OTHERS}
        held = []
        on_host = [stored for stored in self._references.storages.values() if stored.device == HOST or not stored.size]
        for stored in sorted(on_host, key=lambda stored: (stored.interest, stored.size)):
            reached, is_foreign = stored.interest == Interest.REACHED, stored.late
            if not stored.size or (not is_foreign and stored.size <= min(LARGE, left[reached])):
                left[reached] -= stored.size
                stored.data, stored.late = ctypes.string_at(stored.address, stored.size) if stored.size else b"", False
                continue
            stored.late = True
            budget = self._budget(stored.variable, stored.interest)
            if type(stored.source) is UntypedStorage:
                stored.weak = StorageWeakRef(stored.source)
                may_move = stored.priority != CopyPriority.INPUT or stored.variable in rebound
                if reached and may_move and stored.size <= room:
                    room, budget = room - stored.size, Budget(0, math.inf)
                    held.append(stored)
            if not is_foreign and stored.size <= budget.bytes and time.monotonic() < self._deadline:
                budget.bytes -= stored.size
                stored.checksum = host_checksum(stored.address, stored.size)
        return held

    def outlines(self, variables: Mapping[str, Any]) -> Outlines:
        found, left = Outlines(known=self._known), _ALL_OUTLINES
        if not (left_out := self._references.left_out()):
            return found
        pickled = self._pickled
        holders = {late.variable for late in self._references.late.values()}
        holders.update(stored.variable for stored in self._references.storages.values() if stored.late)
        on_gpu = {stored.variable for stored in self._references.storages.values() if stored.device != HOST}
        for name in sorted([*pickled.reached, *pickled.others], key=lambda name: name not in holders):
            value = variables[name]
            if (
                name in on_gpu
                or (type(value) in ATOMS and id(value) not in left_out)
                or (left < 0 and name not in holders)
            ):
                continue
            walked = outline(value, left_out)
            left -= _EACH_OUTLINE - int(walked.budget.references)
            if walked.complete and not walked.unread:
                found.digests[name] = found.roots[id(value)] = walked.digest
                found.known.update(walked.seen)
        if self._references.late:
            memo = pickled.pickler.memo.copy()
            found.places = {identity: memo[identity][0] for identity in found.known if identity in memo}
        return found

    def _budget(self, variable: str, interest: Interest) -> Budget:
        return self._budgets[interest == Interest.REACHED, variable in self._pickled.with_gpu]
