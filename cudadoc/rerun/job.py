"""What the kernel asks of a worker, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ..program.source.cell import Cell
from ..report import Finding, Scan, Site
from ..report.replay import Containment

JOB, MESSAGES, VALUES, LOG = "job.pickle", "messages.jsonl", "values.pt", "worker.log"  # in the scratch folder
LOADERS = "<loaders>"  # the saved variable that a scan reads
READER = "<reader>"  # saved at a stop: a BatchReader
LOCAL = "<local> "  # saved at a stop: the prefix of a function's own variables
SETTING_VALUES = "<settings>"  # the saved dict of the variables that settings read


@dataclass(frozen=True)
class CellTarget:
    """Runs a cell from its top, on the state from before it."""

    cell: Cell
    earlier: tuple[Cell, ...] = ()  # cells to run first
    rebuilt: tuple[str, ...] = ()  # variables to take from those cells, not from the archives
    trace_all: bool = False  # otherwise tracing ends early, to keep a long cell fast


@dataclass(frozen=True)
class BatchReader:
    """What a loader reads with. It is saved with the variables, so that it shares their dataset."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool


@dataclass(frozen=True)
class LoopBody:
    """Ways to run the user's own statements up to the failing one. The first starts earliest."""

    tries: tuple[bytes, ...]  # marshalled code: it runs the statements, or defines `function`, which does
    filename: str
    document: Cell | None  # None for a file
    module: str | None  # whose globals the code has; None is the notebook
    function: str | None
    iterators: tuple[str, ...]  # variables that were iterating over the failing batch's loader


@dataclass(frozen=True)
class LibraryCall:
    """A method by which a library's training loop takes one step."""

    method: str


@dataclass(frozen=True)
class StepTarget:
    """Runs the step that failed, on the state at the stop."""

    step: LoopBody | LibraryCall
    random_state: bytes
    changed_in_cell: frozenset[str]  # these variables say nothing of where a value was before the cell
    batches: list[list[Any]]  # the indices of the failing batch, or else of each batch that it may be
    batch_is_known: bool


@dataclass(frozen=True)
class ScanTarget:
    """Reads every sample of the saved loaders' datasets."""


Target = CellTarget | StepTarget | ScanTarget


@dataclass(frozen=True)
class Setting:
    """A change that the notebook made to an imported package, which no saved variable holds."""

    package: str
    code: str  # with the imports that it needs


@dataclass(frozen=True)
class Job:
    target: Target
    folder: str
    path: list[str]
    archives: list[str] = field(default_factory=list)  # none when cudadoc was loaded after the failure
    imports: list[str] = field(default_factory=list)  # statements to run before anything else
    settings: list[Setting] = field(default_factory=list)
    switches: dict[str, Any] = field(default_factory=dict)
    gpus: list[dict[str, Any]] = field(default_factory=list)  # their properties
    allow: list[str] = field(default_factory=list)
    expected: Finding | None = None  # what is known of the failure so far


# The last three come from the kernel's side.
Ending = Literal["violation", "passed", "error", "scanned", "declined", "timed_out", "cancelled", "crashed"]


@dataclass
class Outcome:
    kind: Ending
    finding: Finding | None = None
    detail: str | None = None
    callers: list[Site] = field(default_factory=list)  # the user's lines that led to the finding, innermost first
    containment: Containment | None = None
    lacking: list[str] = field(default_factory=list)  # variables that earlier cells might rebuild
    unexplained: bool = False  # an error that is not known to come from containment or from a missing value
    approximate: list[str] = field(default_factory=list)
    drew: bool = False  # random numbers that the GPU would have drawn differently
    exact: bool = False  # the bad argument is the one that the GPU got, whatever else was drawn or approximate
    traced: bool = False  # the tracer ran up to the violation
    holders: list[str] = field(default_factory=list)  # variables that the bad value came from
    from_data: bool = False  # the trail starts in data that the tracer did not see being made


@dataclass
class Message:
    progress: str | None = None
    pid: int | None = None  # the worker's: in a virtual environment on Windows, the kernel's child is only a launcher
    runs: int | None = None  # how many times the call that is expected to fail has run
    scan: Scan | None = None
    outcome: Outcome | None = None
    fault: str | None = None  # one of cudadoc's own, in the worker
