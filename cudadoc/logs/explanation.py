"""The explanation of a log, as data and as text. Its strings come from the cleaned log, so they are safe to print."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

from ..report import Site
from ..report.codec import encode
from ..report.render.words import name_ranks

_WIDTH = 100

# The last three mean that the log shows no failure.
Status = Literal[
    "assert", "memory", "fault", "timeout", "library", "stopped", "other", "cpu", "empty", "binary", "unrelated"
]


@dataclass
class Explanation:
    status: Status
    headline: str
    format: int = 1
    kernel: str | None = None  # as printed. Windows builds and Triton print no name
    ops: list[str] = field(default_factory=list)  # at most 8 candidates, the likeliest first
    calls: list[str] = field(default_factory=list)  # what a user writes to reach them
    assertion: str | None = None  # the first assertion line
    condition: str | None = None  # what went wrong, in plain words
    summary: str | None = None  # one or two sentences about the kernel alone
    source: str | None = None  # the kernel's file and line
    count: int = 0  # how often the kernel's message was printed
    ranks: list[int] = field(default_factory=list)  # those that printed it
    bound: int | None = None  # the size that an index must stay below, if it was printed
    backward: bool | None = None  # whether the kernel ran in backward; None when the log cannot tell
    raised_in_backward: bool = False
    error: str | None = None
    site: Site | None = None  # the user's line in the traceback; its `line` is 0 if the log leaves that out
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    @property
    def found(self) -> bool:
        """Whether the log shows a CUDA error, or PyTorch's range error on the CPU."""
        return self.status not in ("empty", "binary", "unrelated")

    def to_dict(self) -> dict[str, Any]:
        """Returns the explanation as strict JSON data."""
        return dict(encode(self))

    def rows(self) -> list[tuple[str, str]]:
        """Returns what was read from the log, as labels and texts."""
        times = f"reported {self.count:,} times" if self.count > 1 else ""
        name, ranks = (self.kernel or "not named").partition(" in ")[0], self.ranks and f"on {name_ranks(self.ranks)}"
        place = self.site and self.site.where.replace(", line 0", "")
        if self.site and self.site.file is None and self.site.cell is None:  # the frame's heading is not in the log
            place = f"line {self.site.line}" if self.site.line else ""
        rows = [
            ("Kernel", ", ".join(part for part in (name, self.source, times, ranks) if part) if self.count else ""),
            (
                "Printed",
                self.assertion and re.sub("^.*?(?=Assertion|Device-side assertion)", "", self.assertion, count=1),
            ),
            ("Reached by", ", ".join(self.calls)),
            ("Error", self.error),
            ("Traceback", place),
            ("" if place else "Traceback", self.site and self.site.code),
        ]
        return [(label, text) for label, text in rows if text]

    def to_text(self) -> str:
        blocks = [
            _wrap(self.headline, ""),
            "\n".join(_wrap(text, f"  {label:<12}") for label, text in self.rows()),
            "\n".join(_wrap(note, "  ") for note in self.notes),
            "\n".join(_wrap(step, "  Next: " if n == 0 else " " * 8) for n, step in enumerate(self.next_steps)),
        ]
        return "\n\n".join(filter(None, blocks))

    __str__ = to_text


def _wrap(text: str, lead: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
