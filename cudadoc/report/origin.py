"""Where a bad value came from."""

from dataclasses import dataclass, field
from typing import Literal

from .codec import Growing
from .site import Site

# data       it is stored: in a file, a table, a tensor or a list
# transform  `__getitem__`, a transform or a function given to `.map` computed it
# sample     the sample holds it, and nothing says which of those two is so
# collator   the batch holds it, and no sample does
# loop       the user's code computed it after loading, outside any module
# model      a module's `forward` computed it
Stage = Literal["data", "transform", "sample", "collator", "loop", "model"]
Unit = Literal["sample", "element"]  # what is numbered; elements, where batches are windows of one long array
ScanState = Literal["not_run", "running", "done", "timed_out", "cancelled", "failed"]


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
class Sample:
    """One sample as its owner would know it."""

    index: int
    parts: dict[str, str] = field(default_factory=dict)  # path or column -> short text, such as its id, label and text
    table: str | None = None  # the user's name for the DataFrame or table that it came from
    row: str | None = None  # its label or row number there
    file: str | None = None  # the file that holds the bad value, or else the sample's only file
    file_holds_value: bool = False
    files: list[str] = field(default_factory=list)  # every file that reading the sample opens
    length: int | None = None  # set where the sample's length is the cause
    thumbnail: str | None = None  # a PNG, in base64
    id: str | None = None  # its entry in a column or list whose entries all differ
    id_name: str | None = None  # that column or list


@dataclass
class Link:
    """How to get from a sample to the argument, so that a scan can judge each sample as the GPU would."""

    path: str
    test: Literal["range", "non_finite", "length"] = "range"
    window: list[int] | None = None  # [dim, start, stop], where only that part is used; dim counts from the end
    scale: float = 1
    offset: float = 0
    collated: bool = False  # the path leads into a batch of one, since only the collator makes this field
    length_limit: int | None = None
    is_certain: bool = False  # the field gave the argument element for element, and not only the same values


@dataclass
class Origin(Growing):
    trail: list[Step] = field(default_factory=list)  # at most 8, oldest first
    variable: str | None = None  # the variable that held the bad value when the cell began
    first_non_finite: Step | None = None  # the operator that turned finite inputs into NaN or inf
    # The samples of the failing batch that hold the value, or are too long, when read alone. They index `dataset`.
    samples: list[int] = field(default_factory=list)
    sample_files: list[str | None] = field(default_factory=list)  # one for each sample, or empty
    dataset: str | None = None  # the user's name for the dataset beneath any Subset or ConcatDataset
    forward_site: Site | None = None  # for a failure in backward, the line that made the node
    index_changed: bool | None = None  # between that line and backward
    operators: list[str] = field(default_factory=list)  # the last operators that the value passed, oldest first
    made_by: Stage | None = None
    made_at: Site | None = None  # the line that computed the value, or that read it from stored data
    came_with: list[int] = field(default_factory=list)  # samples in whose rows the value lay, but which lack it
    shown_samples: list[Sample] = field(default_factory=list)  # the first few of `samples` or `came_with`
    loader: str | None = None  # the user's name for the DataLoader
    batch_field: str | None = None  # the argument's path within a batch, such as "[1]" or "['labels']"
    sample_field: str | None = None  # the same within one sample; "" is the sample itself
    conversion: str | None = None  # what the loop does to that field, such as "- 1" or "* 255"
    length_limit: int | None = None  # set where length is the cause: the longest that the field may be
    dataset_size: int | None = None
    # Of `surveyed` samples, spread evenly over the dataset, `affected` give a bad value. A scan counts them all.
    surveyed: int = 0
    affected: int = 0
    non_finite_parameters: list[str] = field(default_factory=list)  # such as "policy.weight"; at most 8
    parameters_changed_at: Site | None = None  # the line that last changed those parameters
    from_non_finite: bool = False  # the bad index is a NaN or inf that was cast to an integer
    link: Link | None = None
    # Reading or collating a sample of `dataset` changes what the next read gives, so nothing rests on a second read.
    changes_when_read: bool = False
    # Where the program cut the batch from `dataset` with no loader: that, and the arrays that the cell uses likewise.
    arrays: list[str] = field(default_factory=list)
    unit: Unit = "sample"


@dataclass
class Offender:
    index: int
    values: dict[str, int] = field(default_factory=dict)  # bad value -> how many elements of this sample hold it
    file: str | None = None
    length: int | None = None  # set where the sample's length is the cause
    within: str | None = None  # for a ConcatDataset, its place in the part that holds it, such as "extra[3]"
    dataset: str | None = None  # the user's name for the dataset that `index` counts in
    # These are as in a Sample, and are looked for in the first 50 offenders of each dataset.
    table: str | None = None
    row: str | None = None
    id: str | None = None
    id_name: str | None = None
    field_name: str | None = None  # set in a dry run's own scan, which covers several fields


@dataclass
class SplitCount:
    """What a scan found in the samples of one loader, or of one of a trainer's datasets."""

    name: str | None = None  # the user's expression for it, such as "val_loader" or "trainer.eval_dataset"
    dataset: str | None = None  # the user's name for the dataset beneath any Subset
    samples: int = 0
    bad_samples: int = 0
    positions: list[int] = field(default_factory=list)  # of the first 1,000 bad samples, in the loader's own dataset
    indices: list[int] = field(default_factory=list)  # of the same samples, in `dataset`
    # Of good and bad values alike, or of the lengths. It is empty beyond 5,000 values, and once stored, beyond 300.
    counts: dict[str, int] = field(default_factory=dict, metadata={"most_stored": 300})
    low: int | float | None = None  # the extremes of the values but the ignored one, or of the lengths
    high: int | float | None = None


@dataclass
class Scan(Growing):
    """The outcome of "Find all bad samples"."""

    state: ScanState = "not_run"
    dataset: str | None = None  # None if it read several. The counts are over all, with each sample once
    field_name: str | None = None  # the field of a sample that was checked, such as "[1]" or "['labels']"
    detail: str | None = None
    scanned: int = 0
    total: int | None = None
    offender_count: int = 0
    offenders: list[Offender] = field(default_factory=list)
    value_counts: dict[str, int] = field(default_factory=dict)  # bad value -> how many elements hold it
    # False where no field is known to be the argument, so that finding nothing does not clear the dataset.
    conclusive: bool = True
    valid_counts: dict[str, int] = field(default_factory=dict)  # the same for up to 200 distinct valid integers
    length_limit: int | None = None  # set where the offenders are the samples longer than this
    splits: list[SplitCount] = field(default_factory=list)  # each that was read to its end, the failing one first
    unit: Unit = "sample"
