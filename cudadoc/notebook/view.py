"""Shows one report and keeps it up to date.

The report and its controls are separate outputs: a widget dies with its kernel, and would take the report along.

A page may not draw an update to the report: it forgets display ids when it is reloaded, and Colab can drop what is sent
after a cell has ended. So the widget, which does reconnect, shows what is new until the report itself does.
"""

from __future__ import annotations

import copy
import json
import re
import threading
import uuid
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..program.source import history
from ..program.source.rerun import pasted
from ..report import MIME, Report
from ..report.render import headline, to_html, to_text
from ..report.render.html import sections_html
from ..report.render.outline import changes, verdicts
from ..report.render.safe import clip, one_line
from ..report.render.text import sections_text
from ..support import faults, interrupts

if TYPE_CHECKING:
    from .widgets import Controls

KERNEL = uuid.uuid4().hex  # tells this process's reports from those before a restart, whose execution counts repeat
live: list[ReportView] = []  # those that have controls, oldest first

_MAX_CODE = 2000
# Once reopened, JupyterLab and Notebook 7 put "Loading widget..." or "model not found" where the controls were.
# An untrusted notebook drops this style, and shows no widgets either.
_HIDE_DEAD_CONTROLS = (
    "<style>.jp-OutputArea-child:has(.cudadoc-report) ~ .jp-OutputArea-child"
    " > .lm-Panel.jp-OutputArea-output:not(:has(*)) { display: none }</style>"
)
_NO_CONTROLS = "If the report's buttons are missing, %cudadoc brings them back, as long as its kernel runs."


