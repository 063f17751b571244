"""`cudadoc show` prints a report, or sums up a job: who had the bad value, and who only went down with them."""

import argparse
import json
import time
from pathlib import Path

from ..report.render import headline, to_text
from ..report.render.safe import one_line, printable
from ..report.render.words import name_ranks
from . import crash_recovery, store
from .store import GPU, PEER, STOPPED, Record

_MOST_LINES = 12


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if it showed a report, 1 if there is none, and 2 if the path cannot be read."""
    path = Path(arguments.path) if arguments.path else store.own_folder()
    if not path.is_file():
        crash_recovery.recover_abandoned()
    try:
        file = path.with_suffix(".json") if path.suffix == ".html" else path
        records = _read_folder(path) if path.is_dir() or not arguments.path else [store.load(file)]
    except (OSError, ValueError) as error:
        store.tell(f"cudadoc: cannot show {path}: {getattr(error, 'strerror', None) or error}")
        return 2
    if not records:
        store.tell(f"cudadoc: there is no report in {path}. `cudadoc run SCRIPT` makes one if the GPU fails.")
        return 1
    job = _newest_job(records)
    if arguments.json:
        print(json.dumps([record.to_dict() for record in job], indent=1))
        return 0
    print(printable(_describe(job)))
    if arguments.path and (older := len(records) - len(job)):
        print(f"  Reports of other runs in this folder: {older:,}. Name a file to see one.")
    return 0


def _read_folder(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.glob("*.json")):
        try:
            records.append(store.load(path))
        except (OSError, ValueError) as error:
            if path.name.startswith("cudadoc-"):  # the folder may hold the job's own JSON too
                store.tell(f"cudadoc: skipped {path}: {getattr(error, 'strerror', None) or error}")
    return records


def _newest_job(records: list[Record]) -> list[Record]:
    """Returns the newest report and those of the ranks that ran beside it. A launcher may give two runs one name."""
    newest = max(records, key=_time)
    last = newest.process
    job = [it for it in records if last and it.process and it.process.job == last.job and _time(it) >= last.started]
    if all(one.report.rank is None for one in job):
        return [newest]
    return sorted(job, key=lambda one: (one.report.rank or 0, _time(one)))


def _describe(job: list[Record]) -> str:
    """Words one report in full, below a line for each kind of ending if there are several."""
    causes = sorted((one for one in job if one.outcome == GPU), key=lambda one: (not one.report.finding, _time(one)))
    first = causes[0] if causes else min(job, key=lambda one: (one.outcome in (PEER, STOPPED), _time(one)))
    script = one_line(first.process.script, 200) if first.process and first.process.script else "a run"
    when = time.strftime(", %Y-%m-%d %H:%M:%S", time.localtime(_time(first))) if 0 < _time(first) < 2**33 else ""
    details = [*([to_text(first.report)] if causes else []), f"  From {script}{when}."]
    if len(job) == 1 and causes and first.report.rank is None:
        return "\n\n".join(details)
    groups: dict[str, list[Record]] = {}
    for one in sorted(job, key=lambda one: (one is not first, one.outcome != GPU, one.outcome in (PEER, STOPPED))):
        groups.setdefault(_ending(one), []).append(one)
    lines = [f"  {_who(group)}: {ending}" for ending, group in groups.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  ... and {len(lines) - _MOST_LINES:,} more kinds of ending, which --json lists"]
    size = max((one.process.world_size or 0 for one in job if one.process), default=0)
    if (silent := size - len({one.report.rank for one in job})) > 0:
        lines.append(f"  {silent:,} of {size:,} ranks left no report here.")
    return "\n\n".join([_verdict(causes, first), "\n".join(lines), *details])


def _verdict(causes: list[Record], first: Record) -> str:
    if proven := [one for one in causes if one.report.finding]:
        return f"{_ranks(proven).capitalize()} had {'the' if len(proven) == 1 else 'a'} bad value."
    if causes:
        return f"The GPU failed on {_ranks(causes)}, but no bad value was recorded."
    if first.outcome == PEER:
        return "No rank here reported a GPU failure. Look for the report of the rank that they lost."
    return "No rank here reported a GPU failure."


def _ending(record: Record) -> str:
    report = record.report
    if record.outcome == GPU:
        return headline(report) + (f", at {one_line(report.finding.site.where, 200)}" if report.finding else "")
    if record.outcome == PEER:
        return "only lost contact with another rank"
    if record.outcome == STOPPED:
        return f"was stopped by {one_line(report.error.type, 40)}, as a launcher stops the rest when one rank fails"
    site = f", at {report.error.site.where}" if report.error.site else ""
    return one_line(f"{report.error.type}: {report.error.message}{site}", 300)


def _who(group: list[Record]) -> str:
    hosts = {one.report.host for one in group}
    place = [f"{len(hosts)} hosts" if len(hosts) > 1 else hosts.pop()]
    if len(group) == 1 and group[0].process:
        place.append(group[0].process.device)
    where = ", ".join(filter(None, place))
    return _ranks(group) + (f" ({one_line(where, 100)})" if where else "")


def _ranks(records: list[Record]) -> str:
    ranks = [one.report.rank for one in records if one.report.rank is not None]
    return name_ranks(ranks) if ranks else "a process without a rank"


def _time(record: Record) -> float:
    return record.report.time or 0.0
