"""Judges a call's arguments while they still exist, at the cost of one wait for the GPU."""

import torch
from torch import Tensor

from ...report.finding import EvidenceSource
from ...support import faults, memory
from ..rules.check import INDEX_KINDS, Check, allows
from . import verdict
from .findings import finding_from
from .verdict import CallSite, CheckFacts, Evidence, compact, ends_of, facts_of, passes, passes_whole, pieces

_PIECE_ELEMENTS = 2**20
_BYTES_TO_DESCRIBE = 64  # one element. Its copy, its flags and sorting it take about 40


def first_violation(checks: list[Check]) -> Check | None:
    """Returns the first check that the values break, or None if all pass."""
    if not checks:
        return None
    tensor = checks[0].tensor
    try:
        if len(checks) <= 2 and checks[-1].tensor is tensor:
            unique = tensor if tensor.is_contiguous() else compact(tensor)
            if unique.nbytes <= verdict.WHOLE_BYTES:
                return _first_on_one_small_argument(checks, unique)
        probes = [verdict.probe(check) for check in checks]
        fetched = iter(_to_host([part for parts, _ in probes for part in parts]))
    except torch.OutOfMemoryError:  # too full for a probe's scratch, though perhaps not for the call itself
        shapes = ((check, check.tensor.shape) for check in checks)
        return next((check for check, shape in shapes if not passes(check, shape, [_whole(check)], False)), None)
    for check, (on_device, geometries) in zip(checks, probes, strict=True):
        if not passes(check, check.tensor.shape, [next(fetched) for _ in on_device], geometries is not None):
            return check
    return None


def _first_on_one_small_argument(checks: list[Check], unique: Tensor) -> Check | None:
    """Judges the usual call, with as few operator calls as it can, since those are most of its cost."""
    first = checks[0]
    if len(checks) == 1 and first.kind in INDEX_KINDS and unique.numel() == 1:
        return None if allows(first, unique.item()) else first
    values = (unique.detach() if unique.requires_grad else unique).cpu()
    ends = ends_of(values)
    for check in checks:
        if not passes_whole(check, first.tensor.shape, values, ends):
            return check
    return None


def evidence_of(
    check: Check, where: CallSite, source: EvidenceSource, runs: int | None, device: str | None = None
) -> Evidence:
    """Returns all that can be said of a check that `first_violation` gave. Only the host's memory limits its size."""
    if check.reported_low is not None:
        check = check._replace(low=check.reported_low)
    parts: list[Tensor] = []
    geometries: list[verdict.Geometry] | None = None
    with faults.optional("fetching the bad values"):
        unique = compact(check.tensor.detach())
        if unique.numel() * _BYTES_TO_DESCRIBE < memory.available():
            parts = [_whole(check)]
        else:
            on_device, geometries = verdict.probe(check)
            parts = _to_host(on_device)
    device = device or str((check.tensor if check.other is None else check.other).device)
    return finding_from(CheckFacts(*facts_of(check)), parts, geometries, where, source, device, runs)


def _whole(check: Check) -> Tensor:
    """Copies the compacted argument to the host, in pieces: a strided tensor first needs a dense copy on the GPU."""
    unique = compact(check.tensor.detach())
    copy = torch.empty(unique.shape, dtype=unique.dtype, device="cpu")
    for piece, dim, start in pieces(unique, _PIECE_ELEMENTS):
        (copy if piece is unique else copy.narrow(dim, start, piece.shape[dim])).copy_(piece)
    return copy


def _to_host(parts: list[Tensor]) -> list[Tensor]:
    """Copies the parts in one transfer. It avoids pinned memory, as freeing that after a failure aborts the process."""
    remote = {id(part): part for part in parts if part.is_cuda}
    if len(remote) <= 1:
        copies = {key: part.cpu() for key, part in remote.items()}
        return [copies.get(id(part), part) for part in parts]
    widest_first = sorted(remote.values(), key=lambda part: -part.itemsize)  # so that each stays aligned
    raw = [part.reshape(-1).contiguous().as_strided((part.numel(),), (1,)).view(torch.uint8) for part in widest_first]
    copies = dict(zip(map(id, widest_first), torch.cat(raw).cpu().split([len(each) for each in raw]), strict=True))
    return [copies[id(part)].view(part.dtype).view(part.shape) if part.is_cuda else part for part in parts]
