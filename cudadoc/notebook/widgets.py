"""The controls beneath a report: its buttons, the progress of what they start, and the explorer of bad values.

They use only core widgets that behave alike on ipywidgets 7 and 8, which Colab, Kaggle and VS Code show as they are.
"""

import contextlib
import copy
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as widgets

from ..report import Finding, Picture, Report
from ..report.render import to_markdown
from ..report.render.neighbours import plane_at, slice_name
from ..report.render.pictures import explored
from ..report.render.safe import escape, one_line
from ..report.render.style import NO_MATH
from ..report.render.words import number, position
from ..support import faults

Action = Callable[[], None]

# Python cannot reach the clipboard, so this one button is HTML. Where the browser refuses, the text stays selected.
_COPY = (
    "var box = this.nextElementSibling; box.style.display = 'block'; box.select();"
    "if (document.execCommand('copy')) { box.style.display = 'none'; this.textContent = 'Copied';"
    "setTimeout(() => this.textContent = 'Copy as Markdown', 2000); }"
)


class Controls:
    def __init__(self, on_replay: Action | None, on_scan: Action | None, on_stop: Action, on_resume: Action) -> None:
        self._on_scan = on_scan
        self._busy = self._resuming = self.was_clicked = self.has_output = False
        tooltip = "Run %cudadoc resume, which continues the stopped cell at its next batch"
        self._resume = _button("Skip this batch and go on", tooltip, lambda: self._go_on(on_resume), "primary")
        self._resume.add_class("cudadoc-resume")  # the JupyterLab extension takes its clicks, and makes a real cell
        self._replay: widgets.Button | None = None
        self._scan: widgets.Button | None = None
        if on_replay:
            tooltip = "Run the cell again in another process, to see where the value came from and to try the fix"
            self._replay = _button("Replay on CPU", tooltip, lambda: self._start(on_replay))
        self._stop = _button("Stop", "Stop what is running", on_stop, "danger")
        self._stop.add_class("cudadoc-stop")
        self.stop_id: str = self._stop.model_id
        self._copy, self._progress = widgets.HTML(), widgets.HTML()
        self._buttons = _row()
        self._explorer = _Explorer()
        self._changes = widgets.HTML()
        _set_visible(self._changes, False)
        self._output = widgets.Output()
        self.widget = widgets.VBox([self._buttons, self._progress, self._changes, self._explorer.widget, self._output])
        self.widget.add_class("cudadoc-controls")
        self.idle()

    def show(self, report: Report) -> None:
        if (on_scan := self._on_scan) and report.scan is not None and self._scan is None:
            tooltip = "Check every sample of the dataset"
            self._scan = _button("Find all bad samples", tooltip, lambda: self._start(on_scan))
        state = report.resume and report.resume.state
        resume, self._resuming = self._resume if state == "offered" else None, state == "running"
        self._disable_starts()
        if self._replay:
            untried = any(item.fix and item.purpose != "check" and item.trial == "not_run" for item in report.advice)
            leads = state in (None, "refused") and (untried or report.replay.state != "reproduced")
            self._replay.button_style = "primary" if leads else ""
        scan = self._scan if report.scan is not None else None
        self._buttons.children = [part for part in (resume, self._replay, scan, self._stop, self._copy) if part]
        self._copy.value = _copy_button(to_markdown(dataclasses.replace(report, faults=faults.recent())))
        self._explorer.show(report.finding)

    def show_changes(self, html: str, unless_on_page: str) -> None:
        """Shows `html` unless the page has an element of that class. Only the page knows, so a style decides."""
        own_class = f"{unless_on_page}-changes"
        style = f"<style>body:has(.{unless_on_page}) .{own_class} {{ display: none }}</style>"
        self._changes.value = f'{style}<div class="cudadoc-changes {own_class}">{html}</div>' if html else ""
        _set_visible(self._changes, bool(html))

    def busy(self, text: str, stoppable: bool) -> None:
        hint = "" if stoppable else ' <span style="opacity:0.75">Interrupting the kernel stops it.</span>'
        self._set(True, stoppable, f'<div class="cudadoc-progress {NO_MATH}">{escape(one_line(text))}{hint}</div>')

    def idle(self) -> None:
        self._set(False, False, "")

    def close(self) -> None:
        """Closes every widget, except what shows the output of a resume."""
        parts = self.widget.children[:-1] if self.has_output else [self.widget]
        if self.has_output:
            self.widget.children = [self._output]
        for part in filter(None, (*parts, self._resume, self._scan)):
            _close(part)

    def _go_on(self, resume: Action) -> None:
        """Resumes beneath the buttons, if the click arrived where an interrupt could end that."""
        if self._resume not in self._buttons.children:  # a second click waits in the queue until the first has ended
            return
        # ipykernel 7 may deliver a click to a subshell's thread, or in the middle of a cell that awaits.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self._output.append_stdout("To go on, run %cudadoc resume in a cell.\n")
            return
        self.has_output = True
        with self._output:
            resume()

    def _start(self, action: Action) -> None:
        if not self._busy:  # a second click can be on its way before the button is disabled
            self.was_clicked = True
            action()

    def _set(self, busy: bool, stoppable: bool, progress: str) -> None:
        self._busy = busy
        self._disable_starts()
        _set_visible(self._stop, stoppable)
        _set_visible(self._progress, busy)
        self._progress.value = progress

    def _disable_starts(self) -> None:
        for start in filter(None, (self._replay, self._scan)):
            start.disabled = self._busy or self._resuming


