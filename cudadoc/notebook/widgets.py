"""The controls beneath a report: its buttons, the progress of what they start, and the explorer of bad values.

They use only core widgets that behave alike on ipywidgets 7 and 8, which Colab, Kaggle and VS Code show as they are.
"""

import contextlib
import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import ipywidgets as widgets

from ..report import Finding, Picture, Report
from ..report.render import to_markdown
from ..report.render.neighbours import bad_elements, plane_at, slice_name
from ..report.render.outline import verdicts
from ..report.render.pictures import explored
from ..report.render.safe import escape, one_line
from ..report.render.style import NO_MATH
from ..report.render.words import position
from ..support import faults

Action = Callable[[], None]

_DOUBLE_CLICK_SECONDS = 0.5
# Python cannot reach the clipboard, so these buttons are HTML. Where the browser refuses, the text stays selected.
_COPY = """<button class="jupyter-button widget-button {kind}" style="width:auto;margin:0 4px 0 0"
value="{label}" onclick="
var box = this.nextElementSibling; box.style.display = 'block'; box.select();
if (document.execCommand('copy')) {{ box.style.display = 'none'; this.textContent = 'Copied';
setTimeout(() => this.textContent = this.value, 2000); }}
">{label}</button><textarea readonly rows="8" cols="60" style="display:none;max-width:100%">{text}</textarea>"""


class Controls:
    def __init__(self, shell: Any, on_replay: Action | None, on_scan: Action | None, on_stop: Action) -> None:
        self._shell, self._on_replay, self._on_scan, self._on_stop = shell, on_replay, on_scan, on_stop
        self._busy = self._resuming = self.was_clicked = self.has_output = False
        self._deaf_until: dict[Action, float] = {}  # by the page's clock
        tooltip = "Run %cudadoc resume, which continues the stopped cell at its next batch"
        self._resume = _button("Skip this batch and go on", tooltip, self._go_on, "primary")
        self._resume.add_class("cudadoc-resume")  # the JupyterLab extension takes its clicks, and makes a real cell
        tooltip = "Run the cell again in another process, to see where the value came from and to try the fix"
        self._replay = _button("Replay on CPU", tooltip, lambda: self._start(on_replay))
        self._scan = _button("Find all bad samples", "Check every sample of the dataset", lambda: self._start(on_scan))
        self._stop = _button("Stop", "Stop what is running", self._end, "danger").add_class("cudadoc-stop")
        self.stop_id: str = self._stop.model_id
        self._copy, self._progress, self._changes = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._buttons, self._explorer, self._output = _row(), _Explorer(), widgets.Output()
        self.widget = widgets.VBox([self._buttons, self._progress, self._changes, self._explorer.widget, self._output])
        self.widget.add_class("cudadoc-controls")
        _fill(self._changes, "")
        self.display_id = f"cudadoc-{self.widget.model_id}"

    def show(self, report: Report) -> None:
        state = report.resume and report.resume.state
        self._resuming = state == "running"
        self._replay.disabled = self._scan.disabled = self._busy or self._resuming
        untried = any(item.fix and item.purpose != "check" and item.trial == "not_run" for item in report.advice)
        leads = state in (None, "refused") and (untried or report.replay.state != "reproduced")
        self._replay.button_style = "primary" if leads else ""
        is_of_use = state == "offered", self._on_replay, self._on_scan and report.scan
        starts = itertools.compress([self._resume, self._replay, self._scan], is_of_use)
        self._buttons.children = [*starts, self._stop, self._copy]
        self._copy.value = "".join(_copy_buttons(report))
        self._explorer.show(report.finding)

    def show_changes(self, html: str, unless_on_page: str) -> None:
        """Shows `html` unless the page has an element of that class. Only the page knows, so a style decides."""
        own_class = f"{unless_on_page}-changes"
        style = f"<style>body:has(.{unless_on_page}) .{own_class} {{ display: none }}</style>"
        _fill(self._changes, html and f'{style}<div class="cudadoc-changes {own_class}">{html}</div>')

    def busy(self, text: str, stoppable: bool) -> None:
        """Shows the progress of some work. An empty text says that none is running."""
        self._busy = bool(text)
        self._replay.disabled = self._scan.disabled = self._busy or self._resuming
        _set_visible(self._stop, stoppable)
        hint = "" if stoppable else ' <span style="opacity:0.75">Interrupting the kernel stops it.</span>'
        _fill(self._progress, text and f'<div class="cudadoc-progress {NO_MATH}">{escape(one_line(text))}{hint}</div>')

    def close(self) -> None:
        """Closes every widget, except what shows the output of a resume."""
        parts = self.widget.children[:-1] if self.has_output else [self.widget]
        if self.has_output:
            self.widget.children = [self._output]
        for part in (*parts, self._resume, self._replay, self._scan):
            _close(part)

    def _go_on(self) -> None:
        """Resumes beneath the buttons, if the click arrived where an interrupt could end that."""
        if self._resume not in self._buttons.children:  # a second click waits in the queue until the first has ended
            return
        # ipykernel 7 may deliver a click to a subshell's thread, or in the middle of a cell that awaits.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self._output.append_stdout("To go on, run %cudadoc resume in a cell.\n")
            return
        self.has_output = True
        with self._output, _html_as_widgets(self._shell.display_pub):
            self._shell.run_cell("%cudadoc resume", store_history=True)  # so that it is watched as any other cell

    def _start(self, action: Action | None) -> None:
        """Acts on a click, unless it was made before the last one's work had ended, and has waited in the queue."""
        began, sent = time.monotonic(), self._shell.get_parent().get("header", {}).get("date")
        clicked = sent.timestamp() if isinstance(sent, datetime) else time.time()
        if action and not self._busy and clicked >= self._deaf_until.get(action, 0):
            self.was_clicked = True
            action()
            self._deaf_until[action] = clicked + max(time.monotonic() - began, _DOUBLE_CLICK_SECONDS)

    def _end(self) -> None:
        """Stops the work. The next click is then no double click, however soon it comes."""
        self._deaf_until.clear()
        self._on_stop()


