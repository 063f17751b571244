"""Tries what cudadoc assumes about a GPU on this machine's, and a few failures whose answers are known.

Each trial kills a CUDA context, so each runs in a child process. This process imports no torch and keeps its GPU.
"""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__

ROW_MARK = "cudadoc-self-check "
_SECONDS = 120


class Row(NamedTuple):
    check: str
    good: bool | None  # None when any answer will do
    seen: str


def run() -> str:
    """A Markdown table to paste into a bug report."""
    rows = [Row("cudadoc, Python, system", None, f"{__version__}, {platform.python_version()}, {platform.platform()}")]
    rows += _trials()
    lines = ["| Check | Result | Seen |", "|---|---|---|"]
    for check, good, seen in rows:
        result = {True: "ok", False: "**DIFFERENT**", None: "noted"}[good]
        lines.append(f"| {check} | {result} | {' '.join(seen.replace('|', '/').split())[:160]} |")
    different = sum(row.good is False for row in rows)
    if different:
        verdict = f"{different} of these differ from what cudadoc expects. Please paste this table into a bug report."
    else:
        verdict = "All is as cudadoc expects." if any(row.good for row in rows) else "There is no GPU to check."
    return "\n".join([*lines, "", verdict])


def _trials() -> Iterator[Row]:
    key = f"selfcheck{os.urandom(6).hex()}"
    rows, status, errors = _child("after_an_assert", key)
    yield from rows
    if status == 0 and not any(row.good is not None for row in rows):  # it found no GPU
        return
    yield _ending("The process exits cleanly while it holds those buffers", status, errors)
    yield Row("The assertion's text goes to descriptor 2", None, "yes" if "Assertion `" in errors else "no")
    yield Row("This notebook shows what is written to descriptor 2", None, _forwards_descriptor())
    rows, status, errors = _child("training", key)
    yield from rows
    yield _ending("A `pin_memory=True` loop does not abort after the failure", status, errors)
    yield from _child("sudden_death", key)[0]
    rows, status, errors = _child("next_process", key)
    yield from rows
    if status:
        yield _ending("The last trial ran to its end", status, errors)


def _child(trial: str, key: str) -> tuple[list[Row], int | str, str]:
    """Its rows, which it prints as it goes in case it aborts; then its exit status and standard error."""
    package = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({package!r}); from {__name__} import trials; trials.{trial}({key!r})"
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_LAUNCH_BLOCKING"}
    status: int | str
    try:
        done = subprocess.run([sys.executable, "-c", start], env=variables, capture_output=True, timeout=_SECONDS)
        status, output, errors = done.returncode, done.stdout, done.stderr
    except subprocess.TimeoutExpired as expired:
        status, output, errors = "timed out", expired.stdout or b"", expired.stderr or b""
    lines = [line for line in output.decode(errors="replace").splitlines() if line.startswith(ROW_MARK)]
    return [Row(*json.loads(line.removeprefix(ROW_MARK))) for line in lines], status, errors.decode(errors="replace")


def _ending(check: str, status: int | str, errors: str) -> Row:
    telling = [line for line in errors.splitlines() if "Error" in line or "what()" in line] if status else []
    return Row(check, status == 0, " ".join([f"exit status {status}", *telling[-1:]]))


def _forwards_descriptor() -> str:
    stream: Any = sys.stderr
    if not hasattr(stream, "pub_thread"):
        return "not in a notebook"
    arrived: list[str] = []
    write = stream.write
    stream.write = lambda text: arrived.append(text) if ROW_MARK in text else write(text)
    try:
        os.write(2, f"{ROW_MARK}\n".encode())
        deadline = time.monotonic() + 3
        while not arrived and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        stream.write = write
    return "yes" if arrived else "no"
