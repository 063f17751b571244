"""Keeps a `pin_memory=True` loop from aborting the process after a failure.

Freeing a pinned tensor records a CUDA event. On a dead context that throws inside a destructor, which ends the process
before Python has seen any error.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from ..support import faults, torch_internals
from . import context, runtime
from .intercept import uncompiled
from .pages import keep_forever

_SETTING = "pinned_free_catch_all"
_use_count, _identity = torch_internals.storage_use_count, torch_internals.storage_identity
_holder: "PinnedHolder | None" = None


class CatchAllSetting:
    """From torch 2.14: tells the allocator to swallow the error of freeing pinned memory on a dead context."""

    def __init__(self) -> None:
        self._wanted = True
        self._added = False
        # Any earlier, and a PYTORCH_CUDA_ALLOC_CONF that the notebook sets later would go unread.
        torch_internals.when_cuda_starts(self._apply)

    def tidy(self) -> None:
        if torch.cuda.is_initialized():
            self._apply()  # the user may have replaced the settings

    def _apply(self) -> None:
        with faults.optional("protecting pinned memory"):  # or it would break the user's first use of CUDA
            settings = torch_internals.allocator_settings()
            if self._wanted and _SETTING not in settings:  # it must be appended, or the user's other settings are reset
                torch_internals.set_allocator_settings(",".join(filter(None, [settings, f"{_SETTING}:True"])))
                self._added = True

    def remove(self, context_lost: bool) -> None:
        self._wanted = False
        if self._added and not context_lost:
            others = [part for part in torch_internals.allocator_settings().split(",") if _SETTING not in part]
            torch_internals.set_allocator_settings(",".join([*filter(None, others), f"{_SETTING}:False"]))
            torch_internals.set_allocator_settings(",".join(others))


class PinnedHolder:
    """Before torch 2.14: holds what `pin_memory` returns, and frees it only right after a query finds no failure."""

    def __init__(self) -> None:
        global _holder
        if not _use_count:
            raise torch_internals.Unsupported("this torch cannot count the users of a storage")
        self._held: list[torch.UntypedStorage] = []
        self._tidy_at = 0  # someone who pins a whole dataset must not pay for a scan of it each time
        self._lock = threading.Lock()
        _register_kernel()
        _holder = self

    def hold(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self._held.append(storage)

    def tidy_if_due(self) -> None:
        if len(self._held) >= self._tidy_at:
            self.tidy()

    def tidy(self) -> None:
        """Frees the storages that nothing else uses, if every GPU is well."""
        with self._lock:
            in_use = [storage for storage in self._held if _use_count(_identity(storage)) > 1]
            if len(in_use) < len(self._held) and _context_answers():
                self._held = in_use
            self._tidy_at = len(self._held) * 9 // 8

    def remove(self, context_lost: bool) -> None:
        global _holder
        if _holder is self:
            _holder = None
        if context_lost:
            keep_forever(self._held)
        self._held = []


@functools.cache
def _register_kernel() -> torch.library.Library:
    """Hooks `pin_memory` for good, as intercept.py does its operators. Returns the library, for the cache to keep."""
    below = torch_internals.dispatch_keys_after(torch_internals.DispatchKey.BackendSelect)

    def pin(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        if (holder := _holder) is not None:
            holder.tidy_if_due()
        result: Tensor = torch_internals.pin_memory.redispatch(keyset & below, *args, **kwargs)
        if holder is not None and result.layout == torch.strided:
            holder.hold(result.untyped_storage())
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl(torch_internals.pin_memory, uncompiled(pin), "BackendSelect", with_keyset=True)
    return library


def _context_answers() -> bool:
    """Says whether each GPU in use answers a query without an error."""
    try:
        for device in context.used_devices():  # asking the current one could create a context on an unused GPU
            if runtime.is_capturing(device):
                return False
            runtime.is_idle(device)
    except RuntimeError:
        return False
    return True


def prevent_aborts() -> CatchAllSetting | PinnedHolder:
    can_set = torch_internals.allocator_settings and torch_internals.set_allocator_settings
    if torch.__version__ >= "2.14" and can_set and torch_internals.when_cuda_starts:
        return CatchAllSetting()
    return PinnedHolder()
