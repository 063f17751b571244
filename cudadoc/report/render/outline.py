"""Decides what a report says, in reading order: what is wrong, the fix, the cells to run, the sample, the rest."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from .. import Advice, DryRun, Finding, LimitSource, Replay, Report, Scan, Site
from . import blocks
from .blocks import Block, CodeLine, Figure, Marked, Name, Phrase, Section, SiteLink, Snippet, Table, name_list, say
from .dry_run import dry_run_sections
from .origin import more_offender_blocks, origin_blocks, scan_blocks, trail_blocks
from .resume import resume_blocks
from .safe import clip, printable
from .words import SHOWN_ITEMS, SHOWN_NAMES, counted, headline, number, position

_SHOWN_POSITIONS = 3
_INSTALL_FOLDER = re.compile(r"^.*[\\/](?:site|dist)-packages[\\/]")
_IN_TORCH = re.compile(r"(?:^|[\\/])torch[\\/]|^<|[\\/]contextlib\.py$")
_EVIDENCE = {
    "recorded": "These are the values that the GPU received.",
    "replayed": "These values come from a replay on CPU.",
    "protected": "cudadoc checked these values just before the call.",
    "guarded": "The guard checked these values before the call.",
    "raised": "cudadoc checked these values after PyTorch had refused the call.",
}
_TRIALS = {"passed": "Tried.", "not_run": "Not tried.", "failed": "A fix was tried, and is not offered."}
_AFTER_A_FIX, _STARTING_OVER = "After a fix, run ", "To start the loop over on the repaired data, run "
_REPLAY = {
    "running": "The replay on CPU is running.",
    "reproduced": "The replay on CPU reproduced the failure{manner}.",
    "not_reproduced": "The replay on CPU did not reproduce the failure{manner}.",
    "timed_out": "The replay on CPU ran out of time{manner}.",
    "cancelled": "The replay on CPU was stopped{manner}.",
    "failed": "The replay on CPU could not finish{manner}.",
}


def outline(report: Report) -> list[Section]:
    """Returns the sections below the headline, without the empty ones. The folded ones come last."""
    if report.dry_run:
        return [section for section in _of_dry_run(report, report.dry_run) if section.blocks]
    finding, scan = report.finding, report.scan or Scan()
    frames = finding.frames[-SHOWN_ITEMS:] if finding else []
    error_title = "The operator" if is_warning(report) else "The original error"
    fix_ends = [end for end, item in enumerate(report.advice, 1) if item.fix and item.purpose == "fix"]
    first = report.advice[: max(fix_ends, default=None)]  # the other readings follow the cells that this fix needs
    advice = [*_advice(first, report.rerun), *map(say, report.suggestions[:SHOWN_ITEMS])]
    gpu = [replace(each, name="gpu") for each in _gpu_state(report)]
    cells, replay = list(_cells_to_run(report)), list(_replay(report.replay))
    replay_in_view = 1 if report.replay.state == "reproduced" else len(replay)  # a success needs only its first line
    picture, advice_title = finding and finding.picture, "What to do" if finding else "What to try"
    resume = list(resume_blocks(report.resume)) if report.resume else []
    is_refused = report.resume and report.resume.state == "refused"
    sections = [
        Section("failure", "", list(_failure(finding) if finding else _unexplained(report))),
        Section("resume", "", [] if is_refused else resume),
        Section("advice", "To repair the data" if resume and not is_refused else advice_title, advice),
        Section("rerun", "", gpu + cells if report.context == "lost" else cells + gpu),
        Section("alternatives", "If that is not the cause", list(_advice(report.advice[len(first) :], []))),
        Section("origin", "Where it came from", list(origin_blocks(finding)) if finding else []),
        Section("scan", "Bad samples", list(scan_blocks(scan))),
        Section("picture", "", [Figure(picture, finding)] if finding and picture and picture.windows else []),
        Section("status", "", [*_remarks(report), *replay[:replay_in_view]]),
        Section("trail", "How the value got here", list(trail_blocks(finding)) if finding else [], folded=True),
        Section("shapes", "Shapes and values", list(_shapes(finding)) if finding else [], folded=True),
        Section("replay", "Notes on the replay", replay[replay_in_view:], folded=True),
        Section("refusal", "Why it cannot be resumed", resume if is_refused else [], folded=True, in_text=False),
        Section("offenders", "More bad samples", list(more_offender_blocks(scan)), folded=True, in_text=False),
        Section("frames", "Library frames", [CodeLine(frame) for frame in frames], folded=True, in_text=False),
        Section("error", error_title, list(_error(report)), True, not finding and bool(report.error.kernel_text)),
    ]
    return [section for section in sections if section.blocks]


def _of_dry_run(report: Report, dry_run: DryRun) -> Iterator[Section]:
    """Yields what was checked, and then for each broken limit the sections that a report of it alone would have."""
    yield from dry_run_sections(report, dry_run)
    broken = [limit for limit in dry_run.limits if limit.is_broken]
    for place, limit in enumerate(broken[:SHOWN_ITEMS], 1):
        own = {name: getattr(limit, name) for name in ("finding", "advice", "suggestions", "rerun", "rerun_notes")}
        alone = Report(report.error, context="alive", scan=limit.scan, **own)
        for section in (each for each in outline(alone) if each.name not in ("status", "error", "picture", "frames")):
            if section.folded and broken[1:]:
                section.title += f" for fault {place}"
            if section.name == "failure" and headline(alone) not in headline(report):
                section.title = f"{place}. {headline(alone)}"
            yield replace(section, name=f"{section.name}-{place}")


def changes(before: Report, after: Report) -> tuple[str, list[Section]]:
    """Returns the headline, if it is new, and what else a report has gained. It is for places that cannot redraw."""
    known = {section.name: section.blocks for section in outline(before)}
    sections = []
    for section in outline(after):
        old = known.get(section.name, [])
        if section.name in ("failure", "rerun", "status", "shapes"):  # their blocks stand alone, unlike a trail's
            section.blocks = [block for block in section.blocks if block not in old]
        if section.blocks and section.blocks != old:
            sections.append(section)
    return "" if headline(before) == headline(after) else headline(after), sections


def verdicts(report: Report) -> list[blocks.Verdict]:
    """Lists the fixes that the report shows."""
    shown = (block for section in outline(report) for block in section.blocks)
    return [block for block in shown if isinstance(block, blocks.Verdict) and block.lines[0].fix]


def is_warning(report: Report) -> bool:
    """Says whether the call went ahead, and nothing was raised."""
    return report.error.type == "Warning"


def _failure(finding: Finding) -> Iterator[Block]:
    yield CodeLine(finding.site, fails=True)
    if frame := _library_frame(finding):
        yield CodeLine(frame, ("the failing call, inside the library",), fails=True)
    if finding.backward and finding.is_nan_stop:
        yield say("This is the forward line. The value was made in the backward pass, by ", Name(finding.backward), ".")
    elif finding.backward:
        yield say("The call was made during the backward pass, by ", Name(finding.backward), ".")
    if finding.unchecked:
        yield say("The GPU does not check this: it reads or writes out of bounds instead.")


def _library_frame(finding: Finding) -> Site | None:
    """Returns the innermost frame outside torch, whose own frames only pass the user's call on."""
    for frame in reversed(finding.frames):
        path = _INSTALL_FOLDER.sub("", frame.file or "")
        if not _IN_TORCH.search(path):
            return None if frame.is_same_line(finding.site) else replace(frame, file=path or None)
    return None


