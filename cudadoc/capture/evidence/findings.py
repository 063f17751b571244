"""The one constructor of findings."""

import math

import torch
from torch import Tensor

from ...report import MAX_POSITIONS, MAX_VALUES, Finding, Spread, TensorInfo, Valid, Value, plain
from ...report.finding import EvidenceSource
from ...support import faults
from ..rules.check import INDEX_KINDS, MEASURED_KINDS, TOTAL_KINDS, is_bad
from .elements import NON_FINITE, first_true, unravel, widen
from .picture import sketch
from .verdict import CallSite, CheckFacts, Evidence, Geometry, ends_of, measure, position

_MAX_EXPANDED = 2**22


def finding_from(
    facts: CheckFacts,
    parts: list[Tensor],
    geometries: list[Geometry] | None,
    where: CallSite,
    source: EvidenceSource,
    device: str,
    runs: int | None,
) -> Evidence:
    """Returns the evidence for a failed check. `parts` are a probe's, on the CPU; with none, no value is named."""
    finding = Finding(
        where.op,
        where.call,
        source,
        where.site,
        bound=int(facts.high) + 1 if facts.kind in INDEX_KINDS and facts.high is not None else None,
        tensors=[TensorInfo(facts.name, list(facts.shape), facts.dtype)],
        valid=facts.valid,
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
    if facts.kind in TOTAL_KINDS:
        finding.bad_positions, finding.position_values = [], []
    return evidence


def _describe_whole(finding: Finding, unique: Tensor, expanded: Tensor) -> None:
    """Fills in the bad values from the whole argument. `unique` is that argument without its expanded copies."""
    valid = finding.valid
    # A hugely expanded index is described by its first copy.
    source = unique if expanded.numel() > _MAX_EXPANDED and valid.kind not in TOTAL_KINDS else expanded
    copies = expanded.numel() // source.numel()
    values = measure(source, valid.kind).contiguous()
    bad = is_bad(values, valid)
    finding.bad_count = int(bad.count_nonzero()) * copies
    finding.bad_positions = [unravel(flat, bad.shape) for flat in first_true(bad, MAX_POSITIONS)]
    finding.position_values = [plain(values[tuple(where)].item()) for where in finding.bad_positions]
    finding.bad_values = _distinct(values.reshape(-1)[bad.reshape(-1)])
    finding.spread = _spread(unique, valid)
    if values.shape == source.shape:
        with faults.optional("the picture"):
            finding.picture = sketch(source, bad, finding)
            for counted in finding.picture.bars:
                counted.count *= copies


def _describe_extremes(finding: Finding, parts: list[Tensor], geometries: list[Geometry]) -> None:
    """Fills in the bad values from the extremes of a large argument."""
    values = torch.stack([value.reshape(()) for value in parts[::2]])
    bad = is_bad(values, finding.valid)
    seen = {
        tuple(position(int(flat), geometry)): plain(value.item())
        for value, flat, geometry, wrong in zip(values, parts[1::2], geometries, bad, strict=True)
        if wrong
    }
    finding.bad_positions = [list(where) for where in sorted(seen)][:MAX_POSITIONS]
    finding.position_values = [seen[tuple(where)] for where in finding.bad_positions]
    finding.bad_values = _distinct(values[bad])
    if finding.valid.ignore is None and finding.valid.kind not in MEASURED_KINDS:
        lowest, highest = values.min().item(), values.max().item()
        finding.spread = Spread(lowest if math.isfinite(lowest) else None, highest if math.isfinite(highest) else None)


def _distinct(values: Tensor) -> list[Value]:
    """Returns the lowest distinct values, with NaN last. Non-finite values are always kept: they tell the most."""
    non_finite = {name for name, test in NON_FINITE.items() if test(values).any()}
    kept = widen(values[values.isfinite()]).unique()[: MAX_VALUES - len(non_finite)].tolist()
    return [*non_finite & {"-inf"}, *kept, *sorted(non_finite - {"-inf"})]


def _spread(values: Tensor, valid: Valid) -> Spread:
    """Returns the range of the finite values, apart from the ignored one."""
    values = values.reshape(-1)
    if values.is_floating_point():
        values = values[values.isfinite()]
        return Spread(*ends_of(values)) if len(values) else Spread()
    distinct = values.unique().long()
    distinct = distinct if valid.ignore is None else distinct[distinct != valid.ignore]
    return Spread(*ends_of(distinct), len(distinct)) if len(distinct) else Spread()
