"""Runs the checks stage by stage, and keeps results.json and results.md up to date."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cudadoc import selfcheck
from cudadoc.selfcheck import GpuTrial, Row

from .plan import SECTIONS, Check

_SIMULATED = "This ran on the simulated GPU, in small sizes. It shows that the check works, and nothing about hardware."
_ERROR_TAIL = 3000


def run(checks: list[Check], simulated: bool, out: Path, jobs: int, began: float, seconds: float) -> int:
    """Returns the exit status: 1 if a result differs from what cudadoc expects, 2 if there is no result at all."""
    results = Results(checks, simulated, out, began)
    print(f"Checking on {'the simulated GPU' if simulated else 'the GPU'}. Results go to {out}.", flush=True)
    stages = list(dict.fromkeys(check.stage for check in checks))
    with contextlib.suppress(KeyboardInterrupt):
        for number, stage in enumerate(stages):
            # Time that one stage leaves over goes to the later ones.
            left = began + seconds - time.monotonic()
            deadline = time.monotonic() + left * stage.share / sum(later.share for later in stages[number:])
            trials = [check.trial for check in checks if check.stage == stage and not _lacking(check)]
            _run_stage(trials, 1 if stage.alone else jobs, deadline, results)
    results.save(finished=True)
    rows = results.rows()
    different = [row for row in rows if row.good is False]
    print(*[selfcheck.table(different, 300)] if different else [], *results.summary(finished=True), sep="\n")
    return 1 if different else 0 if any(check.trial.rows for check in checks) else 2


def _run_stage(trials: list[GpuTrial], jobs: int, deadline: float, results: Results) -> None:
    """Runs the trials in order, and saves the results at each change. `deadline` is in monotonic time."""
    over, saved = threading.Event(), None
    pool = ThreadPoolExecutor(jobs)
    try:
        runs = [pool.submit(trial.run, over.is_set) for trial in trials if time.monotonic() < deadline]
        while time.monotonic() < deadline and not all(each.done() for each in runs):
            if (now := [(trial.status, trial.rows) for trial in trials]) != saved:
                saved = now
                results.save()
            time.sleep(0.1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        over.set()
        pool.shutdown()
    for each in runs:
        if not each.cancelled():
            each.result()  # raises what kept a trial from starting


class Results:
    def __init__(self, checks: list[Check], simulated: bool, out: Path, began: float) -> None:
        self._checks, self._simulated, self._out, self._began = checks, simulated, out, began
        out.mkdir(parents=True, exist_ok=True)
        self.save()

    def rows(self, section: str | None = None) -> list[Row]:
        return [row for check in self._checks if section in (None, check.section) for row in _rows(check)]

    def summary(self, finished: bool) -> list[str]:
        results = [row.good for row in self.rows()]
        ended = sum(check.trial.status not in ("not run", "running", "cut off") for check in self._checks)
        return [
            f"{results.count(True)} ok, {results.count(False)} different and {results.count(None)} noted. "
            f"{ended} of {len(self._checks)} trials ended within {time.monotonic() - self._began:.0f} s.",
            *([] if finished else ["The run had not finished when this was written."]),
            *([_SIMULATED] if self._simulated else []),
        ]

    def save(self, finished: bool = False) -> None:
        trials = [
            {
                "section": check.section,
                "name": check.name,
                "status": check.trial.status,
                "seconds": round(check.trial.seconds, 1),
                "rows": [row._asdict() for row in _rows(check)],
                "errors": check.trial.errors[-_ERROR_TAIL:] if check.trial.status else "",
            }
            for check in self._checks
        ]
        whole = {"simulated": self._simulated, "finished": finished, "trials": trials}
        self._write("results.json", json.dumps(whole, indent=1))
        parts = ["# cudadoc on this machine's GPU", *self.summary(finished)]
        for section, title in SECTIONS.items():
            if rows := self.rows(section):
                parts += [f"## {title}", selfcheck.table(rows, 600)]
        self._write("results.md", "\n\n".join(parts))

    def _write(self, name: str, text: str) -> None:
        """A run that is killed meanwhile leaves the earlier file whole."""
        partial = self._out / f"{name}.part"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self._out / name)


def _lacking(check: Check) -> list[str]:
    return [name for name in check.needs if not importlib.util.find_spec(name)]


def _rows(check: Check) -> list[Row]:
    trial = check.trial
    if lacking := _lacking(check):
        return [Row(check.name, None, f"not run: it needs {', '.join(lacking)}")]
    if trial.status in ("not run", "running", "cut off"):
        return [*trial.rows, Row(check.name, None, str(trial.status))]
    return [*trial.rows, trial.ending(f"{check.name} ran to its end")] if trial.status else trial.rows