def _shapes(finding: Finding) -> Iterator[Block]:
    source = _limit_source(finding.limit or LimitSource())
    rows: list[list[Phrase]] = []
    for tensor in finding.tensors[:SHOWN_ITEMS]:
        limit = None if tensor.limit_dim is None or not tensor.shape else tensor.limit_dim % len(tensor.shape)
        sizes = (Marked(size) if dim == limit else str(size) for dim, size in enumerate(tensor.shape))
        shape = "(", *[part for size in sizes for part in (", ", size)][1:], ",)" if len(tensor.shape) == 1 else ")"
        note = () if limit is None else (f"the {tensor.shape[limit]} ", *(source or ["sets the limit"]))
        note = note if rows else _bad_elements(finding)
        rows.append([(Name(tensor.name),), (tensor.dtype.removeprefix("torch."),), shape, note])
    if rows:
        yield Table(rows, ["Argument", "Type", "Shape", "Note"], obvious=True)
    if source and all(tensor.limit_dim is None for tensor in finding.tensors):
        yield say("The limit ", *source, ".")
    if facts := " ".join(_facts(finding)):
        yield say(facts, quiet=True)


def _facts(finding: Finding) -> Iterator[str]:
    if finding.evidence in _EVIDENCE and finding.call != "backward":
        yield _EVIDENCE[finding.evidence]
    low, high, distinct = finding.spread.minimum, finding.spread.maximum, finding.spread.distinct
    if low is not None and high is not None and low != high:
        yield f"They run from {number(low)} to {number(high)}" + (f" ({distinct:,} distinct)." if distinct else ".")
    if finding.bad_count is None and finding.tensors:
        yield "Only the extremes were kept, so there may be more bad ones."
    if finding.runs and not finding.is_nan_stop:
        times = "once" if finding.runs == 1 else counted(finding.runs, "time")
        yield f"This operator had already run {times} with this limit."


