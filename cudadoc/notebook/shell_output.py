"""Explains a device-side assert in the output of a program that a cell runs, as in `!python train.py`."""

from __future__ import annotations

import re
import sys
import threading
from pathlib import PurePath
from typing import Any

from ..logs.diagnosis import RERUN_STEPS
from ..logs.explanation import Explanation
from ..logs.live import LiveLog
from ..report.render.blocks import Block, Name, Phrase, Section, Snippet, Table, say
from ..report.render.html import sections_html
from ..report.render.safe import clip, one_line, printable
from ..report.render.style import AMBER
from ..report.render.text import sections_text
from . import commands
from .stream_tap import StreamTap, tap_of

_SHOWN_COMMANDS = 3
_OWN_COMMAND = re.compile(r"\bcudadoc\s+(?:explain|show)\b")
_OWN_REPORT = re.compile(r"^(?:\[\w+\]: ?)?cudadoc: ", re.MULTILINE)  # of `cudadoc run` or `cudadoc.watch`


class ShellOutput:
    """It looks at the output only of cells that run a program."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell = ""
        self._log: LiveLog | None = None
        self._taps: list[StreamTap] = []
        self._lock = threading.RLock()
        self._has_report = False
        self._last_words = ""  # output comes in pieces, which may split the start of a report
        self._summary: str | None = None

    def begin(self, cell: str) -> None:
        self.close()
        if commands.runs_program(cell) and not _OWN_COMMAND.search(cell):
            self._cell, self._log, self._has_report, self._last_words = cell, LiveLog(), False, ""
            self._taps = [tap for stream in (sys.stdout, sys.stderr) if (tap := tap_of(stream))]
            for tap in self._taps:
                tap.add(self._take)

    def end(self) -> None:
        log = self._log
        self.close()
        if log is None or not (explanation := log.explain()) or _kernel_has_failed():
            return
        if self._has_report:
            self._summary = "A program that a cell ran failed on the GPU. To see its report again: !cudadoc show"
            return
        title, sections = one_line(explanation.headline), _sections(explanation, self._cell)
        text = sections_text(title, sections)
        self._summary = f"The output of a program that a cell ran showed a device-side assert:\n\n{text}"
        self._shell.display_pub.publish({"text/plain": text, "text/html": sections_html(title, sections, AMBER)})

    def describe(self) -> str | None:
        """The newest assert, for `%cudadoc`."""
        return self._summary

    def close(self) -> None:
        for tap in self._taps:
            tap.remove(self._take)
        with self._lock:
            self._log, self._taps = None, []

    def _take(self, text: str) -> None:
        with self._lock:  # %%bash prints from another thread
            if self._log:
                self._log.write(text)
                joined = self._last_words + text
                self._has_report |= "cudadoc: " in joined and bool(_OWN_REPORT.search(joined))
                self._last_words = joined[-32:]


def _kernel_has_failed() -> bool:
    """Then the assertion in the output is this kernel's own, which gets a full report."""
    if "torch" not in sys.modules:
        return False
    from ..capture import context

    return bool(context.failure())


def _sections(explanation: Explanation, cell: str) -> list[Section]:
    rows: list[list[Phrase]] = [[(label,), (Name(text),)] for label, text in explanation.rows()]
    facts: list[Block] = [Table(rows, ["", ""], obvious=True)]
    facts += [say(note, quiet=True) for note in explanation.notes]
    steps: list[Block] = [say(step) for step in explanation.next_steps if step not in RERUN_STEPS]
    status = say("It failed in a process of its own, so this notebook needs no restart.")
    return [
        Section("failure", "", facts),
        Section("advice", "What to do", steps + _rerun(explanation, cell)),
        Section("status", "", [status]),
    ]


def _rerun(explanation: Explanation, cell: str) -> list[Block]:
    found = commands.python_commands(cell)
    file = PurePath(explanation.site.file or "").name if explanation.site else None
    named = [command for command in found if PurePath(command.target).name == file]
    lines = list(dict.fromkeys(command.with_cudadoc for command in named or found))
    if not lines:
        lead, lines = "start the script in this way", ["!cudadoc run SCRIPT [ARG ...]"]
    elif len(lines) > 1:
        lead = "run the one that failed in this way"
    else:
        lead = "run it in this way" if lines[0].startswith("!") else "change that line of the cell to"
    code = "\n".join(clip(printable(line), 4000) for line in lines[:_SHOWN_COMMANDS])
    return [say(f"The output does not hold the bad value. To get it and its line, {lead}:"), Snippet(code)]
