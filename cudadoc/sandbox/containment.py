"""Puts the parts of containment together."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from . import files, landlock, libraries, network, patching, programs, prompts, seccomp
from .enforcement import confine, warning
from .overlay import Overlay
from .refusals import Refusal, Refusals
from .variables import NOTEBOOK_TMPDIR, environment


class NotEnforced(RuntimeError):
    """This Linux cannot keep a process from changing files, so none of the user's code may run again."""


class Sandbox:
    """The containment of this process and its forks."""

    def __init__(self, overlay: Overlay, enforced: bool) -> None:
        self._overlay = overlay
        self.level: Literal["full", "partial"] = "full" if enforced else "partial"

    @property
    def refusals(self) -> list[Refusal]:
        """What was refused, each once, but not the probes that libraries make as they load."""
        return self._overlay.refusals.all()

    def explain(self, exception: BaseException) -> str | None:
        """Why containment stopped the replay and what to do about it, or None if nothing shows that it did."""
        return self._overlay.refusals.explain(exception)


def install(scratch: Path, allow: Collection[str] = ()) -> Sandbox:
    """Contains this process for good. Call it once, before any thread starts. Like `confine`, it may fork."""
    variables = environment(scratch, allow)
    os.environ.update(variables)
    folder = str(scratch.resolve())
    if enforced := confine(scratch):
        seccomp.forbid_outside(allow)
        landlock.forbid_outside(folder, "network" in allow)
    elif sys.platform == "linux":
        raise NotEnforced(warning() or "Containment could not be set up, so none of your code was run.")
    refusals = Refusals(folder, frozenset(allow))
    overlay = Overlay(folder, os.path.realpath(variables[NOTEBOOK_TMPDIR]), refusals)

    with patching.in_one_pass():
        checks = files.install(overlay) | programs.confine_signals(refusals)
        libraries.install(overlay, enforced)
        prompts.install(refusals)
        programs.fork_all_workers()
        network.shorten_listener_addresses()
        if "network" not in allow:
            checks |= network.install(overlay, enforced)
        if "programs" in allow:
            programs.permit(overlay)
        else:
            checks |= programs.forbid(refusals)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in checks:
            checks[event](*arguments)

    sys.addaudithook(audit)
    return Sandbox(overlay, enforced)
