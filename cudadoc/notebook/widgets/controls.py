"""The buttons beneath a report, and the progress of what they start."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import ipywidgets as widgets

from ...report import Report
from ...report.render import to_markdown
from ...report.render.safe import escape, one_line
from ...report.render.style import NO_MATH
from ...support import faults
from .explorer import Explorer
from .parts import button, close, copy_button, row, set_visible

Action = Callable[[], None]


class Controls:
    def __init__(self, on_replay: Action | None, on_scan: Action | None, on_stop: Action) -> None:
        self._on_scan = on_scan
        self._busy = False
        self._replay: widgets.Button | None = None
        self._scan: widgets.Button | None = None
        if on_replay:
            tooltip = "Run the cell again in another process, to see where the value came from"
            self._replay = button("Replay on CPU", tooltip, lambda: self._start(on_replay))
        self._stop = button("Stop", "Stop what is running", on_stop, "danger")
        self._stop.add_class("cudadoc-stop")
        self.stop_id: str = self._stop.model_id
        self._copy, self._progress = widgets.HTML(), widgets.HTML()
        self._buttons = row()
        self._explorer = Explorer()
        self._changes = widgets.HTML()
        set_visible(self._changes, False)
        self.widget = widgets.VBox([self._buttons, self._progress, self._changes, self._explorer.widget])
        self.widget.add_class("cudadoc-controls")
        self.idle()

    def show(self, report: Report) -> None:
        if (on_scan := self._on_scan) and report.scan is not None and self._scan is None:
            tooltip = "Check every sample of the dataset"
            self._scan = button("Find all bad samples", tooltip, lambda: self._start(on_scan))
            self._scan.disabled = self._busy
        if self._replay:
            self._replay.button_style = "" if report.replay.state == "reproduced" else "primary"
        scan = self._scan if report.scan is not None else None
        self._buttons.children = [part for part in (self._replay, scan, self._stop, self._copy) if part]
        self._copy.value = copy_button(to_markdown(dataclasses.replace(report, faults=faults.recent())))
        self._explorer.show(report.finding)

    def show_changes(self, html: str, unless_on_page: str) -> None:
        """Only the page knows whether it has drawn an element of the class `unless_on_page`, so a style decides."""
        own_class = f"{unless_on_page}-changes"
        style = f"<style>body:has(.{unless_on_page}) .{own_class} {{ display: none }}</style>"
        self._changes.value = f'{style}<div class="cudadoc-changes {own_class}">{html}</div>' if html else ""
        set_visible(self._changes, bool(html))

    def busy(self, text: str, stoppable: bool) -> None:
        hint = "" if stoppable else ' <span style="opacity:0.75">Interrupting the kernel stops it.</span>'
        self._set(True, stoppable, f'<div class="cudadoc-progress {NO_MATH}">{escape(one_line(text))}{hint}</div>')

    def idle(self) -> None:
        self._set(False, False, "")

    def close(self) -> None:
        close(self.widget)
        if self._scan:
            close(self._scan)

    def _start(self, action: Action) -> None:
        if not self._busy:  # a second click can be on its way before the button is disabled
            action()

    def _set(self, busy: bool, stoppable: bool, progress: str) -> None:
        self._busy = busy
        for start in filter(None, (self._replay, self._scan)):
            start.disabled = busy
        set_visible(self._stop, stoppable)
        set_visible(self._progress, busy)
        self._progress.value = progress
