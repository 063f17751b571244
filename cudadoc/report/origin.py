"""Where a bad value came from."""

from __future__ import annotations

from dataclasses import dataclass, field

from .site import Site


@dataclass
class Step:
    site: Site
    note: str = ""  # what happened to the value here: "made by div", "copied", "written in place"
    op: str | None = None  # the operator, for a step that the replay saw
    inferred: bool = False  # read from the source of earlier cells, not seen running
    module: str | None = None  # the path of the nn.Module that was running
    step: int | None = None  # how many times the call on this line had already run
    dtype: str | None = None  # of the operator's result


@dataclass
class Origin:
    trail: list[Step] = field(default_factory=list)  # at most 8, oldest first
    variable: str | None = None  # it held the bad value when the cell began
    first_non_finite: Step | None = None  # the operator that turned finite inputs into NaN or inf
    samples: list[int] = field(default_factory=list)  # indices into `dataset`, beneath any Subset
    sample_files: list[str | None] = field(default_factory=list)  # one for each sample, or empty
    dataset: str | None = None
    forward_site: Site | None = None  # for a failure in backward, the line that made the node
    index_changed: bool | None = None  # between that line and backward
    operators: list[str] = field(default_factory=list)  # the last ones that the value passed through, oldest first


@dataclass
class Offender:
    index: int
    values: dict[str, int] = field(default_factory=dict)  # bad value -> how many elements of this sample hold it
    file: str | None = None


@dataclass
class Scan:
    """The outcome of "Find all bad samples"."""

    state: str = "not_run"  # not_run, running, done, timed_out, cancelled, failed
    dataset: str | None = None
    field_name: str | None = None  # the field of a batch that was checked, such as "[1]" or "['labels']"
    detail: str | None = None
    scanned: int = 0
    total: int | None = None
    offender_count: int = 0
    offenders: list[Offender] = field(default_factory=list)
    value_counts: dict[str, int] = field(default_factory=dict)  # bad value -> how many elements hold it
