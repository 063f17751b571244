"""Checks on this machine's GPU what cudadoc assumes about GPUs, and tries a few failures whose answers are known.

The failures happen in child processes. This process imports no torch and keeps its GPU.
"""

from __future__ import annotations

import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .. import __version__
from .runner import Row, Trial, TrialOutcome, run_all

_MARK = "cudadoc-self-check"


def run() -> str:
    """Runs the checks, and returns a Markdown table to paste into a bug report."""
    found = list(_rows())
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


def _rows() -> Iterator[Row]:
    yield Row("cudadoc, Python, system", None, f"{__version__}, {platform.python_version()}, {platform.platform()}")
    driver = _run("after_an_assert")
    yield from driver.rows
    if driver.status == 0 and all(row.good is None for row in driver.rows):  # it found no GPU
        return
    yield driver.ending("The process exits cleanly while it holds those buffers")
    yield Row("The assertion's text goes to descriptor 2", None, "yes" if "Assertion `" in driver.errors else "no")
    yield Row("This notebook shows what is written to descriptor 2", None, _forwards_descriptor())
    training = _run("training")
    yield from training.rows
    yield training.ending("A `pin_memory=True` loop does not abort after the failure")
    key = f"selfcheck{os.urandom(6).hex()}"
    yield from _run("sudden_death", key).rows
    last = _run("next_process", key)
    yield from last.rows
    if last.status:
        yield last.ending("The last trial ran to its end")


def _run(trial: str, *arguments: str) -> TrialOutcome:
    outcome = TrialOutcome(Trial(f"{__name__}.trials:{trial}", arguments))
    for _ in run_all([outcome]):
        pass
    return outcome


def _one_cell(text: str) -> str:
    return " ".join(text.replace("|", "/").split())


def _forwards_descriptor() -> str:
    """Says whether ipykernel passes on what is written to descriptor 2, where a GPU kernel prints."""
    stream: Any = sys.stderr
    if not hasattr(stream, "pub_thread"):
        return "not in a notebook"
    arrived: list[str] = []
    write = stream.write
    stream.write = lambda text: arrived.append(text) if _MARK in text else write(text)
    try:
        os.write(2, f"{_MARK}\n".encode())
        deadline = time.monotonic() + 3
        while not arrived and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        stream.write = write
    return "yes" if arrived else "no"
