"""Before a cell, copies small host memory, and takes digests by which to tell later whether the rest has changed."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ..program.objects.sizes import LARGE
from .digest import ATOMS, Budget, DigestWalk
from .memory_blocks import host_bytes, host_checksum
from .pickler import Pickler
from .references import HOST, CopyPriority, Deferred, Interest, Snapshot, Stored

_COPIED_REACHED, _COPIED_OTHERS = 32 * LARGE, 16 * LARGE
_EACH_OUTLINE, _ALL_OUTLINES = 30_000, 100_000  # references
_MAX_OUTLINED_BYTES = 64 * LARGE


def outline(value: object, left_out: Collection[object]) -> DigestWalk:
    """Takes the digest of a value on the host, without its late parts."""
    return DigestWalk(Budget(_EACH_OUTLINE, _MAX_OUTLINED_BYTES), left_out, until_gpu=True).of(value)


class HostData:
    """Adds the host's part to a snapshot that `pickler` has just pickled."""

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
        for stored in sorted(on_host, key=lambda stored: (stored.interest, stored.size)):
            reached, is_foreign = stored.interest == Interest.REACHED, stored.late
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
            left -= _EACH_OUTLINE - int(walked.budget.references)
            if (digest := walked.whole_digest) is not None:
                snapshot.outlines[id(value)] = digest
                snapshot.known.update(walked.seen)
        if snapshot.late:
            memo = self._pickler.memo.copy()
            snapshot.places = {identity: memo[identity][0] for identity in snapshot.known if identity in memo}

    def _budget(self, late: Stored | Deferred) -> Budget:
        return self._budgets[late.interest == Interest.REACHED, late.variable in self._with_gpu]
