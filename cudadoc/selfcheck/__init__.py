"""Checks on this machine's GPU what cudadoc assumes about GPUs, and tries a few failures whose answers are known.

The failures happen in child processes. This process imports no torch and keeps its GPU.
"""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterable, Iterator

from .. import __version__
from .runner import GpuTrial, Row


def run() -> str:
    """Runs the checks, and returns a Markdown table to paste into a bug report."""
    found = list(rows())
    if different := sum(row.good is False for row in found):
        verdict = f"{different} of these differ from what cudadoc expects. Please paste this table into a bug report."
    else:
        verdict = "All is as cudadoc expects." if any(row.good for row in found) else "There is no GPU to check."
    return f"{table(found)}\n\n{verdict}"


def table(found: Iterable[Row], width: int = 160) -> str:
    """Returns the rows as a Markdown table. What was seen is cut to `width` characters."""
    lines = ["| Check | Result | Seen |", "|---|---|---|"]
    for check, good, seen in found:
        result = {True: "ok", False: "**DIFFERENT**", None: "noted"}[good]
        lines.append(f"| {_one_cell(check)} | {result} | {_one_cell(seen)[:width]} |")
    return "\n".join(lines)


def rows() -> Iterator[Row]:
    """Runs the checks, and yields each result. `make gpu-check` runs them too."""
    yield Row("cudadoc, Python, system", None, f"{__version__}, {platform.python_version()}, {platform.platform()}")
    driver = _run("after_an_assert")
    yield from driver.rows
    if driver.status == 0 and all(row.good is None for row in driver.rows):  # it found no GPU
        return
    yield driver.ending("The process exits cleanly while it holds those buffers")
    yield Row("The assertion's text goes to descriptor 2", None, "yes" if "Assertion `" in driver.errors else "no")
    if hasattr(sys.stderr, "pub_thread"):  # the stream is ipykernel's
        forwards = hasattr(sys.stderr, "watch_fd_thread")
        yield Row("ipykernel forwards what is written to descriptor 2", None, "yes" if forwards else "no")
    training = _run("training")
    yield from training.rows
    yield training.ending("A `pin_memory=True` loop does not abort after the failure")
    key = f"selfcheck{os.urandom(6).hex()}"
    yield from _run("sudden_death", key).rows
    last = _run("next_process", key)
    yield from last.rows
    if last.status:
        yield last.ending("The last trial ran to its end")


def _run(trial: str, *arguments: str) -> GpuTrial:
    return GpuTrial(f"{__name__}.trials:{trial}", arguments).run()


def _one_cell(text: str) -> str:
    return " ".join(text.replace("|", "/").split())
