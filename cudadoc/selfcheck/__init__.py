"""Checks on this machine's GPU what cudadoc assumes about GPUs, and tries a few failures whose answers are known.

Each trial runs in a child process, so this process imports no torch and keeps its GPU. A trial is a function that
calls `row`. Rows go to a file as they come, so those before a crash or a hang still count.
"""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL
from typing import Literal, NamedTuple

import psutil

from .. import __version__

_ROWS_FILE = "CUDADOC_SELFCHECK_ROWS"
_START = "import json, pkgutil, sys; sys.path.append(sys.argv[1]); pkgutil.resolve_name(sys.argv[2])(*json.loads(sys.argv[3]))"  # noqa: E501
_NOT_INHERITED = ("CUDA_LAUNCH_BLOCKING", "JPY_SESSION_NAME")
_RESULTS = {True: "ok", False: "**DIFFERENT**", None: "noted"}
_NAMES_AN_ERROR = re.compile(r"Error\S*: |what\(\)")


class Row(NamedTuple):
    check: str
    good: bool | None  # None when any answer will do
    seen: str


@dataclass
class GpuTrial:
    """A function to run in a child process, and what has come of it so far."""

    function: str  # "module:name"
    arguments: Sequence[object] = ()  # as JSON
    most_seconds: float = 120
    variables: Mapping[str, str] = field(default_factory=dict)
    status: int | Literal["not run", "running", "timed out", "cut off"] = "not run"  # a number is an exit status
    rows: list[Row] = field(default_factory=list)
    errors: str = ""  # all that it wrote to descriptor 2
    seconds: float = 0

    def run(self, is_cut_off: Callable[[], bool] = lambda: False) -> "GpuTrial":
        """Runs the trial, and returns it once it has ended. Meanwhile, another thread may read its rows."""
        with tempfile.TemporaryDirectory(prefix="cudadoc-check-", ignore_cleanup_errors=True) as folder:
            root, began = Path(folder), time.monotonic()
            process, self.status = self._start(root), "running"
            try:
                while (status := process.poll()) is None and self.seconds <= self.most_seconds and not is_cut_off():
                    time.sleep(0.1)
                    self.rows, self.seconds = _read_rows(root), time.monotonic() - began
            finally:
                _kill_tree(process)
            self.rows = _read_rows(root)
            self.errors = (root / "errors").read_text(encoding="utf-8", errors="replace")
        unfinished: Literal["timed out", "cut off"] = "timed out" if self.seconds > self.most_seconds else "cut off"
        self.status = unfinished if status is None else status
        return self

    def ending(self, check: str) -> Row:
        """Returns a row that is good if the trial's process exited cleanly."""
        return Row(check, self.status == 0, describe_ending(self.status, self.errors))

    def _start(self, root: Path) -> subprocess.Popen[bytes]:
        """Starts the child in an empty folder, with settings and state of its own, to leave the user's as they are."""
        (root / "rows").touch()
        (work := root / "work").mkdir()
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        variables |= {_ROWS_FILE: str(root / "rows"), "CUDADOC_HOME": str(root / "home")}
        variables |= {"IPYTHONDIR": str(root / "ipython"), **self.variables}
        installed_in = str(Path(__file__).parents[2])
        command = [sys.executable, "-c", _START, installed_in, self.function, json.dumps(self.arguments)]
        with (root / "errors").open("wb") as errors:
            return subprocess.Popen(command, cwd=work, env=variables, stdin=DEVNULL, stdout=DEVNULL, stderr=errors)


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
    for each in found:
        check, seen = (" ".join(text.replace("|", "/").split()) for text in (each.check, each.seen))
        lines.append(f"| {check} | {_RESULTS[each.good]} | {seen[:width]} |")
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


def describe_ending(status: int | str, errors: str) -> str:
    """Returns the status and, after a failure, the last line that names an error."""
    telling = [line for line in errors.splitlines() if _NAMES_AN_ERROR.search(line)] if status else []
    return " ".join([status if isinstance(status, str) else f"exit status {status}", *telling[-1:]])


def row(check: str, good: bool | None, seen: object) -> None:
    """Reports one result of the trial that is running in this process, or in its parent."""
    with open(os.environ[_ROWS_FILE], "a", encoding="utf-8") as rows:
        rows.write(json.dumps([check, good, str(seen)]) + "\n")


def _read_rows(root: Path) -> list[Row]:
    whole_lines = (root / "rows").read_text(encoding="utf-8").split("\n")[:-1]
    return [Row(*json.loads(line)) for line in whole_lines]


def _kill_tree(child: subprocess.Popen[bytes]) -> None:
    """Kills a running child and its descendants. A process group would miss kernels, which start their own sessions."""
    if child.poll() is None:
        parent = psutil.Process(child.pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
