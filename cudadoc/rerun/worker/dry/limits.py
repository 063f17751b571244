"""Learns which field of which loader meets which limit, from the risky calls of the first steps."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ....capture.evidence.verdict import DTYPE_NAMES, CallSite
from ....capture.rules.check import Check, is_bad
from ....explain.samples.link import KINDS, MAX_LENGTH_SHIFT, Argument, fitted, is_shift, windows
from ....report import Finding, TensorInfo, Valid
from ....report.origin import Link
from .first_steps import MetLoader
from .provenance import Batch, Field, source_of

_WHY_UNJUDGED = {
    "computed": "the program computes it, or picks or rewrites its values",
    "unlinked": "it is no field of a loader's batch",
    "varies": "its limit changes from batch to batch",
    "unclear": "it is not clear which part of the batch gives it",
}


@dataclass
class Use:
    """A field of one loader's batches that a call was seen to get."""

    loader: MetLoader
    link: Link
    call: Finding  # without any bad value


@dataclass
class _Place:
    """What one argument of one call has got so far."""

    call: Finding
    uses: list[Use] = field(default_factory=list)
    fixed: Tensor | None = None  # its first values that came from no batch
    ambiguous: list[list[Link]] = field(default_factory=list)  # for each call that no one link explained, all that fit
    was_constant: bool = False  # it got one value throughout, which fits any scale and any constant field
    unjudged: str | None = None

    def note_fixed(self, values: Tensor) -> None:
        """Notes values that no field gives. While they stay the same, the call has been checked already."""
        if self.fixed is None:
            self.fixed = values.clone()
        elif not torch.equal(self.fixed, values):
            self.unjudged = self.unjudged or "unlinked"


class Limits:
    def __init__(self) -> None:
        self._places: dict[object, _Place] = {}

    def note(self, where: CallSite, check: Check, latest: Batch | None) -> Link | None:
        """Notes a call's argument, and returns the way to it from a batch, if there is one."""
        values, source = check.tensor.detach(), source_of(check.tensor)
        valid = Valid(check.kind, check.low, check.high, check.ignore)
        argument = TensorInfo(check.name, list(values.shape), DTYPE_NAMES[values.dtype])
        call = Finding(where.op, where.call, "replayed", where.site, tensors=[argument], valid=valid)
        table = id(check.other) if isinstance(check.other, torch.nn.Parameter) else None
        key = repr((where.op, where.site, where.frames, check.name, table))
        place, batch = self._places.setdefault(key, _Place(call)), source.batch if type(source) is Field else latest
        links: list[Link] = []
        is_kept = check.other is not None and source_of(check.other) in ("counted", "stored")
        is_table = table or (is_kept and check.high != values.numel() - 1)  # as a cache of rotary positions is
        if source == "computed" or check.kind not in KINDS:
            place.unjudged = place.unjudged or (None if source == "counted" else "computed")
            return None
        is_loose = source.is_scaled if type(source) is Field else source == "from Python" and check.kind != "index"
        if is_loose and values.min() == values.max():
            place.was_constant = True
            return None
        if batch and type(source) is Field:
            links = _links(Argument(call, values), source.path, batch)
            if len(links) != 1 and _stands_for(batch.fields.get(source.path), values, valid):
                links = [Link(source.path, is_certain=True)]
        elif batch and source == "from Python":
            links = [link for path in batch.fields for link in _links(Argument(call, values), path, batch)]
        elif batch and is_table:
            links = _length_links(values, valid, batch)[:1]
        if batch and len(links) == 1:
            place.uses.append(Use(batch.loader, links[0], call))
            return links[0]
        if links or type(source) is Field:
            place.ambiguous.append(links)
        elif source != "counted" and check.kind != "index":  # labels or ids, which sorted data repeats for many steps
            place.unjudged = place.unjudged or "unlinked"
        elif source != "counted" or is_table:  # otherwise it follows from shapes, as in `scores[arange(len(y)), y]`
            place.note_fixed(values.unique() if source == "counted" else values)
        return None

    def uses(self) -> list[Use]:
        """Lists each field's meeting with a limit once for each loader."""
        found: dict[str, Use] = {}
        for place in self._places.values():
            for use in _settled(place):
                found.setdefault(repr((id(use.loader), use.link, use.call.valid)), use)
        return list(found.values())

    def unjudged(self) -> list[str]:
        """Says of each argument that no field stands for why that is. Call it after `uses`."""
        sentences = (
            f"The `{place.call.tensors[0].name}` of `{place.call.call}` at {place.call.site.where}, beyond the first "
            f"steps: {_WHY_UNJUDGED[place.unjudged]}."
            for place in self._places.values()
            if place.unjudged
        )
        return list(dict.fromkeys(sentences))


def _settled(place: _Place) -> Iterator[Use]:
    """Yields the uses that hold for every batch. Many columns that meet one limit stand for the whole field."""
    limits, columns = collections.defaultdict(set), collections.defaultdict(set)
    for use in place.uses:
        limits[repr((id(use.loader), use.link))].add(use.call.valid.high)
        columns[use.link.path, use.call.valid.high].add(repr(use.link.window))
    if not all(any(use.link in links for use in place.uses) for links in place.ambiguous):
        place.unjudged = "unclear"
    if place.was_constant and not place.uses:
        place.unjudged = "unclear"
    for use in place.uses:
        if len(limits[repr((id(use.loader), use.link))]) > 1:
            place.unjudged = "varies"
        elif len(columns[use.link.path, use.call.valid.high]) > MAX_LENGTH_SHIFT and use.link.test == "range":
            yield replace(use, link=replace(use.link, window=None))
        else:
            yield use


def _links(argument: Argument, path: str, batch: Batch) -> list[Link]:
    """Lists each way in which a field, or some of its columns, gives the argument element for element."""
    whole, values = batch.fields.get(path), argument.values
    if whole is None or values is None:
        return []
    links = [Link(path, is_certain=True)] if whole.numel() == argument.size else []
    for link in windows(path, whole, argument.size):
        dim, start, stop = link.window or []
        if dim > -whole.dim() and not is_shift(whole.shape[dim], stop - start):  # a sequence's length may change
            links.append(replace(link, is_certain=True))
    equal = [link for link in links if torch.equal(argument.converted(whole, link).reshape(-1), values)]
    return equal or [scaled for link in links if (scaled := fitted(argument, whole, link))]


def _stands_for(whole: Tensor | None, values: Tensor, valid: Valid) -> bool:
    """Says whether a whole field can be judged in place of an argument that was cut, padded or reordered from it."""
    if whole is None or (whole.is_floating_point() and not values.is_floating_point() and whole.frac().any()):
        return False
    is_within = torch.isin(values, whole.to(values.dtype)) | (values == valid.ignore)
    return bool(is_within.all() and torch.isin(whole[is_bad(whole, valid)].to(values.dtype), values).all())


def _length_links(values: Tensor, valid: Valid, batch: Batch) -> list[Link]:
    """Lists the fields whose positions an argument may count, integers first, with the greatest length that fits."""
    length = values.shape[-1] if values.dim() else 0
    if values.is_floating_point() or valid.high is None or length < 2 or (values.diff() != 1).any():
        return []
    room = int(valid.high) - int(values.max())
    links = [
        Link(path, "length", [dim, 0, 0], length_limit=whole.shape[dim] + room, is_certain=True)
        for path, whole in batch.fields.items()
        for dim in range(1 - whole.dim(), 0)
        if abs(whole.shape[dim] - length) <= MAX_LENGTH_SHIFT
    ]
    return sorted(links, key=lambda it: (batch.fields[it.path].is_floating_point(), it.length_limit != length + room))
