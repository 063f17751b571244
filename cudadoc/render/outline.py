"""What a report says, in reading order: fact, evidence, origin, action."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..report import Finding, Origin, Replay, Report, Scan, Site, Step, TensorInfo
from .blocks import Arguments, Block, Figure, Line, Marked, Name, Phrase, Say, Section, Snippet, Table, say
from .safe import clip, printable
from .words import counted, listed, number, position

_SHOWN_POSITIONS = 3
_SHOWN_NAMES = 6
_SHOWN_OFFENDERS = 10
_FOLDED_OFFENDERS = 50
_SHOWN_ITEMS = 12  # of notes, suggestions, advice and frames
_EVIDENCE = {
    "recorded": "These are the values that the GPU received.",
    "replayed": "These values come from a replay on CPU.",
    "guarded": "The guard checked these values before the call.",
}
_REPLAY = {
    "running": "The replay on CPU is running.",
    "reproduced": "The replay on CPU reproduced the failure{time}.",
    "not_reproduced": "The replay on CPU did not reproduce the failure{time}.",
    "timed_out": "The replay on CPU ran out of time{time}.",
    "cancelled": "The replay on CPU was stopped{time}.",
    "failed": "The replay on CPU could not finish{time}.",
}
_SCAN = {
    "running": "The scan is running.",
    "timed_out": "The scan ran out of time, so there may be more.",
    "cancelled": "The scan was stopped, so there may be more.",
    "failed": "The scan could not finish.",
}


def outline(report: Report) -> list[Section]:
    """Everything below the headline."""
    finding, scan = report.finding, report.scan or Scan()
    sections = [
        Section("failure", "", list(_failure(finding) if finding else _unexplained(report))),
        Section(
            "origin", "Where it came from", list(_origin(finding.origin, finding)) if finding and finding.origin else []
        ),
        Section("scan", "Bad samples", list(_scan(scan))),
        Section("offenders", "More bad samples", list(_more_offenders(scan)), folded=True),
        Section("advice", "What to do" if finding else "What to try", list(_advice(report))),
        Section("status", "", [*_remarks(report), *_replay(report.replay), *_context(report)]),
        Section("frames", "Library frames", list(_frames(finding)) if finding else [], folded=True),
        Section("error", "The original error", list(_error(report)), folded=True),
    ]
    return [section for section in sections if section.blocks]


def _failure(finding: Finding) -> Iterator[Block]:
    yield Line(finding.site, fails=True)
    if finding.backward:
        yield say("The call was made during the backward pass, by ", Name(finding.backward), ".")
    if finding.tensors:
        rows = [
            [(Name(tensor.name),), (tensor.dtype.removeprefix("torch."),), _shape(tensor), _about(finding, index)]
            for index, tensor in enumerate(finding.tensors[:_SHOWN_ITEMS])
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


def _facts(finding: Finding) -> Iterator[str]:
    if finding.evidence in _EVIDENCE:
        yield _EVIDENCE[finding.evidence]
    low, high, distinct = finding.spread.minimum, finding.spread.maximum, finding.spread.distinct
    if low is not None and high is not None and low != high:
        yield f"They run from {number(low)} to {number(high)}" + (f" ({distinct:,} distinct)." if distinct else ".")
    if finding.bad_count is None and finding.tensors:
        yield "Only the extremes were kept, so there may be more bad ones."
    if finding.runs:
        yield f"This call had already run {'once' if finding.runs == 1 else counted(finding.runs, 'time')}."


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
            places[index] = f"{'a step of ' * (kind == 'step')}{value} at {places[index]}"
    count = f"at least {len(finding.bad_values) or 1}" if finding.bad_count is None else f"{finding.bad_count:,}"
    where = f"{': ' if values else ', at '}{', '.join(places)}{more}" if places else ""
    return (Marked(f"{count} of {math.prod(shape):,} bad"), where)


def _unexplained(report: Report) -> Iterator[Block]:
    if report.error.site:
        yield Line(report.error.site)
        yield say("The failure was noticed here. The GPU reports failures late, so the cause may be an earlier line.")
    for note in report.notes[:_SHOWN_ITEMS]:
        yield say(note)


def _origin(origin: Origin, finding: Finding) -> Iterator[Block]:
    files = dict(zip(origin.samples, origin.sample_files, strict=False))
    if origin.samples:
        samples = _names([str(sample) for sample in origin.samples], plain=True)
        dataset = Name(origin.dataset) if origin.dataset else "the dataset"
        yield say(f"The value was already in sample{'s' * (len(origin.samples) > 1)} ", *samples, " of ", dataset, ".")
    if named := [[(str(index),), (Name(file),)] for index, file in files.items() if file]:
        yield Table(list(map(list, named[:_SHOWN_NAMES])), ["Sample", "File"], obvious=True)
    if origin.variable:
        yield say(Name(origin.variable), " already held the value when the cell began.")
    first = origin.first_non_finite
    if first and not any(_is_same_step(step, first) for step in origin.trail):
        yield _step(first, first)
    for step in origin.trail[-_SHOWN_ITEMS:]:
        yield _step(step, first)
    if origin.forward_site:
        node = Name(finding.backward) if finding.backward else "the failing node"
        yield Line(origin.forward_site, ("the forward call that made ", node))
    if origin.index_changed:
        yield say("The index was changed between the forward call and the backward pass.")


def _is_same_step(step: Step, other: Step) -> bool:
    return _is_same_line(step.site, other.site) and step.op == other.op


def _is_same_line(site: Site, other: Site) -> bool:
    return (site.cell, site.file, site.line) == (other.cell, other.file, other.line)


def _step(step: Step, first_non_finite: Step | None) -> Line:
    note: Phrase = (step.note,) if step.note else ()
    if first_non_finite and _is_same_step(step, first_non_finite):
        step = first_non_finite
        note = (Marked("first NaN or inf"), *((", made by ", Name(step.op.removeprefix("aten::"))) if step.op else ()))
    if step.module:
        note += (" in " if note else "in ", Name(step.module))
    if step.step:
        note += (f"{', ' * bool(note)}on run {step.step + 1:,} of this line",)
    if step.inferred:
        note += (f"{' ' * bool(note)}(inferred)",)
    return Line(step.site, note)


def _names(names: Sequence[str], plain: bool = False) -> Phrase:
    shown = [name if plain else Name(name) for name in names[:_SHOWN_NAMES]]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown):,} more")
    parts = [part for name in shown for part in (", ", name)][1:]
    if len(parts) > 1:
        parts[-2] = " and "
    return tuple(parts)


def _scan(scan: Scan) -> Iterator[Block]:
    if scan.state == "not_run":
        return
    if scan.scanned or scan.state == "done":
        whole = scan.total is None or scan.total <= scan.scanned
        extent = counted(scan.scanned, "sample") if whole else f"the first {scan.scanned:,} of {scan.total:,} samples"
        yield say(
            Marked(f"{scan.offender_count:,}") if scan.offender_count else "None",
            f" of {extent}",
            *((" in ", Name(scan.dataset)) if scan.dataset else ()),
            f" {'hold' if scan.offender_count > 1 else 'holds'} a bad value",
            *((" in field ", Name(scan.field_name)) if scan.field_name else ()),
            f": {_tally(scan.value_counts)}." if scan.value_counts else ".",
        )
    if scan.offenders:
        yield _offenders(scan, 0, _SHOWN_OFFENDERS)
    if ending := " ".join(filter(None, [_SCAN.get(scan.state), scan.detail])):
        yield say(ending)


def _more_offenders(scan: Scan) -> Iterator[Block]:
    if len(scan.offenders) > _SHOWN_OFFENDERS:
        yield _offenders(scan, _SHOWN_OFFENDERS, _FOLDED_OFFENDERS)
    if len(scan.offenders) > _FOLDED_OFFENDERS:
        yield say(f"The report's field `scan.offenders` lists {len(scan.offenders):,}.", quiet=True)


def _offenders(scan: Scan, start: int, end: int) -> Table:
    columns = 3 if any(offender.file for offender in scan.offenders) else 2
    rows: list[list[Phrase]] = [
        [(str(offender.index),), (_tally(offender.values),), (Name(offender.file),) if offender.file else ()]
        for offender in scan.offenders[start:end]
    ]
    return Table([row[:columns] for row in rows], ["Sample", "Bad values", "File"][:columns])


def _tally(counts: dict[str, int]) -> str:
    commonest = sorted(counts.items(), key=lambda item: -item[1])[:4]
    texts = [number(value) + (f" ({count:,} times)" if count > 1 else "") for value, count in commonest]
    return listed(texts + ["others"] * (len(counts) > len(texts)))


def _advice(report: Report) -> Iterator[Block]:
    for advice in report.advice[:_SHOWN_ITEMS]:
        yield say(advice.text)
        if advice.fix:
            yield Snippet(clip(printable(advice.fix), 2000), "python")
    for suggestion in report.suggestions[:_SHOWN_ITEMS]:
        yield say(suggestion)


def _remarks(report: Report) -> Iterator[Say]:
    finding, noticed = report.finding, report.error.site
    if report.rank is not None:
        yield say(f"This is rank {report.rank}", *((" on ", Name(report.host)) if report.host else ()), ".")
    if report.recovered:
        yield say("The process died before it could report. This was recovered from what it had recorded.")
    if finding is None:
        return
    if finding.approximate:
        yield say(Marked("This finding is approximate"), ": it may depend on stand-in weights or on data taken late.")
    for note in report.notes[:_SHOWN_ITEMS]:
        yield say(note, quiet=True)
    if noticed and not _is_same_line(noticed, finding.site):
        where = f" ({noticed.where}), which only noticed the failure."
        yield say("The traceback points at ", Name(noticed.code), where, quiet=True)


def _replay(replay: Replay) -> Iterator[Say]:
    time = "" if replay.seconds is None else f" ({replay.seconds:.1f} s)"
    sentences = [_REPLAY.get(replay.state, "").format(time=time), replay.detail]
    if replay.cells:
        sentences.append(f"It first ran {''.join(_names([f'In [{n}]' for n in replay.cells], plain=True))} again.")
    if text := " ".join(filter(None, sentences)):
        yield say(text, quiet=replay.state in ("not_run", "reproduced"))
    if replay.approximate:
        yield say("The replay was not exact. " + " ".join(replay.approximate[:_SHOWN_NAMES]), quiet=True)


def _context(report: Report) -> Iterator[Say]:
    if report.context == "alive":
        on_cpu = report.finding is not None and report.finding.device == "cpu"
        yield say(Marked("No restart is needed"), f": {'' if on_cpu else 'the GPU and '}your variables are fine.")
    elif report.context == "lost":
        restore = (" After that, ", Name("%cudadoc restore"), " brings back ", *_names(report.restorable), ".")
        yield say(Marked("The GPU is unusable until the kernel restarts."), *(restore if report.restorable else ()))


def _frames(finding: Finding) -> Iterator[Block]:
    for frame in finding.frames[-_SHOWN_ITEMS:]:
        yield Line(frame)


def _error(report: Report) -> Iterator[Block]:
    error, finding = report.error, report.finding
    if error.text or error.message:
        yield Snippet(clip(printable(f"{error.type}: {error.text or error.message}".strip()), 3000))
    if error.kernel_text:
        yield Snippet(clip(printable(error.kernel_text.strip()), 2000))
    if finding:
        device = (" on ", Name(finding.device)) if finding.device else ()
        yield say("The operator is ", Name(finding.op), *device, ".", quiet=True)
