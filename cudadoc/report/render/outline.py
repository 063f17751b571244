"""What a report says, in reading order: fact, evidence, origin, action."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from .. import Advice, Finding, Report, Scan, Site, TensorInfo
from .blocks import (
    SHOWN_ITEMS,
    Arguments,
    Block,
    Figure,
    Line,
    Marked,
    Name,
    Phrase,
    Place,
    Section,
    Snippet,
    is_same_line,
    say,
)
from .origin import more_offender_blocks, origin_blocks, scan_blocks
from .safe import clip, printable
from .status import status_blocks
from .words import counted, number, position

_SHOWN_POSITIONS = 3
_INSTALL_FOLDER = re.compile(r"^.*[\\/](?:site|dist)-packages[\\/]")
_IN_TORCH = re.compile(r"(?:^|[\\/])torch[\\/]|^<|[\\/]contextlib\.py$")
_EVIDENCE = {
    "recorded": "These are the values that the GPU received.",
    "replayed": "These values come from a replay on CPU.",
    "protected": "cudadoc checked these values just before the call.",
    "guarded": "The guard checked these values before the call.",
}


def outline(report: Report) -> list[Section]:
    """Everything below the headline."""
    finding, scan = report.finding, report.scan or Scan()
    sections = [
        Section("failure", "", list(_failure(finding) if finding else _unexplained(report))),
        Section(
            "origin",
            "Where it came from",
            list(origin_blocks(finding.origin, finding)) if finding and finding.origin else [],
        ),
        Section("scan", "Bad samples", list(scan_blocks(scan))),
        Section("offenders", "More bad samples", list(more_offender_blocks(scan)), folded=True),
        Section("advice", "What to do" if finding else "What to try", list(_advice(report))),
        Section("status", "", status_blocks(report)),
        Section("frames", "Library frames", list(_frames(finding)) if finding else [], folded=True),
        Section(
            "error", "The operator" if is_warning(report) else "The original error", list(_error(report)), folded=True
        ),
    ]
    return [section for section in sections if section.blocks]


def is_warning(report: Report) -> bool:
    """Whether the call went ahead, and nothing was raised."""
    return report.error.type == "Warning"


def _failure(finding: Finding) -> Iterator[Block]:
    yield Line(finding.site, fails=True)
    if frame := _library_frame(finding):
        yield Line(frame, ("the failing call, inside the library",), fails=True)
    if finding.backward:
        yield say("The call was made during the backward pass, by ", Name(finding.backward), ".")
    if finding.tensors:
        rows = [
            [(Name(tensor.name),), (tensor.dtype.removeprefix("torch."),), _shape(tensor), _about(finding, index)]
            for index, tensor in enumerate(finding.tensors[:SHOWN_ITEMS])
        ]
        yield Arguments(rows, ["Argument", "Type", "Shape", "Note"], obvious=True)
    if finding.limit and all(tensor.limit_dim is None for tensor in finding.tensors) and (source := _source(finding)):
        yield say("The limit ", *source, ".")
    if finding.picture and finding.picture.windows:
        yield Figure(finding.picture, finding)
    if finding.unchecked:
        yield say("The GPU does not check this: it reads or writes out of bounds instead.")
    if facts := " ".join(_facts(finding)):
        yield say(facts, quiet=True)


def _library_frame(finding: Finding) -> Site | None:
    """The innermost frame outside torch, whose own frames only pass the user's call on."""
    for frame in reversed(finding.frames):
        path = _INSTALL_FOLDER.sub("", frame.file or "")
        if not _IN_TORCH.search(path):
            return None if is_same_line(frame, finding.site) else replace(frame, file=path or None)
    return None


def _facts(finding: Finding) -> Iterator[str]:
    if finding.evidence in _EVIDENCE:
        yield _EVIDENCE[finding.evidence]
    low, high, distinct = finding.spread.minimum, finding.spread.maximum, finding.spread.distinct
    if low is not None and high is not None and low != high:
        yield f"They run from {number(low)} to {number(high)}" + (f" ({distinct:,} distinct)." if distinct else ".")
    if finding.bad_count is None and finding.tensors:
        yield "Only the extremes were kept, so there may be more bad ones."
    if finding.runs:
        times = "once" if finding.runs == 1 else counted(finding.runs, "time")
        yield f"This operator had already run {times} with this limit."


