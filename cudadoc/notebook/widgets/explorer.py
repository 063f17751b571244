"""Steps through the bad positions and the slices of the checked tensor."""

from __future__ import annotations

import copy
from typing import Any

import ipywidgets as widgets

from ...report import Finding
from ...report.render.neighbours import plane_at, slice_name
from ...report.render.pictures import explored
from ...report.render.safe import escape
from ...report.render.words import number, position
from .parts import button, row, set_visible


class Explorer:
    def __init__(self) -> None:
        self._finding: Finding | None = None
        self._index = 0
        self._following = False  # the slice is being set to match the position, not by the user
        self._previous = button("Previous", "Show the previous bad value", lambda: self._step(-1))
        self._next = button("Next", "Show the next bad value", lambda: self._step(1))
        self._label = widgets.HTML()
        self._slices = widgets.Dropdown(layout={"width": "auto"})
        self._slices.observe(self._choose_slice, "index")
        self._panel = widgets.HTML(layout={"max_width": "100%"})
        self.widget = widgets.VBox([row(self._slices, self._previous, self._next, self._label), self._panel])

    def show(self, finding: Finding | None) -> None:
        """Keeps the reader's place if the values are the same ones."""
        old, self._finding = self._finding, copy.deepcopy(finding)  # a caller may change its finding in place
        if old and finding and (old.picture, old.bad_positions) == (finding.picture, finding.bad_positions):
            return
        picture = finding.picture if finding else None
        planes = picture.planes if picture else []
        self._following = True
        self._slices.options = [
            f"Slice {slice_name(picture, plane.corner)}: "
            + (f"{plane.bad_count:,} bad" if plane.bad_count else "valid")
            for plane in planes
            if picture
        ]
        self._following = False
        set_visible(self._slices, len(planes) > 1)
        for part in (self._previous, self._next, self._label):
            set_visible(part, finding is not None and len(finding.bad_positions) > 1)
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
