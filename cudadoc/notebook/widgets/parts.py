"""Small pieces that behave alike on ipywidgets 7 and 8."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from ...report.render.safe import escape

# Python cannot reach the clipboard, so this one button is HTML. Where the browser refuses, the text stays selected.
_COPY = (
    "var box = this.nextElementSibling; box.style.display = 'block'; box.select();"
    "if (document.execCommand('copy')) { box.style.display = 'none'; this.textContent = 'Copied';"
    "setTimeout(() => this.textContent = 'Copy as Markdown', 2000); }"
)


def button(label: str, tooltip: str, action: Callable[[], None], style: str = "") -> widgets.Button:
    made = widgets.Button(description=label, tooltip=tooltip, button_style=style, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made


def copy_button(markdown: str) -> str:
    """The value of an HTML widget."""
    return (
        '<button class="jupyter-button widget-button" style="width:auto;margin:0;display:block" '
        f'onclick="{escape(_COPY)}">Copy as Markdown</button>'
        f'<textarea readonly rows="8" cols="60" style="display:none;max-width:100%">{escape(markdown)}</textarea>'
    )


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "max_width": "100%"})


def set_visible(widget: widgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def close(widget: widgets.Widget) -> None:
    """ipywidgets keeps every widget alive until it is closed, and so are its layout and its style."""
    for part in [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]:
        if isinstance(part, widgets.Widget):
            close(part)
    widget.close()
