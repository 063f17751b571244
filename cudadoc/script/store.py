"""Prints and saves the reports of scripts. A file holds the report's JSON, with `outcome` and `process` added."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..report import Error, Report
from ..report.codec import decode, encode
from ..report.render import to_page, to_text
from ..report.render.safe import printable
from ..support import faults, home

GPU, PEER, STOPPED, ERROR = "gpu", "peer", "stopped", "error"
_KEPT = 100
_SAFE_SECONDS = 24 * 3600  # a large job writes more than _KEPT at once
_LARGEST = 1 << 24
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")


@dataclass
class Process:
    """Who a watched process is, in its job. Ranks learn this from their launcher, and never talk to each other."""

    key: str  # names the recorder's ring. Workers share their parent's
    job: str  # the same on every rank, but a launcher may use it again
    pid: int
    host: str
    started: float
    script: str = ""
    report_dir: str | None = None
    rank: int | None = None
    world_size: int | None = None
    device: str | None = None
    guard: bool = False
    protect: bool = False  # as asked for: a rank among several only records

    @classmethod
    def this(cls, report_dir: str | os.PathLike[str] | None, guard: bool, protect: bool, script: str = "") -> "Process":
        pid, host, started = os.getpid(), socket.gethostname(), time.time()
        key = home.key_of(f"script {host} {pid} {started}")
        job = key if _number("RANK") is None else " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
        folder = None if report_dir is None else os.path.abspath(os.path.expanduser(report_dir))
        script = script or "".join(sys.argv[:1])
        return cls(key, job, pid, host, started, script, folder, guard=guard, protect=protect).now()

    def now(self) -> "Process":
        """Returns a copy with the present pid and rank. A worker has its own pid, and a script may set its rank."""
        return replace(self, pid=os.getpid(), rank=_number("RANK"), world_size=_number("WORLD_SIZE"))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


@dataclass
class Record:
    report: Report
    # GPU: a kernel failed, or the guard stopped one. The rest are kept only for ranks, to sum up their job.
    # PEER: it lost another rank. STOPPED: a signal ended it. ERROR: any other exception or failing status.
    outcome: str = GPU
    process: Process | None = None

    def to_dict(self) -> dict[str, object]:
        return self.report.to_dict() | {"outcome": self.outcome, "process": encode(self.process)}


def is_success(raised: BaseException | None) -> bool:
    return raised is None or (isinstance(raised, SystemExit) and raised.code in (0, None))


def own_folder() -> Path:
    """Returns the folder that holds a copy of every report, so that `cudadoc show` finds the newest."""
    return home.root() / "reports"


def publish(process: Process, report: Report, outcome: str = GPU, quiet: bool = False) -> None:
    """Saves the report. Unless `quiet`, it is printed first, as it must be seen even if the disk is full."""
    report.rank, report.host, report.faults = process.rank, process.host, faults.recent()
    process.device = (report.finding and report.finding.device) or process.device
    if not quiet:
        tell(f"\ncudadoc: {to_text(report)}\n")
    saved = None
    for chosen in dict.fromkeys([None, process.report_dir]):
        try:
            if chosen:
                (folder := Path(chosen)).mkdir(parents=True, exist_ok=True)
            else:
                _prune(folder := home.private_folder(own_folder().name))
            with home.replacing(path := folder / _name(process, report.time)) as file:
                file.write(json.dumps(Record(report, outcome, process).to_dict(), allow_nan=False, indent=1).encode())
            if outcome == GPU:
                with home.replacing(path.with_suffix(".html")) as file:
                    file.write(to_page(report).encode(errors="replace"))
            saved = path
        except OSError as error:
            if chosen or not (quiet or process.report_dir):
                tell(f"cudadoc: cannot save a report in {chosen or own_folder()}: {error.strerror or error}")
    if saved and not quiet:
        tell(f"  Saved as {saved} and .html")


def places_for_weights(process: Process, report: Report) -> list[Path]:
    """Lists the paths beside the report's copies at which weights may be saved, the best first."""
    name = _name(process, report.time).replace(".json", "-rescued.pt")
    return [Path(folder, name) for folder in (process.report_dir, own_folder()) if folder]


def note_ending(process: Process, error: Error, outcome: str) -> None:
    """Saves how a rank ended for a reason other than its GPU, so that its job can be summed up."""
    publish(process, Report(error, context="ended", time=time.time()), outcome, quiet=True)


def has_reported(process: Process) -> bool:
    name = f"cudadoc-*{process.key[:6]}-{process.pid}.json"
    return any(any(Path(folder).glob(name)) for folder in (own_folder(), process.report_dir) if folder)


def load(path: Path) -> Record:
    """Reads a saved report. Raises OSError, or ValueError if the file is not a report."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        problem = "this is not a cudadoc report, or it was cut short. For a log, use `cudadoc explain`"
        raise ValueError(problem) from None
    report = Report.from_dict(data)
    process = None if data.get("process") is None else decode(Process, data["process"])
    return Record(report, str(data.get("outcome", GPU)), process)


def tell(text: str) -> None:
    """Prints to stderr in one piece, so that ranks do not print through each other."""
    if sys.stderr:
        with contextlib.suppress(OSError, ValueError):  # the script may have closed it
            sys.stderr.write(printable(text) + "\n")
            sys.stderr.flush()


@contextlib.contextmanager
def telling_of_faults(consequence: str) -> Iterator[None]:
    """Works like `faults.optional`, but also tells the user, for work without which there will be no report."""
    try:
        yield
    except Exception as problem:
        faults.record("watching a script", problem)
        tell(f"cudadoc {consequence}: {type(problem).__name__}: {problem}")


def _name(process: Process, when: float | None) -> str:
    rank = "" if process.rank is None else f"rank{process.rank}-"
    return f"cudadoc-{time.strftime('%Y%m%d-%H%M%S', time.localtime(when))}-{rank}{process.key[:6]}-{process.pid}.json"


def _prune(folder: Path) -> None:
    for path in sorted(folder.glob("cudadoc-*.json"), reverse=True)[_KEPT - 1 :]:
        with contextlib.suppress(OSError):  # another rank is doing the same
            if time.time() - path.stat().st_mtime > _SAFE_SECONDS:
                path.with_suffix(".html").unlink(missing_ok=True)
                path.unlink()
