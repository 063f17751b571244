"""Decides what the recorder copies for one call, and where each piece lies within the ring's entry."""

from __future__ import annotations

import marshal

import torch
from torch import Tensor

from . import ring
from .evidence import probe
from .evidence.verdict import DTYPE_NAMES, facts_of
from .evidence.violation import first_violation
from .rules import Check

_HEADER_BYTES = ring.ENTRY.size
_MARSHAL_VERSION = 2  # later ones look for repeated objects, which takes longer than writing them again

Slot = tuple[Tensor, int, int]  # what to copy, how many bytes from its start, and to which offset in the entry
Layout = tuple[bytes, int, list[Slot]]  # the entry's description, its size and its slots


def lay_out(record: bytes, checks: list[Check]) -> Layout:
    """The usual call has one small argument that can be copied as it lies. That takes no operator, and little else."""
    check, last = checks[0], checks[-1]
    tensor = check[0]
    if (last is check or (len(checks) == 2 and last[0] is tensor)) and tensor.is_cuda:
        facts = facts_of(check)
        shape, dtype = facts[8], facts[9]
        if tensor.is_contiguous():
            size = tensor.nbytes
        else:
            shape, size = _unexpanded(shape, tensor)
        if 0 < size <= probe.WHOLE_BYTES:
            described = [(facts, [0], None)] if last is check else [(facts, [0], None), (facts_of(last), [0], None)]
            description = marshal.dumps((record, described, [(dtype, shape, 0)]), _MARSHAL_VERSION)
            first = (_HEADER_BYTES + len(description) + 15) & ~15
            return description, first + ((size + 15) & ~15), [(tensor, size, first)]
    return _lay_out_probes(record, checks)


def device_of(checks: list[Check]) -> int:
    on_gpu = (tensor for check in checks for tensor in check[:2] if tensor is not None and tensor.is_cuda)
    tensor = next(on_gpu, None)
    return torch.cuda.current_device() if tensor is None else tensor.get_device()


def _unexpanded(shape: tuple[int, ...], tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """The shape and bytes of the contiguous tensor that this one was expanded from: 0 bytes if there is none."""
    sizes, count = [], 1
    for size, stride in zip(shape[::-1], tensor.stride()[::-1], strict=True):
        if stride and size > 1 and stride != count:
            return shape, 0
        sizes.append(size if stride else 1)
        count *= sizes[-1]
    return tuple(sizes[::-1]), count * tensor.itemsize


def _lay_out_probes(record: bytes, checks: list[Check]) -> Layout:
    parts, described = _probe_all(checks)
    payloads: list[ring.Payload] = []
    size = 0
    for part in parts:
        payloads.append((DTYPE_NAMES[part.dtype], tuple(part.shape), size))
        size += ring.aligned(part.nbytes)
    description = marshal.dumps((record, described, payloads), _MARSHAL_VERSION)
    first = ring.aligned(_HEADER_BYTES + len(description))
    slots = [(part, part.nbytes, first + payload[2]) for part, payload in zip(parts, payloads, strict=True)]
    return description, first + size, slots


def _probe_all(checks: list[Check]) -> tuple[list[Tensor], list[ring.Described]]:
    parts: list[Tensor] = []
    described: list[ring.Described] = []
    whole, numbers = None, [0]
    for check in checks:
        if not check.tensor.is_cuda:
            # An index on the host can be judged at once. A bad one is sent to the GPU and copied back from there,
            # since only the arrival of such a copy shows that the GPU got as far as this call.
            if first_violation([check]) is None:
                continue
            check = check._replace(tensor=check.tensor.to(torch.device("cuda", device_of(checks)), non_blocking=True))
        geometries = None
        if check.tensor is not whole:  # two checks of one small argument share its copy
            own, geometries = probe.probe(check)
            numbers = list(range(len(parts), len(parts) + len(own)))
            parts += [part.contiguous() for part in own]
            whole = check.tensor if geometries is None else None
        described.append((facts_of(check), numbers, geometries))
    return parts, described
