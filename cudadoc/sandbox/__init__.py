"""Keeps a replay from doing harm: its file changes go to scratch, and it reaches no program, network or keyboard.

`files` and `libraries` send ordinary writes to the `overlay`, and `outside` refuses the rest, all from Python. On Linux
safety rests on the system: a `seccomp` filter with its `supervisor`, or else `landlock`. This guards against ordinary
notebook code, not against code that tries to escape. Importing it changes nothing.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from ..support import children, faults
from . import files, landlock, libraries, outside, patching, seccomp, supervisor
from .outside import NOTEBOOK_TMPDIR, environment
from .overlay import Overlay
from .refusals import Sandbox

_confined = False


class NotEnforced(RuntimeError):
    """This Linux cannot keep a process from changing files, so none of the user's code may run again."""


def install(scratch: Path, allow: Collection[str] = ()) -> Sandbox:
    """Contains this process for good. Call it once, before any thread starts. Like `confine`, it may fork."""
    os.environ.update(environment(scratch, allow))
    tempfile.tempdir, sys.dont_write_bytecode = os.environ["TMPDIR"], True
    folder = str(scratch.resolve())
    if enforced := confine(scratch):
        seccomp.forbid_outside(allow)
        landlock.forbid_outside(folder, "network" in allow)
    elif sys.platform == "linux":
        raise NotEnforced(warning() or "Containment could not be set up, so none of your code was run.")
    sandbox = Sandbox(folder, allow, enforced)
    overlay = Overlay(folder, os.path.realpath(os.environ[NOTEBOOK_TMPDIR]))
    patching.replace_everywhere(
        files.replacements(overlay) + libraries.install(overlay, enforced) + outside.install(overlay, allow)
    )
    return sandbox


@functools.cache
def is_enforced() -> bool:
    """Says whether the system here keeps a confined process from changing files. Asking changes nothing."""
    return _confined or (seccomp.is_supported() and (supervisor.is_possible() or bool(landlock.version())))


def confine(scratch: Path) -> bool:
    """Keeps this process and its descendants from changing files outside `scratch`. Returns whether it took hold.

    Call it in a process with one thread. It may fork, and then returns only in the child. Open descriptors stay usable.
    A process that is confined already keeps the folder that it has, and `scratch` must lie in that.
    """
    global _confined
    if _confined or not is_enforced():
        return _confined
    children.forbid_core_file()  # the kernel would write a core file past every filter
    for means in [supervisor.start, landlock.forbid_changes] if supervisor.is_possible() else [landlock.forbid_changes]:
        with faults.may_fail("confining a process"):
            means(str(scratch.resolve()))
            _confined = True
            break
    return _confined


def dismiss(child: int) -> None:
    """Ends the confined process of a child that has called `confine`. Call it just before killing the child's group.

    A supervisor that was killed with it could neither reap it nor remove what it left in /dev/shm.
    """
    if _confined or not (is_enforced() and supervisor.is_possible()):
        return
    deadline = time.monotonic() + 1
    with contextlib.suppress(psutil.Error):  # it has ended
        leader = psutil.Process(child)
        while leader.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            for process in leader.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.005)


def warning() -> str | None:
    """Returns what the user should know before a replay or a scan, or None if the system guards their files."""
    if is_enforced():
        return None
    if sys.platform == "linux":
        return (
            "No replay or scan runs here: this Linux offers neither a seccomp listener nor Landlock, so nothing would "
            "keep your code from changing your files a second time."
        )
    return (
        "A replay or a scan runs your code again, and this system cannot guard your files. What Python writes goes to "
        "a scratch copy, but a native library or an allowed program may overwrite or delete your real files."
    )


def describe() -> str:
    """Describes the level of containment that a replay gets on this machine."""
    if is_enforced():
        means = "a seccomp filter" if supervisor.is_possible() else "Landlock"
        return f"A replay is fully contained: the system ({means}) keeps it from changing your files."
    level = "" if sys.platform == "linux" else "A replay is partly contained, so none starts by itself. "
    return f"{level}{warning()}"
