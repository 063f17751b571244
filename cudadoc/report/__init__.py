"""The plain data that everything else produces or shows. It imports neither torch nor IPython.

Stored reports must open in every later release: add fields with defaults, and never rename or remove one. Saved
state holds reports as pickles, so a record that gains a list or a dict must also derive from `Growing`.
"""

# ruff: noqa: F401  The other rooms import the report's types from here.

import json
from dataclasses import dataclass, field
from typing import Any

from .advice import Advice, LimitSource
from .codec import Growing, Value, decode, encode, plain
from .dry_run import DryRun, Limit
from .finding import MAX_POSITIONS, MAX_VALUES, Finding, Spread, TensorInfo, Valid
from .origin import Offender, Origin, Sample, Scan, ScanState, SplitCount, Stage, Step
from .picture import Picture
from .replay import Replay
from .resume import Resume, Skipped
from .site import Site

FORMAT = 1
MIME = "application/vnd.cudadoc.report+json"


@dataclass
class Error:
    type: str
    message: str  # the first line
    text: str = ""  # the whole message
    site: Site | None = None  # the user's line that the traceback points at, if there was one
    kernel_text: str | None = None  # what the failing kernel printed


@dataclass
class Report(Growing):
    error: Error
    finding: Finding | None = None
    replay: Replay = field(default_factory=Replay)
    format: int = FORMAT
    rank: int | None = None
    host: str | None = None
    time: float | None = None  # seconds since the epoch
    # lost: the CUDA context is dead. alive: the GPU is usable, as after a stop. ended: the process is gone or a script.
    context: str = "lost"
    recovered: bool = False  # read from the recorder of a process that died before it could report
    notes: list[str] = field(default_factory=list)  # what is known or was ruled out, a sentence each
    suggestions: list[str] = field(default_factory=list)  # what to try when there is no finding
    advice: list[Advice] = field(default_factory=list)
    rerun: list[int] = field(default_factory=list)  # the cells to run after the fix, in order; the last one failed
    rerun_notes: list[str] = field(default_factory=list)  # what running them costs or leaves, a sentence each
    resume: Resume | None = None  # None unless a stop ended a notebook's cell inside a loop
    stale: list[str] = field(default_factory=list)  # the outdated variables that the stopped cell was about to use
    scan: Scan | None = None  # None when no loader or array is known to supply the bad argument
    dry_run: DryRun | None = None  # set by `%%cudadebug --dry-run`. `scan` then adds up the scans of its limits
    restorable: list[str] = field(default_factory=list)  # the main variables that %cudadoc restore brings back
    faults: list[str] = field(default_factory=list)  # cudadoc's own, with their tracebacks, for a bug report

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as strict JSON data."""
        return dict(encode(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False, indent=1)

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        """Builds a report from what `to_dict` gave. Raises ValueError for anything that is not a report."""
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise ValueError("this is not a cudadoc report")
        if data["format"] > FORMAT:
            raise ValueError(f"this report has format {data['format']}, which needs a newer cudadoc")
        return decode(cls, data)

    def __str__(self) -> str:
        from .render import to_text

        return to_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from .render import to_html

        return to_html(self)