class _Explorer:
    """Steps through the bad positions and the slices of the checked tensor."""

    _finding: Finding  # once a report has one. Until then no control is in view

    def __init__(self) -> None:
        self._picture, self._bad, self._index = Picture(), list[tuple[list[int], str]](), 0
        self._slice: int | None = None  # the one on show, so that the list's following it is not taken for a choice
        previous = _button("Previous", "Show the previous bad value", lambda: self._go(self._index - 1))
        following = _button("Next", "Show the next bad value", lambda: self._go(self._index + 1))
        self._label, self._panel = widgets.HTML(), widgets.HTML(layout={"max_width": "100%"})
        self._steps, self._slices = _row(previous, following, self._label), widgets.Dropdown(layout={"width": "auto"})
        self._slices.observe(self._choose_slice, "index")
        self.widget = widgets.VBox([_row(self._slices, self._steps), self._panel])

    def show(self, finding: Finding | None) -> None:
        """Shows the controls for a finding, and keeps the reader's place if its values are those shown before."""
        picture, bad = (finding.picture or Picture(), bad_elements(finding)) if finding else (Picture(), [])
        _set_visible(self._slices, len(picture.planes) > 1)
        _set_visible(self._steps, len(bad) > 1)
        if finding and (picture, bad) != (self._picture, self._bad):
            self._finding, self._picture, self._bad, self._slice = finding, picture, bad, 0
            counts = (f"{plane.bad_count:,} bad" if plane.bad_count else "valid" for plane in picture.planes)
            names = (slice_name(picture, plane.corner) for plane in picture.planes)
            self._slices.options = list(map("Slice {}: {}".format, names, counts))
            if bad:
                self._go(0)
            self._panel.value = ""  # the report shows the first position itself

    def _go(self, index: int) -> None:
        finding, self._index = self._finding, index % len(self._bad)
        at, value = self._bad[self._index]
        more = f" ({finding.bad_count:,} in all)" if (finding.bad_count or 0) > len(self._bad) else ""
        text = escape(f"Bad value {self._index + 1} of {len(self._bad)}{more}: {value} at {position(at)}")
        self._label.value = f'<span class="cudadoc-position" style="margin-left:6px">{text}</span>'
        self._panel.value, plane = explored(finding, at), plane_at(self._picture, at)
        self._slice = self._slices.index = self._picture.planes.index(plane) if plane else None

    def _choose_slice(self, change: dict[str, Any]) -> None:
        if change["new"] in (None, self._slice):
            return
        self._slice, plane = change["new"], self._picture.planes[change["new"]]
        if within := [index for index, (at, _) in enumerate(self._bad) if plane_at(self._picture, at) is plane]:
            self._go(within[0])
        else:
            self._label.value, self._panel.value = "", explored(self._finding, None, plane)


def view_of(widget: widgets.Widget, fallback: str = "") -> dict[str, Any]:
    """Returns the output that shows a widget. ipywidgets 7 and 8 display in different ways, but both understand it."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": fallback}


@contextlib.contextmanager
def _html_as_widgets(publisher: Any) -> Iterator[None]:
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


def _copy_buttons(report: Report) -> Iterator[str]:
    for line in (line for verdict in verdicts(report) for line in verdict.lines):
        label = f"Copy the {line.purpose}" + (f" for {line.site.where}" if line.site else "")
        yield _COPY.format(kind=f"cudadoc-copy-{line.trial}", label=escape(label), text=escape(line.fix or ""))
    markdown = to_markdown(dataclasses.replace(report, faults=faults.recent()))
    yield _COPY.format(kind="", label="Copy as Markdown", text=escape(markdown))


def _button(label: str, tooltip: str, action: Action, style: str = "") -> widgets.Button:
    made = widgets.Button(description=label, tooltip=tooltip, button_style=style, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made


def _row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "max_width": "100%"})


def _set_visible(widget: widgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def _fill(widget: widgets.HTML, html: str) -> None:
    widget.value = html
    _set_visible(widget, bool(html))


def _close(widget: widgets.Widget) -> None:
    """Closes a widget with its children, layout and style, since ipywidgets keeps each alive until then."""
    for part in [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]:
        if isinstance(part, widgets.Widget):
            _close(part)
    widget.close()
