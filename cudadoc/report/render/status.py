"""The sentences that end a report: remarks, the replay's outcome, and the state of the GPU."""

from __future__ import annotations

from collections.abc import Iterator

from .. import Replay, Report
from .blocks import SHOWN_ITEMS, SHOWN_NAMES, Block, Marked, Name, Say, is_same_line, name_list, say

_REPLAY = {
    "running": "The replay on CPU is running.",
    "reproduced": "The replay on CPU reproduced the failure{manner}.",
    "not_reproduced": "The replay on CPU did not reproduce the failure{manner}.",
    "timed_out": "The replay on CPU ran out of time{manner}.",
    "cancelled": "The replay on CPU was stopped{manner}.",
    "failed": "The replay on CPU could not finish{manner}.",
}


def status_blocks(report: Report) -> list[Block]:
    return [*_remarks(report), *_replay(report.replay), *_context(report)]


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
    for note in report.notes[:SHOWN_ITEMS]:
        yield say(note, quiet=True)
    if noticed and not is_same_line(noticed, finding.site):
        where = f" ({noticed.where}), which only noticed the failure."
        yield say("The traceback points at ", Name(noticed.code), where, quiet=True)


def _replay(replay: Replay) -> Iterator[Say]:
    manner = "" if replay.seconds is None else f" ({replay.seconds:.1f} s)"
    if replay.state == "reproduced" and replay.start == "step":
        manner = f" from the failing step{manner}"
    sentences = [_REPLAY.get(replay.state, "").format(manner=manner), replay.detail]
    if replay.cells:
        sentences.append(f"It first ran {''.join(name_list([f'In [{n}]' for n in replay.cells], plain=True))} again.")
    if text := " ".join(filter(None, sentences)):
        yield say(text, quiet=replay.state in ("not_run", "reproduced"))
    if replay.approximate:
        yield say("The replay was not exact. " + " ".join(replay.approximate[:SHOWN_NAMES]), quiet=True)


def _context(report: Report) -> Iterator[Say]:
    finding = report.finding
    if report.context == "alive" and finding and finding.evidence == "protected" and finding.unchecked:
        yield say(Marked("The call was not stopped"), ", so its result may be wrong. The GPU is still usable.")
    elif report.context == "alive" and finding and finding.evidence == "protected":
        yield say(
            Marked("No restart is needed"),
            ": cudadoc stopped the call before it was launched. The GPU is fine, and every variable is as it was at "
            "that line. Fix the cause and run the cell again.",
        )
    elif report.context == "alive":
        fine = "your variables" if finding and finding.device == "cpu" else "the GPU and your variables"
        yield say(Marked("No restart is needed"), f": {fine} are fine.")
    elif report.context == "lost":
        restore = (" After that, ", Name("%cudadoc restore"), " brings back ", *name_list(report.restorable), ".")
        yield say(Marked("The GPU is unusable until the kernel restarts."), *(restore if report.restorable else ()))
