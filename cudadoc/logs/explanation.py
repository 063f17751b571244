"""The explanation of a log, as data and as text. Its strings come from the cleaned log, so they are safe to print."""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from ..report import Site
from ..report.codec import encode

_WIDTH = 100
_SHOWN_RANKS = 8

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
        place = self.site and _place(self.site)
        rows = [
            ("Kernel", self._kernel_row()),
            ("Printed", self.assertion and _from_assertion(self.assertion)),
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

    def _kernel_row(self) -> str | None:
        if not self.count:
            return None
        parts = [(self.kernel or "not named").partition(" in ")[0], self.source]
        if self.count > 1:
            parts.append(f"reported {self.count:,} times")
        if self.ranks:
            parts.append(f"on {name_ranks(self.ranks)}")
        return ", ".join(part for part in parts if part)


def name_ranks(ranks: Collection[int]) -> str:
    """Lists ranks, as in "ranks 0, 1"."""
    noun = "rank" if len(ranks) == 1 else "ranks"
    more = f" and {len(ranks) - _SHOWN_RANKS:,} more" if len(ranks) > _SHOWN_RANKS else ""
    return f"{noun} {', '.join(map(str, sorted(ranks)[:_SHOWN_RANKS]))}{more}"


def _place(site: Site) -> str:
    if site.file is None and site.cell is None:  # the frame's heading is not in the log
        return f"line {site.line}" if site.line else ""
    return site.where.replace(", line 0", "")


def _from_assertion(line: str) -> str:
    return line[max(line.find("Assertion"), line.find("Device-side assertion"), 0) :]


def _wrap(text: str, lead: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
