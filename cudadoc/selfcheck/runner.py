"""Runs trials in child processes, since most of them ruin a CUDA context. This module imports no torch.

A trial is a function that calls `row`. Rows go to a file as they come, so those before a crash or a hang still count.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL
from typing import Literal, NamedTuple

import psutil

_ROWS_FILE = "CUDADOC_SELFCHECK_ROWS"
_START = "import json, pkgutil, sys; sys.path.append(sys.argv[1]); pkgutil.resolve_name(sys.argv[2])(*json.loads(sys.argv[3]))"  # noqa: E501
_NOT_INHERITED = ("CUDA_LAUNCH_BLOCKING", "JPY_SESSION_NAME")
_NAMES_AN_ERROR = re.compile(r"Error\S*: |what\(\)")


class Row(NamedTuple):
    check: str
    good: bool | None  # None when any answer will do
    seen: str


@dataclass(frozen=True)
class Trial:
    function: str  # "module:name"
    arguments: Sequence[object] = ()  # as JSON
    seconds: float = 120
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class TrialOutcome:
    trial: Trial
    status: int | Literal["not run", "running", "timed out", "cut off"] = "not run"  # a number is an exit status
    rows: list[Row] = field(default_factory=list)
    errors: str = ""  # all that it wrote to descriptor 2
    seconds: float = 0

    def ending(self, check: str) -> Row:
        return Row(check, self.status == 0, describe_ending(self.status, self.errors))


def describe_ending(status: int | str, errors: str) -> str:
    """Returns the status and, after a failure, the last line that names an error."""
    telling = [line for line in errors.splitlines() if _NAMES_AN_ERROR.search(line)] if status else []
    return " ".join([status if isinstance(status, str) else f"exit status {status}", *telling[-1:]])


def row(check: str, good: bool | None, seen: object) -> None:
    """Reports one result of the trial that is running in this process, or in its parent."""
    with open(os.environ[_ROWS_FILE], "a", encoding="utf-8") as rows:
        rows.write(json.dumps([check, good, str(seen)]) + "\n")


def run_all(outcomes: Sequence[TrialOutcome], jobs: int = 1, deadline: float = math.inf) -> Iterator[None]:
    """Runs the trials in order, fills in their outcomes, and yields at each change. `deadline` is in monotonic time."""
    waiting = list(outcomes)
    running: list[Iterator[bool]] = []
    with contextlib.ExitStack() as stack:
        while (waiting or running) and time.monotonic() < deadline:
            before = [(outcome.status, outcome.rows) for outcome in outcomes]
            while waiting and len(running) < jobs:
                running.append(stack.enter_context(contextlib.closing(_follow(waiting.pop(0)))))
            running = [trial for trial in running if next(trial, False)]
            if before != [(outcome.status, outcome.rows) for outcome in outcomes]:
                yield
            time.sleep(0.1)
    yield


def _follow(outcome: TrialOutcome) -> Generator[bool, None, None]:
    """Runs one trial, and updates its outcome at each step. Closing the generator cuts the trial off."""
    with tempfile.TemporaryDirectory(prefix="cudadoc-check-", ignore_cleanup_errors=True) as folder:
        root, began = Path(folder), time.monotonic()
        process = _start(outcome.trial, root)
        outcome.status = "running"
        try:
            while (status := process.poll()) is None and time.monotonic() - began <= outcome.trial.seconds:
                outcome.rows = _read_rows(root)
                yield True
            outcome.status = "timed out" if status is None else status
        finally:
            if outcome.status == "running":
                outcome.status = "cut off"
            if process.poll() is None:
                _kill_tree(process.pid)
                process.wait()
            outcome.rows, outcome.seconds = _read_rows(root), time.monotonic() - began
            outcome.errors = (root / "errors").read_text(encoding="utf-8", errors="replace")


def _start(trial: Trial, root: Path) -> subprocess.Popen[bytes]:
    """Starts a trial in an empty folder, with settings and state of its own, so that the user's stay as they are."""
    (root / "rows").touch()
    (root / "work").mkdir()
    variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    variables |= {_ROWS_FILE: str(root / "rows"), "CUDADOC_HOME": str(root / "home")}
    variables |= {"IPYTHONDIR": str(root / "ipython"), **trial.variables}
    installed_in = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", _START, installed_in, trial.function, json.dumps(trial.arguments)]
    with (root / "errors").open("wb") as errors:
        return subprocess.Popen(command, cwd=root / "work", env=variables, stdin=DEVNULL, stdout=DEVNULL, stderr=errors)


def _read_rows(root: Path) -> list[Row]:
    whole_lines = (root / "rows").read_text(encoding="utf-8").split("\n")[:-1]
    return [Row(*json.loads(line)) for line in whole_lines]


def _kill_tree(pid: int) -> None:
    """Kills a process and its descendants. Kernels start sessions of their own, so a process group would miss them."""
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
