"""How often each value occurs, against the valid range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from ..picture import Bar
from .safe import escape, one_line
from .style import BLUE, GREY, QUIET, RED, SMALL, element, panel, tint
from .words import counted, number

_HEIGHT = 56
_LEAST_HEIGHT = 5  # so that one element in a million shows
_COLOURS = {"valid": BLUE, "bad": RED}


def histogram(bars: list[Bar]) -> str:
    counts = [bar.count for bar in bars if bar.count > 0]
    if len(bars) < 2 or not counts:  # one bar says nothing that the report has not
        return ""
    most = max(counts)
    logarithmic = most > 50 * min(counts)

    def height(count: int) -> int:
        if count <= 0:
            return 0
        share = math.log(count) / math.log(most) if logarithmic else count / most
        return max(_LEAST_HEIGHT, round(_HEIGHT * share))

    groups = itertools.groupby(bars, lambda bar: (bar.state, bar.low in ("nan", "inf", "-inf") and bar.low))
    content = "".join(_group(list(group), height) for _, group in groups)
    caption = "How often each value occurs (log scale)" if logarithmic else "How often each value occurs"
    return panel(caption, element("div", f"display:flex;flex-wrap:wrap;{SMALL}", content))


def _group(bars: list[Bar], height: Callable[[int], int]) -> str:
    state, total = bars[0].state, sum(bar.count for bar in bars)
    colour = _COLOURS.get(state, GREY)
    width = max(3, min(14, (60 if state == "bad" else 140) // len(bars)))
    look = f"width:{width}px;margin:0 1px 1px 0;{tint(colour, 0.95 if state == 'bad' else 0.65)}"
    columns = ""
    for bar in bars:
        title = f'title="{escape(_span(bar.low, bar.high))}: {counted(bar.count, "element")}"'
        columns += element("div", f"height:{height(bar.count)}px;{look}", "", title)
    layout = f"display:flex;align-items:flex-end;justify-content:center;height:{_HEIGHT}px"
    label = f"<div>{escape(_span(bars[0].low, bars[-1].high))}</div>"
    count = element("div", "font-weight:bold" if state == "bad" else QUIET, escape(f"{total:,} {one_line(state, 12)}"))
    rule = f"2px solid rgba({colour},0.8)"
    axis = element("div", f"border-top:{rule};padding-top:2px;white-space:nowrap", label + count)
    return element("div", "margin-right:12px;text-align:center", element("div", layout, columns) + axis)


def _span(low: str, high: str) -> str:
    return number(low) if low == high else f"{number(low)} to {number(high)}"
