"""Shows one report and keeps it up to date.

The report and its controls are separate outputs: a widget dies with its kernel, and would take the report along.

A page may not draw an update to the report: it forgets display ids when it is reloaded, and Colab can drop what is sent
after a cell has ended. So the widget, which does reconnect, shows what is new until the report itself does.
"""

from __future__ import annotations

import copy
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..program.source import history
from ..report import MIME, Report
from ..report.render import headline, to_html, to_text
from ..report.render.html import sections_html
from ..report.render.outline import changes
from ..report.render.safe import clip, one_line
from ..report.render.text import sections_text
from ..support import faults, interrupts

if TYPE_CHECKING:
    from .widgets import Controls

_MAX_CODE = 2000
# Once reopened, JupyterLab and Notebook 7 put "Loading widget..." or "model not found" where the controls were.
# An untrusted notebook drops this style, and shows no widgets either.
_HIDE_DEAD_CONTROLS = (
    "<style>.jp-OutputArea-child:has(.cudadoc-report) ~ .jp-OutputArea-child"
    " > .lm-Panel.jp-OutputArea-output:not(:has(*)) { display: none }</style>"
)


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
        self._display_id = ""  # of its newest output
        self._controls: Controls | None = None
        self._request: dict[str, Any] = {}  # the message that ran the cell in which the report is shown
        self._version = 0  # counts what has been published
        self._announced = False  # a terminal has been told of the running work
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
            self._request, self._display_id = self._shell.get_parent() or {}, f"cudadoc-{uuid.uuid4().hex}"
            self._publish_report()
            with faults.optional("the buttons"):  # the report stands without them, as where ipywidgets is broken
                from .widgets import Controls, view_of  # importing ipywidgets takes a while, so the report goes first

                self._controls = Controls(self._shell, *self._actions)
                self._controls.show(self._report)
                self._publish(view_of(self._controls.widget), f"{self._display_id}-controls")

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

    def busy(self, text: str, stoppable: bool) -> None:
        with interrupts.deferred(), self._lock:
            if self._controls:
                self._controls.busy(text, stoppable)
            elif self._in_terminal and not self._announced:
                self._announced = True
                print(one_line(text) + ("" if stoppable else " (Ctrl-C stops it)"), flush=True)

    def idle(self) -> None:
        with interrupts.deferred(), self._lock, faults.optional("updating the buttons"):
            self._announced = False
            if self._controls:
                self._controls.busy("", stoppable=False)

    def is_stop_button(self, widget_id: str) -> bool:
        return (controls := self._controls) is not None and widget_id == controls.stop_id

    def close(self) -> None:
        """Removes the controls. The report stays, and so does the output of a resume."""
        with interrupts.deferred(), self._lock:
            controls, self._controls = self._controls, None
            if controls:
                if not controls.has_output:
                    self._publish({"text/plain": ""}, f"{self._display_id}-controls", update=True)
                controls.close()

    def _publish_report(self, update: bool = False) -> str:
        """Shows or updates the report, and returns a class name that only this version of its HTML has."""
        report, version_class = self._report, f"{self._display_id}-v{self._version}"
        html = f'<div class="{version_class}">{to_html(report)}{_HIDE_DEAD_CONTROLS}</div>'
        stored = report.to_dict()
        for site in _sites(stored):  # a line can hold a whole pasted tensor, which need not be stored for each site
            site["code"] = clip(site["code"], _MAX_CODE)
        data = {"text/plain": to_text(report), "text/html": html, MIME: stored}
        runs, named = list(history.runs), {site["cell"] for site in _sites(stored)} - {None}
        texts = {str(cell.count): cell.text.strip().encode(errors="replace") for cell in runs if cell.count in named}
        sources = {count: zlib.crc32(text) for count, text in texts.items()}  # so that no edited cell is marked
        to_rerun = set(report.rerun).union(*(advice.rerun for advice in report.advice))
        cell_ids = {str(cell.count): cell.id for cell in runs if cell.count in to_rerun}
        self._publish(data, self._display_id, update, headline=headline(report), sources=sources, cell_ids=cell_ids)
        return version_class

    def _publish(self, data: dict[str, Any], display_id: str, update: bool = False, **about: Any) -> None:
        """Sends an output with metadata for the JupyterLab extension, which, unlike a display id, is saved."""
        self._version += 1
        cell_id = self._request.get("metadata", {}).get("cellId")
        metadata = {MIME: {"display": display_id, "version": self._version, "cell_id": cell_id, **about}}
        self._shell.display_pub.publish(data, metadata=metadata, transient={"display_id": display_id}, update=update)


def _sites(data: Any) -> Iterator[dict[str, Any]]:
    """Yields each site within a report's JSON data."""
    if isinstance(data, dict) and data.keys() >= {"code", "cell", "cell_id"}:
        yield data
    elif isinstance(data, (dict, list)):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _sites(item)
