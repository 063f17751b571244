"""Reports on disk. Each is the report's own JSON with two more fields, `outcome` and `process`."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..report import Report
from ..report.codec import decode, encode
from ..report.render import to_page, to_text
from ..report.render.safe import printable
from ..support import faults, home
from .job import Process

GPU, PEER, STOPPED, ERROR = "gpu", "peer", "stopped", "error"
_KEPT = 100
_SAFE_SECONDS = 24 * 3600  # a large job writes more than _KEPT at once
_LARGEST = 1 << 24


@dataclass
class Record:
    report: Report
    # GPU: a kernel failed, or the guard stopped one. The rest are kept only for ranks, to sum up their job.
    # PEER: it lost another rank. STOPPED: a signal ended it. ERROR: any other exception or failing status.
    outcome: str = GPU
    process: Process | None = None

    def to_dict(self) -> dict[str, object]:
        return self.report.to_dict() | {"outcome": self.outcome, "process": encode(self.process)}


def own_folder() -> Path:
    """Holds a copy of every report, so that `cudadoc show` finds the newest."""
    return home.root() / "reports"


def publish(process: Process, report: Report, outcome: str = GPU, quiet: bool = False) -> None:
    """Saves the report. A GPU failure is printed first, as it must be seen even if the disk is full."""
    report.rank, report.host = process.rank, process.host
    report.faults = faults.recent()
    quiet = quiet or outcome != GPU
    if not quiet:
        write(f"\ncudadoc: {to_text(report)}\n", sys.stderr)
    saved = None
    for chosen in dict.fromkeys([None, process.report_dir]):
        try:
            if chosen:
                (folder := Path(chosen)).mkdir(parents=True, exist_ok=True)
            else:
                _prune(folder := home.private_folder(own_folder().name))
            saved = _save(Record(report, outcome, process), folder / _name(process, report.time))
        except OSError as error:
            if chosen or not (quiet or process.report_dir):
                write(
                    f"cudadoc: cannot save a report in {chosen or own_folder()}: {error.strerror or error}", sys.stderr
                )
    if saved and not quiet:
        write(f"  Saved as {saved} and .html", sys.stderr)


def has_reported(process: Process) -> bool:
    folders = [own_folder(), *([Path(process.report_dir)] if process.report_dir else [])]
    return any(any(folder.glob(f"cudadoc-*{process.key[:6]}-{process.pid}.json")) for folder in folders)


def load(path: Path) -> Record:
    """Raises OSError, or ValueError if the file is not a report."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError(
            "this is not a cudadoc report, or it was cut short. For a log, use `cudadoc explain`"
        ) from None
    report = Report.from_dict(data)
    process = None if data.get("process") is None else decode(Process, data["process"])
    return Record(report, str(data.get("outcome", GPU)), process)


def write(text: str, stream: TextIO | None) -> None:
    """In one piece, so that ranks do not print through each other."""
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):  # the script may have closed it
        stream.write(printable(text) + "\n")
        stream.flush()


def _name(process: Process, when: float | None) -> str:
    rank = "" if process.rank is None else f"rank{process.rank}-"
    return f"cudadoc-{time.strftime('%Y%m%d-%H%M%S', time.localtime(when))}-{rank}{process.key[:6]}-{process.pid}.json"


def _save(record: Record, path: Path) -> Path:
    with home.replacing(path) as file:
        file.write(json.dumps(record.to_dict(), allow_nan=False, indent=1).encode())
    if record.outcome == GPU:
        with home.replacing(path.with_suffix(".html")) as file:
            file.write(to_page(record.report).encode(errors="replace"))
    return path


def _prune(folder: Path) -> None:
    for path in sorted(folder.glob("cudadoc-*.json"), reverse=True)[_KEPT - 1 :]:
        with contextlib.suppress(OSError):  # another rank is doing the same
            if time.time() - path.stat().st_mtime > _SAFE_SECONDS:
                path.with_suffix(".html").unlink(missing_ok=True)
                path.unlink()