def _limit_source(limit: LimitSource) -> Phrase:
    owner = ".".join(filter(None, [limit.variable, limit.module]))
    source = limit.setting or owner
    within = (" (in ", Name(owner), ")") if limit.module and not source.startswith(owner) else ()
    return ("probably comes from " if limit.inferred else "comes from ", Name(source), *within) if source else ()


def _bad_elements(finding: Finding) -> Phrase:
    """Counts the bad elements or rows, and lists the first few. A value that repeats is given once."""
    kind, shape = finding.valid.kind, finding.tensors[0].shape
    if kind in ("mask_total", "total", "assertion") or not shape:
        return ()
    places = [position(place) for place in finding.bad_positions[:_SHOWN_POSITIONS] if place]
    values = [] if kind == "row_total" else [number(value) for value in finding.position_values[: len(places)]]
    for index, value in enumerate(values):
        if index == 0 or value != values[index - 1]:
            places[index] = f"{'a step of ' if kind == 'step' else ''}{value} at {places[index]}"
    count = f"at least {len(finding.bad_values) or 1}" if finding.bad_count is None else f"{finding.bad_count:,}"
    size = f"{math.prod(shape[:-1]):,} rows" if kind == "row_total" else f"{math.prod(shape):,}"
    more = ", ..." if (finding.bad_count or 0) > len(places) else ""
    return (Marked(f"{count} of {size} bad"), f": {', '.join(places)}{more}" if places else "")


def _unexplained(report: Report) -> Iterator[Block]:
    if report.error.site:
        yield CodeLine(report.error.site)
        yield say("The failure was noticed here. The GPU reports failures late, so the cause may be an earlier line.")
    yield from map(say, report.notes[:SHOWN_ITEMS])


def _advice(items: list[Advice], rerun: list[int]) -> Iterator[Block]:
    """Yields each item's words and code. A fix with several places has one result, beneath the last of them."""
    starts = [index for index, item in enumerate(items) if index == 0 or not item.text.startswith("And ")]
    for start, end in zip(starts[:SHOWN_ITEMS], [*starts[1:], len(items)], strict=False):
        for item in items[start:end]:
            yield say(*_linked_text(item))
            if item.fix:
                yield Snippet(clip(printable(item.fix), 10_000), "python")
        first = items[start]
        if first.purpose != "check" and first.trial in _TRIALS and (first.fix or first.trial == "failed"):
            detail = (first.trial_detail or "").removeprefix("Tried on CPU: ")
            has_cells = first.purpose == "alternative" and first.fix and first.rerun
            cells = (" After this fix, run ", *_cells(first.rerun)) if has_cells else ()
            phrase = Marked(_TRIALS[first.trial]), detail and f" {detail[0].upper()}{detail[1:]}", *cells
            yield blocks.Verdict(phrase, lines=items[start:end], rerun=first.rerun if has_cells else rerun)


def _cells_to_run(report: Report) -> Iterator[Block]:
    lead = _STARTING_OVER if report.resume and report.resume.state in ("offered", "running", "done") else _AFTER_A_FIX
    if report.rerun:
        if report.context != "alive" and not report.restorable:
            yield say("Restore your variables, or run the cells that made them.")
        has_fix = any(item.fix and item.purpose == "fix" for item in report.advice)
        yield say("Then run " if has_fix and lead == _AFTER_A_FIX else lead, *_cells(report.rerun))
    elif report.context == "alive" and report.finding and not report.finding.unchecked:
        yield say(f"{lead}the changed cell and those that use what it makes.")
    yield from map(say, report.rerun_notes[:SHOWN_ITEMS])


