"""Each bad call, first under protection and then for real. Protection must stop just those that the GPU asserts on."""

from __future__ import annotations

import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

from cudadoc.capture import context
from cudadoc.report import Finding
from cudadoc.selfcheck import row
from cudadoc.selfcheck.trials import Shell
from tests.capture.rules import calls

from .forks import first_line, forked, was_stopped

EDGES = Path(__file__).with_name("edges.txt")
_NAMES = """
from math import inf, nan
from tests.capture.rules import calls
t = lambda values, dtype=None: torch.tensor(values, dtype=dtype, device="cuda")
z = lambda *shape: torch.zeros(shape, device="cuda")
deterministic = lambda: torch.use_deterministic_algorithms(True)
"""


class Fate(NamedTuple):
    stopped: bool  # by protection
    raised: str
    killed: str  # the error that ended the context
    finding: Finding | None


def rules(first: int, step: int, simulated: bool) -> None:
    for name, bad in [*(calls.ASSERTED | calls.OTHERS).items()][first::step]:
        cell = f"calls.make((calls.ASSERTED | calls.OTHERS)[{name!r}], 'cuda')"
        _compare(name, cell, judged=name in calls.ASSERTED or not simulated, expected=bad)


def native() -> None:
    """The same calls in one process, with CUDADOC_NATIVE=now."""
    began = time.monotonic()
    shell = Shell(snapshot=False)
    shell.ok(_NAMES, "for _ in range(1000):\n    z(5, 2).index_select(0, t([4]))")
    with contextlib.redirect_stdout(io.StringIO()) as status:
        shell.ok("%cudadoc")
    said = next(line for line in status.getvalue().splitlines() if "Checks take the" in line)
    good = True if "take the native path" in said else False if "failed" in said else None  # None: no compiler, say
    row("It is built and in use", good, f"after {time.monotonic() - began:.0f} s: {said}")
    wrong = []
    for name, bad in calls.ASSERTED.items():
        stopped = was_stopped(shell.run(f"calls.make(calls.ASSERTED[{name!r}], 'cuda');"))
        if not stopped or _summary(shell.finding) != bad[1:]:
            wrong.append(name)
        if context.failure():
            break
    row(f"It lets none of {len(calls.ASSERTED)} bad calls through", not wrong, ", ".join(wrong) or "the same findings")


def edges(first: int, step: int, simulated: bool) -> None:
    cells = [line for line in EDGES.read_text(encoding="utf-8").splitlines() if line and not line.startswith("#")]
    for cell in cells[first::step]:
        _compare(f"`{cell}`", cell, judged=not simulated)


def _compare(check: str, cell: str, judged: bool, expected: calls.Bad | None = None) -> None:
    ran = forked(_try, cell)
    if ran.status:
        row(check, False if judged else None, ran.ending())
        return
    stopped, raised, killed, finding = ran.value
    asserted = "assert" in killed
    fate = f"asserts: {ran.assertion_text()}" if asserted else f"dies: {killed}" if killed else None
    fate = fate or (f"raises on the host: {raised}" if raised else "goes on")
    good = stopped == asserted or (stopped and bool(killed))
    found = _summary(finding)
    if asserted and (not found or (expected and found != expected[1:])):
        good, fate = False, f"{fate}; the finding is {found}"
    row(check, good if judged else None, f"{'Stopped' if stopped else 'Not stopped'}. The GPU {fate}")


def _summary(finding: Finding | None) -> tuple[object, ...] | None:
    return finding and (finding.call, finding.bad_values, finding.bad_positions, finding.bound)


def _try(cell: str) -> Fate:
    shell = Shell(snapshot=False)
    shell.ok(_NAMES)
    raised = shell.run(f"{cell};")
    stopped = was_stopped(raised)
    if stopped:
        shell.ok("%config CudaDoc.protect = False")
        raised = shell.run(f"{cell};")
    return Fate(stopped, first_line(raised), first_line(context.failure()), shell.finding)
