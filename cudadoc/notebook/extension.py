"""`%load_ext cudadoc` and `%unload_ext cudadoc`."""

from __future__ import annotations

from typing import Any

from .magics import Magics
from .session import Session

session: Session | None = None
_magics: Magics | None = None


def load(shell: Any) -> None:
    global session, _magics
    if session is None:
        session = Session(shell)
        _magics = Magics(shell, session)
        session.look_back()


def unload() -> None:
    global session, _magics
    if session and _magics:
        _magics.remove()
        session.close()
    session = _magics = None
