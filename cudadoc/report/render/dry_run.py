"""What a dry run's report says before its faults: what was checked against what, and what was not."""

from collections.abc import Iterator

from .. import DryRun, Limit, Report, Scan
from .blocks import Block, Marked, Name, Phrase, Section, Table, say
from .words import SHOWN_ITEMS, counted, listed, valid_range

_SHOWN_LIMITS = 40
_ONE_AT_A_TIME = "Each fix is for its own fault. Apply one, and run the dry run again before you apply the next."


def dry_run_sections(report: Report, dry_run: DryRun) -> list[Section]:
    unjudged: list[Block] = [say(sentence) for sentence in dry_run.unjudged[:SHOWN_ITEMS]]
    if more := dry_run.unjudged[SHOWN_ITEMS:]:
        unjudged.append(say(f"The report's field `dry_run.unjudged` has {len(more):,} more.", quiet=True))
    checked = [*_checked(report.scan or Scan(), dry_run.limits), *(say(note, quiet=True) for note in report.notes)]
    return [Section("checked", "", checked), Section("unjudged", "Not checked", unjudged)]


def _checked(total: Scan, limits: list[Limit]) -> Iterator[Block]:
    if total.splits:
        read = listed([f"{_named(split.name)} ({split.samples:,})" for split in total.splits[:SHOWN_ITEMS]])
        yield say(f"It read the samples of {read}.")
    if rows := [_row(limit, limit.scan) for limit in sorted(limits, key=lambda each: not each.is_broken) if limit.scan]:
        yield Table(rows[:_SHOWN_LIMITS], ["Field", "Goes to", "Valid", "Bad samples"])
    if rows[_SHOWN_LIMITS:]:
        yield say(f"It checked {counted(len(rows) - _SHOWN_LIMITS, 'other limit')}.", quiet=True)
    if sum(any(line.fix for line in limit.advice) for limit in limits) > 1:
        yield say(_ONE_AT_A_TIME)


def _named(split: str | None) -> str:
    return f"`{split}`" if split else "a loader"


def _row(limit: Limit, scan: Scan) -> list[Phrase]:
    valid = valid_range(limit.valid) if scan.length_limit is None else f"a length of at most {scan.length_limit:,}"
    bad = Marked(f"{scan.offender_count:,}") if scan.offender_count else "none"
    field = Name(scan.field_name) if scan.field_name else "the sample"
    return [(field,), (Name(limit.call), f" at {limit.site.where}"), (valid,), (bad, f" of {scan.scanned:,}")]
