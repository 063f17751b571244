"""Turns "CUDA error: device-side assert triggered" into the operator, the line and the bad values.

In a notebook, run `%load_ext cudadoc`. Importing this package alone changes nothing, and imports neither torch nor
IPython.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capture.errors import BadValueError, NonFiniteError, StoppedCallError
    from .notebook.extension import Extension
    from .report import Report
    from .script import watch

__version__ = "0.1.0"
__all__ = ["BadValueError", "Report", "StoppedCallError", "last_report", "replay", "resume", "status", "watch"]
__all__ += ["NonFiniteError"]

# Importing these takes time that a kernel under `cudadoc enable` should not spend as it starts.
_IMPORTED_LATE = {
    "Report": ".report",
    "BadValueError": ".capture.errors",
    "NonFiniteError": ".capture.errors",
    "StoppedCallError": ".capture.errors",
    "watch": ".script",
    "load_ipython_extension": ".notebook.extension",
    "unload_ipython_extension": ".notebook.extension",
}


def last_report() -> Report | None:
    """Returns the newest report, or None if nothing has failed."""
    from .report import latest

    return latest.report


def replay() -> Report | None:
    """Replays the failure on CPU, tries its fix, and returns the updated report, or None if nothing has failed."""
    extension = _extension()
    if extension and extension.session and extension.session.failure:
        extension.session.failure.replay()
    return last_report()


def resume() -> Report | None:
    """Runs the stopped cell on from its next batch, and returns the report, whose `resume` says what came of it."""
    __tracebackhide__ = True
    if extension := _extension():
        extension.start().resume()
    return last_report()


def status() -> str:
    """Returns one of "off", "watching", "guarding" and "lost"."""
    if extension := _extension():
        return extension.status
    if scripts := sys.modules.get(f"{__name__}.script"):
        return str(scripts.status())
    return "off"


def _extension() -> Extension | None:
    return getattr(sys.modules.get(f"{__name__}.notebook.extension"), "loaded", None)


def __getattr__(name: str) -> Any:
    if name == "report":
        return importlib.import_module(".report", __name__)
    if name not in _IMPORTED_LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_LATE[name], __name__), name)
