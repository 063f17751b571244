"""The one constructor of findings. It works through an argument in chunks, so that any size fits in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ...report import MAX_POSITIONS, MAX_VALUES, Finding, Spread, TensorInfo, Valid, Value, plain
from ...report.finding import EvidenceSource
from ...support import faults
from ..rules.check import INDEX_KINDS, is_bad
from .elements import chunks, first_true, unravel, widen
from .picture import sketch
from .probe import MEASURED_KINDS, Geometry, measure, position
from .verdict import CallSite, CheckFacts, Evidence

_TOTALS = ("total", "mask_total")
_MAX_EXPANDED = 2**22
_MAX_DISTINCT = 2**20


def finding_from(
    facts: CheckFacts,
    parts: list[Tensor],
    geometries: list[Geometry] | None,
    where: CallSite,
    source: EvidenceSource,
    device: str,
    runs: int | None,
) -> Evidence:
    """The evidence for a check that did not pass. `parts` are a probe's, on the CPU; with none, no value is named."""
    finding = Finding(
        where.op,
        where.call,
        source,
        where.site,
        bound=int(facts.high) + 1 if facts.kind in INDEX_KINDS and facts.high is not None else None,
        tensors=[TensorInfo(facts.name, list(facts.shape), facts.dtype)],
        valid=Valid(facts.kind, facts.low, facts.high, facts.ignore),
        device=device,
        runs=runs,
        backward=where.backward,
        frames=list(where.frames),
        message=facts.message,
        unchecked=where.unchecked,
    )
    if facts.other:
        finding.tensors.append(TensorInfo(facts.other_name, list(facts.other[0]), facts.other[1], facts.dim))
    evidence = Evidence(finding, limit_address=facts.other[2] if facts.other else None)
    with faults.optional("listing the bad values"):
        if parts and geometries is not None:
            _describe_extremes(finding, parts, geometries)
        elif parts:
            evidence.values = parts[0].expand(facts.shape)
            _describe_whole(finding, parts[0], evidence.values)
    if facts.kind in _TOTALS:
        finding.bad_positions, finding.position_values = [], []
    return evidence


def _describe_whole(finding: Finding, unique: Tensor, expanded: Tensor) -> None:
    valid = finding.valid
    # A hugely expanded index is described by its first copy.
    source = unique if expanded.numel() > _MAX_EXPANDED and valid.kind not in _TOTALS else expanded
    copies = expanded.numel() // source.numel()
    values = measure(source, valid.kind).contiguous()
    bad = torch.cat([is_bad(chunk, valid) for chunk in chunks(values)]).view(values.shape)
    finding.bad_count = int(bad.count_nonzero()) * copies
    finding.bad_positions = [unravel(flat, bad.shape) for flat in first_true(bad, MAX_POSITIONS)]
    finding.position_values = [plain(values[tuple(where)].item()) for where in finding.bad_positions]
    finding.bad_values = _distinct(chunk[flags] for chunk, flags in zip(chunks(values), chunks(bad), strict=True))
    finding.spread = _spread(unique, valid)
    if values.shape == source.shape:
        with faults.optional("the picture"):
            finding.picture = sketch(source, bad, finding)
            for counted in finding.picture.bars:
                counted.count *= copies


def _describe_extremes(finding: Finding, parts: list[Tensor], geometries: list[Geometry]) -> None:
    values = torch.stack([value.reshape(()) for value in parts[::2]])
    bad = is_bad(values, finding.valid)
    seen = {
        tuple(position(int(flat), geometry)): plain(value.item())
        for value, flat, geometry, wrong in zip(values, parts[1::2], geometries, bad, strict=True)
        if wrong
    }
    finding.bad_positions = [list(where) for where in sorted(seen)][:MAX_POSITIONS]
    finding.position_values = [seen[tuple(where)] for where in finding.bad_positions]
    finding.bad_values = _distinct([values[bad]])
    if finding.valid.ignore is None and finding.valid.kind not in MEASURED_KINDS:
        lowest, highest = values.min().item(), values.max().item()
        finding.spread = Spread(lowest if math.isfinite(lowest) else None, highest if math.isfinite(highest) else None)


def _distinct(pieces: Iterable[Tensor]) -> list[Value]:
    """Sorted, with NaN last. Non-finite values survive the cut, since they tell the most."""
    finite: set[float] = set()
    non_finite: set[str] = set()
    for piece in map(widen, pieces):
        tests = {"-inf": piece.isneginf(), "inf": piece.isposinf(), "nan": piece.isnan()}
        non_finite.update(name for name, found in tests.items() if found.any())
        finite.update(piece[piece.isfinite()].unique()[:MAX_VALUES].tolist())
    kept = sorted(finite)[: MAX_VALUES - len(non_finite)]
    return [*non_finite & {"-inf"}, *kept, *sorted(non_finite - {"-inf"})]


def _spread(values: Tensor, valid: Valid) -> Spread:
    ends: list[float] = []
    distinct = None if values.is_floating_point() else torch.empty(0, dtype=torch.int64, device="cpu")
    for chunk in map(widen, chunks(values)):
        if chunk.is_floating_point():
            chunk = chunk[chunk.isfinite()]
        elif valid.ignore is not None:
            chunk = chunk[chunk != valid.ignore]
        if len(chunk):
            ends += chunk.min().item(), chunk.max().item()
        if distinct is not None:
            distinct = torch.cat([distinct, chunk]).unique()
            distinct = distinct if len(distinct) <= _MAX_DISTINCT else None
    return Spread(min(ends), max(ends), None if distinct is None else len(distinct)) if ends else Spread()