class ReportView:
    """The outputs of one report. Any thread may update or close them, and no interrupt cuts that short."""

    def __init__(
        self,
        shell: Any,
        report: Report,
        *,
        on_replay: Callable[[], None] | None,
        on_scan: Callable[[], None] | None,
        on_stop: Callable[[], None],
    ) -> None:
        self._shell = shell
        self._in_terminal = not hasattr(shell, "kernel")
        self._actions = on_replay, on_scan, on_stop
        self._report = report
        self._seen = report  # what the reader is sure to have seen
        self._display_id = f"cudadoc-{uuid.uuid4().hex}"  # of all its copies, so that an update reaches each
        self._outputs: dict[str, dict[str, Any]] = {}  # the report and its controls as last sent, by display id
        self._controls: Controls | None = None
        self._request: dict[str, Any] = {}  # the message that ran the cell in which the report is shown
        self._runs_before = 0  # how many cells had run by then
        self._version = 0  # counts what has been published
        self._progress = "", False  # the last arguments of `busy`
        self._lock = threading.RLock()

    def show(self) -> None:
        """Shows the report in the running cell, and moves its controls there."""
        with interrupts.deferred(), self._lock:
            self.close()
            self._seen = copy.deepcopy(self._report)  # a caller may change its report in place
            if self._in_terminal:
                can_replay = self._actions[0] and self._report.replay.state == "not_run"
                hint = "\n  Run %cudadoc replay to run the cell again on CPU and try the fix." if can_replay else ""
                print(f"\n{to_text(self._report)}{hint}", flush=True)
                return
            self._request, self._outputs, self._runs_before = self._shell.get_parent() or {}, {}, len(history.typed())
            self._publish_report()
            with faults.optional("the buttons"):  # the report stands without them, as where ipywidgets is broken
                from .widgets import Controls, view_of  # importing ipywidgets takes a while, so the report goes first

                self._controls = Controls(self._shell, *self._actions)
                self._controls.busy(*self._progress)
                self._controls.show(self._report)
                self._publish(view_of(self._controls.widget, _NO_CONTROLS), self._controls.display_id)
                live.append(self)

    def update(self, report: Report, redraw: bool = True) -> None:
        """Shows a new version. Without `redraw` only the controls do, so that a healthy cell sends no report."""
        with interrupts.deferred(), self._lock:
            self._report = report
            if self._in_terminal:
                if redraw and (text := sections_text(*changes(self._seen, report))):
                    print(f"\n{text}", flush=True)
                self._seen = copy.deepcopy(report)
                return
            version_class = self._publish_report(update=True) if redraw else f"{self._display_id}-undrawn"
            if self._controls is None:
                return
            self._controls.show(report)
            cell_is_running = self._shell.get_parent() == self._request
            in_widget = self._request.get("msg_type") == "comm_msg"  # JupyterLab draws no update in an Output widget
            if redraw and cell_is_running and not (self._controls.was_clicked or in_widget):
                self._seen = copy.deepcopy(report)
            self._controls.show_changes(sections_html(*changes(self._seen, report)), unless_on_page=version_class)

    def busy(self, text: str, stoppable: bool = False) -> None:
        """Shows the progress of some work. A terminal is told only once."""
        with interrupts.deferred(), self._lock, faults.optional("updating the buttons"):
            if self._controls:
                self._controls.busy(text, stoppable)
            elif self._in_terminal and text and not self._progress[0]:
                print(one_line(text) + ("" if stoppable else " (Ctrl-C stops it)"), flush=True)
            self._progress = text, stoppable

    def idle(self) -> None:
        """Removes the progress, and lets the buttons be pressed again."""
        self.busy("")

    def is_stop_button(self, widget_id: str) -> bool:
        return (controls := self._controls) is not None and widget_id == controls.stop_id

    def describe(self) -> dict[str, Any]:
        """Returns the outputs, and for each fix that passed its trial the cells to run, as they ran and with it."""
        with self._lock:
            runs = {cell.count: cell for cell in history.typed()}
            fixes = {
                each.name: [[count, runs[count].text, pasted(runs[count], each.lines).text] for count in each.rerun]
                for each in verdicts(self._report)
                if each.lines[0].trial == "passed" and runs.keys() >= set(each.rerun)
            }
            cell_id = self._request.get("metadata", {}).get("cellId")
            has_run_again = any(cell.id == cell_id for cell in history.typed()[self._runs_before :])
            return {"outputs": list(self._outputs.values()), "fixes": fixes, "has_run_again": has_run_again}

    def close(self) -> None:
        """Removes the controls. The report stays, and so does the output of a resume."""
        with interrupts.deferred(), self._lock:
            controls, self._controls = self._controls, None
            if controls:
                if not controls.has_output:
                    self._publish({"text/plain": ""}, controls.display_id, update=True)
                controls.close()
                live[:] = [each for each in live if each is not self]

    def _publish_report(self, update: bool = False) -> str:
        """Shows or updates the report, and returns a class name that only this version of its HTML has."""
        report, version_class = self._report, f"{self._display_id}-v{self._version}"
        html = f'<div class="{version_class}">{to_html(report)}{_HIDE_DEAD_CONTROLS}</div>'
        stored = json.loads(report.to_json(), object_hook=_with_short_code)
        data = {"text/plain": to_text(report), "text/html": html, MIME: stored}
        linked = set(re.findall(r"cudadoc-at-(\d+)", html))
        cells = {str(cell.count): cell for cell in list(history.runs) if str(cell.count) in linked}
        sources = {count: zlib.crc32(cell.text.strip().encode(errors="replace")) for count, cell in cells.items()}
        cell_ids = {count: cell.id for count, cell in cells.items()}
        self._publish(data, self._display_id, update, headline=headline(report), sources=sources, cell_ids=cell_ids)
        return version_class

    def _publish(self, data: dict[str, Any], display_id: str, update: bool = False, **about: Any) -> None:
        """Sends an output with metadata for the JupyterLab extension, which, unlike a display id, is saved."""
        self._version += 1
        about |= {"display": display_id, "version": self._version, "kernel": KERNEL}
        about["cell_id"] = self._request.get("metadata", {}).get("cellId")
        self._outputs[display_id] = output = {"data": data, "metadata": {MIME: about}}
        self._shell.display_pub.publish(**output, transient={"display_id": display_id}, update=update)


def _with_short_code(record: dict[str, Any]) -> dict[str, Any]:
    """Clips a site's line, which can hold a whole pasted tensor."""
    is_site = record.keys() >= {"code", "cell", "cell_id"}
    return record | {"code": clip(record["code"], _MAX_CODE)} if is_site else record
