"""Figures and tables as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

TARGET_COLUMNS = ("Measure", "Target", "Result")
Row = tuple[str, str, str]


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def spread(samples: Sequence[float], unit: str, digits: int = 0) -> str:
    """The median, then the middle half of the samples, or the range of fewer than eight."""
    low, high = (min(samples), max(samples)) if len(samples) < 8 else statistics.quantiles(samples)[::2]
    return f"{statistics.median(samples):,.{digits}f}{unit} ({low:,.{digits}f} to {high:,.{digits}f})"