def _shape(tensor: TensorInfo) -> Phrase:
    limit = None if tensor.limit_dim is None or not tensor.shape else tensor.limit_dim % len(tensor.shape)
    parts: list[str] = []
    for dim, size in enumerate(tensor.shape):
        parts += [", ", Marked(size) if dim == limit else str(size)]
    return ("(", *parts[1:], ",)" if len(tensor.shape) == 1 else ")")


def _about(finding: Finding, index: int) -> Phrase:
    tensor = finding.tensors[index]
    if index == 0:
        return _bad_elements(finding)
    if tensor.limit_dim is None or not -len(tensor.shape) <= tensor.limit_dim < len(tensor.shape):
        return ()
    return (f"the {tensor.shape[tensor.limit_dim]} ", *(_source(finding) or ["sets the limit"]))


def _source(finding: Finding) -> Phrase:
    limit = finding.limit
    if limit is None:
        return ()
    owner = ".".join(filter(None, [limit.variable, limit.module]))
    if not (source := limit.setting or owner):
        return ()
    within = (" (in ", Name(owner), ")") if limit.module and not source.startswith(owner) else ()
    return ("probably comes from " if limit.inferred else "comes from ", Name(source), *within)


def _bad_elements(finding: Finding) -> Phrase:
    kind, shape = finding.valid.kind, finding.tensors[0].shape
    if kind in ("mask_total", "total", "assertion") or not shape:
        return ()
    places = [position(place) for place in finding.bad_positions[:_SHOWN_POSITIONS] if place]
    more = ", ..." if (finding.bad_count or 0) > len(places) else ""
    if kind == "row_total":
        count = (
            "bad rows" if finding.bad_count is None else f"{finding.bad_count:,} of {math.prod(shape[:-1]):,} rows bad"
        )
        return (Marked(count), f": {', '.join(places)}{more}" if places else "")
    values = [number(value) for value in finding.position_values]
    for index, value in enumerate(values[: len(places)]):
        if index == 0 or value != values[index - 1]:
            what = f"a step of {value}" if kind == "step" else value
            places[index] = f"{what} at {places[index]}"
    count = f"at least {len(finding.bad_values) or 1}" if finding.bad_count is None else f"{finding.bad_count:,}"
    where = f"{': ' if values else ', at '}{', '.join(places)}{more}" if places else ""
    return (Marked(f"{count} of {math.prod(shape):,} bad"), where)


def _unexplained(report: Report) -> Iterator[Block]:
    if report.error.site:
        yield Line(report.error.site)
        yield say("The failure was noticed here. The GPU reports failures late, so the cause may be an earlier line.")
    for note in report.notes[:SHOWN_ITEMS]:
        yield say(note)


def _advice(report: Report) -> Iterator[Block]:
    for advice in report.advice[:SHOWN_ITEMS]:
        yield say(*_with_place(advice))
        if advice.fix:
            yield Snippet(clip(printable(advice.fix), 2000), "python")
    for suggestion in report.suggestions[:SHOWN_ITEMS]:
        yield say(suggestion)


def _with_place(advice: Advice) -> Phrase:
    """The advice ends by saying where its code goes."""
    site = advice.site
    words = site and re.search(rf"In \[{site.cell}\], lines? \d+(?: to \d+)?(?=(?:, add)?:$)", advice.text)
    if not (site and words):
        return (advice.text,)
    place = Place(words[0])
    place.site = site
    return advice.text[: words.start()], place, advice.text[words.end() :]


def _frames(finding: Finding) -> Iterator[Block]:
    for frame in finding.frames[-SHOWN_ITEMS:]:
        yield Line(frame)


def _error(report: Report) -> Iterator[Block]:
    error, finding = report.error, report.finding
    if (error.text or error.message) and not is_warning(report):
        yield Snippet(clip(printable(f"{error.type}: {error.text or error.message}".strip()), 3000))
    if error.kernel_text:
        yield Snippet(clip(printable(error.kernel_text.strip()), 2000))
    if finding:
        device = (" on ", Name(finding.device)) if finding.device else ()
        yield say("The operator is ", Name(finding.op), *device, ".", quiet=True)
