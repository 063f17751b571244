"""How a replay on CPU went."""

from dataclasses import dataclass, field
from typing import Literal

ReplayState = Literal["not_run", "running", "reproduced", "not_reproduced", "timed_out", "cancelled", "failed"]
Containment = Literal["full", "partial"]


@dataclass
class Replay:
    state: ReplayState = "not_run"
    detail: str | None = None  # whole sentences: why it was not run, or what happened
    seconds: float | None = None
    approximate: list[str] = field(default_factory=list)  # why, a sentence each
    cells: list[int] = field(default_factory=list)  # earlier cells that were run again first
    start: Literal["cell", "step"] | None = None  # the top of the cell, or the step that failed
    containment: Containment | None = None  # partial: the system did not guard files against native libraries
