"""Puts the parts of containment together."""

import os
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from . import files, libraries, linux, network, patching, programs, prompts
from .overlay import Overlay
from .refusals import Refusal, Refusals
from .variables import NOTEBOOK_TMPDIR, environment


class Sandbox:
    """The containment of this process and its forks."""

    def __init__(self, overlay: Overlay, backstops: frozenset[str]) -> None:
        self._overlay = overlay
        self.backstops = backstops  # which of "landlock" and "seccomp" the kernel granted

    @property
    def level(self) -> Literal["full", "partial"]:
        """Only Landlock stops a write from native code that cudadoc does not know."""
        return "full" if "landlock" in self.backstops else "partial"

    @property
    def refusals(self) -> list[Refusal]:
        """What was refused, each once, but not the probes that libraries make as they load."""
        return self._overlay.refusals.all()

    def explain(self, exception: BaseException) -> str | None:
        """Why containment stopped the replay and what to do about it, or None if nothing shows that it did."""
        return self._overlay.refusals.explain(exception, "landlock" in self.backstops)


def install(scratch: Path, allow: Collection[str] = ()) -> Sandbox:
    """Contains this process for good. Call it once, before any thread starts."""
    variables = environment(scratch, allow)
    os.environ.update(variables)
    tempfile.tempdir = variables["TMPDIR"]
    sys.dont_write_bytecode = True
    folder = str(scratch.resolve())
    refusals = Refusals(os.path.join(folder, "refusals.jsonl"), frozenset(allow))
    overlay = Overlay(folder, os.path.realpath(variables[NOTEBOOK_TMPDIR]), refusals)
    granted = {"landlock": linux.apply_landlock([folder]), "seccomp": linux.apply_seccomp(allow)}

    with patching.in_one_pass():
        checks = files.install(overlay) | programs.confine_signals(refusals)
        libraries.install(overlay, granted["landlock"])
        prompts.install(refusals)
        programs.fork_all_workers()
        network.shorten_listener_addresses()
        if "network" not in allow:
            checks |= network.install(overlay, granted["seccomp"])
        if "programs" in allow:
            programs.permit(overlay)
        else:
            checks |= programs.forbid(refusals)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in checks:
            checks[event](*arguments)

    sys.addaudithook(audit)
    return Sandbox(overlay, frozenset(name for name, held in granted.items() if held))
