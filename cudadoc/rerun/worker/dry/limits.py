"""Learns which field of which loader meets which limit, from the risky calls of the first steps."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ....capture.evidence.verdict import DTYPE_NAMES, CallSite
from ....capture.rules.check import Check, is_bad
from ....explain.samples.link import KINDS, Argument, windowed
from ....report import Finding, TensorInfo, Valid
from ....report.origin import Link
from .first_steps import MetLoader
from .provenance import Batch, Field, source_of

_MAX_COLUMNS = 512
_DROPPED_TOKENS = 2  # that a loop or a model may cut off a sequence, as for teacher forcing
_WHY_UNJUDGED = {
    "computed": "the program computes it, or picks or rewrites its values",
    "stored": "it comes from no loader's batch",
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
    unlinked: list[Tensor] = field(default_factory=list)  # its first values that came from no batch, if any
    unjudged: str | None = None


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
        is_from_shapes = source == "counted" and table is None  # as in `scores[arange(len(y)), y]`
        if source == "computed" or check.kind not in KINDS:
            place.unjudged = place.unjudged or (None if source == "counted" else "computed")
        elif type(source) is Field or source == "from Python":
            paths = [source.path] if type(source) is Field else list(batch.fields) if batch else []
            links = [link for path in paths if batch for link in _links(Argument(call, values), path, batch)]
            if type(source) is Field and len(links) != 1:
                links = [Link(source.path)] if _stands_for(batch, source.path, values, valid) else []
            if batch and len(links) == 1:
                place.uses.append(Use(batch.loader, links[0], call))
                return links[0]
            if links or type(source) is Field:
                place.unjudged = "unclear"
            else:
                self._note_unlinked(place, values)
        elif table and batch and (link := _length_link(values, valid, batch)):
            place.uses.append(Use(batch.loader, link, call))
            return link
        elif not is_from_shapes:
            self._note_unlinked(place, values.unique() if source == "counted" else values)
        return None

    def _note_unlinked(self, place: _Place, values: Tensor) -> None:
        """Notes an argument that no field gives. While it stays the same, the call has been checked already."""
        if place.unlinked and not torch.equal(place.unlinked[0], values):
            place.unjudged = place.unjudged or "stored"
        place.unlinked = place.unlinked or [values.clone()]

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
    limits, windows = collections.defaultdict(set), collections.defaultdict(set)
    for use in place.uses:
        limits[repr((id(use.loader), use.link))].add(use.call.valid.high)
        windows[use.link.path, use.call.valid.high].add(repr(use.link.window))
    for use in place.uses:
        if len(limits[repr((id(use.loader), use.link))]) > 1:
            place.unjudged = "varies"
        elif len(windows[use.link.path, use.call.valid.high]) > _DROPPED_TOKENS and use.link.test == "range":
            yield replace(use, link=replace(use.link, window=None))
        else:
            yield use


def _links(argument: Argument, path: str, batch: Batch) -> Iterator[Link]:
    """Yields each way in which a field, or some of its columns, gives the argument element for element."""
    whole, values = batch.fields[path], argument.values
    assert values is not None
    windows: list[list[int] | None] = [None] if whole.numel() == argument.size else []
    for dim in range(-1, -whole.dim(), -1):
        size = whole.shape[dim]
        width, rest = divmod(argument.size * size, whole.numel())
        is_sequence = width > _DROPPED_TOKENS >= size - width  # its length may differ in the next batch
        if width and not rest and 0 < size - width <= _MAX_COLUMNS and not is_sequence:
            windows += [[dim, start, start + width] for start in range(size - width + 1)]
    links = [Link(path, window=window, is_certain=True) for window in windows]
    equal = [link for link in links if torch.equal(argument.converted(whole, link).reshape(-1), values)]
    for link in () if equal else links:
        part = windowed(whole, link).reshape(-1).double()
        spans = [float(each.max() - each.min()) for each in (values, part)]
        link.scale = round(spans[0] / spans[1], 6) if whole.is_floating_point() and spans[1] else 1
        link.scale = round(link.scale) if link.scale > 1 else link.scale
        link.offset = round(float(values.min() - link.scale * part.min()))
        if link.scale and spans[1] and torch.allclose(argument.converted(whole, link).reshape(-1), values):
            equal.append(link)
    yield from equal


def _stands_for(batch: Batch | None, path: str, values: Tensor, valid: Valid) -> bool:
    """Says whether a whole field can be judged in place of an argument that was cut, padded or reordered from it."""
    whole = batch.fields.get(path) if batch else None
    if whole is None or (whole.is_floating_point() and not values.is_floating_point() and whole.frac().any()):
        return False
    is_within = torch.isin(values, whole.to(values.dtype)) | (values == valid.ignore)
    return bool(is_within.all() and torch.isin(whole[is_bad(whole, valid)].to(values.dtype), values).all())


def _length_link(values: Tensor, valid: Valid, batch: Batch) -> Link | None:
    """Returns the field whose positions an argument counts, with the greatest length that fits."""
    length = values.shape[-1] if values.dim() else 0
    if values.is_floating_point() or valid.high is None or length < 2 or (values.diff() != 1).any():
        return None
    for path, whole in sorted(batch.fields.items(), key=lambda pair: pair[1].is_floating_point()):
        for dim in range(1 - whole.dim(), 0):
            if abs(whole.shape[dim] - length) <= _DROPPED_TOKENS:
                longest = whole.shape[dim] + int(valid.high) - int(values.max())
                return Link(path, "length", [dim, 0, 0], length_limit=longest, is_certain=True)
    return None
