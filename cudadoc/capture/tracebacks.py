"""Draws a stop's traceback for IPython without torch's own frames, which only pass the call on.

IPython 8 and later parse each frame's whole file. For torch's files, that would hold the report up by half a second.
"""

from __future__ import annotations

import itertools
from types import TracebackType
from typing import Any

from ..program.source import frames


def render(error: BaseException) -> list[str]:
    """Gives the lines that IPython shows for this error. Its real traceback stays whole, for `%debug`."""
    from IPython import get_ipython

    shell: Any = get_ipython()
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    from_user = list(itertools.dropwhile(lambda each: not frames.is_users(each.tb_frame), entries)) or entries
    kept = [each for each in from_user if not _is_torchs(each)]
    shown = None
    for each in reversed(kept):
        shown = TracebackType(shown, each.tb_frame, each.tb_lasti, each.tb_lineno)
    lines = list(shell.InteractiveTB.structured_traceback(type(error), error, shown, tb_offset=0))
    shell.InteractiveTB.tb = error.__traceback__
    if len(lines) > 1 and (skipped := len(from_user) - len(kept)):
        lines.insert(-1, f"    [... skipping {skipped} {'frame' if skipped == 1 else 'frames'} inside torch]\n")
    return lines


def _is_torchs(entry: TracebackType) -> bool:
    package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
    return package == "torch" and not frames.is_users(entry.tb_frame)
