"""What the kernel asks of a worker, and what it answers."""

from dataclasses import dataclass, field
from typing import Any

from ..explain.fix import Fix, Trial
from ..program.source import frames
from ..program.source.cell import Cell
from ..report import DryRun, Finding, Replay, Scan, Site, SplitCount
from ..report.origin import Link
from ..support import faults

JOB, MESSAGES, LOG = "job.pickle", "messages.jsonl", "worker.log"  # in the scratch folder
LOADERS = "<loaders>"  # the saved variable that a scan reads
READER = "<reader>"  # saved at a stop with the variables, so that it shares their dataset: the failing batch's Source
LOCAL = "<local> "  # saved at a stop: the prefix of a function's own variables
SPLITS = "<splits>"  # saved for trials: the Source of each split by its expression, the failing one first
STEPPED = "<stepped>"  # saved for trials: the optimizers that have a state, which is itself left out
SETTING_VALUES = "<settings>"  # the saved dict of the variables that settings read


@dataclass(frozen=True)
class CellTarget:
    """Runs a cell from its top, on the state from before it."""

    cell: Cell
    earlier: tuple[Cell, ...] = ()  # cells to run first
    rebuilt: tuple[str, ...] = ()  # variables to take from those cells, not from the archives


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
class StepTarget:
    """Runs the step that failed, on the state at the stop."""

    step: LoopBody | str  # or the name of the method by which a library's training loop takes one step
    random_state: bytes
    changed_in_cell: frozenset[str]  # these variables say nothing of where a value was before the cell
    batches: list[list[Any]]  # the indices of the failing batch, or else of each batch that it may be
    batch_is_known: bool


@dataclass(frozen=True)
class FixTarget:
    """Tries fixes, each on the variables as they were saved."""

    fixes: list[list[Fix]]  # of each list, in order until one passes
    names: frozenset[str]  # the variables that they need
    counts: list[SplitCount]  # from a scan
    random_state: bytes
    seconds: float  # that are left
    dry_cell: Cell | None  # of the dry run that found the fault. It has not run in the kernel
    other_faults: list[Finding]  # of that dry run, which the trial passes over


@dataclass(frozen=True)
class DryTarget:
    """Runs a cell's first steps. It then reads every sample, unless it has been `fed` some that are known to be bad."""

    cell: Cell
    fed: dict[int, list[int]]  # their positions, by the number of the loader in the order of first use
    seconds: float  # the most to spend on a stream, which may have no end


@dataclass(frozen=True)
class Setting:
    """A change that the notebook made to an imported package, which no saved variable holds."""

    package: str
    code: str  # with the imports that it needs


@dataclass(frozen=True)
class Job:
    """All that a worker is told."""

    target: CellTarget | StepTarget | FixTarget | DryTarget | None  # None scans the datasets in LOADERS
    expected: Finding | None  # what is known of the failure so far
    folder: str
    path: list[str]
    settings: list[Setting]
    gpus: list[dict[str, Any]]  # their properties
    allow: list[str]
    archives: list[str] = field(default_factory=list)  # none when cudadoc was loaded after the failure
    switches: dict[str, Any] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)  # statements to run before anything else
    traced: bool = True  # the tracer finds the trail, but makes each operator slower


@dataclass
class Outcome(Replay):
    """How a worker ended. Its state is "reproduced" whenever it has a finding: `merge` compares that to the GPU's."""

    finding: Finding | None = None
    callers: list[Site] = field(default_factory=list)  # the user's lines that led to the finding, innermost first
    holders: list[str] = field(default_factory=list)  # variables that the bad value came from
    trail_goes_on: bool = False  # the trail starts in data that no tracer saw being made
    matches_record: bool = False  # the bad argument has the recorded values, in the recorded places
    drew: bool = False  # it drew random numbers that the GPU would have drawn differently
    lacking: list[str] = field(default_factory=list)  # variables that earlier cells might rebuild
    unexplained: bool = False  # it raised an error that is not known to come from containment or from a missing value
    values: Any = None  # the bad argument, unless it is very large. It crosses as the name of its file


@dataclass
class Message:
    """One line of MESSAGES. The one with an outcome is the last."""

    progress: str | None = None
    pid: int | None = None  # the worker's: in a virtual environment on Windows, the kernel's child is only a launcher
    scan: Scan | None = None
    tried: str | None = None  # the key of the fix that `trial` is about
    trial: Trial | None = None
    found: Outcome | None = None  # a bad call of a dry run, which goes on
    link: Link | None = None  # from its batch to that call
    dry_run: DryRun | None = None
    examples: list[list[int]] = field(default_factory=list)  # for each limit: a loader, and a bad position in it
    outcome: Outcome | None = None
    fault: str | None = None  # one of cudadoc's own, in the worker


def raised(who: str, error: BaseException) -> str:
    """Words an error of the user's code as a sentence about `who`."""
    site = frames.traceback_site(error.__traceback__)
    return f"{who} raised an error{f' at {site.where}' if site else ''}: {faults.summary(error)}."


def own_fault(error: Exception) -> Outcome:
    """Records a fault of cudadoc's that ended a replay or a scan, and returns the outcome that says so."""
    faults.record("the replay", error)
    return Outcome("failed", f"cudadoc met a fault of its own: {error!r:.300}")