class _Explorer:
    """Steps through the bad positions and the slices of the checked tensor."""

    def __init__(self) -> None:
        self._finding: Finding | None = None
        self._index = 0
        self._following = False  # the slice is being set to match the position, not by the user
        self._previous = _button("Previous", "Show the previous bad value", lambda: self._step(-1))
        self._next = _button("Next", "Show the next bad value", lambda: self._step(1))
        self._label = widgets.HTML()
        self._slices = widgets.Dropdown(layout={"width": "auto"})
        self._slices.observe(self._choose_slice, "index")
        self._panel = widgets.HTML(layout={"max_width": "100%"})
        self.widget = widgets.VBox([_row(self._slices, self._previous, self._next, self._label), self._panel])

    def show(self, finding: Finding | None) -> None:
        """Shows the controls for a finding, and keeps the reader's place if its values are those shown before."""
        old, self._finding = self._finding, copy.deepcopy(finding)  # a caller may change its finding in place
        if old and finding and (old.picture, old.bad_positions) == (finding.picture, finding.bad_positions):
            return
        picture = (finding and finding.picture) or Picture()
        self._following = True
        self._slices.options = [
            f"Slice {slice_name(picture, plane.corner)}: "
            + (f"{plane.bad_count:,} bad" if plane.bad_count else "valid")
            for plane in picture.planes
        ]
        self._following = False
        _set_visible(self._slices, len(picture.planes) > 1)
        for part in (self._previous, self._next, self._label):
            _set_visible(part, finding is not None and len(finding.bad_positions) > 1)
        if finding and finding.bad_positions:
            self._go(finding, 0)
        self._panel.value = ""  # the report shows the first position itself

    def _step(self, by: int) -> None:
        if self._finding and self._finding.bad_positions:
            self._go(self._finding, (self._index + by) % len(self._finding.bad_positions))

    def _go(self, finding: Finding, index: int) -> None:
        self._index, at, kept = index, finding.bad_positions[index], len(finding.bad_positions)
        value = f"{number(finding.position_values[index])} " if index < len(finding.position_values) else ""
        total = f"the first {kept}" if (finding.bad_count or 0) > kept else kept
        text = escape(f"Bad value {index + 1} of {total}: {value}at {position(at)}")
        self._label.value = f'<span class="cudadoc-position" style="margin-left:6px">{text}</span>'
        self._panel.value = explored(finding, at)
        if finding.picture:
            plane = plane_at(finding.picture, at)
            self._following = True
            self._slices.index = finding.picture.planes.index(plane) if plane else None
            self._following = False

    def _choose_slice(self, change: dict[str, Any]) -> None:
        finding = self._finding
        if self._following or change["new"] is None or finding is None or finding.picture is None:
            return
        plane = finding.picture.planes[change["new"]]
        for index, at in enumerate(finding.bad_positions):
            if plane_at(finding.picture, at) is plane:
                self._go(finding, index)
                return
        self._label.value = ""
        self._panel.value = explored(finding, None, plane)


def view_of(widget: widgets.Widget) -> dict[str, Any]:
    """Returns the output that shows a widget. ipywidgets 7 and 8 display in different ways, but both understand it."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}


@contextlib.contextmanager
def html_as_widgets(publisher: Any) -> Iterator[None]:
    """Shows HTML that may be updated, such as the Trainer's table, as a widget: an Output widget draws no update."""
    shown: dict[str, widgets.HTML] = {}

    def convert(message: dict[str, Any]) -> dict[str, Any] | None:
        content = message["content"]
        display_id, data = content.get("transient", {}).get("display_id"), content.get("data", {})
        if not display_id or data.keys() - {"text/plain"} != {"text/html"}:
            return message
        if message["msg_type"] == "display_data":
            shown[display_id] = widgets.HTML(data["text/html"]).add_class("jp-RenderedHTMLCommon")
            content["data"] = view_of(shown[display_id])
        elif display_id in shown:
            shown[display_id].value = data["text/html"]
            return None
        return message

    publisher.register_hook(convert)
    try:
        yield
    finally:
        publisher.unregister_hook(convert)


def _button(label: str, tooltip: str, action: Action, style: str = "") -> widgets.Button:
    made = widgets.Button(description=label, tooltip=tooltip, button_style=style, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made


def _copy_button(markdown: str) -> str:
    """Returns the HTML of the button that copies the Markdown."""
    return (
        '<button class="jupyter-button widget-button" style="width:auto;margin:0;display:block" '
        f'onclick="{escape(_COPY)}">Copy as Markdown</button>'
        f'<textarea readonly rows="8" cols="60" style="display:none;max-width:100%">{escape(markdown)}</textarea>'
    )


def _row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "max_width": "100%"})


def _set_visible(widget: widgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def _close(widget: widgets.Widget) -> None:
    """Closes a widget with its children, layout and style, since ipywidgets keeps each alive until then."""
    for part in [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]:
        if isinstance(part, widgets.Widget):
            _close(part)
    widget.close()
