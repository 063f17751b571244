"""Decides what the recorder copies for one call, and where each piece lies within the ring's entry."""

from __future__ import annotations

import marshal
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules import Check
from ..rules.evidence import DTYPE_NAMES, facts_of
from ..rules.probe import compact, probe
from . import ring
from .callers import Caller
from .guard import first_violation

_MAX_REMEMBERED = 1024


class Layout(NamedTuple):
    description: bytes
    size: int
    slots: list[tuple[int, int, int]]  # each part's number, size and offset


class Layouts:
    """A loop repeats its calls with the same shapes, so the usual call, with one small argument, is laid out once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Layout, bool]] = {}  # and whether the argument can be copied as it is

    def of(self, checks: list[Check], caller: Caller) -> tuple[Layout, list[Tensor]]:
        """The layout, and the memory to copy into each of its slots."""
        check = checks[0]
        tensor, other = check[0], check[1]
        key = None
        last = checks[-1]
        if len(checks) <= 2 and last[0] is tensor and last[1] is other and tensor.is_cuda:
            limit = None if other is None else (other.shape, other.dtype)
            key = (
                caller.record,
                check[2:],
                last is check or last[2:],
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                limit,
            )
            if known := self._known.get(key):
                return known[0], [tensor if known[1] else compact(tensor).contiguous()]
        parts, described = _probe_all(checks)
        layout = _lay_out(caller, parts, described)
        if key and described[0][2] is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known = {}
            self._known[key] = layout, parts[0].data_ptr() == tensor.data_ptr()
        return layout, parts


def device_of(checks: list[Check]) -> int:
    on_gpu = (tensor for check in checks for tensor in check[:2] if tensor is not None and tensor.is_cuda)
    tensor = next(on_gpu, None)
    return torch.cuda.current_device() if tensor is None else tensor.get_device()


def _probe_all(checks: list[Check]) -> tuple[list[Tensor], list[ring.Described]]:
    parts: list[Tensor] = []
    described: list[ring.Described] = []
    whole, numbers = None, [0]
    for check in checks:
        if not check.tensor.is_cuda:
            # An index on the host can be judged at once. A bad one goes round by the GPU, to prove the GPU got here.
            if first_violation([check]) is None:
                continue
            check = check._replace(tensor=check.tensor.to(torch.device("cuda", device_of(checks)), non_blocking=True))
        geometries = None
        if check.tensor is not whole:  # two checks of one small argument share its copy
            own, geometries = probe(check)
            numbers = list(range(len(parts), len(parts) + len(own)))
            parts += [part.contiguous() for part in own]
            whole = check.tensor if geometries is None else None
        described.append((facts_of(check, address=False), numbers, geometries))
    return parts, described


def _lay_out(caller: Caller, parts: list[Tensor], described: list[ring.Described]) -> Layout:
    payloads: list[ring.Payload] = []
    size = 0
    for part in parts:
        payloads.append((DTYPE_NAMES[part.dtype], tuple(part.shape), size))
        size += ring.aligned(part.nbytes)
    description = marshal.dumps((caller.record, described, payloads))
    first = ring.aligned(ring.ENTRY.size + len(description))
    slots = [(number, part.nbytes, first + payloads[number][2]) for number, part in enumerate(parts)]
    return Layout(description, first + size, slots)