def _cells(counts: list[int]) -> Phrase:
    links = [SiteLink(f"In [{count}]").to(Site("", 0, count)) for count in counts]  # line 0 is the whole cell
    return *name_list(links, plain=True, most=len(links)), ", in this order." if links[1:] else " again."


def _linked_text(advice: Advice) -> Phrase:
    """Returns the advice's text. Its last words, which say where the code goes, become a link to that line."""
    site = advice.site
    words = site and re.search(rf"In \[{site.cell}\], lines? \d+(?: to \d+)?(?=(?:, add)?:$)", advice.text)
    if not (site and words):
        return (advice.text,)
    return advice.text[: words.start()], SiteLink(words[0]).to(site), advice.text[words.end() :]


def _remarks(report: Report) -> Iterator[Block]:
    finding, noticed = report.finding, report.error.site
    if report.rank is not None:
        yield say(f"This is rank {report.rank}", *((" on ", Name(report.host)) if report.host else ()), ".")
    if report.recovered:
        yield say("The process died before it could report. This was recovered from what it had recorded.")
    if finding is None:
        return
    if finding.approximate:
        yield say(Marked("This finding is approximate"), ": it may depend on stand-in weights or on data taken late.")
    for note in report.notes[:SHOWN_ITEMS]:
        yield say(note, quiet=True)
    if noticed and not noticed.is_same_line(finding.site):
        where = f" ({noticed.where}), which only noticed the failure."
        yield say("The traceback points at ", Name(noticed.code), where, quiet=True)


def _replay(replay: Replay) -> Iterator[Block]:
    manner = "" if replay.seconds is None else f" ({replay.seconds:.1f} s)"
    if replay.state == "reproduced" and replay.start == "step":
        manner = f" from the failing step{manner}"
    sentences = [_REPLAY.get(replay.state, "").format(manner=manner), replay.detail]
    if replay.cells:
        sentences.append(f"It first ran {''.join(name_list([f'In [{n}]' for n in replay.cells], plain=True))} again.")
    for sentence in filter(None, sentences):
        yield say(sentence, quiet=replay.state in ("not_run", "reproduced"))
    if replay.approximate:
        yield say("The replay was not exact. " + " ".join(replay.approximate[:SHOWN_NAMES]), quiet=True)


def _gpu_state(report: Report) -> Iterator[blocks.Paragraph]:
    finding = report.finding
    is_settled = report.resume and report.resume.state not in ("offered", "refused")
    if is_settled or report.error.type == "DryRun" or (finding and finding.evidence == "raised"):
        return
    if finding and finding.is_nan_stop:
        yield say(Marked("No weight was updated with it"), ", and the gradients were zeroed. No restart is needed.")
    elif report.context == "alive" and finding and finding.evidence == "protected" and finding.unchecked:
        yield say(Marked("The call was not stopped"), ", so its result may be wrong. It left the GPU usable.")
    elif report.context == "alive" and finding and finding.evidence == "protected":
        yield say(Marked("No restart is needed"), ": the GPU was spared, and every variable is as it was at that line.")
    elif report.context == "alive":
        fine = "your variables" if finding and finding.device == "cpu" else "the GPU or your variables"
        yield say(Marked("No restart is needed"), f": it did no harm to {fine}.")
    elif report.context == "lost":
        restore = (" After that, ", Name("%cudadoc restore"), " brings back ", *name_list(report.restorable), ".")
        yield say(Marked("The GPU is unusable until the kernel restarts."), *(restore if report.restorable else ()))


def _error(report: Report) -> Iterator[Block]:
    error, finding = report.error, report.finding
    if (error.text or error.message) and not is_warning(report):
        yield Snippet(clip(printable(f"{error.type}: {error.text or error.message}".strip()), 3000))
    if error.kernel_text:
        yield Snippet(clip(printable(error.kernel_text.strip()), 2000))
    if finding:
        device = (" on ", Name(finding.device)) if finding.device else ()
        yield say("The operator is ", Name(finding.op), *device, ".", quiet=True)
