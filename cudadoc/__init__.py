"""Turns "CUDA error: device-side assert triggered" into the operator, the line and the bad values.

In a notebook, run `%load_ext cudadoc`. Importing this package alone changes nothing, and imports neither torch nor
IPython.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from . import latest
from .report import Report

if TYPE_CHECKING:
    from .capture.guard import BadValueError
    from .notebook.session import Session
    from .script import watch

__version__ = "0.1.0"
__all__ = ["BadValueError", "Report", "last_report", "replay", "status", "watch"]

_NEED_TORCH = {"BadValueError": ".capture.guard", "watch": ".script"}


def last_report() -> Report | None:
    """The newest report, or None if nothing has failed."""
    return latest.report


def replay() -> Report | None:
    """Runs the failing cell again on CPU, waits, and returns the updated report. None if nothing has failed."""
    session = _session()
    return session.replay() if session else latest.report


def status() -> str:
    """One of "off", "watching", "guarding" and "lost"."""
    session = _session()
    return session.status if session else "off"


def load_ipython_extension(shell: Any) -> None:
    from .notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .notebook import extension

    extension.unload()


def _session() -> Session | None:
    return getattr(sys.modules.get(f"{__name__}.notebook.extension"), "session", None)


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_TORCH[name], __name__), name)
