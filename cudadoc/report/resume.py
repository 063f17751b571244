"""Whether the stopped cell can go on at its next batch, and what came of it."""

from dataclasses import dataclass, field
from typing import Literal

from .codec import Growing
from .origin import Unit

# offered  `%cudadoc resume` will go on
# refused  it will not, and `detail` says why
# running  it is going on
# done     the cell ran to its end
# ended    another error, an interrupt, or too many skipped batches ended the cell
ResumeState = Literal["offered", "refused", "running", "done", "ended"]


@dataclass
class Skipped(Growing):
    """The batches that a resume left out of one loop."""

    where: str  # the loop, such as "In [3], line 5"
    trains: bool = True  # False where no `backward` was to follow, as in validation
    batches: int = 0
    loader: str | None = None  # the user's name for it
    dataset: str | None = None  # the user's name for what `bad_samples` index
    bad_samples: list[int] = field(default_factory=list)
    unit: Unit = "sample"
    untraced: int = 0  # of the batches, those in which no bad sample could be named
    most_samples: int | None = None  # that one pass over the loader lost, good ones too


@dataclass
class Resume(Growing):
    state: ResumeState
    detail: str | None = None  # a clause: why it was refused, or how it ended
    skipped: list[Skipped] = field(default_factory=list)
